"""Numba kernels that operate on caller-owned buffers and import only NumPy and Numba.

The names exported here can be called from Python or from your own `@njit` code.
"""

from .numba_api import g, pass_over, phi, phi_and_grad

__all__ = ["g", "pass_over", "phi", "phi_and_grad"]
