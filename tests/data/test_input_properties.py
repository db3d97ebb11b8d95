"""Property tests of long tables, survival times, candidate lists, categories and costs."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sdss_fast as sf
from tests.support.random_tables import (
    SEEDS,
    few_examples,
    load_sites,
    simulate_sites,
    simulate_visits,
)
from tests.support.studies import assert_same_data


def load_visits(table, cost=None, **options):
    stage = sf.Stage("a", ["x", "ward"], cost=cost)
    return sf.Trajectories.from_long(table, id="id", stage="week", stages=stage, **options)


@few_examples
@given(seed=SEEDS, stage_count=st.sampled_from([1, 3, 12]), discount=st.sampled_from([1.0, 0.8]))
def test_shuffling_a_long_table_only_permutes_the_episodes(seed, stage_count, discount):
    table = simulate_visits(seed, stage_count)
    shuffled = table.sample(frac=1, random_state=seed)
    expected = load_visits(table, reward="r", discount=discount)
    data = load_visits(shuffled, reward="r", discount=discount)
    data = data[np.argsort(shuffled["id"].unique())]
    assert_same_data(data, expected)
    assert_same_data(data.transitions.records, expected.transitions.records)
    assert data.transitions.stage_index.tolist() == table["week"].tolist()


@settings(max_examples=20)
@given(
    seed=SEEDS,
    stage_count=st.sampled_from([2, 4, 12]),
    discount=st.floats(0.1, 1),
    has_stage_rewards=st.booleans(),
    higher_is_better=st.booleans(),
)
def test_discounting_starts_at_the_first_stage_of_each_episode(
    seed, stage_count, discount, has_stage_rewards, higher_is_better
):
    table = simulate_visits(seed, stage_count)
    weeks_by_id = table.groupby("id")["week"]
    if has_stage_rewards:
        rewards = table["r"]
        outcome_options = {"reward": "r"}
    else:
        is_last_stage = table["week"] == weeks_by_id.transform("max")
        rewards = table["r"].where(is_last_stage)
        outcome_options = {"outcome": "r"}
    shuffled = table.assign(r=rewards).sample(frac=1, random_state=seed)
    data = load_visits(
        shuffled.sort_values("id", kind="stable"),
        cost={1: 0.3},
        discount=discount,
        higher_is_better=higher_is_better,
        **outcome_options,
    )

    cost_sign = -1 if higher_is_better else 1
    net_rewards = rewards.fillna(0) + cost_sign * 0.3 * table["a"]
    discount_factors = discount ** (table["week"] - weeks_by_id.transform("min"))
    expected = (discount_factors * net_rewards).groupby(table["id"]).sum()
    np.testing.assert_allclose(data.outcome, expected, atol=1e-12)


def simulate_follow_up(seed, row_count=60):
    """Return a survival table whose second decision is at time 2.

    The times are integers, so that many tie with the horizon.
    """
    rng = np.random.default_rng(seed)
    time = rng.integers(1, 13, row_count)
    first_treatment, second_treatment = rng.integers(2, size=(2, row_count))
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "time": time,
            "died": rng.random(row_count) < 0.7,
            "x": rng.normal(size=row_count),
            "a1": first_treatment,
            "a2": np.where(time > 2, second_treatment, np.nan),
        }
    )


def load_survival(table, survival):
    stages = [sf.Stage("a1", ["x"], 0.5), sf.Stage("a2", ["x"], 0.5, time=2)]
    return sf.Trajectories.from_table(table, survival, stages)


@few_examples
@given(seed=SEEDS, horizon=st.sampled_from([3, 4.5, 7]))
def test_survival_outcome_is_observed_unless_censored_before_the_horizon(seed, horizon):
    table = simulate_follow_up(seed)
    time = table["time"].to_numpy()
    died = table["died"].to_numpy()
    is_observed = died | (time >= horizon)
    expected_outcomes = {
        "rmst": np.minimum(time, horizon),
        "probability": ~(died & (time <= horizon)),
    }
    for estimand, expected in expected_outcomes.items():
        data = load_survival(table, sf.Survival("time", "died", horizon, estimand))
        np.testing.assert_array_equal(data.endpoint.follow_up.is_complete, is_observed)
        np.testing.assert_array_equal(data.outcome[is_observed], expected[is_observed])


@few_examples
@given(seed=SEEDS, estimand=st.sampled_from(["rmst", "probability"]), repeats_outcome=st.booleans())
def test_long_survival_table_with_coded_events_matches_wide_table(seed, estimand, repeats_outcome):
    table = simulate_follow_up(seed)
    coded = table.assign(status=np.where(table["died"], "dead", "alive"))
    first_rows = coded.assign(start=0, a=table["a1"])
    second_rows = coded.assign(start=2, a=table["a2"]).dropna(subset="a")
    if not repeats_outcome:
        second_rows = second_rows.drop(columns=["time", "status"])
    data = sf.Trajectories.from_long(
        pd.concat([first_rows, second_rows]),
        id="id",
        stage="start",
        stages=sf.Stage("a", [], 0.5, time="start"),
        outcome=sf.Survival("time", {"status": "dead"}, 6, estimand),
    )

    expected = load_survival(table, sf.Survival("time", "died", 6, estimand))
    np.testing.assert_array_equal(data.outcome, expected.outcome)
    for treatments, expected_treatments in zip(data.treatments, expected.treatments, strict=True):
        assert treatments.tolist() == expected_treatments.tolist()
    for field in "is_complete", "stage_start_times", "censored_at_stage":
        np.testing.assert_array_equal(
            getattr(data.endpoint.follow_up, field), getattr(expected.endpoint.follow_up, field)
        )


def format_postgres_array(labels):
    elements = [f'"{label}"' if " " in label else label for label in map(str, labels)]
    return "{" + ",".join(elements) + "}"


LIST_FORMATTERS = {
    "semicolons": lambda labels: ";".join(map(str, labels)),
    "bars": lambda labels: " | ".join(map(str, labels)),
    "commas": lambda labels: ",".join(map(str, labels)),
    "list": str,
    "tuple": lambda labels: str(tuple(labels)),
    "json": json.dumps,
    "numpy": lambda labels: np.array2string(np.array(labels), max_line_width=30),
    "numpy scalars": lambda labels: str(list(np.array(labels))),
    "postgres": format_postgres_array,
}
LABEL_SETS = [
    [0, 1, 2, 3, 4],
    [-5, 7, 10, 200, 3000],
    [0.25, 0.5, 1.0, 2.0, 12.5],
    ["a", "b2", "low dose", "thé vert", "x-1"],
]


@pytest.mark.parametrize("list_format", LIST_FORMATTERS)
@settings(max_examples=20)
@given(labels=st.sampled_from(LABEL_SETS), seed=SEEDS, max_length=st.integers(1, 5))
def test_candidate_lists_round_trip_through_text_cells(list_format, labels, seed, max_length):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, max_length + 1, 6)
    candidate_lists = [rng.permutation(labels)[:length].tolist() for length in lengths]
    table = {
        "shown": list(map(LIST_FORMATTERS[list_format], candidate_lists)),
        "a": [candidates[-1] for candidates in candidate_lists],
        "y": rng.normal(size=len(candidate_lists)),
    }
    items = {"label": labels, "size": np.arange(5.0)}
    stage = sf.Stage("a", treatment_features=items, candidates="shown")
    (stage_data,) = sf.Trajectories.from_table(table, "y", [stage]).stages

    padded_rows = stage_data.features.candidate_lists.to_padded_array().T
    assert [stage_data.labels[row[row >= 0]].tolist() for row in padded_rows] == candidate_lists
    assert stage_data.codes.tolist() == [len(candidates) - 1 for candidates in candidate_lists]


@few_examples
@given(seed=SEEDS, level_count=st.sampled_from([31, 32, 33, 34, 150]), has_missing=st.booleans())
def test_dense_and_sparse_categories_match_one_hot_encoding(seed, level_count, has_missing):
    table = simulate_sites(seed, level_count, has_missing)
    data = load_sites(table)
    (stage_data,) = data.stages
    names = [name for covariate in stage_data.covariates for name in covariate.feature_names]
    indicator_count = sum(name.startswith("site = ") for name in names)
    if level_count > 32:
        assert len(stage_data.features.sparse_blocks) == 1
        assert indicator_count == level_count
    else:
        assert len(stage_data.features.sparse_blocks) == 0
        assert indicator_count == level_count - 1  # The reference level has no indicator.

    expected = pd.get_dummies(table[["sex", "site"]], prefix_sep=" = ", dtype=float)
    expected["x"] = table["x"].fillna(table["x"].mean())
    expected = expected.join(table[["site", "x"]].isna().add_suffix(" is missing").astype(float))
    np.testing.assert_allclose(data.histories[0], expected[names], atol=1e-12)
    rows = np.random.default_rng(seed).integers(len(table), size=30)
    np.testing.assert_allclose(data[rows].histories[0], expected[names].iloc[rows], atol=1e-12)


@few_examples
@given(
    seed=SEEDS,
    prices=st.lists(st.floats(0, 50), min_size=3, max_size=3),
    cost_unit=st.sampled_from([None, "hours"]),
    higher_is_better=st.booleans(),
    varies_by_row=st.booleans(),
)
def test_every_cost_format_gives_the_same_costs(
    seed, prices, cost_unit, higher_is_better, varies_by_row
):
    rng = np.random.default_rng(seed)
    row_count = 45
    treatments = rng.permutation(np.arange(row_count) % 3)
    x, y = rng.normal(size=(2, row_count))
    multipliers = rng.uniform(1, 2, (3, row_count)) if varies_by_row else np.ones(row_count)
    cost_matrix = np.array(prices)[:, None] * multipliers
    observed_costs = cost_matrix[treatments, np.arange(row_count)]
    table = {"x": x, "a": treatments, "y": y, "paid": observed_costs}
    table |= {f"p{a}": cost_matrix[a] for a in range(3)}

    # Each pair is the same cost, as an argument of `Trajectories` and of `Stage`.
    cost_formats = [
        (observed_costs, "paid"),
        (dict(enumerate(cost_matrix)), {a: f"p{a}" for a in range(3)}),
    ]
    if not varies_by_row:
        constant_costs = dict(enumerate(prices))
        cost_formats.append((constant_costs, constant_costs))
        cost_formats.append((constant_costs | {1: cost_matrix[1]}, constant_costs | {1: "p1"}))

    if cost_unit is not None:
        net_outcome = y
    elif higher_is_better:
        net_outcome = y - observed_costs
    else:
        net_outcome = y + observed_costs

    options = {"cost_unit": cost_unit, "higher_is_better": higher_is_better}
    rows = rng.integers(row_count, size=10)
    for array_cost, stage_cost in cost_formats:
        stages = [sf.Stage("a", ["x"], cost=stage_cost)]
        for data in (
            sf.Trajectories([x], [treatments], y, costs=[array_cost], **options),
            sf.Trajectories.from_table(table, "y", stages, **options),
        ):
            (stage_data,) = data[rows].stages
            costs = stage_data.cost.compute_costs(stage_data.treatments)
            np.testing.assert_array_equal(costs, observed_costs[rows])
            np.testing.assert_allclose(data.outcome, net_outcome, atol=1e-12)
            np.testing.assert_allclose(data.endpoint.gross_values, y, atol=1e-12)
