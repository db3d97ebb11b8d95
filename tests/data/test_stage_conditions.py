"""The `when` and `eligible` conditions of a stage, in fitting, prediction and evaluation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.studies import STAGES, load_study, simulate_trial


@pytest.fixture
def frame():
    return pd.DataFrame(simulate_trial())


@pytest.mark.parametrize(
    "when", ["relapsed", "answer", {"a2": ["augment", "switch"]}, {"relapsed": True}]
)
def test_when_excludes_rows_from_a_decision(frame, when):
    frame["relapsed"] = frame.index % 3 > 0
    frame["answer"] = np.where(frame["relapsed"], "Yes", "no")
    frame.loc[~frame["relapsed"], "a2"] = "0"
    data = load_study(frame, [STAGES[0], replace(STAGES[1], when=when)])
    assert set(data.treatments[1]) == {None, "augment", "switch"}
    recommended = sf.QLearning().fit(data).predict(frame, stage=2)
    assert [label is not None for label in recommended] == frame["relapsed"].tolist()


@pytest.mark.parametrize(
    "model", [sf.SDSS(random_state=0), sf.SDSS(search="plain", random_state=0), sf.QLearning()]
)
@pytest.mark.parametrize("propensity", [0.5, {"continue": 1, "switch": 0.5, "augment": 0.5}, None])
def test_eligibility_is_enforced_in_predict_and_evaluate(model, propensity):
    frame = pd.DataFrame(simulate_trial(6000))
    frame["responded"] = frame.index % 3 == 0
    frame.loc[frame["responded"], ["a2", "y"]] = ["continue", 10.0]
    non_responders = {"responded": False}
    eligible = {"continue": "responded", "switch": non_responders, "augment": non_responders}
    data = load_study(frame, [sf.Stage("a2", ["marker"], propensity, eligible=eligible)])
    model.fit(data[:4000])
    assert ((model.predict(frame) == "continue") == frame["responded"]).all()

    estimate = sf.evaluate(model, data[4000:])
    # Responders, a third of the rows, have weight 1. Half of the other rows have weight 2.
    assert estimate.diagnostics.effective_sample_size == pytest.approx(2000 * 3 / 5, rel=0.06)
    assert estimate.value == pytest.approx(10 / 3 + 0.8 * 2 / 3, abs=0.25)
    with pytest.raises(ValueError, match="no column 'responded'"):
        model.predict(frame[["marker"]])
    with pytest.raises(ValueError, match="not eligible"):
        sf.evaluate(["continue"], data)


@pytest.mark.parametrize("field", ["eligible", "when"])
@pytest.mark.parametrize(
    ("matching_value", "non_matching_value", "recoded_value"), [("no", "yes", False), (0, 1, "no")]
)
def test_recoded_condition_column_raises_instead_of_failing_the_condition(
    tmp_path, frame, field, matching_value, non_matching_value, recoded_value
):
    is_excluded = (frame["a1"] == "placebo") & (frame.index % 2 == 0)
    frame["renal"] = np.where(is_excluded, non_matching_value, matching_value)
    condition = {"renal": matching_value}
    if field == "when":
        stage = sf.Stage("a1", ["age"], when=condition)
    else:
        stage = sf.Stage("a1", ["age"], eligible={"drug": condition})
    sf.QLearning().fit(load_study(frame, [stage])).regime_.save(tmp_path / "regime.json")

    regime = sf.Regime.load(tmp_path / "regime.json")
    assert regime.predict({"age": 80, "renal": str(matching_value).upper()}) == "drug"
    assert regime.predict({"age": 80, "renal": non_matching_value}) != "drug"
    message = r"stage 1, column 'renal', row 0: .*(not seen|not a number)"
    with pytest.raises(ValueError, match=message):
        regime.predict({"age": 80, "renal": recoded_value})


def test_treatment_absent_from_held_out_data_is_still_recommended(frame):
    frame["fit"] = (frame["a1"] == "drug") | (frame.index % 2 == 0)
    frame.loc[:99, "a1"] = "diet"
    frame.loc[:99, "y"] += 10
    stages = [sf.Stage("a1", ["age"], eligible={"drug": "fit"})]
    regime = sf.QLearning().fit(load_study(frame[:400], stages)).regime_
    held_out = load_study(frame[400:], stages)
    assert regime.predict(held_out).tolist() == regime.predict(frame[400:]).tolist()
    assert "do not occur in the data" in sf.evaluate(regime, held_out).warnings[0]

    # `held_out` has no eligibility for "diet", which this rule requires.
    stages = [sf.Stage("a1", ["age"], eligible={"drug": "fit", "diet": {"sex": ["f", "m"]}})]
    with pytest.raises(ValueError, match="nobody in the data was given 'diet'"):
        sf.QLearning().fit(load_study(frame, stages)).predict(held_out)
