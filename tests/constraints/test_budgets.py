"""Fits under a budget or under treatment capacities."""

import numpy as np
import pytest

import sdss_fast as sf
from tests.support.budgets import (
    OFFER_COSTS,
    TEST_GAINS,
    TEST_TABLE,
    compute_optimal_gain,
    compute_true_cost,
    compute_true_gain,
    load_priced_offers,
    simulate_priced_offers,
)


@pytest.mark.parametrize(
    ("options", "min_gain_fraction"),
    [
        ({"rule": "linear"}, 0.98),
        ({"rule": "tree"}, 0.95),
        ({"rule": "network"}, 0.97),
        ({"search": "plain"}, 0.9),
    ],
)
def test_budget_is_exhausted_with_near_optimal_gain(options, min_gain_fraction, tmp_path):
    table, _ = simulate_priced_offers()
    model = sf.SDSS(budget=0.6, random_state=0, **options).fit(load_priced_offers(table))
    model.regime_.save(tmp_path / "regime.json")
    regime = sf.Regime.load(tmp_path / "regime.json")
    gain = compute_true_gain(regime)
    assert 0.59 <= OFFER_COSTS[model.predict(table)].mean() <= 0.6
    assert gain > min_gain_fraction * compute_optimal_gain(compute_true_cost(regime))
    assert "hours" in model.summary()
    if model.report_.chosen.held_out_value:
        assert model.report_.chosen.held_out_value == pytest.approx(gain, abs=0.08)


def test_small_budget_is_exhausted():
    table, _ = simulate_priced_offers(1000)
    model = sf.SDSS(budget=0.02, rule="linear", random_state=0).fit(load_priced_offers(table))
    assert 0.017 < OFFER_COSTS[model.predict(table)].mean() <= 0.02


def test_costs_are_subtracted_from_outcome_only_without_cost_unit():
    table, _ = simulate_priced_offers()
    data = load_priced_offers(table.assign(y=-table["y"]), cost_unit=None, higher_is_better=False)
    slack_model = sf.SDSS(budget=2.5, rule="linear", random_state=0).fit(data)
    binding_model = sf.SDSS(budget=0.6, rule="linear", random_state=0).fit(data)
    net_gains = TEST_GAINS - OFFER_COSTS
    unconstrained_cost = OFFER_COSTS[net_gains.argmax(axis=1)].mean()
    assert compute_true_cost(slack_model) == pytest.approx(unconstrained_cost, abs=0.12)
    assert compute_true_cost(binding_model) == pytest.approx(0.6, abs=0.05)
    assert np.abs(binding_model.effects(TEST_TABLE) - net_gains).mean() < 0.05
    np.testing.assert_array_equal(load_priced_offers(table).outcome, table["y"])


def test_float32_costs_are_subtracted_exactly():
    """With rounding error, a gross outcome of 0 would be non-zero, and not recognised as binary."""
    rng = np.random.default_rng(0)
    treatments = rng.integers(2, size=100)
    y = np.float32(rng.random(100) < 0.2)
    costs = np.float32(0.1 * treatments)
    data = sf.Trajectories([rng.random((100, 1))], [treatments], y, [0.5], costs=[costs])
    np.testing.assert_allclose(data.endpoint.gross_values, y, rtol=0, atol=1e-15)


def test_capacities_and_budget_hold_jointly():
    table, _ = simulate_priced_offers()
    model = sf.SDSS(budget=0.55, capacity={"1": 0.1, 2: 0.3}, rule="linear", random_state=0)
    model.fit(load_priced_offers(table))
    fractions = np.bincount(model.predict(table)) / len(table)
    np.testing.assert_allclose(fractions[1:], [0.1, 0.15], atol=0.005)
    assert fractions[1] <= 0.1
    assert fractions @ OFFER_COSTS <= 0.55 + 1e-9


@pytest.mark.parametrize("rule", ["auto", "tree"])
def test_capacity_is_filled_under_constant_effect(rule):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((600, 2))
    treatments = rng.integers(2, size=600)
    y = treatments + 0.3 * rng.standard_normal(600)
    data = sf.Trajectories([x], [treatments], y, [0.5])
    model = sf.SDSS(capacity={1: 0.2}, rule=rule, random_state=0).fit(data)
    assert 0.18 < model.predict(x).mean() <= 0.2


