"""Covariate importance: the value that a regime loses without a covariate."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict

import sdss_fast as sf
from sdss_fast.analysis.importance import _LeaveOneOutRidge
from tests.support.effects import load_clinic, simulate_clinic


def compute_importance(table):
    model = sf.SDSS(rule="linear", random_state=0).fit(load_clinic(table))
    return model.report_.importance.to_frame()


def test_covariates_are_ranked_by_value_lost_without_them():
    table = simulate_clinic()
    importance = compute_importance(table)
    assert importance["covariate"].tolist() == ["x", "noise"]
    # The mean of max(0.5 + x, 0), minus 0.5, is 0.198.
    np.testing.assert_allclose(importance["value"], [0.198, 0], atol=0.05)

    collinear_table = table.assign(noise=table["x"] + 0.05 * table["noise"])
    assert compute_importance(collinear_table)["value"].abs().max() < 0.03


@pytest.mark.parametrize(("row_count", "column_count"), [(40, 5), (15, 60)])
def test_ridge_residuals_match_leave_one_out_cross_validation(row_count, column_count):
    """In-sample residuals vanish with many covariates, so every importance would be near 0."""
    x = np.random.default_rng(0).normal(size=(row_count, column_count))
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    columns = np.array([1, 3])
    ridge = Ridge(column_count + 1e-6 * row_count)
    other_columns = np.delete(standardized, columns, 1)
    predicted = cross_val_predict(ridge, other_columns, x[:, columns], cv=row_count)
    residuals = _LeaveOneOutRidge(x, np.ones(row_count, bool)).compute_residuals(columns)
    np.testing.assert_allclose(residuals, x[:, columns] - predicted, rtol=1e-6)
