"""The command line and the import time, against equivalent scripts."""

import pytest

from sdss_fast.defaults import MAX_NUISANCE_ROWS_KNOWN_PROPENSITY

from .commands import READ_SCRIPT, ensure_simulated_log, make_cli_call
from .common import ROOT, run_python
from .feature_comparison import compare_with_baselines

IMPORT_BASELINE = {"import numba, sklearn": lambda: run_python("import numba, sklearn")}
EVALUATE_SCRIPT = """
from bench.evaluation_baseline import estimate_doubly_robust
print(estimate_doubly_robust(lambda t, x: x[:, :3].argmax(axis=1), histories, treatments, outcome, 3))
"""
COPY_SCRIPT = "import sys, pandas; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2], index=False)"


def test_import(recorder, study_directory):
    compare_with_baselines(
        recorder,
        "import SDSS",
        "",
        lambda: run_python("from sdss_fast import SDSS"),
        IMPORT_BASELINE,
        rounds=5,
    )


def test_help(recorder, study_directory):
    baselines = {"import numpy": lambda: run_python("import numpy")}
    compare_with_baselines(
        recorder, "sdss-fast --help", "", make_cli_call("--help"), baselines, rounds=5
    )


def test_show(recorder, study_directory):
    code = "import sys, json, pandas; print(pandas.DataFrame(json.load(open(sys.argv[1]))))"
    path = study_directory / "regime.json"
    baselines = {"json and pandas": lambda: run_python(code, path)}
    compare_with_baselines(
        recorder, "sdss-fast show", "2 stages", make_cli_call("show", path), baselines, rounds=5
    )


@pytest.mark.parametrize("n", [200, 1_000_000])
def test_simulate(recorder, study_directory, n):
    output_path = study_directory / "simulated.csv"
    code = (
        "import sys, numpy, pandas; "
        f"pandas.DataFrame(numpy.random.default_rng().normal(size=({n}, 16))).to_csv(sys.argv[1])"
    )
    compare_with_baselines(
        recorder,
        "sdss-fast simulate",
        f"{n:,} rows of csv",
        make_cli_call("simulate", "-n", n, "--out", output_path),
        {"pandas write": lambda: run_python(code, output_path)},
        rounds=4 if n < 1000 else 1,
    )


def test_fit_and_report(recorder, real_data):
    study_path = ROOT / "examples/studies/actg175.toml"
    compare_with_baselines(
        recorder,
        "sdss-fast fit, with its value",
        "ACTG 175",
        make_cli_call("fit", real_data / "actg175.csv", "--study", study_path),
        IMPORT_BASELINE,
        at_most=3,
        rounds=4,
    )


@pytest.mark.parametrize(("n", "suffix"), [(200, "csv"), (3_000_000, "parquet")])
def test_evaluate(recorder, study_directory, n, suffix):
    log_path = ensure_simulated_log(study_directory, n, suffix)
    regime_path = study_directory / "regime.json"
    input_label = f"{n:,} rows of {suffix}"
    if n > 1000:
        input_label += f"; our models from {MAX_NUISANCE_ROWS_KNOWN_PROPENSITY:,}"
    compare_with_baselines(
        recorder,
        "sdss-fast evaluate",
        input_label,
        make_cli_call("evaluate", regime_path, log_path, "--study", study_directory / "study.toml"),
        {"pandas and least squares": lambda: run_python(READ_SCRIPT + EVALUATE_SCRIPT, log_path)},
        rounds=4 if n < 1000 else 1,
    )


@pytest.mark.parametrize("n", [1, 1_000_000])
def test_predict(recorder, study_directory, n):
    log_path = ensure_simulated_log(study_directory, n, "csv")
    regime_path = study_directory / "regime.json"
    output_path = study_directory / "recommended.csv"
    compare_with_baselines(
        recorder,
        "sdss-fast predict",
        f"{n:,} rows of csv",
        make_cli_call("predict", regime_path, log_path, "--stage", 2, "--out", output_path),
        {"pandas read and write": lambda: run_python(COPY_SCRIPT, log_path, output_path)},
        rounds=4 if n < 1000 else 1,
    )
