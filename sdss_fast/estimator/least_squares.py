"""Least squares that is invariant to the features' units."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.linear_model import LinearRegression

from ..arrays import Array


class ScaledLinearRegression(LinearRegression):
    """A `LinearRegression` that rescales the features before it solves.

    scikit-learn's solver treats a feature as numerical noise if another has a far larger scale.
    """

    def fit(self, x: Any, y: Array, sample_weight: Array | None = None) -> Any:
        """Fit the (n,) `y` on the dense or sparse (n, p) `x`. `coef_` is in the original units."""
        scales = abs(x).max(axis=0).toarray().ravel() if issparse(x) else np.ptp(x, axis=0)
        scales[scales == 0] = 1
        scaled_x = (x / scales).tocsr() if issparse(x) else x / scales
        super().fit(scaled_x, y, sample_weight=sample_weight)
        self.coef_ /= scales
        return self
