"""Row batching, sampling and selection."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays import Array, allocate_array, is_memory_mapped

_MIN_BATCH_ROWS = 256  # Shorter batches are slow.
_MAX_BATCH_ELEMENTS = 2**23  # Overrides _MIN_BATCH_ROWS, to bound the memory of a batch.


def iter_batches(n_rows: int, width: int = 1, target_elements: int = 2**20) -> Iterator[slice]:
    """Split `range(n_rows)` into slices of about `target_elements // width` rows, to stay in cache."""
    width = max(width, 16)
    min_length = min(_MIN_BATCH_ROWS, _MAX_BATCH_ELEMENTS // width)
    length = max(target_elements // width, min_length, 1)
    return (slice(start, min(start + length, n_rows)) for start in range(0, n_rows, length))


def compute_in_batches(
    source: Array, dtype: Any, compute: Any, row_shape: tuple[int, ...] = ()
) -> Array:
    """Return a (len(source), *row_shape) array, filled by `compute(row_slice)` for each batch.

    A large result is stored on disk if `source` is memory-mapped.
    """
    shape = (len(source), *row_shape)
    out = allocate_array(shape, dtype, is_source_mapped=is_memory_mapped(source))
    for batch in iter_batches(len(out), math.prod(row_shape)):
        out[batch] = compute(batch)
    return out


def sample_rows(n_rows: int, size: int, random_state: Any) -> Array:
    """Return sorted row indices: one at random from each of `size` contiguous ranges, or all rows."""
    if size >= n_rows:
        return np.arange(n_rows)
    edges = (np.arange(size + 1) * (n_rows / max(size, 1))).round().astype(np.int64)
    return np.random.default_rng(random_state).integers(edges[:-1], edges[1:])


class RowSelector:
    """Selects the same `rows` from many arrays.

    Results are cached by identity, so objects that shared an array also share its selection.
    """

    def __init__(self, rows: slice | Array) -> None:
        self.rows = rows
        # Maps id(array) to (array, selection). Holding the array keeps its id from being reused.
        self._cache: dict[int, tuple[Array, Array]] = {}
        self._slab: Array = np.empty(0, np.uint8)

    def count_rows(self, n_rows: int) -> int:
        """Return the number of rows selected from an array of `n_rows`."""
        return len(range(n_rows)[self.rows] if isinstance(self.rows, slice) else self.rows)

    def __call__(self, array: Any) -> Any:
        """Return the selected rows of `array`, or None if it is None."""
        if array is None:
            return None
        if id(array) not in self._cache:
            self._cache[id(array)] = array, self._take_rows(array)
        return self._cache[id(array)][1]

    def select_csr_rows(self, matrix: Any) -> Any:
        """Return the selected rows of the CSR array `matrix`."""
        if id(matrix) not in self._cache:
            selects_all_rows = isinstance(self.rows, slice) and self.rows == slice(None)
            selection = matrix if selects_all_rows else matrix[self.rows]
            self._cache[id(matrix)] = matrix, selection
        return self._cache[id(matrix)][1]

    def _take_rows(self, array: Array) -> Array:
        if isinstance(self.rows, slice):
            return array[self.rows]
        shape = (len(self.rows), *array.shape[1:])
        if len(array) and array.strides[0] == 0:  # A broadcast array needs no copy.
            return np.broadcast_to(array[0], shape)
        if is_memory_mapped(array):
            out = self._allocate_on_disk(shape, array.dtype)
        else:
            out = allocate_array(shape, array.dtype)
        for batch in iter_batches(len(out), out[:1].size):
            rows = self.rows[batch]
            # `take` is faster, but would first copy an array that is not contiguous.
            out[batch] = array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]
        return out

    def _allocate_on_disk(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Allocate from a shared file-backed slab, to limit the open file descriptors."""
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes < 2**20:
            return np.empty(shape, dtype)
        if len(self._slab) < n_bytes:
            self._slab = allocate_array((max(n_bytes, min(32 * n_bytes, 2**28)),), np.uint8, "disk")
        out = self._slab[:n_bytes]
        aligned_bytes = -(-n_bytes // 64) * 64  # The next array starts on a cache line.
        self._slab = self._slab[aligned_bytes:]
        return out.view(dtype).reshape(shape)
