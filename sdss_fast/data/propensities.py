"""Parsing and validation of user-supplied propensities."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array
from ..checks import validate_length
from ..columns import (
    CandidateLists,
    compute_in_batches,
    count_codes,
    iter_batches,
    to_numeric_array,
)
from ..io.errors import SourceLocation, raise_for_invalid_rows
from .labels import map_labels_to_codes

_SUM_TOLERANCE = 0.02  # allows for probabilities that are rounded to two digits
_MAX_DEVIANCE = 36.0  # about six standard errors
_RELATIVE_TOLERANCE = 0.05


def reorder_columns_by_label(frame: Any, labels: Array, name: str) -> Any:
    """Return the columns of `frame` in the order of `labels`, if they are named after treatments.

    Any other input is returned unchanged, to be matched by position. `name` prefixes errors.
    """
    column_names = list(getattr(frame, "column_names", None) or getattr(frame, "columns", ()))
    if not column_names:
        return frame
    name_by_code = map_labels_to_codes(
        dict(zip(column_names, column_names, strict=True)), labels, "", strict=False
    )
    if len(name_by_code) == len(labels):
        codes = range(len(labels))
        return np.column_stack([np.asarray(frame[name_by_code[code]]) for code in codes])
    if any(isinstance(column_name, str) for column_name in name_by_code.values()):
        missing_label = next(
            label for code, label in enumerate(labels.tolist()) if code not in name_by_code
        )
        raise ValueError(
            f"{name}: some columns are named after treatments, but none after {missing_label!r}"
        )
    return frame


def select_treatment_columns(matrix: Array, labels: Array, name: str) -> Array:
    """Return the columns of the (n, K) `matrix` that correspond to `labels`.

    Integer labels may be any subset of 0 to K - 1, since not every treatment need occur.
    """
    if matrix.ndim == 2:
        if matrix.shape[1] == len(labels):
            return matrix
        if labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < matrix.shape[1]:
            return compute_in_batches(
                matrix, matrix.dtype, lambda batch: matrix[batch][:, labels], (len(labels),)
            )
    raise ValueError(
        f"{name}: expected a column for each of the {len(labels)} treatments, not shape {matrix.shape}"
    )


def parse_treatment_propensities(
    values: Any, location: SourceLocation, labels: Array, codes: Array, eligible: Array | None
) -> tuple[Array, Array | None]:
    """Return the propensity of each row's observed treatment, and any constant propensities.

    Args:
        values: A number, an (n,) or (n, K) array, a data frame, or a mapping from treatment labels
            to numbers or (n,) columns.
        location: The source of `values`, for error messages.
        labels: The (K,) treatment labels.
        codes: The (n,) indices into `labels`; -1 for a row without a decision.
        eligible: The (n, K) eligibility mask, if any.

    Returns:
        The (n,) propensities, which are 1 for rows without a decision or with a single eligible
        treatment; and the (K,) propensity of each treatment if it is constant, or else None.
    """
    n_rows = len(codes)
    array, constants = _parse_propensity_values(values, location, labels, codes, eligible)
    if array is not None and array.ndim > 1:
        array = select_treatment_columns(array, labels, location.name)
        _validate_row_sums(array, codes, location)
    if constants is not None and eligible is None and np.ptp(constants) == 0 and codes.min() >= 0:
        return np.broadcast_to(constants[0], n_rows), constants

    def gather_propensities(batch: slice) -> Array:
        batch_codes = codes[batch]
        if array is None:
            assert constants is not None
            probabilities = constants.take(batch_codes)
            if eligible is not None and isinstance(values, Mapping):
                # Renormalise over the eligible treatments of each row.
                probabilities /= np.maximum(eligible[batch] @ constants, probabilities)
        elif array.ndim == 1:
            probabilities = array[batch]
        else:
            probabilities = np.take_along_axis(array[batch], batch_codes[:, None], axis=1)[:, 0]
        has_no_choice = batch_codes < 0
        if eligible is not None:
            has_no_choice |= eligible[batch].sum(axis=1) == 1
        return np.where(has_no_choice, 1.0, probabilities)

    propensities = compute_in_batches(codes, np.float64, gather_propensities)
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda batch: ~((propensities[batch] > 0) & (propensities[batch] <= 1)),
        lambda row: f"{propensities[row]:g} is not a probability in (0, 1]",
    )
    # Comparing the first and last rows usually avoids the two passes over the array.
    if (
        constants is None
        and eligible is None
        and len(labels) > 1
        and propensities[0] == propensities[-1] == propensities.min() == propensities.max()
    ):
        constants = np.full(len(labels), propensities[0])
    return propensities, constants


def _parse_propensity_values(
    values: Any, location: SourceLocation, labels: Array, codes: Array, eligible: Array | None
) -> tuple[Array | None, Array | None]:
    """Return `values` as (an array with n rows, None) or as (None, the (K,) constants)."""
    n_rows = len(codes)
    if isinstance(values, Mapping):
        columns = _parse_mapping_entries(values, location, labels, n_rows)
        if not any(column.ndim for column in columns):
            constants = np.array(columns, np.float64)
            _validate_constant_propensities(constants, location, sums_to_one=eligible is None)
            return None, constants
        return _stack_columns(columns, codes), None
    array = to_numeric_array(reorder_columns_by_label(values, labels, location.name), location.name)
    if array.ndim:
        validate_length(array, n_rows, location.name)
        return array, None
    constants = np.full(len(labels), float(array))
    _validate_constant_propensities(constants, location, sums_to_one=False)
    return None, constants


def _parse_mapping_entries(
    mapping: Mapping[Any, Any], location: SourceLocation, labels: Array, n_rows: int
) -> list[Array]:
    """Return the entry of `mapping` for each of `labels`, as a scalar or a column of `n_rows`."""
    entries = map_labels_to_codes(mapping, labels, location.name, strict=False)
    missing_codes = set(range(len(labels))) - set(entries)
    if missing_codes:
        label = labels.tolist()[next(iter(missing_codes))]
        raise ValueError(f"{location.name}: there is no entry for the treatment {label!r}")
    columns = [to_numeric_array(entries[code], location.name) for code in range(len(labels))]
    for label, column in zip(labels.tolist(), columns, strict=True):
        if column.shape not in ((), (1,), (n_rows,)):
            raise ValueError(
                f"{location.name}: the entry for the treatment {label!r} must be a number or a "
                f"column of {n_rows} rows, not shape {column.shape}"
            )
    return columns


def _stack_columns(columns: list[Array], codes: Array) -> Array:
    """Return scalars and (n,) `columns` as an (n, K) array, memory-mapped if `codes` is."""
    broadcast_columns = [np.broadcast_to(column, len(codes)) for column in columns]
    return compute_in_batches(
        codes,
        np.float64,
        lambda batch: np.stack([column[batch] for column in broadcast_columns], 1),
        (len(columns),),
    )


def _validate_row_sums(matrix: Array, codes: Array, location: SourceLocation) -> None:
    """Raise if a row of the (n, K) `matrix` that has a decision sums to more than 1."""
    max_sum = 1 + _SUM_TOLERANCE + 0.001 * matrix.shape[1]
    raise_for_invalid_rows(
        location,
        len(codes),
        lambda batch: (matrix[batch].sum(axis=1) > max_sum) & (codes[batch] >= 0),
        lambda row: f"the treatments' probabilities add up to {matrix[row].sum():.4g}, not 1",
    )


def _validate_constant_propensities(
    constants: Array, location: SourceLocation, sums_to_one: bool
) -> None:
    """Raise if any of `constants` is outside (0, 1] or, with `sums_to_one`, their sum exceeds 1."""
    invalid = constants[~((constants > 0) & (constants <= 1))]
    if len(invalid):
        raise ValueError(f"{location.name}: {invalid[0]:g} is not a probability in (0, 1]")
    if sums_to_one and constants.sum() > 1 + _SUM_TOLERANCE:
        raise ValueError(
            f"{location.name}: the probabilities add up to {constants.sum():.4g}, not 1"
        )


def parse_candidate_propensities(
    values: Any, location: SourceLocation, lists: CandidateLists, codes: Array
) -> Array:
    """Return the (n,) propensities of the observed treatments, where rows have candidate `lists`.

    `codes`, and the columns of a 2-D `values`, refer to positions in each row's list. The
    propensity is 1 for a row with fewer than two candidates.
    """
    if isinstance(values, Mapping):
        raise ValueError(
            f"{location.name}: with `candidates`, give each record's probability of the treatment that it got"
        )
    array = to_numeric_array(values, location.name)
    if array.ndim == 2 and array.shape[1] == lists.width > lists.max_length:
        raise ValueError(
            f"{location.name}: expected a column for each position in the lists, not for each treatment"
        )
    propensities, constants = parse_treatment_propensities(
        array, location, np.arange(lists.max_length), codes, eligible=None
    )
    if constants is not None:
        raise_for_invalid_rows(
            location,
            len(codes),
            lambda batch: (
                (lists.count_entries(batch) > 1)
                & (constants[0] * lists.count_entries(batch) < 1 - _RELATIVE_TOLERANCE)
            ),
            lambda row: (
                f"{lists.count_entries(slice(row, row + 1))[0]} candidates "
                f"cannot each have the probability {constants[0]:g}"
            ),
        )
    return compute_in_batches(
        codes,
        np.float64,
        lambda batch: np.where(lists.count_entries(batch) > 1, propensities[batch], 1),
    )


def validate_treatment_counts(
    name: str,
    labels: Array,
    codes: Array,
    propensities: Array,
    constants: Array,
    eligible: Array | None,
    weights: Array | None,
    design_effect: float,
) -> None:
    """Raise if the observed treatment counts clearly contradict the constant propensities.

    Under correct propensities, the inverse-propensity weights of the rows that received a treatment
    sum to the number of rows that were eligible for it. The ratio of the two is tested with a
    Poisson deviance.

    Args:
        name: The prefix of the error message.
        labels: The (K,) treatment labels.
        codes: The (n,) indices into `labels`; -1 for a row without a decision.
        propensities: The (n,) propensities of the observed treatments.
        constants: The (K,) propensity of each treatment.
        eligible: The (n, K) eligibility mask, if any.
        weights: The (n,) sample weights, if any.
        design_effect: The variance inflation due to clusters and unequal weights.
    """
    n_treatments = len(labels)
    if weights is None and eligible is None:
        treated_counts = count_codes(codes, n_treatments)[:n_treatments]
        ipw_counts = treated_counts / constants
        eligible_counts = np.full(n_treatments, treated_counts.sum())
    else:
        treated_counts = np.zeros(n_treatments)
        ipw_counts = np.zeros(n_treatments)
        eligible_counts = np.zeros(n_treatments)
        for batch in iter_batches(len(codes), n_treatments):
            bins = codes[batch] + 1  # Bin 0 collects the rows without a decision.
            weight = (codes[batch] >= 0) * (1.0 if weights is None else weights[batch])
            treated_counts += np.bincount(bins, weight, n_treatments + 1)[1:]
            ipw_counts += np.bincount(bins, weight / propensities[batch], n_treatments + 1)[1:]
            eligible_counts += weight.sum() if eligible is None else weight @ eligible[batch]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = ipw_counts / eligible_counts
        deviance = 2 * treated_counts * (np.log(ratio) - 1 + 1 / ratio) / design_effect
        is_contradicted = (deviance > _MAX_DEVIANCE) & (np.abs(ratio - 1) > _RELATIVE_TOLERANCE)
    if is_contradicted.any():
        code = int(np.argmax(np.where(is_contradicted, deviance, 0)))
        fraction = treated_counts[code] / eligible_counts[code]
        raise ValueError(
            f"{name}: the treatment counts contradict a propensity of {fraction / ratio[code]:.3g}: "
            f"{labels.tolist()[code]!r} was given to {fraction:.1%} of its candidates. Give the "
            "probability of each treatment, or leave the propensity out to have it estimated"
        )
