"""Extended-range floating-point arrays, stored as mantissa and base-2 exponent.

With 1,000 treatments, or a few stages of several hundred, the objective J underflows float64.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array

_MIN_EXPONENT = -(2**30)


class ScaledArray(NamedTuple):
    """The numbers `mantissa * 2**exponent`, elementwise."""

    mantissa: Array
    exponent: Array

    def to_float(self) -> Array:
        return np.ldexp(self.mantissa, self.exponent)

    def to_log2(self) -> Array:
        """Return the base-2 logarithm, which is NaN where the number is negative."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log2(self.mantissa) + self.exponent

    def _align_exponents(self, other: "ScaledArray") -> tuple[Array, Array, Array]:
        """Return the mantissas of `self` and `other` at a common exponent, and that exponent."""
        # The exponent of a zero is arbitrary, so it must not determine the common exponent.
        left_exponent = np.where(self.mantissa == 0, _MIN_EXPONENT, self.exponent)
        right_exponent = np.where(other.mantissa == 0, _MIN_EXPONENT, other.exponent)
        exponent = np.maximum(left_exponent, right_exponent)
        left = np.ldexp(self.mantissa, left_exponent - exponent)
        right = np.ldexp(other.mantissa, right_exponent - exponent)
        return left, right, exponent

    def add(self, other: "ScaledArray") -> "ScaledArray":
        left, right, exponent = self._align_exponents(other)
        return ScaledArray(left + right, exponent)

    def is_greater(self, other: "ScaledArray", margin: float = 0.0) -> Array:
        """Return the mask of `self > other + margin * |other|`. NaN is less than any number."""
        left, right, _ = self._align_exponents(other)
        threshold = right + margin * np.abs(right) if margin else right
        return np.asarray((left > threshold) | (np.isnan(right) & ~np.isnan(left)))


class ScaledEvaluation(NamedTuple):
    """The values and gradients at a batch of thetas.

    The gradient at theta i is `gradients[i] * 2**exponents[i]`.
    """

    values: ScaledArray
    gradients: Array
    exponents: Array

    def to_float(self) -> tuple[Array, Array]:
        return self.values.to_float(), np.ldexp(self.gradients, self.exponents[:, None])
