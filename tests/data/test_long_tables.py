"""`Trajectories.from_long`: tables with one row per id and stage."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdss_fast as sf
from tests.support.studies import assert_same_data, simulate_trial

STAGE = sf.Stage("a", ["x"], 0.5)


@pytest.fixture
def wide_table():
    return pd.DataFrame(simulate_trial())


@pytest.fixture
def long_table(wide_table):
    """Return `wide_table` in long format, in which every fourth id has no second visit."""
    first_visits = wide_table.assign(visit=1, x=wide_table["age"], a=wide_table["a1"], reward=1.0)
    second_visits = wide_table.assign(
        visit=2, x=wide_table["marker"], a=wide_table["a2"], reward=wide_table["y"] - 1
    )
    second_visits = second_visits[wide_table.index % 4 > 0].sample(frac=1, random_state=0)
    return pd.concat([first_visits, second_visits], ignore_index=True)


def load_long(table, stages=STAGE, **options):
    return sf.Trajectories.from_long(table, id="id", stage="visit", stages=stages, **options)


def test_long_table_loads_rewards_or_outcomes_and_validates_them(wide_table, long_table):
    data = load_long(long_table, reward="reward")
    has_one_visit = wide_table.index % 4 == 0
    np.testing.assert_allclose(data.outcome, wide_table["y"].mask(has_one_visit, 1.0), atol=1e-12)
    expected_treatments = np.where(has_one_visit, None, wide_table["a2"].to_numpy(object))
    assert data.treatments[1].tolist() == expected_treatments.tolist()
    # The features are x, a and reward of stage 1, then x of stage 2 and its missing indicator.
    assert data.stages[1].history.shape[1] == 5

    model = sf.SDSS(random_state=0).fit(load_long(long_table, outcome="y"))
    assert model.predict({"x": [-2, 2]}, stage=2).tolist() == ["augment", "switch"]
    with pytest.raises(ValueError, match=r"column 'reward', row \d+: the value differs"):
        load_long(long_table, outcome="reward")
    with pytest.raises(ValueError, match="several rows for this stage"):
        load_long(pd.concat([long_table, long_table[:1]]), outcome="y")

    long_table.loc[700, "reward"] = np.nan
    with pytest.raises(ValueError, match="column 'reward', row 700: the outcome is empty"):
        load_long(long_table, reward="reward")
    assert load_long(long_table, reward="reward", dropout=True).endpoint.is_observed.sum() == 599


def test_rule_predicts_only_for_rows_of_its_stage(long_table):
    table = long_table.replace({"visit": {1: 0, 2: 12}})
    model = sf.QLearning().fit(load_long(table, outcome="y"))
    assert model.predict({"x": 2, "visit": 13}, stage=2) == "switch"
    assert (pd.notna(model.predict(table, stage=2)) == (table["visit"] == 12)).all()


@pytest.mark.parametrize("stages", [STAGE, [STAGE] * 2])
def test_last_visit_may_record_only_the_outcome(wide_table, long_table, stages):
    outcome_rows = wide_table[["id", "y"]].assign(visit=3)
    table = pd.concat([long_table.drop(columns="y"), outcome_rows])
    assert_same_data(load_long(table, stages, outcome="y"), load_long(long_table, outcome="y"))
    with_dropouts = load_long(table[:-50], stages, outcome="y", dropout=True)
    assert with_dropouts.endpoint.is_observed.sum() == 550


def test_ids_match_across_float_formatting_but_not_zero_padding(tmp_path, long_table):
    is_second_visit = long_table["visit"] == 2
    ids = long_table["id"].astype(str)
    path = tmp_path / "a.csv"
    long_table.assign(id=ids + np.where(is_second_visit, ".0", "")).to_csv(path)
    assert_same_data(load_long(path, outcome="y"), load_long(long_table, outcome="y"))

    zero_padded = long_table.assign(id=np.where(is_second_visit, "00", "") + ids)
    with pytest.raises(ValueError, match="no id has a row at both 1 and 2"):
        load_long(zero_padded, outcome="y")


def test_dropout_that_marks_no_episode_raises(long_table):
    with pytest.raises(ValueError, match="dropout=True marks no episode"):
        load_long(long_table, reward="reward", dropout=True)


@given(
    seed=st.integers(0, 10**6),
    stage_count=st.integers(1, 5),
    row_fraction=st.floats(0.5, 1),
    is_shuffled=st.booleans(),
    has_text_ids=st.booleans(),
)
def test_any_long_table_matches_a_pandas_pivot(
    seed, stage_count, row_fraction, is_shuffled, has_text_ids
):
    rng = np.random.default_rng(seed)
    row_count = 40 * stage_count
    ids, stage_indices = np.divmod(np.arange(row_count), stage_count)
    table = pd.DataFrame({"id": ids, "visit": 3.5 * stage_indices - 4})
    table["x"] = rng.normal(size=row_count)
    table["a"] = rng.choice(["u", "v"], row_count)
    table["r"] = rng.normal(size=row_count)
    table = table.sample(frac=row_fraction, random_state=rng)
    if not is_shuffled:
        table = table.sort_index()
    if has_text_ids:
        table["id"] = "p" + table["id"].astype(str)

    data = load_long(table, sf.Stage("a", ["x"]), reward="r")
    pivoted = table.pivot(index="id", columns="visit").loc[table["id"].unique()].sort_index(axis=1)
    np.testing.assert_allclose(data.outcome, pivoted["r"].sum(axis=1), atol=1e-12)
    for t, visit in enumerate(pivoted["x"]):
        has_visit = pivoted["x", visit].notna().to_numpy()
        assert pd.notna(data.treatments[t]).tolist() == has_visit.tolist()
        assert data.treatments[t][has_visit].tolist() == pivoted["a", visit][has_visit].tolist()
        assert data.histories[t][has_visit, 0].tolist() == pivoted["x", visit][has_visit].tolist()
