"""Thread counts and storage respect cgroup limits, and idle workers sleep."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import sdss_fast as sf
from sdss_fast import resources
from sdss_fast.arrays import should_use_disk
from sdss_fast.kernels import work_queue
from sdss_fast.threads import resolve_thread_count
from tests.support.objectives import make_objective_arguments

MB = 2**20
V2_LIMITED = {
    "cpu.max": "150000 100000",
    "memory.max": 400 * MB,
    "memory.stat": f"anon {100 * MB}\nfile {290 * MB}",
}
V1_LIMITED = {
    "cpu/cpu.cfs_quota_us": 150000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 400 * MB,
    "memory/memory.stat": f"total_rss {100 * MB}\ntotal_cache {290 * MB}",
}
V2_UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max", "memory.stat": "anon 1"}
V1_UNLIMITED = V1_LIMITED | {
    "cpu/cpu.cfs_quota_us": -1,
    "memory/memory.limit_in_bytes": 2**63 - 4096,
}


def prefix_paths(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "is_limited"),
    [
        ("0::/", V2_LIMITED, True),
        (
            "0::/job/step",
            prefix_paths("job", V2_LIMITED) | prefix_paths("job/step", V2_UNLIMITED),
            True,
        ),
        ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/", V1_LIMITED, True),
        ("0::/", V2_UNLIMITED, False),
        ("4:memory:/\n3:cpu:/", V1_UNLIMITED, False),
        (None, {}, False),
    ],
    ids=["container", "batch job", "version 1", "no limit", "no limit in version 1", "not Linux"],
)
def test_cgroup_limits_set_thread_count_and_storage(
    tmp_path, monkeypatch, membership, files, is_limited
):
    membership_file = tmp_path / "membership"
    if membership:
        membership_file.write_text(f"{membership}\n")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", membership_file)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_read_cpu_quotas", resources._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert resolve_thread_count(None) == (2 if is_limited else 64)
    assert not should_use_disk(99 * MB, "auto")
    assert should_use_disk(101 * MB, "auto") == is_limited


def wait_until_sleeping(thread_id):
    """Return whether the thread exceeds 500 voluntary context switches within about 30 seconds.

    Sleeping counts as a voluntary switch on Linux; yielding does not.
    """
    for _ in range(3000):
        if psutil.Process(thread_id).num_ctx_switches().voluntary > 500:
            return True
        time.sleep(0.01)
    return False


def test_idle_worker_sleeps_without_claiming_a_task(monkeypatch):
    objective = sf.Objective(**make_objective_arguments(), n_threads=1)
    run_worker = work_queue.run_worker
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return run_worker(*arguments)

    monkeypatch.setattr(work_queue, "run_worker", record_call)
    objective.value_and_grad(np.zeros(19))
    accumulators, counters = calls[0][10:12]
    counters[:] = 0
    counters[work_queue._NEXT_TASK] = len(accumulators)  # As if other workers held every chunk.
    with ThreadPoolExecutor(1) as pool:
        thread_id = pool.submit(threading.get_native_id).result()
        worker = pool.submit(run_worker, *calls[0])
        try:
            if sys.platform == "linux":
                assert wait_until_sleeping(thread_id)
            with pytest.raises(TimeoutError):
                worker.result(0.1)
            assert counters[work_queue._NEXT_TASK] == len(accumulators)
        finally:
            counters[work_queue._COMPLETED_PASSES] = 1
        worker.result()
