"""Subprocesses and Dask clusters."""

import os
import subprocess
import sys

from . import ROOT


def run_python(code, *arguments, env=None, cwd=None, executable=sys.executable):
    """Run source text, or the script at a path, in a new process, and return its standard output."""
    command = [executable, "-c", code] if isinstance(code, str) else [executable, code]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | (env or {}),
        cwd=cwd or ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def start_local_cluster():
    """Start two workers on loopback. Dask serves HTTP even without a dashboard, so that is bound too."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
