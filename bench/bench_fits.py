"""Complete fits through every interface, against Q-learning with LightGBM on the same records."""

import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import sdss_fast as sf

from .commands import READ_SCRIPT, ensure_simulated_log, make_cli_call
from .common import run_python, simulate_study, simulate_trajectories
from .feature_comparison import (
    compare_with_baselines,
    format_shape,
    simulate_table,
    simulate_with_layout,
)
from .q_learning import PEERS

pytestmark = pytest.mark.usefixtures("_kernels_loaded")
compare_fits = partial(compare_with_baselines, table="fits")
BOOSTING_SCRIPT = """
from bench.q_learning import PEERS
PEERS["boosting"](data)
"""
WRAP_DATA_SCRIPT = """
from types import SimpleNamespace
data = SimpleNamespace(histories=histories, treatments=treatments, outcome=outcome)
"""


def compare_with_boosting(recorder, feature, input_label, data, **options):
    # `max_records` makes SDSS use every record, as the baseline does.
    model = sf.SDSS(random_state=0, max_records=len(data), **options)
    codes = [stage.codes for stage in data.stages]
    arrays = SimpleNamespace(histories=data.histories, treatments=codes, outcome=data.outcome)
    baselines = {"boosting": lambda: PEERS["boosting"](arrays)}
    rounds = 3 if len(data) < 5000 else 1
    compare_fits(recorder, feature, input_label, lambda: model.fit(data), baselines, rounds=rounds)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((200, 2, 3, 7), "C"),
        ((3_000, 1, 4, 30), "C"),
        ((30_000, 2, 5, 12), "strided"),
        ((200_000, 2, 3, 7), "Fortran"),
        ((2_000_000, 1, 2, 5), "C"),
        ((50_000, 20, 2, 1), "C"),
        ((20_000, 1, 200, 4), "C"),
        ((10_000, 1, 2, 1000), "C"),
    ],
    ids=str,
)
def test_fit(recorder, shape, layout):
    _, n_stages, k, _ = shape
    data = sf.Trajectories(*simulate_with_layout(shape, layout), [1 / k] * n_stages)
    compare_with_boosting(recorder, "fit", f"{format_shape(*shape)}, {layout}", data)


@pytest.mark.parametrize("n", [700, 100_000])
@pytest.mark.parametrize(
    "variant", ["network scores", "plain search", "eligibility", "estimated propensities"]
)
def test_fit_variants(recorder, variant, n):
    shape = (n, 2, 4, 11)
    histories, treatments, outcome = simulate_study(*shape)
    eligible = np.random.default_rng(0).random((2, n, 4)) < 0.8
    np.put_along_axis(eligible, np.array(treatments)[..., None], True, axis=2)
    options = {"network scores": {"hidden_layers": (32, 32)}, "plain search": {"search": "plain"}}
    data = sf.Trajectories(
        histories,
        treatments,
        outcome,
        [0.25] * 2 if variant in options else None,
        eligible=list(eligible) if variant == "eligibility" else None,
    )
    compare_with_boosting(
        recorder, f"fit, {variant}", format_shape(*shape), data, **options.get(variant, {})
    )


def test_fit_with_many_levels(recorder):
    frame, table_options = simulate_table(100_000)
    data = sf.Trajectories.from_table(frame, **table_options)
    compare_with_boosting(recorder, "fit", "100,000 rows, 300 levels", data)


class BoostingLearner(BaseEstimator):
    """The boosting baseline as an estimator for `cross_evaluate`. `fit` returns the policy."""

    def fit(self, data):
        return PEERS["boosting"](data)


@pytest.mark.parametrize("shape", [(200, 2, 3, 7), (30_000, 2, 4, 11)], ids=str)
def test_cross_evaluate(recorder, shape):
    data = simulate_trajectories(*shape)
    baseline = BoostingLearner()
    compare_fits(
        recorder,
        "cross-evaluate, one round",
        format_shape(*shape),
        lambda: sf.cross_evaluate(sf.SDSS(random_state=0), data, repeats=1),
        {"the same of boosting": lambda: sf.cross_evaluate(baseline, data, repeats=1)},
        rounds=1,
    )


@pytest.mark.parametrize("run", ["first", "second"])
def test_fit_in_new_process(recorder, study_directory, run):
    data_script = (
        "from bench.common import simulate_trajectories; data = simulate_trajectories(1000)"
    )
    fit_script = data_script + "; import sdss_fast as sf; sf.SDSS().fit(data)"

    def run_fit():
        with tempfile.TemporaryDirectory() as empty_directory:
            env = {"NUMBA_CACHE_DIR": empty_directory} if run == "first" else {}
            run_python(fit_script, **env)

    compare_fits(
        recorder,
        f"import and fit, {run} run",
        "1,000 x 2 x 3 x 16",
        run_fit,
        {"boosting": lambda: run_python(data_script + BOOSTING_SCRIPT)},
    )


@pytest.mark.parametrize(
    ("n", "suffix", "flags"),
    [(200, "csv", ()), (200_000, "csv", ("--hidden-layers", 32, 32)), (600_000, "parquet", ())],
)
def test_command_line(recorder, study_directory, n, suffix, flags):
    log_path = ensure_simulated_log(study_directory, n, suffix)
    study_text = (study_directory / "study.toml").read_text()
    study_path = study_directory / "every-record.toml"
    study_path.write_text(f"{study_text}\n[fit]\nmax_records = {n}\n")
    feature = "sdss-fast fit --no-evaluate"
    if flags:
        feature += ", network scores"
    baseline_script = READ_SCRIPT + WRAP_DATA_SCRIPT + BOOSTING_SCRIPT
    compare_fits(
        recorder,
        feature,
        f"{n:,} rows of {suffix}",
        make_cli_call("fit", log_path, "--study", study_path, "--no-evaluate", *flags),
        {"pandas and boosting": lambda: run_python(baseline_script, log_path)},
        rounds=4 if n < 1000 else 1,
    )
