"""With outliers, skew, rare events or poor overlap, a result is correct or marked unreliable."""

import numpy as np
import pytest

import sdss_fast as sf

CONFOUNDER_ENCODINGS = {
    "sentinel values": lambda z: np.where(np.arange(len(z)) % 200 == 0, 9999, 25 + 4 * z),
    "negative sentinel values": lambda z: np.where(np.arange(len(z)) % 100 == 0, -999, z.round(1)),
    "right-skewed": lambda z: np.exp(2 * z),
    "left-skewed": lambda z: 1e6 - np.exp(-1.5 * z),
}


def simulate_confounded_study(row_count, strength=1.0, seed=0):
    """Return a confounder, the treatments and the outcome. The treatment effect is -0.5.

    The confounder increases the outcome and, by `strength` per unit, the log odds of treatment.
    """
    rng = np.random.default_rng(seed)
    confounder = rng.normal(size=row_count)
    is_treated = rng.random(row_count) < 1 / (1 + np.exp(-strength * confounder))
    outcome = 2 * confounder - 0.5 * is_treated + rng.normal(size=row_count)
    return confounder, is_treated.astype(int), outcome


def simulate_heterogeneous_trial(row_count=2000):
    """Return x, the treatments and the outcome. Column 0 modifies the effect; 1 is prognostic."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 3))
    treatments = rng.integers(2, size=row_count)
    outcome = x[:, 1] + 2 * treatments * x[:, 0] + rng.normal(size=row_count)
    return x, treatments, outcome


def compute_accuracy(model, x):
    """Return the agreement with the optimal rule of `simulate_heterogeneous_trial`."""
    return np.mean(model.predict(x) == (x[:, 0] > 0))


@pytest.mark.parametrize("encode", CONFOUNDER_ENCODINGS.values(), ids=CONFOUNDER_ENCODINGS)
def test_confounder_is_adjusted_for_under_any_encoding(encode):
    confounder, treatments, outcome = simulate_confounded_study(3000)
    data = sf.Trajectories([encode(confounder)], [treatments], outcome)
    gain = sf.evaluate([1], data, compare={"control": [0]}).gains["control"]
    assert gain.value == pytest.approx(-0.5, abs=0.15)
    assert sf.SDSS(random_state=0).fit(data).predict(data).mean() < 0.05


@pytest.mark.parametrize(
    "model", [sf.SDSS(), sf.SDSS(hidden_layers=(8,)), sf.SDSS(search="plain")], ids=repr
)
def test_outlier_does_not_dominate_feature_scale(model):
    x, treatments, outcome = simulate_heterogeneous_trial()
    x[5, 0] = 99999
    model.set_params(random_state=0).fit(sf.Trajectories([x], [treatments], outcome + 10, [0.5]))
    min_accuracy = 0.7 if model.search == "plain" else 0.9
    assert compute_accuracy(model, x) > min_accuracy


def test_outlier_in_held_out_fold_has_bounded_influence():
    x, treatments, outcome = simulate_heterogeneous_trial()
    x[5, 1] = 99999
    estimate = sf.evaluate([1], sf.Trajectories([x], [treatments], outcome, [0.5]))
    assert abs(estimate.value) < 0.2
    assert estimate.std_error < 0.1


def test_outliers_with_zero_weight_are_ignored():
    x, treatments, outcome = simulate_heterogeneous_trial()
    weights = np.arange(len(x)) % 3
    x[weights == 0, 0] = np.linspace(1e4, 1e5, (weights == 0).sum())
    data = sf.Trajectories([x], [treatments], outcome, [0.5], sample_weight=weights)
    model = sf.SDSS(hidden_layers=(8,), random_state=0).fit(data)
    assert compute_accuracy(model, x[weights > 0]) > 0.9


@pytest.mark.parametrize("method", ["dr", "ipw", "snipw"])
def test_arm_without_events_has_poisson_upper_limit(method):
    x, treatments, _ = simulate_heterogeneous_trial()
    events = (treatments == 0) & (np.arange(len(x)) % 20 == 0)
    estimate = sf.evaluate([1], sf.Trajectories([x], [treatments], events, [0.5]), method)
    assert estimate.interval[1] == pytest.approx(-np.log(0.025) / treatments.sum(), rel=0.1)
    assert estimate.gains["observed care"].interval[1] < 0


def test_positivity_violation_is_reported():
    x, treatments, _ = simulate_heterogeneous_trial()
    is_never_treated = x[:, 2] > 0.5
    treatments = np.where(is_never_treated, 0, treatments)
    propensities = np.where(is_never_treated, 1, 0.5)
    data = sf.Trajectories([x[:, :2]], [treatments], treatments + x[:, 1], [propensities])
    estimate = sf.evaluate([1], data)
    assert not estimate.reliable
    assert "has probability 0 for some records" in estimate.warnings[0]
    assert sf.evaluate([0], data).reliable
    assert "had no real chance" in sf.SDSS(random_state=0).fit(data).summary()


@pytest.mark.parametrize(("strength", "is_reliable"), [(1.5, True), (5, False)])
def test_estimated_propensities_detect_poor_overlap(strength, is_reliable):
    confounder, treatments, outcome = simulate_confounded_study(5000, strength)
    data = sf.Trajectories([confounder], [treatments], outcome)
    assert sf.evaluate([1], data).reliable == is_reliable


@pytest.mark.parametrize("scale", [1e-3, 1e-16, 1e-100])
@pytest.mark.parametrize("options", [{"hidden_layers": (8,)}, {"search": "plain"}], ids=str)
def test_mostly_near_zero_feature_is_not_amplified_by_scaling(scale, options):
    x, treatments, outcome = simulate_heterogeneous_trial()
    x[:, 2] = np.abs(x[:, 2]) * np.where(np.arange(len(x)) % 10 < 7, scale, 2)
    model = sf.SDSS(random_state=0, **options).fit(
        sf.Trajectories([x], [treatments], outcome, [0.5])
    )
    assert compute_accuracy(model, x) > 0.8


def test_linear_q_learning_is_invariant_to_feature_scale():
    x, treatments, outcome = simulate_heterogeneous_trial()

    def fit_and_score(history):
        model = sf.QLearning().fit(sf.Trajectories([history], [treatments], outcome))
        return model.decision_function(history)

    np.testing.assert_allclose(fit_and_score(x), fit_and_score(x * [1, 1e-9, 1e9]), atol=1e-6)


def test_explicit_clipping_warns_but_remains_reliable():
    confounder, treatments, outcome = simulate_confounded_study(5000, 1.5)
    estimate = sf.evaluate([1], sf.Trajectories([confounder], [treatments], outcome), clip=0.4)
    assert estimate.reliable
    assert "the weights average" in estimate.warnings[0]
