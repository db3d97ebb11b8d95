"""Read a pickle without calling anything that it names.

Each global becomes an inert record type. NumPy's and the standard library's records are then
rebuilt from their data by the functions here, and the package's records stay as they are. The
qualified names in this file are those inside old pickles: never rename them.
"""

import datetime
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ...arrays import Array
from .json_values import from_tagged

_PACKAGE_PREFIX = "sdss_fast."


class UnsupportedPickleError(ValueError):
    """The pickle is intact, but holds something that is not accepted."""


class PickleRecord:
    """A pickled object: the qualified name of its constructor, the arguments and the state."""

    qualified_name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _make_record_type(name: str) -> type[PickleRecord]:
    class NamedRecord(PickleRecord):
        qualified_name = name

    return NamedRecord


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, trusted: bool) -> None:
        super().__init__(io.BytesIO(content))
        self._trusted = trusted

    def find_class(self, module: str, name: str) -> Any:
        """Return a record type for `module.name`, or if trusted, another package's own object."""
        if module == "joblib.numpy_pickle":
            raise UnsupportedPickleError(
                "is from joblib.dump, which load_model does not read. Load it with joblib under "
                "the version that wrote it, and write it with pickle.dump"
            )
        qualified_name = f"{module}.{name}".replace("__builtin__.", "builtins.")
        if not qualified_name.startswith(_PACKAGE_PREFIX):
            if self._trusted:
                return super().find_class(module, name)
            if qualified_name not in _BUILDERS and qualified_name not in _ARGUMENT_NAMES:
                raise UnsupportedPickleError(
                    f"is a pickle that holds {qualified_name}, and loading that could run "
                    "arbitrary code. If you trust the file, pass trusted=True"
                )
        return _make_record_type(qualified_name)


def read_pickle(content: bytes, trusted: bool) -> Any:
    """Return the object in `content`, with a `PickleRecord` for each object of this package.

    With `trusted`, the objects of other packages are unpickled as usual.
    """
    root = _RecordUnpickler(content, trusted).load()
    # Keyed by id. Holding a reference to each original prevents the reuse of its id.
    results: dict[int, tuple[Any, Any]] = {}

    def restore_value(value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, PickleRecord):
            return _FLOAT_TYPES.get(value.qualified_name, value)
        if type(value) not in (list, tuple, set, dict) and not isinstance(value, PickleRecord):
            return value
        if id(value) not in results:
            results[id(value)] = (value, value)  # This placeholder terminates a reference cycle.
            results[id(value)] = (value, build_object(value))
        return results[id(value)][1]

    def build_object(value: Any) -> Any:
        if isinstance(value, dict):
            return {restore_value(key): restore_value(item) for key, item in value.items()}
        if not isinstance(value, PickleRecord):
            return type(value)(map(restore_value, value))
        value.arguments = restore_value(value.arguments)
        value.state = restore_value(value.state)
        builder = _BUILDERS.get(value.qualified_name)
        return builder(value) if builder else value

    return restore_value(root)


def _build_dtype(record: PickleRecord) -> np.dtype[Any]:
    code = record.arguments[0]
    byte_order = record.state[1]
    if code in ("M8", "m8"):
        _, (unit, count, *_) = record.state[8]
        code = f"{code}[{count}{unit.decode()}]"
    return np.dtype(byte_order + code)


def _build_array(record: PickleRecord) -> Array:
    _, shape, dtype, is_fortran, content = record.state
    if isinstance(content, list):
        return from_tagged("object_array", [shape, content])
    return _read_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _read_buffer(content: bytes, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    # `frombuffer` refuses dtypes that hold pointers.
    array = np.frombuffer(bytearray(content), dtype)
    if axes is not None:
        return array.reshape(shape).transpose(axes)
    return array.reshape(shape, order=order)


def _build_scalar(record: PickleRecord) -> Any:
    dtype, content = record.arguments
    return np.frombuffer(content, dtype)[0] if content else dtype.type()


def _build_generator(record: PickleRecord) -> np.random.Generator:
    (state,) = record.arguments
    return from_tagged("random_generator", state)


_FLOAT_TYPES = {"builtins.float": float, "numpy.float32": np.float32, "numpy.float64": np.float64}
# These occur only inside the records below, and stay inert.
_ARGUMENT_NAMES = {
    *_FLOAT_TYPES,
    "numpy.ndarray",
    "numpy.memmap",
    "numpy.random._mt19937.MT19937",
    "numpy.random._pcg64.PCG64",
    "numpy.random._pcg64.PCG64DXSM",
    "numpy.random._philox.Philox",
    "numpy.random._sfc64.SFC64",
    "numpy.random.bit_generator.SeedSequence",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence",
}
_BUILDERS: dict[str, Callable[[PickleRecord], Any]] = {
    "numpy.dtype": _build_dtype,
    "numpy._core._internal._convert_to_stringdtype_kwargs": lambda _: np.dtype(object),
    "numpy._core.multiarray._reconstruct": _build_array,
    "numpy._core.multiarray.scalar": _build_scalar,
    "numpy._core.numeric._frombuffer": lambda record: _read_buffer(*record.arguments),
    "numpy.random._pickle.__bit_generator_ctor": lambda record: record.state[0],
    "numpy.random._pickle.__generator_ctor": _build_generator,
    "numpy.random._pickle.__randomstate_ctor": lambda record: from_tagged(
        "random_state", record.state
    ),
    "_codecs.encode": lambda record: record.arguments[0].encode("latin-1"),
    "builtins.bytes": lambda _: b"",  # Protocol 2 writes only empty bytes in this way.
    "builtins.set": lambda record: set(*record.arguments),
    "builtins.slice": lambda record: slice(*record.arguments),
    "builtins.range": lambda record: range(*record.arguments),
    "builtins.xrange": lambda record: range(*record.arguments),
    "datetime.date": lambda record: datetime.date(*record.arguments),
    "datetime.datetime": lambda record: datetime.datetime(*record.arguments),
    "datetime.time": lambda record: datetime.time(*record.arguments),
    "datetime.timedelta": lambda record: datetime.timedelta(*record.arguments),
    "decimal.Decimal": lambda record: from_tagged("decimal", *record.arguments),
    **dict.fromkeys(
        (
            "pathlib.PosixPath",
            "pathlib.WindowsPath",
            "pathlib._local.PosixPath",
            "pathlib._local.WindowsPath",
        ),
        lambda record: Path(*record.arguments),
    ),
    # The name of a factorial treatment: a subclass of str.
    "sdss_fast.data.stage._Combination": lambda record: " x ".join(record.arguments[0]),
}
