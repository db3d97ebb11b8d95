"""Gradient ascent with the user's optimizer settings, time limit and checkpoint applied."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..search import SearchResult
from ..search.run_context import RunContext
from ..search.schedules import SCHEDULES
from .settings import FitSettings


class AscentConfig(NamedTuple):
    """A learner's defaults for the `FitSettings` fields of the same names."""

    optimizer: str
    schedule: str
    step_size: Any
    n_steps: int
    batch_size: int | None = None
    weight_decay: Any = 0.0


def run_ascent(
    objective: Any,
    starts: Array,
    config: AscentConfig,
    name: str,
    settings: FitSettings,
    context: RunContext,
    checkpoint_key: str,
    **options: Any,
) -> SearchResult:
    """Maximize `objective` from the initial parameters `starts`.

    Args:
        config: Used for each field that is None in `settings`.
        name: The phase name in progress reports.
        checkpoint_key: The checkpoint's file name. A key must never change, or a checkpoint that
            a released version wrote is not found.
        options: Passed on to `maximize`.
    """
    for key, default in config._asdict().items():
        user_value = getattr(settings, key)
        options[key] = default if user_value is None else user_value
    schedule = SCHEDULES[options.pop("schedule")]
    if isinstance(options["step_size"], int | float | np.number):
        options["step_size"] = schedule(float(options["step_size"]))
    elif np.ndim(options["step_size"]):  # The length of an array of step sizes is the default.
        options["n_steps"] = settings.n_steps
    if settings.checkpoint is not None:
        # Each search has its own file. A fit is deterministic, so a rerun uses the same keys.
        Path(settings.checkpoint).mkdir(exist_ok=True)
        options["checkpoint"] = Path(settings.checkpoint, f"{checkpoint_key}.npz".replace(" ", "-"))

    return context.maximize(objective, starts, phase=name, random_state=settings.seed, **options)
