"""Evaluation of stochastic policies, and of policies given as precomputed outputs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.dummy import DummyRegressor

import sdss_fast as sf
from sdss_fast.models import classifier
from tests.support.catalogues import make_offer_study, simulate_offers
from tests.support.studies import load_study, simulate_trial

ROW_COUNT = 3000


def compute_probabilities(stage, history):
    """Return the (n, 3) treatment probabilities of the stochastic policy under test."""
    return softmax(history[:, :1] * [0, 1, -1] * stage, axis=1)


def compute_stage_probabilities(data):
    return [
        compute_probabilities(stage, history) for stage, history in enumerate(data.histories, 1)
    ]


@pytest.fixture(scope="module")
def study():
    """Return a trial with two stages of three treatments, and the policy's true in-sample value."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, ROW_COUNT, 1))
    treatments = rng.integers(3, size=(2, ROW_COUNT))
    effects = x * [0, 1, -1]
    observed_effects = np.take_along_axis(effects, treatments[..., None], 2)
    y = observed_effects.sum(axis=(0, 2)) + rng.normal(size=ROW_COUNT)
    histories = [x[0], np.c_[x[1], x[0], treatments[0] == 1, treatments[0] == 2]]
    data = sf.Trajectories(histories, list(treatments), y, [1 / 3] * 2)
    true_value = sum(
        (compute_probabilities(i + 1, x[i]) * effects[i]).sum(axis=1).mean() for i in range(2)
    )
    return data, true_value


def test_ipw_snipw_and_dr_match_their_formulas(study):
    data, true_value = study
    ratios = [
        3 * probabilities[np.arange(ROW_COUNT), treatments]
        for probabilities, treatments in zip(
            compute_stage_probabilities(data), data.treatments, strict=True
        )
    ]
    weights = np.prod(ratios, axis=0)
    y = data.outcome
    ipw = sf.evaluate(compute_probabilities, data, "ipw")
    assert ipw.value == pytest.approx(np.mean(weights * y))
    snipw = sf.evaluate(compute_probabilities, data, "snipw")
    assert snipw.value == pytest.approx(weights @ y / weights.sum())
    constant_model = DummyRegressor(strategy="constant", constant=2.0)
    constant_dr = sf.evaluate(compute_probabilities, data, outcome_model=constant_model)
    assert constant_dr.value == pytest.approx(np.mean(2 + weights * (y - 2)))
    dr = sf.evaluate(compute_probabilities, data)
    assert dr.interval[0] < true_value < dr.interval[1]
    assert dr.std_error < 0.8 * ipw.std_error


def test_precomputed_outputs_match_policy_function_on_resampled_rows(study):
    data, _ = study
    data = data[np.random.default_rng(0).integers(ROW_COUNT, size=2000)]
    probabilities = compute_stage_probabilities(data)
    stochastic_policies = {
        "arrays": probabilities,
        "frames": [pd.DataFrame(matrix).iloc[:, ::-1] for matrix in probabilities],
        "mappings": [dict(enumerate(matrix.T)) for matrix in probabilities],
    }
    gains = sf.evaluate(compute_probabilities, data, compare=stochastic_policies).gains
    for name in stochastic_policies:
        assert abs(gains[name].value) < 1e-12

    greedy_treatments = [matrix.argmax(axis=1) for matrix in probabilities]
    deterministic_policies = {
        "columns": np.transpose(greedy_treatments),
        "lists": [codes.tolist() for codes in greedy_treatments],
        "one-hot": [np.eye(3)[codes] for codes in greedy_treatments],
        "function": lambda stage, history: compute_probabilities(stage, history).argmax(axis=1),
    }
    gains = sf.evaluate(greedy_treatments, data, compare=deterministic_policies).gains
    for name in deterministic_policies:
        assert abs(gains[name].value) < 1e-12


