"""Numba extensions: pointer and SIMD vector types, and intrinsics for CPU instructions.

Every `@intrinsic` follows Numba's protocol. It receives the *types* of its arguments and returns a
signature and an `emit` function, which receives their LLVM values and generates the code.
"""
