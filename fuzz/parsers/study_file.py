"""A study file is rejected, or reads a table and gives valid settings."""

import json
import tomllib
from argparse import Namespace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from sdss_fast.cli import commands
from sdss_fast.cli.study_file import StudyFile
from sdss_fast.data import Trajectories
from sdss_fast.learners.settings import FitSettings

from .mutation import mutate_document
from .oracle import call_or_reject
from .tables import ROW_COUNT, TREATMENT_FEATURES, format_csv, generate_table

_FIRST_STAGE = {"treatment": "a1", "covariates": ["age", "sex"], "propensity": 0.3}
_SEEDS: list[dict[str, Any]] = [
    {
        "outcome": "y",
        "id": "id",
        "stage": [
            _FIRST_STAGE,
            {
                "treatment": "a2",
                "covariates": ["a1", "marker", "day"],
                "propensity": {"0": "p", "1": 0.5},
                "when": {"well": ["no"]},
                "eligible": {"1": {"flag": [0, 1]}},
                "cost": {"1": 5},
            },
        ],
        "fit": {"min_propensity": 0.02, "rule": "network", "hidden_layers": [4], "n_threads": 1},
    },
    {
        "outcome": "well",
        "outcome_values": {"no": 0, "yes": 1},
        "cluster": ["site"],
        "sample_weight": "p",
        "categorical": ["flag"],
        "stage": [{"treatment": ["a1", "a2"], "adjust_for": ["flag"], "optional": True}],
    },
    {
        "outcome": {"time": "time", "event": "flag", "horizon": 5, "estimand": "rmst"},
        "stage": [_FIRST_STAGE | {"time": 0}],
    },
    {
        "outcome": ["y", "marker"],
        "dropout": True,
        "stage": [{"treatment": "a1", "treatment_features": "items.csv", "candidates": "shown"}],
    },
    {
        "stage_column": "visit",
        "id": "person",
        "reward": "y",
        "discount": 0.9,
        "cut_off": {"well": "yes"},
        "stage": [_FIRST_STAGE],
    },
]
_EXTRA_ENTRIES: dict[str, list[Any]] = {
    "higher_is_better": [False],
    "decimal": [".", ","],
    "encoding": ["cp1252", "utf-16", "utf-8-sig", "idna", "hex", "undefined", "unicode_escape"],
    "missing_words": [["NA"], []],
    "storage": ["disk", "memory"],
    "cost_unit": ["euro"],
    "absorbing": ["a"],
    "dropout": [True, "flag", {"well": "yes"}],
    "cost": ["p"],
    "when": ["flag", {"day": tomllib.loads("day = 2024-01-01")["day"]}],
    "random_state": [1],
    "group_lasso": [0.1, [0.1, 0.2]],
    "dtype": ["float64"],
    "max_depth": [2],
}


def _format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(_format_toml_entries(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml_value, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value)
    return "[]" if value is None else str(value)  # TOML has no null.


def _format_toml_entries(table: dict[str, Any]) -> list[str]:
    return [f"{json.dumps(key)} = {_format_toml_value(value)}" for key, value in table.items()]


def _format_toml(document: dict[str, Any]) -> bytes:
    return "\n".join(_format_toml_entries(document)).encode()


def generate_seeds(directory: Path) -> list[bytes]:
    (directory / "table.csv").write_text(format_csv(generate_table()))
    (directory / "items.csv").write_text(format_csv(TREATMENT_FEATURES))
    return list(map(_format_toml, _SEEDS))


def mutate_input(data: bytes, rng: Random) -> bytes:
    try:
        document = tomllib.loads(data.decode())
        mutate_document(document, rng, _EXTRA_ENTRIES)
        return _format_toml(document)
    except (ValueError, RecursionError):
        return data


def _read_study(path: Path) -> Trajectories | None:
    """Validate the fit options and read the table, as `sdss-fast fit` does before it fits."""
    study = StudyFile(str(path))
    # A generated path must not reach a file outside the scratch directory.
    if "store" in study._arguments or any(
        Path(name).parent != path.parent for name in study.referenced_files
    ):
        return None
    if any(Path(name).name == ".." for name in study.referenced_files):
        return None
    FitSettings.from_parameters(commands._build_model(study, Namespace(seed=0, study=str(path))))
    return study.read_data(str(path.with_name("table.csv")))


def check_input(data: bytes, directory: Path) -> bool:
    path = directory / "study.toml"
    path.write_bytes(data)
    with np.errstate(all="ignore"):
        trajectories = call_or_reject(_read_study, path)
    if trajectories is None:
        return False
    assert len(trajectories) in (ROW_COUNT, ROW_COUNT // 3)
    assert isinstance(trajectories.endpoint.higher_is_better, bool)
    assert str(trajectories)
    for history in call_or_reject(lambda: trajectories.histories) or ():
        assert len(history) == len(trajectories)
    return True
