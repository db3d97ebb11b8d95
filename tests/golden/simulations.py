"""Seeded tables for the cases. Any change here invalidates the record."""

import numpy as np
import pandas as pd
from scipy.special import expit


def simulate_trial(row_count, seed, shape="linear"):
    """Simulate one randomized decision whose effect is "linear", a "step" or "curved" in x1, x2."""
    rng = np.random.default_rng(seed)
    x1, x2, x3 = rng.normal(size=(3, row_count))
    treatment = rng.integers(2, size=row_count)
    effect = {
        "linear": x1 - 0.5 * x2,
        "step": np.where((x1 > -0.4) & (x2 < 0.6), 1.5, -1.5),
        "curved": 1.4 - x1**2 - x2**2,
    }[shape]
    outcome = 0.5 * x3 + treatment * effect + rng.normal(size=row_count)
    return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "a": treatment, "y": outcome})


def simulate_events(row_count, seed, rate=0.01):
    """Simulate a binary outcome with about that `rate`, whose log odds are linear."""
    table = simulate_trial(row_count, seed)
    log_odds = np.log(rate) + 0.8 * table.x3 + table.a * (0.3 + 0.6 * table.x1)
    is_event = np.random.default_rng([seed, 1]).random(row_count) < expit(log_odds)
    return table.assign(y=is_event.astype(float))


def simulate_smart(row_count, seed):
    """Simulate a two-stage trial in which only non-responders are randomized again."""
    rng = np.random.default_rng(seed)
    age, marker = rng.normal(size=(2, row_count))
    first = rng.choice(["drug", "placebo"], row_count)
    second = rng.choice(["augment", "switch"], row_count)
    is_nonresponder = rng.random(row_count) < expit(0.5 + 0.5 * age)
    outcome = (first == "drug") * age + is_nonresponder * (second == "switch") * 2 * marker
    return pd.DataFrame(
        {
            "age": age,
            "sex": rng.choice(["f", "m"], row_count),
            "a1": first,
            "nonresponder": is_nonresponder,
            "marker": marker,
            "a2": np.where(is_nonresponder, second, None),
            "y": 3 + outcome + rng.normal(size=row_count),
        }
    )


def simulate_registry(row_count, seed):
    """Simulate three confounded treatments, with eligibility, gaps, clusters and weights."""
    rng = np.random.default_rng(seed)
    x1, x2, severity = rng.normal(size=(3, row_count))
    clinic = rng.integers(40, size=row_count)
    is_fit = rng.random(row_count) < 0.8
    logits = np.c_[0 * x1, 0.8 * severity, np.where(is_fit, 0.8 * np.abs(x1) - 0.6, -np.inf)]
    treatment = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    outcome = np.choose(treatment, [0, x1, -x2]) + severity + 0.3 * np.sin(clinic)
    return pd.DataFrame(
        {
            "x1": x1,
            "x2": np.where(rng.random(row_count) < 0.1, np.nan, x2),
            "income": rng.lognormal(0, 1.5, row_count),
            "severity": severity,
            "clinic": clinic,
            "fit": is_fit,
            "weight": rng.uniform(0.5, 2, row_count),
            "a": np.array(["none", "pill", "surgery"])[treatment],
            "y": outcome + rng.normal(size=row_count),
        }
    )


def simulate_dropout(row_count, seed):
    """Simulate `simulate_smart` with outcomes that are missing more often at a higher age."""
    table = simulate_smart(row_count, seed)
    is_lost = np.random.default_rng([seed, 1]).random(row_count) < expit(table.age - 1.8)
    return table.assign(y=table.y.mask(is_lost))


def simulate_survival(row_count, seed):
    """Simulate event times whose censoring depends on x3."""
    table = simulate_trial(row_count, seed)
    rng = np.random.default_rng([seed, 1])
    event_time = rng.exponential(np.exp(0.3 * table.x3 + table.a * table.x1))
    censoring_time = rng.exponential(3 * np.exp(0.4 * table.x3))
    return table.assign(
        time=np.minimum(event_time, censoring_time), event=event_time <= censoring_time
    )


