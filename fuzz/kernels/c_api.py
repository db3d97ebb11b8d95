"""Checks of the functions of sdss.h, through ctypes, on arrays between guard pages."""

import ctypes
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_void_p

import numpy as np

import sdss_fast as sf

from .inputs import (
    assert_matches,
    compute_expected,
    copy_to_guarded,
    draw_dtype,
    draw_flag,
    draw_item,
    draw_linear_problem,
    draw_theta,
)
from .surrogate import assert_score_gradients_match, draw_record_range, draw_scores, reweight

OK, BAD_ARGUMENT, BAD_DATA = 1, 2, 3
_SURROGATES = ["product", "softmax"]
_STAGES = [c_void_p, c_int64, c_int64, c_int, c_int]
_PROTOTYPES = {
    "surrogate": ctypes.CFUNCTYPE(c_int, *_STAGES, c_void_p),
    "linear_create": ctypes.CFUNCTYPE(c_int, *_STAGES, c_void_p, c_void_p, c_size_t),
    "linear_pass": ctypes.CFUNCTYPE(c_int, *[c_void_p] * 2, *[c_int64] * 3, *[c_void_p] * 2),
    "linear_free": ctypes.CFUNCTYPE(None, c_void_p),
}


class _FunctionTable(ctypes.Structure):
    """The `sdss_api` of sdss_fast.h."""

    _fields_ = [("version", c_int), *_PROTOTYPES.items()]


def _get_address(array):
    """Return NULL for an absent or empty array."""
    return 0 if array is None or not array.size else array.ctypes.data


