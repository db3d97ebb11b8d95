"""Simulated studies whose optimal regimes are known.

>>> study = SCENARIOS["rule-2x3-5k"]
>>> data = study.sample(seed=0)
>>> round(study.regret("optimal"), 3)
0.0
"""

from .scenarios import SCENARIOS, Scenario

__all__ = ["SCENARIOS", "Scenario"]
