"""Off-policy value estimates from `evaluate` and `cross_evaluate`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeRegressor

import sdss_fast as sf
from tests.support.studies import STAGES, load_study, simulate_trial

SCENARIO = sf.datasets.SCENARIOS["thresholds-5k"]


def apply_threshold_policy(stage, history):
    return np.where(history[:, stage] > 0, stage, 0)


def compute_treatment_means(target, treatments, weights):
    """Return the weighted mean of `target` under each of the 3 treatments."""
    masks = [treatments == treatment for treatment in range(3)]
    return np.array([np.average(target[mask], weights=weights[mask]) for mask in masks])


@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("method", ["ipw", "snipw", "dr"])
def test_estimate_matches_closed_form(method, is_weighted, is_clustered):
    sample = SCENARIO.sample(2000, 0)
    rng = np.random.default_rng(0)
    y = sample.outcome + 1e6
    propensities = [stage.propensity for stage in sample.stages]
    weights = rng.random(2000) if is_weighted else np.ones(2000)
    cluster = rng.integers(80, size=2000) if is_clustered else np.arange(2000)
    data = sf.Trajectories(
        sample.histories,
        sample.treatments,
        y,
        propensities,
        sample_weight=weights if is_weighted else None,
        cluster=cluster if is_clustered else None,
    )
    estimate = sf.evaluate(
        apply_threshold_policy, data, method, outcome_model=DummyRegressor(), n_folds=1
    )

    # At stage t, a is the logged treatment, d the policy's, ratio the cumulative importance
    # weight, and q the outcome model's prediction for d.
    a1, a2 = sample.treatments
    d1 = apply_threshold_policy(1, sample.histories[0])
    d2 = apply_threshold_policy(2, sample.histories[1])
    ratio1 = (a1 == d1) / propensities[0]
    ratio2 = ratio1 * (a2 == d2) / propensities[1]
    q2 = compute_treatment_means(y, a2, weights)[d2]
    q1 = compute_treatment_means(q2, a1, weights)[d1]
    if method == "dr":
        numerator = q1 + ratio1 * (q2 - q1) + ratio2 * (y - q2)
    else:
        numerator = ratio2 * y
    denominator = ratio2 if method == "snipw" else np.ones(2000)
    value = weights @ numerator / (weights @ denominator)
    influence = weights * (numerator - value * denominator) / (weights @ denominator)
    std_error = np.linalg.norm(np.bincount(cluster, influence))
    assert estimate.value == pytest.approx(value, rel=1e-12)
    assert estimate.std_error == pytest.approx(std_error, rel=1e-7)

    behaviour_value = np.average(y, weights=weights)
    gain_influence = influence - weights * (y - behaviour_value) / weights.sum()
    gain_std_error = np.linalg.norm(np.bincount(cluster, gain_influence))
    gain = estimate.gains["observed care"]
    assert gain.value == pytest.approx(value - behaviour_value, rel=1e-7)
    assert gain.std_error == pytest.approx(gain_std_error, rel=1e-7)

    diagnostics = estimate.diagnostics
    effective_sample_size = (weights @ ratio2) ** 2 / ((weights * ratio2) ** 2).sum()
    assert diagnostics.followers == (np.count_nonzero(ratio1), np.count_nonzero(ratio2))
    assert diagnostics.effective_sample_size == pytest.approx(effective_sample_size)
    assert diagnostics.mean_weight == pytest.approx(np.average(ratio2, weights=weights))
    assert diagnostics.largest_weight == pytest.approx(ratio2.max())


@pytest.mark.parametrize("has_propensities", [True, False])
@pytest.mark.parametrize("method", ["ipw", "snipw", "dr"])
def test_estimate_is_within_three_standard_errors_of_true_value(method, has_propensities):
    row_count = 8000 if method == "dr" and not has_propensities else 20_000
    data = SCENARIO.sample(row_count, 1)
    if not has_propensities:
        data = sf.Trajectories(data.histories, data.treatments, data.outcome)
    estimate = sf.evaluate(apply_threshold_policy, data, method, compare={"other": [1, 1]})
    true_value = SCENARIO.value(apply_threshold_policy)
    true_gain = true_value - SCENARIO.value(lambda *_: 1)
    gain = estimate.gains["other"]
    assert abs(estimate.value - true_value) < 3 * estimate.std_error < 0.4
    assert abs(gain.value - true_gain) < 3 * gain.std_error
    assert json.loads(json.dumps(estimate.to_dict()))["interval"] == list(estimate.interval)
    assert "gain over other" in str(estimate)


def test_best_fixed_sequence_is_optimized_jointly_over_stages():
    rng = np.random.default_rng(0)
    a1, a2 = rng.integers(3, size=(2, 3000))
    y = np.array([[1, 1, 0], [0, 1, 1], [2, -3, -3]])[a1, a2] + rng.normal(size=3000)
    data = sf.Trajectories([np.ones((3000, 1)), a1], [a1, a2], y, [1 / 3, 1 / 3])
    estimate = sf.evaluate([0, 1], data)
    assert estimate.fixed_sequences == ((2, 0),)
    assert estimate.gains["best fixed sequence"].value == pytest.approx(-1, abs=0.25)


def test_interval_is_unbounded_with_few_adherent_records():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 2))
    treatments = rng.integers(5, size=(5, 5000))
    data = sf.Trajectories([x] * 5, treatments, rng.normal(size=5000), [0.2] * 5)
    for method in "dr", "ipw", "snipw":
        estimate = sf.evaluate([0, 1, 2, 3, 4], data, method)
        assert not estimate.reliable
        assert estimate.interval == (-np.inf, np.inf)
        assert "too few records" in str(estimate)
        json.dumps(estimate.to_dict(), allow_nan=False)


def test_clip_bounds_weights_and_counts_clipped_propensities():
    sample = SCENARIO.sample(2000, 0)
    data = sf.Trajectories(sample.histories, sample.treatments, sample.outcome)
    estimate = sf.evaluate(apply_threshold_policy, data, clip=0.25)
    assert estimate.diagnostics.n_clipped > 100
    assert estimate.diagnostics.largest_weight <= 16


def test_evaluate_raises_on_data_that_overlaps_training_data(tmp_path):
    table = pd.DataFrame(simulate_trial())
    data = load_study(table)
    training_data, test_data = train_test_split(data, random_state=0)
    model = sf.QLearning().fit(training_data)
    sf.QLearning().fit(data).regime_.save(tmp_path / "regime.json")
    reordered_stages = [replace(STAGES[0], covariates=["sex", "age"]), STAGES[1]]
    shuffled_data = load_study(table.sample(frac=1, random_state=0))
    for policy, overlapping_data in (
        (model, training_data),
        (model, data),
        (model, training_data[:50]),
        (model, load_study(table[:200], reordered_stages)),
        (sf.Regime.load(tmp_path / "regime.json"), shuffled_data),
    ):
        with pytest.raises(ValueError, match="cross_evaluate"):
            sf.evaluate(policy, overlapping_data)
    assert model.score(test_data) == sf.evaluate(model.regime_, test_data).value


def test_cross_evaluate_is_not_biased_by_overfitting():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5))
    treatments = rng.integers(2, size=1000)
    noise_data = sf.Trajectories([x], [treatments], rng.normal(size=1000), [0.5])
    model = sf.QLearning(DecisionTreeRegressor(random_state=0))
    lower, upper = sf.cross_evaluate(model, noise_data).gains["observed care"].interval
    assert lower < 0 < upper
    assert not hasattr(model, "regime_")

    estimate = sf.cross_evaluate(sf.SDSS(random_state=0), load_study(simulate_trial()))
    assert estimate.gains["best fixed sequence"].interval[0] > 0.8


def test_custom_learner_may_return_function_or_regime():
    class CustomLearner(BaseEstimator):
        def __init__(self, returns_regime):
            self.returns_regime = returns_regime

        def fit(self, data):
            regime = sf.QLearning().fit(data).regime_
            if self.returns_regime:
                return regime
            return lambda stage, history: regime.predict(history, stage)

    x = np.random.default_rng(0).normal(size=(400, 2))
    treatments = np.arange(400) % 2
    data = sf.Trajectories([x], [treatments], x[:, 0] * treatments + np.sin(9 * x[:, 1]), [0.5])
    expected = sf.cross_evaluate(sf.QLearning(), data, "ipw", repeats=1).value
    for returns_regime in False, True:
        estimate = sf.cross_evaluate(CustomLearner(returns_regime), data, "ipw", repeats=1)
        assert estimate.value == expected
        assert ("Covariates that they use" in str(estimate)) == returns_regime


def test_held_out_table_uses_training_encoding():
    """The held-out table has one level of `sex`, so its encoding would otherwise differ."""
    model = sf.QLearning().fit(load_study(simulate_trial()))
    table = pd.DataFrame(simulate_trial(seed=1)).query("sex == 'm'")
    is_adherent = model.predict(table, stage=1) == table["a1"]
    is_adherent &= model.predict(table, stage=2) == table["a2"]
    expected = (4 * is_adherent * table["y"]).mean()
    assert sf.evaluate(model, load_study(table), "ipw").value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (["drug"], "each of the 2 stages"),
        (["drg", "switch"], "did you mean 'drug'"),
        (lambda *_: ["drug"], "1 rows, not 480"),
        (sf.SDSS(), "not fitted"),
    ],
)
def test_invalid_policy_raises(policy, message):
    with pytest.raises(ValueError, match=message):
        sf.evaluate(policy, load_study(simulate_trial()))
