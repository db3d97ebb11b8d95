"""Saving replaces a regular file atomically, and never replaces a pipe or a device."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sdss_fast as sf
from tests.support import ROOT
from tests.support.studies import assert_same_data, load_study, simulate_trial

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX pipes and devices")


@pytest.fixture(scope="module")
def regime():
    return sf.Regime.load(ROOT / "tests/formats/v1-regime-linear.json")


@posix_only
def test_save_writes_to_a_named_pipe_without_replacing_it(tmp_path, regime):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    (tmp_path / "link").symlink_to(pipe_path)
    regime.save(tmp_path / "plain")
    read_descriptor = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
    for path in pipe_path, tmp_path / "link":
        regime.save(path)
        assert pipe_path.is_fifo()
        assert os.read(read_descriptor, 2**16) == (tmp_path / "plain").read_bytes()
    os.close(read_descriptor)


@posix_only
def test_save_writes_to_a_terminal(regime):
    master_descriptor, terminal_descriptor = os.openpty()
    with ThreadPoolExecutor() as pool, open(master_descriptor, "rb") as terminal_output:
        future = pool.submit(regime.save, os.ttyname(terminal_descriptor))
        lines = list(iter(terminal_output.readline, b"}\r\n"))
        future.result()
    os.close(terminal_descriptor)
    assert json.loads(b"".join(lines) + b"}")["format"] == "sdss_fast regime"


@posix_only
def test_save_to_redirected_stdout_appends(tmp_path):
    script = "import sys, sdss_fast as sf; sf.Regime.load(sys.argv[1]).save('/dev/stdout')"
    command = [sys.executable, "-c", script, "tests/formats/v1-regime-linear.json"]
    log_path = tmp_path / "log"
    log_path.write_text("earlier\n")
    with log_path.open("a") as log_file:
        subprocess.run(command, stdout=log_file, cwd=ROOT, check=True)
    assert log_path.read_text().startswith("earlier\n{")


@posix_only
def test_named_pipe_as_store_raises(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is not a store"):
        load_study(tmp_path / "a.csv", store=tmp_path / "pipe")


def test_loaded_data_stays_valid_when_its_store_is_rebuilt(tmp_path, frame):
    source_path = tmp_path / "a.csv"
    store_path = tmp_path / "a.store"
    frame.to_csv(source_path)
    data = load_study(source_path, store=store_path)
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="data that is still in use"):
            load_study(source_path, store=store_path, id="id")
    else:
        assert_same_data(load_study(source_path, store=store_path, id="id"), data)
    assert_same_data(data, load_study(simulate_trial()))
    assert sorted(os.listdir(tmp_path)) == ["a.csv", "a.store"]
