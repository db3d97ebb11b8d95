"""Large simulated logs of rare events. `world_seed` fixes the true model, and `seed` the sample."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

COSTS = np.array([0, 0.02, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6])
NUMERIC_COLUMNS = ["recency", "frequency", "spend", "age", *(f"noise{j}" for j in range(8))]
LEVEL_COUNTS = {"channel": 5, "segment": 12, "region": 200, "device": 1_500, "postcode": 50_000}


class CatalogueLog(NamedTuple):
    """A recommendation log of n records with 20 candidates each."""

    users: np.ndarray  # (n, 10) features
    items: np.ndarray  # (items, 8) features
    candidates: np.ndarray  # (n, 20) item indices
    item: np.ndarray  # (n,) logged item indices
    propensity: np.ndarray
    click: np.ndarray
    means: np.ndarray  # (n, 20) true click probabilities


def compute_regret(means, choices):
    """Return the regret of `choices` under the (n, K) true `means`: 0 if optimal, 1 if random."""
    optimal_value = means.max(axis=1).mean()
    value = means[np.arange(len(means)), choices].mean()
    return (optimal_value - value) / (optimal_value - means.mean())


def compute_conversion_rates(x, world_seed, is_nonlinear):
    """Return the (n, 8) true conversion probabilities for the features `x`."""
    coefficients = (0.1 * np.random.default_rng(world_seed).standard_normal((6, 8))).astype("f4")
    modifiers = x[:, :6]
    if is_nonlinear:
        modifiers = np.c_[x[:, :3], np.abs(x[:, 3:5]) * 1.66 - 1.32, np.sign(x[:, 5] * x[:, 8])]
    return 0.005 * np.exp(
        0.5 * np.tanh(x[:, 6:7]) + 0.3 * (x[:, 7:8] > 0) + modifiers @ coefficients
    )


def simulate_conversions(n, seed, world_seed, is_nonlinear):
    """Return (n, 16) features, one of 8 uniformly random offers, and conversions (0.6% true)."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, 16), "f4")
    offer = rng.integers(8, size=n, dtype="i1")
    converted = []
    for start in range(0, n, 10**6):
        batch = slice(start, start + 10**6)
        rates = compute_conversion_rates(x[batch], world_seed, is_nonlinear)
        converted.append(rng.random(len(rates)) < rates[np.arange(len(rates)), offer[batch]])
    return x, offer, np.concatenate(converted)


def simulate_marketing(n, seed, world_seed):
    """Return a table of 8 offers with `COSTS` and 1% conversions worth 100, and (n, 8) mean profits."""
    world_rng = np.random.default_rng(world_seed)
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, 12), "f4")
    frequencies = {
        "device": (np.arange(1_500) + 2) ** -1.2,
        "postcode": (np.arange(50_000) + 50) ** -0.9,
    }
    codes = {name: rng.choice(len(p), n, p=p / p.sum()) for name, p in frequencies.items()}
    codes |= {name: rng.integers(LEVEL_COUNTS[name], size=n) for name in ("channel", "segment")}
    codes["region"] = world_rng.integers(200, size=50_000)[codes["postcode"]]

    def draw_effects(name, scale, *shape):
        return world_rng.normal(0, scale, (LEVEL_COUNTS[name], *shape))[codes[name]]

    base_logit = x[:, :3] @ [-0.5, 0.4, 0.3] - 5.15
    base_logit = base_logit + draw_effects("postcode", 0.3) + draw_effects("device", 0.25)
    sensitivity = 1 + draw_effects("postcode", 0.35) + 0.8 * (x[:, 0] > 0.5) - 0.8 * (x[:, 1] > 1)
    lift = x[:, :4] @ world_rng.normal(0, 0.12, (4, 8))
    lift += np.outer(sensitivity, 0.45 * np.sqrt(COSTS / 0.6))
    for name, scale in ("channel", 0.2), ("segment", 0.2), ("region", 0.12), ("device", 0.15):
        lift += draw_effects(name, scale, 8)
    lift[:, 0] = 0
    conversion_rates = expit(base_logit[:, None] + lift)

    propensities = np.array([0.3] + [0.1] * 7)
    offer = rng.choice(8, n, p=propensities)
    table = pd.DataFrame(x, columns=NUMERIC_COLUMNS).assign(
        recency=30 * np.exp(0.6 * x[:, 0]), spend=50 * np.exp(x[:, 2]), age=45 + 12 * x[:, 3]
    )
    for name, n_levels in LEVEL_COUNTS.items():
        levels = [f"{name[0]}{i}" for i in range(n_levels)]
        table[name] = pd.Categorical.from_codes(codes[name], levels)
    revenue = 100.0 * (rng.random(n) < conversion_rates[np.arange(n), offer])
    table = table.assign(offer=offer, propensity=propensities[offer], revenue=revenue)
    return table, 100 * conversion_rates - COSTS


def simulate_catalogue(n, n_items, seed, world_seed, new_items=False):
    """Return a `CatalogueLog` over `n_items` items, each with 8 features and a latent quality.

    With `new_items`, a fifth of the candidates are items that the training log never has.
    """
    world_rng = np.random.default_rng(world_seed)
    rng = np.random.default_rng(seed)
    items = world_rng.standard_normal((n_items * 5 // 4, 8), "f4")
    quality = world_rng.normal(0, 0.3, len(items))
    interactions = world_rng.normal(0, 0.09, (10, 8))
    n_available = len(items) if new_items else n_items
    users = rng.standard_normal((n, 10), "f4")
    offsets = rng.integers(1, n_available // 20 + 1, (n, 20)).cumsum(axis=1)
    candidates = rng.permuted(
        (rng.integers(n_available, size=(n, 1)) + offsets) % n_available, axis=1
    )
    preferences = users @ interactions + world_rng.normal(0, 0.12, 8)
    affinity = np.einsum("nd,ncd->nc", preferences, items[candidates])
    means = expit(affinity + quality[candidates] - 3.4)
    odds = np.exp(0.5 * items[candidates, 0])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    rows = np.arange(n)
    slots = (probabilities.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1).clip(0, 19)
    click = (rng.random(n) < means[rows, slots]).astype(float)
    return CatalogueLog(
        users,
        items[:n_available],
        candidates,
        candidates[rows, slots],
        probabilities[rows, slots],
        click,
        means,
    )
