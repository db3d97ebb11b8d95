"""`Stage`: the specification of the table columns that describe one decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from .conditions import Condition, get_condition_columns

MISSING_FEATURES_MESSAGE = (
    "`candidates` needs `treatment_features`. For treatments without features, use `eligible`"
)


def normalize_column_names(names: str | Sequence[str], parameter: str) -> tuple[str, ...]:
    """Return one or several column `names` as a tuple without duplicates.

    `parameter` is the name of the argument, for the error message.
    """
    name_list = [names] if isinstance(names, str) or not np.iterable(names) else list(names)
    if not all(name and isinstance(name, str) for name in name_list):
        raise ValueError(f"{parameter} must be column names, not {names!r}")
    return tuple(dict.fromkeys(name_list))


class _FactorialColumnName(str):
    """The name, such as "a x b", of the treatment column that combines the columns `factors`."""

    factors: tuple[str, ...]

    def __new__(cls, factors: tuple[str, ...]) -> "_FactorialColumnName":
        name = super().__new__(cls, " x ".join(factors))
        name.factors = factors
        return name

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.factors,)


@dataclass(frozen=True)
class Stage:
    """The columns of one decision.

    Args:
        treatment: The column of the treatment given. With several, as in a factorial trial, the
            treatments are their combinations, with labels such as "aspirin=yes, heparin=no".
        covariates: The columns that the rule may use. All must be known before the decision.
        propensity: The probability of the treatment given: a column, a number, or a mapping from
            treatments to numbers or to columns. If None, it is estimated.
        when: Who had this decision: a yes/no column, or {column: value or list of values}.
        adjust_for: Confounders that the models may use and the rule may not.
        eligible: {treatment: condition like `when`}. Everyone is eligible for other treatments.
        cost: A mapping from treatments to prices, which are numbers or columns; or a column of
            observed costs. It is in the outcome's units, unless the study has a `cost_unit`.
        optional: Whether a missing treatment means that there was no decision, as for late entrants.
        treatment_features: A table, or its path, with a row for each treatment: its label, and then
            its features. All treatments then share the score weights, so new ones can be scored.
        candidates: With `treatment_features`, a column of lists of the treatments available to each
            record. By default, all are available.
        time: With a `Survival` outcome, when the decision was made: a column, or a number. The first
            stage's is 0 by default.
    """

    treatment: Any
    covariates: Sequence[str] = ()
    propensity: str | float | Mapping[Any, float | str] | None = None
    when: Condition | None = None
    adjust_for: Sequence[str] = ()
    eligible: Mapping[Any, Condition] | None = None
    cost: str | Mapping[Any, float | str] | None = None
    optional: bool = False
    treatment_features: Any = field(default=None, repr=False, compare=False)
    candidates: str | None = None
    time: str | float | None = None

    def __post_init__(self) -> None:
        # The dataclass is frozen, so normalised fields are set through object.__setattr__.
        if isinstance(self.treatment, list | tuple) and self.treatment:
            names = normalize_column_names(self.treatment, "treatment")
            treatment = _FactorialColumnName(names) if len(names) > 1 else names[0]
            object.__setattr__(self, "treatment", treatment)
        for parameter in "covariates", "adjust_for":
            names = normalize_column_names(getattr(self, parameter), parameter)
            object.__setattr__(self, parameter, names)
        self._validate_arguments()

    def _validate_arguments(self) -> None:
        expected_types: dict[str, tuple[Any, str]] = {
            "treatment": (str, "a column name"),
            "when": (str | Mapping | None, "a column name or {column: value}"),
            "eligible": (Mapping | None, "{treatment: condition}"),
            "cost": (str | Mapping | None, "a column name or {treatment: number or column}"),
            "propensity": (
                str | Real | Mapping | None,
                "a column name, a number or {treatment: number}",
            ),
            "time": (str | Real | None, "a column name or a number"),
            "optional": (bool, "true or false"),
            "candidates": (str | None, "a column name"),
        }
        for parameter, (types, description) in expected_types.items():
            value = getattr(self, parameter)
            if not isinstance(value, types) or value == "":
                raise ValueError(f"{parameter} must be {description}, not {value!r}")
        conditions = (self.eligible or {}).values()
        if not all(condition and isinstance(condition, str | Mapping) for condition in conditions):
            raise ValueError("each condition of eligible must be a column name or {column: value}")
        if "" in self.numeric_columns:
            raise ValueError("each entry of propensity and cost must be a number or a column name")
        if self.candidates and self.treatment_features is None:
            raise ValueError(MISSING_FEATURES_MESSAGE)

    @property
    def factors(self) -> tuple[str, ...]:
        """The columns that a factorial treatment combines; empty for a single treatment column."""
        return getattr(self.treatment, "factors", ())

    @property
    def time_columns(self) -> list[str]:
        """The column that `time` names, if any."""
        return [self.time] if isinstance(self.time, str) else []

    @property
    def condition_columns(self) -> list[str]:
        """The columns that `when` and `eligible` name."""
        return get_condition_columns(self.when, *(self.eligible or {}).values())

    @property
    def numeric_columns(self) -> list[str]:
        """The columns that `propensity`, `cost` and `time` name."""
        names = []
        for argument in (self.propensity, self.cost, self.time):
            entries = argument.values() if isinstance(argument, Mapping) else [argument]
            names += [entry for entry in entries if isinstance(entry, str)]
        return names
