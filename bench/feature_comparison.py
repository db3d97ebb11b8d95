"""Inputs and the row format shared by the "features" and "fits" tables."""

import numpy as np
import pandas as pd

import sdss_fast as sf

from .common import measure_peak_memory, simulate_study

LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
}


def simulate_with_layout(shape, layout, dtype="float32"):
    """Return `simulate_study(*shape)` with the histories in the memory layout `layout`."""
    histories, treatments, outcome = simulate_study(*shape, dtype)
    return [LAYOUTS[layout](history) for history in histories], treatments, outcome


def compare_with_baselines(
    recorder,
    feature,
    input_label,
    function,
    baselines,
    at_most=1.0,
    repeats=1,
    rounds=2,
    table="features",
):
    """Record the time of `function` against the fastest of `baselines`, a dict of functions.

    `at_most` is the target for the ratio of the two times.
    """
    times = recorder.time_contenders(
        {"ours": function, **baselines}, rounds, repeats, warm_up=False
    )
    fastest = min(baselines, key=times.get)
    baseline_label = fastest if at_most == 1 else f"{fastest} (target: {at_most})"
    recorder.start_row(
        table,
        feature=feature,
        input=input_label,
        ms=1e3 * times["ours"],
        peak_MB=round(measure_peak_memory(function)),
        baseline=baseline_label,
        its_ms=1e3 * times[fastest],
    )
    recorder.add_metric("ratio", times["ours"] / times[fastest], at_most=at_most)


def format_shape(n, n_stages, k, p):
    return f"{n:,} x {n_stages} x {k} x {p}"


def simulate_table(n, n_levels=300, p=8, seed=0):
    """Return a frame with a categorical covariate, and the keyword arguments of `from_table`."""
    (x,), (treatment,), outcome = simulate_study(n, 1, 3, p, "float64", seed)
    names = [f"x{j}" for j in range(p)]
    sites = np.array([f"site {i}" for i in range(n_levels)])
    frame = pd.DataFrame(x.round(4), columns=names).assign(
        site=sites[np.random.default_rng(seed).integers(n_levels, size=n)],
        arm=np.array(["x", "y", "z"])[treatment],
        y=outcome.round(4),
    )
    return frame, {"outcome": "y", "stages": [sf.Stage("arm", [*names, "site"], 1 / 3)]}
