"""Store a document as a zip archive of one JSON file and .npy arrays."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ...arrays import Array
from ...files import PathLike, open_atomic
from .json_values import decode_value, encode_value

FORMAT = "sdss_fast model"
VERSION = 1
ZIP_SIGNATURE = b"PK\x03\x04"
_DOCUMENT_MEMBER = "model.json"


class NewerVersionError(ValueError):
    """The file has a format version above `VERSION`."""


def write_archive(path: PathLike, document: Mapping[str, Any]) -> None:
    """Write `document` to `path` atomically."""
    members: dict[str, bytes] = {}

    def store_array(array: Array) -> str:
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        content = buffer.getvalue()
        # Naming by content stores an array once, however many candidates share it.
        name = f"arrays/{hashlib.sha256(content).hexdigest()[:32]}.npy"
        members[name] = content
        return name

    root = {"format": FORMAT, "version": VERSION, "model": encode_value(document, store_array)}
    members[_DOCUMENT_MEMBER] = json.dumps(root, allow_nan=False).encode()
    # ZipFile seeks backwards, which a stream in append mode does not honour.
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with open_atomic(path) as file:
        file.write(output.getbuffer())


def read_archive(content: bytes) -> dict[str, Any]:
    """Return the document in the bytes of a model file. ZipFile checks each member's CRC-32."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        root = json.loads(archive.read(_DOCUMENT_MEMBER))
        if root["format"] != FORMAT:
            raise ValueError(f"format is {root['format']!r}, expected {FORMAT!r}")
        version = root["version"]
        if version > VERSION:
            raise NewerVersionError(
                f"has format version {version}, from a newer sdss_fast; upgrade to read it"
            )
        if version != VERSION:
            raise ValueError(f"version is {version!r}, expected {VERSION}")

        @cache
        def load_array(name: str) -> Array:
            return np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)

        return decode_value(root["model"], load_array)
