# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Reads columns of any numeric dtype and stride, and validates and packs them in one pass."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, ldexp
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t,
)
from libc.string cimport memcpy

import numpy as np

cdef enum:
    STRIP = 64  # records converted at a time

cdef enum ReadMode:  # as in column.py
    VALUE, IMPUTED, IS_MISSING, EQUALS, CODE

ctypedef long double longdouble

ctypedef fused number_t:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double
    longdouble

cdef struct Segment:  # of a piecewise-linear function
    double low
    double high
    double slope


cdef struct Source:  # the fields of a Column
    const char *data
    Py_ssize_t stride
    Py_ssize_t itemsize
    char kind
    bint is_byte_swapped
    int read_mode
    double parameter
    double center
    double scale
    const Segment *segments
    Py_ssize_t n_segments


cdef inline void gather_as(
    number_t item, const char *data, Py_ssize_t stride, const int64_t *records, Py_ssize_t n, double *out
) noexcept nogil:
    """Read n `records` into `out`. `item` is a temporary whose type selects the source dtype."""
    cdef Py_ssize_t i
    for i in range(n):
        memcpy(&item, data + records[i] * stride, sizeof(item))  # The data may be unaligned.
        out[i] = <double>item


cdef inline double decode_float16(int bits) noexcept nogil:
    """Return the value of the IEEE float16 with these `bits`."""
    cdef int exponent = (bits >> 10) & 31, fraction = bits & 1023
    cdef double magnitude = ldexp(fraction + 1024, exponent - 25) if exponent else ldexp(fraction, -24)
    if exponent == 31:
        magnitude = NAN if fraction else INFINITY
    return -magnitude if bits >> 15 else magnitude


cdef void gather_values(const Source *source, const int64_t *records, Py_ssize_t n, double *out) noexcept nogil:
    """Read n <= STRIP `records` of `source` into `out`, from any dtype and byte order."""
    cdef const char *data = source.data
    cdef Py_ssize_t i, byte, stride = source.stride, size = source.itemsize
    cdef char[STRIP * 16] native_bytes
    cdef int64_t[STRIP] sequential_records
    if source.is_byte_swapped:
        for i in range(n):
            sequential_records[i] = i
            for byte in range(size):
                native_bytes[i * size + byte] = data[records[i] * stride + size - 1 - byte]
        data = native_bytes
        stride = size
        records = sequential_records
    if source.kind == b"f" and size == 8:
        gather_as[double](0, data, stride, records, n, out)
    elif source.kind == b"f" and size == 4:
        gather_as[float](0, data, stride, records, n, out)
    elif source.kind == b"f" and size == 2:
        gather_as[uint16_t](0, data, stride, records, n, out)
        for i in range(n):
            out[i] = decode_float16(<int>out[i])
    elif source.kind == b"f":
        gather_as[longdouble](0, data, stride, records, n, out)
    elif source.kind == b"i":
        if size == 8:
            gather_as[int64_t](0, data, stride, records, n, out)
        elif size == 4:
            gather_as[int32_t](0, data, stride, records, n, out)
        elif size == 2:
            gather_as[int16_t](0, data, stride, records, n, out)
        else:
            gather_as[int8_t](0, data, stride, records, n, out)
    elif size == 8:
        gather_as[uint64_t](0, data, stride, records, n, out)
    elif size == 4:
        gather_as[uint32_t](0, data, stride, records, n, out)
    elif size == 2:
        gather_as[uint16_t](0, data, stride, records, n, out)
    else:
        gather_as[uint8_t](0, data, stride, records, n, out)


