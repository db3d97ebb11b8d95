// The surrogate and its gradient for caller-supplied scores. Build it like climb.c, with c++.
#include <cmath>
#include <cstdio>
#include <vector>

#include "sdss.h"

int main() {
    const int64_t n_records = 100;
    const int64_t n_treatments = 4;
    std::vector<double> scores(n_records * n_treatments);
    std::vector<double> gradients(n_records * n_treatments);
    std::vector<double> weights(n_records, 1.0);
    std::vector<int64_t> treatments(n_records);
    for (int64_t i = 0; i < n_records * n_treatments; i++) scores[i] = std::sin(i);
    for (int64_t i = 0; i < n_records; i++) treatments[i] = i % n_treatments;

    const sdss_log log{n_treatments, treatments.data(), 1, weights.data(), 1, nullptr, 0, 0};
    const sdss_score_stage stage{scores.data(), n_treatments, 1, gradients.data(), n_treatments, 1, log};
    double value;
    if (sdss_surrogate(&stage, 1, n_records, SDSS_FLOAT64, SDSS_PRODUCT, &value) != SDSS_OK) return 1;
    std::printf("%.17g", value);
    for (double gradient : gradients) std::printf(" %.17g", gradient);
    std::printf("\n");
}
