# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Histograms of gains over one and two binned columns, and the values of the best trees on them.

`gains` is (n, width): each option's gain over the first, padded with 0 to an even width. A leaf's value
is the largest sum of a column of those, or 0. Cut c sends bins 0 to c to the lower child.
"""

from libc.stdint cimport uint8_t
from libc.string cimport memset

import numpy as np

cdef enum:
    MAX_BINS = 256
    BLOCK_COLUMNS = 4  # columns whose histograms are filled in one pass over the gains


def assign_bins(const double[::1] values, const double[::1] edges):
    """Return the number of `edges` below each of `values`. `edges` is sorted and has under 256 entries."""
    if edges.shape[0] >= MAX_BINS:
        raise ValueError(f"{edges.shape[0]} edges give more than {MAX_BINS} bins")
    result = np.empty(values.shape[0], np.uint8)
    cdef uint8_t[::1] out = result
    cdef double[MAX_BINS] padded_edges
    cdef Py_ssize_t i, index, step, first_step = 1
    for i in range(MAX_BINS):
        padded_edges[i] = edges[i] if i < edges.shape[0] else np.inf
    while 2 * first_step <= edges.shape[0]:
        first_step *= 2
    with nogil:
        for i in range(values.shape[0]):
            index = 0
            step = first_step
            while step:
                # A branchless binary search: a branch here would often be mispredicted.
                index += step * (padded_edges[index + step - 1] < values[i])
                step >>= 1
            out[i] = <uint8_t>index
    return result


cdef inline void add_vector(double *total, const double *values, Py_ssize_t width) noexcept nogil:
    """Add `values` to `total` in place. `width` is even."""
    cdef double even, odd
    cdef const double *end = values + width
    while values != end:
        # Both loads precede both stores, so that the compiler can use one SIMD instruction.
        even = total[0] + values[0]
        odd = total[1] + values[1]
        total[0] = even
        total[1] = odd
        total += 2
        values += 2


cdef inline double maximum(double a, double b) noexcept nogil:
    return a if a > b else b


cdef int _check_column(const uint8_t[::1] bins, Py_ssize_t n_bins, const double[:, ::1] gains) except -1 nogil:
    """Raise unless `bins` has a bin below `n_bins` for each row of `gains`, whose width is even."""
    cdef Py_ssize_t i
    cdef uint8_t max_bin = 0
    for i in range(bins.shape[0]):
        max_bin = max(max_bin, bins[i])
    if not max_bin < n_bins <= MAX_BINS:
        raise IndexError("a bin or the number of bins is out of range")
    if gains.shape[0] != bins.shape[0] or gains.shape[1] % 2:
        raise ValueError("gains must have a row for each record, and an even width")
    return 0


def sum_gains_by_bin(const uint8_t[::1] bins, Py_ssize_t n_bins, const double[:, ::1] gains):
    """Return the (n_bins, width) sums of the rows of `gains` in each of `bins`."""
    _check_column(bins, n_bins, gains)
    result = np.zeros((n_bins, gains.shape[1]))
    cdef double[:, ::1] sums = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(bins.shape[0]):
            add_vector(&sums[bins[i], 0], &gains[i, 0], gains.shape[1])
    return result


cdef void scan_cut_pairs(
    double *sums, Py_ssize_t n_bins_x, Py_ssize_t n_bins_y, Py_ssize_t width, double *best_x, double *best_y
) noexcept nogil:
    """Update the best child values of two columns x and y from their joint histogram `sums`.

    `sums` is (n_bins_x, n_bins_y, width), and is overwritten by its 2-D prefix sums. `best_x` and `best_y`
    are (bins, 2): the running maximum value of a stump below and above each cut of that column.
    """
    cdef Py_ssize_t i, j, k, row_size = n_bins_y * width
    # The leaf values of the four quadrants, named by the cuts that they lie below.
    cdef double both, only_x, only_y, neither
    cdef const double *below_both
    cdef const double *below_x
    cdef const double *below_y
    cdef const double *total = sums + n_bins_x * row_size - width
    for i in range(n_bins_x):
        for j in range(1, n_bins_y):
            add_vector(sums + i * row_size + j * width, sums + i * row_size + (j - 1) * width, width)
        if i:
            add_vector(sums + i * row_size, sums + (i - 1) * row_size, row_size)
    for i in range(n_bins_x):
        below_x = sums + (i + 1) * row_size - width
        for j in range(n_bins_y):
            below_both = sums + i * row_size + j * width
            below_y = total - row_size + (j + 1) * width
            both = only_x = only_y = neither = 0
            for k in range(width):
                both = maximum(below_both[k], both)
                only_x = maximum(below_x[k] - below_both[k], only_x)
                only_y = maximum(below_y[k] - below_both[k], only_y)
                neither = maximum(total[k] - below_x[k] - (below_y[k] - below_both[k]), neither)
            best_x[2 * i] = maximum(both + only_x, best_x[2 * i])
            best_x[2 * i + 1] = maximum(only_y + neither, best_x[2 * i + 1])
            best_y[2 * j] = maximum(both + only_y, best_y[2 * j])
            best_y[2 * j + 1] = maximum(only_x + neither, best_y[2 * j + 1])


def compute_best_child_values(
    const uint8_t[:, ::1] bins, const Py_ssize_t[::1] n_bins, const double[:, ::1] gains, Py_ssize_t j
):
    """Return the (columns, max(n_bins), 2) values of the best stump below and above each cut.

    `bins` is (columns, n). Only the pairs of column `j` with itself and with later columns are searched,
    so the elementwise maximum over all `j` covers every pair.
    """
    if not 0 <= j < bins.shape[0] == n_bins.shape[0]:
        raise IndexError("j must be a column of bins, and n_bins have an entry for each column")
    cdef Py_ssize_t column
    with nogil:
        for column in range(j, bins.shape[0]):
            _check_column(bins[column], n_bins[column], gains)
    cdef Py_ssize_t max_bin_count = max(n_bins)
    cdef Py_ssize_t width = gains.shape[1]
    cdef Py_ssize_t n_rows = bins.shape[1]
    result = np.zeros((bins.shape[0], max_bin_count, 2))
    cdef double[:, :, ::1] best = result
    cdef double[:, ::1] sums = np.empty((BLOCK_COLUMNS, n_bins[j] * max_bin_count * width))
    cdef Py_ssize_t block_start = j, block_size, i, k, bin_j
    with nogil:
        while block_start < bins.shape[0]:
            block_size = min(<Py_ssize_t>BLOCK_COLUMNS, bins.shape[0] - block_start)
            for k in range(block_size):
                memset(&sums[k, 0], 0, n_bins[j] * n_bins[block_start + k] * width * sizeof(double))
            for i in range(n_rows):
                bin_j = bins[j, i]
                for k in range(block_size):
                    add_vector(
                        &sums[k, (bin_j * n_bins[block_start + k] + bins[block_start + k, i]) * width],
                        &gains[i, 0],
                        width,
                    )
            for k in range(block_size):
                scan_cut_pairs(
                    &sums[k, 0],
                    n_bins[j],
                    n_bins[block_start + k],
                    width,
                    &best[j, 0, 0],
                    &best[block_start + k, 0, 0],
                )
            block_start += block_size
    return result
