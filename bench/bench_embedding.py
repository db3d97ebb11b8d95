"""The kernels through every embedding interface, against the Python call on one thread."""

import importlib
import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import sdss_fast as sf
from fuzz.kernels.c_api import CApi
from sdss_fast.library import build_library
from sdss_fast.torch import compute_surrogate

from .common import ROOT, make_objective_arrays


@pytest.fixture(scope="module")
def extensions(tmp_path_factory):
    """Build the C and Cython examples, and return their modules by language."""

    def build_extension(language):
        directory = tmp_path_factory.mktemp("build") / language
        shutil.copytree(ROOT / "examples" / language, directory)
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        subprocess.run(
            command, cwd=directory, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
        )
        sys.path.insert(0, str(directory))
        return importlib.import_module(f"sdss_{language}_example")

    return {language: build_extension(language) for language in ("c", "cython")}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return CApi.from_library(build_library(tmp_path_factory.mktemp("library"))[0])


def record_overheads(recorder, kernel_label, times):
    """Record every interface's time in `times` relative to `times["Python"]`."""
    python_seconds = times.pop("Python")
    for interface, seconds in times.items():
        recorder.start_row(
            "embedding",
            measure=f"{kernel_label} from {interface}, over the Python call",
            target="at most 1.1",
        )
        recorder.add_metric("result", seconds / python_seconds, at_most=1.1)


def test_linear_pass(recorder, extensions):
    (x,), (treatment,), weights = make_objective_arrays(2_000_000, 1, 5, 24)
    objective = sf.Objective([x], [treatment], weights, dtype="float32", n_threads=1, shuffle=False)
    theta = np.linspace(-0.1, 0.1, 96)
    numba_pass = runpy.run_path(str(ROOT / "examples/numba/consumer.py"))["evaluate_ranges"]
    linear = extensions["cython"].Linear().pack(x, treatment, weights, 5)
    contenders = {
        "Python": lambda: objective.value_and_grad(theta),
        "Numba": lambda: numba_pass(objective.packed, theta, np.array([0, len(x)])),
        "Cython": lambda: linear.evaluate_range(theta, 0, len(x)),
    }
    assert np.ptp([function()[0] for function in contenders.values()]) < 1e-8
    record_overheads(recorder, "The linear pass", recorder.time_contenders(contenders, rounds=8))


def test_score_kernel(recorder, extensions):
    (scores,), (treatment,), weights = make_objective_arrays(2_000_000, 1, 5, 5, "float64")
    tensors = [torch.from_numpy(scores)], [torch.from_numpy(treatment)], torch.from_numpy(weights)
    torch.set_num_threads(1)
    contenders = {
        "Python": lambda: sf.surrogate_value_and_grad([scores], [treatment], weights, n_threads=1)[
            0
        ],
        "Cython": lambda: extensions["cython"].surrogate(scores, treatment, weights)[0],
        "C": lambda: extensions["c"].surrogate(scores, treatment, weights, np.empty_like(scores)),
        "PyTorch": lambda: compute_surrogate(*tensors, [None], "product", 1.0)[0].item(),
    }
    assert np.ptp([function() for function in contenders.values()]) < 1e-12
    record_overheads(recorder, "The score kernel", recorder.time_contenders(contenders, rounds=8))


@pytest.mark.parametrize(
    ("k", "p", "dtype"), [(5, 24, "float32"), (2, 3, "float32"), (11, 37, "float64")]
)
def test_standalone_library(recorder, library, k, p, dtype):
    """Compare libsdss, compiled for a CPU family, with the JIT code for the host CPU."""
    (x,), (treatment,), weights = make_objective_arrays(1_000_000, 1, k, p, dtype)
    objective = sf.Objective([x], [treatment], weights, dtype=dtype, n_threads=1, shuffle=False)
    logs = [(k, treatment, weights, None)]
    handle = library.create_linear([x], logs)[1]
    theta = np.linspace(-0.1, 0.1, objective.size)
    scores = np.ascontiguousarray(x[:, :k])
    contenders = {
        ("linear pass", "Python"): lambda: objective.value_and_grad(theta)[0],
        ("linear pass", "libsdss"): lambda: library.evaluate_linear(
            handle, theta, 0, len(x), np.empty_like(theta)
        )[1],
        ("score kernel", "Python"): lambda: sf.surrogate_value_and_grad(
            [scores], [treatment], weights, n_threads=1
        )[0],
        ("score kernel", "libsdss"): lambda: library.evaluate_scores(
            [scores], [np.empty_like(scores)], logs
        )[1],
    }
    times = recorder.time_contenders(contenders, rounds=8)
    for kernel in "linear pass", "score kernel":
        expected = contenders[kernel, "Python"]()
        assert contenders[kernel, "libsdss"]() == pytest.approx(expected, rel=1e-5)
        kernel_times = {interface: times[kernel, interface] for interface in ("Python", "libsdss")}
        record_overheads(recorder, f"The {kernel} ({k} treatments, {dtype})", kernel_times)
    library.free_linear(handle)


def test_small_calls(recorder, extensions):
    (x,), (treatment,), weights = make_objective_arrays(64, 1, 3, 3)
    linear = extensions["cython"].Linear().pack(x, treatment, weights, 3)
    repeats = 20_000
    contenders = {
        "score kernel": lambda: extensions["cython"].surrogate(x, treatment, weights, repeats),
        "linear pass": lambda: linear.evaluate_range(np.ones(6), 0, 64, repeats),
    }
    for kernel, seconds in recorder.time_contenders(contenders).items():
        recorder.start_row(
            "embedding",
            measure=f"Microseconds for the {kernel} on 64 records from Cython, arithmetic included",
            target="at most 1",
        )
        recorder.add_metric("result", 1e6 * seconds / repeats, at_most=1)
