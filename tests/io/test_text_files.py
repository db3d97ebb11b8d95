"""An irregular delimited text file loads like a clean one, or raises with the cause."""

import csv
import gzip
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import sdss_fast as sf
from sdss_fast.io.sources import base, text
from tests.support.studies import assert_same_data, load_study, simulate_trial


@given(
    delimiters=st.sampled_from(
        [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", "."), (",", ",")]
    ),
    newline=st.sampled_from(["\n", "\r\n"]),
    missing_marker=st.sampled_from(["", "NA", "n/a", "NaN", " "]),
    title_style=st.sampled_from([None, "bare", "padded"]),
    format_header=st.sampled_from([str, str.upper, " {} ".format]),
    flags=st.fixed_dictionaries(dict.fromkeys(["bom", "blanks", "quoted", "gzip"], st.booleans())),
)
def test_any_csv_dialect_matches_the_frame(
    tmp_path_factory, delimiters, newline, missing_marker, title_style, format_header, flags
):
    frame = pd.DataFrame(simulate_trial(60))
    frame.loc[[3, 40], ["age", "sex"]] = None
    separator, decimal = delimiters
    csv_text = frame.rename(columns=format_header).to_csv(
        sep=separator,
        decimal=decimal,
        na_rep=missing_marker,
        index=False,
        quoting=csv.QUOTE_ALL if flags["quoted"] else csv.QUOTE_MINIMAL,
    )
    lines = csv_text.splitlines()
    empty_row = separator * 6
    if flags["blanks"]:
        lines = [*lines[:9], "", empty_row, *lines[9:], empty_row, ""]
    if title_style:
        padding = empty_row if title_style == "padded" else ""
        lines = ["Trial export" + padding, "", *lines]
    content = newline.join(lines).encode("utf-8-sig" if flags["bom"] else "utf-8")
    path = tmp_path_factory.mktemp("saved") / ("a.csv.gz" if flags["gzip"] else "a.csv")
    path.write_bytes(gzip.compress(content) if flags["gzip"] else content)
    assert_same_data(load_study(path, id="id"), load_study(frame))


@given(
    position=st.integers(0, 10**6),
    replacement=st.sampled_from(
        [b"", b",", b'"', b"\n", b"x", b"\xff", b"\0", b";", b"-", b"#", b"\r"]
    ),
)
# This replaces a separator, so the row is both ragged and invalid UTF-8.
@example(position=29, replacement=b"\xff")
def test_corrupted_byte_raises_or_changes_at_most_one_row(tmp_path_factory, position, replacement):
    frame = pd.DataFrame(simulate_trial(60))
    content = frame.to_csv(index=False).encode()
    position %= len(content)
    path = tmp_path_factory.mktemp("damaged") / "a.csv"
    path.write_bytes(content[:position] + replacement + content[position + 1 :])
    try:
        data = load_study(path)
    except ValueError as error:
        assert re.search(r"column|a\.csv|stage", str(error))  # noqa: PT017
    else:
        assert len(data) == 60
        assert (data.outcome != frame["y"]).sum() <= 1


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_type_change_in_a_late_batch_is_handled(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(base, "_BATCH_CELLS", 1)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**14)
    frame = pd.DataFrame(simulate_trial(9000))
    frame["age"] = frame["age"].round().astype(int).astype(object)
    frame.loc[8900, "age"] = 41.6
    frame.loc[:5000, "sex"] = None
    path = tmp_path / "a.csv"
    frame.to_csv(path, index=False)
    data = load_study(path, storage=storage)
    assert data.histories[0][8900, 0] == 41.6
    assert_same_data(data, load_study(frame))

    frame.loc[8950, "age"] = "unknown"
    frame.to_csv(path, index=False)
    message = "stage 1, column 'age', data row 8951: 'unknown' is not a number"
    with pytest.raises(ValueError, match=message):
        load_study(path, storage=storage)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "2,500"], "not a plain number.*decimal"),
        (["12%", "5%"], "not a plain number"),
        (["01/02/2024", "03/04/2024"], "not a date like"),
        (["7", "n.d."], "'n.d.' is not a number.*categorical"),
        (["1.5", "2,25"], "not a plain number"),
        (["1", "inf"], "infinite"),
    ],
)
def test_ambiguous_cell_raises_with_the_cause(tmp_path, frame, cells, message):
    # Integers in the other numeric columns give no evidence of the decimal mark.
    frame[["age", "y", "marker"]] = np.c_[cells * 300, np.ones((600, 2), int)]
    frame.to_csv(tmp_path / "a.csv", sep=";", index=False)
    with pytest.raises(ValueError, match=f"column 'age', data row [12]: .*{message}"):
        load_study(tmp_path / "a.csv")


def test_decimal_parameter_disambiguates_thousands_separators(tmp_path, frame):
    path = tmp_path / "a.csv"
    frame.assign(age="1,234", y=1, marker=2).to_csv(path, sep=";", index=False)
    assert load_study(path, decimal=".").histories[0][0, 0] == 1234
    assert load_study(path, decimal=",").histories[0][0, 0] == 1.234


