"""A one-stage study of three offers that cost 0, 1 and 3 hours, with known gains."""

import numpy as np
import pandas as pd

import sdss_fast as sf

OFFER_COSTS = np.array([0.0, 1, 3])


def simulate_priced_offers(row_count=2500, seed=0):
    """Return a table and its (row_count, 3) true gains. Both paid offers always gain."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((row_count, 2)), columns=["x", "z"])
    table["offer"] = rng.integers(3, size=row_count)
    gains = np.c_[np.zeros(row_count), 0.2 + 2 * table["x"], 1 + 4 * table["z"]]
    table["y"] = gains[np.arange(row_count), table["offer"]] + 0.3 * rng.standard_normal(row_count)
    return table, gains


TEST_TABLE, TEST_GAINS = simulate_priced_offers(20_000, 99)


def load_priced_offers(table, cost=None, propensity=1 / 3, cost_unit="hours", **options):
    """Return the `Trajectories` of `table`. `cost` defaults to OFFER_COSTS."""
    stage = sf.Stage("offer", ["x", "z"], propensity, cost=cost or dict(enumerate(OFFER_COSTS)))
    return sf.Trajectories.from_table(table, "y", [stage], cost_unit=cost_unit, **options)


def compute_optimal_gain(budget):
    """Return the mean gain on TEST_TABLE of the best allocation within `budget`."""
    allocations = (
        (TEST_GAINS - multiplier * OFFER_COSTS).argmax(axis=1)
        for multiplier in np.linspace(0, 3, 300)
    )
    offers = next(offers for offers in allocations if OFFER_COSTS[offers].mean() <= budget)
    return TEST_GAINS[np.arange(len(offers)), offers].mean()


def compute_true_gain(policy):
    """Return the mean gain of `policy` on TEST_TABLE."""
    offers = policy.predict(TEST_TABLE)
    return TEST_GAINS[np.arange(len(offers)), offers].mean()


def compute_true_cost(policy):
    """Return the mean cost of `policy` on TEST_TABLE."""
    return OFFER_COSTS[policy.predict(TEST_TABLE)].mean()
