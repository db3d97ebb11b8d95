"""Lists of labels must agree with `json.loads`, `ast.literal_eval` or `str.split`."""

import ast
import contextlib
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Any

from .mutation import mutate_tokens
from .oracle import is_missing, parse_column, split_cells, strip_cell

_SEED_LISTS: list[list[list[Any]]] = [
    [[1, 2, 30], [], [-4]],
    [[0.5, 1.0], [2.25]],
    [["a", "b c"], ["d"]],
    [["a,b", "c;d", "it's"], ["[e]"]],
    [["é", 'say "x"'], ["a\\b"]],
]
_OTHER_SEEDS = "a;b\nc", "a|0,5\n", "a, b", "{a,b}", "[1. 2.5]", "[np.int64(1), np.str_('a')]"
_VOCABULARY = [
    *"[](){},;|'\" \\\n.-é\x1f",
    *("null", "None", "true", "np.int64(1)", '"a"', "'b', ", "\\u00e9", "\\'", "\\ud800", "1e3"),
]


def generate_seeds(directory: Path) -> list[bytes]:
    formatters = json.dumps, repr, lambda labels: repr(tuple(labels))
    seeds = ["\n".join(map(formatter, rows)) for formatter in formatters for rows in _SEED_LISTS]
    return [seed.encode() for seed in (*seeds, *_OTHER_SEEDS)]


def mutate_input(data: bytes, rng: Random) -> bytes:
    return mutate_tokens(data, rng, _VOCABULARY)


def _normalize_labels(labels: Iterable[Any]) -> list[Any]:
    """Drop missing labels, and map the spellings of one label to one value."""
    normalized: list[Any] = []
    for label in map(str, labels):
        if is_missing(label):
            continue
        text = unicodedata.normalize("NFC", strip_cell(label))
        text = text.encode(errors="backslashreplace").decode()
        try:
            normalized.append(repr(float({"true": "1", "false": "0"}.get(text.lower(), text))))
        except ValueError:
            normalized.append(text)
    return normalized


def _parse_literal(cell: str) -> list[Any] | None:
    """Return the items of a flat JSON array, or of a list or tuple as Python prints it."""
    with warnings.catch_warnings(action="ignore"):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                value = parse(cell)
                is_canonical = parse is json.loads or repr(value) == cell
                is_list = is_canonical and isinstance(value, list | tuple)
                if is_list and all(isinstance(item, str | int | float) for item in value):
                    return list(value)
    return None


def _parse_lists(cells: list[str]) -> list[Any] | None:
    """Return each cell's labels, or None if the standard library defines no reading of `cells`."""
    text = "".join(cells)
    if not re.search(r"""[][(){}"']""", text):
        separator = next((mark for mark in ";|," if mark in text), "\n")
        return [cell.split(separator) for cell in cells]
    rows = [_parse_literal(cell) if cell else [] for cell in cells]
    return None if None in rows else rows


def check_input(data: bytes, directory: Path) -> bool:
    cells = split_cells(data)
    column = parse_column(cells, "list", ".")
    if column is None:
        return False
    assert len(column.cells) == len(cells)
    assert ((column.items >= -1) & (column.items < len(column.levels))).all()
    labels = [*column.levels, ""]
    rows = [[labels[code] for code in column.items[start:stop]] for start, stop in column.cells]
    if (expected_rows := _parse_lists(cells)) is not None:
        for cell, actual, expected in zip(cells, rows, expected_rows, strict=True):
            assert _normalize_labels(actual) == _normalize_labels(expected), (cell, actual, cells)
    return True
