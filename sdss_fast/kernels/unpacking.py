"""Decoding of a tile's narrow rows and eligibility bits."""

from typing import Any

import numpy as np

from .compiler import compile_inline, compile_internal
from .plan import PlanHeader, StagePlan
from .prefetch import advance_prefetch
from .simd.cpu import TILE
from .simd.spans import (
    cast_span,
    get_lane_count,
    load_widened,
    read_struct,
    to_row_span,
    unpack_bits,
)
from .simd.vectors import where
from .surrogate import INELIGIBLE_SCORE

_ROWS_PER_PREFETCH = 8


@compile_inline
def get_widened_size(header: PlanHeader) -> int:
    """Return the element count of the widened rows that precede a tile's scratch space."""
    return (header.n_float16_rows + header.n_int16_rows + header.n_int8_rows) * TILE


@compile_inline
def _widen_integers(out: Any, narrow: Any, n_rows: int, affine: Any) -> None:
    """Write `n_rows` rows of `narrow` * scale + shift to `out`, with the pairs in `affine`."""
    for row in range(n_rows):
        scale = affine[2 * row]
        shift = affine[2 * row + 1]
        for lane in range(0, TILE, get_lane_count(out)):
            to_row_span(out + lane)[row] = (
                load_widened(narrow + (row * TILE + lane), out) * scale + shift
            )


@compile_internal
def widen_tile(plan: Any, tile: Any, scratch: Any, prefetch_state: Any) -> None:
    """Convert the narrow rows of `tile` to the compute dtype, in the rows before `scratch`."""
    header = read_struct(PlanHeader, plan)
    out = scratch + -get_widened_size(header)
    float16_rows = cast_span(cast_span(tile, np.int8) + header.narrow_byte_offset, np.uint16)
    for row in range(header.n_float16_rows):
        if row % _ROWS_PER_PREFETCH == 0:
            advance_prefetch(prefetch_state)
        for lane in range(0, TILE, get_lane_count(out)):
            to_row_span(out + lane)[row] = load_widened(float16_rows + (row * TILE + lane), out)
    n_int16_rows = header.n_int16_rows
    affine = cast_span(plan + header.affine_offset, np.float64)
    out = out + header.n_float16_rows * TILE
    int16_rows = cast_span(float16_rows + header.n_float16_rows * TILE, np.int16)
    _widen_integers(out, int16_rows, n_int16_rows, affine)
    int8_rows = cast_span(int16_rows + n_int16_rows * TILE, np.int8)
    _widen_integers(
        out + n_int16_rows * TILE, int8_rows, header.n_int8_rows, affine + 2 * n_int16_rows
    )


@compile_inline
def mask_ineligible_scores(stage: StagePlan, tile: Any, scratch: Any) -> None:
    """Set the scores of ineligible treatments in `scratch` to INELIGIBLE_SCORE."""
    eligibility_bits = cast_span(tile, np.int64) + stage.eligible_row
    for lane in range(0, TILE, get_lane_count(scratch)):
        scores = to_row_span(scratch + lane) + stage.score_row
        for b in range(stage.n_scores):
            is_eligible = unpack_bits(eligibility_bits[b] >> lane, scratch)
            # Adding 0.0 prevents a masked store, which is very slow on AMD CPUs.
            scores[b] = where(is_eligible, scores[b] + 0.0, INELIGIBLE_SCORE)
