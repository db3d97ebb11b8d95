"""Resuming `maximize` from a checkpoint file."""

import shutil
import subprocess
import sys

import pytest

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from tests.support import ROOT
from tests.support.objectives import make_objective_arguments

# Arguments: the checkpoint path, the step at which to block, and the batch size (0 for full batches).
BLOCKING_SEARCH_SCRIPT = """
import sys, time
import sdss_fast as sf
from sdss_fast.search import state
from tests.support.objectives import make_objective_arguments
state._SAVE_INTERVAL_SECONDS = 0
def block_at_step(progress):
    if progress.step == int(sys.argv[2]):
        print(flush=True)
        time.sleep(600)
objective = sf.Objective(**make_objective_arguments())
sf.maximize(objective, objective.random_starts(3, 0), "adam", sf.OnPlateau(0.3, 0.5, 2), 400,
            batch_size=int(sys.argv[3]) or None, patience=4, tolerance=0.01, reinitialize=True,
            checkpoint=sys.argv[1], callback=block_at_step)
"""
ADAM_OPTIONS = {"optimizer": "adam", "step_size": 0.1, "n_steps": 30}


@pytest.mark.parametrize("batch_size", [0, 128])
def test_search_resumed_after_kill_matches_uninterrupted_search(tmp_path, batch_size):
    path = tmp_path / "search.npz"
    command = [sys.executable, "-c", BLOCKING_SEARCH_SCRIPT, path, "200", str(batch_size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as child:
        assert child.stdout.readline()
        child.kill()

    objective = sf.Objective(**make_objective_arguments())
    starts = objective.random_starts(3, 0)
    options = {
        "optimizer": "adam",
        "step_size": sf.OnPlateau(0.3, 0.5, 2),
        "n_steps": 400,
        "batch_size": batch_size or None,
        "patience": 4,
        "tolerance": 0.01,
        "reinitialize": True,
    }
    reports = []
    resumed = sf.maximize(objective, starts, **options, checkpoint=path, callback=reports.append)
    uninterrupted = sf.maximize(objective, starts, **options)
    assert 150 < reports[0].step < 200
    assert resumed.n_reinitializations == uninterrupted.n_reinitializations > 0
    assert resumed.last_thetas.tobytes() == uninterrupted.last_thetas.tobytes()
    assert resumed.trace.values.tobytes() == uninterrupted.trace.values.tobytes()

    other_objective = sf.Objective(**make_objective_arguments(seed=1))
    with pytest.raises(ValueError, match="other data"):
        sf.maximize(other_objective, starts, **options, checkpoint=path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        sf.maximize(objective, starts, **options, checkpoint=path)


def test_released_checkpoint_resumes(tmp_path):
    path = shutil.copy(ROOT / "tests/formats/v2-search.npz", tmp_path)
    objective = sf.Objective(**make_objective_arguments())
    starts = objective.random_starts(2, 0)
    other_objective = sf.Objective(**make_objective_arguments(seed=1))
    with pytest.raises(ValueError, match="other data"):
        sf.maximize(other_objective, starts, **ADAM_OPTIONS, checkpoint=path)
    reports = []
    resumed = sf.maximize(
        objective, starts, **ADAM_OPTIONS, checkpoint=path, callback=reports.append
    )
    assert reports[0].step == 10
    assert_close(resumed.theta, sf.maximize(objective, starts, **ADAM_OPTIONS).theta, 1e-9)


def test_checkpoint_resumes_despite_rounding_differences(tmp_path):
    objective = sf.Objective(**make_objective_arguments())
    starts = objective.random_starts(2, 0)
    options = ADAM_OPTIONS | {"checkpoint": tmp_path / "search.npz"}
    sf.maximize(objective, starts, **options, callback=lambda progress: progress.step == 10)
    reference = sf.reference.Objective(**make_objective_arguments())
    with pytest.raises(ValueError, match="other data, starts or settings"):
        sf.maximize(reference, starts, **options, weight_decay=0.1)
    reports = []
    sf.maximize(reference, starts, **options, callback=reports.append)
    assert reports[0].step == 10
