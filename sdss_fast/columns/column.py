"""A lazy, transformed view of one column of an array, and conversion to numeric arrays."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array

PiecewiseLinear = tuple[tuple[float, float, float], ...]


class ReadMode(IntEnum):
    """How a `Column` converts a source value to a number."""

    VALUE = 0  # the value, which must be finite
    IMPUTED = 1  # the value, with NaN replaced by `parameter`
    IS_MISSING = 2  # 1 for NaN, else 0
    EQUALS = 3  # 1 if the value equals `parameter`, else 0
    CODE = 4  # the value, which must be an integer from -1 to `parameter` - 1


class Column(NamedTuple):
    """The values `(f(x) - center) * scale`, where x is `source[:, column_index]` under `read_mode`.

    f(x) is the sum of `slope * clip(x, low, high)` over the (low, high, slope) in `segments`, or
    the identity if there are no segments.
    """

    source: Array
    column_index: int = 0
    read_mode: ReadMode = ReadMode.VALUE
    parameter: float = 0.0
    center: float = 0.0
    scale: float = 1.0
    segments: PiecewiseLinear = ()

    @property
    def values(self) -> Array:
        return self.source[:, self.column_index]

    @property
    def is_untransformed(self) -> bool:
        return self.center == 0 and self.scale == 1 and not self.segments

    def get_missing_mask(self) -> Array:
        """Return the mask of missing values: NaN, or the code -1 of a category."""
        values = self.values
        return values < 0 if self.read_mode == ReadMode.EQUALS else values != values

    def get_identity_key(self) -> tuple[Any, ...]:
        """Return a key that is equal for columns that read the same memory in the same way."""
        source = self.source
        address = source.__array_interface__["data"][0] + self.column_index * source.strides[1]
        transform = (self.read_mode, self.parameter, self.center, self.scale, self.segments)
        return (address, source.strides[0], source.dtype, *transform)


def to_numeric_array(values: ArrayLike, name: str) -> Array:
    """Return `values` as an array of real numbers, without a copy if it is one already.

    Masked entries become NaN. `name` identifies the argument in error messages.
    """
    if isinstance(values, np.ma.MaskedArray):
        # Python objects may not convert to float64, so they go through the checks below.
        dtype = object if values.dtype == object else np.float64
        values = np.ma.filled(values.astype(dtype), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name}: the rows have unequal lengths") from error
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "OU":
        raise ValueError(f"{name}: expected real numbers, not {array.dtype}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    for index, item in np.ndenumerate(array):
        try:
            float(item)
        except OverflowError:
            problem = "the value is too large for float64"
        except (TypeError, ValueError):
            problem = f"{str(item)!r} is not a number"
        else:
            continue
        axes = zip(("row", "column"), index, strict=False)
        location = "".join(f", {axis} {i}" for axis, i in axes)
        raise ValueError(f"{name}{location}: {problem}")
    raise ValueError(f"{name}: expected real numbers")


def make_column(
    values: Array, read_mode: ReadMode = ReadMode.VALUE, parameter: float = 0.0
) -> Column:
    """Return a `Column` over the 1-D array `values`."""
    return Column(values[:, None], 0, read_mode, parameter)
