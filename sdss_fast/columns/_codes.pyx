# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Counts codes without a copy. numpy.bincount would first widen and scan them."""

from libc.stdint cimport int16_t, int32_t, int64_t

import numpy as np

cdef enum:
    N_COPIES = 4  # Independent counters, so that a run of equal codes is not serialised on one.

ctypedef fused code_t:
    int16_t
    int32_t


def count_codes(const code_t[:] codes, Py_ssize_t n_codes):
    """Return the count of each code from 0 to n_codes - 1, and last the count of all other codes."""
    if n_codes < 0:
        raise ValueError(f"n_codes must not be negative, but is {n_codes}")
    counts_array = np.zeros((N_COPIES, n_codes + 1), np.int64)
    cdef int64_t[:, ::1] counts = counts_array
    cdef size_t i
    with nogil:
        for i in range(<size_t>codes.shape[0]):
            # The unsigned cast sends negative codes to the last counter, without a branch.
            counts[i % N_COPIES, min(<size_t>codes[i], <size_t>n_codes)] += 1
    return np.add.reduce(counts_array)
