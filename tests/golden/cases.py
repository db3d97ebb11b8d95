"""The cases. Each fits a model and yields (quantity, values) pairs.

Row counts select the size schedules of the default fit, so they are as small as each allows.
"""

import tempfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import sdss_fast as sf

from .quantities import (
    add_prefix,
    extract_effects,
    extract_embedded,
    extract_estimate,
    extract_fit,
    extract_frame,
    extract_modifiers,
    extract_predictions,
)
from .simulations import (
    simulate_catalogue,
    simulate_dropout,
    simulate_episodes,
    simulate_events,
    simulate_feedback,
    simulate_paid_costs,
    simulate_registry,
    simulate_sites,
    simulate_smart,
    simulate_survival,
    simulate_trial,
    simulate_two_stage_survival,
    simulate_wide_table,
)

CASES = {}
COVARIATES = ["x1", "x2", "x3"]
TRIAL = {"outcome": "y", "stages": [sf.Stage("a", COVARIATES, 0.5)]}
SITES = {"outcome": "y", "stages": [sf.Stage("a", ["x1", "x2", "site"], 0.5)]}
COSTED_TRIAL = {
    "outcome": "y",
    "stages": [sf.Stage("a", COVARIATES, 0.5, cost={0: 0, 1: 1})],
    "cost_unit": "hours",
}
SMART = {
    "outcome": "y",
    "stages": [
        sf.Stage("a1", ["age", "sex"], 0.5),
        sf.Stage("a2", ["age", "a1", "marker"], 0.5, when="nonresponder"),
    ],
}
EPISODES = {
    "id": "id",
    "stage": "week",
    "reward": "reward",
    "stages": sf.Stage("a", ["x", "tired"], 0.5),
}


def register_case(function):
    CASES[function.__name__.removeprefix("run_")] = function
    return function


def fit_model(table, study, **parameters):
    return sf.SDSS(random_state=0, verbose=False, **parameters).fit(table, **study)


def load_table(table, study):
    if "stage" in study:
        return sf.Trajectories.from_long(table, **study)
    return sf.Trajectories.from_table(table, **study)


def fit_trial(row_count, shape, **parameters):
    model = fit_model(simulate_trial(row_count, 0, shape), TRIAL, **parameters)
    yield from extract_fit(model, simulate_trial(500, 1, shape))


@contextmanager
def start_dask_client():
    """Start one worker in this process, with every listener on loopback.

    With two workers, the last bits of the scores can differ between runs.
    """
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        yield client


def fit_on_dask(table, study, **parameters):
    import dask.dataframe

    with start_dask_client() as client:
        # Scattered partitions stay out of the task graph, where Dask warns about their size.
        bounds = np.linspace(0, len(table), 4, dtype=int)
        partitions = client.scatter([table[start:stop] for start, stop in pairwise(bounds)])
        frame = dask.dataframe.from_delayed(partitions, meta=table[:0])
        return fit_model(frame, study | {"client": client}, **parameters)


# Guided search, at each size schedule


@register_case
def run_guided_small_smart():
    model = fit_model(simulate_smart(400, 0), SMART)
    table = simulate_smart(500, 1)
    data = load_table(table, SMART)
    yield from extract_fit(model, table, (1, 2))
    yield from extract_effects(model, table, (1, 2))
    compare = {"fixed": ["drug", "switch"], "exploring": model.regime_.explore(0.2)}
    yield from extract_estimate("dr", sf.evaluate(model, data, compare=compare, by="sex"))
    for method in "ipw", "snipw":
        yield from extract_estimate(method, sf.evaluate(model, data, method, repeats=1))
    probabilities = [{"drug": 0.7, "placebo": 0.3}, np.tile([0.4, 0.6], (len(table), 1))]
    yield from extract_estimate("random", sf.evaluate(probabilities, data, repeats=1))
    yield from extract_modifiers(sf.effect_modifiers(data, 1))
    yield from extract_embedded("embedded", sf.embedded_regimes(data))
    # Without covariates, the observed shares of the treatments count as known propensities.
    stages = [sf.Stage("a1"), sf.Stage("a2", ["a1"], when="nonresponder")]
    design = load_table(table, {"outcome": "y", "stages": stages})
    yield from extract_embedded("observed design", sf.embedded_regimes(design))


@register_case
def run_guided_cross_fitted():
    yield from fit_trial(3200, "step")


@register_case
def run_guided_holdout_with_refit():
    model = fit_model(simulate_trial(10_500, 0, "curved"), TRIAL)
    table = simulate_trial(10_500, 1, "curved")
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    compare = {"function": lambda stage, history: np.where(history[:, 0] > 0, 1, 0)}
    yield from extract_estimate("dr", sf.evaluate(model, load_table(table, TRIAL), compare=compare))


