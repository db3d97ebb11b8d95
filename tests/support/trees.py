"""A one-stage study whose optimal rule is a tree of depth 2."""

import numpy as np
import pandas as pd

import sdss_fast as sf

XOR_STUDY = {"outcome": "y", "stages": [sf.Stage("drug", ["noise", "age", "site"], 0.5)]}


def simulate_xor_study(row_count, seed=0):
    """Return a table whose optimal treatment, `best`, is an XOR of conditions on age and site.

    No single split has a gain. A missing age has the same effect as an age above 50.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(20, 90, row_count),
            "site": rng.choice(list("pqrs"), row_count),
            "noise": rng.normal(size=row_count),
        }
    )
    table["age"] = table["age"].mask(rng.random(row_count) < 0.1)
    is_older_or_missing = ~(table["age"] <= 50)
    table["best"] = np.where(is_older_or_missing ^ table["site"].isin(["p", "r"]), "new", "usual")
    table["drug"] = rng.choice(["new", "usual"], row_count)
    return table.assign(y=(table["drug"] == table["best"]) + rng.normal(0, 0.4, row_count))
