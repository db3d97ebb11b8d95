"""Interval coverage under nonlinear confounding, and the time of the nuisance models."""

from functools import cache

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit, softmax

import sdss_fast as sf

from .common import run_replications

N_STUDIES = 200
EFFECT = 0.2
# The confounder, severity of illness, as a function of the covariates.
ONE_STAGE_SEVERITY = {
    "linear": lambda x: x[:, 0],
    "square": lambda x: (x[:, 0] ** 2 - 1) / 1.4,
    "product": lambda x: x[:, 0] * x[:, 1],
    "step": lambda x: 2.0 * (x[:, 0] > 0.5) - 0.6,
    "abnormal": lambda x: 2.0 * (np.abs(x[:, 0]) > 1) - 0.7,
    "both": lambda x: 2.3 * ((x[:, 0] > 0) & (x[:, 1] > 0)) - 0.6,
    "agree": lambda x: np.sign(x[:, 4] - 0.5) * np.sign(x[:, 5] - 0.5),
    "slanted step": lambda x: 1.8 * (x[:, 0] + x[:, 1] - x[:, 2] > 0.3) - 0.8,
}
# The severity before each of two decisions, and the number of treatments.
TWO_STAGE_DESIGNS = {
    "band, then stripes": (
        lambda x: 2.0 * (np.abs(x[:, 1] - 0.3) < 0.6) - 0.9,
        lambda x: 1.2 * np.sin(2.5 * x[:, -1]),
        3,
    ),
    "corner, then a flag times a number": (
        lambda x: 1.8 * ((x[:, 2] > -0.5) & (x[:, 3] < 0.5)) - 0.9,
        lambda x: (2 * x[:, 4] - 1) * np.tanh(2 * x[:, -1]),
        4,
    ),
    "ring, then step": (
        lambda x: 1.8 * (np.hypot(x[:, 2], x[:, 3]) > 1.2) - 0.9,
        lambda x: 1.5 * (x[:, -1] > 0.4) - 0.6,
        3,
    ),
}


def draw_covariates(rng, n):
    return np.c_[rng.standard_normal((n, 4)), rng.integers(2, size=(n, 2))]


def simulate_one_stage(seed, shape, n, is_deterministic=False):
    """Return data in which severity lowers the outcome and raises the probability of treatment.

    With `is_deterministic`, exactly the records with positive severity are treated.
    """
    rng = np.random.default_rng(seed)
    x = draw_covariates(rng, n)
    severity = ONE_STAGE_SEVERITY[shape](x)
    if is_deterministic:
        is_treated = severity > 0
    else:
        is_treated = rng.random(n) < 0.1 + 0.8 * expit(1.5 * severity)
    outcome = EFFECT * is_treated - severity + rng.standard_normal(n)
    return sf.Trajectories([x], [is_treated.astype(int)], outcome)


def simulate_two_stages(seed, shape, n, fixed_treatment=None):
    """Return histories, treatments and outcomes. Severity favours the higher treatment codes.

    The first treatment shifts a second-stage marker. `fixed_treatment` overrides the assignment.
    """
    rng = np.random.default_rng(seed)
    *severity_functions, k = TWO_STAGE_DESIGNS[shape]
    history = draw_covariates(rng, n)
    outcome = rng.standard_normal(n)
    histories = []
    treatments = []
    for compute_severity in severity_functions:
        severity = compute_severity(history)
        probabilities = 0.3 / k + 0.7 * softmax(np.outer(severity, np.linspace(-1, 1, k)), axis=1)
        treatment = (probabilities.cumsum(axis=1)[:, :-1] < rng.random((n, 1))).sum(axis=1)
        if fixed_treatment is not None:
            treatment = np.full(n, fixed_treatment)
        histories.append(history)
        treatments.append(treatment)
        outcome += EFFECT * treatment - severity
        history = np.c_[history, np.eye(k)[treatment, 1:], 0.2 * treatment + rng.standard_normal(n)]
    return histories, treatments, outcome


@cache
def compute_two_stage_gain(shape):
    """Return the true gain of always treatment 2 over always treatment 0."""

    def compute_value(treatment):
        *_, outcome = simulate_two_stages(0, shape, 2 * 10**6, treatment)
        return outcome.mean()

    return compute_value(2) - compute_value(0)


def estimate_gain(seed, shape, n):
    """Return the estimated gain and its interval bounds in one simulated study."""
    if shape in ONE_STAGE_SEVERITY:
        data = simulate_one_stage(seed, shape, n)
        estimate = sf.evaluate([1], data, compare={"other": [0]})
    else:
        data = sf.Trajectories(*simulate_two_stages(seed, shape, n))
        estimate = sf.evaluate([2, 2], data, compare={"other": [0, 0]})
    gain = estimate.gains["other"]
    return gain.value, *gain.interval


@pytest.mark.parametrize(
    ("shape", "n"),
    [
        *((shape, n) for n in (2000, 20_000) for shape in ONE_STAGE_SEVERITY),
        *((shape, 2000) for shape in TWO_STAGE_DESIGNS),
    ],
)
def test_coverage(recorder, shape, n):
    true_gain = EFFECT if shape in ONE_STAGE_SEVERITY else compute_two_stage_gain(shape)
    values, lower, upper = recorder.run_once(
        lambda: run_replications(estimate_gain, shape, n, count=N_STUDIES)
    )
    has_interval = np.isfinite(lower)
    is_covered = has_interval & (lower < true_gain) & (true_gain < upper)
    recorder.start_row(
        "confounding", sickness=shape, records=n, bias=round(values.mean() - true_gain, 3)
    )
    recorder.add_cells(
        {
            "mean width": np.mean((upper - lower)[has_interval]),
            "intervals given": int(has_interval.sum()),
        }
    )
    recorder.add_metric("% of studies covered", 100 * np.mean(is_covered), at_least=90)


def detect_deterministic_assignment(seed, shape):
    """Return whether the estimate, and whether the fit's summary, report the lack of overlap."""
    data = simulate_one_stage(seed, shape, 2000, is_deterministic=True)
    summary = sf.SDSS(random_state=seed, n_threads=1).fit(data).summary()
    return not sf.evaluate([1], data).reliable, "no overlap" in summary


def test_deterministic_assignment(recorder):
    results = recorder.run_once(
        lambda: [
            run_replications(detect_deterministic_assignment, shape, count=5)
            for shape in ONE_STAGE_SEVERITY
        ]
    )
    for source, is_detected in zip(
        ("estimate", "regime's summary"), np.hstack(results), strict=True
    ):
        recorder.start_row(
            "cross-fitting", measure=f"% of 35 protocols, of every shape, that the {source} reports"
        )
        recorder.add_metric("result", 100 * is_detected.mean(), at_least=100)


@pytest.mark.parametrize("n", [2000, 20_000, 300_000])
def test_time(recorder, n):
    data = simulate_one_stage(0, "both", n)
    models = {
        "outcome_model": LGBMRegressor(verbose=-1),
        "propensity_model": LGBMClassifier(verbose=-1),
    }
    contenders = {
        "ours": lambda: sf.evaluate([1], data),
        "boosting": lambda: sf.evaluate([1], data, **models),
    }
    times = recorder.time_contenders(contenders, rounds=2, repeats=1)
    recorder.start_row(
        "cross-fitting",
        measure=f"One round at {n:,} records, over the time with LightGBM for both models",
    )
    recorder.add_metric("result", times["ours"] / times["boosting"], at_most=3)
