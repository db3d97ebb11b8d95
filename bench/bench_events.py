"""Default fits of large logs of rare events. The peers get every event, and ten controls per event."""

from functools import partial

import lightgbm
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import sdss_fast as sf

from . import budgets, logs, vowpal
from .common import time_call

pytestmark = pytest.mark.usefixtures("_kernels_loaded")
WORLD_SEEDS = range(3)


def sample_case_control(events):
    """Return the sampled row indices, and the offset that the sampling adds to the log odds."""
    control_fraction = 10 * events.mean()
    is_control = np.random.default_rng(0).random(len(events)) < control_fraction
    return np.flatnonzero(events | is_control), -np.log(control_fraction)


def fit_boosting(x, offer, events, categorical_columns=()):
    """Fit pooled, early-stopped logistic LightGBM; return a function to (n, 8) probabilities."""
    rows, offset = sample_case_control(events)
    features = np.c_[x[rows], offer[rows]]
    y = events[rows]
    is_holdout = np.arange(len(rows)) % 7 == 0
    training = lightgbm.Dataset(
        features[~is_holdout],
        y[~is_holdout],
        categorical_feature=[*categorical_columns, x.shape[1]],
    )
    validation = training.create_valid(features[is_holdout], y[is_holdout])
    settings = {
        "objective": "binary",
        "learning_rate": 0.06,
        "min_data_in_leaf": 100,
        "verbose": -1,
        "feature_fraction": 0.8,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
    }
    early_stopping = lightgbm.early_stopping(30, verbose=False)
    model = lightgbm.train(settings, training, 1000, [validation], callbacks=[early_stopping])

    def predict_probabilities(x_new):
        logits = [
            model.predict(np.c_[x_new, np.full(len(x_new), arm)], raw_score=True)
            for arm in range(8)
        ]
        return expit(np.transpose(logits) - offset)

    return predict_probabilities


def fit_logistic(x, offer, events):
    """Fit one logistic regression per offer; return a function to (n, 8) uncorrected log odds."""
    rows, _ = sample_case_control(events)
    models = []
    for arm in range(8):
        arm_rows = rows[offer[rows] == arm]
        models.append(LogisticRegression().fit(x[arm_rows], events[arm_rows]))
    return lambda x_new: np.transpose([model.decision_function(x_new) for model in models])


def run_conversions(world_seed, is_nonlinear):
    """Return the regrets of SDSS, LightGBM and logistic regression, and the first two's seconds."""
    x, offer, events = logs.simulate_conversions(20_000_000, 1, world_seed, is_nonlinear)
    x_test = np.random.default_rng(2).standard_normal((100_000, 16), "f4")
    means = logs.compute_conversion_rates(x_test, world_seed, is_nonlinear)
    model = sf.SDSS(hidden_layers=(32, 32) if is_nonlinear else (), random_state=0)
    _, seconds = time_call(lambda: model.fit(sf.Trajectories([x], [offer], events, [1 / 8])))
    predict_boosting, boosting_seconds = time_call(fit_boosting, x, offer, events)
    regret = logs.compute_regret(means, model.predict(x_test))
    boosting_regret = logs.compute_regret(means, predict_boosting(x_test).argmax(axis=1))
    predict_logistic = fit_logistic(x, offer, events)
    logistic_regret = logs.compute_regret(means, predict_logistic(x_test).argmax(axis=1))
    return regret, boosting_regret, logistic_regret, seconds, boosting_seconds


def run_marketing(world_seed):
    """Return the regrets of SDSS, LightGBM and Vowpal Wabbit, and the first two's seconds."""
    table = logs.simulate_marketing(3_000_000, 1, world_seed)[0]
    test_table, means = logs.simulate_marketing(100_000, 2, world_seed)
    model, seconds = time_call(lambda: sf.SDSS(random_state=0).fit(budgets.load_marketing(table)))
    boosting_profits, boosting_seconds, vowpal_profits = run_marketing_peers(table, test_table)
    regret = logs.compute_regret(means, model.predict(test_table))
    boosting_regret = logs.compute_regret(means, boosting_profits.argmax(axis=1))
    vowpal_regret = min(
        logs.compute_regret(means, profits.argmax(axis=1)) for profits in vowpal_profits
    )
    return regret, boosting_regret, vowpal_regret, seconds, boosting_seconds


def run_marketing_peers(table, test_table):
    """Return LightGBM's predicted profits and seconds, and Vowpal Wabbit's profits per learning rate.

    LightGBM gets the two low-cardinality categories, since the others make it worse. Vowpal Wabbit
    gets all five.
    """

    def build_features(frame):
        return np.c_[
            frame[logs.NUMERIC_COLUMNS], frame["channel"].cat.codes, frame["segment"].cat.codes
        ]

    events = table["revenue"].to_numpy() > 0
    predict_boosting, seconds = time_call(
        lambda: fit_boosting(build_features(table), table["offer"].to_numpy(), events, (12, 13))
    )
    boosting_profits = 100 * predict_boosting(build_features(test_table)) - logs.COSTS
    return boosting_profits, seconds, predict_vowpal_profits(table, events, test_table)


def predict_vowpal_profits(table, events, test_table):
    """Return (n, 8) profits per learning rate. The offer is crossed with all but the postcode."""

    def build_numeric(frame):
        skewed = ["recency", "spend"]
        return np.c_[np.log(frame[skewed]), frame[logs.NUMERIC_COLUMNS].drop(columns=skewed)]

    reference = build_numeric(table[:10_000])

    def build_features(frame):
        standardized = (build_numeric(frame) - reference.mean(axis=0)) / reference.std(axis=0)
        *crossed, postcode = (frame[name] for name in logs.LEVEL_COUNTS)
        return standardized, crossed, [postcode]

    rows, offset = sample_case_control(events)
    sample = table.iloc[rows]
    predictions = vowpal.generate_log_odds(
        build_features(sample),
        sample["offer"].to_numpy(),
        events[rows],
        build_features(test_table),
        8,
    )
    return [100 * expit(log_odds - offset) - logs.COSTS for log_odds in predictions]


# The function to run, the maximum regret, and the maximum ratio to LightGBM's time.
CASES = {
    "conversions, 20M": (partial(run_conversions, is_nonlinear=False), 0.02, 0.5),
    "curved conversions, 20M, network scores": (
        partial(run_conversions, is_nonlinear=True),
        0.11,
        1,
    ),
    "marketing, 3M, five categories": (run_marketing, 0.13, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_events(recorder, name):
    run_case, max_regret, max_time_ratio = CASES[name]
    results = np.array(recorder.run_once(lambda: list(map(run_case, WORLD_SEEDS))))
    regret, boosting_regret, linear_regret, seconds, boosting_seconds = results.mean(axis=0)
    recorder.start_row("events", log=name)
    recorder.add_metric("regret, first world", results[0, 0], at_most=max_regret)
    recorder.add_cells(
        {
            "mean regret": regret,
            "LightGBM": boosting_regret,
            "logistic regression or Vowpal Wabbit": linear_regret,
            "seconds": seconds,
        }
    )
    recorder.add_metric("over LightGBM's", seconds / boosting_seconds, at_most=max_time_ratio)
