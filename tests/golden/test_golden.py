"""The present code gives the recorded results, and the comparison notices any change."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from .records import (
    CANDIDATE_NAMES,
    compare_platforms,
    compare_results,
    get_platform,
    list_renamed_candidates,
    read_record,
    write_record,
)

RECORD = Path(__file__).with_name("record.jsonl")


@pytest.mark.slow
def test_results_equal_the_record():
    if differences := compare_platforms(read_record(RECORD)[0]):
        pytest.skip(f"the record is from another platform: {'; '.join(differences)}")
    # A new process has the real defaults, which conftest.py patches in this one.
    command = [sys.executable, "-m", "tests.golden", "compare", RECORD]
    process = subprocess.run(command, cwd=RECORD.parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_record_keeps_every_bit(tmp_path):
    results = {"values": [0.1 + 0.2, -0.0, 5e-324, math.nan, math.inf, None, 3, "tree"]}
    write_record(tmp_path / "record.jsonl", get_platform(), {"case": results})
    platform, cases = read_record(tmp_path / "record.jsonl")
    assert compare_platforms(platform) == []
    assert compare_results(cases["case"], results) == []
    assert len(compare_platforms(platform | {"numpy": "1.0"})) == 1


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"value": [math.nextafter(2, 3), 0.0]}, "1 of 2 values differ, by up to 4.44e-16"),
        ({"value": [2.0, -0.0]}, "1 of 2 values differ"),
        ({"value": [math.nan, 0.0]}, "such as nan, expected 2.0"),
        ({"value": [2.0]}, "1 values, expected 2"),
        ({}, "no longer computed"),
        ({"value": [2.0, 0.0], "other": [1]}, "not in the record"),
    ],
)
def test_any_change_is_a_difference(actual, message):
    (line,) = compare_results({"value": [2.0, 0.0]}, actual)
    assert message in line


def test_the_tolerance_is_relative():
    assert not compare_results({"value": [100.0]}, {"value": [100.5]}, tolerance=0.01)
    assert compare_results({"value": [100.0]}, {"value": [102.0]}, tolerance=0.01)


def test_a_renamed_candidate_is_listed_but_is_no_difference():
    expected = {CANDIDATE_NAMES: ["old"]}
    actual = {CANDIDATE_NAMES: ["new"]}
    assert compare_results(expected, actual) == []
    assert list_renamed_candidates(expected, actual) == ["candidate 'old' is now 'new'"]
