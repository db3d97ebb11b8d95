"""Interval coverage of the Markov method."""

import numpy as np
import pytest

import sdss_fast as sf

from .common import run_replications
from .episodes import get_environment

N_EPISODES = 3000
N_LOGS = 200
FIRST_SEED = 1000


def make_fixed_policy(name):
    """Return "always a coupon" for lifecycle, or the clinicians' modal treatment for sepsis."""
    if name == "lifecycle":
        return lambda rows: 3
    modal_treatments = get_environment(name).clinician_policy.argmax(axis=1)
    return lambda rows: modal_treatments[np.asarray(rows["state"], int)]


def estimate_values(seed, name, regime):
    """Return the value and interval bounds of the fixed policy, followed by those of `regime`."""
    environment = get_environment(name)
    data = environment.load(environment.simulate_table(N_EPISODES, FIRST_SEED + seed))
    fixed_policy = make_fixed_policy(name)
    fixed = sf.evaluate(lambda stage, history: fixed_policy(history), data, "markov")
    learnt = sf.evaluate(regime, data, "markov")
    return fixed.value, *fixed.interval, learnt.value, *learnt.interval


@pytest.mark.parametrize("name", ["lifecycle", "sepsis"])
def test_coverage(recorder, request, name):
    if name == "sepsis":
        request.getfixturevalue("real_data")
    environment = get_environment(name)
    data = environment.load(environment.simulate_table(20_000, 0))
    regime = sf.SDSS(shared=True, random_state=0).fit(data).regime_
    results = recorder.run_once(
        lambda: run_replications(estimate_values, name, regime, count=N_LOGS)
    )
    policies = {"fixed": make_fixed_policy(name), "learnt": regime.predict}
    for label, (values, lower, upper) in zip(policies, results.reshape(2, 3, N_LOGS), strict=True):
        true_value = environment.compute_value(policies[label])
        is_covered = (lower <= true_value) & (true_value <= upper) & (upper < np.inf)
        recorder.start_row(
            "markov",
            log=name,
            policy=label,
            true_value=true_value,
            bias=np.mean(values) - true_value,
            median_width=np.median(upper - lower),
            without_an_interval=int(np.sum(upper == np.inf)),
        )
        recorder.add_metric("covered, %", 100 * np.mean(is_covered), at_least=92, at_most=98)
