# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Loops over lists of varying length. Record i's list is items[spans[i, 0] : spans[i, 1]]."""

from libc.stdint cimport INT16_MAX, int16_t, int32_t, int64_t

import numpy as np

ctypedef fused item_t:
    int32_t
    int64_t

cpdef enum ListErrorCode:
    UNKNOWN = -2  # an item is outside range(width)
    REPEATED = -3  # an item occurs twice
    NOT_LISTED = -4  # the target is not in the list


cdef (int64_t, int64_t) _check_spans(const int64_t[:, :] spans, Py_ssize_t item_count) except *:
    """Raise unless every span lies within `item_count` items. Return the maximum and total length."""
    cdef Py_ssize_t i
    cdef int64_t max_length = 0, total_length = 0
    if spans.shape[1] != 2:
        raise ValueError(f"spans must have 2 columns, not {spans.shape[1]}")
    for i in range(spans.shape[0]):
        if not 0 <= spans[i, 0] <= spans[i, 1] <= item_count:
            raise IndexError(f"the span of list {i} is outside the {item_count} items")
        max_length = max(max_length, spans[i, 1] - spans[i, 0])
        total_length += spans[i, 1] - spans[i, 0]
    return max_length, total_length


def find_positions(const item_t[::1] items, const int64_t[:, :] spans, const int64_t[:] targets, Py_ssize_t width):
    """Return the int16 position of `targets[i]` in list i, for every i.

    The result is -1 if the target is negative, and a `ListErrorCode` if the list is invalid or
    lacks the target.
    """
    _check_spans(spans, items.shape[0])
    if targets.shape[0] != spans.shape[0] or width < 0:
        raise ValueError("each list needs one item to find, and width must not be negative")
    positions = np.empty(spans.shape[0], np.int16)
    cdef int16_t[::1] out = positions
    cdef int32_t[::1] last_seen = np.zeros(width + 1, np.int32)  # by item: 1 + the last list with it
    cdef Py_ssize_t i, entry, item, position
    with nogil:
        for i in range(spans.shape[0]):
            position = NOT_LISTED if targets[i] >= 0 else -1
            for entry in range(spans[i, 0], spans[i, 1]):
                item = items[entry]
                if item < 0 or item >= width or last_seen[item] == i + 1:
                    position = REPEATED if 0 <= item < width else UNKNOWN
                    break
                last_seen[item] = i + 1
                position = entry - spans[i, 0] if item == targets[i] else position
            out[i] = <int16_t>position
    return positions


def gather_items(const item_t[::1] items, const int64_t[:, :] spans, int32_t[::1] out):
    """Concatenate the lists into `out`."""
    cdef Py_ssize_t i, entry, n_written = 0
    cdef int64_t total_length = _check_spans(spans, items.shape[0])[1]
    if out.shape[0] != total_length:
        raise ValueError(f"out has {out.shape[0]} entries, but the lists have {total_length}")
    with nogil:
        for i in range(spans.shape[0]):
            for entry in range(spans[i, 0], spans[i, 1]):
                out[n_written] = <int32_t>items[entry]
                n_written += 1


def score_items(
    const item_t[::1] items,
    const int64_t[:, :] spans,
    const double[:, ::1] loadings,
    const double[:, ::1] features,
    const double[:, ::1] effects,
    double[:, ::1] out,
):
    """Set out[j, i] = dot(loadings[i], [*features[item], *effects[item]]) for item j of list i."""
    cdef Py_ssize_t i, entry, k, item, n_features = features.shape[1], n_effects = effects.shape[1]
    cdef double even_sum, odd_sum  # Two accumulators shorten the dependency chain.
    cdef int64_t max_length = _check_spans(spans, items.shape[0])[0]
    if (
        (loadings.shape[0], loadings.shape[1]) != (spans.shape[0], n_features + n_effects)
        or effects.shape[0] != features.shape[0]
        or out.shape[0] < max_length
        or out.shape[1] != spans.shape[0]
    ):
        raise ValueError("the shapes of spans, loadings, features, effects and out do not match")
    with nogil:
        for i in range(spans.shape[0]):
            for entry in range(spans[i, 0], spans[i, 1]):
                item = items[entry]
                even_sum = 0
                odd_sum = 0
                if <size_t>item >= <size_t>features.shape[0]:
                    with gil:
                        raise IndexError(f"list {i}: the item {item} has no row of features")
                for k in range(n_features // 2):
                    even_sum += loadings[i, 2 * k] * features[item, 2 * k]
                    odd_sum += loadings[i, 2 * k + 1] * features[item, 2 * k + 1]
                if n_features % 2:
                    even_sum += loadings[i, n_features - 1] * features[item, n_features - 1]
                for k in range(n_effects):
                    odd_sum += loadings[i, n_features + k] * effects[item, k]
                out[entry - spans[i, 0], i] = even_sum + odd_sum


def argmax_items(const item_t[::1] items, const int64_t[:, :] spans, const double[:, ::1] scores):
    """Return the position of each list's maximum score. Ties go to the lowest item, in any order."""
    cdef int64_t max_length = _check_spans(spans, items.shape[0])[0]
    if not max(max_length, 1) <= scores.shape[0] <= INT16_MAX or scores.shape[1] != spans.shape[0]:
        raise ValueError("scores must have a row for each position and a column for each list")
    positions = np.zeros(spans.shape[0], np.int16)
    cdef int16_t[::1] out = positions
    cdef Py_ssize_t i, j, start, best_position
    cdef double best_score, score
    with nogil:
        for i in range(spans.shape[0]):
            start = spans[i, 0]
            best_position = 0
            best_score = scores[0, i]
            for j in range(1, spans[i, 1] - start):
                score = scores[j, i]
                if score == best_score and items[start + j] < items[start + best_position]:
                    best_position = j
                # Branchless, because the comparison is unpredictable.
                best_position += (j - best_position) * (score > best_score)
                best_score = score if score > best_score else best_score
            out[i] = <int16_t>best_position
    return positions
