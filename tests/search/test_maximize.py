"""The optimizers, schedules, penalties and stopping conditions of `maximize`."""

import os
import signal
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from tests.support.objectives import make_objective_arguments


class FunctionObjective:
    """An objective defined by two functions of theta."""

    def __init__(self, value, gradient):
        self.value_and_grad = lambda theta: (value(theta), gradient(theta))


class Iterate(NamedTuple):
    value: float
    start: int
    step: int
    theta: np.ndarray


QUADRATIC = FunctionObjective(lambda x: -((x - 3) ** 2).sum(), lambda x: -2 * (x - 3))


@pytest.mark.parametrize("objective_class", [sf.Objective, sf.reference.Objective])
@pytest.mark.parametrize(
    ("step_size", "expected_sizes"),
    [
        (40.0, [40.0] * 4),
        ([3, 200, 1, 50], [3, 200, 1, 50]),
        (lambda step: step + 1, [1, 2, 3, 4]),
        (sf.Constant(2), [2] * 4),
        (sf.InverseRoot(6), 6 / np.sqrt([1, 2, 3, 4])),
        (sf.Cosine(2), [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_gradient_ascent_matches_explicit_loop(objective_class, step_size, expected_sizes):
    reference = sf.reference.Objective(**make_objective_arguments())
    starts = np.random.default_rng(0).normal(size=(3, 19))
    iterates = []
    for start, theta in enumerate(starts):
        for step, size in enumerate([*expected_sizes, 0]):
            value, gradient = reference.value_and_grad(theta)
            iterates.append(Iterate(value, start, step, theta))
            theta = theta + size * gradient
    best = max(iterates, key=lambda iterate: iterate.value)

    objective = objective_class(**make_objective_arguments())
    result = sf.maximize(objective, starts, optimizer="gradient", step_size=step_size, n_steps=4)
    assert (result.start, result.step, result.stop_reason) == (best.start, best.step, "n_steps")
    assert result.value == pytest.approx(best.value, rel=1e-10)
    assert_close(result.theta, best.theta, 1e-10)
    assert_close(result.trace.values.ravel(), [iterate.value for iterate in iterates], 1e-10)


def test_adam_with_weight_decay_matches_explicit_loop():
    theta = np.array([0.0, 7.0])
    first_moment = 0
    second_moment = 0
    for step in range(1, 31):
        _, gradient = QUADRATIC.value_and_grad(theta)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        update = 0.1 * first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.999**step))
        theta = theta + update - 0.1 * 0.2 * theta
    result = sf.maximize(QUADRATIC, [0, 7], "adam", 0.1, 30, weight_decay=0.2)
    assert_close(result.last_thetas[0], theta, 1e-7)


def test_best_iterate_includes_first_and_last_and_ties_select_earliest():
    assert sf.maximize(QUADRATIC, [[0], [3]], step_size=5, n_steps=2).step == 0
    assert sf.maximize(QUADRATIC, [0], n_steps=3).step == 3
    assert sf.maximize(QUADRATIC, [[0], [2]], n_steps=0).start == 1
    saturating = FunctionObjective(lambda x: min(x[0], 2), np.ones_like)
    result = sf.maximize(saturating, [[0], [2], [1]], step_size=1, n_steps=4)
    assert (result.start, result.step) == (0, 2)


def test_nan_value_is_never_selected():
    partly_nan = FunctionObjective(lambda x: x[0] if x[0] < 2.5 else np.nan, np.ones_like)
    assert sf.maximize(partly_nan, [[np.nan], [9], [0]], step_size=1, n_steps=5).value == 2
    with pytest.raises(ValueError, match="NaN at every point"):
        sf.maximize(partly_nan, [9])
    starts = [np.full(19, np.nan), np.full(19, np.inf), np.zeros(19)]
    assert sf.maximize(sf.Objective(**make_objective_arguments()), starts, n_steps=2).start == 2


@pytest.mark.parametrize("objective_class", [sf.Objective, sf.reference.Objective])
def test_minibatches_are_shuffled_on_sorted_data(objective_class):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 2))
    treatments = np.sort(rng.integers(3, size=60_000))
    optimal_treatments = np.c_[np.zeros(60_000), x].argmax(axis=1)
    weights = 0.3 + (treatments == optimal_treatments)
    objective = objective_class([np.c_[x, np.ones(60_000)]], [treatments], weights)
    # 70 batches are less than an epoch, so in row order they would contain only treatment 0.
    minibatch = sf.maximize(objective, np.zeros(6), "adam", sf.Cosine(0.3), 70, batch_size=256)
    full_batch = sf.maximize(objective, np.zeros(6), "adam", sf.Cosine(0.3), 70)
    assert minibatch.value > 0.95 * full_batch.value


