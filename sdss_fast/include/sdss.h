/* libsdss: the kernels of sdss_fast, for any language that can call C.
 *
 * Every function may be called from any thread. Each returns a status, and success is SDSS_OK, which
 * is not 0. SDSS_FAILED means that memory ran out, or that the library has no code for this CPU.
 *
 * Strides are in elements, not bytes: a "stride" is the distance between records, and a "step" the
 * distance between columns. Pointers marked "real" point to float or double, according to
 * `precision`. The pointer to an empty array may be NULL. A 64-bit platform is required.
 */
#ifndef SDSS_H
#define SDSS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { SDSS_FAILED = 0, SDSS_OK = 1, SDSS_BAD_ARGUMENT = 2, SDSS_BAD_DATA = 3 };
enum { SDSS_PRODUCT = 0, SDSS_SOFTMAX = 1 };
enum { SDSS_FLOAT32 = 4, SDSS_FLOAT64 = 8 };

/* The observed treatments, weights and eligibility of one stage. */
typedef struct {
    int64_t n_treatments;
    const int64_t *treatments; /* codes from 0, or -1 for no decision */
    int64_t treatment_stride;
    const void *weights; /* real; NULL if this stage has none */
    int64_t weight_stride;
    const uint8_t *eligible; /* n x n_treatments; NULL if all treatments are eligible */
    int64_t eligible_stride, eligible_step;
} sdss_log;

typedef struct {
    const void *scores; /* real, n x n_treatments */
    int64_t score_stride, score_step;
    void *gradients; /* real, n x n_treatments; overwritten */
    int64_t gradient_stride, gradient_step;
    sdss_log log;
} sdss_score_stage;

typedef struct {
    const void *features; /* real, n x n_features */
    int64_t n_features, feature_stride, feature_step;
    sdss_log log;
} sdss_linear_stage;

/* A validated and packed copy of the records. */
typedef struct sdss_linear sdss_linear;

#ifndef SDSS_FAST_H /* sdss_fast.h provides these functions through sdss_api instead. */

/* Write the objective J of the scores to *value, and its gradient to each stage's `gradients`. */
int sdss_surrogate(const sdss_score_stage *stages, int64_t n_stages, int64_t n_records,
                   int precision, int surrogate, double *value);

/* Validate and pack the records into *linear, which sdss_linear_free releases. On SDSS_BAD_DATA,
 * `message` (which may be NULL) names the stage, column and row. */
int sdss_linear_create(const sdss_linear_stage *stages, int64_t n_stages, int64_t n_records,
                       int precision, int surrogate, sdss_linear **linear, char *message,
                       size_t message_size);

/* Compute the contribution of records [begin, end) to J and to its gradient; disjoint ranges sum to
 * the total. theta and gradient have `size` entries: a (n_treatments - 1) x n_features block for
 * each stage. Several threads may use one `linear` concurrently. */
int sdss_linear_pass(const sdss_linear *linear, const double *theta, int64_t size, int64_t begin,
                     int64_t end, double *value, double *gradient);

void sdss_linear_free(sdss_linear *linear);

/* Return the selected CPU target: "avx512", "avx2" or "baseline"; or NULL if the CPU supports none. */
const char *sdss_target(void);

#endif

#ifdef __cplusplus
}
#endif
#endif
