"""A one-stage study of three drugs with known conditional treatment effects."""

import numpy as np
import pandas as pd

import sdss_fast as sf


def simulate_clinic(row_count=3000, seed=0, slope=1.0):
    """Return a table in which the effect over drug a is 0.5 + slope * x for b, and -0.5 for c.

    Only rows with `fit` are eligible for c. The covariate z is prognostic, and `noise` is irrelevant.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=["x", "z", "noise"])
    table["fit"] = rng.random(row_count) < 0.7
    eligible_count = 2 + table["fit"]
    table["drug"] = np.array(["a", "b", "c"])[rng.integers(eligible_count)]
    table["p"] = 1 / eligible_count
    gain = (table["drug"] == "b") * (0.5 + slope * table["x"]) - (table["drug"] == "c") * 0.5
    return table.assign(y=gain + table["z"] + 0.5 * rng.standard_normal(row_count))


def load_clinic(table, **options):
    """Return the `Trajectories` of a table from `simulate_clinic`."""
    stage = sf.Stage("drug", ("x", "noise"), "p", adjust_for=["z"], eligible={"c": "fit"})
    return sf.Trajectories.from_table(table, "y", [stage], **options)
