"""Random cases for all compiled code, compared with NumPy. `python -m fuzz.kernels` runs them.

A check is a function of a random generator that raises on a mismatch. A case is a check and a seed.
"""
