"""Every feature of the Python API, against a baseline written with standard libraries."""

import json

import duckdb
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import sdss_fast as sf
from sdss_fast.defaults import (
    MAX_NUISANCE_ROWS_ESTIMATED_PROPENSITY,
    MAX_NUISANCE_ROWS_KNOWN_PROPENSITY,
)

from .common import measure_peak_memory, measure_seconds, simulate_study, simulate_trajectories
from .evaluation_baseline import estimate_doubly_robust
from .feature_comparison import (
    compare_with_baselines,
    format_shape,
    simulate_table,
    simulate_with_layout,
)

pytestmark = pytest.mark.usefixtures("_kernels_loaded")


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((200, 2, 3, 7), "C"),
        ((20_000, 2, 4, 11), "C"),
        ((10_000_000, 2, 3, 7), "C"),
        ((1_000_000, 3, 5, 21), "Fortran"),
        ((1_000_000, 3, 5, 21), "strided"),
        ((200_000, 20, 2, 1), "C"),
        ((30_000, 1, 500, 1000), "C"),
    ],
    ids=str,
)
def test_from_arrays(recorder, shape, layout):
    n, n_stages, k, _ = shape
    histories, treatments, outcome = simulate_with_layout(shape, layout)

    def run_baseline():
        assert all(np.isfinite(array).all() for array in (*histories, outcome))
        return [np.unique(treatment, return_inverse=True) for treatment in treatments]

    compare_with_baselines(
        recorder,
        "from arrays",
        f"{format_shape(*shape)}, {layout}",
        lambda: sf.Trajectories(histories, treatments, outcome, [1 / k] * n_stages),
        {"isfinite and unique": run_baseline},
        repeats=20 if n < 10**5 else 3,
    )


def read_workbook(path):
    return pd.read_excel(path, engine="calamine")


def factorize_frame(frame):
    text_columns = ["site", "arm"]
    numeric = frame.drop(columns=text_columns).to_numpy()
    return numeric, [pd.factorize(frame[name]) for name in text_columns]


def prepare_source(frame, path):
    """Return a source for `from_table` in the format of `path`'s suffix, and its baseline readers."""
    if path.suffix == ".csv":
        duckdb.from_df(frame).write_csv(str(path))
        return path, {
            "DuckDB's read": lambda: duckdb.read_csv(str(path)).to_arrow_table(),
            "Arrow's read": lambda: pyarrow.csv.read_csv(path),
        }
    if path.suffix == ".parquet":
        frame.to_parquet(path)
        return path, {"Arrow's read": lambda: pq.read_table(path)}
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
        return path, {"pandas with calamine": lambda: read_workbook(path)}
    return frame, {"to_numpy and factorize": lambda: factorize_frame(frame)}


@pytest.mark.parametrize(
    ("source_type", "n", "p"),
    [
        ("pandas", 5_000_000, 8),
        ("pandas", 20_000, 1000),
        ("csv", 5_000_000, 8),
        ("csv", 20_000, 1000),
        ("parquet", 5_000_000, 8),
        ("xlsx", 20_000, 8),
    ],
)
def test_from_table(recorder, tmp_path, source_type, n, p):
    frame, table_options = simulate_table(n, p=p)
    source, baselines = prepare_source(frame, tmp_path / f"log.{source_type}")
    max_ratio = 1 if source_type == "pandas" else 2  # The baseline for a file only reads it.
    compare_with_baselines(
        recorder,
        f"from {source_type}",
        f"{n:,} rows, {p} numbers, 300 levels",
        lambda: sf.Trajectories.from_table(source, **table_options),
        baselines,
        at_most=max_ratio,
        rounds=4,
    )


@pytest.mark.parametrize("source_type", ["pandas", "csv", "xlsx"])
def test_from_small_table(recorder, tmp_path, source_type):
    frame, table_options = simulate_table(200, n_levels=5)
    source, _ = prepare_source(frame, tmp_path / f"log.{source_type}")
    readers = {"pandas": lambda frame: frame, "csv": pd.read_csv, "xlsx": read_workbook}
    read_frame = readers[source_type]
    compare_with_baselines(
        recorder,
        f"from {source_type}",
        "200 rows, 8 numbers, 5 levels",
        lambda: sf.Trajectories.from_table(source, **table_options),
        {"pandas and get_dummies": lambda: pd.get_dummies(read_frame(source)).to_numpy(float)},
        repeats=20,
    )


