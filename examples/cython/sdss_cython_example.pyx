# cython: language_level=3, boundscheck=False
"""Call the kernels from Cython without the GIL, on one stage of arrays with any strides."""

from cython cimport floating
from libc.stdint cimport int64_t

from sdss_fast.capi cimport (
    SDSS_OK, SDSS_PRODUCT, sdss_linear, sdss_linear_create, sdss_linear_free, sdss_linear_pass,
    sdss_linear_stage, sdss_log, sdss_score_stage, sdss_surrogate,
)

import numpy as np


cdef sdss_log make_log(int64_t k, const int64_t[:] treatments, const floating[:] weights):
    """Return the log of one stage with `k` treatments. The C API counts strides in elements."""
    cdef Py_ssize_t item_size = sizeof(floating)
    return sdss_log(
        k, &treatments[0], treatments.strides[0] // 8, &weights[0], weights.strides[0] // item_size, NULL, 0, 0
    )


def surrogate(const floating[:, :] scores, const int64_t[:] treatments, const floating[:] weights, int repeats=1):
    """Return J and its gradient in the (n, K) `scores`. `repeats` repeats the call, for timing."""
    if not scores.shape[0] == treatments.shape[0] == weights.shape[0]:
        raise ValueError("scores, treatments and weights must have the same length")
    cdef floating[:, ::1] gradient = np.empty_like(scores, order="C")
    cdef int item_size = sizeof(floating)
    cdef int status = 0
    cdef sdss_score_stage stage = sdss_score_stage(
        &scores[0, 0], scores.strides[0] // item_size, scores.strides[1] // item_size,
        &gradient[0, 0], gradient.shape[1], 1, make_log(scores.shape[1], treatments, weights),
    )
    cdef double value = 0
    with nogil:
        for _ in range(repeats):
            status = sdss_surrogate(&stage, 1, scores.shape[0], item_size, SDSS_PRODUCT, &value)
    if status != SDSS_OK:
        raise ValueError(f"status {status}")
    return value, np.asarray(gradient)


cdef class Linear:
    """Linear scores on records that are packed once."""

    cdef sdss_linear *packed

    def pack(self, const floating[:, :] features, const int64_t[:] treatments, const floating[:] weights, int k):
        """Pack one stage with (n, p) `features` and `k` treatments, and return self."""
        if not features.shape[0] == treatments.shape[0] == weights.shape[0]:
            raise ValueError("features, treatments and weights must have the same length")
        cdef int item_size = sizeof(floating)
        cdef sdss_linear_stage stage = sdss_linear_stage(
            &features[0, 0], features.shape[1],
            features.strides[0] // item_size, features.strides[1] // item_size,
            make_log(k, treatments, weights),
        )
        cdef char[200] message
        message[0] = 0
        sdss_linear_free(self.packed)
        cdef int status = sdss_linear_create(
            &stage, 1, features.shape[0], item_size, SDSS_PRODUCT, &self.packed, message, sizeof(message)
        )
        if status != SDSS_OK:
            raise ValueError(message.decode() or "bad argument")
        return self

    def evaluate_range(self, const double[::1] theta, int64_t begin, int64_t end, int repeats=1):
        """Return the contribution of the records in [`begin`, `end`) to J and to its gradient."""
        cdef double[::1] gradient = np.empty(theta.shape[0])
        cdef double value = 0
        cdef int status = 0
        with nogil:
            for _ in range(repeats):
                status = sdss_linear_pass(self.packed, &theta[0], theta.shape[0], begin, end, &value, &gradient[0])
        if status != SDSS_OK:
            raise ValueError(f"status {status}")
        return value, np.asarray(gradient)

    def __dealloc__(self):
        sdss_linear_free(self.packed)
