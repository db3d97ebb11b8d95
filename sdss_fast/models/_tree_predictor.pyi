from ..arrays import Array

LEAF_SLOTS: list[int]

def accumulate_leaf_values(
    columns: Array,
    node_offsets: Array,
    split_features: Array,
    thresholds: Array,
    masks: Array,
    treatment_masks: Array,
    leaf_values: Array,
    out: Array,
) -> None: ...