def _describe_array(array, ndim):
    strides = [0] * ndim if array is None else [step // array.itemsize for step in array.strides]
    return [_get_address(array), *strides]


def _describe_log(treatment_count, treatments, weights, eligible):
    """Return the fields of an `sdss_log`."""
    return [
        treatment_count,
        *_describe_array(treatments, 1),
        *_describe_array(weights, 1),
        *_describe_array(eligible, 2),
    ]


class CApi:
    """The functions of sdss.h. A log is (treatment count, treatments, weights, eligible)."""

    def __init__(self, functions, target):
        self._functions = functions
        self.target = target

    @classmethod
    def from_library(cls, path):
        """Load libsdss. `target` is None if it has no code for this CPU."""
        library = ctypes.CDLL(str(path))
        library.sdss_target.restype = ctypes.c_char_p
        target = library.sdss_target()
        functions = [kind((f"sdss_{name}", library)) for name, kind in _PROTOTYPES.items()]
        return cls(_FunctionTable(0, *functions), target and target.decode())

    @classmethod
    def from_capsule(cls):
        """Load the functions that a C extension gets in a Python process."""
        from sdss_fast import capi

        prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        address = get_pointer(capi._C_API, b"sdss_fast.capi._C_API")
        return cls(_FunctionTable.from_address(address), "host")

    def evaluate_scores(self, scores, gradients, logs, surrogate=0):
        """Return the status and the value, and overwrite `gradients`."""
        table = np.array(
            [
                [*_describe_array(inputs, 2), *_describe_array(outputs, 2), *_describe_log(*log)]
                for inputs, outputs, log in zip(scores, gradients, logs, strict=True)
            ]
        )
        value = c_double()
        sizes = len(table), len(scores[0]), scores[0].itemsize
        status = self._functions.surrogate(table.ctypes.data, *sizes, surrogate, byref(value))
        return status, value.value

    def create_linear(self, histories, logs, surrogate=0, message=None):
        """Return the status and the handle. Any error's text goes to the uint8 array `message`."""
        table = np.array(
            [
                [_get_address(x), x.shape[1], *_describe_array(x, 2)[1:], *_describe_log(*log)]
                for x, log in zip(histories, logs, strict=True)
            ]
        )
        handle = c_void_p()
        sizes = len(table), len(histories[0]), histories[0].itemsize
        buffer = _get_address(message), 0 if message is None else len(message)
        status = self._functions.linear_create(
            table.ctypes.data, *sizes, surrogate, byref(handle), *buffer
        )
        return status, handle.value

    def evaluate_linear(self, handle, theta, begin, end, gradient):
        """Return the status and the value, and overwrite `gradient`."""
        value = c_double()
        inputs = handle, _get_address(theta), len(theta), begin, end
        status = self._functions.linear_pass(*inputs, byref(value), _get_address(gradient))
        return status, value.value

    def free_linear(self, handle):
        self._functions.linear_free(handle)


def _build_logs(rng, arguments, dtype):
    """Return each stage's log, with no weights where those are all 0."""
    stage_count = len(arguments["treatments"])
    weights = arguments["weights"].astype(dtype)
    if weights.ndim == 1:
        weights = np.pad(weights[:, None], [(0, 0), (stage_count - 1, 0)])
    return [
        (
            arguments["n_treatments"][stage],
            copy_to_guarded(rng, arguments["treatments"][stage]),
            copy_to_guarded(rng, weights[:, stage]) if weights[:, stage].any() else None,
            copy_to_guarded(rng, arguments["eligible"][stage]),
        )
        for stage in range(stage_count)
    ]


def _copy_histories(rng, histories, dtype):
    """Return guarded copies, which share their memory where the originals do."""
    widest = max(histories, key=lambda history: history.shape[1])
    shared = copy_to_guarded(rng, widest.astype(dtype))
    return [
        shared[:, : history.shape[1]]
        if np.may_share_memory(history, widest)
        else copy_to_guarded(rng, history.astype(dtype))
        for history in histories
    ]


def _corrupt_one_value(rng, matrices, logs):
    """Make one real or one code invalid, and return the 1-based stage and the row."""
    stage = rng.integers(len(logs))
    treatment_count, treatments, weights, _ = logs[stage]
    row = rng.integers(len(treatments))
    target = draw_item(rng, [matrices[stage], weights, None])
    if target is None or not target.size:
        treatments[row] = draw_item(rng, [treatment_count, -2, 2**32, 2**63 - 1, -(2**63)])
    else:
        target[row] = draw_item(rng, [np.nan, np.inf, -np.inf])
    return stage + 1, row


def check_linear_pass(api, rng):
    arguments = draw_linear_problem(rng)
    dtype = draw_dtype(rng)
    surrogate = _SURROGATES.index(arguments["surrogate"])
    theta = draw_theta(rng, arguments, sf.reference.Objective(**arguments).size)
    first_history = arguments["histories"][0]
    if first_history.size and draw_flag(rng, 0.2):
        # These integers are at the limits of what is packed as bytes.
        low = draw_item(rng, [-2049, -2048, -128, 1793, 1794])
        first_history[:, 0] = low + rng.choice(
            [0, 254, draw_item(rng, [255, 256])], len(first_history)
        )
        theta /= 2048
    logs = _build_logs(rng, arguments, dtype)
    status, handle = api.create_linear(
        _copy_histories(rng, arguments["histories"], dtype), logs, surrogate
    )
    assert status == OK, status

    gradient = copy_to_guarded(rng, theta * np.nan, is_contiguous=True)
    begin, end = draw_record_range(rng, len(first_history))
    guarded_theta = copy_to_guarded(rng, theta, is_contiguous=True)
    status, value = api.evaluate_linear(handle, guarded_theta, begin, end, gradient)
    api.free_linear(handle)
    assert status == OK, status
    factors = np.zeros(len(first_history))
    factors[begin:end] = 1
    expected_value, expected_gradient, scale = compute_expected(reweight(arguments, factors), theta)
    # The gradient in a parameter has the unit of its feature.
    units = np.concatenate(
        [
            np.tile(np.abs(history).max(axis=0, initial=1), count - 1)
            for history, count in zip(
                arguments["histories"], arguments["n_treatments"], strict=True
            )
        ]
    )
    assert_matches(
        (value, gradient / units), (expected_value, expected_gradient / units, scale), dtype
    )


def check_score_surrogate(api, rng):
    arguments = draw_linear_problem(rng)
    dtype = draw_dtype(rng)
    scores = draw_scores(rng, arguments, dtype)
    inputs = [copy_to_guarded(rng, stage) for stage in scores]
    gradients = [copy_to_guarded(rng, stage * np.nan) for stage in scores]
    logs = _build_logs(rng, arguments, dtype)
    surrogate = _SURROGATES.index(arguments["surrogate"])
    status, value = api.evaluate_scores(inputs, gradients, logs, surrogate)
    assert status == OK, status
    assert_score_gradients_match(value, gradients, arguments, scores, dtype)
    _corrupt_one_value(rng, inputs, logs)
    assert api.evaluate_scores(inputs, gradients, logs, surrogate)[0] == BAD_DATA


def check_invalid_records(api, rng):
    """Refuse one invalid value, with a message that is truncated to its buffer."""
    arguments = draw_linear_problem(rng)
    dtype = draw_dtype(rng)
    histories = [copy_to_guarded(rng, history.astype(dtype)) for history in arguments["histories"]]
    logs = _build_logs(rng, arguments, dtype)
    stage, row = _corrupt_one_value(rng, histories, logs)
    message_size = draw_item(rng, [0, 1, 10, 200, 200])
    message = copy_to_guarded(rng, np.ones(message_size, np.uint8), is_contiguous=True)
    assert api.create_linear(histories, logs, message=message) == (BAD_DATA, None)
    text, terminator, _ = message.tobytes().decode().partition("\0")
    assert terminator or message_size == 0
    if message_size == 200:
        assert text.startswith(f"stage {stage} "), text
        assert f"row {row}:" in text, text


CHECKS = [check_linear_pass, check_score_surrogate, check_invalid_records]
