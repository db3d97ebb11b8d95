"""Validation of survival outcomes and decision times."""

import numpy as np
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.survival import STAGES, load_smart, simulate_smart


def test_invalid_times_raise_with_column_and_row():
    table = simulate_smart(200, 0)
    row = table["a2"].first_valid_index()
    for column, value, message in (
        ("time", -1, f"column 'time', row {row}: -1 is not a time"),
        (
            "visit",
            99,
            f"stage 2, column 'visit', row {row}: the decision at 99 comes after the end",
        ),
        ("visit", np.nan, "the time of the decision is empty"),
    ):
        invalid_table = table.copy()
        invalid_table.loc[row, column] = value
        with pytest.raises(ValueError, match=message):
            load_smart(invalid_table)

    short_follow_up_table = table.assign(
        time=table["time"].clip(upper=3), died=table["died"] & (table["time"] < 3)
    )
    with pytest.raises(ValueError, match="almost nobody was followed to the horizon"):
        load_smart(short_follow_up_table)
    table_in_days = table.assign(time=365 * table["time"])
    with pytest.raises(ValueError, match=r"use Survival\('time', 'died'"):
        sf.Trajectories.from_table(table_in_days, ["time", "died"], STAGES[:1])
    with pytest.raises(ValueError, match="column 'time' holds dates"):
        load_smart(table.assign(time=pd.to_datetime(table["time"].round(), unit="D")))
    with pytest.raises(ValueError, match="stage 2 needs its `time`"):
        load_smart(table, stages=[STAGES[0], sf.Stage("a2", when={"responded": 0})])
    with pytest.raises(ValueError, match="column 'died': it is the outcome"):
        load_smart(table, stages=[sf.Stage("a1", ["died"])])


def test_survival_raises_for_arrays_instead_of_column_names():
    with pytest.raises(ValueError, match="names of its time and event columns"):
        sf.Survival(np.ones(3), np.ones(3, bool), 1)
