"""`Trajectories` constructed from arrays."""

import pickle

import numpy as np
import pytest

import sdss_fast as sf

ROW_COUNT = 300


@pytest.fixture
def arrays():
    """Return valid keyword arguments of `Trajectories` for two stages."""
    rng = np.random.default_rng(0)
    return {
        "histories": [rng.normal(size=(ROW_COUNT, 2)), rng.normal(size=(ROW_COUNT, 3))],
        "treatments": [rng.choice(["a", "b"], ROW_COUNT), rng.choice([-1, 1, 4], ROW_COUNT)],
        "outcome": rng.normal(size=ROW_COUNT),
        "propensities": [np.full(ROW_COUNT, 0.5), rng.uniform(0.2, 0.5, ROW_COUNT)],
    }


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("histories", (12, 1), np.nan, "stage 2 history, column 1, row 12"),
        ("histories", (12, 1), np.inf, "stage 2 history, column 1, row 12"),
        ("propensities", 5, 0, "stage 2 propensities, row 5: 0 is not a probability"),
        ("propensities", slice(5, 9), 1.2, r"row 5: 1.2 .*\(4 rows: 5, 6, 7, 8\)"),
        ("propensities", 5, np.nan, "stage 2 propensities, row 5"),
        ("treatments", 8, np.nan, "stage 2 treatments, row 8: the treatment is empty.*`when`"),
        ("treatments", 8, np.inf, "stage 2 treatments, row 8"),
        ("outcome", 3, np.nan, "outcome, row 3.*`dropout`"),
    ],
)
def test_invalid_value_raises_with_its_location(arrays, field, index, value, message):
    arrays["treatments"][1] = arrays["treatments"][1].astype(float)
    target_array = arrays[field] if field == "outcome" else arrays[field][1]
    target_array[index] = value
    with pytest.raises(ValueError, match=message):
        sf.Trajectories(**arrays)


@pytest.mark.parametrize("field", ["histories", "treatments", "propensities"])
def test_unequal_row_counts_raise(arrays, field):
    arrays[field][1] = arrays[field][1][:-1]
    with pytest.raises(ValueError, match=r"stage 2 \w+: 299 rows, not 300"):
        sf.Trajectories(**arrays)


def test_every_propensity_format_gives_the_observed_treatment_probability():
    rng = np.random.default_rng(0)
    treatments = rng.choice(["x", "y"], 400, p=[0.8, 0.2])
    history = np.ones((400, 1))
    outcome = np.ones(400)
    expected = np.where(treatments == "x", 0.8, 0.2)
    for propensity in (
        expected,
        {"y": 0.2, "x": 0.8},
        np.tile([0.8, 0.2], (400, 1)),
        {"x": np.full(400, 0.8), "y": 0.2},
    ):
        data = sf.Trajectories([history], [treatments], outcome, [propensity])
        assert data.stages[0].propensity.tolist() == expected.tolist()
    for wrong_propensity in 0.5, np.full(400, 0.5), {"x": 0.2, "y": 0.8}:
        with pytest.raises(ValueError, match="counts contradict"):
            sf.Trajectories([history], [treatments], outcome, [wrong_propensity])


def test_ineligible_observed_treatment_raises(arrays):
    message = r"stage 1, row \d+: the treatment taken, 'b', was not eligible"
    with pytest.raises(ValueError, match=message):
        sf.Trajectories(**arrays, eligible=[{"b": np.arange(ROW_COUNT) < 100}, None])


def test_values_in_rows_without_a_decision_are_ignored(arrays):
    has_decision = np.arange(ROW_COUNT) % 3 > 0
    arrays["histories"][1][~has_decision] = np.nan
    arrays["propensities"][1][~has_decision] = 0
    arrays["treatments"][1][~has_decision] = 99
    data = sf.Trajectories(**arrays, when=[None, has_decision])
    assert set(data.treatments[1]) == {None, -1, 1, 4}
    assert np.isfinite(data.histories[1]).all()


def test_indexed_subset_round_trips_through_pickle(arrays):
    data = sf.Trajectories(**arrays)
    for index in slice(10, 50, 3), [5, 2, -1], np.arange(ROW_COUNT) % 2 == 0:
        subset = pickle.loads(pickle.dumps(data[index, ...]))
        assert subset.shape == (len(arrays["outcome"][index]), 2)
        assert subset.histories[1].tolist() == arrays["histories"][1][index].tolist()
        assert subset.treatments[0].tolist() == arrays["treatments"][0][index].tolist()
        assert list(subset.row_indices) == np.arange(ROW_COUNT)[index].tolist()


def test_continuous_treatment_raises():
    for row_count in 60, 300_000:
        treatments = np.random.default_rng(0).random(row_count)
        with pytest.raises(ValueError, match="stage 1 treatments: too many different values"):
            sf.Trajectories([np.ones((row_count, 1))], [treatments], np.ones(row_count))


def test_costs_penalize_the_outcome_in_either_direction(arrays):
    costs = [{"b": 2}, np.ones(ROW_COUNT)]
    total_cost = 2 * (arrays["treatments"][0] == "b") + 1
    for higher_is_better, cost_sign in (True, -1), (False, 1):
        data = sf.Trajectories(**arrays, costs=costs, higher_is_better=higher_is_better)
        np.testing.assert_allclose(data.outcome, arrays["outcome"] + cost_sign * total_cost)
