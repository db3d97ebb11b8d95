# The Cython API. sdss.h documents it; add sdss_fast.get_include() to your include path.

from libc.stdint cimport int64_t, uint8_t


cdef extern from "sdss_fast.h" nogil:
    enum: SDSS_FAILED, SDSS_OK, SDSS_BAD_ARGUMENT, SDSS_BAD_DATA
    enum: SDSS_PRODUCT, SDSS_SOFTMAX
    enum: SDSS_FLOAT32, SDSS_FLOAT64

    ctypedef struct sdss_log:
        int64_t n_treatments
        const int64_t *treatments
        int64_t treatment_stride
        const void *weights
        int64_t weight_stride
        const uint8_t *eligible
        int64_t eligible_stride, eligible_step

    ctypedef struct sdss_score_stage:
        const void *scores
        int64_t score_stride, score_step
        void *gradients
        int64_t gradient_stride, gradient_step
        sdss_log log

    ctypedef struct sdss_linear_stage:
        const void *features
        int64_t n_features, feature_stride, feature_step
        sdss_log log

    ctypedef struct sdss_linear:
        pass


cdef int sdss_surrogate(
    const sdss_score_stage *stages, int64_t n_stages, int64_t n_records, int precision,
    int surrogate, double *value,
) noexcept nogil

cdef int sdss_linear_create(
    const sdss_linear_stage *stages, int64_t n_stages, int64_t n_records, int precision,
    int surrogate, sdss_linear **linear, char *message, size_t message_size,
) noexcept nogil

cdef int sdss_linear_pass(
    const sdss_linear *linear, const double *theta, int64_t size, int64_t begin, int64_t end,
    double *value, double *gradient,
) noexcept nogil

cdef void sdss_linear_free(sdss_linear *linear) noexcept nogil