cdef inline void apply_read_mode(const Source *source, double *x, Py_ssize_t n) noexcept nogil:
    """Apply `source.read_mode` to `x` in place. Invalid values become NaN."""
    cdef Py_ssize_t i
    cdef double parameter = source.parameter
    if source.read_mode == IMPUTED:
        for i in range(n):
            x[i] = x[i] if x[i] == x[i] else parameter
    elif source.read_mode == IS_MISSING:
        for i in range(n):
            x[i] = 0.0 if x[i] == x[i] else 1.0
    elif source.read_mode == EQUALS:
        for i in range(n):
            x[i] = 1.0 if x[i] == parameter else 0.0
    elif source.read_mode == CODE:
        for i in range(n):
            x[i] = x[i] if -1 <= x[i] < parameter and x[i] == <int>x[i] else NAN


cdef inline void apply_segments(const Source *source, double *x, Py_ssize_t n) noexcept nogil:
    """Apply the piecewise-linear function of `source` to `x` in place. NaN propagates."""
    cdef double[STRIP] total
    cdef double low, high, slope, term
    cdef Py_ssize_t i, segment
    if not source.n_segments:
        return
    for segment in range(source.n_segments):
        low = source.segments[segment].low
        high = source.segments[segment].high
        slope = source.segments[segment].slope
        for i in range(n):
            term = low if low > x[i] else x[i]
            term = slope * (high if high < term else term)
            total[i] = total[i] + term if segment else term
    for i in range(n):
        x[i] = total[i]


cdef inline bint store_standardized(const Source *source, const double *x, Py_ssize_t n, floating *out) noexcept nogil:
    """Write the standardised `x` to `out`, and return whether all results are finite."""
    cdef Py_ssize_t i
    cdef double center = source.center, scale = source.scale
    cdef floating has_non_finite = 0
    for i in range(n):
        out[i] = <floating>((x[i] - center) * scale)
    # x - x is 0 unless x is NaN or infinite. A floating-point select vectorises; a sum does not.
    for i in range(n):
        has_non_finite = 1 if out[i] - out[i] != 0 else has_non_finite
    return has_non_finite == 0


