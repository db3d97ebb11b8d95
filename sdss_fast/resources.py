"""The CPU cores and memory available to this process.

In a container or a batch job, the operating system reports the whole machine's resources. Linux
keeps the actual limits in control groups (cgroups), and a limit also applies to all descendants.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files that hold the quota and the period: for cgroup v2, then for v1.
_CPU_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")
# Maps each limit file to the keys of memory.stat that count as usage. The page cache is excluded,
# since the kernel reclaims it on demand.
_MEMORY_LIMIT_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory.high": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def count_usable_cores() -> int:
    """Return the number of cores allowed by the CPU affinity and the cgroup quotas."""
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([n_cores or 1, *_read_cpu_quotas()])


def get_available_memory() -> int:
    """Return the bytes of memory available under the system's and the cgroups' limits."""
    import psutil

    available_bytes = [psutil.virtual_memory().available]
    for directory in _iter_cgroup_directories("memory"):
        for limit_file, usage_keys in _MEMORY_LIMIT_FILES.items():
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limit = int((directory / limit_file).read_text())
                stat_lines = (directory / "memory.stat").read_text().splitlines()
                statistics = dict(map(str.split, stat_lines))
                usage = sum(int(statistics.get(key, 0)) for key in usage_keys)
                available_bytes.append(limit - usage)
    return max(min(available_bytes), 0)


@functools.cache  # Every parallel loop calls this.
def _read_cpu_quotas() -> list[int]:
    """Return the CPU quota of every cgroup that limits this process, rounded up to whole cores."""
    quotas = []
    for directory in _iter_cgroup_directories("cpu"):
        for file_names in _CPU_QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):
                contents = " ".join((directory / name).read_text() for name in file_names)
                quota, period = contents.split()
                quotas.append(math.ceil(int(quota) / int(period)))
    return [quota for quota in quotas if quota > 0]  # In cgroup v1, -1 means no limit.


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller`, and of its ancestors.

    Inside a container only the last one, the root, exists.
    """
    with contextlib.suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            if not controllers:  # cgroup v2 has one hierarchy for all controllers.
                root = _CGROUP_ROOT
            elif controller in controllers.split(","):
                root = _CGROUP_ROOT / controller
            else:
                continue
            cgroup_path = Path(cgroup_name.lstrip("/"))
            yield from (root / path for path in (cgroup_path, *cgroup_path.parents))
