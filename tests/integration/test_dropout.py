"""Value estimates under dropout that depends on the observed history."""

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.studies import load_study, simulate_trial

# Each maps a table to pairs: a dropout probability, and the covariates that this dropout erases.
DROPOUT_MECHANISMS = {
    "responders": lambda table: [(0.4 * table["responded"], ["marker"])],
    "non-responders": lambda table: [(0.5 * (1 - table["responded"]), ["marker"])],
    "second-stage covariate": lambda table: [(0.6 * (table["marker"] > 0), [])],
    "before and after response": lambda table: [
        (0.4 * table["responded"], ["marker"]),
        (0.3 * (table["x"] > 0), ["responded", "marker"]),
    ],
}


def simulate_smart_with_dropout(mechanism, row_count=30_000):
    """Return a trial that randomises only responders again. The regime [1, 1] has value 0.5."""
    rng = np.random.default_rng(0)
    a1, a2 = rng.integers(2, size=(2, row_count))
    responded = rng.random(row_count) < 0.2 + 0.3 * a1
    marker = rng.normal(size=row_count)
    y = (rng.random(row_count) < np.where(responded, 0.8, 0.2)) + responded * marker
    table = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "a1": a1,
            "responded": responded.astype(float),
            "marker": marker,
            "a2": np.where(responded, a2, np.nan),
            "y": y,
        }
    )
    for probability, missing_columns in mechanism(table):
        table.loc[rng.random(row_count) < probability, [*missing_columns, "a2", "y"]] = np.nan
    return table


@pytest.mark.parametrize("method", ["dr", "snipw"])
@pytest.mark.parametrize("mechanism", DROPOUT_MECHANISMS.values(), ids=DROPOUT_MECHANISMS)
def test_value_is_recovered_when_dropout_depends_on_history(mechanism, method):
    stages = [sf.Stage("a1", ["x"], 0.5), sf.Stage("a2", ["marker"], 0.5, when="responded")]
    data = load_study(simulate_smart_with_dropout(mechanism), stages, dropout=True)
    estimate = sf.evaluate([1, 1], data, method)
    assert estimate.reliable
    assert estimate.value == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("fill_value", [np.nan, 0, -1])
@pytest.mark.parametrize(
    "mechanism",
    [DROPOUT_MECHANISMS["responders"], lambda table: [(0.3, ["responded", "marker"])]],
    ids=["responders", "completely at random"],
)
def test_fill_values_in_histories_after_dropout_are_ignored(fill_value, mechanism):
    table = simulate_smart_with_dropout(mechanism)
    histories = [table[["x"]].to_numpy(), table[["x", "marker"]].fillna(fill_value).to_numpy()]
    data = sf.Trajectories(
        histories,
        [table["a1"], table["a2"]],
        table["y"],
        [0.5, 0.5],
        when=[None, table["responded"] == 1],
        dropout=table["y"].isna(),
    )
    estimate = sf.evaluate([1, 1], data)
    assert estimate.reliable
    assert estimate.value == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("method", ["snipw", "dr"])
def test_dropout_weighting_removes_complete_case_bias(method):
    table = pd.DataFrame(simulate_trial(30_000))
    table["y"] += (table["age"] - 50) / 5
    expected = sf.evaluate(["drug", "switch"], load_study(table))

    rng = np.random.default_rng(1)
    is_early_dropout = rng.random(30_000) < 1 / (1 + np.exp(1 - (table["age"] - 50) / 10))
    is_late_dropout = rng.random(30_000) < 1 / (1 + np.exp(1 - table["marker"]))
    table.loc[is_early_dropout, ["a2", "marker"]] = None
    table.loc[is_early_dropout | is_late_dropout, "y"] = None
    estimate = sf.evaluate(["drug", "switch"], load_study(table, dropout=True), method)

    complete_case_mean = table.query("a1 == 'drug' and a2 == 'switch'")["y"].mean()
    assert complete_case_mean < expected.value - 1
    assert estimate.value == pytest.approx(expected.value, abs=0.25)
    assert estimate.gains["observed care"].other_value == pytest.approx(
        expected.gains["observed care"].other_value, abs=0.15
    )


def test_censored_times_passed_as_dropout_raise():
    rng = np.random.default_rng(0)
    table = {
        "a": rng.integers(2, size=200),
        "days": rng.exponential(100, 200),
        "alive": np.arange(200) > 150,
    }
    with pytest.raises(ValueError, match=r"column 'days', row 151: .* probably censored times"):
        sf.Trajectories.from_table(table, "days", [sf.Stage("a")], dropout="alive")
    with pytest.raises(ValueError, match="probably censored times"):
        sf.Trajectories([None], [table["a"]], table["days"], dropout=table["alive"])

    # Missing-value codes are not mistaken for censored times.
    table["days"][151:] = rng.choice([-99, -98], 49)
    data = sf.Trajectories.from_table(table, "days", [sf.Stage("a")], dropout="alive")
    assert data.outcome.min() == 0
