"""`cost_curve`: the held-out gain as a function of the budget."""

import pickle

import numpy as np
import pytest

import sdss_fast as sf
from tests.support.budgets import (
    OFFER_COSTS,
    compute_optimal_gain,
    compute_true_cost,
    compute_true_gain,
    load_priced_offers,
    simulate_priced_offers,
)


def test_cost_curve_estimates_true_gains_and_validates_arguments():
    training_table, _ = simulate_priced_offers()
    held_out_table, _ = simulate_priced_offers(seed=1)
    model = sf.SDSS(rule="linear", random_state=0).fit(load_priced_offers(training_table))
    held_out = load_priced_offers(held_out_table)
    curve = sf.cost_curve(model, held_out)
    frame = curve.to_frame()
    assert frame.columns[:6].tolist() == ["budget", "cost", "gain", "std_error", "lower", "upper"]
    assert frame.iloc[0].tolist() == [0] * frame.shape[1]
    np.testing.assert_allclose(frame["cost"], frame["budget"], atol=0.08)
    assert "the fitted regime" in repr(curve)

    true_gains = [compute_true_gain(regime) for regime in curve.regimes.values()]
    assert (np.abs(frame["gain"] - true_gains) < 3.5 * frame["std_error"] + 1e-9).all()
    true_cost = compute_true_cost(curve.regimes[frame["budget"][7]])
    assert true_gains[7] > 0.98 * compute_optimal_gain(true_cost)
    untailored_gains = np.interp(frame["budget"], OFFER_COSTS, [0, 1.2, 3])
    np.testing.assert_allclose(frame["untailored"], untailored_gains, atol=0.08)
    assert curve.fitted_gain.value == pytest.approx(true_gains[-1], abs=0.08)

    # A budget between two points is interpolated, and one beyond the last point is clamped.
    unpickled_model = pickle.loads(pickle.dumps(model))
    interpolated = sf.cost_curve(unpickled_model, held_out, [frame["budget"][1] / 2, 9])
    np.testing.assert_allclose(
        interpolated.to_frame()["gain"], [frame["gain"][1] / 2, frame["gain"].iloc[-1]]
    )

    training_data = load_priced_offers(training_table)
    net_outcome_data = load_priced_offers(held_out_table, cost_unit=None)
    two_offer_table = held_out_table.assign(offer=held_out_table.index % 2)
    two_offer_data = load_priced_offers(two_offer_table, cost={1: 1}, propensity=0.5)
    for data, budgets, message in (
        (training_data, None, "fitted on these records"),
        (net_outcome_data, None, "the costs and the outcome that the model"),
        (two_offer_data, None, "no record in data received treatment 2"),
        (held_out, [-1], "cheapest regime's cost"),
    ):
        with pytest.raises(ValueError, match=message):
            sf.cost_curve(model, data, budgets)
