"""Intrinsics for 2^x and for mantissa/exponent extraction, on scalars and vectors."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .cpu import REGISTER_BITS
from .vectors import INT32, Vector, call_llvm, concatenate_vectors, get_common_type, shuffle_lanes

_ROUND_NEAREST_NO_EXCEPTION = INT32(8)
_CURRENT_ROUNDING = INT32(4)


class _FloatFormat:
    """The IEEE 754 layout of a float or float vector, and its LLVM float and integer types."""

    def __init__(self, context: Any, numba_type: Any) -> None:
        is_vector = isinstance(numba_type, Vector)
        info = np.finfo(str(numba_type.dtype if is_vector else numba_type))
        self.fraction_bits = int(info.nmant)
        self.bias = int(info.maxexp) - 1
        self.float_type = context.get_value_type(numba_type)
        self.integer_type = ir.IntType(info.bits)
        if is_vector:
            self.integer_type = ir.VectorType(self.integer_type, numba_type.lanes)
        # Adding this to a small float leaves the nearest integer in the lowest bits.
        self.rounding_constant = 1.5 * 2.0**self.fraction_bits


def _compute_exp2_coefficients(degree: int) -> list[float]:
    """Return a polynomial approximation of (2^r - 1) / r on [-1/2, 1/2], highest power first.

    This form makes 2^0 exactly 1. `degree` is that of the resulting polynomial for 2^r.
    """
    series = np.polynomial.Polynomial([math.log(2) ** k / math.factorial(k) for k in range(1, 20)])
    economised = series.convert(domain=[-0.5, 0.5], kind=np.polynomial.Chebyshev).truncate(degree)
    coefficients = economised.convert(kind=np.polynomial.Polynomial).coef
    return [float(coefficient) for coefficient in coefficients[::-1]]


def _emit_avx512_call(builder: Any, name: str, vectors: list[Any], *options: Any) -> Any:
    """Emit the AVX-512 instruction `name` once per register of the operands `vectors`."""
    vector_type = vectors[0].type
    is_float32 = vector_type.element == ir.FloatType()
    width = 16 if is_float32 else 8
    suffix = "ps" if is_float32 else "pd"
    function = f"llvm.x86.avx512.mask.{name}.{suffix}.512"
    all_lanes_mask = ir.IntType(width)(-1)
    results = []
    for start in range(0, vector_type.count, width):
        lanes = range(start, start + width)
        operands = [shuffle_lanes(builder, vector, vector, lanes) for vector in vectors]
        passthrough = operands[0]  # required by the signature, and unused with a full mask
        arguments = [*operands, *options, passthrough, all_lanes_mask, _CURRENT_ROUNDING]
        results.append(call_llvm(builder, function, passthrough.type, *arguments))
    return concatenate_vectors(builder, results)


@intrinsic
def exp2(typing_context: Any, x: Any) -> Any:
    """Return 2^x for x <= 127, accurate to a few ULPs, or 0 if the result is denormal."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float_format = _FloatFormat(context, signature.return_type)
        power = arguments[0]

        def emit_polynomial(fraction: Any) -> Any:
            """Emit 2^fraction for |fraction| <= 1/2, by Horner's rule."""
            degree = 5 if float_format.fraction_bits < 32 else 11
            leading_coefficient, *coefficients = _compute_exp2_coefficients(degree)
            series = float_format.float_type(leading_coefficient)
            for coefficient in *coefficients, 1.0:
                series = builder.fadd(
                    builder.fmul(series, fraction), float_format.float_type(coefficient)
                )
            return series

        # 2^x = 2^n 2^fraction, where n is the integer nearest to x.
        if REGISTER_BITS == 512 and isinstance(x, Vector):
            # AVX-512 has instructions for both the range reduction and the scaling by 2^n.
            fraction = _emit_avx512_call(builder, "reduce", [power], _ROUND_NEAREST_NO_EXCEPTION)
            return _emit_avx512_call(
                builder, "scalef", [emit_polynomial(fraction), builder.fsub(power, fraction)]
            )
        min_power = float_format.float_type(-float(float_format.bias))
        rounding_offset = float_format.float_type(
            float_format.rounding_constant + float_format.bias
        )
        power = builder.select(builder.fcmp_ordered(">", min_power, power), min_power, power)
        rounded = builder.fadd(power, rounding_offset)
        fraction = builder.fsub(power, builder.fsub(rounded, rounding_offset))
        # The low bits of `rounded` hold n + bias. Shifted into the exponent field, they are 2^n.
        scale_bits = builder.shl(
            builder.bitcast(rounded, float_format.integer_type),
            float_format.integer_type(float_format.fraction_bits),
        )
        return builder.fmul(
            emit_polynomial(fraction), builder.bitcast(scale_bits, float_format.float_type)
        )

    return get_common_type(x)(get_common_type(x)), emit


@intrinsic
def split_exponent(typing_context: Any, x: Any) -> Any:
    """Return (m, e) such that x = m 2^e and 1 <= m < 2, for a positive normal x."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float_format = _FloatFormat(context, signature.args[0])
        bits = builder.bitcast(arguments[0], float_format.integer_type)

        def combine_bits(number: float, low_bits: Any) -> Any:
            high_bits = builder.bitcast(float_format.float_type(number), float_format.integer_type)
            return builder.bitcast(builder.or_(low_bits, high_bits), float_format.float_type)

        fraction_field = builder.and_(
            bits, float_format.integer_type(2**float_format.fraction_bits - 1)
        )
        mantissa = combine_bits(1.0, fraction_field)
        exponent_field = builder.lshr(bits, float_format.integer_type(float_format.fraction_bits))
        biased_exponent = combine_bits(float_format.rounding_constant, exponent_field)
        exponent = builder.fsub(
            biased_exponent,
            float_format.float_type(float_format.rounding_constant + float_format.bias),
        )
        return context.make_tuple(builder, signature.return_type, [mantissa, exponent])

    return types.UniTuple(get_common_type(x), 2)(get_common_type(x)), emit
