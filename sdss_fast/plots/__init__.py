"""Matplotlib plots of searches, estimates, rules and weights. Requires the `plots` extra.

Each function draws on `ax` (or `axes`), creates a figure if that is None, and returns the axes.
"""

from .diagnostics import overlap, traces
from .estimates import cost_curve, gains, survival, values
from .rules import regions, tree

__all__ = ["cost_curve", "gains", "overlap", "regions", "survival", "traces", "tree", "values"]
