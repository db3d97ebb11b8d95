"""Invalid dtypes, and integers that overflow float64, raise a ValueError that names the argument."""

import numpy as np
import pytest

import sdss_fast as sf

OVERFLOWING_INTEGER = 10**400


def make_objective(history=((1.0, 0.0), (1.0, 2.0)), weights=(1.0, 2.0), **options):
    return sf.Objective([history], [[0, 1]], weights, **options)


@pytest.mark.parametrize("parameter", ["dtype", "feature_dtype"])
@pytest.mark.parametrize("value", ["", {"x": []}, "(2,f", "int32"])
def test_invalid_dtype_error_names_the_parameter(parameter, value):
    with pytest.raises(ValueError, match=f"^{parameter} must be float"):
        make_objective(**{parameter: value})


def test_overflowing_weight_error_names_the_row():
    with pytest.raises(ValueError, match=r"^weights, row 1: .* too large for float64"):
        make_objective(weights=[1, OVERFLOWING_INTEGER])


@pytest.mark.parametrize("convert", [list, np.ma.array])
def test_overflowing_history_error_names_the_stage_row_and_column(convert):
    history = convert([[1, 0], [-OVERFLOWING_INTEGER, 2]])
    with pytest.raises(ValueError, match=r"^stage 1 history, row 1, column 0: .* too large"):
        make_objective(history)


@pytest.mark.parametrize("parameter", ["time_limit", "tolerance"])
@pytest.mark.parametrize("sign", [1, -1])
def test_overflowing_option_error_names_the_parameter(parameter, sign):
    objective = make_objective()
    options = {parameter: sign * OVERFLOWING_INTEGER}
    with pytest.raises(ValueError, match=f"^{parameter} must be a number that is not negative"):
        sf.maximize(objective, np.zeros(objective.size), **options)
