"""The standalone library libsdss, called from C and C++ programs and through ctypes."""

import subprocess
import sys

import numpy as np
import pytest

import sdss_fast as sf
from fuzz.kernels.c_api import BAD_ARGUMENT, BAD_DATA, CHECKS, OK, CApi
from fuzz.kernels.inputs import assert_close
from sdss_fast.cli import main
from sdss_fast.library import build_library
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="libsdss is not built on Windows")


@pytest.fixture(scope="module")
def library_directory(tmp_path_factory):
    """Build only the baseline target, which takes a third of the compile time."""
    directory = tmp_path_factory.mktemp("library")
    assert main(["build-library", str(directory), "--target", "baseline"]) == 0
    return directory


def run_example(source_name, directory):
    """Compile an example against the library in `directory`, run it, and return its output tokens."""
    compiler = "cc" if source_name.endswith(".c") else "c++"
    source = ROOT / "examples/library" / source_name
    program = directory / "program"
    library_flags = [f"-I{directory}", f"-L{directory}", "-lsdss", f"-Wl,-rpath,{directory}"]
    warning_flags = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([compiler, source, *library_flags, *warning_flags, "-o", program], check=True)
    result = subprocess.run([program], env={}, check=True, capture_output=True, text=True)
    return result.stdout.split()


def check_examples(directory):
    """Compare the example programs with the reference, and return the CPU target that they ran."""
    target, value, *theta = run_example("climb.c", directory)
    x = np.c_[np.ones(1000), (np.arange(1000) - 500) / 250]
    treatments = np.arange(1000) % 3
    optimal_treatments = np.where(x[:, 1] > 0, 2, 1)
    reference = sf.reference.Objective([x], [treatments], 3.0 * (treatments == optimal_treatments))
    expected_theta = np.zeros(4)
    for _ in range(100):
        expected_value, gradient = reference.value_and_grad(expected_theta)
        expected_theta += gradient
    assert_close(np.array([value, *theta], float), np.r_[expected_value, expected_theta], 1e-4)

    scores = np.sin(np.arange(400.0)).reshape(100, 4)
    expected_value, (expected_gradient,) = sf.reference.surrogate_value_and_grad(
        [scores], [np.arange(100) % 4], np.ones(100)
    )
    output = np.array(run_example("scores.cpp", directory), float)
    assert_close(output, np.r_[expected_value, expected_gradient.ravel()], 1e-10)
    return target


def check_error_statuses(api):
    """Check the status and the message for invalid arguments and invalid data."""
    x = np.ones((100, 2))
    treatments = np.zeros(100, int)
    weights = np.ones(100)
    eligible = np.ones((100, 2), bool)
    message = np.zeros(200, np.uint8)

    def create_linear(treatment_count=2, surrogate=0):
        logs = [
            (2, np.zeros(100, int), None, None),
            (treatment_count, treatments, weights, eligible),
        ]
        return api.create_linear([np.ones((100, 2)), x], logs, surrogate, message)

    for options in {"treatment_count": 0}, {"treatment_count": 10_001}, {"surrogate": 2}:
        assert create_linear(**options) == (BAD_ARGUMENT, None)
    _, handle = create_linear()
    theta = np.zeros(4)
    assert api.evaluate_linear(handle, theta * np.nan, 0, 9, np.empty(4))[0] == BAD_DATA
    for arguments in (
        (None, theta, 0, 9),
        (handle, theta[:3], 0, 9),
        (handle, theta, 0, 101),
        (handle, theta, 5, 4),
    ):
        assert api.evaluate_linear(*arguments, np.empty(4))[0] == BAD_ARGUMENT
    api.free_linear(handle)

    assert api.evaluate_scores([x], [x.copy()], [(2, treatments + 2, weights, None)])[0] == BAD_DATA
    x_float16 = x.astype("f2")
    logs = [(2, treatments, weights, None)]
    assert api.evaluate_scores([x_float16], [x_float16], logs)[0] == BAD_ARGUMENT

    # The invalid values accumulate, and each precedes the last, so it is the one reported.
    for array, index, value, expected in (
        (eligible, (90, 0), False, "stage 2, row 90: the treatment taken was not eligible"),
        (weights, 80, np.inf, "stage 2 weights, row 80: inf is not finite"),
        (
            treatments,
            70,
            2,
            "stage 2 treatments, row 70: 2 is not a code from 0 to 1, or -1 for no decision",
        ),
        (x, (60, 1), np.nan, "stage 2 history, column 1, row 60: nan is not finite"),
    ):
        array[index] = value
        assert create_linear() == (BAD_DATA, None)
        assert message.tobytes().decode().partition("\0")[0] == expected


def check_null_empty_arrays(api):
    """Check a stage without features, whose feature, theta and gradient pointers are all NULL."""
    log = 2, np.zeros(10, int), np.ones(10), None
    status, handle = api.create_linear([np.empty((10, 0))], [log])
    assert status == OK
    assert api.evaluate_linear(handle, np.empty(0), 0, 10, np.empty(0)) == (OK, 0.5)
    api.free_linear(handle)


def check_calls(path):
    """Check the library at `path` through ctypes, and return the CPU target that it ran.

    This needs no compiler, so .ci/avx512 can run it in an emulator.
    """
    api = CApi.from_library(path)
    for check_case in CHECKS:
        for seed in range(100):
            check_case(api, np.random.default_rng(seed))
    check_error_statuses(api)
    check_null_empty_arrays(api)
    return api.target


def check_library(directory):
    """Run every check on the library in `directory`, and return the CPU target that it ran."""
    check_calls(next(directory.glob("libsdss.*")))
    return check_examples(directory)


def test_baseline_library_passes_all_checks(library_directory):
    """The checks form one test, so that parallel workers do not each build the library."""
    assert check_library(library_directory) == "baseline"


@pytest.mark.slow
def test_default_library_dispatches_to_widest_supported_target(tmp_path):
    from sdss_fast.kernels.simd.cpu import REGISTER_BITS

    build_library(tmp_path)
    expected_target = {512: "avx512", 256: "avx2"}.get(REGISTER_BITS, "baseline")
    assert check_library(tmp_path) == expected_target


@pytest.mark.slow
def test_library_passes_with_bounds_checks(tmp_path, monkeypatch):
    """An out-of-bounds access would return SDSS_FAILED."""
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    build_library(tmp_path, ["baseline"])
    assert check_library(tmp_path) == "baseline"


def test_unknown_target_or_missing_compiler_raises(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="target must be one of"):
        build_library(tmp_path, ["gpu"])
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ValueError, match="no C compiler"):
        build_library(tmp_path)
