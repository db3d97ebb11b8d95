"""Parsing and validation of user-supplied treatment costs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..checks import validate_length
from ..columns import sample_rows, to_numeric_array
from ..io.errors import LocatedArray, raise_for_invalid_rows
from .labels import map_labels_to_codes
from .stage_data import Cost, StageData

_SAMPLE_SIZE = 20_000
_MAX_FEATURES = 32
_MAX_Z = 4.0  # Large, because about fifty moments are tested at once.
_MAX_CORRELATION = 0.1  # Below this, the treatment explains under 1% of the cost's variance.
_MIN_RECORDS = 20  # With fewer rows, a cost can equal a covariate by coincidence.


def attach_cost(
    stage: StageData, cost_input: LocatedArray, discounts: Array | None = None
) -> StageData:
    """Return `stage` with its validated `Cost`, or unchanged if `cost_input.values` is None.

    Args:
        stage: The stage whose treatments incur the cost.
        cost_input: The (n,) observed costs, or a mapping from treatment labels to prices. A price
            is a number or an (n,) column.
        discounts: The (n,) discount factors, if any.
    """
    if cost_input.values is None:
        return stage
    codes = stage.treatments
    name = cost_input.location.name
    prices = np.zeros(len(stage.labels) + 1)
    row_prices = {}
    observed_costs = None
    if isinstance(cost_input.values, Mapping):
        for code, entry in map_labels_to_codes(cost_input.values, stage.labels, name).items():
            price = to_numeric_array(entry, name)
            if price.ndim:
                validate_length(price, len(codes), name)
                row_prices[code] = price.reshape(len(codes))
            else:
                prices[code] = price
    else:
        observed_costs = cost_input.values
    cost = Cost(prices, row_prices, observed_costs, discounts)
    raise_for_invalid_rows(
        cost_input.location,
        len(codes),
        lambda batch: ~np.isfinite(cost.compute_costs(codes, batch)),
        "the cost is empty or not finite",
    )
    if observed_costs is not None and _is_treatment_independent(stage, observed_costs):
        raise ValueError(
            f"{name}: the treatment does not affect this cost, so it looks like a price, and not like "
            "what was paid. Give it as {treatment: column} for each treatment that it applies to"
        )
    return replace(stage, cost=cost)


def _is_treatment_independent(stage: StageData, observed_costs: Array) -> bool:
    """Return whether non-constant `observed_costs` are evidently unaffected by the treatment.

    That is the case if they equal a history column, and so were known before the decision. It is
    also the case if both of these hold:

    - The cost, its square and its products with the features have equal means in all treatment
      arms, by a chi-square test of each moment.
    - The correlation of cost and arm, plus two standard errors, is below `_MAX_CORRELATION`.
    """
    rows = sample_rows(len(observed_costs), _SAMPLE_SIZE, 0)
    rows = rows[stage.treatments[rows] >= 0]
    arms, arm_indices = np.unique(stage.treatments[rows], return_inverse=True)
    costs = observed_costs[rows]
    if len(arms) < 2 or len(rows) < _MIN_RECORDS or costs.min() == costs.max():
        return False
    n_features = min(stage.history.shape[1], _MAX_FEATURES)
    x = stage.history.select_columns(range(n_features)).read_dense(rows)
    if (x == costs[:, None]).all(axis=0).any():
        return True

    centered_costs = costs - costs.mean(dtype=np.float64)
    moments = centered_costs * np.c_[np.ones(len(rows)), centered_costs, x - x.mean(axis=0)].T
    moments = moments[moments.std(axis=1) > 0]
    arm_sums = np.array([np.bincount(arm_indices, moment - moment.mean()) for moment in moments])
    dof = len(arms) - 1
    chi_square = (arm_sums**2 / np.bincount(arm_indices)).sum(axis=1) / moments.var(axis=1)
    reduced_chi_square = chi_square / dof
    # The cube root of a reduced chi-square statistic is nearly normal (Wilson and Hilferty).
    z_scores = (np.cbrt(reduced_chi_square) - 1 + 2 / (9 * dof)) / np.sqrt(2 / (9 * dof))
    correlation_bound = (np.sqrt(reduced_chi_square[0] * dof) + 2) / np.sqrt(len(rows))
    return bool(z_scores.max() < _MAX_Z and correlation_bound < _MAX_CORRELATION)