@pytest.mark.parametrize(
    ("n", "n_levels", "order"),
    [(1000, 5, "sorted"), (2_000_000, 300, "sorted"), (2_000_000, 300, "shuffled")],
)
def test_from_long(recorder, n, n_levels, order):
    frame, table_options = simulate_table(n, n_levels)
    frame = frame.assign(id=frame.index // 5, visit=frame.index % 5)
    if order == "shuffled":
        frame = frame.sample(frac=1, random_state=0)
    options = {"id": "id", "stage": "visit", "reward": "y", "stages": table_options["stages"]}
    compare_with_baselines(
        recorder,
        "from a long table",
        f"{n:,} rows, 5 stages, {order}",
        lambda: sf.Trajectories.from_long(frame, **options),
        {"pandas pivot": lambda: frame.pivot(index="id", columns="visit")},
        repeats=3,
    )


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1, 1, 3, 16), "C"),
        ((200, 1, 3, 7), "C"),
        ((5_000, 1, 4, 11), "C"),
        ((10_000_000, 1, 3, 7), "C"),
        ((1_000_000, 1, 5, 21), "Fortran"),
        ((1_000_000, 1, 5, 21), "strided"),
        ((200_000, 1, 500, 20), "C"),
        ((50_000, 1, 2, 1000), "C"),
    ],
    ids=str,
)
def test_predict(recorder, shape, layout):
    n, _, k, p = shape
    regime = sf.QLearning().fit(simulate_trajectories(max(40 * k, 3 * p), 1, k, p)).regime_
    weights, biases = regime.rules[0].scorer.layers[0]
    (x,) = simulate_with_layout(shape, layout, "float64")[0]
    if n == 1:
        x = x[0]

    def run_baseline():
        return (x @ weights.T + biases).argmax(axis=-1)

    assert np.array_equal(regime.predict(x), run_baseline())
    compare_with_baselines(
        recorder,
        "predict",
        f"{format_shape(*shape)}, {layout}",
        lambda: regime.predict(x),
        {"product and argmax": run_baseline},
        at_most=5 if n == 1 else 1,
        repeats=2000 if n < 10_000 else 3,
    )


@pytest.mark.parametrize("n", [1, 1_000_000])
def test_predict_with_network(recorder, n):
    model = sf.SDSS(hidden_layers=(32, 32), search="plain", random_state=0)
    regime = model.fit(simulate_trajectories(500, 1, 4, 11)).regime_
    *hidden_layers, (output_weights, output_biases) = regime.rules[0].scorer.layers
    (x,) = simulate_study(n, 1, 4, 11, "float64")[0]
    if n == 1:
        x = x[0]

    def run_baseline():
        activations = x
        for weights, biases in hidden_layers:
            activations = np.maximum(activations @ weights.T + biases, 0)
        return (activations @ output_weights.T + output_biases).argmax(axis=-1)

    assert np.array_equal(regime.predict(x), run_baseline())
    compare_with_baselines(
        recorder,
        "predict, network scores",
        format_shape(n, 1, 4, 11),
        lambda: regime.predict(x),
        {"products and argmax": run_baseline},
        at_most=5 if n == 1 else 1,
        repeats=2000 if n == 1 else 3,
    )


@pytest.mark.parametrize("n", [1, 1_000_000])
def test_predict_from_table(recorder, n):
    frame, table_options = simulate_table(30_000)
    regime = sf.QLearning().fit(sf.Trajectories.from_table(frame, **table_options)).regime_
    test_frame, _ = simulate_table(n, seed=1)
    (rule,) = regime.rules
    weights, biases = rule.scorer.layers[0]
    *numeric_covariates, site = rule.covariates
    names = [covariate.name for covariate in numeric_covariates]
    levels = pd.Index(site.levels)
    level_scores = weights[:, len(names) :].T + biases

    def run_baseline():
        scores = test_frame[names].to_numpy() @ weights[:, : len(names)].T
        level_indices = levels.get_indexer(test_frame["site"])
        return rule.scored_labels[(scores + level_scores[level_indices]).argmax(axis=1)]

    assert np.array_equal(regime.predict(test_frame), run_baseline())
    compare_with_baselines(
        recorder,
        "predict from pandas",
        f"{n:,} rows, 300 levels",
        lambda: regime.predict(test_frame),
        {"product, lookup and argmax": run_baseline},
        repeats=50 if n == 1 else 2,
    )


