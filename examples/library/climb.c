/* Gradient ascent on linear scores, with no Python:
 *
 *     sdss-fast build-library lib
 *     cc climb.c -Ilib -Llib -lsdss -Wl,-rpath,"$PWD/lib" -o climb && ./climb
 */
#include <stdio.h>

#include "sdss.h"

enum { N_RECORDS = 1000, N_FEATURES = 2, N_TREATMENTS = 3 };
enum { N_PARAMETERS = (N_TREATMENTS - 1) * N_FEATURES };

int main(void) {
    /* Feature 0 is the intercept. Treatment 2 is optimal where feature 1 is positive, and 1 elsewhere. */
    static float features[N_RECORDS][N_FEATURES];
    static float weights[N_RECORDS];
    static int64_t treatments[N_RECORDS];
    for (int i = 0; i < N_RECORDS; i++) {
        features[i][0] = 1;
        features[i][1] = (i - N_RECORDS / 2) / 250.0f;
        treatments[i] = i % N_TREATMENTS;
        int optimal = features[i][1] > 0 ? 2 : 1;
        weights[i] = treatments[i] == optimal ? N_TREATMENTS : 0; /* outcome / propensity */
    }

    sdss_log log = {N_TREATMENTS, treatments, 1, weights, 1, NULL, 0, 0};
    sdss_linear_stage stage = {features, N_FEATURES, N_FEATURES, 1, log};
    sdss_linear *linear;
    char message[200] = "";
    int status = sdss_linear_create(&stage, 1, N_RECORDS, SDSS_FLOAT32, SDSS_PRODUCT, &linear,
                                    message, sizeof message);
    double theta[N_PARAMETERS] = {0};
    double gradient[N_PARAMETERS];
    double value = 0;
    for (int step = 0; step < 100 && status == SDSS_OK; step++) {
        status = sdss_linear_pass(linear, theta, N_PARAMETERS, 0, N_RECORDS, &value, gradient);
        for (int j = 0; j < N_PARAMETERS && status == SDSS_OK; j++) theta[j] += gradient[j];
    }
    sdss_linear_free(linear);
    if (status != SDSS_OK) {
        fprintf(stderr, "status %d %s\n", status, message);
        return 1;
    }
    printf("%s %.9g", sdss_target(), value);
    for (int j = 0; j < N_PARAMETERS; j++) printf(" %.9g", theta[j]);
    printf("\n");
    return 0;
}
