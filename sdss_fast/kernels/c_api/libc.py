"""Bindings to the C library functions that the C API uses. Pointers are integer addresses."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..compiler import compile_inline

malloc = types.ExternalFunction("malloc", types.int64(types.int64))
realloc = types.ExternalFunction("realloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.none(types.int64))
_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_IS_LINUX = sys.platform == "linux"
_MADV_HUGEPAGE = 14
_PAGE_BYTES = 2**16


def _advise_huge_pages(address: int, size: int) -> None:
    """Advise Linux to back `size` bytes at `address` with huge pages, as NumPy does."""
    if size > 2 * _PAGE_BYTES:
        aligned_address = (address // _PAGE_BYTES + 1) * _PAGE_BYTES
        _madvise(aligned_address, size - _PAGE_BYTES, _MADV_HUGEPAGE)


advise_huge_pages = compile_inline(_advise_huge_pages if _IS_LINUX else lambda address, size: None)


@intrinsic(prefer_literal=True)
def write_message(typing_context: Any, message_buffer: Any, template: Any, values: Any) -> Any:
    """Format `values`, a tuple of int64 and float64, with `snprintf`.

    `message_buffer` is (address, size), where the size may be 0. `template` must be a string
    literal.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, size = cgutils.unpack_tuple(builder, arguments[0])
        buffer = builder.inttoptr(address, ir.IntType(8).as_pointer())
        format_arguments = cgutils.unpack_tuple(builder, arguments[2])
        cgutils.snprintf(builder, buffer, size, template.literal_value, *format_arguments)

    if not isinstance(template, types.StringLiteral):
        return None
    return types.none(message_buffer, template, values), emit
