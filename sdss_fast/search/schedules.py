"""Step-size schedules. Step r, counted from 0, leads from point r to point r + 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array


@dataclass(frozen=True)
class Constant:
    """The step size `initial` at every step."""

    initial: float

    def compute_sizes(self, n_steps: int) -> Array:
        return np.full(n_steps, self.initial, np.float64)


@dataclass(frozen=True)
class InverseRoot(Constant):
    """The step size `initial / sqrt(r + 1)` at step r."""

    def compute_sizes(self, n_steps: int) -> Array:
        return self.initial / np.sqrt(np.arange(n_steps) + 1.0)


@dataclass(frozen=True)
class Cosine(Constant):
    """The step size `initial * (1 + cos(pi * r / n_steps)) / 2` at step r."""

    def compute_sizes(self, n_steps: int) -> Array:
        return self.initial * (1 + np.cos(np.linspace(0, np.pi, n_steps, endpoint=False))) / 2


@dataclass(frozen=True)
class OnPlateau(Constant):
    """A run's step size is multiplied by `factor` after every `patience` checks without progress."""

    factor: float = 0.5
    patience: int = 5

    def __post_init__(self) -> None:
        if not 0 < self.factor < 1 or self.patience < 1:
            raise ValueError(
                "OnPlateau needs a factor between 0 and 1 and a patience of at least 1"
            )


SCHEDULES = {
    "constant": Constant,
    "inverse_root": InverseRoot,
    "cosine": Cosine,
    "plateau": OnPlateau,
}
StepSize = float | Sequence[float] | Array | Constant | Callable[[int], float]
_DEFAULT_STEP_COUNT = 200


def resolve_step_sizes(step_size: StepSize, n_steps: int | None) -> Array:
    """Return the size of every step. If `n_steps` is None, a sequence's length sets their number."""
    if n_steps is not None and (not isinstance(n_steps, int | np.integer) or n_steps < 0):
        raise ValueError(f"n_steps must be a non-negative integer, not {n_steps!r}")
    step_count = _DEFAULT_STEP_COUNT if n_steps is None else n_steps
    if isinstance(step_size, Constant):
        sizes = step_size.compute_sizes(step_count)
    elif callable(step_size):
        sizes = np.array([step_size(step) for step in range(step_count)], np.float64)
    elif np.ndim(step_size) == 0:
        sizes = np.full(step_count, step_size, np.float64)
    else:
        sizes = np.array(step_size, np.float64)[:n_steps]
        if n_steps is not None and len(sizes) < n_steps:
            raise ValueError(f"step_size has {len(sizes)} entries for {n_steps} steps")
    if sizes.ndim != 1 or not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ValueError("step sizes must be finite numbers that are not negative")
    return sizes
