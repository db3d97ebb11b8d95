"""Time-to-event outcomes: their specification, and each person's follow-up data."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import numpy as np

from ..arrays import Array
from ..checks import validate_option
from ..columns import RowSelector
from .conditions import Condition, get_condition_columns

MIN_UNCENSORED_PROBABILITY = 0.05
"""The minimum probability of being uncensored at the horizon.

Below it, the censoring weights of a few people would dominate every estimate.
"""


@dataclass(frozen=True)
class Survival:
    """A time-to-event outcome T, which may be right-censored.

    Args:
        time: The column of the time from entry to the event, or to the end of follow-up.
        event: Whether the event occurred at that time: a yes/no column, or
            {column: value or list of values}.
        horizon: The time after which follow-up is ignored, in the unit of `time`.
        estimand: "rmst", the restricted mean min(T, horizon); or "probability", that T > horizon.
    """

    time: str
    event: Condition
    horizon: float
    estimand: Literal["rmst", "probability"] = "rmst"

    def __post_init__(self) -> None:
        validate_option({"rmst": 0, "probability": 1}, self.estimand, "estimand")
        are_names = isinstance(self.time, str) and isinstance(self.event, str | dict)
        if not (are_names and self.time and self.event):
            raise ValueError("Survival needs the names of its time and event columns")
        is_number = isinstance(self.horizon, Real) and not isinstance(self.horizon, bool)
        if not is_number or not 0 < self.horizon < math.inf:
            raise ValueError(f"horizon must be a time above 0, not {self.horizon!r}")

    @property
    def columns(self) -> list[str]:
        """The names of the time and event columns."""
        return [self.time, *get_condition_columns(self.event)]

    @property
    def name(self) -> str:
        """The outcome's display name."""
        if self.estimand == "rmst":
            return f"{self.time} restricted to {self.horizon:g}"
        return f"chance of no event by {self.time} = {self.horizon:g}"


@dataclass(frozen=True)
class FollowUp:
    """The follow-up data of a `Survival` outcome, with one row per person.

    Attributes:
        survival: The outcome's specification.
        time: The (n,) times of the event or of censoring.
        event: The (n,) mask of people whose follow-up ended in the event.
        stage_start_times: The (n, stages) times at which each stage was reached; NaN if it was not.
        censored_at_stage: The (n,) number of the stage at whose decision time the person was
            censored, before receiving a treatment; otherwise 0.
    """

    survival: Survival
    time: Array
    event: Array
    stage_start_times: Array
    censored_at_stage: Array

    @property
    def restricted_times(self) -> Array:
        """The (n,) values of min(time, horizon)."""
        return np.minimum(self.time, self.survival.horizon)

    @property
    def is_complete(self) -> Array:
        """The (n,) mask of uncensored outcomes. At a tie, the event precedes censoring."""
        return (self.event | (self.time >= self.survival.horizon)) & (self.censored_at_stage == 0)

    @property
    def values(self) -> Array:
        """The (n,) outcomes for the estimand, which are valid only where `is_complete`."""
        if self.survival.estimand == "rmst":
            return self.restricted_times
        horizon = self.survival.horizon
        has_event_at_horizon = self.event & (self.time == horizon)
        return ((self.time >= horizon) & ~has_event_at_horizon).astype(np.float64)

    def select_rows(self, selector: RowSelector) -> "FollowUp":
        return FollowUp(
            survival=self.survival,
            time=selector(self.time),
            event=selector(self.event),
            stage_start_times=selector(self.stage_start_times),
            censored_at_stage=selector(self.censored_at_stage),
        )

    def with_probability_horizon(self, horizon: float) -> "FollowUp":
        """Return the follow-up for the estimand P(T > `horizon`).

        `horizon` must not exceed the current one. Stages that start at or after it are dropped.
        """
        is_before_horizon = self.stage_start_times < horizon
        rows = np.arange(len(self.time))
        is_censored_before_horizon = is_before_horizon[rows, self.censored_at_stage - 1]
        return FollowUp(
            survival=replace(self.survival, horizon=horizon, estimand="probability"),
            time=self.time,
            event=self.event,
            stage_start_times=np.where(is_before_horizon, self.stage_start_times, np.nan),
            censored_at_stage=self.censored_at_stage * is_censored_before_horizon,
        )

    def compute_max_horizon(self) -> float:
        """Return the first time at which P(uncensored) is below `MIN_UNCENSORED_PROBABILITY`.

        The probability is the Kaplan-Meier estimate for censoring. The result is inf if it never
        falls that low.
        """
        times, censored_counts = np.unique(self.time[~self.event], return_counts=True)
        later_counts = len(self.time) - np.searchsorted(np.sort(self.time), times, "right")
        at_risk_counts = later_counts + censored_counts
        uncensored_probability = np.cumprod(1 - censored_counts / at_risk_counts)
        unsupported_times = times[uncensored_probability < MIN_UNCENSORED_PROBABILITY]
        return float(unsupported_times[0]) if len(unsupported_times) else math.inf
