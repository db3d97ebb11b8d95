"""Dates, times and durations must agree with `datetime`."""

import calendar
import contextlib
import math
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

from sdss_fast.io.table import NumericColumn

from .mutation import mutate_tokens
from .oracle import is_missing, parse_column, split_cells, strip_cell

_SEED_FORMATS = (
    "%Y-%m-%d|%Y/%m/%d|%d.%m.%Y|%d %b %Y|%d-%B-%Y|%b %d, %Y|%a, %d %b %Y %H:%M|%Y-%b-%d"
    "|%d%b%Y:%H:%M:%S|%Y-%m-%dT%H:%M:%S.%f|%Y-%m-%d %H:%M:%S+02:00|%Y-%m-%dT%H:%MZ"
    "|%H:%M|%H:%M:%S.%f|%d days %H:%M:%S|-1 day, %H:%M:%S"
)
_VOCABULARY = [
    *"-/.:, TZ+\n0",
    *("Sept", "may", "FEB", "Monday ", " PM", "st", "NA", " days ", "29", "31", "24", "60", "0000"),
]
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
    r"(?P<day>\d\d?)[-/. ]*(?P<month>[a-z]+)[-/., ]*(?P<year>\d{4})",
    r"(?P<month>[a-z]+)[-. ]+(?P<day>\d\d?)[-, ]+(?P<year>\d{4})",
    r"(?P<year>\d{4})[- ]?(?P<month>[a-z]+)[- ]?(?P<day>\d\d?)",
)
_WEEKDAY_PATTERN = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DURATION_PATTERN = r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_DAYS_PER_400_YEARS = 146_097


def generate_seeds(directory: Path) -> list[bytes]:
    moments = datetime(2024, 2, 29, 13, 5, 9, 250_000), datetime(1969, 9, 1)
    return [
        "\n".join(moment.strftime(pattern) for moment in moments[:count]).encode()
        for pattern in _SEED_FORMATS.split("|")
        for count in (1, 2)
    ]


def mutate_input(data: bytes, rng: Random) -> bytes:
    return mutate_tokens(data, rng, _VOCABULARY)


def _parse_month(text: str) -> int:
    names = [name.lower()[: len(text)] for name in calendar.month_name]
    return int(text) if text.isdigit() else names.index(text.lower())


def _parse_days(cell: str) -> float | None:
    """Return the days since 1970 or since midnight, or None if `cell` is not a valid date or time."""
    if match := re.fullmatch(_DURATION_PATTERN, cell):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return days + (hours * 3600 + minutes * 60 + seconds) / 86_400
    for pattern in _DATE_PATTERNS:
        match = re.fullmatch(rf"(?i){_WEEKDAY_PATTERN}{pattern}(?:[ T:](?P<time>\d.*))?", cell)
        if not match:
            continue
        # `datetime` has no year 0, and the calendar repeats every 400 years.
        cycle_count, year = divmod(int(match["year"]) - 2000, 400)
        padded_time = re.sub(r"(^|-)(\d)\b", r"\g<1>0\2", match["time"] or "00")
        with contextlib.suppress(ValueError):
            date = f"{2000 + year}-{_parse_month(match['month']):02}-{match['day']:0>2}"
            moment = datetime.fromisoformat(f"{date}T{padded_time}")
            elapsed = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
            return elapsed / timedelta(days=1) + cycle_count * _DAYS_PER_400_YEARS
    return None


def check_input(data: bytes, directory: Path) -> bool:
    cells = split_cells(data)
    # A covariate may be a date, a time, a number or a category. The last two have other targets.
    column = parse_column(cells, "covariate")
    if not isinstance(column, NumericColumn) or not (column.is_date or b":" in data):
        column = parse_column(cells, "date")
    if column is None:
        return False
    for cell, actual in zip(cells, column.values.tolist(), strict=True):
        if is_missing(cell):
            assert math.isnan(actual), (cell, actual)
            continue
        expected = _parse_days(strip_cell(cell))
        assert expected is not None, (cell, actual)
        assert math.isclose(actual, expected, rel_tol=1e-14, abs_tol=1e-9), (cell, actual, expected)
    return True