@pytest.mark.parametrize(
    ("shape", "known_propensities"),
    [
        ((200, 2, 3, 7), True),
        ((2_000, 2, 3, 7), True),
        ((20_000, 2, 4, 11), True),
        ((2_000_000, 2, 4, 11), True),
        ((100_000, 1, 100, 5), True),
        ((100_000, 20, 2, 1), True),
        ((10_000, 1, 2, 1000), True),
        ((200, 2, 3, 7), False),
        ((500_000, 2, 4, 11), False),
    ],
    ids=str,
)
def test_evaluate(recorder, shape, known_propensities):
    n, n_stages, k, p = shape
    histories, treatments, outcome = simulate_study(*shape)
    regime = (
        sf.QLearning().fit(simulate_trajectories(50 * k + 3 * p, n_stages, k, p, seed=3)).regime_
    )
    if known_propensities:
        feature = "evaluate"
        propensities = [1 / k] * n_stages
        max_nuisance_rows = MAX_NUISANCE_ROWS_KNOWN_PROPENSITY
    else:
        feature = "evaluate, estimated propensities"
        propensities = None
        max_nuisance_rows = MAX_NUISANCE_ROWS_ESTIMATED_PROPENSITY
    data = sf.Trajectories(histories, treatments, outcome, propensities)

    def run_baseline():
        return estimate_doubly_robust(regime, histories, treatments, outcome, k, known_propensities)

    compare_with_baselines(
        recorder,
        feature,
        format_shape(*shape),
        lambda: sf.evaluate(regime, data, repeats=1),
        {"least squares, value only": run_baseline},
        repeats=3 if n * p < 10**6 else 1,
    )
    if n > 2 * max_nuisance_rows:
        recorder.cells["input"] += f"; our models from {max_nuisance_rows:,}"
    estimate = sf.evaluate(regime, data, repeats=1)
    if estimate.reliable:
        _, baseline_error = run_baseline()
        error_ratio = baseline_error / estimate.std_error
        recorder.cells["baseline"] += f"; {error_ratio:.2f} times our std. error"


@pytest.mark.parametrize(("k", "p"), [(3, 7), (50, 100)])
def test_save_and_load(recorder, tmp_path, k, p):
    regime = sf.QLearning().fit(simulate_trajectories(20_000, 2, k, p)).regime_
    path = tmp_path / "regime.json"
    regime.save(path)
    content = json.loads(path.read_text())

    def save_and_load():
        regime.save(path)
        return sf.Regime.load(path)

    def run_baseline():
        path.write_text(json.dumps(content, indent=1))
        return json.loads(path.read_text())

    compare_with_baselines(
        recorder,
        "save and load",
        f"{2 * k * (p + 1):,} coefficients",
        save_and_load,
        {"json, with no checksum or sync": run_baseline},
        repeats=10,
    )


BASE_SHAPE = {"n": 60_000, "n_stages": 2, "k": 3, "p": 20}


def measure_costs(n, n_stages, k, p):
    """Return the seconds of every main operation, and the fit's peak memory in MB."""
    histories, treatments, outcome = simulate_study(n, n_stages, k, p)
    state = {}
    operations = {
        "build": lambda: state.update(
            data=sf.Trajectories(histories, treatments, outcome, [1 / k] * n_stages)
        ),
        "fit": lambda: state.update(model=sf.SDSS(random_state=0).fit(state["data"])),
        "predict": lambda: state["model"].predict(histories[0], 1),
        "evaluate": lambda: sf.evaluate([0] * n_stages, state["data"]),
    }
    repeats = {"build": 7, "fit": 1, "predict": 7, "evaluate": 1}
    times = {key: measure_seconds(operations[key], count) for key, count in repeats.items()}
    return times | {"fit's memory": measure_peak_memory(operations["fit"])}


@pytest.mark.parametrize(
    ("dimension", "name"),
    [("n", "records"), ("n_stages", "stages"), ("k", "treatments"), ("p", "features")],
)
def test_tenfold_scaling(recorder, dimension, name):
    large_shape = BASE_SHAPE | {dimension: 10 * BASE_SHAPE[dimension]}
    small, large = recorder.run_once(
        lambda: [measure_costs(**BASE_SHAPE), measure_costs(**large_shape)]
    )
    recorder.start_row("scaling", ten_times_the=name)
    for key in small:
        recorder.add_metric(key, large[key] / small[key], at_most=12)
