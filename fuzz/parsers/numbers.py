"""Numbers must agree with `float`, under one decimal mark for the whole column."""

import math
import re
from pathlib import Path
from random import Random

from .mutation import mutate_tokens
from .oracle import is_missing, parse_column, split_cells, strip_cell

_SEEDS = (
    "1\n-2.5\n+.5e-3\nNA",
    "1,5\n-2,25e3\n",
    "1,234.5\n12,345,678",
    "1.234,5\n7",
    "1'234\n1 000\n1\N{NO-BREAK SPACE}000",
    ' "1.5"\n \N{MINUS SIGN}3 ',
    "true\nFALSE\n1",
)
_VOCABULARY = [
    *".,' -+eE_%$()\n\"0\N{MINUS SIGN}\N{NARROW NO-BREAK SPACE}\N{ARABIC-INDIC DIGIT ONE}",
    *("inf", "nan", "NA", "true", "0x", "000", "e308", "e-400", "9007199254740993"),
]


def generate_seeds(directory: Path) -> list[bytes]:
    return [seed.encode() for seed in _SEEDS]


def mutate_input(data: bytes, rng: Random) -> bytes:
    return mutate_tokens(data, rng, _VOCABULARY)


def _parse_number(cell: str, decimal: str, allow_grouping: bool) -> float | None:
    """Return the value of `cell`, NaN if it is missing, or None if it is not a number."""
    if is_missing(cell):
        return math.nan
    text = strip_cell(cell).replace("\N{MINUS SIGN}", "-").lower()
    if text in ("true", "false"):
        return 1.0 if text == "true" else 0.0
    integer_part, mark, fraction = text.partition(decimal)
    groups = re.split(r"[.,'\s]", integer_part)
    if allow_grouping and all(len(group) == 3 for group in groups[1:]):
        integer_part = "".join(groups)
    if "." in integer_part or "_" in text:
        return None
    try:
        return float(f"{integer_part}{'.' if mark else ''}{fraction}")
    except ValueError:
        return None


def check_input(data: bytes, directory: Path) -> bool:
    cells = split_cells(data)
    is_accepted = False
    for decimal in None, ".", ",":
        column = parse_column(cells, "number", decimal)
        if column is None or b":" in data:  # Times have their own target.
            continue
        is_accepted = True
        actual = column.values.tolist()
        expected = [
            repr([_parse_number(cell, mark, decimal is not None) for cell in cells])
            for mark in decimal or ".,"
        ]
        assert repr(actual) in expected, (cells, decimal, actual)  # NaN equals NaN as text.
        assert not any(map(math.isinf, actual)), cells
        assert column.n_missing == sum(map(math.isnan, actual)), cells
    return is_accepted
