"""Public kernels for users' own Numba code. They run the same computation as `Objective`."""

from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic
from numpy.typing import NDArray

from .buffers import count_accumulator_elements, count_range_scratch_elements
from .compiler import compile_public
from .fused import evaluate_range
from .lookups import make_entry_spans
from .plan import PRODUCT, SOFTMAX, PlanHeader
from .prefetch import PREFETCH_STATE_SIZE
from .simd.exponentials import exp2
from .simd.instructions import allocate_stack_integers
from .simd.spans import keep_alive, read_struct, to_span
from .surrogate import compute_phi_and_derivatives, compute_sigmoid_terms, expand_score_gradient


@intrinsic
def _require_output_vector(typing_context: Any, array: Any) -> Any:
    """Raise TypingError at compile time unless `array` is a writable 1-D float array.

    A span would overrun, truncate or illegally write any other output.
    """
    is_vector = isinstance(array, types.Array) and array.ndim == 1
    if not (is_vector and array.mutable and isinstance(array.dtype, types.Float)):
        raise TypingError(f"the output must be a writable 1-D array of floats, not {array}")
    return types.none(array), lambda *_: None


@compile_public
def g(u: float) -> float:
    """Return the sigmoid 1 / (1 + exp(-2u))."""
    return compute_sigmoid_terms(float(u))[1]


@compile_public
def phi_and_grad(
    scores: NDArray[Any], treatment: int, out: NDArray[Any], softmax: bool = False
) -> float:
    """Return the surrogate phi of one record, and write its gradient in `scores` to `out`.

    phi is prod_{b != treatment} g(scores[treatment] - scores[b]), or softmax(2 * scores)[treatment]
    if `softmax` is true. `scores` and `out` both have length K.
    """
    _require_output_vector(out)
    n_treatments = len(scores)
    treatment_code = float(treatment)
    if len(out) != n_treatments or not 0 <= treatment < n_treatments:
        raise ValueError(
            "treatment must be in range(len(scores)), and len(out) must equal len(scores)"
        )
    for b in range(n_treatments):
        out[b] = scores[b]
    surrogate = SOFTMAX if softmax else PRODUCT
    prefetch_state = allocate_stack_integers(PREFETCH_STATE_SIZE)
    mantissa, exponent = compute_phi_and_derivatives(
        surrogate, out, n_treatments, treatment_code, prefetch_state
    )
    value = exp2(-exponent) / mantissa
    expand_score_gradient(out, n_treatments, treatment_code, value)
    return value


@compile_public
def phi(scores: NDArray[Any], treatment: int, softmax: bool = False) -> float:
    """Return the surrogate phi of one record, as `phi_and_grad` does, without the gradient."""
    return phi_and_grad(scores, treatment, np.empty(len(scores)), softmax)


@compile_public
def pass_over(
    packed: Any, theta: NDArray[np.float64], begin: int, end: int, gradient: NDArray[np.float64]
) -> float:
    """Run the fused pass over the records from `begin` up to `end`, on the calling thread.

    `packed` is `Objective(..., shuffle=False).packed`. Returns those records' contribution to J,
    and overwrites `gradient` with their contribution to its gradient, so that disjoint ranges sum
    to the total. `theta` and `gradient` are contiguous float64 arrays of the objective's size.
    """
    _require_output_vector(gradient)
    plan, tiles, offsets, values, n_records, weight_exponent = packed
    header = read_struct(PlanHeader, to_span(plan))
    if (
        theta.size != header.theta_size
        or len(gradient) != header.theta_size
        or not 0 <= begin <= end <= n_records
    ):
        raise ValueError(
            "theta and gradient must have the objective's size, "
            "and the record range must satisfy 0 <= begin <= end <= n_records"
        )
    accumulator = np.empty(count_accumulator_elements(header))
    scratch = np.empty(count_range_scratch_elements(header), tiles.dtype)
    value = evaluate_range(
        to_span(plan),
        to_span(tiles),
        make_entry_spans(offsets, values),
        n_records,
        weight_exponent,
        to_span(theta),
        np.int64(begin),
        np.int64(end),
        to_span(gradient),
        to_span(accumulator),
        to_span(scratch),
    )
    keep_alive((accumulator, scratch, theta, gradient, packed))
    return value