def test_batch_size_above_row_count_matches_full_batch():
    objective = sf.Objective(**make_objective_arguments())
    full_batch = sf.maximize(objective, np.zeros(19), n_steps=9, batch_size=None)
    oversized = sf.maximize(objective, np.zeros(19), n_steps=9, batch_size=10**6)
    assert_close(oversized.last_thetas, full_batch.last_thetas, 1e-12)


def test_plateau_schedule_reduces_oscillating_step_size():
    assert sf.maximize(QUADRATIC, [0], step_size=1.0, n_steps=40).value == -9
    assert sf.maximize(QUADRATIC, [0], step_size=sf.OnPlateau(1.0, 0.5, 3), n_steps=40).step == 4


def test_stalled_run_stops_or_reinitializes():
    step_function = FunctionObjective(lambda x: float(x[0] > 0), np.zeros_like)
    stopped = sf.maximize(step_function, [-1], patience=3)
    assert (stopped.stop_reason, stopped.trace.steps[-1]) == ("stalled", 3)
    for reinitialize in True, lambda rng: [5.0]:
        restarted = sf.maximize(
            step_function, [-1], n_steps=60, patience=3, reinitialize=reinitialize
        )
        assert restarted.value == 1
        assert restarted.n_reinitializations > 0


@pytest.mark.parametrize(("optimizer", "step_size"), [("gradient", 0.1), ("adam", sf.Cosine(0.05))])
def test_group_lasso_converges_to_closed_form_solution(optimizer, step_size):
    target = np.array([3.0, 4.0, 0.1, -0.2, 1.0])
    objective = FunctionObjective(lambda x: -0.5 * ((x - target) ** 2).sum(), lambda x: target - x)
    result = sf.maximize(
        objective,
        np.ones(5),
        optimizer,
        step_size,
        2000,
        group_lasso=0.5**0.5,
        groups=[[0, 1], [2, 3]],
    )
    np.testing.assert_allclose(result.theta, [2.4, 3.2, 0, 0, 1], rtol=1e-3)


def test_callback_and_time_limit_stop_search():
    reported_values = []

    def stop_at_step_5(progress):
        reported_values.append(progress.values[0])
        return progress.step == 5

    result = sf.maximize(QUADRATIC, [0], callback=stop_at_step_5)
    assert result.stop_reason == "callback"
    assert reported_values == result.trace.values[0].tolist()
    objective = sf.Objective(**make_objective_arguments())
    for options in {}, {"batch_size": 64, "check_every": 10**7}:
        result = sf.maximize(objective, np.zeros(19), n_steps=10**7, time_limit=0.1, **options)
        assert result.stop_reason == "time_limit"


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_sigint_during_kernel_call_preserves_best_iterate():
    objective = sf.Objective(**make_objective_arguments(100_000), hidden_layers=(64, 64))
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as exc_info:  # Uninterrupted, this would take an hour.
        sf.maximize(
            objective,
            objective.random_starts(1, 0),
            n_steps=10**6,
            batch_size=8192,
            check_every=10**6,
            callback=lambda _: timer.start(),
        )
    result = exc_info.value.result
    assert result.stop_reason == "interrupted"
    assert objective.value_and_grad(result.theta)[0] == result.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "newton"}, "optimizer"),
        ({"step_size": -1}, "step sizes"),
        ({"step_size": [1, 1], "n_steps": 3}, "2 entries for 3 steps"),
        ({"batch_size": 10}, "n_records"),
        ({"groups": [[0], [0]]}, "groups"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        sf.maximize(QUADRATIC, [0], **options)
