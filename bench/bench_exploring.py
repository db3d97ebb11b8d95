"""Interval coverage for the value of a softmax policy."""

import functools

import numpy as np
import pytest
from scipy.special import softmax

import sdss_fast as sf

from . import logs
from .common import run_replications

N_RECORDS = 4000
N_ITEMS = 300
N_STUDIES = 1000


def simulate_stage(seed, n, world_seed, previous_click):
    """Return one stage of a catalogue log, in which `previous_click` doubles the click rate."""
    log = logs.simulate_catalogue(n, N_ITEMS, seed, world_seed)
    means = log.means * (1 + previous_click[:, None])
    slots = (log.candidates == log.item[:, None]).argmax(axis=1)
    click = np.random.default_rng([seed, 1]).random(n) < means[np.arange(n), slots]
    return log._replace(click=click.astype(float), means=means)


def compute_target_probabilities(log):
    """Return the target policy's (n, 20) probabilities.

    It penalises item feature 0, which the behaviour policy favours, and has a user-item interaction.
    """
    features = log.items[log.candidates]
    logits = 0.5 * features[:, :, 1] * (1 + log.users[:, :1]) - 0.2 * features[:, :, 0]
    return softmax(logits, axis=1)


@functools.cache
def compute_true_value(world_seed, n_stages):
    """Return the target policy's expected clicks over `n_stages` (1 or 2), by Monte Carlo."""

    def compute_click_rate(first_seed):
        rates = []
        for seed in range(first_seed, first_seed + 8):
            log = logs.simulate_catalogue(250_000, N_ITEMS, seed, world_seed)
            rates.append((compute_target_probabilities(log) * log.means).sum(axis=1).mean())
        return np.mean(rates)

    first_rate = compute_click_rate(10**6)
    if n_stages == 1:
        return first_rate
    return first_rate + compute_click_rate(2 * 10**6) * (1 + first_rate)


def estimate_value(seed, n_stages, known_propensities):
    """Return the world seed, the estimate and its interval bounds for one simulated study."""
    world_seed = seed % 3
    stages = []
    previous_click = np.zeros(N_RECORDS)
    for t in range(n_stages):
        stages.append(simulate_stage(10 + 2 * seed + t, N_RECORDS, world_seed, previous_click))
        previous_click = stages[-1].click
    users, items, candidates, treatments, propensities, clicks, _ = zip(*stages, strict=True)
    histories = [users[0]]
    for stage_users in users[1:]:
        histories.append(np.c_[stage_users, users[0], items[0][treatments[0]], clicks[0]])
    data = sf.Trajectories(
        histories,
        treatments,
        sum(clicks),
        propensities if known_propensities else None,
        candidates=candidates,
        treatment_features=items,
    )
    estimate = sf.evaluate(list(map(compute_target_probabilities, stages)), data, random_state=seed)
    return world_seed, estimate.value, *estimate.interval


@pytest.mark.parametrize(("n_stages", "known_propensities"), [(1, True), (2, True), (1, False)])
def test_softmax(recorder, n_stages, known_propensities):
    count = N_STUDIES if known_propensities else N_STUDIES // 4
    world_seeds, values, lower, upper = recorder.run_once(
        lambda: run_replications(estimate_value, n_stages, known_propensities, count=count)
    )
    true_values = np.array([compute_true_value(int(seed), n_stages) for seed in world_seeds])
    is_covered = (lower <= true_values) & (true_values <= upper) & (upper < np.inf)
    errors = values - true_values
    recorder.start_row(
        "softmax",
        stages=n_stages,
        propensities="known" if known_propensities else "estimated",
        studies=count,
    )
    recorder.add_metric("covered, %", 100 * np.mean(is_covered), at_least=93, at_most=97)
    recorder.add_cells({"without an interval, %": 100 * np.mean(upper == np.inf)})
    recorder.add_cells({"bias, in standard deviations": np.mean(errors) / np.std(errors)})