@register_case
def run_guided_holdout_without_refit():
    yield from fit_trial(51_000, "step")


@register_case
def run_guided_large_from_store():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        source = Path(directory, "log.parquet")
        simulate_trial(201_000, 0).to_parquet(source)
        study = TRIAL | {"store": Path(directory, "log.store")}
        load_table(source, study)  # This writes the store, which the fit then reuses.
        # With a second thread, the final outcome model is fitted beside the fold's.
        yield from extract_fit(fit_model(source, study, n_threads=2), simulate_trial(500, 1))


@register_case
def run_guided_whole_log():
    """At four times the sample size, the networks train further and imitation takes two rounds."""
    model = fit_model(simulate_sites(4_010_000, 0, "curved"), SITES, hidden_layers=(8,))
    yield from extract_fit(model, simulate_sites(500, 1))


@register_case
def run_guided_whole_log_tree():
    yield from fit_trial(1_010_000, "linear", rule="tree", max_depth=2)


@register_case
def run_guided_whole_log_auto():
    yield from fit_trial(1_010_000, "curved")


@register_case
def run_guided_whole_log_two_stages():
    model = fit_model(simulate_smart(1_010_000, 0), SMART, rule="linear")
    yield from extract_fit(model, simulate_smart(500, 1), (1, 2))


@register_case
def run_guided_fixed():
    """No covariate changes the best treatment."""
    table = simulate_trial(300, 0)
    yield from extract_fit(fit_model(table.assign(y=table.y + 6 * table.a), TRIAL), table)


@register_case
def run_guided_max_records():
    yield from fit_trial(5000, "linear", max_records=150, n_restarts=2, surrogate="softmax")


# Plain search, Q-learning and cross-evaluation


@register_case
def run_plain_linear():
    model = fit_model(simulate_smart(600, 0), SMART, search="plain", dtype="float64")
    table = simulate_smart(500, 1)
    yield from extract_fit(model, table, (1, 2))
    yield from extract_effects(model, table, (1, 2))


@register_case
def run_plain_network():
    options = {"optimizer": "adam", "batch_size": 128, "group_lasso": 0.01, "n_restarts": 2}
    yield from fit_trial(
        1000, "curved", search="plain", hidden_layers=(6,), activation="tanh", **options
    )


@register_case
def run_q_learning():
    data = load_table(simulate_smart(500, 0), SMART)
    table = simulate_smart(300, 1)
    yield from extract_predictions(sf.QLearning().fit(data), table, (1, 2))
    pooled = sf.QLearning(sf.Pooled(DecisionTreeRegressor(max_depth=4, random_state=0)))
    estimate = sf.cross_evaluate(pooled, data, compare={"linear": sf.QLearning()})
    yield from extract_estimate("cross", estimate)


@register_case
def run_cross_evaluate():
    model = sf.SDSS(rule="tree", max_depth=2, random_state=0, verbose=False)
    data = load_table(simulate_trial(240, 0, "step"), TRIAL)
    yield from extract_estimate("cross", sf.cross_evaluate(model, data, n_folds=3, repeats=2))


# Confounding, missing outcomes and kinds of feature


def describe_registry(**options):
    stage = sf.Stage(
        "a", ["x1", "x2", "income"], adjust_for=["severity"], eligible={"surgery": "fit"}
    )
    return {"outcome": "y", "stages": [stage], **options}


@register_case
def run_estimated_propensities_with_clusters_and_weights():
    study = describe_registry(cluster="clinic", sample_weight="weight", higher_is_better=False)
    model = fit_model(simulate_registry(900, 0), study, rule="linear", min_propensity=0.05)
    table = simulate_registry(1500, 1)
    data = load_table(table, study)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    yield from extract_estimate("dr", sf.evaluate(model, data))
    yield from extract_modifiers(sf.effect_modifiers(data, n_folds=2))


@register_case
def run_user_models():
    study = describe_registry()
    models = {"outcome_model": Ridge(), "propensity_model": LogisticRegression(max_iter=1000)}
    model = fit_model(simulate_registry(600, 0), study, rule="tree", **models)
    table = simulate_registry(600, 1)
    data = load_table(table, study)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    yield from extract_estimate("dr", sf.evaluate(model, data, clip=0.05, **models))
    yield from extract_frame("held-out leaves", sf.leaf_gains(model, data).to_frame())
    yield from add_prefix("Q-learning", extract_predictions(sf.QLearning(Ridge()).fit(data), table))


