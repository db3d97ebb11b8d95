"""The examples, built and run outside the checkout against an installed wheel."""

import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdss_fast as sf
from fuzz.kernels.inputs import TOLERANCE, assert_close
from tests.support import ROOT
from tests.support.objectives import add_lookups, make_objective_arguments
from tests.support.processes import run_python

NUMBA_EXAMPLE = runpy.run_path(str(ROOT / "examples/numba/consumer.py"))

# The data, expected results and helpers that the scripts of the Cython and C tests share.
SCRIPT_PRELUDE = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import pytest
import sdss_fast as sf

rng = np.random.default_rng(0)
x = rng.normal(size=(5000, 4))
treatments = rng.integers(-1, 4, 5000)
weights = rng.random(5000)
theta = rng.normal(size=12)
expected_value, (expected_gradient,) = sf.reference.surrogate_value_and_grad([x], [treatments], weights)
reference = sf.reference.Objective([x], [treatments], weights)

def assert_close(actual, expected, tolerance=1e-10):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()

def run_on_threads(function):
    return list(ThreadPoolExecutor(4).map(function, range(8)))
"""


@pytest.mark.slow
@given(boundaries=st.lists(st.integers(0, 333), max_size=5))
def test_numba_record_ranges_match_reference(boundaries):
    """Check float64 only; test_cython_example_matches_reference covers float32."""
    arguments = make_objective_arguments(
        333, stage_weights=True, skipped_decisions=True, eligibility=True
    )
    arguments = add_lookups(arguments, ((), (4,)), sparse_stages=[0])
    dense_theta = np.linspace(-1, 1, 19)
    theta = np.r_[dense_theta, dense_theta[:12]]
    boundaries = sorted([100, *boundaries, 333])
    packed = sf.Objective(**arguments, shuffle=False).packed
    value, gradient = NUMBA_EXAMPLE["evaluate_ranges"](packed, theta, np.array(boundaries))

    reference = sf.reference.Objective(**arguments)
    expected, expected_gradient = reference.value_and_grad(theta, slice(boundaries[0], None))
    row_fraction = 1 - boundaries[0] / 333
    assert value == pytest.approx(row_fraction * expected, abs=TOLERANCE["float64"] / 10)
    assert_close(gradient, row_fraction * expected_gradient, TOLERANCE["float64"])


def test_numba_per_record_kernel_matches_reference_and_checks_bounds():
    arguments = make_objective_arguments(50, (7,), (7,))
    scores = arguments["histories"][0]
    treatments = arguments["treatments"][0]
    weights = arguments["weights"]
    expected, (expected_gradient,) = sf.reference.surrogate_value_and_grad(
        [scores], [treatments], weights
    )
    value, gradient = NUMBA_EXAMPLE["evaluate_records"](scores, treatments, weights)
    assert_close(value, expected, 1e-10)
    assert_close(gradient, expected_gradient, 1e-10)
    with pytest.raises(ValueError, match="treatment"):
        sf.kernels.phi(scores[0], 7)
    packed = sf.Objective(**arguments, shuffle=False).packed
    with pytest.raises(ValueError, match="range"):
        sf.kernels.pass_over(packed, np.zeros(42), 0, 51, np.zeros(42))


def test_kernel_import_loads_no_other_package_and_changes_no_setting():
    code = """
