"""Errors for evaluation on training data, prediction from invalid covariates, and unfitted models."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import sdss_fast as sf
from tests.support.studies import STAGES, load_study, simulate_trial


@pytest.mark.parametrize("row_count", [60, 600, 20_000])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_loaded_regime_detects_shuffled_subset_of_training_rows(tmp_path, row_count, is_discrete):
    def simulate_table(seed):
        table = pd.DataFrame(simulate_trial(row_count, seed))
        table.loc[::7, "age"] = np.nan
        if is_discrete:
            return table.assign(age=table["age"].round(), y=table["y"] > 0)
        return table

    sf.QLearning().fit(load_study(simulate_table(0))).regime_.save(tmp_path / "regime.json")
    regime = sf.Regime.load(tmp_path / "regime.json")
    assert len(regime.training.sketch.sums) <= min(row_count / 2, 512)
    fractions = [0.98, 0.8] if row_count > 60 else [0.98]
    for fraction in fractions:
        subset = simulate_table(0).sample(frac=fraction, random_state=0)
        with pytest.raises(ValueError, match="fitted on these records"):
            sf.evaluate(regime, load_study(subset))
    for seed in range(1, 9):
        assert not regime.training.has_overlap(load_study(simulate_table(seed)))


def test_predict_validates_only_covariates_used_by_rule():
    table = simulate_trial(2000)
    regime = sf.SDSS(random_state=0).fit(load_study(table, STAGES[:1])).regime_
    assert "sex" not in regime.summary()
    expected = ["placebo", "drug"]
    for unused_columns in {}, {"sex": ["new", None]}, {"sex": [1.5, np.inf]}:
        assert regime.predict({"age": [30, 70], **unused_columns}).tolist() == expected
    for repeat_count in 1, 20_000:
        history = np.tile([[30, np.nan], [70, np.inf]], (repeat_count, 1))
        assert regime.predict(history).tolist() == expected * repeat_count
    message = "stage 1, column 'age', row 1: the value is missing, but the training data"
    with pytest.raises(ValueError, match=message):
        regime.predict({"age": [30, None]})
    scores = regime.decision_function({"age": [None, table["age"].mean()]}, impute=True)
    np.testing.assert_allclose(scores[0], scores[1])


def test_unfitted_model_and_failed_refit_raise_not_fitted_error():
    data = load_study(simulate_trial())
    failed_model = sf.SDSS(random_state=0)
    with pytest.raises(ValueError, match="too few"):
        failed_model.fit(data).fit(data[:5])
    for model in failed_model, sf.QLearning():
        with pytest.raises(NotFittedError):
            model.summary()
        with pytest.raises(NotFittedError):
            model.predict(data, 1)
        with pytest.raises(NotFittedError):
            sf.evaluate(model, data)
