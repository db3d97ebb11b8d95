"""Random tables and Hypothesis settings that the property tests share."""

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st

import sdss_fast as sf

SEEDS = st.integers(0, 10**6)
few_examples = settings(max_examples=12)


def simulate_visits(seed, stage_count, id_count=24):
    """Return a long table sorted by id and week.

    The first four ids have every stage. Any other id has each stage with probability 0.7.
    """
    rng = np.random.default_rng(seed)
    ids, weeks = np.divmod(np.arange(id_count * stage_count), stage_count)
    x, reward = rng.normal(size=(2, len(ids)))
    table = pd.DataFrame({"id": ids, "week": weeks, "x": x, "r": reward})
    table["ward"] = rng.choice(["east", "north", "west"], len(table))
    table["a"] = np.where(ids < 4, ids % 2, rng.integers(2, size=len(table)))
    return table[(ids < 4) | (rng.random(len(table)) < 0.7)]


def simulate_sites(seed, level_count, has_missing=True, row_count=400):
    """Return a one-stage table whose column "site" has exactly `level_count` levels."""
    rng = np.random.default_rng(seed)
    site_codes = rng.permutation(np.arange(row_count) % level_count)
    table = pd.DataFrame({"site": np.char.add("s", site_codes.astype(str))})
    table["x"] = rng.normal(size=row_count)
    table["sex"] = rng.choice(["f", "m"], row_count)
    if has_missing:
        table.loc[table["site"].duplicated() & (rng.random(row_count) < 0.1), "site"] = None
        table.loc[rng.random(row_count) < 0.1, "x"] = np.nan
    table["a"] = rng.choice(["u", "v", "w"], row_count)
    table["y"] = rng.normal(size=row_count)
    return table


def load_sites(table):
    """Load a table from `simulate_sites`.

    The covariate "site" lies between two dense covariates, to test the order of the features.
    """
    return sf.Trajectories.from_table(table, "y", [sf.Stage("a", ["sex", "site", "x"], 1 / 3)])
