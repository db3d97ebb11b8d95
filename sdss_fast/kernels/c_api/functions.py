"""The entry points of the C API, which sdss.h documents.

Each validates its arguments, allocates its buffers and returns a status. Pointers are passed as
integer addresses. `type_tag` is a null pointer to the float type that the function is compiled for.
"""

import math
from typing import Any

import numpy as np
from numba import int64

from ...limits import MAX_TREATMENTS
from ..buffers import (
    count_accumulator_elements,
    count_range_scratch_elements,
    count_scratch_elements,
)
from ..compiler import compile_inline
from ..fused import evaluate_range
from ..plan import PRODUCT, SOFTMAX, PlanHeader
from ..scores import STAGE_ARRAYS_SIZE, StageArrays, evaluate_scores, fill_score_plan, get_plan_size
from ..simd.spans import make_span_at, read_struct
from ..status import BAD_ARGUMENT, BAD_DATA, FAILED, OK
from .libc import free, malloc
from .linear import (
    HANDLE_SIZE,
    LINEAR_ARRAYS_SIZE,
    LinearArrays,
    LinearHandle,
    get_item_size,
    pack_linear_records,
)


@compile_inline
def _has_valid_arguments(
    stages: int, n_stages: int, n_records: int, precision: int, surrogate_type: int, type_tag: Any
) -> bool:
    is_supported = precision == get_item_size(type_tag) and PRODUCT <= surrogate_type <= SOFTMAX
    return stages != 0 and n_stages > 0 and n_records > 0 and is_supported


@compile_inline
def _has_valid_treatments(arrays: Any) -> bool:
    return arrays.treatments != 0 and 1 <= arrays.n_treatments <= MAX_TREATMENTS


@compile_inline
def _is_valid_array(address: int, length: int) -> bool:
    """Check an array argument. NULL is valid if `length` is 0, as from malloc or std::vector."""
    return length == 0 or (length > 0 and address != 0)


def surrogate(
    stages: int,
    n_stages: int,
    n_records: int,
    precision: int,
    surrogate_type: int,
    value_address: int,
    type_tag: Any,
) -> int:
    """Implement sdss_surrogate."""
    if (
        not _has_valid_arguments(stages, n_stages, n_records, precision, surrogate_type, type_tag)
        or not value_address
    ):
        return BAD_ARGUMENT
    stage_table = make_span_at(stages, 0, n_stages * STAGE_ARRAYS_SIZE, np.int64)
    for t in range(n_stages):
        arrays = read_struct(StageArrays, stage_table + t * STAGE_ARRAYS_SIZE)
        if not (arrays.scores and arrays.gradients and _has_valid_treatments(arrays)):
            return BAD_ARGUMENT
    plan_address = malloc(8 * get_plan_size(n_stages))
    if not plan_address:
        return FAILED
    plan = make_span_at(plan_address, 0, get_plan_size(n_stages), np.int64)
    fill_score_plan(plan, stage_table, n_stages, surrogate_type)
    scratch_length = count_scratch_elements(read_struct(PlanHeader, plan))
    scratch_address = malloc(precision * scratch_length)
    status = int64(FAILED)  # The int64 casts avoid Numba specializations for literals.
    if scratch_address:
        scratch = make_span_at(scratch_address, 0, scratch_length, type_tag)
        status, total = evaluate_scores(
            stage_table, plan, int64(0), n_records, 1 / n_records, scratch
        )
        make_span_at(value_address, 0, 1, np.float64)[0] = total
    free(scratch_address)
    free(plan_address)
    return status


def linear_create(
    stages: int,
    n_stages: int,
    n_records: int,
    precision: int,
    surrogate_type: int,
    linear: int,
    message: int,
    message_size: int,
    type_tag: Any,
) -> int:
    """Implement sdss_linear_create."""
    if not linear:
        return BAD_ARGUMENT
    out = make_span_at(linear, 0, 1, np.int64)
    out[0] = 0
    if not _has_valid_arguments(stages, n_stages, n_records, precision, surrogate_type, type_tag):
        return BAD_ARGUMENT
    stage_table = make_span_at(stages, 0, n_stages * LINEAR_ARRAYS_SIZE, np.int64)
    for t in range(n_stages):
        arrays = read_struct(LinearArrays, stage_table + t * LINEAR_ARRAYS_SIZE)
        if not (
            _is_valid_array(arrays.features, arrays.n_features) and _has_valid_treatments(arrays)
        ):
            return BAD_ARGUMENT
    message_buffer = message, (message_size if message else 0)
    status, handle_address = pack_linear_records(
        stage_table, n_stages, n_records, surrogate_type, message_buffer, type_tag
    )
    out[0] = handle_address
    return status


def linear_pass(
    linear: int,
    theta: int,
    size: int,
    begin: int,
    end: int,
    value_address: int,
    gradient: int,
    type_tag: Any,
) -> int:
    """Implement sdss_linear_pass."""
    if not (
        linear
        and value_address
        and _is_valid_array(theta, size)
        and _is_valid_array(gradient, size)
    ):
        return BAD_ARGUMENT
    handle = read_struct(LinearHandle, make_span_at(linear, 0, HANDLE_SIZE, np.int64))
    plan = make_span_at(linear + 8 * HANDLE_SIZE, 0, handle.plan_size, np.int64)
    header = read_struct(PlanHeader, plan)
    if size != header.n_layer_parameters or not 0 <= begin <= end <= handle.n_records:
        return BAD_ARGUMENT
    accumulator_length = count_accumulator_elements(header)
    scratch_length = count_range_scratch_elements(header)
    workspace = malloc(8 * accumulator_length + handle.precision * scratch_length)
    if not workspace:
        return FAILED
    total = evaluate_range(
        plan,
        make_span_at(handle.tiles, 0, handle.tiles_size, type_tag),
        None,  # The C API has no lookup entries.
        handle.n_records,
        handle.weight_exponent,
        make_span_at(theta, 0, size, np.float64),
        begin,
        end,
        make_span_at(gradient, 0, size, np.float64),
        make_span_at(workspace, 0, accumulator_length, np.float64),
        make_span_at(workspace + 8 * accumulator_length, 0, scratch_length, type_tag),
    )
    make_span_at(value_address, 0, 1, np.float64)[0] = total
    free(workspace)
    return OK if math.isfinite(total) else BAD_DATA
