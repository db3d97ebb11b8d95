"""The size and precision of packed records: bytes, float16, bit masks and shared columns."""

import math

import numpy as np
import pytest

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from sdss_fast.arrays import is_memory_mapped
from sdss_fast.columns import Features
from tests.support.objectives import assert_matches_reference, make_objective_arguments

ROW_COUNT = 6400


@pytest.mark.parametrize(
    ("low", "high", "last_row_value", "bytes_per_value"),
    [
        (0, 1, 0, 1),
        (0, 255, 0, 1),
        (-128, 127, 0, 1),
        (1900, 2030, 2000, 1),
        (0, 1, 256, 8),
        (0, 1, 0.5, 8),
    ],
)
def test_small_range_integers_are_stored_exactly_in_one_byte(
    low, high, last_row_value, bytes_per_value
):
    history = np.random.default_rng(0).integers(low, high + 1, (ROW_COUNT, 8)).astype(float)
    history[-1] = last_row_value
    arguments = make_objective_arguments(ROW_COUNT, (3,), (1,)) | {"histories": [history]}
    objective = sf.Objective(**arguments)
    assert objective.nbytes == ROW_COUNT * (8 * bytes_per_value + 1 + 8)
    reference = sf.reference.Objective(**arguments)
    theta = np.linspace(-1, 1, 16) / high
    assert_close(objective.value_and_grad(theta)[1], reference.value_and_grad(theta)[1], 1e-12)


def test_standardized_booleans_are_stored_in_one_byte():
    arguments = make_objective_arguments(ROW_COUNT, (3,), (4,))
    flags = arguments["histories"][0] > 1
    features = Features.from_array(flags, "flags").standardize_columns(
        flags.mean(axis=0), 1 / flags.std(axis=0)
    )
    objective = sf.Objective(**arguments | {"histories": [features]})
    assert objective.nbytes == ROW_COUNT * (5 + 1 + 8)
    reference = sf.reference.Objective(**arguments | {"histories": [features.read_dense()]})
    theta = np.linspace(-1, 1, 10)
    assert_close(objective.value_and_grad(theta)[1], reference.value_and_grad(theta)[1], 1e-12)


@pytest.mark.parametrize("treatment_count", [64, 127, 128, 320])
def test_float16_uses_two_bytes_and_eligibility_one_bit(treatment_count):
    arguments = make_objective_arguments(
        ROW_COUNT, (treatment_count,), (10,), eligibility=True, skipped_decisions=True
    )
    arguments["feature_dtype"] = "float16"
    arguments["histories"][0] *= 0.01
    objective = assert_matches_reference(arguments, "float64")
    code_bytes = 1 if treatment_count < 128 else 2
    mask_bytes = math.ceil(treatment_count / 8)
    assert objective.nbytes == ROW_COUNT * (2 * 10 + 8 + code_bytes + mask_bytes)


@pytest.mark.parametrize(
    ("rows", "factor", "message"),
    [
        (
            slice(321, None, 5),
            1e9,
            "stage 2 history, column 1, row 321: .* is too large for float16",
        ),
        (77, np.inf, "stage 2 history, column 1, row 77: .*inf is not finite"),
        (slice(None), 1e-9, "stage 2 history, column 1: .* too small for float16"),
    ],
)
def test_values_outside_float16_range_raise(rows, factor, message):
    arguments = make_objective_arguments()
    arguments["histories"][1][rows, 1] *= factor
    with pytest.raises(ValueError, match=message):
        sf.Objective(**arguments, feature_dtype="float16")
    with pytest.raises(ValueError, match="feature_dtype must be"):
        sf.Objective(**arguments, feature_dtype="int8")


def test_read_only_memory_maps_are_packed_on_disk(tmp_path):
    arguments = make_objective_arguments(300_000)
    for stage, history in enumerate(arguments["histories"]):
        np.save(tmp_path / f"{stage}.npy", history)
    memory_maps = [np.load(tmp_path / f"{stage}.npy", mmap_mode="r") for stage in range(2)]
    objective = sf.Objective(**arguments | {"histories": memory_maps}, shuffle=False)
    assert is_memory_mapped(objective.packed[1])
    expected, _ = sf.Objective(**arguments, shuffle=False).value_and_grad(np.ones(19))
    assert objective.value_and_grad(np.ones(19))[0] == expected


def test_shared_columns_are_stored_once():
    arguments = make_objective_arguments(640, [2] * 10, [40] * 10)
    history = arguments["histories"][0]
    arguments["histories"] = [history[:, : 4 * (stage + 1)] for stage in range(10)]
    objective = sf.Objective(**arguments)
    assert objective.nbytes == 640 * (8 * (40 + 1) + 10)
    reference = sf.reference.Objective(**arguments)
    theta = objective.random_starts(1, 0)[0]
    assert_close(objective.value_and_grad(theta)[1], reference.value_and_grad(theta)[1], 1e-10)