@pytest.mark.parametrize(("rule", "label_type"), [("tree", str), ("auto", int), ("linear", str)])
def test_capacity_treats_whole_groups_in_order_of_effect(rule, label_type):
    if label_type is str:
        group = np.arange(600) % 5
        labels = np.array(list("abcde"))[group]
        first_treated_group = 2
    else:
        group = np.arange(600) % 2
        labels = group
        first_treated_group = 1
    rng = np.random.default_rng(0)
    treatments = rng.integers(2, size=600)
    y = treatments * (1 + group) + 0.3 * rng.standard_normal(600)
    table = {"g": labels, "a": treatments, "y": y}
    model = sf.SDSS(capacity={1: 0.7}, rule=rule, random_state=0)
    model.fit(table, outcome="y", stages=[sf.Stage("a", ["g"], 0.5)])
    assert (model.predict(table) == (group >= first_treated_group)).all()
    assert "of 0.7. More would pay" in model.summary().replace("\n", " ")


def test_budget_holds_with_per_row_costs():
    table, _ = simulate_priced_offers()
    cost_table = table.assign(low=1 - table["z"], high=table["z"])
    data = load_priced_offers(cost_table, cost={0: 0.5, 1: "low", 2: "high"})
    offers = sf.SDSS(budget=0.3, rule="linear", random_state=0).fit(data).predict(table)
    assert 0.295 < np.choose(offers, [0.5, 1 - table["z"], table["z"]]).mean() <= 0.3


def simulate_courses(policy, row_count, seed):
    """Return the histories, treatments, outcomes and costs of two courses under `policy`.

    The first course costs 1. The second costs 4, or 1 after a response to the first.
    """
    rng = np.random.default_rng(seed)
    x, z, response_threshold, noise = rng.standard_normal((4, row_count))
    first_history = x[:, None]
    first_treatment = policy(1, first_history)
    responded = first_treatment * (response_threshold < x)
    second_history = np.c_[x, z, first_treatment, responded]
    second_treatment = policy(2, second_history)
    y = 0.2 * first_treatment + second_treatment * (2 + z) + 0.3 * noise
    costs = [first_treatment, second_treatment * (4.0 - 3 * responded)]
    return [first_history, second_history], [first_treatment, second_treatment], y, costs


def test_budget_accounts_for_effect_of_first_treatment_on_second_cost():
    rng = np.random.default_rng(5)

    def randomize_treatments(stage, history):
        return rng.integers(2, size=len(history))

    histories, treatments, y, costs = simulate_courses(randomize_treatments, 12_000, 0)
    data = sf.Trajectories(
        histories, treatments, y, [0.5, 0.5], costs=[{1: 1}, costs[1]], cost_unit="hours"
    )
    model = sf.SDSS(budget=0.8, rule="linear", random_state=0).fit(data)
    _, treatments, y, costs = simulate_courses(model.regime_, 100_000, 1)
    assert sum(costs).mean() == pytest.approx(0.8, rel=0.03)
    # The first course's direct effect does not justify its cost. Without it, the budget yields a
    # value of 0.2 * (2 + 1.4) = 0.68.
    assert treatments[0].mean() > 0.15
    assert y.mean() > 1.1 * 0.68


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0.4}, "cannot be kept to 0.4: it is 0.5 under the cheapest regime"),
        ({"budget": "1"}, "budget must be a number"),
        ({"capacity": {"mail": 0.2}}, "'mail' is no treatment"),
        ({"capacity": {1: 20}}, "needs a share"),
        ({"capacity": {0: 0.2, 1: 0.2, 2: 0.2}}, "no regime meets"),
    ],
)
def test_invalid_or_infeasible_constraint_raises(options, message):
    table, _ = simulate_priced_offers(150)
    with pytest.raises(ValueError, match=message):
        sf.SDSS(**options).fit(load_priced_offers(table, cost={0: 0.5, 1: 1, 2: 2}))
