"""The time to reject input that exceeds a documented limit, in a process with capped memory.

Every `exceed_*` function builds its input, and returns the call that must raise ValueError.
"""

import json
import resource
import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sdss_fast as sf
from sdss_fast import limits

from .common import run_python

MAX_MEMORY_BYTES = 2 * 2**30


def make_arrays(n, k=2, p=1):
    """Return the histories, treatments and outcome of one stage."""
    rng = np.random.default_rng(0)
    return [rng.random((n, p))], [np.arange(n) % k], rng.random(n)


def make_long_table_loader(n_stages, n_people=200):
    """Build a long table, and return a function that loads it as `Trajectories`."""
    n = n_stages * n_people
    (x,), _, y = make_arrays(n)
    table = {
        "id": np.arange(n) // n_stages,
        "t": np.arange(n) % n_stages,
        "x": x[:, 0],
        "a": np.random.default_rng(1).integers(2, size=n),
        "y": y,
    }
    return lambda: sf.Trajectories.from_long(
        table, id="id", stage="t", reward="y", stages=sf.Stage("a", ["x"], 0.5)
    )


def exceed_treatments():
    arrays = make_arrays(10**6, limits.MAX_TREATMENTS + 1)
    return lambda: sf.Trajectories(*arrays)


def exceed_candidates():
    k = limits.MAX_CANDIDATES + 1
    arrays = make_arrays(1000)
    candidates = np.broadcast_to(np.arange(k), (1000, k))
    return lambda: sf.Trajectories(
        *arrays, treatment_features=[np.ones((k, 1))], candidates=[candidates]
    )


def exceed_catalogue_size():
    arrays = make_arrays(1000)
    items = np.ones((limits.MAX_CATALOGUE_SIZE + 1, 4))
    return lambda: sf.Trajectories(*arrays, treatment_features=[items])


def exceed_stages():
    return make_long_table_loader(limits.MAX_STAGES + 1)


def exceed_rules():
    load_data = make_long_table_loader(limits.MAX_RULES + 1)
    return lambda: sf.SDSS(shared=False, search="plain").fit(load_data())


def exceed_levels():
    n_levels = limits.MAX_LEVELS + 1
    _, (treatment,), y = make_arrays(3 * n_levels)
    table = pd.DataFrame({"a": treatment, "y": y, "shop": np.arange(len(y)) % n_levels})
    return lambda: sf.Trajectories.from_table(
        table, "y", [sf.Stage("a", ["shop"])], categorical=["shop"]
    )


def exceed_sparse_features():
    _, treatments, y = make_arrays(1000)
    return lambda: sf.Trajectories(
        [sparse.eye_array(1000, limits.MAX_TABLE_ROWS + 1, format="csr")], treatments, y
    )


def exceed_parameters():
    arrays = make_arrays(1000, 100)
    codes = np.zeros((1000, 1), int)
    return lambda: sf.Objective(*arrays, categories=[codes], n_levels=[[2**25]])


def exceed_depth():
    return lambda: sf.SDSS(max_depth=limits.MAX_TREE_DEPTH + 1).fit(
        sf.Trajectories(*make_arrays(1000))
    )


def exceed_coefficients():
    data = sf.Trajectories(*make_arrays(100_000, 30, 50))
    return lambda: sf.effect_modifiers(data)


CASES = {
    "treatments": exceed_treatments,
    "candidates": exceed_candidates,
    "catalogue": exceed_catalogue_size,
    "stages": exceed_stages,
    "rules": exceed_rules,
    "levels": exceed_levels,
    "sparse features": exceed_sparse_features,
    "parameters": exceed_parameters,
    "depth": exceed_depth,
    "coefficients": exceed_coefficients,
}


def print_rejection(name):
    """Run the case `name` under the memory cap, and print its seconds and error message as JSON."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    invalid_call = CASES[name]()
    sf.SDSS, sf.Objective, sf.effect_modifiers  # noqa: B018 (Keeps lazy imports out of the timing.)
    start_time = time.perf_counter()
    with pytest.raises(ValueError, match=r"\d") as error:
        invalid_call()
    print(json.dumps([time.perf_counter() - start_time, str(error.value)]))


@pytest.mark.parametrize("name", CASES)
def test_rejection_time(recorder, name):
    code = (
        "import sys; from bench.bench_limits import print_rejection; print_rejection(sys.argv[1])"
    )
    seconds, message = json.loads(recorder.run_once(lambda: run_python(code, name)))
    recorder.start_row("limits", too_many=name, message=message)
    recorder.add_metric("seconds", seconds, at_most=3)