def test_value_of_mixture_is_mixture_of_values():
    data = load_study(simulate_trial(), [sf.Stage("a1", ["age"], 0.5)])
    estimate = sf.evaluate(
        {"drug": 0.25, "placebo": 0.75}, data, compare={"1": "drug", "0": "placebo"}, repeats=1
    )
    expected = 0.25 * estimate.gains["1"].other_value + 0.75 * estimate.gains["0"].other_value
    assert estimate.value == pytest.approx(expected)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        ([0.5, 0.4, 0], "the probabilities add up to 0.9, not 1"),
        ([1.2, -0.2, 0], "a probability is empty, or does not lie from 0 to 1"),
        ([np.nan, 1, 0], "a probability is empty"),
        ([0.5, 0.4, 0.1], "'c' is not eligible, but has the probability 0.1"),
    ],
)
def test_invalid_probabilities_raise_with_row(invalid_row, message, as_function):
    x = np.arange(300)[:, None]
    probabilities = np.tile([0.5, 0.5, 0], (300, 1))
    probabilities[130] = invalid_row
    is_c_eligible = x[:, 0] != 130
    codes = np.random.default_rng(0).integers(np.where(is_c_eligible, 3, 2))
    treatments = np.array(["a", "b", "c"])[codes]
    data = sf.Trajectories(
        [x], [treatments], np.sin(x[:, 0]), [1 / 3], eligible=[{"c": is_c_eligible}]
    )

    def get_probabilities(stage, history):
        return probabilities[history[:, 0].astype(int)]

    policy = get_probabilities if as_function else probabilities[100:]
    with pytest.raises(ValueError, match=f"stage 1: the policy's output, row 30: {message}"):
        sf.evaluate(policy, data[100:])


@pytest.mark.parametrize("max_cached_elements", [0, 2**24])
def test_probability_on_unsupported_treatment_makes_estimate_unreliable(
    max_cached_elements, monkeypatch
):
    monkeypatch.setattr(classifier, "_MAX_CACHED_MASK_ELEMENTS", max_cached_elements)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1))
    treatments = np.where(x[:, 0] > 0, 1, rng.integers(2, size=2000))
    data = sf.Trajectories([x], [treatments], rng.normal(size=2000))
    estimate = sf.evaluate({0: 0.5, 1: 0.5}, data, "ipw", n_folds=2)
    assert not estimate.reliable
    assert "the recommended treatment has a propensity score near 0" in estimate.warnings[0]


def test_named_probability_columns_are_not_matched_by_position():
    rng = np.random.default_rng(0)
    treatments = rng.choice(["sms", "email"], 200)
    outcome = rng.normal(size=200)
    misspelt = pd.DataFrame({"sms": np.full(200, 0.9), "mail": 0.1})
    with pytest.raises(ValueError, match="no treatment is called 'mail'"):
        sf.evaluate(misspelt, sf.Trajectories([None], [treatments], outcome, [0.5]))
    with pytest.raises(ValueError, match="but none after 'email'"):
        sf.Trajectories([None], [treatments], outcome, [misspelt])
    log, items, _ = simulate_offers(200)
    with pytest.raises(ValueError, match="a column for each index of the candidate lists"):
        sf.evaluate(misspelt, sf.Trajectories.from_table(log, **make_offer_study(items)))


def test_ragged_probabilities_and_nullable_large_ids_give_same_estimate():
    """The ids start at 2**53, so a conversion to float64 would merge adjacent ones."""
    log, items, _ = simulate_offers(300)
    large_ids = dict(zip(items["item"], range(2**53, 2**53 + 60), strict=True))
    log["shown"] = [[large_ids[item] for item in candidates] for candidates in log["shown"]]
    log["item"] = log["item"].map(large_ids)
    log["due"] = log.index > 0
    items["item"] = list(large_ids.values())
    data = sf.Trajectories.from_table(log, **make_offer_study(items, when="due"))
    first_items = [candidates[0] for candidates in log["shown"]]
    nullable_items = pd.Series([None, *first_items[1:]], dtype="Int64")
    probabilities = [[1.0] + [0.0] * (len(candidates) - 1) for candidates in log["shown"]]
    policies = first_items, nullable_items, probabilities, pd.Series(probabilities)
    assert len({sf.evaluate(policy, data, "ipw", n_folds=1).value for policy in policies}) == 1
