"""Analyses of randomised trials: embedded regimes, contrasts, subgroups and p-values."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.studies import load_study


def test_embedded_regimes_are_inferred_from_trial_design():
    rng = np.random.default_rng(0)
    a1, responded, second_arm = rng.integers(2, size=(3, 800))
    responder_treatments = np.take(["keep", "taper"], second_arm)
    non_responder_treatments = np.take(["add", "switch"], second_arm)
    a2 = np.where(responded, responder_treatments, non_responder_treatments)
    y = a1 + (a2 == "add") + rng.normal(size=800)
    table = pd.DataFrame({"a1": a1, "responded": responded, "a2": a2, "y": y})
    data = load_study(table, [sf.Stage("a1"), sf.Stage("a2", ["a1", "responded"])])
    regimes = sf.embedded_regimes(data)

    name = "1, then add if responded is 0 or taper if responded is 1"
    value = regimes.values[name].value
    means = table[a1 == 1].groupby("a2")["y"].mean()
    response_rate = responded[a1 == 1].mean()
    expected = response_rate * means["taper"] + (1 - response_rate) * means["add"]
    assert value == pytest.approx(expected)
    assert list(regimes.to_frame()) == ["regime", "value", "std_error", "lower", "upper"]
    assert len(regimes.values) == 8
    assert len(regimes.contrasts()) == 28
    assert regimes.p_value < 1e-6
    assert sf.evaluate(regimes.policies[name], data).value == pytest.approx(value, abs=0.05)


def test_factorial_treatment_spans_several_columns():
    rng = np.random.default_rng(0)
    aspirin, heparin = rng.integers(2, size=(2, 400))
    table = {
        "aspirin": np.take(["no", "yes"], aspirin),
        "heparin": heparin.astype(float),
        "y": aspirin - heparin + rng.normal(size=400),
    }
    stages = pickle.loads(pickle.dumps([sf.Stage(["aspirin", "heparin"], [], 0.25)]))
    frame = sf.embedded_regimes(load_study(table, stages)).to_frame()
    assert frame.set_index("regime")["value"].idxmax() == "aspirin=yes, heparin=0"
    table["heparin"][7] = np.nan
    with pytest.raises(ValueError, match="stage 1, column 'heparin', row 7: the value is empty"):
        load_study(table, stages)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_estimate_reports_ratios_covariance_influence_and_subgroups(cluster):
    rng = np.random.default_rng(0)
    arm, sex, site = rng.integers([[2], [2], [100]], size=(3, 2000))
    y = 5 + arm * sex + rng.normal(size=2000)
    table = {"a": arm, "sex": np.take(["F", "M"], sex), "site": site, "y": y}
    data = load_study(table, [sf.Stage("a", ["sex"], 0.5)], cluster=cluster)
    estimate = sf.evaluate([1], data, "snipw", compare={"control": [0]}, by="sex")
    gain = estimate.gains["control"]
    assert gain.ratio == pytest.approx(y[arm == 1].mean() / y[arm == 0].mean())
    assert gain.ratio_interval[0] > 1
    assert gain.p_value < 1e-6

    contrast = np.array([1, 0, 0, -1])
    assert contrast @ estimate.covariance @ contrast == pytest.approx(gain.std_error**2)
    cluster_sums = np.bincount(site if cluster else np.arange(2000), estimate.influence)
    assert np.linalg.norm(cluster_sums) / 2000 == pytest.approx(estimate.std_error)
    assert (estimate.propensities == 0.5).all()

    assert estimate.subgroups["M"].value == pytest.approx(y[(arm == 1) & (sex == 1)].mean())
    assert estimate.subgroups.p_values["gain over control"] < 1e-6
    null_groups = np.arange(2000) % 3
    null_estimate = sf.evaluate([1], data, "snipw", compare={"control": [0]}, by=null_groups)
    assert null_estimate.subgroups.p_values["gain over control"] > 0.01

    assert len(estimate.to_frame()) == 4
    assert len(estimate.subgroups.to_frame()) == 8
    json.dumps(estimate.to_dict(), allow_nan=False)
    with pytest.raises(ValueError, match="not a column that the first stage knows"):
        sf.evaluate([1], data, by="y")


def test_embedded_regime_values_match_published_results(real_data):
    def estimate_values(file_name, outcome, stages):
        data = sf.Trajectories.from_table(real_data / file_name, outcome, stages)
        return sf.embedded_regimes(data).to_frame()["value"]

    colon = estimate_values(
        "colon.csv", sf.Survival("time", "status", 2557), [sf.Stage("rx", [], 1 / 3)]
    )
    assert colon.round().tolist() == [1689, 1896, 1693]
    calgb = estimate_values(
        "calgb8923.csv",
        sf.Survival("time", "death", 12, "probability"),
        [sf.Stage("a1", [], 0.5), sf.Stage("a2", ["a1"], 0.5, "responded", time="t_response")],
    )
    assert calgb.tolist() == pytest.approx([0.422, 0.456, 0.451, 0.500], abs=0.015)
    adhd = estimate_values(
        "adhd.csv", "y", [sf.Stage("a1", [], 0.5), sf.Stage("a2", [], 0.5, {"r": 0})]
    )
    assert adhd.round(3).tolist() == [2.865, 2.789, 3.507, 2.653]
    codiacs = estimate_values("codiacs.csv", "Y", [sf.Stage("A1"), sf.Stage("A2", ["O2"])])
    assert codiacs.round(2).tolist() == [6.27, 3.33, 10.69, 7.76, 15.45, 9.46, 14.23, 8.24]


def test_p_value_is_consistent_with_interval_for_few_clusters():
    """The interval at level 1 - p_value must have an endpoint at 0."""
    rng = np.random.default_rng(0)
    arm, site = rng.integers([[2], [25]], size=(2, 20_000))
    y = 5 + arm * rng.normal(0.1, 0.3, 25)[site] + rng.normal(size=20_000)
    table = {"a": arm, "x": rng.normal(size=20_000), "site": site, "y": y}
    data = load_study(table, [sf.Stage("a", ["x"], 0.5)], cluster="site")

    def estimate_gain(level):
        return sf.evaluate([1], data, "snipw", compare={"none": [0]}, level=level).gains["none"]

    p_value = estimate_gain(0.95).p_value
    gain = estimate_gain(1 - p_value)
    assert min(np.abs(gain.interval)) < 0.005 * abs(gain.value)


@pytest.mark.parametrize(
    "is_cluster_randomised", [pytest.param(False, marks=pytest.mark.slow), True]
)
def test_joint_test_controls_type_i_error_with_few_clusters(is_cluster_randomised):
    def simulate_null_p_value(seed):
        rng = np.random.default_rng(seed)
        if is_cluster_randomised:
            site = np.arange(240) // 15
            arm = site % 4
        else:
            site = np.arange(240) // 30
            arm = rng.integers(4, size=240)
        outcome = rng.normal(size=240) + 0.5 * rng.normal(size=(16, 4))[site, arm]
        data = sf.Trajectories([np.zeros((240, 1))], [arm], outcome, [0.25], cluster=site)
        return sf.embedded_regimes(data).p_value

    p_values = np.array([simulate_null_p_value(seed) for seed in range(200)])
    assert np.mean(p_values < 0.05) < 0.08
    assert np.mean(p_values < 0.3) == pytest.approx(0.3, abs=0.08)
