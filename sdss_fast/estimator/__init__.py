"""The estimators, which fit nuisance models, fit candidate policies and select one."""

from .qlearning import QLearning
from .sdss import SDSS

__all__ = ["SDSS", "QLearning"]
