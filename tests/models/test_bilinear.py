"""The outcome model that is bilinear in the history and the treatment features."""

import numpy as np

from fuzz.kernels.inputs import assert_close
from sdss_fast.columns import Features
from sdss_fast.models.bilinear import BilinearDesignMatrix
from sdss_fast.search.run_context import RunContext


def test_bilinear_fit_matches_least_squares_with_correlated_history_and_treatment():
    rng = np.random.default_rng(0)
    row_count = 20_000
    x = np.c_[np.ones(row_count), rng.normal(size=(row_count, 3))]
    treatment_features = 0.8 * x[:, 1:3] + 0.6 * rng.normal(size=(row_count, 2)) + 0.3
    treatment_terms = np.c_[np.ones(row_count), treatment_features]
    products = (treatment_terms[:, :, None] * x[:, None]).reshape(row_count, -1)
    y = products @ rng.normal(0, 0.3, 12) + rng.normal(0, 0.03, row_count)
    design = BilinearDesignMatrix(Features.from_array(x, "x"), (), treatment_features, ())
    for _ in range(2):
        coefficients = design.fit(y, np.ones(row_count), RunContext(), 0.001).coefficients
    assert_close(coefficients.ravel(), np.linalg.lstsq(products, y)[0], 1e-3)
