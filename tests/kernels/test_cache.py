"""A corrupt or stale entry of the kernel cache is a cache miss."""

import shutil
from typing import NamedTuple

import pytest

from tests.support import ROOT
from tests.support.processes import run_python

KERNEL_PATH = "sdss_fast/kernels/versioned.py"
KERNEL_SOURCE = """
from .compiler import compile_public

@compile_public
def add_version(x):
    return x + VERSION

VERSION = {version}
"""
CALL_SCRIPT = """
from sdss_fast.kernels.versioned import add_version
{setup}
print(add_version(0), len(add_version.stats.cache_hits))
"""
FULL_DISK_SETUP = """
import os
original_replace = os.replace
def replace_unless_compiled_code(source, destination):
    if str(destination).endswith(".nbc"):
        raise OSError("no space left")
    original_replace(source, destination)
os.replace = replace_unless_compiled_code
"""


class CallResult(NamedTuple):
    version: int
    cache_hits: int


@pytest.fixture
def package_root(tmp_path):
    """Return a directory with a copy of the package that includes version 1 of the test kernel."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "sdss_fast", tmp_path / "sdss_fast", ignore=ignore)
    write_kernel(tmp_path, version=1)
    return tmp_path


def write_kernel(package_root, version):
    (package_root / KERNEL_PATH).write_text(KERNEL_SOURCE.format(version=version))


def call_kernel(package_root, setup=""):
    """Call the test kernel in a new process, which runs `setup` between the import and the call."""
    env = {"NUMBA_CACHE_DIR": str(package_root / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    output = run_python(CALL_SCRIPT.format(setup=setup), env=env, cwd=package_root)
    return CallResult(*map(int, output.split()))


@pytest.mark.slow
def test_failed_write_does_not_validate_stale_entry(package_root):
    assert call_kernel(package_root) == CallResult(version=1, cache_hits=0)
    write_kernel(package_root, version=22)
    assert call_kernel(package_root, FULL_DISK_SETUP) == CallResult(version=22, cache_hits=0)
    assert call_kernel(package_root) == CallResult(version=22, cache_hits=0)
    assert call_kernel(package_root) == CallResult(version=22, cache_hits=1)


def test_source_change_after_import_invalidates_entry(package_root):
    upgrade = f"open('{KERNEL_PATH}', 'a').write('VERSION = 22')"
    assert call_kernel(package_root, upgrade) == CallResult(version=1, cache_hits=0)
    assert call_kernel(package_root) == CallResult(version=22, cache_hits=0)


@pytest.mark.slow
def test_corrupt_entry_is_recompiled(package_root):
    call_kernel(package_root)
    (entry,) = package_root.rglob("*.nbc")
    content = entry.read_bytes()
    truncated = content[:100]
    bit_flipped = content[:2000] + bytes([content[2000] ^ 1]) + content[2001:]
    for corrupt_content in truncated, bit_flipped:
        entry.write_bytes(corrupt_content)
        assert call_kernel(package_root) == CallResult(version=1, cache_hits=0)
    assert call_kernel(package_root) == CallResult(version=1, cache_hits=1)
