"""Convert a document's values to and from JSON.

A value that JSON lacks becomes `{"$type": tag, "value": payload}`. Labels, conditions and
parameters are the user's own values, so their types are kept.
"""

import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ...arrays import Array
from ...search.schedules import Constant, Cosine, InverseRoot, OnPlateau

_TAG = "$type"
_SCHEDULES = {"constant": Constant, "inverse_root": InverseRoot, "cosine": Cosine}
_FLOAT_TYPES = {"float": float, "float32": np.float32, "float64": np.float64}
_BIT_GENERATORS = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}
_MT19937_STATE_LENGTH = 624
_PHILOX_BUFFER_LENGTH = 4


def encode_value(value: Any, store_array: Callable[[Array], str], location: str = "model") -> Any:
    """Return `value` as JSON values.

    `store_array` stores an array and returns its name. `location` names `value` in errors.
    """
    if isinstance(value, np.bool_ | np.integer | np.float64 | np.str_):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        if set(map(type, value)) == {str}:  # A category may have a million levels.
            return value
        return [encode_value(item, store_array, location) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != _TAG for key in value):
        return {
            key: encode_value(item, store_array, f"{location}.{key}") for key, item in value.items()
        }
    tag, payload = _to_tagged(value, store_array, location)
    return {_TAG: tag, "value": encode_value(payload, store_array, location)}


def _to_tagged(value: Any, store_array: Callable[[Array], str], location: str) -> tuple[str, Any]:
    """Return the tag and the payload of a `value` that JSON lacks."""
    match value:
        case float():
            return "float", repr(value)
        case tuple():
            return "tuple", list(value)
        case set():
            return "set", sorted(value, key=str)
        case range():
            return "range", [value.start, value.stop, value.step]
        case Mapping():
            return "mapping", [list(pair) for pair in value.items()]
        case np.ndarray() if value.dtype.hasobject:
            return "object_array", [list(value.shape), value.ravel().tolist()]
        case np.ndarray():
            return "array", store_array(value)
        case np.generic():
            return "scalar", np.asarray(value)
        case np.dtype():
            return "dtype", value.str
        case type() if value in _FLOAT_TYPES.values():
            return "float_type", value.__name__
        case bytes():
            return "bytes", value.hex()
        case decimal.Decimal():
            return "decimal", str(value)
        case datetime.datetime():
            return "datetime", value.isoformat()
        case datetime.date():
            return "date", value.isoformat()
        case datetime.time():
            return "time", value.isoformat()
        case datetime.timedelta():
            return "timedelta", [value.days, value.seconds, value.microseconds]
        case PurePath():
            return "path", str(value)
        case np.random.Generator():
            return "random_generator", value.bit_generator.state
        case np.random.RandomState():
            return "random_state", value.get_state(legacy=False)
    # Exact types, since a user's subclass of a schedule has code of its own.
    if type(value) is OnPlateau:
        return "plateau_schedule", [value.initial, value.factor, value.patience]
    for name, schedule_type in _SCHEDULES.items():
        if type(value) is schedule_type:
            return "schedule", [name, value.initial]
    raise make_unsupported_error(location, value)


def make_unsupported_error(location: str, value: Any) -> ValueError:
    """Return the error for a user's object `value` at `location`."""
    name = getattr(value, "__name__", type(value).__name__)
    return ValueError(
        f"cannot save {location}={name}: a model file holds no user-defined objects or code. "
        "Use regime_.save for the regime, or pickle for the whole model"
    )


def decode_value(value: Any, load_array: Callable[[str], Array]) -> Any:
    """Invert `encode_value`. `load_array` returns the array with a given name."""
    if isinstance(value, list):
        if set(map(type, value)) == {str}:
            return value
        return [decode_value(item, load_array) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode_value(item, load_array) for key, item in value.items()}
    payload = decode_value(value["value"], load_array)
    if value[_TAG] == "array":
        return load_array(payload)
    return from_tagged(value[_TAG], payload)


def from_tagged(tag: str, payload: Any) -> Any:
    """Return the value that `tag` and its decoded `payload` stand for."""
    if tag not in _CONSTRUCTORS:
        raise ValueError(f"unknown value type {tag!r}")
    return _CONSTRUCTORS[tag](payload)


def _make_object_array(shape: list[int], items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _make_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    # NumPy indexes its buffers with these two, unchecked.
    if not 0 <= state["state"].get("pos", 0) <= _MT19937_STATE_LENGTH:
        raise ValueError("the position in random_state is out of range")
    if not 0 <= state.get("buffer_pos", 0) <= _PHILOX_BUFFER_LENGTH:
        raise ValueError("the buffer position in random_state is out of range")
    bit_generator = _BIT_GENERATORS[state["bit_generator"]]()
    bit_generator.state = state
    return bit_generator


def _make_random_state(state: Any) -> np.random.RandomState:
    random_state = np.random.RandomState(_make_bit_generator(state))
    random_state.set_state(state)
    return random_state


_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "range": lambda payload: range(*payload),
    "mapping": dict,
    "object_array": lambda payload: _make_object_array(*payload),
    "scalar": lambda array: array[()],
    "dtype": np.dtype,
    "float_type": lambda name: _FLOAT_TYPES[name],
    "bytes": bytes.fromhex,
    "decimal": decimal.Decimal,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda payload: datetime.timedelta(*payload),
    "path": Path,
    "random_generator": lambda state: np.random.Generator(_make_bit_generator(state)),
    "random_state": _make_random_state,
    "plateau_schedule": lambda payload: OnPlateau(*payload),
    "schedule": lambda payload: _SCHEDULES[payload[0]](payload[1]),
}