def simulate_two_stage_survival(row_count, seed):
    """Simulate a second decision at time 0.5 for those still followed, some of whom leave then."""
    table = simulate_survival(row_count, seed)
    rng = np.random.default_rng([seed, 2])
    is_followed = table.time > 0.5
    is_lost = is_followed & (rng.random(row_count) < 0.1)
    return table.assign(
        a2=np.where(is_followed & ~is_lost, rng.choice(["stay", "switch"], row_count), None),
        event=table.event & ~is_lost,
    )


def simulate_wide_table(row_count, seed):
    """Simulate a step effect with 20 covariates of noise, and a third treatment in ten rows."""
    table = simulate_trial(row_count, seed, "step")
    noise = np.random.default_rng([seed, 1]).normal(size=(row_count, 20))
    table.loc[:9, "a"] = 2
    return table.join(pd.DataFrame(noise).add_prefix("noise"))


def simulate_paid_costs(row_count, seed):
    """Simulate `simulate_smart` with a column of what the first treatment cost."""
    table = simulate_smart(row_count, seed)
    noise = np.random.default_rng([seed, 1]).random(row_count)
    return table.assign(paid=(table.a1 == "drug") * (1 + 0.5 * (table.age > 0) + noise))


def simulate_sites(row_count, seed, shape="linear"):
    """Simulate a trial in which each of 60 sites has its own effect."""
    table = simulate_trial(row_count, seed, shape)
    site = np.random.default_rng([seed, 1]).integers(60, size=row_count)
    labels = pd.Categorical.from_codes(site, [f"s{index}" for index in range(60)])
    return table.assign(site=labels, y=table.y + table.a * np.sin(site))


def simulate_catalogue(row_count, seed, list_length):
    """Simulate offers from lists of `list_length` of 12 items. Return the log and the items."""
    price, size, quality = np.random.default_rng(99).normal(size=(3, 12))
    items = pd.DataFrame({"item": np.arange(12), "price": price, "size": size})
    rng = np.random.default_rng(seed)
    x1, x2 = rng.normal(size=(2, row_count))
    lists = rng.random((row_count, 12)).argsort(axis=1)[:, :list_length]
    logits = -0.4 * x1[:, None] * price[lists]
    item = lists[np.arange(row_count), (logits + rng.gumbel(size=lists.shape)).argmax(axis=1)]
    log = {
        "x1": x1,
        "x2": x2,
        "shown": lists.tolist(),
        "item": item,
        "propensity": np.exp(-0.4 * x1 * price[item]) / np.exp(logits).sum(axis=1),
        "y": 0.4 * quality[item] - x1 * price[item] + 0.5 * rng.normal(size=row_count),
    }
    return pd.DataFrame(log), items


def simulate_feedback(person_count, seed):
    """Simulate 12 weeks in which treatment moves the state that scales the next week's effect.

    An additive model misses that interaction, so policy iteration takes more than one round.
    """
    rng = np.random.default_rng(seed)
    state = rng.normal(size=person_count)
    weeks = []
    for week in range(1, 13):
        x = rng.normal(size=person_count)
        treatment = rng.integers(2, size=person_count)
        reward = (2 * treatment - 1) * (3 * np.abs(state) * np.sign(x)) + 0.3 * rng.normal(
            size=person_count
        )
        columns = {"id": np.arange(person_count), "week": week, "x": x, "tired": state}
        weeks.append(pd.DataFrame(columns).assign(a=treatment, reward=reward))
        state = 0.7 * state + treatment - 0.5 + 0.3 * rng.normal(size=person_count)
    return pd.concat(weeks, ignore_index=True)


def simulate_episodes(person_count, seed, week_count, stop_rate=0.1, alternates=False):
    """Simulate a long table. Treatment pays 1 + x now, and costs 1 in the next week.

    If `alternates`, the sign of x in that payoff changes every week.
    """
    rng = np.random.default_rng(seed)
    shape = person_count, week_count
    person, week = np.indices(shape)
    x = rng.normal(size=shape)
    treatment = rng.integers(2, size=shape)
    tired = np.c_[np.zeros(person_count), treatment[:, :-1]]
    slope = (-1) ** week if alternates else 1
    is_observed = week < rng.geometric(stop_rate, (person_count, 1))
    columns = {
        "id": person,
        "week": week + 1,
        "x": x,
        "tired": tired,
        "a": treatment,
        "reward": treatment * (1 + slope * x) - tired + 0.5 * rng.normal(size=shape),
    }
    return pd.DataFrame({name: values[is_observed] for name, values in columns.items()})
