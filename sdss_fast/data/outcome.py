"""The outcome of a study, with its direction, the costs charged against it, and its censoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arrays import Array
from ..columns import RowSelector, compute_in_batches
from ..io.errors import LocatedArray, SourceLocation, raise_for_invalid_rows
from .stage_data import Cost, StageData
from .survival import FollowUp

# The maximum number of sentinel outcomes, such as -99 and -98, that code reasons for dropout.
_MAX_DROPOUT_CODES = 5


@dataclass(frozen=True)
class Outcome:
    """The outcomes of n records. Every array has shape (n,).

    Attributes:
        name: The display name.
        higher_is_better: The outcome's direction.
        values: The outcomes in the user's units, net of `costs`; 0 where censored.
        costs: The costs charged against the outcome, summed over the stages, if any.
        censored_after: The number of the last stage before the record dropped out, or else 0.
        follow_up: For a survival outcome, its follow-up data. `values` is then invalid for censored
            records, and must be replaced by pseudo-outcomes before use.
        censored_outcome: For pseudo-outcomes, the survival outcome that they were computed from.
        censoring_weights: For pseudo-outcomes, 1[uncensored] / G, where G is the probability of
            remaining uncensored through all stages.
        cost_unit: The unit of the stages' costs, if it differs from the outcome's.
    """

    name: str
    higher_is_better: bool
    values: Array
    costs: Array | None = None
    censored_after: Array | None = None
    follow_up: FollowUp | None = None
    censored_outcome: "Outcome | None" = None
    censoring_weights: Array | None = None
    cost_unit: str | None = None

    @classmethod
    def from_measurements(
        cls,
        name: str,
        higher_is_better: bool,
        measurements: LocatedArray,
        stages: Sequence[StageData],
        dropout: Array | None,
        cost_unit: str | None,
    ) -> "Outcome":
        """Validate the (n,) `measurements`, and return them net of the costs of `stages`.

        Records in the (n,) `dropout` mask need no measurement. With a `cost_unit`, the costs are
        not subtracted.
        """
        if not isinstance(higher_is_better, bool | np.bool_):
            raise ValueError(f"higher_is_better must be true or false, not {higher_is_better!r}")
        if cost_unit is not None and not (isinstance(cost_unit, str) and cost_unit):
            raise ValueError(f"cost_unit must be a name, such as 'hours', not {cost_unit!r}")
        if cost_unit and not any(stage.cost for stage in stages):
            raise ValueError(f"cost_unit is {cost_unit!r}, but no stage has a cost")
        censored_after = None
        if dropout is not None:
            censored_after = _find_dropout_stages(stages, dropout, measurements.location)
        _validate_finite_outcomes(measurements, dropout)
        charges = [
            (1.0, stage.cost, stage.treatments) for stage in stages if stage.cost and not cost_unit
        ]
        outcome = cls(
            name=f"{name}, net of costs" if charges else name,
            higher_is_better=bool(higher_is_better),
            values=measurements.values,
            censored_after=censored_after,
            cost_unit=cost_unit,
        )
        if not charges and dropout is None and outcome.values.dtype == np.float64:
            return outcome
        # Even without charges, this converts to float64 and sets censored values to 0.
        return outcome.subtract_costs(charges)

    def subtract_costs(self, charges: Sequence[tuple[float, Cost, Array]]) -> "Outcome":
        """Return the outcome with its utility reduced by the sum of `charges`.

        A charge is (multiplier, cost, treatments), and amounts to the multiplier times the cost of
        the (n,) treatment codes.
        """

        def sum_charges(batch: slice) -> Any:
            return sum(
                multiplier * cost.compute_costs(treatments, batch)
                for multiplier, cost, treatments in charges
            )

        def compute_net_values(batch: slice) -> Array:
            net_values = self.values[batch] - self.sign * sum_charges(batch)
            if self.censored_after is None:
                return net_values
            return np.where(self.censored_after[batch], 0.0, net_values)

        def compute_total_costs(batch: slice) -> Array:
            return sum_charges(batch) + (0 if self.costs is None else self.costs[batch])

        costs = self.costs
        if charges:
            costs = compute_in_batches(self.values, np.float64, compute_total_costs)
        values = compute_in_batches(self.values, np.float64, compute_net_values)
        return replace(self, values=values, costs=costs)

    @property
    def sign(self) -> float:
        """The factor, 1 or -1, that converts `values` to utilities."""
        return 1.0 if self.higher_is_better else -1.0

    @property
    def utility(self) -> Array:
        """The values, signed so that higher is better. All learners maximise this."""
        return self.sign * self.values

    @property
    def gross_values(self) -> Array:
        """The values before costs."""
        return self.values if self.costs is None else self.values + self.sign * self.costs

    @property
    def is_observed(self) -> Array:
        """The mask of records that did not drop out."""
        if self.censored_after is None:
            return np.ones(len(self.values), bool)
        return self.censored_after == 0

    def is_censored_after(self, stage: int) -> Array:
        """Return the mask of records that dropped out right after decision number `stage`."""
        if self.censored_after is None:
            return np.zeros(len(self.values), bool)
        return self.censored_after == stage

    def select_rows(self, selector: RowSelector) -> "Outcome":
        censored_outcome = self.censored_outcome
        return replace(
            self,
            values=selector(self.values),
            costs=selector(self.costs),
            censored_after=selector(self.censored_after),
            follow_up=self.follow_up.select_rows(selector) if self.follow_up else None,
            censored_outcome=censored_outcome.select_rows(selector) if censored_outcome else None,
            censoring_weights=selector(self.censoring_weights),
        )

    def with_follow_up(self, follow_up: FollowUp) -> "Outcome":
        """Return a survival outcome whose values are those of `follow_up`, net of costs."""
        signed_costs = 0 if self.costs is None else self.sign * self.costs
        return replace(self, values=follow_up.values - signed_costs, follow_up=follow_up)


def _validate_finite_outcomes(measurements: LocatedArray, dropout: Array | None) -> None:
    """Raise if a record outside the `dropout` mask has a NaN or infinite measurement."""
    values = measurements.values

    def is_invalid(batch: slice) -> Array:
        is_not_finite = ~np.isfinite(values[batch])
        return is_not_finite if dropout is None else is_not_finite & ~dropout[batch]

    def describe_error(row: int) -> str:
        if np.isnan(values[row]):
            return "the outcome is empty (NaN)"
        return f"{values[row]} is not finite"

    raise_for_invalid_rows(
        measurements.location,
        len(values),
        is_invalid,
        describe_error,
        "If these people dropped out, declare that with `dropout`",
    )


def _find_dropout_stages(
    stages: Sequence[StageData], dropout: Array, location: SourceLocation
) -> Array:
    """Return the (n,) stage number of each dropout's last recorded decision; 0 for the others."""

    def find_last_stage(batch: slice) -> Array:
        stage_numbers = [(stage.codes[batch] >= 0) * stage.stage_number for stage in stages]
        return dropout[batch] * np.max(stage_numbers, axis=0)

    last_stages = compute_in_batches(dropout, np.int16, find_last_stage)
    validate_dropouts_treated(location, dropout, last_stages)
    return last_stages


