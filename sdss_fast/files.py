"""Atomic file writes."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_STREAM_PREFIXES = "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"
_TEMPORARY_SUFFIX_DIGITS = 8


@contextlib.contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block exits without error.

    If `path` is a pipe, a device or an already open stream, it is appended to and not replaced.
    """
    is_open_stream = os.fspath(path).startswith(_STREAM_PREFIXES)
    if is_open_stream or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "ab") as stream:
            yield stream
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {path}: the directory {target.parent} does not exist"
        )
    suffix = secrets.token_hex(_TEMPORARY_SUFFIX_DIGITS // 2)
    temporary_path = target.with_name(f".{target.name}.{suffix}")
    try:
        with temporary_path.open("x+b") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary_path.replace(target)
        except PermissionError as error:  # Windows does not replace a file that is open or mapped.
            raise PermissionError(
                f"cannot replace {path}: it is protected, open in another program, or the store of "
                "data that is still in use. Close it, or choose another path"
            ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: PathLike) -> None:
    """Remove every temporary file of `path`, such as one from a killed writer, or an active one."""
    target = Path(path).resolve()
    suffix_pattern = "[0-9a-f]" * _TEMPORARY_SUFFIX_DIGITS
    for temporary_path in target.parent.glob(f".{glob.escape(target.name)}.{suffix_pattern}"):
        temporary_path.unlink(missing_ok=True)
