"""Packed records: their assignment to tiles, and their sparse entries.

A tile holds TILE records, one per lane. An *entry* is a record's reference to one row of a lookup
table: a category level, a sparse feature or a candidate. Entries are stored in the order in which
a pass reads them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Storage, allocate_array, is_memory_mapped
from ..columns import SparseBlock
from ..kernels.plan_builder import StageLayout
from ..kernels.simd.cpu import TILE
from ..kernels.simd.gather import ENTRY_PREFETCH_DISTANCE
from ..kernels.tiles import TileFormat, TileSection
from ..threads import map_parallel

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_LANE_OFFSETS = np.random.default_rng(0).random(TILE)
_MAX_BATCH_ELEMENTS = 2**20


class RecordOrder:
    """The assignment of `n_records` records to tiles: sequential, or shuffled if `shuffle`."""

    def __init__(self, n_records: int, shuffle: bool) -> None:
        self.n_records = n_records
        self.n_tiles = -(-n_records // TILE)
        self._shuffle = shuffle

    def iter_batches(self, width: float) -> Iterator[slice]:
        """Split the tiles into batches of work, for packing `width` values per record."""
        length = max(int(_MAX_BATCH_ELEMENTS / (TILE * max(width, 16))), 4)
        starts = range(0, self.n_tiles, length)
        return (slice(start, min(start + length, self.n_tiles)) for start in starts)

    def __call__(self, batch: slice) -> tuple[Array, Array]:
        """Return the (m, TILE) record indices of `batch`, padded with -1, and its m tile indices."""
        assign_tiles = _assign_shuffled_tiles if self._shuffle else _assign_sequential_tiles
        record_indices, tile_indices = assign_tiles(
            np.arange(batch.start, batch.stop), self.n_tiles
        )
        record_indices[record_indices >= self.n_records] = -1
        return record_indices, tile_indices


def _assign_sequential_tiles(sequence_numbers: Array, n_tiles: int) -> tuple[Array, Array]:
    return sequence_numbers[:, None] * TILE + np.arange(TILE), sequence_numbers


def _assign_shuffled_tiles(sequence_numbers: Array, n_tiles: int) -> tuple[Array, Array]:
    """Return record and tile indices such that consecutive tiles are a representative sample.

    That holds even for sorted data. Each lane reads one of TILE equal strata of the records, from a
    lane-specific offset, so the source is still read as a few sequential streams. A golden-ratio
    stride between tile indices keeps adjacent records far apart in the packed order.
    """
    stratum_offsets = sequence_numbers[:, None] + (_LANE_OFFSETS * n_tiles).astype(np.int64)
    stratum_offsets -= n_tiles * (stratum_offsets >= n_tiles)
    record_indices = stratum_offsets + n_tiles * np.arange(TILE)
    stride = round(_INVERSE_GOLDEN_RATIO * n_tiles)
    while math.gcd(stride, n_tiles) != 1:  # A coprime stride visits every tile once.
        stride += 1
    first_tile = int(sequence_numbers[0]) * stride % n_tiles  # Python integers cannot overflow.
    tile_indices = (first_tile + (sequence_numbers - sequence_numbers[0]) * stride) % n_tiles
    return record_indices, tile_indices


class PackedRecords(NamedTuple):
    """Records in the kernels' memory layout.

    Attributes:
        tiles: (n_tiles, tile_format.size) packed columns.
        offsets: Each entry's offset in the lookup tables, ordered by tile and then by stage.
        values: Each entry's value, or a single value that all entries share.
        n_records: The divisor of sums over the records.
        tile_format: The layout of a tile.
        stages: Each stage's rows in a tile.
        weight_exponent: The stored weights are the true weights divided by 2^weight_exponent.
    """

    tiles: Array
    offsets: Array
    values: Array
    n_records: int
    tile_format: TileFormat
    stages: Sequence[StageLayout]
    weight_exponent: int = 0

    @property
    def nbytes(self) -> int:
        entry_bytes = self.offsets.nbytes + self.values.nbytes if self.has_lookups else 0
        return self.tiles.nbytes + entry_bytes

    @property
    def has_lookups(self) -> bool:
        return bool(self.tile_format.n_rows[TileSection.ENTRY_COUNT])

    @property
    def has_tables(self) -> bool:
        return any(stage.has_tables for stage in self.stages)

    def get_section_view(self, section: TileSection) -> Array:
        return np.asarray(self.tile_format.get_section_view(self.tiles, section))


class LookupTable(NamedTuple):
    """A sparse `block` whose columns index the `n_rows` rows of a parameter table."""

    block: SparseBlock
    offset: int  # of its first row, relative to the first table
    row_stride: int
    n_rows: int
    name: str  # for error messages

    def check_indices(self, indices: Array) -> None:
        """Raise unless all `indices` are rows of the table, since the kernels do not check them."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.n_rows:
            raise ValueError(
                f"{self.name}: a code is outside the range 0 to {self.n_rows - 1}; "
                "the array was modified after it was validated"
            )


