"""Variable-length lists of candidate treatments, one per record."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Array
from ..limits import MAX_CANDIDATES
from . import _lists
from .column import to_numeric_array
from .rows import RowSelector, compute_in_batches, iter_batches
from .sparse_blocks import SparseBlock

PADDING = -1  # valid only at the end of a list
NON_INTEGER = int(np.iinfo(np.int32).min)  # marks an item that is not an int32 value


@dataclass(frozen=True, eq=False)
class CandidateLists(SparseBlock):
    """A ragged array: the list of record i is `items[spans[i, 0] : spans[i, 1]]`.

    Valid items range from 0 to `width` - 1. They are not validated until `find_positions` is
    called. Row subsets share `items`.
    """

    items: Array  # int32 or int64
    spans: Array  # (n, 2) int64
    width: int

    @classmethod
    def from_values(cls, values: Any, width: int, name: str) -> "CandidateLists":
        """Convert an (n, length) array of integers, padded with -1 or NaN, or n lists of integers."""
        if getattr(values, "ndim", None) == 2:
            lengths = np.broadcast_to(values.shape[1], len(values))
        elif np.iterable(values) and all(map(np.iterable, values)):
            lengths = np.fromiter(map(len, values), int)
            values = list(itertools.chain(*values))
        else:
            raise ValueError(f"{name}: expected a list of treatments for each record")
        items = to_numeric_array(values, name).reshape(-1)
        if items.dtype == bool:
            raise ValueError(f"{name}: expected treatments, not flags; those are for `eligible`")
        if items.dtype not in (np.int32, np.int64):
            items = compute_in_batches(items, np.int32, lambda batch: to_item_codes(items[batch]))
        return cls.from_padded(items, compute_spans(lengths), width)

    @classmethod
    def from_padded(cls, items: Array, spans: Array, width: int) -> "CandidateLists":
        """Return the lists with trailing PADDING removed from `spans`."""
        if items.min(initial=0) >= 0:
            return cls(items, spans, width)

        def trim_padding(batch: slice) -> Array:
            trimmed = np.array(spans[batch])
            rows = np.flatnonzero(trimmed[:, 1] > trimmed[:, 0])
            while len(rows):
                rows = rows[items[trimmed[rows, 1] - 1] == PADDING]
                trimmed[rows, 1] -= 1
                rows = rows[trimmed[rows, 1] > trimmed[rows, 0]]
            return trimmed

        return cls(items, compute_in_batches(spans, np.int64, trim_padding, (2,)), width)

    @classmethod
    def from_single_items(cls, items: Array, width: int) -> "CandidateLists":
        """Return one list of length 1 for each of the (n,) `items`."""
        starts = np.arange(len(items))
        return cls(items.astype(np.int32), np.c_[starts, starts + 1], width)

    def __len__(self) -> int:
        return len(self.spans)

    def count_entries(self, rows: slice | Array = slice(None)) -> Array:
        spans = self.spans[rows]
        return spans[:, 1] - spans[:, 0]

    @cached_property
    def max_length(self) -> int:
        """The length of the longest list, and at least 1."""
        batch_maxima = [int(self.count_entries(batch).max()) for batch in iter_batches(len(self))]
        return max([1, *batch_maxima])

    def to_csr(self, rows: slice | Array = slice(None)) -> Any:
        from scipy.sparse import csr_array

        indptr = np.r_[0, self.count_entries(rows).cumsum()]
        items = np.empty(indptr[-1], np.int32)
        _lists.gather_items(self.items, self.spans[rows], items)
        index_dtype = np.result_type(np.int32, np.min_scalar_type(-indptr[-1] - 1))
        data = np.ones(len(items), np.int8)
        return csr_array((data, items, indptr.astype(index_dtype)), (len(indptr) - 1, self.width))

    def select_rows(self, selector: RowSelector) -> "CandidateLists":
        return replace(self, spans=selector(self.spans))

    def get_identity_key(self) -> tuple[Any, ...]:
        return id(self.items), id(self.spans)

    def mask_rows(self, mask: Array) -> "CandidateLists":
        """Return the lists, emptied for the records where the (n,) `mask` is false."""
        if mask.all():
            return self
        spans = compute_in_batches(
            self.spans, np.int64, lambda batch: self.spans[batch] * mask[batch, None], (2,)
        )
        return replace(self, spans=spans)

    def subsample_items(self, max_length: int, random_state: Any) -> "CandidateLists":
        """Return the lists, each cut to a random contiguous run of at most `max_length` items."""
        excess = np.maximum(self.count_entries() - max_length, 0)
        start_offsets = np.random.default_rng(random_state).integers(excess + 1)
        return replace(self, spans=self.spans + np.c_[start_offsets, start_offsets - excess])

    def get_item_mask(self, rows: slice = slice(None)) -> Array:
        """Return the (max length, m) mask of positions that hold an item, for the m `rows`."""
        lengths = self.count_entries(rows)
        return np.arange(lengths.max(initial=1))[:, None] < lengths

    def take_items(self, positions: Array, rows: slice = slice(None)) -> Array:
        """Return the items at the (..., m) `positions` in the lists of `rows`; -1 if out of range."""
        begins, ends = self.spans[rows].T
        if not len(self.items):
            return np.full(np.broadcast(positions, begins).shape, -1)
        indices = begins + positions
        is_in_range = (positions >= 0) & (indices < ends)
        return np.where(is_in_range, self.items.take(indices, mode="clip"), -1)

    def to_padded_array(self, rows: slice = slice(None)) -> Array:
        """Return the (max length, m) items of the m `rows`, padded with -1."""
        max_length = self.count_entries(rows).max(initial=1)
        return self.take_items(np.arange(max_length)[:, None], rows)

    def find_positions(self, targets: Array | None = None) -> Array:
        """Validate the lists, and return the position of each record's item of `targets` in its list.

        The result is -1 where the target is negative or `targets` is None. A result below -1 is an
        error code, which `describe_error` explains.
        """

        def search_batch(batch: slice) -> Array:
            n_rows = batch.stop - batch.start
            batch_targets = np.full(n_rows, -1) if targets is None else targets[batch]
            positions = _lists.find_positions(
                self.items, self.spans[batch], batch_targets.astype(np.int64), self.width
            )
            is_too_long = self.count_entries(batch) > MAX_CANDIDATES
            return np.where(is_too_long, _lists.ListErrorCode.UNKNOWN, positions)

        return compute_in_batches(self.spans, np.int16, search_batch)

    def describe_error(self, row: int, targets: Array | None, labels: Sequence[Any] | Array) -> str:
        """Return the reason that `find_positions(targets)` gave an error code for `row`.

        `labels` names the items. It may extend past `width`, to name unknown items.
        """

        def format_item(item: int) -> str:
            return repr(np.asarray(labels[item]).item() if 0 <= item < len(labels) else item)

        start, stop = self.spans[row]
        items = self.items[start:stop].tolist()
        seen = set()
        if len(items) > MAX_CANDIDATES:
            return f"there are {len(items):,} candidates, and the limit is {MAX_CANDIDATES:,}"
        for item in items:
            if item == PADDING:
                return "a candidate is empty, and is not at the end of the list"
            if item == NON_INTEGER:
                return "a candidate is not the number of a row of `treatment_features`"
            if not 0 <= item < self.width:
                return f"the candidate {format_item(item)} has no row in `treatment_features`"
            if item in seen:
                return f"the candidate {format_item(item)} is listed twice"
            seen.add(item)
        assert targets is not None
        return f"the treatment {format_item(int(targets[row]))} is not among the candidates"


def to_item_codes(values: Array) -> Array:
    """Return `values` as int32, with PADDING for NaN and NON_INTEGER for any other non-int32."""
    values = np.where(values != values, PADDING, values.astype(np.float64))
    is_integer = (values == np.trunc(values)) & (np.abs(values) < -NON_INTEGER)
    return np.where(is_integer, values, NON_INTEGER).astype(np.int32)


def compute_spans(lengths: Array) -> Array:
    """Return the (n, 2) spans of contiguous lists of `lengths`, as a view of their n + 1 edges."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return np.lib.stride_tricks.as_strided(
        edges, (len(lengths), 2), edges.strides * 2, writeable=False
    )
