"""Parsed numeric, categorical and list columns, before feature encoding, and a table of them."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Array
from ..columns import RowSelector, count_codes, iter_batches
from .errors import SourceLocation
from .labels import make_label_array, normalize_label

MISSING_KEY = -(2**63)  # The missing value of an int64 id or cluster column.


@dataclass(frozen=True)
class NumericColumn:
    """A column of floats, with NaN for missing values, or of int64 keys.

    `mean` and `n_missing` describe the column as it was read; row selection does not update them.

    Attributes:
        cells: The values, with shape (n_rows, 1), the layout that `sdss_fast.columns` reads.
        mean: The mean of the non-missing values.
        n_missing: The number of missing values.
        is_date: Whether the values are days since 1970-01-01.
    """

    cells: Array
    mean: float = 0.0
    n_missing: int = 0
    is_date: bool = False

    @property
    def values(self) -> Array:
        return self.cells[:, 0]

    def is_missing(self, rows: slice) -> Array:
        return np.isnan(self.values[rows])

    def decode_values(self) -> Array:
        return self.values


@dataclass(frozen=True)
class CategoricalColumn:
    """A dictionary-encoded column.

    Attributes:
        cells: Indices into `levels`, with shape (n_rows, 1); -1 is a missing value.
        levels: The distinct labels.
        na_values: The strings that were parsed as missing values.
    """

    cells: Array
    levels: tuple[Any, ...]
    na_values: tuple[str, ...] = ()

    @cached_property
    def level_keys(self) -> list[str]:
        """The normalized labels by which `levels` are matched."""
        return list(map(normalize_label, self.levels))

    @property
    def values(self) -> Array:
        return self.cells[:, 0]

    def is_missing(self, rows: slice) -> Array:
        return self.values[rows] < 0

    def count_levels(self, row_mask: Array | None = None) -> Array:
        """Return the row count of each level, then of missing values, within `row_mask` if any."""
        n_levels = len(self.levels)
        if row_mask is None:
            return count_codes(self.values, n_levels)
        counts = np.zeros(n_levels + 1, np.int64)
        for rows in iter_batches(len(row_mask)):
            counts += count_codes(self.values[rows][row_mask[rows]], n_levels)
        return counts

    def decode_values(self) -> Array:
        """Return the label of each row, with None for a missing value."""
        labels = list(self.levels)
        if (self.values < 0).any():
            labels.append(None)  # The code -1 selects the last entry.
        return make_label_array(labels)[self.values]


@dataclass(frozen=True)
class ListColumn(CategoricalColumn):
    """A column with a list of labels in each row. An empty list counts as missing.

    `cells` has shape (n_rows, 2), and row i has the int32 codes `items[cells[i, 0] : cells[i, 1]]`.
    """

    items: Array = field(kw_only=True)

    def is_missing(self, rows: slice) -> Array:
        return np.asarray(self.cells[rows, 0] == self.cells[rows, 1])


TableColumn = NumericColumn | CategoricalColumn


@dataclass(frozen=True)
class Table:
    """Named columns of equal length.

    Attributes:
        columns: The columns by name.
        n_rows: The length of each column.
        origin: The row numbering of the user's input, for error messages.
        decimal: The decimal mark, if the user specified one.
        error_prefix: The text before a column's name in error messages that name no stage.
    """

    columns: Mapping[str, TableColumn]
    n_rows: int
    origin: SourceLocation = SourceLocation("")  # noqa: RUF009 (immutable)
    decimal: str | None = None
    error_prefix: str = ""

    def locate_column(self, name: str, stage: int | None = None) -> SourceLocation:
        """Return the location of column `name` for error messages. `stage` counts from 1."""
        prefix = f"stage {stage}, " if stage else self.error_prefix
        return self.origin.with_name(f"{prefix}column {name!r}")

    def select_columns(self, names: Iterable[str]) -> "Table":
        return replace(self, columns={name: self.columns[name] for name in names})

    def select_rows(self, selector: RowSelector) -> "Table":
        """Return a table of the selected rows. Only a contiguous slice keeps its row numbers."""
        # Unlike `replace`, `copy` keeps the cached `level_keys`, which may have a million entries.
        columns = {name: copy.copy(column) for name, column in self.columns.items()}
        for column in columns.values():
            object.__setattr__(column, "cells", selector(column.cells))
        origin = SourceLocation("")
        if isinstance(selector.rows, slice) and selector.rows.step in (None, 1):
            offset = self.origin.offset
            if self.origin.original_rows is None:
                offset += selector.rows.indices(self.n_rows)[0]
            origin = self.origin._replace(
                offset=offset,
                original_rows=selector(self.origin.original_rows),
                row_stages=selector(self.origin.row_stages),
            )
        return Table(columns, selector.count_rows(self.n_rows), origin, self.decimal)