def validate_dropouts_treated(location: SourceLocation, dropout: Array, treated: Array) -> None:
    """Raise if a record in the `dropout` mask had no decision, which `treated` marks with 0."""
    raise_for_invalid_rows(
        location,
        len(dropout),
        lambda batch: treated[batch] == 0,
        "there is neither a treatment nor an outcome",
        "Remove such rows",
        row_mask=dropout,
    )


def validate_dropout_outcomes(measurements: LocatedArray, dropout: Array) -> None:
    """Raise if the measurements in the `dropout` mask look like censoring times.

    Dropouts' measurements are ignored, which would be wrong for a time-to-event outcome. A few
    distinct values, at most one of them within the other records' range, pass as sentinel codes.
    """
    values = measurements.values
    dropout_values = values[dropout]
    distinct_values = np.unique(dropout_values[np.isfinite(dropout_values)])
    if len(distinct_values) < 2:
        return
    observed_values = values[~dropout]
    min_observed = observed_values.min(initial=np.inf)
    max_observed = observed_values.max(initial=-np.inf)
    is_in_range = (distinct_values >= min_observed) & (distinct_values <= max_observed)
    if is_in_range.sum() > 1 or len(distinct_values) > _MAX_DROPOUT_CODES:
        raise_for_invalid_rows(
            measurements.location,
            len(dropout),
            lambda batch: dropout[batch] & np.isfinite(values[batch]),
            "those marked as dropouts have outcomes, which vary",
            "These are probably censored times, which `dropout` would treat wrongly. Give them "
            "in a table, with Survival(time, event, horizon) as the outcome",
        )
