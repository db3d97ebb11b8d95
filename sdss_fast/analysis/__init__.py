"""Policy values, treatment effects and cost curves, with confidence intervals."""

from .embedded import embedded_regimes
from .estimates import Diagnostics, Estimate, Gain
from .evaluation import cross_evaluate, evaluate

__all__ = ["Diagnostics", "Estimate", "Gain", "cross_evaluate", "embedded_regimes", "evaluate"]