cdef class ColumnPacker:
    """Copies selected records of `columns` into tiles. It is thread-safe."""

    cdef Source *sources
    cdef Segment *segments
    cdef Py_ssize_t n_columns
    cdef int64_t n_records
    cdef object columns  # Keeps the arrays alive.

    def __cinit__(self, columns):
        self.columns = list(columns)
        self.n_columns = len(columns)
        self.n_records = min([len(column.source) for column in columns], default=2**62)
        self.sources = <Source *>PyMem_Malloc(max(self.n_columns, 1) * sizeof(Source))
        self.segments = <Segment *>PyMem_Malloc(sum([len(column.segments) for column in columns], 1) * sizeof(Segment))
        if self.sources == NULL or self.segments == NULL:
            raise MemoryError
        cdef Segment *segment = self.segments
        array = None
        for j, column in enumerate(self.columns):
            if column.source is not array:
                array = column.source
                address = array.__array_interface__["data"][0]
                dtype = array.dtype
                if dtype.kind not in "biuf":
                    raise TypeError(f"cannot pack values of type {dtype}")
                if array.ndim != 2:
                    raise ValueError(f"a column's source must be 2-D, not of shape {array.shape}")
            if not 0 <= column.column_index < array.shape[1]:
                raise IndexError(f"no column {column.column_index} in an array of shape {array.shape}")
            self.sources[j] = Source(
                <const char *><uintptr_t>(address + column.column_index * array.strides[1]),
                array.strides[0], dtype.itemsize, ord(dtype.kind), not dtype.isnative,
                column.read_mode, column.parameter, column.center, column.scale, segment, len(column.segments),
            )
            for low, high, slope in column.segments:
                segment[0] = Segment(low, high, slope)
                segment += 1

    def __dealloc__(self):
        PyMem_Free(self.sources)
        PyMem_Free(self.segments)

    def fill_tiles(self, const int64_t[:, ::1] records, floating[:, :, :] out, const int64_t[::1] tile_indices):
        """Write the records in row i of `records` to the tile out[tile_indices[i]], a row per column.

        Negative records are padding: they must come last in their row, and give zeros. Return
        the lowest record with an invalid value in each column, or -1 if there is none.
        """
        if (out.shape[1], out.shape[2], tile_indices.shape[0]) != (self.n_columns, records.shape[1], records.shape[0]):
            raise ValueError("the records, tile_indices and tiles do not match in shape")
        if out.shape[1] and out.shape[2] > 1 and out.strides[2] != sizeof(floating):
            raise ValueError("a tile's rows must be contiguous")
        invalid_records = np.full(self.n_columns, -1, np.int64)
        cdef int64_t[::1] first_invalid = invalid_records
        cdef double[STRIP] x
        cdef const int64_t *strip_records
        cdef floating *row
        cdef Py_ssize_t tile, strip, width, n, i, j
        cdef bint is_out_of_range = False
        with nogil:
            for tile in range(records.shape[0]):
                for strip in range((records.shape[1] + STRIP - 1) // STRIP):
                    strip_records = &records[tile, strip * STRIP]
                    width = min(<Py_ssize_t>STRIP, records.shape[1] - strip * STRIP)
                    n = width
                    while n and strip_records[n - 1] < 0:
                        n -= 1
                    is_out_of_range |= not 0 <= tile_indices[tile] < out.shape[0]
                    for i in range(n):
                        is_out_of_range |= <uint64_t>strip_records[i] >= <uint64_t>self.n_records
                    if is_out_of_range:
                        continue
                    for j in range(self.n_columns):
                        row = &out[tile_indices[tile], j, strip * STRIP]
                        gather_values(&self.sources[j], strip_records, n, x)
                        apply_read_mode(&self.sources[j], x, n)
                        apply_segments(&self.sources[j], x, n)
                        for i in range(n, width):
                            row[i] = 0
                        if store_standardized(&self.sources[j], x, n, row):
                            continue
                        # As an unsigned integer, the initial -1 exceeds every record.
                        for i in range(n):
                            if row[i] - row[i] != 0 and <uint64_t>strip_records[i] < <uint64_t>first_invalid[j]:
                                first_invalid[j] = strip_records[i]
        if is_out_of_range:
            raise IndexError("a record or a tile is out of range")
        return invalid_records

    def find_integer_ranges(self, int64_t begin, int64_t end, int limit):
        """Return the (2, n_columns) minima and maxima of the records from `begin` to `end` - 1.

        The values are read before standardisation. A column's range is (-inf, inf) unless all its
        values are integers of magnitude at most `limit`.
        """
        if not 0 <= begin <= end <= self.n_records:
            raise IndexError("a record is out of range")
        ranges_array = np.tile([[INFINITY], [-INFINITY]], self.n_columns)
        cdef double[:, ::1] ranges = ranges_array
        cdef double[STRIP] x
        cdef int64_t[STRIP] strip_records
        cdef Py_ssize_t n, i, j, n_integer_columns = self.n_columns
        cdef int low, high, truncated, has_non_integer
        with nogil:
            while begin < end and n_integer_columns:
                n = min(<int64_t>STRIP, end - begin)
                for i in range(n):
                    strip_records[i] = begin + i
                for j in range(self.n_columns):
                    if ranges[1, j] == INFINITY:
                        continue
                    gather_values(&self.sources[j], strip_records, n, x)
                    apply_read_mode(&self.sources[j], x, n)
                    apply_segments(&self.sources[j], x, n)
                    low = limit
                    high = -limit
                    has_non_integer = 0
                    for i in range(n):
                        truncated = <int>(x[i] if fabs(x[i]) <= limit else 0)
                        low = min(low, truncated)
                        high = max(high, truncated)
                        has_non_integer |= truncated != x[i]  # Branchless, so that the loop vectorises.
                    ranges[0, j] = -INFINITY if has_non_integer else min(ranges[0, j], low)
                    ranges[1, j] = INFINITY if has_non_integer else max(ranges[1, j], high)
                    if has_non_integer:
                        n_integer_columns -= 1
                begin += n
        return ranges_array
