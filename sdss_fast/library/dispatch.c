/* Selects the fastest kernels that the CPU supports when the library is loaded, and forwards to them.
 *
 * In Numba's calling convention, the first two arguments point to the result and to the exception info.
 * The return value is 0 unless the function raised. */
#include <stdlib.h>

#include "sdss.h"

typedef int Surrogate(int64_t *, void **, const void *, int64_t, int64_t, int64_t, int64_t, void *, void *);
typedef int Create(int64_t *, void **, const void *, int64_t, int64_t, int64_t, int64_t, void *, char *, size_t, void *);
typedef int Pass(int64_t *, void **, const void *, const void *, int64_t, int64_t, int64_t, void *, void *, void *);

static struct Kernels {
    const char *target;
    Surrogate *surrogate[2]; /* index 0 for float, 1 for double */
    Create *create[2];
    Pass *pass[2];
} kernels;

#define BOTH_PRECISIONS(target, name) sdss_##target##_##name##_4, sdss_##target##_##name##_8
#define USE_TARGET(target)                                                        \
    extern Surrogate BOTH_PRECISIONS(target, surrogate);                          \
    extern Create BOTH_PRECISIONS(target, linear_create);                         \
    extern Pass BOTH_PRECISIONS(target, linear_pass);                             \
    kernels = (struct Kernels){#target, {BOTH_PRECISIONS(target, surrogate)},     \
                               {BOTH_PRECISIONS(target, linear_create)},          \
                               {BOTH_PRECISIONS(target, linear_pass)}}
#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature))
#define HAS_AVX2 (HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))

__attribute__((constructor)) static void select_kernels(void) {
#ifdef SDSS_HAS_BASELINE
    USE_TARGET(baseline);
#endif
#ifdef SDSS_HAS_AVX2
    if (HAS_AVX2) {
        USE_TARGET(avx2);
    }
#endif
#ifdef SDSS_HAS_AVX512
    if (HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") && HAS("avx512vl")) {
        USE_TARGET(avx512);
    }
#endif
}

#define FORWARD(name, precision, ...)                                                               \
    int64_t status;                                                                                 \
    void *exception;                                                                                \
    if (!kernels.target || kernels.name[(precision) == SDSS_FLOAT64](&status, &exception, __VA_ARGS__, NULL)) \
        return SDSS_FAILED;                                                                         \
    return (int)status

int sdss_surrogate(const sdss_score_stage *stages, int64_t n_stages, int64_t n_records,
                   int precision, int surrogate, double *value) {
    FORWARD(surrogate, precision, stages, n_stages, n_records, precision, surrogate, value);
}

int sdss_linear_create(const sdss_linear_stage *stages, int64_t n_stages, int64_t n_records,
                       int precision, int surrogate, sdss_linear **linear, char *message,
                       size_t message_size) {
    if (linear) *linear = NULL;
    FORWARD(create, precision, stages, n_stages, n_records, precision, surrogate, linear, message, message_size);
}

int sdss_linear_pass(const sdss_linear *linear, const double *theta, int64_t size, int64_t begin,
                     int64_t end, double *value, double *gradient) {
    if (!linear) return SDSS_BAD_ARGUMENT;
    /* The first field of the handle is its precision. */
    FORWARD(pass, *(const int64_t *)linear, linear, theta, size, begin, end, value, gradient);
}

void sdss_linear_free(sdss_linear *linear) { free(linear); }

const char *sdss_target(void) { return kernels.target; }
