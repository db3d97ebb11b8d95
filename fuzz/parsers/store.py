"""A store is rebuilt, rejected, or gives columns whose codes and spans are all in range.

An input is JSON: a manifest, and patches to the payload of the store that has its source.
"""

import contextlib
import json
import os
import shutil
import zlib
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import numpy as np

import sdss_fast as sf
from sdss_fast.io import store
from sdss_fast.io.table import CategoricalColumn, ListColumn, TableColumn

from .mutation import mutate_json
from .oracle import FORMATS_DIRECTORY, call_or_reject
from .tables import TREATMENT_FEATURES, format_csv, generate_table

_STUDIES: dict[str, dict[str, Any]] = {
    "v1-log": {
        "stages": [sf.Stage("a1", ["age", "sex"], 0.5), sf.Stage("a2", ["a1", "marker"], 0.5)]
    },
    "v1-misread": {"stages": [sf.Stage("a", ["x", "sex"])]},
    "generated": {
        "id": "id",
        "stages": [
            sf.Stage(
                "a1",
                ["marker", "sex", "site", "day"],
                "p",
                treatment_features=TREATMENT_FEATURES,
                candidates="shown",
            ),
            sf.Stage("a2", ["a1"], 0.5, when={"well": "no"}),
        ],
    },
}
_EXTRA_ENTRIES: dict[str, list[Any]] = {
    "dtype": ["<i2", "<i4", "<i8", "<f2", "<f4", "<f8", ">i4", "<u4", "|i1", "|O", "<U1"],
    "items": [{"offset": 4096, "n": 10}],
    "levels": [[], ["a"], [1, "1"]],
    "gap_words": [["NA"]],
    "summary": [{"levels": ["a", "b"]}, {"mean": 0.0, "n_missing": 0, "is_date": False}],
    "reading": [1, 2],
}
_PATCH_VALUES = 0, 1, -1, -2, 2, 3, 40, 1000, 2**15 - 1, 2**31 - 1, -(2**31), 0x7FF00000, 0x7FF80000


class _RebuildError(Exception):
    """The package found the store unusable, and began to rebuild it."""


def read_study(name: str, directory: Path, store_path: Path | None) -> sf.Trajectories:
    source = directory / f"{name}.csv"
    return sf.Trajectories.from_table(source, "y", store=store_path, **_STUDIES[name])


def split_store(content: bytes) -> tuple[bytearray, Any]:
    """Return the payload and the manifest of the valid store `content`."""
    end = len(content) - store._FOOTER.size
    start = end - store._FOOTER.unpack(content[end:])[0]
    return bytearray(content[:start]), json.loads(content[start:end])


def join_store(payload: bytearray, manifest: Any) -> bytes:
    """Return a store whose CRC and column sums match, wherever `manifest` locates a column."""
    with contextlib.suppress(TypeError, LookupError):
        for entry in manifest["columns"]:
            with contextlib.suppress(Exception):  # An invalid entry keeps its sum.
                if not np.dtype(entry["dtype"]).hasobject:
                    entry["sum"] = store._compute_column_checksum(
                        store._map_column(payload, manifest["n"], entry)
                    )
    text = json.dumps(manifest).encode()
    return bytes(payload) + text + store._FOOTER.pack(len(text), zlib.crc32(text), store._SIGNATURE)


def generate_seeds(directory: Path) -> list[bytes]:
    for path in FORMATS_DIRECTORY.glob("v1-*.store"):
        shutil.copy(path, directory)
        shutil.copy(path.with_suffix(".csv"), directory)
    (directory / "generated.csv").write_text(format_csv(generate_table()))
    seeds = []
    for name in _STUDIES:
        os.utime(directory / f"{name}.csv", ns=(10**18, 10**18))  # as the released stores record
        path = directory / f"{name}.store"
        read_study(name, directory, path)
        manifest = split_store(path.read_bytes())[1]
        seeds.append(json.dumps({"name": name, "patches": [], "manifest": manifest}).encode())
    return seeds


def mutate_input(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.4:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            document = json.loads(data)
            # Columns are page-aligned, and a list's first span starts 8 bytes before its page.
            offset = 4096 * rng.randrange(1, 16) + 4 * rng.randrange(-2, 120)
            document["patches"].append([offset, rng.choice(_PATCH_VALUES)])
            return json.dumps(document).encode()
    return mutate_json(data, rng, _EXTRA_ENTRIES)


def _assemble_store(data: bytes, directory: Path) -> tuple[str, bytes]:
    """Return the study's name and the store's bytes. Any other `data` is used as raw bytes."""
    try:
        document = json.loads(data)
        name = {name: name for name in _STUDIES}[document["name"]]
        payload = split_store((directory / f"{name}.store").read_bytes())[0]
        for offset, value in document["patches"]:
            np.frombuffer(payload, np.int32)[offset // 4] = value
        return name, join_store(payload, document["manifest"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        ending = store._FOOTER.pack(len(data), zlib.crc32(data), store._SIGNATURE)
        return "generated", store._SIGNATURE.ljust(4096, b"\0") + data + ending


def _check_column(column: TableColumn) -> None:
    assert column.cells.flags.aligned
    assert column.cells.dtype.isnative
    if isinstance(column, CategoricalColumn):
        codes = column.items if isinstance(column, ListColumn) else column.values
        assert codes.dtype.kind == "i"
        assert ((codes >= -1) & (codes < len(column.levels))).all()
    if isinstance(column, ListColumn):
        starts, stops = column.cells.T
        assert ((starts >= 0) & (starts <= stops) & (stops <= len(column.items))).all()


def check_input(data: bytes, directory: Path) -> bool:
    name, content = _assemble_store(data, directory)
    path = directory / "input.store"
    path.unlink(missing_ok=True)  # An earlier input may still be mapped.
    path.write_bytes(content)
    reuse_store = store.load_store

    def reuse_and_check(*args: Any) -> list[TableColumn] | None:
        columns = reuse_store(*args)
        for column in columns or ():
            _check_column(column)
        return columns

    with (
        mock.patch.object(store, "load_store", reuse_and_check),
        mock.patch.object(store, "build_store", side_effect=_RebuildError),
        contextlib.suppress(_RebuildError),
        np.errstate(all="ignore"),
    ):
        if (trajectories := call_or_reject(read_study, name, directory, path)) is None:
            return False
        for history, treatments in zip(
            trajectories.histories, trajectories.treatments, strict=True
        ):
            assert len(history) == len(treatments) == len(trajectories)
        return True
    return False
