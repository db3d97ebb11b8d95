"""One rule shared by many stages, against fitted Q iteration with LightGBM."""

import lightgbm
import numpy as np
import pytest

import sdss_fast as sf

from .common import time_call
from .episodes import get_environment

pytestmark = pytest.mark.usefixtures("_kernels_loaded")
FIRST_SEED = 1000  # The defaults were tuned on lower seeds.


def fit_boosted_q_iteration(table, state_columns, n_iterations=12):
    """Return the greedy policy of fitted Q iteration on a lifecycle `table`.

    Twelve iterations exceed the duration of the fatigue from a push. The rows are binned only once.
    """
    table = table.sort_values(["user", "week"])
    x = table[list(state_columns)].to_numpy()
    rewards = table["reward"].to_numpy()
    has_next_row = np.r_[np.diff(table["user"]) == 0, False]
    dataset = lightgbm.Dataset(
        np.c_[x, table["action"]],
        rewards,
        categorical_feature=[len(state_columns)],
        params={"verbose": -1},
    )
    settings = {"objective": "l2", "learning_rate": 0.15, "min_data_in_leaf": 200, "verbose": -1}

    def predict_q_values(model, states):
        return np.transpose(
            [model.predict(np.c_[states, np.full(len(states), action)]) for action in range(4)]
        )

    model = lightgbm.train(settings, dataset, 50)
    for _ in range(n_iterations - 1):
        next_values = np.roll(predict_q_values(model, x).max(axis=1), -1)
        model = lightgbm.train(
            settings, dataset.set_label(rewards + has_next_row * next_values), 50
        )
    return lambda rows: predict_q_values(model, rows.to_numpy()).argmax(axis=1)


def test_lifecycle(recorder):
    lifecycle = get_environment("lifecycle")

    def run_sample(seed):
        table = lifecycle.simulate_table(20_000, seed)
        model, seconds = time_call(lambda: sf.SDSS(random_state=seed).fit(lifecycle.load(table)))
        value = lifecycle.compute_value(model.predict, 50_000)
        peer_policy, peer_seconds = time_call(
            fit_boosted_q_iteration, table, lifecycle.STATE_COLUMNS
        )
        return seconds, value, peer_seconds, lifecycle.compute_value(peer_policy, 50_000)

    results = recorder.run_once(lambda: [run_sample(FIRST_SEED + i) for i in range(3)])
    seconds, value, peer_seconds, peer_value = np.mean(results, axis=0)
    recorder.start_row("lifecycle", users="20,000")
    recorder.add_metric("total reward", value, at_least=31.9)
    recorder.add_cells({"LightGBM's": peer_value, "seconds": seconds})
    recorder.add_metric("over LightGBM's", seconds / peer_seconds, at_most=0.5)


@pytest.mark.parametrize(
    ("n", "n_samples", "max_regret"), [(2000, 6, 1), (20_000, 6, 0.45), (200_000, 1, 0.25)]
)
def test_sepsis(recorder, real_data, n, n_samples, max_regret):
    sepsis = get_environment("sepsis")

    def run_sample(seed):
        model = sf.SDSS(random_state=seed).fit(sepsis.load(sepsis.simulate_table(n, seed)))
        return sepsis.compute_regret(model.predict), model.report_.seconds

    results = recorder.run_once(lambda: [run_sample(FIRST_SEED + i) for i in range(n_samples)])
    regrets, seconds = np.transpose(results)
    recorder.start_row("sepsis", stays=n, samples=n_samples)
    recorder.add_metric("mean regret", regrets.mean(), at_most=max_regret)
    recorder.add_cells({"worst": regrets.max(), "seconds": seconds.mean()})
