# cython: language_level=3
"""The C and Cython API in a Python process. It forwards to `kernels.c_api`, compiled on first use."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport free

from .kernels.c_api import FUNCTIONS, get_signature
from .kernels.compiler import compile_callback


cdef extern from "sdss_fast.h":
    enum: SDSS_API_VERSION

    ctypedef struct sdss_api:
        int version
        int (*surrogate)(const sdss_score_stage *, int64_t, int64_t, int, int, double *) noexcept nogil
        int (*linear_create)(
            const sdss_linear_stage *, int64_t, int64_t, int, int, sdss_linear **, char *, size_t
        ) noexcept nogil
        int (*linear_pass)(
            const sdss_linear *, const double *, int64_t, int64_t, int64_t, double *, double *
        ) noexcept nogil
        void (*linear_free)(sdss_linear *) noexcept nogil

ctypedef int64_t (*Surrogate)(const void *, int64_t, int64_t, int64_t, int64_t, void *, void *) noexcept nogil
ctypedef int64_t (*Create)(
    const void *, int64_t, int64_t, int64_t, int64_t, void *, char *, size_t, void *
) noexcept nogil
ctypedef int64_t (*Pass)(const void *, const void *, int64_t, int64_t, int64_t, void *, void *, void *) noexcept nogil

cdef enum:  # in the order of FUNCTIONS
    SURROGATE, CREATE, PASS

cdef void *addresses[3][2]  # indexed by [function_index][is_double]; NULL until compiled
_compiled = []  # These references keep the compiled code from being freed.


cdef void compile_kernel(int function_index, bint is_double) noexcept with gil:
    """Compile one function of FUNCTIONS, and store its address."""
    name = list(FUNCTIONS)[function_index]
    signature = get_signature(name, 8 if is_double else 4)
    callback = compile_callback(FUNCTIONS[name], signature)
    _compiled.append(callback)
    addresses[function_index][is_double] = <void *><size_t>callback.address


cdef inline void *get_kernel(int function_index, int64_t precision) noexcept nogil:
    """Return the address of a kernel, compiling it if necessary, or NULL if compilation fails."""
    cdef bint is_double = precision == SDSS_FLOAT64
    if addresses[function_index][is_double] == NULL:
        compile_kernel(function_index, is_double)
    return addresses[function_index][is_double]


cdef int sdss_surrogate(
    const sdss_score_stage *stages, int64_t n_stages, int64_t n_records, int precision,
    int surrogate, double *value,
) noexcept nogil:
    cdef Surrogate kernel = <Surrogate>get_kernel(SURROGATE, precision)
    if not kernel:
        return SDSS_FAILED
    return <int>kernel(stages, n_stages, n_records, precision, surrogate, value, NULL)


cdef int sdss_linear_create(
    const sdss_linear_stage *stages, int64_t n_stages, int64_t n_records, int precision,
    int surrogate, sdss_linear **linear, char *message, size_t message_size,
) noexcept nogil:
    if linear != NULL:
        linear[0] = NULL
    cdef Create kernel = <Create>get_kernel(CREATE, precision)
    # Compile PASS here too, so that sdss_linear_pass never takes the GIL.
    if not kernel or not get_kernel(PASS, precision):
        return SDSS_FAILED
    return <int>kernel(stages, n_stages, n_records, precision, surrogate, linear, message, message_size, NULL)


cdef int sdss_linear_pass(
    const sdss_linear *linear, const double *theta, int64_t size, int64_t begin, int64_t end,
    double *value, double *gradient,
) noexcept nogil:
    if linear == NULL:
        return SDSS_BAD_ARGUMENT
    # The first field of the handle is its precision.
    cdef Pass kernel = <Pass>get_kernel(PASS, (<const int64_t *>linear)[0])
    return <int>kernel(linear, theta, size, begin, end, value, gradient, NULL)


cdef void sdss_linear_free(sdss_linear *linear) noexcept nogil:
    free(linear)


cdef sdss_api api = sdss_api(
    SDSS_API_VERSION, sdss_surrogate, sdss_linear_create, sdss_linear_pass, sdss_linear_free
)
_C_API = PyCapsule_New(&api, "sdss_fast.capi._C_API", NULL)
