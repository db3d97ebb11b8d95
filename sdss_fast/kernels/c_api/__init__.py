"""The implementation of sdss.h. `sdss_fast.capi` and the standalone libsdss forward to it."""

from typing import Any

from numba import types

from .functions import linear_create, linear_pass, surrogate

_ARGUMENT_COUNTS: dict[Any, int] = {surrogate: 6, linear_create: 8, linear_pass: 7}
FUNCTIONS = {function.__name__: function for function in _ARGUMENT_COUNTS}


def get_signature(name: str, precision: int) -> Any:
    """Return the Numba signature of function `name`, for reals of `precision` bytes.

    The arguments of sdss.h are passed as int64, followed by a null pointer whose type selects the
    precision.
    """
    float_type = types.float32 if precision == 4 else types.float64
    integer_arguments = [types.int64] * _ARGUMENT_COUNTS[FUNCTIONS[name]]
    return types.int64(*integer_arguments, types.CPointer(float_type))
