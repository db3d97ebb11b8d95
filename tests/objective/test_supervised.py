"""The regression and classification losses of the fused pass."""

import numpy as np
import pytest
from scipy.special import expit

from fuzz.kernels.inputs import TOLERANCE, assert_close
from sdss_fast.columns import Features, OneHotBlock
from sdss_fast.objective.supervised import (
    build_classification_objective,
    build_regression_objective,
    compute_network_outputs,
)
from tests.support.gradients import compute_numerical_gradient


def test_squared_error_and_cross_entropy_match_numpy():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    treatments = rng.integers(4, size=100)
    y = rng.normal(size=100)
    weights = rng.random(100)
    labels = rng.random((100, 4))
    features = Features.from_array(x, "x")
    regression = build_regression_objective(
        features, treatments, 4, y, weights, (5,), 1, dtype="float64"
    )
    classification = build_classification_objective(
        features, labels, 4, np.ones(100), None, (5,), 1, dtype="float64"
    )
    for objective in regression, classification:
        theta = rng.normal(size=objective.size)
        hidden_layer, output_layer = objective.layers(theta)[0]
        activations = np.vstack([np.maximum(hidden_layer @ x.T, 0), np.ones(100)])
        outputs = np.vstack([np.zeros(100), output_layer @ activations])
        assert_close(compute_network_outputs([hidden_layer, output_layer], x), outputs, 1e-5)
        if objective is regression:
            predictions = outputs[1] + outputs[2 + treatments, np.arange(100)]
            expected = -0.5 * np.mean(weights * (predictions - y) ** 2)
        else:
            log_probabilities = 2 * outputs - np.log(np.exp(2 * outputs).sum(axis=0))
            expected = (labels.T * log_probabilities).sum() / 100
        value, gradient = objective.value_and_grad(theta)
        assert value == pytest.approx(expected, rel=1e-10)
        assert_close(gradient, compute_numerical_gradient(objective, theta), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("loss", "cumulant", "inverse_link"),
    [("logistic", lambda eta: np.logaddexp(0, eta), expit), ("poisson", np.exp, np.exp)],
)
def test_glm_losses_match_numpy_and_stay_finite(dtype, loss, cumulant, inverse_link):
    """The value is mean(weights * (y * eta - cumulant(eta))), with the linear predictor eta."""
    rng = np.random.default_rng(0)
    row_count = 300
    x = rng.normal(size=(row_count, 3))
    treatments = rng.integers(4, size=row_count)
    levels = rng.integers(9, size=row_count)
    y = 1.0 * (rng.random(row_count) < 0.2)
    weights = rng.random(row_count)
    offset = rng.normal(-4, 3, row_count)
    columns = Features.from_array(x, "x").columns
    features = Features(columns, row_count, [OneHotBlock(levels[:, None], 9)])
    objective = build_regression_objective(
        features, treatments, 4, y, weights, (), 1, dtype=dtype, loss=loss, offset=offset
    )
    theta = rng.normal(0, 0.5, objective.size)

    coefficients, lookup_table = objective.split_theta(theta)[0]
    output_mask = np.c_[np.ones(row_count), np.eye(4)[treatments]]
    eta = offset + ((x @ coefficients.T + lookup_table[levels]) * output_mask).sum(axis=1)
    output_gradients = output_mask * (weights * (y - inverse_link(eta)) / row_count)[:, None]
    coefficient_gradient = output_gradients.T @ x
    table_gradient = np.eye(9)[levels].T @ output_gradients

    value, gradient = objective.value_and_grad(theta)
    assert_close(value, np.mean(weights * (y * eta - cumulant(eta))), TOLERANCE[dtype])
    expected_gradient = np.r_[coefficient_gradient.ravel(), table_gradient.ravel()]
    assert_close(gradient, expected_gradient, TOLERANCE[dtype])
    value, gradient = objective.value_and_grad(1e4 * theta)
    assert np.isfinite([value, *gradient]).all()
