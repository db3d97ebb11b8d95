"""The exhaustive depth-2 tree search, against scikit-learn's greedy tree of the same depth."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from sdss_fast.columns import Features
from sdss_fast.learners.tree.growth import NodeData, predict_options
from sdss_fast.learners.tree.variables import NumericVariable
from sdss_fast.search.run_context import RunContext

from .common import THREAD_COUNT


@pytest.mark.parametrize(("n", "p", "k"), [(1_000_000, 20, 5), (300_000, 23, 12), (20_000, 9, 3)])
def test_depth_two(recorder, n, p, k):
    """Time both searches from raw (n, p) covariates and an (n, k) score matrix."""
    rng = np.random.default_rng(0)
    x = np.asfortranarray(rng.standard_normal((n, p), "f4"))
    true_leaf = 2 * (x[:, 0] > 0.3) + (np.where(x[:, 0] > 0.3, x[:, 1], x[:, 2]) > -0.5)
    means = np.eye(k)[true_leaf % k]
    scores = means + rng.normal(0, 3, (n, k))
    rows = np.arange(n)
    trees = {}

    def fit_exhaustive(n_threads):
        variables = [
            NumericVariable(j, Features.from_array(x, "x").select_columns([j])) for j in range(p)
        ]
        root = NodeData(variables, scores, rows, n_threads, RunContext())
        trees["exhaustive"] = root.grow_tree(2, 2.5)

    contenders = {
        "sdss_fast": lambda: fit_exhaustive(THREAD_COUNT),
        "on one thread": lambda: fit_exhaustive(1),
        "scikit-learn": lambda: DecisionTreeRegressor(max_depth=2).fit(x, scores),
    }
    times = recorder.time_contenders(contenders, rounds=2, repeats=1, warm_up=False)
    assert means[rows, predict_options(trees["exhaustive"], rows)].mean() > 0.98
    recorder.start_row("tree search", records=n, covariates=p, treatments=k)
    recorder.add_cells(times)
    recorder.add_metric(
        "ratio", times["sdss_fast"] / times["scikit-learn"], at_most=1 / 3 if n > 100_000 else None
    )
