"""Check the arrays of a document. Compiled code trusts their shapes and indices."""

from typing import Any

import numpy as np

from ...arrays import Array


def validate_array(array: Any, name: str, dtype: Any, shape: tuple[int | None, ...]) -> Array:
    """Return `array` if it has a subtype of `dtype` and this `shape`, in which None is any length."""
    if not isinstance(array, np.ndarray) or not np.issubdtype(array.dtype, dtype):
        raise ValueError(f"{name} is not an array of {dtype.__name__}")
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    return array


def validate_indices(indices: Any, name: str, stop: int, start: int = 0) -> Array:
    """Return `indices` if it is a 1-D array of integers in `range(start, stop)`."""
    validate_array(indices, name, np.integer, (None,))
    if ((indices < start) | (indices >= stop)).any():
        raise ValueError(f"{name} has an index outside [{start}, {stop})")
    return indices