@register_case
def run_dropout():
    study = SMART | {"dropout": True}
    model = fit_model(simulate_dropout(500, 0), study, rule="linear")
    table = simulate_dropout(1100, 1)
    data = load_table(table, study)
    yield from extract_fit(model, table, (1, 2))
    yield from extract_estimate("dr", sf.evaluate(model, data, n_folds=2))
    yield from extract_modifiers(sf.effect_modifiers(data, 1, ["age"], policy=model, n_folds=2))
    yield from extract_embedded("embedded", sf.embedded_regimes(data, "dr"))


@register_case
def run_survival():
    study = TRIAL | {"outcome": sf.Survival("time", "event", 2.0)}
    model = fit_model(simulate_survival(600, 0), study, rule="linear")
    table = simulate_survival(1100, 1)
    yield from extract_fit(model, table)
    yield from extract_estimate("rmst", sf.evaluate(model, load_table(table, study)))
    arms_only = {
        "outcome": sf.Survival("time", "event", 1.0, "probability"),
        "stages": [sf.Stage("a", [], 0.5)],
    }
    yield from extract_estimate("probability", sf.evaluate([1], load_table(table, arms_only)))


@register_case
def run_survival_two_stages():
    study = {
        "outcome": sf.Survival("time", "event", 2.0),
        "stages": [sf.Stage("a", COVARIATES, 0.5), sf.Stage("a2", ["x1", "a"], 0.5, time=0.5)],
    }
    model = fit_model(simulate_two_stage_survival(600, 0), study, rule="linear")
    table = simulate_two_stage_survival(1500, 1)
    yield from extract_fit(model, table, (1, 2))
    yield from extract_estimate("rmst", sf.evaluate(model, load_table(table, study), n_folds=2))


@register_case
def run_wide_category():
    model = fit_model(simulate_sites(2000, 0), SITES)
    table = simulate_sites(1500, 1)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    yield from extract_estimate("dr", sf.evaluate(model, load_table(table, SITES)))


@register_case
def run_many_covariates_and_a_rare_treatment():
    table = simulate_wide_table(1000, 0)
    stage = sf.Stage("a", list(table.columns.drop(["a", "y"])), {0: 0.495, 1: 0.495, 2: 0.01})
    model = fit_model(table, {"outcome": "y", "stages": [stage]})
    yield from extract_fit(model, simulate_wide_table(500, 1))


@register_case
def run_predictable_binary_outcome():
    table = simulate_trial(1500, 0, "curved")
    model = fit_model(table.assign(y=(table.y > 0).astype(float)), TRIAL, rule="network")
    yield from extract_fit(model, simulate_trial(500, 1))


@register_case
def run_sparse_counts():
    rng = np.random.default_rng(0)
    features = csr_array(rng.random((3000, 50)) * (rng.random((3000, 50)) < 0.1))
    treatment = rng.integers(2, size=3000)
    effect = features @ np.r_[2.0, -2.0, 1.5, -1.5, np.zeros(46)]
    outcome = rng.poisson(0.5 * np.exp(treatment * effect))
    data = sf.Trajectories([features], [treatment], outcome, [0.5])
    model = fit_model(data[:1500], {}, rule="linear")
    yield from extract_fit(model, features[1500:])
    yield from extract_estimate("dr", sf.evaluate(model, data[1500:]))


def fit_catalogue(list_length, **stage_options):
    log, items = simulate_catalogue(1000, 0, list_length)
    stage = sf.Stage("item", ["x1", "x2"], treatment_features=items, **stage_options)
    study = {"outcome": "y", "stages": [stage]}
    model = fit_model(log, study)
    table, _ = simulate_catalogue(1500, 1, list_length)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    yield from extract_estimate("dr", sf.evaluate(model, load_table(table, study), n_folds=2))
    plain = fit_model(log, study, search="plain", n_restarts=2, n_steps=20)
    yield from add_prefix("plain", extract_predictions(plain, table))
    q_learning = sf.QLearning().fit(load_table(log, study))
    yield from add_prefix("Q-learning", extract_predictions(q_learning, table))


@register_case
def run_catalogue():
    yield from fit_catalogue(12, propensity="propensity")


@register_case
def run_candidate_lists():
    yield from fit_catalogue(4, candidates="shown")


# Budgets


@register_case
def run_budget_linear():
    model = fit_model(simulate_trial(800, 0), COSTED_TRIAL, rule="linear", budget=0.25)
    table = simulate_trial(1500, 1)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    curve = sf.cost_curve(model, load_table(table, COSTED_TRIAL))
    yield from extract_frame("cost curve", curve.to_frame())


