"""Multi-start gradient ascent on any objective, with step-size schedules and checkpoints."""

from .driver import EXCLUSION_LASSO_STRENGTH, maximize
from .result import Progress, SearchInterrupted, SearchResult, Trace

__all__ = [
    "EXCLUSION_LASSO_STRENGTH",
    "Progress",
    "SearchInterrupted",
    "SearchResult",
    "Trace",
    "maximize",
]
