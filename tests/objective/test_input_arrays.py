"""The dtypes and layouts that the objective accepts, and its errors for invalid arrays."""

import numpy as np
import pytest

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from tests.support.objectives import make_objective_arguments


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", ">f8", ">i4", "g"]
)
def test_any_dtype_and_stride_matches_reference(dtype):
    arguments = make_objective_arguments(200)
    histories = [np.abs(3 * history).astype(dtype) for history in arguments["histories"]]
    views = [np.asfortranarray(histories[0]), np.repeat(histories[1][::-1], 2, axis=1)[::-1, ::2]]
    code_dtype = "u1" if dtype == "?" else dtype
    treatments = [codes.astype(code_dtype) for codes in arguments["treatments"]]
    objective = sf.Objective(**arguments | {"histories": views, "treatments": treatments})
    reference = sf.reference.Objective(**arguments | {"histories": histories})
    theta = np.linspace(-0.3, 0.3, 19)
    assert_close(objective.value_and_grad(theta)[1], reference.value_and_grad(theta)[1], 1e-10)


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        (
            "histories",
            (slice(321, None, 7), 2),
            np.nan,
            "stage 2 (history|scores), column 2, row 321: nan",
        ),
        ("histories", (7, 0), -np.inf, "stage 2 (history|scores), column 0, row 7"),
        ("treatments", slice(400, None), 4, "stage 2 treatments, row 400"),
        ("treatments", 3, -2, "stage 2 treatments, row 3"),
        ("treatments", 9, 0.5, "stage 2 treatments, row 9"),
        ("treatments", 9, np.nan, "stage 2 treatments, row 9"),
        (
            "eligible",
            slice(77, None),
            False,
            "stage 2, row 77: the treatment taken was not eligible",
        ),
        ("weights", 499, np.inf, "stage 2 weights, row 499"),
    ],
)
def test_invalid_value_raises_with_location(field, index, value, message):
    arguments = make_objective_arguments(feature_counts=(3, 4), eligibility=True)
    arguments["treatments"][1] = arguments["treatments"][1].astype(float)
    array = arguments[field] if field == "weights" else arguments[field][1]
    array[index] = value
    with pytest.raises(ValueError, match=message):
        sf.Objective(**arguments)
    with pytest.raises(ValueError, match=message):
        sf.surrogate_value_and_grad(
            arguments["histories"],
            arguments["treatments"],
            arguments["weights"],
            arguments["eligible"],
        )


def test_invalid_shapes_and_options_raise():
    arguments = make_objective_arguments()
    histories = arguments["histories"]
    treatments = arguments["treatments"]
    for overrides, message in [
        ({"treatments": [treatments[0], np.zeros(499)]}, "stage 2 treatments: 499 rows, not 500"),
        ({"histories": [histories[0], np.zeros((3, 3))]}, "stage 2 history: 3 rows"),
        (
            {"histories": [np.full((500, 5), 1e300), histories[1]], "dtype": "float32"},
            "too large for float32",
        ),
        ({"weights": np.ones((500, 3))}, "weights"),
        ({"n_treatments": [3, 10**9]}, "stage 2: n_treatments"),
        ({"surrogate": "hinge"}, "surrogate must be"),
        ({"dtype": "int32"}, "dtype must be"),
        ({"hidden_layers": (4, 0)}, "hidden_layers"),
        ({"n_threads": 0}, "n_threads"),
    ]:
        with pytest.raises(ValueError, match=message):
            sf.Objective(**arguments | overrides)
    objective = sf.Objective(**arguments)
    with pytest.raises(ValueError, match=r"needs 19 entries \(stage 1: 10, stage 2: 9\)"):
        objective.value_and_grad(np.zeros(18))
    with pytest.raises(ValueError, match="theta, stage 2, row 2, column 2: nan"):
        objective.value_and_grad(np.r_[np.zeros(18), np.nan])
