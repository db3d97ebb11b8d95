"""`BitvectorTreePredictor` against LightGBM's predictions."""

import numpy as np
import pytest

from sdss_fast.models.boosting import (
    BitvectorTreePredictor,
    copy_with_treatment_column,
    train_booster,
)
from sdss_fast.search.run_context import RunContext


@pytest.mark.parametrize(
    ("treatment_count", "parameters"),
    [
        (7, {"objective": "l2", "categorical_column": [0], "num_leaves": 31}),
        (1, {"objective": "multiclass", "num_class": 3}),
        (1, {"objective": "binary", "min_gain_to_split": 1e9}),
    ],
)
def test_bitvector_predictor_matches_lightgbm(treatment_count, parameters):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2100, 4), "f4")
    codes = rng.integers(treatment_count, size=2100)
    y = x[:, 1] * x[:, 2] > codes % 3 - 1
    if parameters["objective"] != "binary":
        y = y | (x[:, 3] > 0)
    is_held_out = np.arange(2100) < 400
    booster = train_booster(
        copy_with_treatment_column(x, codes),
        y,
        np.ones(2100),
        is_held_out,
        0,
        RunContext(),
        **parameters,
    )
    predictor = BitvectorTreePredictor.from_booster(booster, treatment_count)

    # Put rows exactly at each split threshold, and at the next float above it.
    splits = list(zip(predictor.split_features, predictor.thresholds, strict=True))
    for row, (column, threshold) in enumerate(splits[:500]):
        x[row, column] = threshold
        x[-row, column] = np.nextafter(threshold, np.inf)
    expected = [
        booster.predict(copy_with_treatment_column(x, treatment), raw_score=True).T
        for treatment in range(treatment_count)
    ]
    np.testing.assert_allclose(predictor(x), np.reshape(expected, (-1, 2100)), rtol=1e-12)
