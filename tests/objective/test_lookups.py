"""Categories and sparse features in the objective. test_reference_agreement.py has their property tests."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from sdss_fast.kernels import sparse_optimizers
from tests.support.objectives import add_lookups, assert_matches_reference, make_objective_arguments


def make_one_hot_objective(arguments):
    """Return the equivalent objective with dense one-hot features, and an index array.

    Entry i of theta for `arguments` is entry `indices[i]` of the dense objective's theta.
    """
    histories = []
    indices = []
    offset = 0
    for stage, history in enumerate(arguments["histories"]):
        feature_count = history.shape[1]
        if sparse.issparse(history):
            history = history.toarray()
        codes = arguments["categories"][stage]
        level_counts = arguments["n_levels"][stage]
        indicators = [np.eye(count)[codes[:, j]] for j, count in enumerate(level_counts)]
        histories.append(np.hstack([history, *indicators]))

        output_count = arguments["n_treatments"][stage] - 1
        block = offset + np.arange(output_count * histories[-1].shape[1]).reshape(output_count, -1)
        indices.append(block[:, :feature_count].ravel())
        indices.append(block[:, feature_count:].T.ravel())
        offset += block.size
    dense_arguments = arguments | {"histories": histories, "categories": None, "n_levels": None}
    return sf.Objective(**dense_arguments), np.concatenate(indices)


def test_category_gradient_and_theta_layout_match_one_hot_encoding():
    arguments = add_lookups(make_objective_arguments(), ((7, 30), (4,)), sparse_stages=[1])
    objective = sf.Objective(**arguments)
    dense_objective, indices = make_one_hot_objective(arguments)
    theta = dense_objective.random_starts(1, 0)[0]
    _, gradient = objective.value_and_grad(theta[indices])
    _, dense_gradient = dense_objective.value_and_grad(theta)
    assert_close(gradient, dense_gradient[indices], 1e-10)
    assert [table.shape for table in objective.tables(theta)[0]] == [(7, 2), (30, 2)]


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("dtype", [bool, "i2", "f4"])
def test_any_sparse_format_matches_reference(sparse_format, dtype):
    arguments = make_objective_arguments(200)
    arguments["histories"] = [
        sparse.csr_matrix((history // 1.5).astype(dtype)).asformat(sparse_format)
        for history in arguments["histories"]
    ]
    assert_matches_reference(arguments, "float64")


def test_duplicate_entries_are_summed_without_modifying_input():
    matrix = sparse.csr_array(([1.0, 2.0, 0.5], [2, 2, 0], [0, 3, 3]), (2, 3))
    arguments = make_objective_arguments(2, (3,), (3,)) | {"histories": [matrix]}
    assert_matches_reference(arguments, "float64")
    assert matrix.indices.tolist() == [2, 2, 0]


@pytest.mark.parametrize("level_counts", [(5,), (20_000, 3)])
def test_results_are_independent_of_thread_count(level_counts):
    arguments = add_lookups(
        make_objective_arguments(150_001), (level_counts, ()), sparse_stages=[1]
    )
    results = []
    for n_threads in 1, 2, 7:
        objective = sf.Objective(**arguments, dtype="float32", n_threads=n_threads)
        thetas = objective.random_starts(2, 0)
        values, gradients = objective.value_and_grad(thetas)
        batched = sf.maximize(objective, thetas, "adam", 0.01, 6, batch_size=50_000)
        screened = sf.maximize(objective, thetas, "adam", 0.01, 6, screening=True)
        arrays = values, gradients, batched.last_thetas, screened.last_thetas
        results.append([array.tobytes() for array in arrays])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("optimizer", "level_count", "weight_decay", "group_lasso", "tolerance", "min_displacement"),
    [
        ("gradient", 400, 0.0, 0.0, 1e-10, 0.001),
        ("gradient", 400, 0.1, 0.1, 2e-3, 0.021),
        ("adam", 3, 0.0, 0.0, 1e-5, 0.001),
        ("adam", 3, 0.1, 0.003, 2e-3, 0.021),
    ],
)
def test_lazy_updates_match_dense_updates(
    optimizer, level_count, weight_decay, group_lasso, tolerance, min_displacement
):
    """Gradient ascent matches exactly, Adam if every batch has every level, and decay to first order."""
    arguments = add_lookups(
        make_objective_arguments(2000), ((level_count, 2), ()), sparse_stages=[1]
    )
    objective = sf.Objective(**arguments)
    dense_objective, indices = make_one_hot_objective(arguments)
    dense_start = 3 * dense_objective.random_starts(1, 0)[0]
    start = dense_start[indices]
    first_stage, second_stage = objective.split_theta(np.arange(objective.size))
    groups = [
        first_stage[0][:, 0],
        first_stage[1].ravel(),
        first_stage[2][0],
        *second_stage[0].T[:2],
    ]
    dense_groups = [indices[group] for group in groups]
    options = {
        "optimizer": optimizer,
        "step_size": 0.01,
        "n_steps": 60,
        "batch_size": 128,
        "check_every": 25,
        "weight_decay": weight_decay,
        "group_lasso": group_lasso,
    }
    actual = sf.maximize(objective, start, groups=groups, **options).last_thetas[0]
    dense_result = sf.maximize(dense_objective, dense_start, groups=dense_groups, **options)
    expected = dense_result.last_thetas[0, indices]
    assert_close(actual, expected, tolerance)
    assert np.abs(actual - start).max() > min_displacement
    assert np.array_equal(actual == 0, expected == 0)


def test_step_updates_only_table_rows_in_its_batch(monkeypatch):
    objective = sf.Objective(**add_lookups(make_objective_arguments(5000), ((200_000,), ())))
    row_counts = []

    def record_row_count(kernel, *arguments):
        rows = arguments[1]
        row_counts.append(len(rows))
        return kernel(*arguments)

    for name in "update_rows", "apply_deferred_penalties":
        spy = partial(record_row_count, getattr(sparse_optimizers, name))
        monkeypatch.setattr(sparse_optimizers, name, spy)
    options = {"batch_size": 64, "check_every": 10, "weight_decay": 1.0, "time_limit": 100}
    result = sf.maximize(objective, np.ones(objective.size), "adam", 0.1, 10, **options)
    assert 60 < min(row_counts[:-1]) <= max(row_counts) <= 64 + 2
    is_only_decayed = np.isclose(result.last_thetas[0], np.exp(-1))
    assert is_only_decayed.sum() >= objective.size - 19 - 2 * 640


def test_sparse_adam_ascends_when_product_underflows():
    arguments = add_lookups(make_objective_arguments(3000, (1200,), (0,)), [(3,)])
    objective = sf.Objective(**arguments, dtype="float32")
    result = sf.maximize(objective, np.zeros(objective.size), "adam", 0.1, 40, batch_size=3000)
    assert result.trace.log2_values[0, -1] > result.trace.log2_values[0, 0] / 4


@pytest.mark.parametrize("code", [7, -1, 0.5, np.nan, 2**40])
def test_invalid_category_code_raises_with_location(code):
    arguments = add_lookups(make_objective_arguments(), ((), (300, 7)))
    arguments["categories"][1] = arguments["categories"][1].astype(type(code))
    arguments["categories"][1][41, 1] = code
    with pytest.raises(ValueError, match=r"stage 2 categories, column 1, row 41: .* from 0 to 6"):
        sf.Objective(**arguments)


def test_invalid_level_counts_and_shapes_raise():
    arguments = add_lookups(make_objective_arguments())
    for overrides, message in [
        ({"n_levels": [[7], None]}, "stage 1: n_levels"),
        ({"n_levels": [[7, 10**12], None]}, "stage 1: n_levels"),
        (
            {"n_levels": [[7, 2**26], None], "hidden_layers": [64]},
            "stage 1 history: the look-ups need more",
        ),
        ({"categories": [np.zeros((499, 2)), None]}, "stage 1 categories: 499 rows"),
        ({"histories": [sparse.eye(499), sparse.eye(500)]}, "499"),
    ]:
        with pytest.raises(ValueError, match=message):
            sf.Objective(**arguments | overrides)


@pytest.mark.parametrize(
    ("sparse_format", "attribute", "index", "value", "message"),
    [
        ("csr", "indices", 9, 3, "column 3, row 3 is outside"),
        ("csr", "indices", 9, -1, "column -1, row 3 is outside"),
        ("csr", "indptr", 9, 10**6, "malformed"),
        ("csr", "indptr", -1, 10**6, "malformed"),
        ("csr", "indptr", 0, -5, "malformed"),
        ("csr", "data", 10, np.nan, "column 1, row 3: nan is not finite"),
        ("csr", "data", 10, 1e300, "column 1, row 3: 1e.300 is too large"),
        ("csc", "indices", 9, 10**6, "malformed"),
        ("coo", "col", 9, 10**6, "malformed"),
    ],
)
def test_malformed_sparse_matrix_raises(sparse_format, attribute, index, value, message):
    arguments = make_objective_arguments()
    matrix = sparse.csr_array(arguments["histories"][1]).asformat(sparse_format)
    getattr(matrix, attribute)[index] = value
    arguments["histories"][1] = matrix
    with pytest.raises(ValueError, match=f"stage 2 history.*{message}"):
        sf.Objective(**arguments, dtype="float32")