def test_saved_regime_retains_the_decimal_mark(tmp_path, frame):
    frame["age"] = (frame["age"] * 100).round()
    grouped_ages = [f"{age:,.0f}".replace(",", ".") for age in frame["age"]]
    frame.assign(age=grouped_ages).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    frame.assign(age=frame["age"] + 1e-9).to_excel(tmp_path / "a.xlsx")
    frame.assign(age=frame["age"] + 1e-4).to_csv(tmp_path / "points.csv")
    model = sf.QLearning().fit(load_study(tmp_path / "a.csv", decimal=","))
    model.regime_.save(tmp_path / "r.json")

    regime = sf.Regime.load(tmp_path / "r.json")
    for file_name in "a.csv", "a.xlsx", "points.csv":
        np.testing.assert_allclose(
            regime.decision_function(tmp_path / file_name, stage=2),
            regime.decision_function(frame, stage=2),
            atol=1e-5,
        )
    # No column of stage 1 shows which decimal mark this file uses.
    with pytest.raises(ValueError, match=r"column 'age', data row 1: '5.130' .*set decimal"):
        regime.predict(tmp_path / "a.csv", stage=1)


def test_comma_separated_codes_are_not_parsed_as_decimals(tmp_path, frame):
    path = tmp_path / "a.csv"
    frame.assign(sex=["1", "2", "1,2"] * 200).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"column 'sex', data row 3: '1,2' .*`categorical`"):
        load_study(path)
    data = load_study(path, categorical=["sex"])
    assert set(data.stages[0].covariates[1].levels) == {"1", "2", "1,2"}


def test_decimal_commas_in_a_single_column_are_not_separators(tmp_path, frame):
    model = sf.QLearning().fit(load_study(frame, [sf.Stage("a1", ["age"])]))
    (tmp_path / "a.csv").write_text("age\n20,5\n80,5\n")
    assert model.predict(tmp_path / "a.csv").tolist() == ["placebo", "drug"]


def test_unicode_minus_sign_is_parsed(frame):
    cells = frame["y"].astype(str).str.replace("-", "\N{MINUS SIGN}")
    assert_same_data(load_study(frame.assign(y=cells)), load_study(frame))


@pytest.mark.parametrize("first_row_count", [20, 500])
def test_concatenated_files_with_different_column_counts_raise(tmp_path, frame, first_row_count):
    first_text = frame[:first_row_count].drop(columns="id").to_csv(index=False)
    second_text = frame[first_row_count:].to_csv(index=False)
    path = tmp_path / "a.csv"
    path.write_text(first_text + second_text)
    with pytest.raises(ValueError, match=f"Row #{first_row_count + 2}: Expected 6 columns, got 7"):
        load_study(path)
    with pytest.raises(ValueError, match="no column 'id'"):
        load_study(path, id="id")


def test_mixed_line_endings_and_blank_lines_are_accepted(tmp_path, frame):
    lines = frame.to_csv(index=False).splitlines()
    endings = ["\n", "\r\n", "\r", "\n  \n", "\n,,\n"]
    content = "".join(line + endings[i % len(endings)] for i, line in enumerate(lines))
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert_same_data(load_study(tmp_path / "a.csv"), load_study(frame))


def test_space_separator_is_detected(tmp_path, frame):
    frame.to_csv(tmp_path / "a.txt", sep=" ", index=False, quoting=csv.QUOTE_NONNUMERIC)
    assert_same_data(load_study(tmp_path / "a.txt"), load_study(frame))


@pytest.mark.parametrize("column_index", [0, 3, 7])
@pytest.mark.parametrize("next_quote_row", [None, 11, 400])
def test_unclosed_quote_raises_with_line_number(tmp_path, frame, column_index, next_quote_row):
    # "<" is a placeholder for a quote, which `to_csv` would escape.
    frame.insert(column_index, "note", "fine")
    frame.loc[10, "note"] = "<5 inch"
    if next_quote_row is not None:
        frame.loc[next_quote_row, "note"] = "<well<"
    (tmp_path / "a.csv").write_text(frame.to_csv(index=False).replace("<", '"'))
    with pytest.raises(ValueError, match=r"(line 12: a quote is not closed|Row #12: .*quote)"):
        load_study(tmp_path / "a.csv")


def test_multiline_quoted_cell_is_not_an_unclosed_quote(tmp_path, frame):
    frame.assign(note='a,b,c,d,\ne,f,g,"h",i,j').to_csv(tmp_path / "a.csv", index=False)
    assert_same_data(load_study(tmp_path / "a.csv"), load_study(frame))


@pytest.mark.parametrize(
    "edit_lines",
    [
        lambda lines: [lines[0], *(line + "," for line in lines[1:])],
        lambda lines: [lines[0] + ",", *lines[1:]],
        lambda lines: [re.sub(r",([a-z]+)\b", r', "\1"', line) for line in lines],
        lambda lines: [lines[0].replace("age,sex", "baseline,"), *lines],
    ],
    ids=["rows end in commas", "header ends in a comma", "spaces before quotes", "two headers"],
)
def test_irregular_layout_matches_the_frame(tmp_path, frame, edit_lines):
    lines = edit_lines(frame.to_csv(index=False).splitlines())
    path = tmp_path / "A.CSV.GZ"
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    assert_same_data(load_study(path), load_study(frame))
