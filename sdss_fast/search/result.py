"""The result, trace and progress records of a search."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..arrays import Array

StopReason = Literal["n_steps", "stalled", "time_limit", "callback", "interrupted"]


class Trace(NamedTuple):
    """J at each check. The values have a row for each start and a column for each of `steps`."""

    steps: Array
    values: Array
    log2_values: Array  # Still informative where J underflows; NaN where it is negative.


class Progress(NamedTuple):
    """The callback's argument at each check: the current theta and value of every run."""

    step: int
    n_steps: int
    thetas: Array
    values: Array


@dataclass(frozen=True)
class SearchResult:
    """The best point visited, which start reached it, and at which step (0 is the start itself)."""

    theta: Array = field(repr=False)
    value: float
    start: int
    step: int
    stop_reason: StopReason
    n_reinitializations: int
    trace: Trace = field(repr=False)
    best_thetas: Array = field(repr=False)  # the best point of each start
    last_thetas: Array = field(repr=False)


class SearchInterrupted(KeyboardInterrupt):
    """Raised on Ctrl-C during a search. `result` holds the best point so far."""

    def __init__(self, result: SearchResult) -> None:
        super().__init__("the best point so far is in this exception's .result")
        self.result = result
