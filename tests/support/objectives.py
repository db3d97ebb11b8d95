"""Random arguments of `Objective`, and its comparison with the NumPy reference."""

import numpy as np

import sdss_fast as sf
from fuzz.kernels.inputs import TOLERANCE, assert_close


def make_objective_arguments(
    row_count=500,
    treatment_counts=(3, 4),
    feature_counts=(5, 3),
    seed=0,
    stage_weights=False,
    skipped_decisions=False,
    eligibility=False,
):
    """Return the keyword arguments of an objective with a stage for each of `treatment_counts`.

    Args:
        stage_weights: Give every stage a weight of either sign, not only the last a positive one.
        skipped_decisions: Include the treatment code -1.
        eligibility: Make 30% of the other treatments ineligible.
    """
    rng = np.random.default_rng(seed)
    min_code = -1 if skipped_decisions else 0
    treatments = [rng.integers(min_code, count, row_count) for count in treatment_counts]
    eligible = [rng.random((row_count, count)) < 0.7 for count in treatment_counts]
    for mask, codes in zip(eligible, treatments, strict=True):
        mask[np.flatnonzero(codes >= 0), codes[codes >= 0]] = True
    histories = [rng.normal(size=(row_count, count)) for count in feature_counts]
    if stage_weights:
        weights = rng.normal(size=(row_count, len(treatment_counts)))
    else:
        weights = rng.random(row_count) + 0.1
    return {
        "histories": histories,
        "treatments": treatments,
        "weights": weights,
        "n_treatments": list(treatment_counts),
        "eligible": eligible if eligibility else None,
    }


def add_lookups(arguments, level_counts=((7, 300), ()), sparse_stages=(), seed=0):
    """Return `arguments` with categories at each stage, and CSR histories at `sparse_stages`."""
    from scipy.sparse import csr_array

    rng = np.random.default_rng(seed)
    row_count = len(arguments["weights"])
    histories = [
        csr_array(history * (rng.random(history.shape) < 0.4))
        if stage in sparse_stages
        else history
        for stage, history in enumerate(arguments["histories"])
    ]
    codes = [
        rng.integers(counts, size=(row_count, len(counts))) if counts else None
        for counts in level_counts
    ]
    return arguments | {"histories": histories, "categories": codes, "n_levels": list(level_counts)}


def assert_matches_reference(arguments, dtype, seed=0):
    """Compare the value and the gradient at a random theta, and return the objective."""
    objective = sf.Objective(**arguments, dtype=dtype)
    theta = np.random.default_rng(seed).normal(0, 0.3, objective.size)
    value, gradient = objective.value_and_grad(theta)
    expected, expected_gradient = sf.reference.Objective(**arguments).value_and_grad(theta)
    unsigned = sf.reference.Objective(**arguments | {"weights": abs(arguments["weights"])})
    assert abs(value - expected) <= TOLERANCE[dtype] * unsigned.value_and_grad(theta)[0]
    assert_close(gradient, expected_gradient, TOLERANCE[dtype])
    assert gradient.dtype == np.float64
    return objective
