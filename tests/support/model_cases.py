"""Simulated studies that reach every part of a model file, and the outputs to compare.

The files `model-*` in tests/formats hold fits of these studies, so a study must never change.
`RandomState` is used because NumPy guarantees its stream. Only documented names are used, so that
any release can run this module.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge

import sdss_fast as sf

OUTPUT_ROW_COUNT = 12


class Case(NamedTuple):
    model: Any
    training: sf.Trajectories
    held_out: sf.Trajectories


def split_case(model, data, held_out_count=300):
    return Case(model, data[:-held_out_count], data[-held_out_count:])


def simulate_table(row_count):
    rng = np.random.RandomState(0)
    table = {
        "x": rng.normal(size=row_count),
        "z": rng.normal(size=row_count),
        "income": rng.lognormal(0, 1.5, row_count),
        "site": rng.choice(["north", "south", "west"], row_count),
        "shop": np.char.add("s", rng.randint(40, size=row_count).astype(str)),
        "a1": rng.choice(["basic", "visit"], row_count),
        "a2": rng.randint(3, size=row_count),
        "noise": rng.normal(size=row_count),
        "uniform": rng.uniform(size=row_count),
    }
    table["is_visited"] = table["a1"] == "visit"
    table["y"] = table["is_visited"] * table["x"] + (table["a2"] == 1) * table["z"] + table["noise"]
    return table


def make_budget_case():
    """Cover two stages, conditions, missing values, trees and the cost curve."""
    table = simulate_table(900)
    table["income"][::17] = np.nan
    table["a2"] = np.where((table["a2"] == 2) & (table["site"] == "west"), 0, table["a2"])
    first = sf.Stage("a1", ["x", "income"], 0.5, cost={"visit": 2})
    second = sf.Stage("a2", ["z", "site"], eligible={2: {"site": ("north", "south")}}, cost={1: 1})
    data = sf.Trajectories.from_table(table, "y", [first, second], cost_unit="hours")
    model = sf.SDSS(rule="tree", budget=1.0, capacity={"visit": 0.4}, random_state=0)
    return split_case(model, data)


def make_nonlinear_case():
    """Cover the default fit, with networks and boosted trees in the outcome model."""
    table = simulate_table(3300)
    effect = np.where((np.abs(table["x"]) < 0.7) & (table["z"] > -0.5), 2, -2)
    table["y"] = table["is_visited"] * effect + 0.3 * table["noise"]
    data = sf.Trajectories.from_table(table, "y", [sf.Stage("a1", ["x", "z", "income"])])
    return split_case(sf.SDSS(random_state=0), data)


def make_events_case():
    """Cover a logit link with costs, and a high-cardinality category."""
    table = simulate_table(2300)
    logit = (
        0.7 * table["is_visited"] * table["x"] + 1.5 * np.char.endswith(table["shop"], "1") - 2.5
    )
    table["y"] = (table["uniform"] < 1 / (1 + np.exp(-logit))).astype(float)
    stage = sf.Stage("a1", ["shop", "x"], 0.5, cost={"visit": 0.02})
    data = sf.Trajectories.from_table(table, "y", [stage])
    return split_case(sf.SDSS(rule="linear", random_state=0), data)


def make_counts_case():
    """Cover a log link and a propensity floor."""
    table = simulate_table(900)
    table["y"] = np.random.RandomState(1).poisson(np.exp(table["is_visited"] * table["x"] - 1))
    data = sf.Trajectories.from_table(table, "y", [sf.Stage("a1", ["x"], 0.5)])
    model = sf.SDSS(rule="linear", min_propensity=0.05, random_state=np.random.RandomState(0))
    return split_case(model, data)


def make_plain_case():
    """Cover search results, sparse features, date labels and parameters that JSON lacks."""
    table = simulate_table(600)
    history = sparse.csr_array(np.c_[table["x"], table["z"] > 1, table["noise"] > 1])
    labels = np.datetime64("2020-01-01") + table["a2"]
    data = sf.Trajectories([history], [labels], table["y"], [1 / 3], higher_is_better=False)
    model = sf.SDSS(
        search="plain",
        hidden_layers=(3,),
        n_restarts=np.int64(2),
        n_steps=10,
        step_size=sf.OnPlateau(0.1, patience=3),
        dtype=np.float32,
        random_state=np.random.default_rng(0),
    )
    return split_case(model, data)


def make_catalogue_case():
    """Cover treatment features with a high-cardinality category, and candidate lists."""
    table = simulate_table(1300)
    rng = np.random.RandomState(1)
    prices = rng.normal(size=80)
    catalogue = {"item": np.arange(80), "price": prices, "brand": [f"b{i % 35}" for i in range(80)]}
    table["offers"] = [rng.choice(80, 4, replace=False).tolist() for _ in table["x"]]
    table["item"] = np.array([offers[0] for offers in table["offers"]])
    table["y"] = prices[table["item"]] * table["x"] + table["item"] % 2 + table["noise"]
    stage = sf.Stage("item", ["x", "shop"], 0.25, treatment_features=catalogue, candidates="offers")
    data = sf.Trajectories.from_table(table, "y", [stage])
    return split_case(sf.SDSS(rule="linear", random_state=0), data)


def make_long_case(shared=True):
    """Cover a long table of twelve stages."""
    table = simulate_table(1800)
    table["person"], table["visit"] = np.divmod(np.arange(1800), 12)
    stage = sf.Stage("a1", ["x"], 0.5)
    data = sf.Trajectories.from_long(table, id="person", stage="visit", stages=stage, reward="y")
    return split_case(sf.SDSS(rule="linear", shared=shared, random_state=0), data, 30)


def make_two_stage_case(model):
    stages = [sf.Stage("a1", ["x"], 0.5, adjust_for=["income"]), sf.Stage("a2", ["z"], 1 / 3)]
    return split_case(model, sf.Trajectories.from_table(simulate_table(600), "y", stages))


CASES = {
    "budget": make_budget_case,
    "nonlinear": make_nonlinear_case,
    "events": make_events_case,
    "counts": make_counts_case,
    "plain": make_plain_case,
    "catalogue": make_catalogue_case,
    "shared": make_long_case,
    "per_stage": lambda: make_long_case(shared=False),
    "qlearning": lambda: make_two_stage_case(sf.QLearning()),
}
REGRESSOR_CASES = {
    "regressor": lambda: make_two_stage_case(
        sf.SDSS(rule="linear", outcome_model=Ridge(), random_state=0)
    ),
    "pooled": lambda: make_two_stage_case(sf.QLearning(sf.Pooled(Ridge()))),
}


def get_fixture_path(name, suffix):
    return Path(__file__).parents[1] / "formats" / f"model-{name}{suffix}"


def compute_stage_outputs(function, data):
    """Return `function(rows, stage)` as text or numbers, for the first rows and two stages."""
    stages = range(1, min(data.shape[1], 2) + 1)
    outputs = [function(data[:OUTPUT_ROW_COUNT], stage) for stage in stages]
    return [(array if array.dtype.kind == "f" else array.astype(str)).tolist() for array in outputs]


def describe_regime(regime, data):
    return {
        "predictions": compute_stage_outputs(regime.predict, data),
        "scores": compute_stage_outputs(regime.decision_function, data),
        "notes": list(regime.notes),
        "warnings": list(regime.warnings),
        "fitted_with": regime.fitted_with,
    }


def describe_candidate(candidate, data):
    search = candidate.search
    return {
        "name": candidate.name,
        "kind": candidate.kind,
        "chosen": bool(candidate.chosen),
        "value": [candidate.held_out_value, candidate.std_error],
        "regime": describe_regime(candidate.regime, data),
        "search": search
        and [
            [float(search.value), int(search.start), int(search.step), search.stop_reason],
            int(search.n_reinitializations),
            [search.trace.steps.tolist(), search.trace.values.tolist()],
            search.trace.log2_values.tolist(),
            [array[..., :5].tolist() for array in (search.theta, search.best_thetas)],
            search.last_thetas[:, :5].tolist(),
        ],
    }


def compute_outputs(model, data):
    """Return, as JSON values, the outputs of `model` that involve no new fit on `data`."""
    outputs = {"regime": describe_regime(model.regime_, data)}
    if isinstance(model, sf.QLearning):
        return outputs
    report = model.report_
    return outputs | {
        "effects": compute_stage_outputs(model.effects, data),
        "candidates": [describe_candidate(candidate, data) for candidate in report.candidates],
        "report": [report.n_records_used, report.seconds, report.methods],
        "importance": report.importance.to_dict(),
        "leaves": report.leaves.to_dict(),
    }


def compute_budget_outputs(model, data):
    """Return the budgets of the cost curve, and the scores of the regime at each."""
    regimes = sf.cost_curve(model, data, repeats=1).regimes
    return [
        [budget, compute_stage_outputs(regime.decision_function, data)]
        for budget, regime in regimes.items()
    ]
