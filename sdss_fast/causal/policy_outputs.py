"""Validation of a user policy's output, and its conversion to action codes or probabilities."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array
from ..checks import validate_length
from ..columns import pad_rows, to_numeric_array
from ..data.candidates import parse_catalogue_treatments
from ..data.labels import encode_labels, find_label_indices, map_labels_to_codes
from ..data.propensities import reorder_columns_by_label
from ..data.stage_data import StageData
from ..io.errors import SourceLocation, format_suggestion, raise_for_invalid_rows

_SUM_TOLERANCE = 0.005  # allows for probabilities that were rounded to three decimals
_MAX_SUGGESTION_LABELS = 10_000


def normalize_policy_output(output: Any) -> Any:
    """Convert data frames, nested lists and float series; return any other `output` unchanged.

    A data frame with named columns becomes {name: column}. Nested lists become the rows of an
    array, padded with NaN. A series that NumPy would read as floats becomes an object array.
    """
    names = list(getattr(output, "column_names", None) or getattr(output, "columns", ()))
    if names and names != list(range(len(names))):
        return {name: output[name] for name in names}
    is_list = isinstance(output, list | tuple)
    if is_list or hasattr(output, "to_list"):
        first_element = next(iter(output), 0)
        if np.ndim(first_element):
            return np.array(list(itertools.zip_longest(*output, fillvalue=np.nan))).T
        if not is_list and np.asarray(output).dtype.kind == "f":
            # One missing value makes NumPy convert integer ids to floats, which rounds large ones.
            return np.array(output.to_list(), object)
    return output


def is_probability_output(output: Any) -> bool:
    """Return whether the normalised `output` holds probabilities rather than treatment labels."""
    return isinstance(output, Mapping) or np.ndim(output) == 2


def to_action_codes(output: Any, stage: StageData, location: SourceLocation) -> Array:
    """Return the (n,) int16 action codes for `output`, which is one treatment label or n labels.

    An action code indexes `stage.labels`, or the record's candidate list if it has one.

    A record with a single eligible treatment gets that one, so the label "switch" can mean "switch
    if eligible". Any other missing, unknown or ineligible label raises an error at `location`.
    """
    n_rows = len(stage.codes)
    if np.ndim(output):
        validate_length(output, n_rows, location.name)
    else:
        output = np.full(n_rows, output)
    level_codes: Array | list[int]
    if stage.catalogue:
        labels = parse_catalogue_treatments(output, stage.catalogue, location)
        level_codes = stage.catalogue.find_indices(labels.levels)
    else:
        labels = encode_labels(output, location.name)
        level_codes = find_label_indices(labels.levels, stage.labels)
    codes = np.r_[level_codes, -1].astype(np.int32)[labels.values]
    has_decision = stage.has_decision

    def get_label(row: int) -> Any:
        return np.asarray(labels.levels[labels.values[row]]).item()

    def describe_unknown_label(row: int) -> str:
        suggestion = format_suggestion(get_label(row), stage.labels[:_MAX_SUGGESTION_LABELS])
        return f"treatment {get_label(row)!r} does not occur in the data; {suggestion}"

    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: labels.is_missing(rows) & has_decision[rows],
        "the treatment label is missing",
    )
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: (codes[rows] < 0) & has_decision[rows],
        describe_unknown_label,
    )
    action_codes = _apply_eligibility(codes, stage)
    hint = "Use a function that returns an eligible treatment"
    if stage.features.candidate_lists is not None:
        hint += ", from `history.candidates`"
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: (action_codes[rows] < 0) & has_decision[rows],
        lambda row: (
            f"the policy gives {get_label(row)!r} to records that are not eligible for it and have "
            "several other options"
        ),
        hint,
    )
    return np.maximum(action_codes, 0).astype(np.int16)


def _apply_eligibility(codes: Array, stage: StageData) -> Array:
    """Map the (n,) treatment `codes` to action codes, which are negative where ineligible.

    With candidate lists, an action code is an index into the record's list. A record with a single
    option gets that option.
    """
    candidate_lists = stage.features.candidate_lists
    if candidate_lists is not None:
        return np.where(stage.has_choice(), candidate_lists.find_positions(codes), 0)
    is_eligible = stage.features.get_eligibility_mask(stage.eligible)
    if is_eligible is None:
        return codes
    codes = np.where(is_eligible[codes, np.arange(len(codes))], codes, -1)
    return np.where(stage.has_choice(), codes, is_eligible.argmax(axis=0))


def to_probability_table(output: Any, stage: StageData, n_rows: int, name: str) -> Array:
    """Return an (n_rows, columns) array from `output`, a 2-D array or {label: probabilities}.

    A mapping's values are scalars or have length `n_rows`. `name` is the prefix of error messages.
    """
    if not isinstance(output, Mapping):
        table = to_numeric_array(reorder_columns_by_label(output, stage.labels, name), name)
        validate_length(table, n_rows, name)
        return table
    if stage.features.candidate_lists is not None:
        raise ValueError(
            f"{name}: with `candidates`, give an array with a column for each index of the candidate lists"
        )
    columns = {
        code: to_numeric_array(probabilities, name)
        for code, probabilities in map_labels_to_codes(output, stage.labels, name).items()
    }
    varies_by_row = any(column.ndim for column in columns.values())
    table = np.zeros((n_rows if varies_by_row else 1, stage.n_options))
    for code, column in columns.items():
        if column.ndim:
            validate_length(column, n_rows, name)
        table[:, code] = column
    return np.broadcast_to(table, (n_rows, stage.n_options))


def validate_probabilities(table: Array, stage: StageData, location: SourceLocation) -> Array:
    """Validate the (n, columns) `table`, and return (k, n) probabilities that sum to 1 per record.

    `table` has a column per treatment in sorted order, or per index of the candidate lists.
    """
    n_rows, n_columns = table.shape
    _validate_column_count(n_columns, stage, location)
    has_decision = stage.has_decision
    probabilities = np.array(table.T, np.float64, order="C")
    probabilities[:, ~has_decision] = np.eye(n_columns, 1)  # These rows' input is ignored.
    eligibility_mask = stage.features.get_eligibility_mask(stage.eligible)
    if eligibility_mask is None:
        is_eligible = np.ones((n_columns, 1), bool)
    else:
        is_eligible = pad_rows(eligibility_mask, n_columns, False)
    probabilities[np.isnan(probabilities) & ~is_eligible] = 0
    invalid_counts = (~((probabilities >= 0) & (probabilities <= 1 + _SUM_TOLERANCE))).sum(axis=0)
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: invalid_counts[rows],
        "a probability is empty, or does not lie from 0 to 1",
    )
    totals = probabilities.sum(axis=0)
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: np.abs(totals[rows] - 1) > _SUM_TOLERANCE,
        lambda row: f"the probabilities add up to {totals[row]:.4g}, not 1",
    )
    ineligible_mass = probabilities * (~is_eligible & has_decision)
    raise_for_invalid_rows(
        location,
        n_rows,
        lambda rows: ineligible_mass[:, rows].sum(axis=0) > 1e-9,
        lambda row: (
            f"{_describe_action(stage, int(ineligible_mass[:, row].argmax()))} is not eligible, "
            f"but has the probability {ineligible_mass[:, row].max():.3g}"
        ),
    )
    return probabilities[: stage.n_options] / totals


def _validate_column_count(n_columns: int, stage: StageData, location: SourceLocation) -> None:
    """Require one column per option. With candidate lists, padding columns are allowed."""
    if stage.features.candidate_lists is None:
        is_valid = n_columns == stage.n_options
        option_name = "treatments"
    else:
        is_valid = n_columns >= stage.n_options
        option_name = "entries of the longest candidate list"
    if not is_valid:
        raise ValueError(
            f"{location.name}: expected a column for each of the {stage.n_options} {option_name}, "
            f"not {n_columns}"
        )


def _describe_action(stage: StageData, code: int) -> str:
    """Return the name of the ineligible action `code` for an error message."""
    if stage.features.candidate_lists is not None:
        return f"index {code}, which lies past the end of the list,"
    label = stage.labels[code]
    return repr(label if stage.labels.dtype == object else label.item())
