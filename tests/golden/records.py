"""Read, write and compare records. A case's results are {quantity: flat list of values}."""

import json
import platform
from importlib.metadata import version

import llvmlite.binding
import numba
import numpy as np

CANDIDATE_NAMES = "candidate names"
"""The quantity that holds display text. A change in it is listed, but is not a difference."""
LIBRARIES = "numpy", "scipy", "numba", "llvmlite", "lightgbm", "scikit-learn"


def get_platform():
    """Return what the bits of a result depend on, apart from this package."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "libc": " ".join(platform.libc_ver()),
        "cpu": numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name(),
        "instruction sets": np.show_config(mode="dicts")["SIMD Extensions"].get("found", []),
        **{library: version(library) for library in LIBRARIES},
    }


def compare_platforms(recorded):
    """Return a line for each entry in which this platform differs from `recorded`."""
    return [
        f"{key} is {value}, recorded with {recorded.get(key)}"
        for key, value in get_platform().items()
        if value != recorded.get(key)
    ]


def write_record(path, platform, cases):
    """Write JSON Lines: `platform`, then one [case, quantity, values] per line. Floats are exact."""
    rows = [platform]
    for case, results in cases.items():
        rows += ([case, quantity, values] for quantity, values in results.items())
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def read_record(path):
    """Return the platform and {case: results} that `write_record` wrote to `path`."""
    platform, *rows = map(json.loads, path.read_text().splitlines())
    cases = {}
    for case, quantity, values in rows:
        cases.setdefault(case, {})[quantity] = values
    return platform, cases


def compare_results(expected, actual, tolerance=0.0):
    """Return a line for each quantity that differs by more than the relative `tolerance`."""
    lines = []
    for quantity in {**expected, **actual}:
        if quantity == CANDIDATE_NAMES:
            continue
        if quantity not in expected:
            lines.append(f"{quantity}: not in the record")
        elif quantity not in actual:
            lines.append(f"{quantity}: no longer computed")
        elif difference := describe_difference(expected[quantity], actual[quantity], tolerance):
            lines.append(f"{quantity}: {difference}")
    return lines


def list_renamed_candidates(expected, actual):
    pairs = zip(expected.get(CANDIDATE_NAMES, ()), actual.get(CANDIDATE_NAMES, ()), strict=False)
    return [f"candidate {old!r} is now {new!r}" for old, new in pairs if old != new]


def describe_difference(expected, actual, tolerance):
    """Return the size of the difference between two flat lists, or None if they agree."""
    if len(expected) != len(actual):
        return f"{len(actual)} values, expected {len(expected)}"
    # A repr tells all floats apart, even the two zeros, and makes NaN equal to itself.
    changed = [
        pair for pair in zip(expected, actual, strict=True) if repr(pair[0]) != repr(pair[1])
    ]
    if not changed:
        return None
    summary = f"{len(changed)} of {len(expected)} values differ"
    for old, new in changed:
        if not (is_finite_float(old) and is_finite_float(new)):
            return f"{summary}, such as {new!r}, expected {old!r}"
    error = max(abs(new - old) for old, new in changed)
    scale = max(abs(value) for value in filter(is_finite_float, expected)) or 1.0
    if tolerance and error <= tolerance * scale:
        return None
    return f"{summary}, by up to {error:.3g} (relative {error / scale:.3g})"


def is_finite_float(value):
    return isinstance(value, float) and np.isfinite(value)
