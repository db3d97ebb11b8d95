# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Unequal-probability sampling of packed records, and copying of the sample between tiles.

A record's index is tile * TILE + lane.
"""

from cython cimport floating
from libc.math cimport sqrt
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint64_t

import numpy as np

cdef enum:
    TILE = 64

ctypedef fused item_t:
    int8_t
    int16_t
    int32_t
    int64_t


def draw_systematic_sample(
    const floating[:, ::1] norms, const double[::1] factors, double min_probability, double start
):
    """Return the indices and inclusion probabilities of a systematic sample of the records.

    A record's probability is clip(sqrt(norms[tile, lane] * factors[tile]), min_probability, 1). It is
    drawn when the cumulative probability, from a uniform `start` in [0, 1), passes an integer.
    """
    if factors.shape[0] != norms.shape[0]:
        raise ValueError("each tile needs a factor")
    indices = np.empty(norms.size + 1, np.int64)
    probabilities = np.empty(norms.size + 1)
    cdef int64_t[::1] index_view = indices
    cdef double[::1] probability_view = probabilities
    cdef Py_ssize_t tile, lane, n_drawn = 0
    cdef double square, probability
    cdef double min_square = min_probability * min_probability
    # The running total is in fixed point, because integer addition has lower latency.
    cdef uint64_t one = <uint64_t>1 << 40
    cdef uint64_t total = <uint64_t>(start * one)
    with nogil:
        for tile in range(norms.shape[0]):
            for lane in range(norms.shape[1]):
                square = norms[tile, lane] * factors[tile]
                square = square if square > min_square else min_square
                probability = sqrt(square if square < 1 else 1)
                total += <int64_t>(probability * one)
                # Branchless: always write the record, and advance only if it is drawn.
                index_view[n_drawn] = tile * norms.shape[1] + lane
                probability_view[n_drawn] = probability
                n_drawn += total >= one
                total &= one - 1
    return indices[:n_drawn].copy(), probabilities[:n_drawn].copy()


def take_lanes(const item_t[:, :, :] source, const int64_t[::1] indices, item_t[:, :, :] out):
    """Copy the lanes at `indices` of (tiles, rows, TILE) `source` to the first lanes of `out`."""
    _check_indices(source.shape[0], source.shape[1], indices, out.shape[0], out.shape[1])
    if source.shape[2] != TILE or out.shape[2] != TILE:
        raise ValueError("a row must have a tile's length")
    if not (_has_contiguous_tiles(source) and _has_contiguous_tiles(out)):
        raise ValueError("the rows of a tile must be contiguous")
    cdef Py_ssize_t i, row, n_rows = source.shape[1]
    cdef const item_t *source_lane
    cdef item_t *out_lane
    if not n_rows:
        return
    with nogil:
        for i in range(indices.shape[0]):
            source_lane = &source[indices[i] // TILE, 0, indices[i] % TILE]
            out_lane = &out[i // TILE, 0, i % TILE]
            for row in range(n_rows):
                out_lane[row * TILE] = source_lane[row * TILE]


def take_lane_bits(const int64_t[:, :, :] source, const int64_t[::1] indices, int64_t[:, :, :] out):
    """Copy lanes like `take_lanes`, for rows of 64 packed bits. `out` must be zeroed."""
    _check_indices(source.shape[0], source.shape[1], indices, out.shape[0], out.shape[1])
    if source.shape[2] != 1 or out.shape[2] != 1:
        raise ValueError("a row of bits must be one word")
    cdef Py_ssize_t i, row
    cdef uint64_t bit
    with nogil:
        for i in range(indices.shape[0]):
            for row in range(source.shape[1]):
                bit = <uint64_t>source[indices[i] // TILE, row, 0] >> indices[i] % TILE & 1
                out[i // TILE, row, 0] |= bit << i % TILE


cdef _check_indices(
    Py_ssize_t n_tiles,
    Py_ssize_t n_rows,
    const int64_t[::1] indices,
    Py_ssize_t n_out_tiles,
    Py_ssize_t n_out_rows,
):
    """Raise IndexError unless every index is in the source, and the output can hold them all."""
    unsigned_indices = np.asarray(indices).view(np.uint64)  # Negative indices become too large.
    if (
        n_rows != n_out_rows
        or len(unsigned_indices) > n_out_tiles * TILE
        or (unsigned_indices >= n_tiles * TILE).any()
    ):
        raise IndexError("the indices and the tiles do not match")


cdef bint _has_contiguous_tiles(const item_t[:, :, :] tiles) except -1:
    return tiles.shape[0] == 0 or np.asarray(tiles[0]).flags.c_contiguous
