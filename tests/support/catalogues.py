"""A log of offers that are chosen from lists of items with features."""

import numpy as np
import pandas as pd

import sdss_fast as sf


def simulate_offers(
    row_count, seed=0, item_count=60, logged_item_count=None, max_list_length=6, curved=False
):
    """Return the log, the table of items, and the mean outcome at each position of each list.

    Thrifty users prefer a low price, and each item has its own quality. The logging policy favours
    popular items, and cheap ones for the thrifty. Lists hold 2 or more of the first
    `logged_item_count` items. With `curved`, the price sensitivity is not linear in thrift.
    """
    price, weight, quality, popularity = np.random.default_rng(99).normal(size=(4, item_count))
    labels = np.char.add("item ", np.arange(item_count).astype(str))
    items = pd.DataFrame({"item": labels, "price": 10 + 3 * price, "weight": weight})

    rng = np.random.default_rng(seed)
    thrift, noise = rng.normal(size=(2, row_count))
    sort_keys = rng.random((row_count, logged_item_count or item_count))
    lists = sort_keys.argsort(axis=1)[:, :max_list_length]
    is_listed = np.arange(max_list_length) < rng.integers(2, max_list_length + 1, (row_count, 1))
    sensitivity = 1.5 - 2 * np.abs(thrift) if curved else thrift
    means = np.where(is_listed, 0.4 * quality[lists] - sensitivity[:, None] * price[lists], np.nan)
    odds = np.exp(0.5 * popularity[lists] - 0.5 * thrift[:, None] * price[lists]) * is_listed
    propensities = odds / odds.sum(axis=1, keepdims=True)
    positions = (propensities.cumsum(axis=1) > rng.random((row_count, 1))).argmax(axis=1)
    offered = np.arange(row_count), positions

    log = pd.DataFrame({"thrift": thrift, "noise": noise, "item": labels[lists[offered]]})
    log["shown"] = [labels[row[mask]].tolist() for row, mask in zip(lists, is_listed, strict=True)]
    log["p"] = propensities[offered]
    log["y"] = means[offered] + 0.5 * rng.normal(size=row_count)
    return log, items, means


def make_offer_study(items, propensity="p", covariates=("thrift", "noise"), **stage):
    """Return the keyword arguments of `Trajectories.from_table`."""
    stage |= {"candidates": "shown", "treatment_features": items}
    return {"outcome": "y", "stages": [sf.Stage("item", covariates, propensity, **stage)]}


def get_offer_means(log, means, offers):
    """Return the mean outcome of each row's item in `offers`."""
    positions = [shown.index(offer) for shown, offer in zip(log["shown"], offers, strict=True)]
    return means[np.arange(len(log)), positions]


def compute_offer_regret(model, **options):
    """Return the regret on new rows, which is 0 for the optimal rule and 1 for random offers."""
    log, items, means = simulate_offers(2000, seed=1, **options)
    value = get_offer_means(log, means, model.predict(log, treatment_features=items)).mean()
    optimal_value = np.nanmax(means, axis=1).mean()
    random_value = np.nanmean(means, axis=1).mean()
    return (optimal_value - value) / (optimal_value - random_value)
