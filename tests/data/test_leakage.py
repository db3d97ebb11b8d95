"""Detection of histories that leak the outcome or a treatment, and of misinterpreted cost columns."""

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.studies import load_study


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=1000), "a": rng.choice(["p", "q", "r"], 1000)})
    return frame.assign(y=frame["x"] + rng.normal(size=1000), rare=np.arange(1000) == 517)


@pytest.mark.parametrize(
    ("make_history", "outcome", "message"),
    [
        (lambda frame: frame[["x", "y"]], "y", "column 'y': it leaks the outcome"),
        (lambda frame: frame[["x", "a"]], "y", "column 'a': it leaks the treatment of stage 1"),
        (
            lambda frame: frame[["x", "y"]].to_numpy("f4") * 3 - 1,
            "y",
            "column 1: it leaks the outcome",
        ),
        (
            lambda frame: frame[["x", "rare"]].to_numpy(float),
            "rare",
            "column 1: it leaks the outcome",
        ),
        (
            lambda frame: pd.get_dummies(frame[["x", "a"]]).to_numpy(float),
            "y",
            "column 1: it leaks the treatment",
        ),
    ],
)
def test_history_containing_outcome_or_treatment_raises(frame, make_history, outcome, message):
    with pytest.raises(ValueError, match=f"stage 1 history, {message}"):
        sf.Trajectories([make_history(frame)], [frame["a"]], frame[outcome])


def test_renamed_copy_of_rare_outcome_is_detected_with_dropout(frame):
    frame = frame.assign(y=frame["rare"].astype(float).mask(frame.index < 9), z=frame["rare"] * 2.0)
    history = frame[["x", "z"]].to_numpy()
    with pytest.raises(ValueError, match="column 1: it leaks the outcome"):
        sf.Trajectories([history], [frame["a"]], frame["y"], dropout=frame["y"].isna())
    with pytest.raises(ValueError, match="column 'z': it leaks the outcome"):
        sf.Trajectories.from_table(frame, "y", [sf.Stage("a", ["x", "z"])], dropout=True)


def test_treatment_may_depend_on_earlier_treatment_but_not_appear_in_earlier_history():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1))
    first_treatments, random_bits = rng.integers(2, size=(2, 500))
    histories = [x, np.c_[x, first_treatments]]
    for second_treatments in first_treatments, 2 * first_treatments + random_bits:
        data = sf.Trajectories(
            histories, [first_treatments, second_treatments], rng.normal(size=500)
        )
        assert len(data) == 500
    with pytest.raises(ValueError, match=r"stage 1 history, column 1: .* treatment of stage 2"):
        sf.Trajectories(
            [np.c_[x, random_bits], x], [first_treatments, random_bits], rng.normal(size=500)
        )


def test_cost_column_must_hold_incurred_cost_not_unit_price():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"price": rng.uniform(0, 2, 3000), "a": rng.choice(["none", "offer"], 3000)}
    )
    is_offered = table["a"] == "offer"
    table = table.assign(y=is_offered + rng.normal(size=3000) / 2, paid=table["price"] * is_offered)

    def load_net_outcome(cost, covariates=("price",)):
        return load_study(table, [sf.Stage("a", covariates, 0.5, cost=cost)]).outcome

    np.testing.assert_allclose(load_net_outcome({"offer": "price"}), table["y"] - table["paid"])
    np.testing.assert_allclose(
        load_net_outcome({"offer": "price", "none": 0.5}),
        load_net_outcome("paid") - 0.5 * ~is_offered,
    )
    data = sf.Trajectories([None], [table["a"]], table["y"], costs=[{"offer": table["price"]}])
    np.testing.assert_allclose(data.outcome, load_net_outcome("paid"))
    for covariates in ["price"], []:
        with pytest.raises(ValueError, match=r"stage 1, column 'price': .* \{treatment: column\}"):
            load_net_outcome("price", covariates)

    # A cost that depends only weakly on the treatment is valid.
    for row_count in 300, 3000:
        noisy_table = table.assign(cost=100 + 6 * is_offered + 20 * rng.normal(size=3000))[
            :row_count
        ]
        assert len(load_study(noisy_table, [sf.Stage("a", [], 0.5, cost="cost")])) == row_count
    # So is one that depends on the treatment but has the same mean under both.
    table["mirrored"] = np.where(is_offered, table["price"], 2 - table["price"])
    np.testing.assert_allclose(load_net_outcome("mirrored"), table["y"] - table["mirrored"])
