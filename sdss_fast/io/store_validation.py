"""Validation of a store's manifest and indices, which compiled code reads without bounds checks.

The store's checksums do not cover this: they are invariant to the order of a column's values.
"""

from typing import Any

from ..columns import iter_batches
from .table import CategoricalColumn, ListColumn, TableColumn

_ALIGNMENT_BYTES = 8
_ITEM_SIZES = {"<i2": 2, "<i4": 4, "<i8": 8, "<f4": 4, "<f8": 8}


def is_valid_manifest(manifest: dict[str, Any], data_bytes: int) -> bool:
    """Return whether every column entry is well-formed and lies in the first `data_bytes`."""
    row_count = manifest.get("n")
    entries = manifest.get("columns")
    if type(row_count) is not int or row_count < 1 or not isinstance(entries, list):
        return False
    return all(_is_valid_entry(entry, row_count, data_bytes) for entry in entries)


def _is_valid_entry(entry: Any, row_count: int, data_bytes: int) -> bool:
    match entry:
        case {"name": str(), "role": str(role), "dtype": str(dtype), "summary": dict(summary)}:
            pass
        case _:
            return False
    if role == "list" or "items" in entry:
        is_valid = role == "list" and dtype == "<i8" and _is_valid_category_summary(summary)
        is_valid = is_valid and _is_valid_items_entry(entry.get("items"), data_bytes)
    elif role == "category" or "levels" in summary:
        is_valid = role in ("category", "covariate") and dtype in ("<i2", "<i4")
        is_valid = is_valid and _is_valid_category_summary(summary)
    else:
        dtypes = ("<i8",) if role == "key" else ("<f4", "<f8")
        is_valid = dtype in dtypes and _is_valid_number_summary(summary, row_count)
    return is_valid and _is_in_bounds(entry.get("offset"), row_count, dtype, data_bytes)


def _is_valid_items_entry(items: Any, data_bytes: int) -> bool:
    if not isinstance(items, dict):
        return False
    return _is_in_bounds(items.get("offset"), items.get("n"), "<i4", data_bytes)


def _is_in_bounds(offset: Any, count: Any, dtype: str, data_bytes: int) -> bool:
    """Return whether `count` values of `dtype` at `offset` are aligned and follow the signature."""
    if type(offset) is not int or type(count) is not int or offset % _ALIGNMENT_BYTES:
        return False
    return 0 < offset <= offset + count * _ITEM_SIZES[dtype] <= data_bytes


def _is_valid_number_summary(summary: dict[str, Any], row_count: int) -> bool:
    types = {key: type(value) for key, value in summary.items()}
    if types != {"mean": float, "n_missing": int, "is_date": bool}:
        return False
    return 0 <= summary["n_missing"] <= row_count


def _is_valid_category_summary(summary: dict[str, Any]) -> bool:
    levels = summary.get("levels")
    na_values = summary.get("gap_words", [])
    return (
        summary.keys() <= {"levels", "gap_words"}
        and isinstance(levels, list)
        and set(map(type, levels)) <= {str, int, float, bool}
        and isinstance(na_values, list)
        and set(map(type, na_values)) <= {str}
    )


def has_valid_indices(column: TableColumn) -> bool:
    """Return whether every code of `column` is a level or -1, and every list lies in its items."""
    if not isinstance(column, CategoricalColumn):
        return True
    codes = column.values
    if isinstance(column, ListColumn):
        codes = column.items
        starts, stops = column.cells.T
        if starts[0] != 0 or stops[-1] != len(codes):
            return False
        if any((starts[rows] > stops[rows]).any() for rows in iter_batches(len(starts))):
            return False
    return all(
        codes[rows].min() >= -1 and codes[rows].max() < len(column.levels)
        for rows in iter_batches(len(codes))
    )
