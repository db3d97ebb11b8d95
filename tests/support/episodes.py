"""A long table of weekly episodes in which treatment has a delayed cost."""

import numpy as np
import pandas as pd

import sdss_fast as sf

WEEKLY_STAGE = sf.Stage("a", ["x", "tired"], 0.5)
# The optimal treatments for these states are [0, 1, 0, 1].
NEW_STATES = pd.DataFrame({"x": [0.5, 1.4, 0.5, 1.4], "tired": 0, "week": [1, 2, 70, 5000]})


def simulate_episodes(
    episode_count, seed, policy=None, stop_probability=0.08, slope=lambda week: 1, max_weeks=60
):
    """Return a long table with one row per episode and week.

    Treatment adds 1 + slope(week) * (x - 1) to the reward and sets `tired`, which subtracts 1 in
    the next week. With slope 1, treatment is optimal for x > 1 - stop_probability.
    `policy(rows)` replaces the randomisation.
    """
    rng = np.random.default_rng(seed)
    weekly_tables = []
    ids = np.arange(episode_count)
    tired = np.zeros(episode_count)
    for week in range(1, max_weeks + 1):
        x = 1 + rng.normal(size=len(ids))
        rows = pd.DataFrame({"id": ids, "week": week, "x": x, "tired": tired})
        if policy is None:
            treatments = rng.integers(2, size=len(ids))
        else:
            treatments = np.asarray(policy(rows), int)
        gain = treatments * (1 + slope(week) * (rows["x"] - 1)) - tired
        is_active = rng.random(len(ids)) > stop_probability
        reward = 1 + gain + 0.5 * rng.normal(size=len(ids))
        weekly_tables.append(rows.assign(a=treatments, r=reward, active=is_active))
        ids = ids[is_active]
        if len(ids) == 0:
            break
        tired = treatments[is_active].astype(float)
    return pd.concat(weekly_tables, ignore_index=True)


def load_episodes(table, stages=WEEKLY_STAGE, **options):
    """Return the `Trajectories` of a table from `simulate_episodes`."""
    return sf.Trajectories.from_long(
        table, id="id", stage="week", reward="r", stages=stages, **options
    )


def fit_episode_model(data, rule="linear", **options):
    return sf.SDSS(rule=rule, random_state=0, **options).fit(data)


def compute_always_treat_value(discount=1.0, stop_probability=0.08):
    """Return the value of always treating: a mean reward of 2 in week 1, and 1 in later weeks."""
    return 1 + 1 / (1 - discount * (1 - stop_probability))
