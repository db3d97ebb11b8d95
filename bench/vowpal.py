"""Vowpal Wabbit baselines: a logistic model of events, and a contextual bandit."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from .common import measure_seconds

LOGISTIC_LEARNING_RATES = (0.03, 0.1, 0.3)
BANDIT_LEARNING_RATES = (0.005, 0.01, 0.02, 0.05)


def _run_vowpal(*arguments):
    from vowpalwabbit import Workspace

    Workspace(arg_list=["--quiet", *map(str, arguments)]).finish()


def _format_features(numeric, crossed_categories, other_categories):
    """Return one input line per record, without its label and its offer."""
    tokens = [
        f"{j}:" + pd.Series(column.round(3)).astype(str) for j, column in enumerate(numeric.T)
    ]
    text_columns = [*crossed_categories, ["|p"] * len(numeric), *other_categories]
    tokens += [pd.Series(np.asarray(column, str)) for column in text_columns]
    return " |x " + tokens[0].str.cat(tokens[1:], " ")


def generate_log_odds(train_features, offer, events, test_features, n_offers):
    """Yield the (n, n_offers) log odds of an event on `test_features`, for every learning rate.

    Features are tuples of a numeric matrix, the categories to cross with the offer, and the other
    categories. The training records must be in random order.
    """
    run_logistic = partial(_run_vowpal, "--loss_function", "logistic")
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train")
        test_path = Path(directory, "test")
        model_path = Path(directory, "model")
        predictions_path = Path(directory, "predictions")
        labels = pd.Series(np.where(events, "1 |a ", "-1 |a ")) + pd.Series(offer).astype(str)
        train_path.write_text("\n".join(labels + _format_features(*train_features)) + "\n")
        lines = _format_features(*test_features)
        test_path.write_text("".join("\n".join(f"|a {a}" + lines) + "\n" for a in range(n_offers)))
        for rate in LOGISTIC_LEARNING_RATES:
            run_logistic("-d", train_path, "-b", 22, "-q", "ax", "-l", rate, "-f", model_path)
            run_logistic("-d", test_path, "-t", "-i", model_path, "-p", predictions_path)
            yield np.loadtxt(predictions_path).reshape(n_offers, -1).T


def _write_bandit_examples(path, log, is_labelled):
    """Write the `CatalogueLog` in the multi-line format of `--cb_adf`."""

    def format_vector(vector):
        return " ".join(f"{j}:{value:.3f}" for j, value in enumerate(vector))

    item_lines = [f"|f {format_vector(row)} |i {i}" for i, row in enumerate(log.items.tolist())]
    columns = log.users, log.candidates, log.item, log.propensity, log.click
    records = zip(*(column.tolist() for column in columns), strict=True)
    with path.open("w") as file:
        for user, candidates, item, propensity, click in records:
            label = f"0:{-click}:{propensity:.5f} " if is_labelled else ""
            lines = (label + item_lines[i] if i == item else item_lines[i] for i in candidates)
            file.write("\n".join([f"shared |u {format_vector(user)}", *lines, "\n"]))


def generate_bandit_results(log, test_logs):
    """Yield, for every learning rate, the training seconds and each test log's chosen slots.

    The seconds exclude writing the text file. An item has its features, crossed with the user's,
    and an individual weight.
    """
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train")
        model_path = Path(directory, "model")
        predictions_path = Path(directory, "predictions")
        test_paths = [Path(directory, f"test{j}") for j in range(len(test_logs))]
        _write_bandit_examples(train_path, log, is_labelled=True)
        for path, test_log in zip(test_paths, test_logs, strict=True):
            _write_bandit_examples(path, test_log, is_labelled=False)
        for rate in BANDIT_LEARNING_RATES:
            options = "--cb_adf", "--cb_type", "mtr", "-q", "uf", "-l", rate
            seconds = measure_seconds(
                partial(_run_vowpal, "-d", train_path, *options, "-f", model_path)
            )
            slots = []
            for path in test_paths:
                _run_vowpal("-d", path, "-t", "-i", model_path, "-p", predictions_path)
                lines = predictions_path.read_text().split()
                slots.append([int(line.split(":")[0]) for line in lines])
            yield seconds, slots
