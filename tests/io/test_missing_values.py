"""Empty columns, and strings such as "NA" that may be a label or a missing value."""

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from sdss_fast.io.sources import base
from tests.support.studies import assert_same_data, load_study, simulate_trial
from tests.support.table_files import load_treatment_labels, write_table


@pytest.mark.parametrize(
    "missing_value", [None, np.nan, "", pd.Categorical([None] * 600, ["a"])], ids=type
)
def test_all_missing_column_raises(tmp_path, frame, missing_value):
    frame["lab"] = missing_value
    for table in frame, write_table(frame, tmp_path / "a.csv"):
        with pytest.raises(ValueError, match="stage 1, column 'lab' is empty in every row"):
            load_study(table, [sf.Stage("a1", adjust_for=["lab"])])
        with pytest.raises(ValueError, match="column 'lab' is empty in every row"):
            load_study(table, cluster=["lab", "id"])
    with pytest.raises(ValueError, match="stage 1, column 'lab' is empty in every row"):
        sf.Trajectories([frame[["age", "lab"]]], [frame["a1"]], frame["y"])


@pytest.mark.parametrize("word", ["Na", "Nat", "Null", "na"])
def test_ambiguous_word_in_an_untyped_file_requires_missing_words(tmp_path, frame, word):
    frame["a1"] = ["K", word] * 300
    for table in frame, write_table(frame, tmp_path / "a.parquet"):
        assert load_treatment_labels(table) == ["K", word]

    message = f"stage 1, column 'a1', data row 2: '{word}' could be a label.*missing_words"
    for path in write_table(frame, tmp_path / "a.csv"), write_table(frame, tmp_path / "a.xlsx"):
        with pytest.raises(ValueError, match=message):
            load_treatment_labels(path)
        assert load_treatment_labels(path, missing_words=[]) == ["K", word]
        assert load_treatment_labels(path, missing_words=[word]) == ["K"]


def test_na_in_a_text_file_is_missing_unless_ambiguous(tmp_path, frame):
    path = write_table(frame.assign(a1=["K", "NA"] * 300), tmp_path / "a.csv")
    assert load_treatment_labels(path) == ["K"]
    with pytest.raises(ValueError, match=r"the treatment is empty.*If 'NA' is a treatment"):
        load_treatment_labels(path, optional=False)
    assert load_treatment_labels(path, optional=False, missing_words=[]) == ["K", "NA"]

    # Next to empty cells, "NA" is not evidently the file's marker for a missing value.
    write_table(frame.assign(a1=["K", "NA", None] * 200), path)
    with pytest.raises(ValueError, match="'NA' could be a label"):
        load_treatment_labels(path)
    with pytest.raises(ValueError, match="'unknown' is not one"):
        load_treatment_labels(path, missing_words=["unknown"])


def test_na_in_a_typed_column_is_a_label_unless_ambiguous(frame):
    assert load_treatment_labels(frame.assign(a1=["K", "NA", None] * 200)) == ["K", "NA"]

    frame["a1"] = ["K", "NA"] * 300
    assert load_treatment_labels(frame, optional=False) == ["K", "NA"]
    with pytest.raises(ValueError, match="'NA' could be a label"):
        load_treatment_labels(frame)
    assert load_treatment_labels(frame, missing_words=["NA"]) == ["K"]

    clustered = load_study(frame.assign(country=["NA", "ZA"] * 300), cluster="country")
    assert clustered.cluster.max() == 1


def test_prediction_reads_na_as_a_label_only_where_training_did(tmp_path, frame):
    frame["sex"] = ["EU", "NA", "NA"] * 200
    frame["marker"] = ["a", "b", None, "c"] * 150
    data = load_study(frame, [sf.Stage("a1", ["sex", "marker"])])
    model = sf.QLearning().fit(data)
    frame.to_csv(tmp_path / "a.csv", na_rep="NA")
    expected = model.decision_function(data)
    np.testing.assert_allclose(model.decision_function(tmp_path / "a.csv"), expected)


def test_na_label_that_fills_the_first_batch_is_not_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_BATCH_CELLS", 1)
    frame = pd.DataFrame(simulate_trial(3000)).assign(sex=["NA"] * 2500 + ["EU"] * 500)
    path = write_table(frame, tmp_path / "a.parquet")
    assert_same_data(load_study(path), load_study(frame))