def allocate_entries(
    records: PackedRecords, is_binary: bool, storage: Storage = "auto"
) -> PackedRecords:
    """Write the tiles' ENTRY_START from their ENTRY_COUNT, and allocate `offsets` and `values`.

    If `is_binary`, all entries share the single value 1.
    """
    totals = records.get_section_view(TileSection.ENTRY_COUNT).sum(axis=2, dtype=np.int64)
    starts = totals.cumsum().reshape(totals.shape) - totals
    records.get_section_view(TileSection.ENTRY_START)[:, :, 0] = starts
    n_entries = int(totals.sum())
    dtype = records.tile_format.dtype
    is_mapped = is_memory_mapped(records.tiles)
    # The kernels' prefetch reads past the last entry.
    offsets = allocate_array((n_entries + ENTRY_PREFETCH_DISTANCE,), np.uint32, storage, is_mapped)
    offsets[n_entries:] = 0
    if is_binary or not n_entries:
        values = np.ones(1, dtype)
    else:
        values = allocate_array((n_entries,), dtype, storage, is_mapped)
    return records._replace(offsets=offsets, values=values)


def pack_entries(
    records: PackedRecords,
    tables: Sequence[Sequence[LookupTable]],
    order: RecordOrder,
    n_threads: int,
    storage: Storage,
) -> PackedRecords:
    """Return `records` with the entries of `tables` packed into `offsets` and `values`.

    `tables` has one list per stream of entries: a stage's lookups, or a stage's candidates.
    """
    entry_counts = records.get_section_view(TileSection.ENTRY_COUNT)
    entry_starts = records.get_section_view(TileSection.ENTRY_START)
    for batch in order.iter_batches(1):
        record_indices, tile_indices = order(batch)
        for stream, stream_tables in enumerate(tables):
            rows = np.maximum(record_indices, 0).ravel()
            lengths = sum(
                table.block.count_entries(rows).reshape(record_indices.shape)
                for table in stream_tables
            )
            entry_counts[tile_indices, stream] = np.where(record_indices >= 0, lengths, 0)
    is_binary = all(table.block.is_binary for stream_tables in tables for table in stream_tables)
    records = allocate_entries(records, is_binary, storage)

    def fill_batch(batch: slice) -> None:
        record_indices, tile_indices = order(batch)
        is_record = record_indices >= 0
        for stream, stream_tables in enumerate(tables):
            lengths = entry_counts[tile_indices, stream]
            starts = (entry_starts[tile_indices, stream] + lengths.cumsum(axis=1) - lengths)[
                is_record
            ]
            for table in stream_tables:
                csr = table.block.to_csr(record_indices[is_record])
                table.check_indices(csr.indices)
                row_lengths = np.diff(csr.indptr)
                targets = np.repeat(starts - csr.indptr[:-1], row_lengths) + np.arange(csr.nnz)
                records.offsets[targets] = csr.indices * table.row_stride + table.offset
                if not is_binary:
                    records.values[targets] = csr.data
                starts += row_lengths

    batches = order.iter_batches(4 * len(records.offsets) / order.n_records)
    list(map_parallel(fill_batch, batches, n_threads))
    return records
