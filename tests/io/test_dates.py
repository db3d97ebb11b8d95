"""Dates, times and durations are read as numbers of days."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest

import sdss_fast as sf
from tests.support.studies import assert_same_data, load_study
from tests.support.table_files import AGE_ONLY_STAGES, write_parquet_directory, write_table

# Days from 1970-01-01 to 9999-12-31 and to 2024-08-18.
EPOCH_DAYS = [2_932_896, 19_953]


@pytest.mark.parametrize("file_name", ["a.parquet", "a.csv", "a.xlsx"])
def test_dates_beyond_the_nanosecond_range_load(tmp_path, frame, file_name):
    frame["age"] = np.array(["9999-12-31", "2024-08-18"] * 300, "datetime64[s]")
    data = load_study(write_table(frame, tmp_path / file_name), AGE_ONLY_STAGES)
    assert data.histories[0][:2, 0].tolist() == EPOCH_DAYS


def test_parquet_files_with_different_time_units_do_not_overflow(tmp_path, frame):
    dates = [np.datetime64("9999-12-31", "s"), np.datetime64("2024-08-18", "ns")]
    frames = [frame.assign(age=np.full(600, date)) for date in dates]
    data = load_study(write_parquet_directory(tmp_path / "a", *frames), AGE_ONLY_STAGES)
    assert data.histories[0][[0, -1], 0].tolist() == EPOCH_DAYS


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%Y/%m/%d %H:%M"])
def test_unambiguous_numeric_dates_are_parsed(frame, date_format):
    frame["age"] = pd.date_range("2020-01-01", periods=600)
    cells = frame["age"].dt.strftime(date_format)
    assert_same_data(load_study(frame.assign(age=cells)), load_study(frame))


@pytest.mark.parametrize("convert_case", [str, str.upper])
@pytest.mark.parametrize(
    "date_format",
    [
        "%d%b%Y",
        "%d-%b-%Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%B %d, %Y",
        "%Y-%b-%d",
        "%Y%b%d",
        "%d/%b/%Y",
        "%d%b%Y:%H:%M:%S",
        "%A, %B %d, %Y",
        "%d. %b %Y %H:%M",
        "%Y-%m-%d %H:%M:%S.000000000",
    ],
)
def test_dates_with_month_names_are_parsed(frame, date_format, convert_case):
    frequency = "25h" if "%H" in date_format else "D"
    frame["age"] = pd.date_range("2020-01-01", periods=600, freq=frequency)
    cells = [convert_case(date.strftime(date_format)) for date in frame["age"]]
    if "%B" in date_format:
        # A day that follows a full month name is usually written without a leading zero.
        cells = [cell.replace(" 0", " ", 1) for cell in cells]
    assert_same_data(load_study(frame.assign(age=cells)), load_study(frame))


@pytest.mark.parametrize(
    "cell",
    [
        "30FEB2024",
        "18AUG24",
        "18-Aug-24",
        "18. März 2024",
        "August 18th, 2024",
        "01:30:00 PM",
        "18-Aug",
        "Sun Aug 18 10:00:00 2024",
    ],
)
def test_unsupported_date_or_time_raises_instead_of_becoming_a_category(frame, cell):
    message = f"column 'age', row 0: '{cell}' is not a (date|time) like"
    with pytest.raises(ValueError, match=message):
        load_study(frame.assign(age=cell))


def test_invalid_date_raises_with_its_own_row(frame):
    frame["age"] = "2021-01-30"
    frame.loc[77, "age"] = "2021-02-30"
    with pytest.raises(ValueError, match="column 'age', row 77: '2021-02-30' is not a date"):
        load_study(frame)


@pytest.mark.parametrize(
    "labels",
    [["1:10", "1:20"], ["May", "June"], ["12ABC2024", "5 mg daily"], ["2 marks", "Chrome 12.0.1"]],
)
def test_labels_that_resemble_dates_stay_categorical(frame, labels):
    covariate = load_study(frame.assign(sex=labels * 300)).stages[0].covariates[1]
    assert covariate.levels[0] in labels


def test_times_and_durations_are_converted_to_days(tmp_path, frame):
    frame["time"] = [dt.time(i % 24, i % 60, 30) for i in range(600)]
    frame["stay"] = pd.to_timedelta(np.arange(600) * 90, "min")
    workbook = openpyxl.Workbook()
    for row in (frame.columns, *frame.itertuples(index=False)):
        workbook.active.append(list(row))
    workbook.save(tmp_path / "a.xlsx")

    stages = [sf.Stage("a1", ["time", "stay"])]
    model = sf.QLearning().fit(load_study(frame, stages))
    for path in tmp_path / "a.xlsx", write_table(frame, tmp_path / "a.csv"):
        data = load_study(path, stages)
        # Row 20 has the time 20:20:30 and a duration of 30 hours.
        assert data.histories[0][20] == pytest.approx([73_230 / 86_400, 1.25])
        assert_same_data(data, load_study(frame, stages))
        assert model.predict(path).tolist() == model.predict(frame).tolist()