import os, sys, numpy, numba, numba.extending
def get_imported_packages():
    return {name.split(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
def get_settings():
    return dict(os.environ), numpy.geterr(), dict(vars(numba.config))
initial_packages = get_imported_packages()
initial_settings = get_settings()
import sdss_fast.kernels
print(get_imported_packages() - initial_packages, get_settings() == initial_settings)
"""
    assert run_python(code) == "{'sdss_fast'} True\n"


def find_or_build_wheel(directory):
    """Return the wheel at SDSS_FAST_WHEEL, which CI sets, or build one from the sdist in `directory`."""
    wheel = Path(os.environ.get("SDSS_FAST_WHEEL", ""))
    if wheel.is_file():
        return wheel
    code = "import runpy; runpy.run_module('build', run_name='__main__', alter_sys=True)"
    run_python(
        code, "--no-isolation", "--outdir", directory, ROOT, env={"CFLAGS": "-O0"}, cwd=directory
    )
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def example_runner(tmp_path_factory):
    """Return a function that runs code in a copy of an example's directory, against the wheel."""
    directory = tmp_path_factory.mktemp("installation")
    site_directory = directory / "site"
    shutil.unpack_archive(find_or_build_wheel(directory), site_directory, "zip")
    # Cache entries are validated against their source, so the wheel can reuse the checkout's.
    kernel_cache = ROOT / "sdss_fast/kernels/__pycache__"
    if kernel_cache.exists():
        ignore = shutil.ignore_patterns("*.pyc", ".*", "*.tmp")
        shutil.copytree(
            kernel_cache, site_directory / "sdss_fast/kernels/__pycache__", ignore=ignore
        )
    shutil.copytree(ROOT / "examples", directory / "examples")
    env = {"PYTHONPATH": str(site_directory), "CFLAGS": "-O0"}
    include_path = run_python(
        "import sdss_fast; print(sdss_fast.get_include())", env=env, cwd=directory
    )
    assert include_path.startswith(str(directory))
    assert (site_directory / "sdss_fast/py.typed").exists()

    def run_in_example(example, code, *arguments):
        return run_python(code, *arguments, env=env, cwd=directory / "examples" / example)

    return run_in_example


def test_cython_example_matches_reference(example_runner):
    example_runner("cython", Path("setup.py"), "build_ext", "--inplace")
    code = """
import sdss_cython_example as example

for dtype, tolerance in ("f4", 1e-4), ("f8", 1e-10):
    fortran_x = np.asfortranarray(x, dtype)
    strided_weights = np.repeat(weights, 2).astype(dtype)[::2]
    for value, gradient in run_on_threads(lambda _: example.surrogate(fortran_x, treatments, strided_weights)):
        assert_close(np.array(value), expected_value, tolerance)
        assert_close(gradient, expected_gradient, tolerance)
    linear = example.Linear().pack(fortran_x, treatments, strided_weights, 4)
    partial_gradients = run_on_threads(lambda i: linear.evaluate_range(theta, 625 * i, 625 * (i + 1))[1])
    assert_close(sum(partial_gradients), reference.value_and_grad(theta)[1], tolerance)
with pytest.raises(ValueError, match="status 2"):
    linear.evaluate_range(theta[:5], 0, 10)
with pytest.raises(ValueError, match="status 2"):
    linear.evaluate_range(theta, 0, 5001)
with pytest.raises(ValueError, match="status 3"):
    linear.evaluate_range(theta * np.nan, 0, 10)
with pytest.raises(ValueError, match="status 3"):
    example.surrogate(x, treatments + 1, weights)
with pytest.raises(ValueError, match="stage 1 treatments, row"):
    example.Linear().pack(x, treatments, weights, 2)
print("passed")
"""
    assert example_runner("cython", SCRIPT_PRELUDE + code) == "passed\n"


def test_c_example_matches_reference(example_runner):
    example_runner("c", Path("setup.py"), "build_ext", "--inplace")
    code = """
import sdss_c_example as example

def check_surrogate_and_ascend(_):
    gradient = np.empty_like(x)
    value = example.surrogate(x, treatments, weights, gradient)
    assert_close(np.array(value), expected_value)
    assert_close(gradient, expected_gradient)
    final_theta = theta.copy()
    example.climb(x, treatments, weights, final_theta, 0.5, 3)
    return final_theta

expected_theta = theta
for _ in range(3):
    expected_theta = expected_theta + 0.5 * reference.value_and_grad(expected_theta)[1]
for final_theta in run_on_threads(check_surrogate_and_ascend):
    assert_close(final_theta, expected_theta)
with pytest.raises(ValueError, match="status 2"):
    example.surrogate(x[:0], treatments[:0], weights[:0], x[:0])
print("passed")
"""
    assert example_runner("c", SCRIPT_PRELUDE + code) == "passed\n"


def test_numba_example_per_record_and_range_values_match(example_runner):
    output = example_runner(
        "numba", "import runpy; runpy.run_path('consumer.py', run_name='__main__')"
    )
    per_record_value, range_value = (float(line.split()[-1]) for line in output.splitlines())
    assert per_record_value == pytest.approx(range_value, rel=1e-12)


@pytest.mark.parametrize(
    "script", ["scipy/lbfgs.py", "splines/spline_scores.py", "pytorch/train.py"]
)
@pytest.mark.slow
def test_example_learns_optimal_rule(example_runner, script):
    if script.startswith("pytorch"):
        pytest.importorskip("torch")
    example, file_name = os.path.split(script)
    output = example_runner(
        example, f"import runpy; runpy.run_path('{file_name}', run_name='__main__')"
    )
    accuracy = float(output.split()[-1])
    assert accuracy > 0.95
