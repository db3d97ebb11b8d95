# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Branch-free prediction for small trees, in blocks of rows. `boosting.py` describes the bitvector format."""

from libc.stdint cimport int32_t, uint32_t

cdef enum:
    BLOCK_SIZE = 256
    MAX_LEAVES = 32  # the bits of a mask

cdef uint32_t DE_BRUIJN = 0x077CB531  # A de Bruijn sequence: its top five bits differ for every shift.
# LEAF_SLOTS[leaf] is the perfect hash of 1 << leaf, and the leaf's column in `leaf_values`.
LEAF_SLOTS = [(<object>DE_BRUIJN << leaf >> 27) % 32 for leaf in range(32)]


def accumulate_leaf_values(
    const float[:, ::1] columns,
    const int32_t[::1] node_offsets,
    const int32_t[::1] split_features,
    const float[::1] thresholds,
    const uint32_t[::1] masks,
    const uint32_t[:, ::1] treatment_masks,
    const double[:, ::1] leaf_values,
    double[:, :, ::1] out,
):
    """Add each tree's predictions for the (p, n) `columns` to `out`, which is (classes, treatments, n).

    Tree t owns nodes node_offsets[t] to node_offsets[t + 1], and adds to out[t % classes]. The other
    arguments are the fields of `BitvectorTreePredictor`.
    """
    cdef uint32_t[BLOCK_SIZE] reachable
    cdef uint32_t mask, remaining
    cdef float threshold
    cdef const float *x
    cdef const double *tree_values
    cdef double *out_row
    cdef Py_ssize_t block, tree, node, a, i, n
    if (
        node_offsets.shape[0] != leaf_values.shape[0] + 1
        or leaf_values.shape[1] != MAX_LEAVES
        or not split_features.shape[0] == thresholds.shape[0] == masks.shape[0]
        or (treatment_masks.shape[0], treatment_masks.shape[1]) != (leaf_values.shape[0], out.shape[1])
        or out.shape[0] == 0
        or out.shape[2] != columns.shape[1]
    ):
        raise ValueError("the shapes of the trees, the columns and out do not match")
    for tree in range(leaf_values.shape[0]):
        if not 0 <= node_offsets[tree] <= node_offsets[tree + 1] <= split_features.shape[0]:
            raise IndexError(f"the nodes of tree {tree} are out of range")
    for node in range(split_features.shape[0]):
        if not 0 <= split_features[node] < columns.shape[0]:
            raise IndexError(f"node {node} reads column {split_features[node]} of {columns.shape[0]}")
    with nogil:
        for block in range((out.shape[2] + BLOCK_SIZE - 1) // BLOCK_SIZE):
            n = min(<Py_ssize_t>BLOCK_SIZE, out.shape[2] - block * BLOCK_SIZE)
            for tree in range(leaf_values.shape[0]):
                for i in range(n):
                    reachable[i] = 0xFFFFFFFFU
                for node in range(node_offsets[tree], node_offsets[tree + 1]):
                    x = &columns[split_features[node], block * BLOCK_SIZE]
                    threshold = thresholds[node]
                    mask = masks[node]
                    for i in range(n):
                        # A true comparison negates to all ones, so a row that goes left clears no bit.
                        reachable[i] &= mask | -<uint32_t>(x[i] <= threshold)
                tree_values = &leaf_values[tree, 0]
                for a in range(out.shape[1]):
                    out_row = &out[tree % out.shape[0], a, block * BLOCK_SIZE]
                    mask = treatment_masks[tree, a]
                    for i in range(n):
                        remaining = reachable[i] & mask
                        # remaining & -remaining is the lowest set bit, which is the row's leaf.
                        out_row[i] += tree_values[<uint32_t>((remaining & -remaining) * DE_BRUIJN) >> 27]
