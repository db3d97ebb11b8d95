"""Treatments with features: default fits against Vowpal Wabbit and LightGBM."""

import functools

import lightgbm
import numpy as np
import pytest

import sdss_fast as sf

from . import logs, vowpal
from .common import measure_peak_memory, time_call

pytestmark = pytest.mark.usefixtures("_kernels_loaded")
WORLD_SEEDS = range(3)
TEST_RECORDS = 20_000


def fit_sdss(log):
    data = sf.Trajectories(
        [log.users],
        [log.item],
        log.click,
        [log.propensity],
        candidates=[log.candidates],
        treatment_features=[log.items],
    )
    return sf.SDSS(random_state=0).fit(data)


def predict_slots(model, log):
    """Return the index of the recommended item in every record's candidate list."""
    items = model.predict(log.users, candidates=log.candidates, treatment_features=log.items)
    return (log.candidates == items[:, None]).argmax(axis=1)


def run_sdss(log, test_logs):
    """Return the training seconds, and the chosen slots for each of `test_logs`."""
    model, seconds = time_call(fit_sdss, log)
    return seconds, [predict_slots(model, test_log) for test_log in test_logs]


def run_boosting(log, test_logs):
    """Return the same as `run_sdss` for early-stopped logistic LightGBM on user and item features."""
    x = np.c_[log.users, log.items[log.item]]
    is_holdout = np.arange(len(log.item)) % 7 == 0

    def train_booster():
        training = lightgbm.Dataset(x[~is_holdout], log.click[~is_holdout])
        settings = {
            "objective": "binary",
            "learning_rate": 0.06,
            "min_data_in_leaf": 100,
            "verbose": -1,
        }
        early_stopping = lightgbm.early_stopping(30, verbose=False)
        validation = training.create_valid(x[is_holdout], log.click[is_holdout])
        return lightgbm.train(settings, training, 2000, [validation], callbacks=[early_stopping])

    model, seconds = time_call(train_booster)

    def choose_slots(test_log):
        scores = [
            model.predict(np.c_[test_log.users, test_log.items[item_indices]])
            for item_indices in test_log.candidates.T
        ]
        return np.argmax(scores, axis=0)

    return seconds, list(map(choose_slots, test_logs))


def compare_learners(n, n_items, world_seed):
    """Return (regret, regret with new items, seconds) for SDSS, LightGBM and each Vowpal Wabbit rate."""
    log = logs.simulate_catalogue(n, n_items, 1, world_seed)
    test_logs = [
        logs.simulate_catalogue(TEST_RECORDS, n_items, 2, world_seed, new_items)
        for new_items in (False, True)
    ]
    runs = [
        run_sdss(log, test_logs),
        run_boosting(log, test_logs),
        *vowpal.generate_bandit_results(log, test_logs),
    ]
    results = []
    for seconds, slots_by_log in runs:
        regrets = [
            logs.compute_regret(test_log.means, slots)
            for test_log, slots in zip(test_logs, slots_by_log, strict=True)
        ]
        results.append([*regrets, seconds])
    return results


@pytest.mark.parametrize(("n", "n_items"), [(400_000, 300), (100_000, 2000)])
def test_against_peers(recorder, n, n_items):
    results = np.array(
        recorder.run_once(lambda: [compare_learners(n, n_items, seed) for seed in WORLD_SEEDS])
    )
    sdss = results[:, 0].mean(axis=0)
    boosting = results[:, 1].mean(axis=0)
    bandit = results[:, 2:].min(axis=1).mean(axis=0)  # The best learning rate for each measure.
    max_ratios = {"regret": 0.7, "regret with new items": 0.7, "seconds": 0.5}
    for j, (measure, max_ratio) in enumerate(max_ratios.items()):
        recorder.start_row("catalogue", items=n_items, records=n, measure=measure)
        recorder.add_cells(
            {"sdss_fast": sdss[j], "LightGBM": boosting[j], "Vowpal Wabbit": bandit[j]}
        )
        recorder.add_metric("over Vowpal Wabbit's", sdss[j] / bandit[j], at_most=max_ratio)


def record_result(recorder, label, value, at_most=None):
    recorder.start_row("catalogue sizes", measure=label)
    recorder.add_metric("result", value, at_most=at_most)


def test_time_by_catalogue_size(recorder):
    fits = {
        n_items: functools.partial(fit_sdss, logs.simulate_catalogue(100_000, n_items, 1, 0))
        for n_items in (2000, 100_000, 1_000_000)
    }
    times = recorder.time_contenders(fits, rounds=3, repeats=1)
    record_result(
        recorder,
        "100,000 records: time with 100,000 items over that with 2,000",
        times[100_000] / times[2000],
        at_most=2,
    )
    record_result(recorder, "The same with a million items", times[1_000_000] / times[2000])


def simulate_ten_million_records():
    """Return a `CatalogueLog` without true means, simulated in batches to limit memory."""
    batches = [
        logs.simulate_catalogue(500_000, 2000, 10 + seed, 0)._replace(means=None)
        for seed in range(20)
    ]
    fields = "users", "candidates", "item", "propensity", "click"
    columns = {
        field: np.concatenate([getattr(batch, field) for batch in batches]) for field in fields
    }
    return batches[0]._replace(**columns)


def test_ten_million_records(recorder):
    log = simulate_ten_million_records()
    test_log = logs.simulate_catalogue(TEST_RECORDS, 2000, 2, 0)
    models = []
    peak_memory = recorder.run_once(
        lambda: measure_peak_memory(lambda: models.append(fit_sdss(log)))
    )
    (model,) = models
    regret = logs.compute_regret(test_log.means, predict_slots(model, test_log))
    record_result(
        recorder, "10M records and 2,000 items: MB beyond the data", peak_memory, at_most=2000
    )
    record_result(recorder, "The same: seconds", model.report_.seconds)
    record_result(recorder, "The same: regret", regret)
