"""The kernels for categorical and sparse features."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse

import sdss_fast as sf

from .common import assert_agree, make_objective_arrays, measure_seconds
from .lookup_peers import make_lookup_peers

# Records, treatments, numeric features, and every category's level count.
CATEGORICAL_SHAPES = [
    (2_000_000, 8, 12, (5, 12, 200, 1500, 50_000)),
    (2_000_000, 8, 12, (50_000,) * 5),
    (1_700_003, 7, 13, (3, 41, 977, 43_001)),
    (1_300_001, 10, 11, (7, 19, 350, 2100, 9000, 61_003)),
]
# Records, treatments, entries per record, and features.
SPARSE_SHAPES = [(1_000_000, 8, 30, 2**18), (900_007, 7, 33, 250_007), (700_001, 11, 26, 300_017)]


def compare_with_peers(recorder, objective, theta, split_parameters, peers, **extra_contenders):
    """Check and time `peers` against `objective`; return all times, and the speed-up over the best.

    `split_parameters` maps a theta or a gradient to the peers' coefficients and table.
    """
    parameters = [np.array(block, "float32", order="C") for block in split_parameters(theta)]
    value, gradient = objective.value_and_grad(theta)
    expected = value, *split_parameters(gradient)
    for peer in peers.values():
        for total, expected_mean in zip(peer(*parameters), expected, strict=True):
            if np.size(total):  # Sparse problems have no dense coefficients.
                assert_agree([np.asarray(total) / objective.n_records], [expected_mean], 5e-3)
    contenders = {key: partial(peer, *parameters) for key, peer in peers.items()}
    contenders["ours"] = lambda: objective.value_and_grad(theta)
    times = recorder.time_contenders(contenders | extra_contenders, rounds=2, repeats=2)
    peer_times = {name: min(times[key] for key in peers if key[0] == name) for name, _ in peers}
    columns = {"sdss_fast": times["ours"], **peer_times}
    recorder.add_cells(
        {heading: 1e9 * seconds / objective.n_records for heading, seconds in columns.items()}
    )
    return times, min(peer_times.values()) / times["ours"]


def make_categorical_objective(n, k, p, levels):
    """Return the numeric arrays, the (n, len(levels)) category codes, and their objective."""
    data = make_objective_arrays(n, 1, k, p)
    rng = np.random.default_rng(1)
    codes = np.stack([rng.integers(n_levels, size=n) for n_levels in levels], axis=1)
    return data, codes, sf.Objective(*data, dtype="float32", categories=[codes], n_levels=[levels])


@pytest.mark.parametrize(("n", "k", "p", "levels"), CATEGORICAL_SHAPES)
def test_categories(recorder, n, k, p, levels):
    data, codes, objective = make_categorical_objective(n, k, p, levels)
    (x,), (treatment,), weights = data
    numeric_objective = sf.Objective(*data, dtype="float32")
    n_dense = numeric_objective.size
    theta = 0.02 * np.random.default_rng(0).normal(size=objective.size)
    table_indices = codes + np.cumsum(levels) - levels
    peers = make_lookup_peers(x, table_indices, None, treatment, weights, sum(levels))

    def split_parameters(vector):
        return vector[:n_dense].reshape(k - 1, p), vector[n_dense:].reshape(-1, k - 1)

    recorder.start_row(
        "categories", treatments=k, numbers=p, levels=", ".join(map(str, levels)), records=n
    )
    numeric_pass = partial(numeric_objective.value_and_grad, theta[:n_dense])
    times, speedup = compare_with_peers(
        recorder, objective, theta, split_parameters, peers, numeric=numeric_pass
    )
    recorder.add_metric("speed-up", speedup, at_least=5)
    recorder.add_metric("over the numbers alone", times["ours"] / times["numeric"], at_most=4)


@pytest.mark.parametrize(("n", "k", "n_entries", "p"), SPARSE_SHAPES)
def test_sparse(recorder, n, k, n_entries, p):
    (x,), (treatment,), weights = make_objective_arrays(n, 1, k, 0)
    rng = np.random.default_rng(1)
    indices = np.sort(rng.integers(p, size=(n, n_entries), dtype="int32"))
    values = rng.standard_normal((n, n_entries), "float32")
    matrix = sparse.csr_array(
        (values.ravel(), indices.ravel(), np.arange(n + 1) * n_entries), (n, p)
    )
    objective = sf.Objective([matrix], [treatment], weights, dtype="float32")
    peers = make_lookup_peers(x, indices, values, treatment, weights, p)
    theta = rng.normal(0, 0.02, objective.size)

    def split_parameters(vector):
        return np.empty((k - 1, 0)), vector.reshape(k - 1, p).T

    recorder.start_row("sparse", treatments=k, entries=n_entries, features=p, records=n)
    _, speedup = compare_with_peers(recorder, objective, theta, split_parameters, peers)
    recorder.add_metric("speed-up", speedup, at_least=3)


@pytest.mark.parametrize("n_levels", [5, 1000, 100_000, 1_000_000])
def test_step_time(recorder, n_levels):
    objective = make_categorical_objective(1_000_000, 8, 12, (n_levels,))[2]
    start = np.zeros(objective.size)
    table_indices = np.arange(7 * 12, objective.size)
    penalties = {"weight_decay": 0.01, "group_lasso": 1e-7, "groups": [table_indices]}

    def measure_step_microseconds(batch_size, **options):
        """Subtract a short search from a long one, which cancels their fixed cost."""

        def run_search(n_steps):
            sf.maximize(
                objective,
                start,
                "adam",
                0.01,
                n_steps,
                batch_size=batch_size,
                check_every=n_steps,
                check_size=64,
                **options,
            )

        short_seconds = measure_seconds(partial(run_search, 200), repeats=3)
        long_seconds = measure_seconds(partial(run_search, 2200), repeats=3)
        return 1e6 * (long_seconds - short_seconds) / 2000

    def measure_columns():
        return {
            "batch 512": measure_step_microseconds(512),
            "batch 4,096": measure_step_microseconds(4096),
            "batch 512, with both penalties": measure_step_microseconds(512, **penalties),
        }

    recorder.start_row("steps", levels=n_levels)
    recorder.add_cells(recorder.run_once(measure_columns))