@register_case
def run_budget_capacity_tree():
    capacity = [{"drug": 0.3}, {"switch": 0.15}]
    model = fit_model(simulate_smart(800, 0), SMART, rule="tree", capacity=capacity)
    table = simulate_smart(500, 1)
    yield from extract_fit(model, table, (1, 2))
    yield from extract_effects(model, table, (1, 2))


@register_case
def run_budget_paid_costs_tree():
    prices = {"augment": 0, "switch": 1}
    stages = [
        sf.Stage("a1", ["age", "sex"], 0.5, cost="paid"),
        sf.Stage("a2", ["age", "a1", "marker"], 0.5, when="nonresponder", cost=prices),
    ]
    study = {"outcome": "y", "stages": stages, "cost_unit": "hours"}
    model = fit_model(simulate_paid_costs(800, 0), study, rule="tree", budget=0.6)
    table = simulate_paid_costs(1500, 1)
    yield from extract_fit(model, table, (1, 2))
    curve = sf.cost_curve(model, load_table(table, study), [0.2, 0.6, 1.0], n_folds=2)
    yield from extract_frame("cost curve", curve.to_frame())


@register_case
def run_budget_rare_events():
    """A large log of events under a budget gets a network, even if its outcome model is additive."""
    model = fit_model(simulate_events(410_000, 0), COSTED_TRIAL, budget=0.2)
    yield from extract_fit(model, simulate_events(500, 1))


# Long tables


@register_case
def run_long_by_history():
    """Few people reach the last weeks, so one pooled rule serves those."""
    model = fit_model(simulate_episodes(300, 0, 5, 0.6), EPISODES, rule="linear")
    table = simulate_episodes(1500, 1, 5, 0.6)
    yield from extract_fit(model, table, (1, 2, 3))
    yield from extract_estimate("dr", sf.evaluate(model, load_table(table, EPISODES), n_folds=2))


@register_case
def run_long_shared():
    study = EPISODES | {"discount": 0.95}
    model = fit_model(simulate_episodes(200, 0, 15), study)
    table = simulate_episodes(300, 1, 15)
    data = load_table(table, study)
    yield from extract_fit(model, table)
    yield from extract_effects(model, table)
    yield from extract_estimate("markov", sf.evaluate(model, data, "markov", compare={"all": 1}))
    yield from extract_estimate(
        "exploring", sf.evaluate(model.regime_.explore(0.3), data, "markov")
    )
    for method in "dr", "ipw", "snipw":
        yield from extract_estimate(method, sf.evaluate(model, data, method))


@register_case
def run_long_shared_policy_iteration():
    model = fit_model(simulate_feedback(300, 0), EPISODES, rule="tree", shared=True)
    yield from extract_fit(model, simulate_feedback(50, 1))


@register_case
def run_long_final_outcome():
    """The outcome depends on earlier rows, so even many stages are fitted by history."""
    table = simulate_episodes(400, 0, 11, stop_rate=0.01)
    table["y"] = table.groupby("id").reward.transform("sum")
    study = {"id": "id", "stage": "week", "outcome": "y", "stages": EPISODES["stages"]}
    model = fit_model(table, study, rule="tree", max_depth=1)
    yield from extract_fit(model, table, (1, 11))


@register_case
def run_long_per_stage():
    table = simulate_episodes(500, 0, 12, 0.3, alternates=True)
    model = fit_model(table, EPISODES, rule="linear")
    yield from extract_fit(model, simulate_episodes(300, 1, 12, 0.3, alternates=True), (1, 2))


@register_case
def run_long_cautious_with_memory():
    """Without `tired` a row is not Markov, and the wide category calls for the cautious rule."""
    table = simulate_episodes(400, 0, 12)
    table["site"] = "s" + (table.id % 40).astype(str)
    table["is_active"] = table.week == 12
    study = EPISODES | {"stages": sf.Stage("a", ["x", "site"]), "cut_off": "is_active"}
    model = fit_model(table[table.id < 200], study, rule="linear", shared=True)
    held_out = table[table.id >= 200]
    yield from extract_fit(model, held_out)
    yield from extract_estimate("markov", sf.evaluate(model, load_table(held_out, study), "markov"))


# Dask


@register_case
def run_dask_guided_rare_events():
    """The fit keeps every event and samples the other rows, which takes a pass over the partitions."""
    model = fit_on_dask(simulate_events(410_000, 0), TRIAL, rule="linear")
    yield from extract_fit(model, simulate_events(500, 1))


@register_case
def run_dask_plain():
    model = fit_on_dask(simulate_smart(900, 0), SMART, search="plain", n_steps=10, n_restarts=2)
    yield from extract_fit(model, simulate_smart(500, 1), (1, 2))
