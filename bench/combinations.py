"""Simulated studies that combine several features.

Every simulator takes a row count, a generator and a directory for auxiliary files. It returns a
table, the text of its study file, and the options of the fit.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

NUMERIC_COLUMNS = ["x0", "x1", "x2", "x3", "x4", "x5", "x6"]
ARMS = ["none", "mail", "call"]


def _simulate_baseline(n, rng):
    values = rng.standard_normal((n, len(NUMERIC_COLUMNS))).round(3)
    return pd.DataFrame(values, columns=NUMERIC_COLUMNS).assign(arm=rng.choice(ARMS, n))


def _compute_gain(table, column="arm"):
    arm = table[column]
    return (arm == "mail") * table["x0"] + (arm == "call") * (table["x1"].abs() - 0.5)


def _format_stage(treatment="arm", covariates=NUMERIC_COLUMNS, **settings):
    """Return a `[[stage]]` table. The values of `settings` are TOML source text."""
    lines = [f'treatment = "{treatment}"', f"covariates = {list(covariates)}"]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    return "\n[[stage]]\n" + "\n".join(lines)


def simulate_confounding_category(n, rng, directory, n_levels=None):
    n_levels = n_levels or n // 40
    table = _simulate_baseline(n, rng)
    shop_codes = rng.integers(n_levels, size=n)
    shop_effect = rng.normal(0, 0.5, n_levels)[shop_codes]
    table.loc[rng.random(n) < expit(shop_effect + table["x2"] - 1), "arm"] = "call"
    table = table.assign(shop=[f"s{code}" for code in shop_codes])
    table["y"] = _compute_gain(table) + shop_effect + table["x2"] + rng.standard_normal(n)
    stage = _format_stage(covariates=[*NUMERIC_COLUMNS, "shop"], cost="{ mail = 0.1, call = 0.3 }")
    return table, 'outcome = "y"' + stage, {}


def simulate_many_features(n, rng, directory, n_features):
    noise_names = [f"z{j}" for j in range(n_features - len(NUMERIC_COLUMNS))]
    table = _simulate_baseline(n, rng)
    table = table.join(
        pd.DataFrame(rng.standard_normal((n, len(noise_names))), columns=noise_names)
    )
    table["y"] = _compute_gain(table) + table["x2"] + rng.standard_normal(n)
    stage = _format_stage(covariates=NUMERIC_COLUMNS + noise_names, propensity=1 / 3)
    return table, 'outcome = "y"' + stage, {}


def simulate_stored_survival(n, rng, directory):
    table = _simulate_baseline(n, rng)
    event_time = rng.exponential(np.exp(0.5 * _compute_gain(table)))
    censoring_time = rng.exponential(np.exp(1 + 0.3 * table["x2"]))
    table = table.assign(
        years=np.minimum(event_time, censoring_time), died=event_time < censoring_time
    )
    header = 'outcome = { time = "years", event = "died", horizon = 1.5 }\n'
    header += f'store = "{directory}/log.store"\nstorage = "disk"'
    return table, header + _format_stage(propensity=1 / 3), {}


def simulate_budget_with_dropout(n, rng, directory):
    table = _simulate_baseline(n, rng)
    table = table.assign(again=rng.choice(ARMS, n), site=rng.integers(n // 10, size=n))
    table["y"] = _compute_gain(table) + _compute_gain(table, "again") + rng.standard_normal(n)
    table.loc[rng.random(n) < expit(table["x3"] - 2), "y"] = np.nan
    settings = {"propensity": 1 / 3, "cost": "{ mail = 1, call = 3 }"}
    header = 'outcome = "y"\ndropout = true\ncluster = "site"\ncost_unit = "hours"'
    stages = _format_stage(**settings) + _format_stage("again", **settings)
    return table, header + stages, {"budget": 1.0, "rule": "tree"}


def simulate_candidates(n, rng, directory):
    items = rng.standard_normal((500, 4))
    pd.DataFrame(items, columns=list("abcd")).rename_axis("item").to_csv(directory / "items.csv")
    candidates = (rng.integers(500, size=(n, 1)) + 41 * np.arange(9)) % 500
    table = _simulate_baseline(n, rng)
    slots = rng.integers(9, size=n)
    table = table.assign(item=candidates[np.arange(n), slots], shown=candidates.tolist())
    table["y"] = table["x0"] * items[table["item"], 0] + rng.standard_normal(n)
    table["paid"] = np.exp(items[table["item"], 1])
    settings = {"treatment_features": '"items.csv"', "candidates": '"shown"', "cost": '"paid"'}
    return table, 'outcome = "y"' + _format_stage("item", propensity=1 / 9, **settings), {}


def simulate_budget_with_candidates(n, rng, directory):
    table, study_text, _ = simulate_candidates(n, rng, directory)
    return table, study_text, {"budget": 1.0}


def simulate_shared_tree(n, rng, directory, n_stages=20):
    table = _simulate_baseline(n, rng)
    table = table.assign(person=np.arange(n) // n_stages, week=np.arange(n) % n_stages)
    table["y"] = _compute_gain(table) + rng.standard_normal(n)
    header = 'reward = "y"\nid = "person"\nstage_column = "week"'
    return table, header + _format_stage(propensity=1 / 3), {"shared": True, "rule": "tree"}


COMBINATIONS = {
    "wide category, estimated propensities": simulate_confounding_category,
    "survival from a store": simulate_stored_survival,
    "two-stage budget, dropout, clusters, trees": simulate_budget_with_dropout,
    "candidates with costs": simulate_candidates,
    "budget with candidates": simulate_budget_with_candidates,
    "shared tree": simulate_shared_tree,
}
