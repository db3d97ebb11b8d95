"""Underflow, overflow and the scale of the objective."""

import numpy as np
import pytest
from scipy.optimize import minimize

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from tests.support.objectives import add_lookups, make_objective_arguments


@pytest.mark.parametrize("treatment_counts", [(100, 100, 100), (1000,)])
@pytest.mark.parametrize("has_skipped_decisions", [False, True])
def test_float32_matches_reference_with_many_treatments(treatment_counts, has_skipped_decisions):
    stage_count = len(treatment_counts)
    arguments = make_objective_arguments(3000, treatment_counts, [3] * stage_count)
    if has_skipped_decisions:
        for treatments in arguments["treatments"]:
            treatments[:50] = -1  # These rows' constant terms are 2^300 times the other terms.
        arguments = add_lookups(arguments, [(4,)] * stage_count)
    objective = sf.Objective(**arguments, dtype="float32")
    theta = np.random.default_rng(0).normal(0, 0.003, objective.size)
    value, gradient = objective.value_and_grad(theta)
    expected, expected_gradient = sf.reference.Objective(**arguments).value_and_grad(theta)
    assert np.abs(expected_gradient).max() > 0
    assert_close(value, expected, 1e-4)
    assert_close(gradient, expected_gradient, 1e-4)


@pytest.mark.parametrize("treatment_counts", [(100, 100, 100), (1000,), (1000, 1000)])
def test_adam_ascends_when_product_underflows(treatment_counts):
    stage_count = len(treatment_counts)
    arguments = make_objective_arguments(3000, treatment_counts, [3] * stage_count)
    objective = sf.Objective(**arguments, dtype="float32")
    result = sf.maximize(objective, np.zeros(objective.size), "adam", 0.05, 30)
    log2_values = result.trace.log2_values[0]
    assert log2_values[0] == pytest.approx(stage_count - sum(treatment_counts), abs=1)
    assert log2_values[-1] > log2_values[0] / 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("surrogate", ["product", "softmax"])
@pytest.mark.parametrize("scale", [30, 1e4, 1e30])
def test_large_margins_do_not_overflow(dtype, surrogate, scale):
    arguments = make_objective_arguments(eligibility=True) | {"surrogate": surrogate}
    theta = scale * np.random.default_rng(0).normal(size=19)
    value, gradient = sf.Objective(**arguments, dtype=dtype).value_and_grad(theta)
    expected, _ = sf.reference.Objective(**arguments).value_and_grad(theta)
    assert value == pytest.approx(expected, rel=1e-4)
    assert np.isfinite(gradient).all()
    assert np.float32(1e-38) / np.float32(100) > 0  # The kernel has re-enabled denormals.


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_gradient_is_proportional_to_weight_scale(scale):
    arguments = make_objective_arguments()
    theta = np.linspace(-1, 1, 19)
    scaled = sf.Objective(**arguments | {"weights": scale * arguments["weights"]}, dtype="float32")
    _, gradient = scaled.value_and_grad(theta)
    _, expected = sf.Objective(**arguments).value_and_grad(theta)
    assert_close(gradient / scale, expected, 1e-4)


@pytest.mark.parametrize("treatment_count", [3, 20, 1200])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_loss_and_grad_is_well_scaled_for_lbfgs(treatment_count, scale):
    arguments = make_objective_arguments(3000, (treatment_count,), (2,))
    objective = sf.Objective(**arguments | {"weights": scale * arguments["weights"]})
    direction = np.random.default_rng(0).normal(size=objective.size)
    theta = 0.01 * direction
    step = 1e-6 * direction
    upper_loss, _ = objective.loss_and_grad(theta + step)
    lower_loss, _ = objective.loss_and_grad(theta - step)
    assert_close(objective.loss_and_grad(theta)[1] @ step, (upper_loss - lower_loss) / 2, 1e-4)

    start = np.zeros(objective.size)
    result = minimize(
        objective.loss_and_grad, start, jac=True, method="L-BFGS-B", options={"maxiter": 5}
    )
    assert result.fun < objective.loss_and_grad(start)[0] - 1e-4
