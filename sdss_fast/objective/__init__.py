"""Objective functions: they pack records into tiles and run the kernels over them on threads."""

from .distributed import DistributedObjective
from .objective import Objective
from .scores import surrogate_value_and_grad

__all__ = ["DistributedObjective", "Objective", "surrogate_value_and_grad"]
