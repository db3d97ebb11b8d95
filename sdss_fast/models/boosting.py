"""Gradient-boosted trees: training with LightGBM, and a bitvector predictor.

Trees capture the steps and bands that smooth models blur. The predictor is many times faster than
LightGBM's, and predicts for all treatments at once. A tree's leaves, from left to right, are the bits of
a 32-bit word. Every split that sends a row right clears the bits of its left subtree, and the row's leaf
is the lowest remaining bit (as in QuickScorer). A split on the treatment clears the same bits for every
row, so it is evaluated only once.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import defaults
from ..arrays import Array
from ..search.run_context import RunContext
from ._tree_predictor import LEAF_SLOTS, accumulate_leaf_values

_ALL_LEAVES_MASK = 2**32 - 1


class BitvectorTreePredictor(NamedTuple):
    """Boosted trees of at most 32 leaves, in bitvector form. A node is a split on a numeric feature."""

    node_offsets: Array  # (trees + 1,) index of each tree's first node
    split_features: Array  # (nodes,) column indices
    thresholds: Array  # (nodes,); a row goes left if its value <= threshold
    masks: Array  # (nodes,) the leaves that remain reachable if a row goes right
    treatment_masks: Array  # (trees, K) the leaves that are reachable under each treatment
    leaf_values: Array  # (trees, 32), indexed by LEAF_SLOTS[leaf]
    n_classes: int  # trees per boosting round

    @classmethod
    def from_booster(cls, booster: Any, n_treatments: int = 1) -> "BitvectorTreePredictor":
        """Convert a LightGBM `booster` at its best iteration. A categorical column must be the treatment."""
        model = booster.dump_model()
        trees = [tree_info["tree_structure"] for tree_info in model["tree_info"]]
        node_offsets = [0]
        nodes: list[tuple[int, float, int]] = []  # (feature, threshold, mask)
        treatment_masks = np.full((len(trees), n_treatments), _ALL_LEAVES_MASK, np.uint32)
        leaf_values = np.zeros((len(trees), len(LEAF_SLOTS)))

        def add_subtree(tree_index: int, node: dict[str, Any], first_bit: int) -> int:
            """Assign bits from `first_bit` to the leaves under `node`, and return the next free bit."""
            if "leaf_value" in node:
                leaf_values[tree_index, LEAF_SLOTS[first_bit]] = node["leaf_value"]
                return first_bit + 1
            first_right_bit = add_subtree(tree_index, node["left_child"], first_bit)
            mask = _ALL_LEAVES_MASK - (2**first_right_bit - 2**first_bit)
            if node["decision_type"] == "==":
                left_treatments = [int(code) for code in str(node["threshold"]).split("||")]
                goes_right = np.ones(n_treatments, bool)
                goes_right[left_treatments] = False
                treatment_masks[tree_index, goes_right] &= mask
            else:
                nodes.append((node["split_feature"], node["threshold"], mask))
            return add_subtree(tree_index, node["right_child"], first_right_bit)

        for tree_index, tree in enumerate(trees):
            add_subtree(tree_index, tree, 0)
            node_offsets.append(len(nodes))
        split_features, thresholds, masks = np.reshape(nodes, (-1, 3)).T
        return cls(
            node_offsets=np.array(node_offsets, np.int32),
            split_features=split_features.astype(np.int32),
            thresholds=_round_down_to_float32(thresholds),
            masks=masks.astype(np.uint32),
            treatment_masks=treatment_masks,
            leaf_values=leaf_values,
            n_classes=model["num_tree_per_iteration"],
        )

    def __call__(self, x: Array) -> Array:
        """Return the (K, n) predictions, or the (classes, n) logits, for the (n, p) float32 `x`."""
        max_feature = self.split_features.max(initial=-1)
        if x.shape[1] <= max_feature:
            raise ValueError(
                f"x has {x.shape[1]} columns, but the trees split on column {max_feature}"
            )
        n_treatments = self.treatment_masks.shape[1]
        predictions = np.zeros((self.n_classes, n_treatments, len(x)))
        accumulate_leaf_values(
            np.ascontiguousarray(x.T),
            self.node_offsets,
            self.split_features,
            self.thresholds,
            self.masks,
            self.treatment_masks,
            self.leaf_values,
            predictions,
        )
        return predictions.reshape(self.n_classes * n_treatments, len(x))


def _round_down_to_float32(thresholds: Array) -> Array:
    """Round `thresholds` down, so that x <= threshold is unchanged for every float32 x."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)


def train_booster(
    x: Array,
    y: Array,
    weights: Array,
    validation_mask: Array,
    seed: int,
    context: RunContext,
    offset: Array | None = None,
    max_trees: int | None = None,
    **lightgbm_parameters: Any,
) -> Any:
    """Train and return a LightGBM booster, on one thread so that the result is reproducible.

    Args:
        x: (n, p) features.
        y: (n,) targets.
        weights: (n,) sample weights.
        validation_mask: (n,) mask of the rows that are held out for early stopping.
        seed: LightGBM's random seed.
        context: Receives progress, and stops training at the time limit.
        offset: (n,) initial scores, to which the booster's predictions must be added.
        max_trees: The maximum number of boosting rounds; `defaults.MAX_BOOSTING_ROUNDS` if None.
        lightgbm_parameters: The objective, and any overrides of the default parameters.
    """
    import lightgbm  # Slow to import, and not needed where all propensities are known.

    n_rows = len(y)
    parameters = {
        "learning_rate": defaults.BOOSTING_LEARNING_RATE,
        "num_leaves": int(np.clip(n_rows ** (1 / 3) / 2, *defaults.BOOSTING_LEAF_COUNT_RANGE)),
        "max_bin": int(np.clip(4 * math.sqrt(n_rows), *defaults.BOOSTING_BIN_COUNT_RANGE)),
        "lambda_l2": 1.0,
        "num_threads": 1,
        "force_col_wise": True,
        "deterministic": True,
        "seed": seed,
        "verbose": -1,
        **lightgbm_parameters,
    }
    dataset = lightgbm.Dataset(x, y, weight=weights, init_score=offset, params=parameters)
    training_set = dataset.subset(np.flatnonzero(~validation_mask))
    validation_set = dataset.subset(np.flatnonzero(validation_mask))
    early_stopping = lightgbm.early_stopping(defaults.BOOSTING_EARLY_STOPPING_ROUNDS, verbose=False)

    def check_time_limit(state: Any) -> None:
        context.report_progress("growing trees")
        if not context.has_time_remaining():
            raise lightgbm.callback.EarlyStopException(
                state.iteration, state.evaluation_result_list
            )

    return lightgbm.train(
        parameters,
        training_set,
        max_trees or defaults.MAX_BOOSTING_ROUNDS,
        [validation_set],
        callbacks=[early_stopping, check_time_limit],
        keep_training_booster=True,
    )


def extend_booster(booster: Any, factor: float) -> Any:
    """Continue training `booster` in place to `factor` times its best iteration, and return it."""
    n_trees = min(int(factor * booster.best_iteration), defaults.MAX_BOOSTING_ROUNDS)
    for _ in range(n_trees - booster.current_iteration()):
        booster.update()
    booster.best_iteration = n_trees
    return booster


def copy_with_treatment_column(x: Array, codes: Array) -> Array:
    """Return a copy of the (n, p) `x` whose intercept column 0 holds the (n,) treatment `codes`."""
    pooled_x = np.array(x, order="C")
    pooled_x[:, 0] = codes
    return pooled_x
