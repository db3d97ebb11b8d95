"""Parsing and formatting of the TOML study file.

Its top-level keys are the arguments of `Trajectories.from_table` or `from_long`, each [[stage]]
holds the arguments of a `Stage`, and [fit] holds parameters of `SDSS`.
"""

import json
import os
import sys
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..data import Stage, Survival, Trajectories
from ..data.study import StudySpec
from ..io.errors import format_suggestion

_LONG_TABLE_KEYS = {"reward", "discount", "cut_off", "absorbing"}
_MAX_NESTING_DEPTH = 16


def check_keys(
    table: Any, valid_keys: Iterable[str], required_keys: Sequence[str], location: str
) -> None:
    """Raise ValueError unless `table` is a TOML table of `valid_keys` with all `required_keys`.

    `location` is the prefix of the error message.
    """
    if not isinstance(table, Mapping):
        raise ValueError(f"{location} must be a table")
    for key in table:
        if key not in valid_keys:
            suggestion = format_suggestion(key, valid_keys)
            raise ValueError(f"{location}: unknown key {key!r}; {suggestion}")
    for key in required_keys:
        if key not in table:
            raise ValueError(f"{location}: {key!r} is missing")


def _get_field_names(dataclass_type: Any) -> set[str]:
    """Return the fields of `dataclass_type` that are keys of a study file."""
    return {field.name for field in fields(dataclass_type)} - {"stages", "survival"}


def _validate_toml_value(value: Any, location: str, depth: int = 0) -> None:
    """Reject what `tomllib` does not limit: the depth of nesting and the size of integers."""
    if depth > _MAX_NESTING_DEPTH:
        raise ValueError(f"{location}: nested more than {_MAX_NESTING_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            _validate_toml_value(item, f"{location}, {key}", depth + 1)
    elif isinstance(value, list):
        for item in value:
            _validate_toml_value(item, location, depth + 1)
    elif isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{location}: the integer is too large for a float")


class StudyFile:
    """A parsed and validated study file. The key "stage_column" selects the long table format.

    Attributes:
        fit_options: The [fit] table, whose keys the caller must validate.
        referenced_files: The paths of the treatment feature files that the stages name.
    """

    def __init__(self, path: str) -> None:
        try:
            self._arguments = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
        _validate_toml_value(self._arguments, path)
        self._directory = Path(path).parent
        self._is_long = "stage_column" in self._arguments
        study_keys = _get_field_names(StudySpec)
        if self._is_long:
            study_keys |= _LONG_TABLE_KEYS
        check_keys(
            self._arguments,
            valid_keys=sorted({*study_keys, "stage", "stage_column", "fit"}),
            required_keys=["stage", "id" if self._is_long else "outcome"],
            location=path,
        )
        self.fit_options = self._arguments.pop("fit", {})
        self.referenced_files: list[str] = []

        stage_tables = self._arguments.pop("stage")
        if not isinstance(stage_tables, list):
            raise ValueError(f"{path}: each stage must start with [[stage]], in double brackets")
        self._arguments["stages"] = [
            self._parse_stage(table, study_keys, location=f"{path}, stage {stage_number}")
            for stage_number, table in enumerate(stage_tables, start=1)
        ]

        outcome = self._arguments.get("outcome")
        if isinstance(outcome, Mapping):
            check_keys(
                outcome,
                valid_keys=sorted(_get_field_names(Survival)),
                required_keys=["time", "event", "horizon"],
                location=f"{path}, outcome",
            )
            self._arguments["outcome"] = Survival(**outcome)

    def _parse_stage(self, table: Any, study_keys: set[str], location: str) -> Stage:
        """Convert a [[stage]] `table` to a `Stage`, with paths relative to the study file."""
        if isinstance(table, dict):
            # TOML assigns a key below a [[stage]] header to that stage, so this mistake is common.
            for key in table:
                if key in study_keys:
                    raise ValueError(
                        f"{location}: {key!r} belongs at the top, above the first [[stage]]"
                    )
        check_keys(table, sorted(_get_field_names(Stage)), ["treatment"], location)
        features = table.get("treatment_features")
        if isinstance(features, str):
            features_path = str(self._directory / os.path.expanduser(features))
            table["treatment_features"] = features_path
            self.referenced_files.append(features_path)
        try:
            return Stage(**table)
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from None

    def read_data(self, path: str, **overrides: Any) -> Trajectories:
        """Read the table at `path`. `overrides` that are not None replace the study file's keys."""
        overrides = {key: value for key, value in overrides.items() if value is not None}
        arguments = self._arguments | overrides
        if not self._is_long:
            return Trajectories.from_table(path, **arguments)
        stage_column = arguments.pop("stage_column")
        return Trajectories.from_long(path, stage=stage_column, **arguments)


def format_study_file(outcome: str, stages: Sequence[Stage]) -> str:
    """Return the TOML for `outcome` and the treatment, covariates and propensity of `stages`."""
    lines = [f"outcome = {json.dumps(outcome)}"]
    for stage in stages:
        lines += ["", "[[stage]]"]
        for key in "treatment", "covariates", "propensity":
            lines.append(f"{key} = {json.dumps(getattr(stage, key))}")
    return "\n".join(lines) + "\n"
