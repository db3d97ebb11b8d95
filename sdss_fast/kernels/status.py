"""Status codes that kernels return instead of raising. They match sdss.h.

A compiled callback that raises returns 0 to its C caller, so 0 must not mean success.
"""

FAILED, OK, BAD_ARGUMENT, BAD_DATA = range(4)
