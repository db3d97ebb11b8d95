"""Run random cases of all compiled code against NumPy, under checks of its memory accesses.

Needs Linux and GCC. Repeat a failure with the build and the seed that it prints, and --cases 1.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from sdss_fast.library import TARGETS

from .c_api import CApi

_ROOT = Path(__file__).parents[2]
_BOUNDS_CHECKS = {"NUMBA_BOUNDSCHECK": "1"}
_GENERIC_CPU = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
# glibc then sets every bit of fresh memory, so a read of uninitialised scratch gives NaN.
_POISONED_HEAP = {"MALLOC_PERTURB_": "256"}


def _run(command, variables, directory=_ROOT):
    """Run a step of a build, and return its output."""
    result = subprocess.run(
        command, env=os.environ | variables, cwd=directory, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout.strip()


# A build function takes a temporary directory. It returns the worker's suites, its environment
# variables and its working directory.


def _select_numba(variables, directory):
    return ["numba"], variables | _POISONED_HEAP, _ROOT


def _build_libraries(variables, directory):
    """Build a libsdss for each target, and select those that this CPU can run."""
    paths = []
    for target in TARGETS:
        command = ["-m", "sdss_fast", "build-library", directory / target, "--target", target]
        _run([sys.executable, *command], variables)
        path = directory / target / "libsdss.so"
        if CApi.from_library(path).target:
            paths.append(str(path))
    return paths, _POISONED_HEAP, _ROOT


def _build_sanitized_extensions(directory):
    """Build a copy of the package with AddressSanitizer."""
    for name in "sdss_fast", "fuzz":
        shutil.copytree(_ROOT / name, directory / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(_ROOT / "setup.py", directory)
    shutil.copy(_ROOT / "pyproject.toml", directory)
    flags = {"CFLAGS": "-fsanitize=address -g1", "LDFLAGS": "-fsanitize=address"}
    _run([sys.executable, "setup.py", "build_ext", "--inplace"], flags, directory)
    runtimes = [
        _run(["gcc", f"-print-file-name={name}.so"], {}) for name in ("libasan", "libstdc++")
    ]
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything when it exits.
        "PYTHONMALLOC": "malloc",
    }
    return ["extensions"], variables, directory


BUILDS = {
    "numba-checked": partial(_select_numba, _BOUNDS_CHECKS),
    "numba-generic-checked": partial(_select_numba, _BOUNDS_CHECKS | _GENERIC_CPU),
    "numba": partial(_select_numba, {}),
    "libsdss-checked": partial(_build_libraries, _BOUNDS_CHECKS),
    "libsdss": partial(_build_libraries, {}),
    "extensions-sanitized": _build_sanitized_extensions,
}


def run_build(name, first_seed, case_count):
    """Run `case_count` cases of each of a build's suites, and return whether all passed."""
    has_passed = True
    with tempfile.TemporaryDirectory() as directory:
        suites, variables, working_directory = BUILDS[name](Path(directory))
        progress_path = Path(directory, "progress")
        progress_path.touch()
        for suite in suites:
            started = time.monotonic()
            arguments = map(str, [suite, first_seed, case_count, progress_path])
            status = subprocess.call(
                [sys.executable, "-m", f"{__package__}.worker", *arguments],
                env=os.environ | variables,
                cwd=working_directory,
            )
            label = f"{name} {Path(suite).parent.name}".strip()
            if status:
                last_case = progress_path.read_text().strip()
                print(f"{label}: FAILED with status {status}; the last case was {last_case}")
                has_passed = False
            else:
                print(f"{label}: {case_count:,} cases passed in {time.monotonic() - started:.0f} s")
    return has_passed


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.kernels", description=__doc__)
    parser.add_argument("--build", choices=BUILDS, nargs="+", default=list(BUILDS))
    parser.add_argument("--cases", type=int, default=20_000, help="for each build and target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    options = parser.parse_args()
    results = [run_build(name, options.seed, options.cases) for name in options.build]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
