"""Censored survival times: interval coverage, the size of the joint test, regret and time."""

import itertools

import numpy as np
import pytest

import sdss_fast as sf
from tests.support import survival

from .common import run_replications

N_PEOPLE = 500
N_TRIALS = 1000
FIRST_SEED = 1000
CENSORING_RATE = 0.093  # Censors 30% of the records.
EMBEDDED_REGIMES = list(itertools.product((0, 1), repeat=2))


def analyze_trial(seed, estimand):
    """Return the censored fraction, then the value and interval bounds of five estimates.

    These are the four embedded regimes, and the doubly robust estimate of the regime (1, 0).
    """
    table = survival.simulate_smart(N_PEOPLE, FIRST_SEED + seed)
    data = survival.load_smart(table, estimand)
    estimates = [*sf.embedded_regimes(data).values.values(), sf.evaluate([1, 0], data, repeats=1)]
    results = [1 - data.endpoint.follow_up.is_complete.mean()]
    for estimate in estimates:
        results += [estimate.value, *estimate.interval]
    return results


@pytest.mark.parametrize("estimand", ["rmst", "probability"])
def test_coverage(recorder, estimand):
    def compute_true_value(regime):
        return survival.simulate_true_value(
            lambda stage, _: regime[stage - 1], estimand, row_count=2 * 10**6
        )

    censored_fractions, *results = recorder.run_once(
        lambda: run_replications(analyze_trial, estimand, count=N_TRIALS)
    )
    values, lower, upper = np.reshape(results, (5, 3, -1)).transpose(1, 0, 2)
    regime_values = {regime: compute_true_value(regime) for regime in EMBEDDED_REGIMES}
    true_values = np.array([*regime_values.values(), regime_values[1, 0]])[:, None]
    is_covered = (lower <= true_values) & (true_values <= upper) & (upper < np.inf)
    groups = {"the four embedded regimes": slice(4), "one of them, doubly robust": slice(4, 5)}
    for label, rows in groups.items():
        bias = np.mean(values[rows] - true_values[rows])
        coverage = 100 * is_covered[rows].mean(axis=1)
        recorder.start_row("censored coverage", estimand=estimand, intervals=label)
        recorder.add_cells({"censored, %": 100 * censored_fractions.mean()})
        recorder.add_cells({"bias, in standard deviations": bias / values[rows].std(axis=1).mean()})
        recorder.add_metric("least covered, %", coverage.min(), at_least=93, at_most=97)
        recorder.add_metric("most", coverage.max(), at_least=93, at_most=97)


def compute_null_p_value(seed):
    table = survival.simulate_smart(N_PEOPLE, FIRST_SEED + seed, effect=0)
    return sf.embedded_regimes(survival.load_smart(table)).p_value


def test_joint_test_size(recorder):
    p_values = recorder.run_once(lambda: run_replications(compute_null_p_value, count=N_TRIALS))
    recorder.start_row("censored", measure="Joint tests below 0.05 where no regime differs, %")
    recorder.add_metric("result", 100 * np.mean(p_values < 0.05), at_most=6.5)


def compute_learnt_values(seed, n):
    """Return the true values of the regimes learnt from a trial with and without censoring."""
    values = []
    for censoring_rate in CENSORING_RATE, 0:
        table = survival.simulate_smart(n, FIRST_SEED + seed, censoring_rate)
        regime = sf.SDSS(random_state=seed, n_threads=1).fit(survival.load_smart(table)).regime_
        values.append(survival.simulate_true_value(survival.to_policy(regime)))
    return values


def compute_threshold_policy_value(threshold):
    return survival.simulate_true_value(
        lambda stage, x: x["x2"] < threshold if stage == 1 else x["marker"] < -0.3
    )


@pytest.mark.parametrize(("n", "count"), [(1000, 30), (12_000, 16)])
def test_regret(recorder, n, count):
    optimal_value = max(map(compute_threshold_policy_value, np.linspace(0.1, 0.6, 11)))
    values = recorder.run_once(lambda: run_replications(compute_learnt_values, n, count=count))
    censored_regret, uncensored_regret = optimal_value - values.mean(axis=1)
    recorder.start_row(
        "censored", measure=f"Regret with 30% censored over that with none, {count} trials of {n:,}"
    )
    recorder.add_metric("result", censored_regret / uncensored_regret, at_most=1.5)


@pytest.mark.usefixtures("_kernels_loaded")
def test_million_records(recorder):
    censored = survival.simulate_smart(10**6, 0, CENSORING_RATE)
    uncensored = survival.simulate_smart(10**6, 0, 0)
    uncensored["y"] = uncensored["time"].clip(upper=survival.HORIZON)
    stages = [
        sf.Stage(stage.treatment, stage.covariates, 0.5, optional=True) for stage in survival.STAGES
    ]
    contenders = {
        "censored": lambda: sf.SDSS(random_state=0).fit(survival.load_smart(censored)),
        "uncensored": lambda: sf.SDSS(random_state=0).fit(uncensored, outcome="y", stages=stages),
    }
    times = recorder.time_contenders(contenders, rounds=1, repeats=1, warm_up=False)
    recorder.start_row(
        "censored", measure="Time to fit a million censored records over that for plain numbers"
    )
    recorder.add_metric("result", times["censored"] / times["uncensored"], at_most=3)
