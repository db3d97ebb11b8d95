"""The properties stated in docs/method.md, checked on the compiled kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdss_fast as sf
from sdss_fast.kernels import g, phi

SCORES = st.lists(st.floats(-6, 6), min_size=2, max_size=9).map(np.array)


def compute_phi_values(scores):
    """Return phi(scores, treatment) for every treatment."""
    scores = np.asarray(scores, float)
    return np.array([phi(scores, treatment) for treatment in range(len(scores))])


def compute_population_objective(means, first_scores, second_scores):
    """Return the objective J of a two-stage model without covariates.

    Args:
        means: (K1, K2) mean outcome of each pair of treatments, which becomes one record's weight.
        first_scores: (K1,) scores at stage 1.
        second_scores: (K1, K2) scores at stage 2, by the treatment of stage 1.
    """
    a1, a2 = np.indices(means.shape).reshape(2, -1)
    scores = [np.tile(first_scores, (len(a1), 1)), second_scores[a1]]
    return sf.surrogate_value_and_grad(scores, [a1, a2], means.ravel() * means.size)[0]


@given(st.floats(-300, 300))
def test_g_is_logistic_function_of_twice_the_margin(margin):
    assert g(margin) == pytest.approx(1 / (1 + np.exp(-2 * margin)), rel=1e-12, abs=0)
    assert g(margin) + g(-margin) == pytest.approx(1)
    log_derivative = (np.log(g(margin + 1e-5)) - np.log(g(margin - 1e-5))) / 2e-5
    assert log_derivative == pytest.approx(2 * (1 - g(margin)), abs=1e-7)


@given(SCORES, st.floats(-50, 50))
def test_phi_is_shift_invariant(scores, shift):
    np.testing.assert_allclose(
        compute_phi_values(scores + shift), compute_phi_values(scores), rtol=1e-9
    )


@given(SCORES)
def test_phi_sums_to_at_most_one_and_is_bounded_below_at_argmax(scores):
    phi_values = compute_phi_values(scores)
    assert 0 < phi_values.sum() <= 1 + 1e-12
    assert phi_values[scores.argmax()] >= 2.0 ** (1 - len(scores)) * (1 - 1e-12)


@given(st.tuples(*[st.floats(-6, 6)] * 3))
def test_phi_sum_matches_closed_form_for_two_and_three_treatments(scores):
    g01 = g(scores[0] - scores[1])
    g02 = g(scores[0] - scores[2])
    g12 = g(scores[1] - scores[2])
    expected_sum = 1 - g01 * (1 - g02) * g12 - (1 - g01) * g02 * (1 - g12)
    assert compute_phi_values(scores).sum() == pytest.approx(expected_sum)
    binary_phi_values = compute_phi_values(scores[:2])
    assert binary_phi_values.sum() == pytest.approx(1)
    softmax_phi = phi(np.array(scores[:2]), 0, True)
    assert softmax_phi == pytest.approx(binary_phi_values[0])
    assert compute_phi_values([scores[0]] * 3).tolist() == [0.25] * 3


@pytest.mark.parametrize("seed", range(40))
def test_objective_bounds_value_and_regret(seed):
    rng = np.random.default_rng(seed)
    means = rng.uniform(0.1, 5, (3, 3))
    first_scores = rng.normal(size=3)
    second_scores = rng.normal(size=(3, 3))
    objective = compute_population_objective(means, first_scores, second_scores)
    optimal_value = means.max()

    phi_values = np.array([compute_phi_values(scores) for scores in (first_scores, *second_scores)])
    probabilities = phi_values / phi_values.sum(axis=1, keepdims=True)
    stochastic_value = probabilities[0] @ (means * probabilities[1:]).sum(axis=1)
    assert objective <= stochastic_value <= optimal_value

    first_treatment = first_scores.argmax()
    greedy_value = means[first_treatment, second_scores[first_treatment].argmax()]
    assert optimal_value - greedy_value <= 16 * (optimal_value - objective)

    supremum = compute_population_objective(means, 1e3 * means.max(axis=1), 1e3 * means)
    assert supremum == pytest.approx(optimal_value, rel=1e-2)


def test_shifted_surrogate_is_inconsistent_for_two_stages():
    def compute_max_objective(means, epsilon):
        optimal_scores = 50.0 * (np.arange(3) == means.argmax())
        return means @ (compute_phi_values(optimal_scores) + epsilon)

    peaked_means = np.array([4.0, 1, 1])
    flat_means = np.full(3, 3.5)
    # For a single stage, the shifted surrogate still prefers the optimal treatment.
    suboptimal_objective = peaked_means @ (compute_phi_values([0, 50, 0]) + 0.5)
    assert compute_max_objective(peaked_means, 0.5) > suboptimal_objective
    assert compute_max_objective(peaked_means, 0.11) > compute_max_objective(flat_means, 0.11)
    assert compute_max_objective(peaked_means, 0.112) < compute_max_objective(flat_means, 0.112)


@pytest.mark.parametrize("search", ["guided", "plain"])
def test_negative_outcomes_bias_objective_but_not_estimator(search):
    means = np.array([[-10.0, -10, -10], [-9, -100, -100]])
    second_scores = np.array([[0.0, 0, 0], [50, 0, 0]])
    assert compute_population_objective(means, np.array([50.0, 0]), second_scores) == pytest.approx(
        -7.5
    )
    assert compute_population_objective(means, np.array([0.0, 50]), second_scores) == pytest.approx(
        -9
    )
    a1, a2 = (np.tile(indices.ravel(), 500) for indices in np.indices(means.shape))
    data = sf.Trajectories(
        [np.empty((3000, 0)), a1[:, None]], [a1, a2], means[a1, a2], [1 / 2, 1 / 3]
    )
    options = {"optimizer": "adam", "n_restarts": 30} if search == "plain" else {}
    model = sf.SDSS(search=search, random_state=0, **options).fit(data)
    assert model.predict(np.empty((1, 0)), stage=1) == 1
    assert model.predict(np.ones((1, 1)), stage=2) == 0
    assert ("shifted" in model.summary()) == (search == "plain")


def test_separable_data_has_no_finite_maximizer():
    x = np.array([[-1.0], [1.0]])
    objective = sf.Objective([x], [[0, 1]], [1, 1])
    values, _ = objective.value_and_grad([[1], [2], [4], [8]])
    assert (np.diff(values) > 0).all()
    assert values[-1] < 1


def test_restarts_do_not_guarantee_global_maximum():
    objective = sf.Objective([[[1.0], [1.0], [1.0]]], [[0, 1, 2]], [1, 1.1, 1])
    result = sf.maximize(objective, [[-9, -9], [-9, 9]], n_steps=500)
    assert result.value < 0.95 * objective.value_and_grad([9, -9])[0]


def test_objective_is_not_doubly_robust():
    """With misspecified propensities, even noiseless outcomes select the worse treatment."""
    treatments = np.r_[np.zeros(90, int), np.ones(10, int)]
    true_propensities = np.where(treatments, 0.1, 0.9)
    for propensities, expected_treatment in (true_propensities, 1), (0.5, 0):
        objective = sf.Objective([np.ones((100, 1))], [treatments], (1 + treatments) / propensities)
        assert (sf.maximize(objective, [0.0]).theta[0] > 0) == expected_treatment
