"""The build of libsdss: the C API's kernels for several CPU targets, independent of Python."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import get_include
from ..checks import validate_option
from ..files import PathLike, open_atomic
from ..threads import map_parallel

_AVX2_FEATURES = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_X86_TARGETS = {
    "avx512": ("x86-64-v4", f"{_AVX2_FEATURES},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
    "avx2": ("x86-64-v3", _AVX2_FEATURES),
    "baseline": ("x86-64", "+sse2"),
}
TARGETS = (
    _X86_TARGETS
    if platform.machine().lower() in ("x86_64", "amd64")
    else {"baseline": ("generic", "")}
)
"""The LLVM CPU name and features of each target. dispatch.c tests for the same features."""


def build_library(output_directory: PathLike, targets: Sequence[str] | None = None) -> list[Path]:
    """Write the shared library and sdss.h to `output_directory`, and return their paths.

    `targets` lists the keys of TARGETS to compile for, and defaults to all of them.
    """
    cpus = {target: validate_option(TARGETS, target, "target") for target in targets or TARGETS}
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if sys.platform == "win32":
        raise ValueError("libsdss can be built on Linux and macOS, but not on Windows")
    if not shutil.which(compiler[0]):
        raise ValueError(
            f"there is no C compiler called {compiler[0]!r}; install GCC or Clang, or set CC"
        )
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as build_directory:
        compile_target = functools.partial(_compile_target, build_directory)
        object_paths = list(map_parallel(compile_target, cpus))
        library_path = _link_library(build_directory, compiler, list(cpus), object_paths)
        output_paths = []
        for source_path in library_path, Path(get_include(), "sdss.h"):
            output_path = Path(output_directory, source_path.name)
            with open_atomic(output_path) as file:
                file.write(source_path.read_bytes())
            output_paths.append(output_path)
    return output_paths


def _compile_target(build_directory: str, target: str) -> str:
    """Compile the kernels for `target`, and return the path of the object file."""
    cpu_name, cpu_features = TARGETS[target]
    object_path = f"{build_directory}/{target}.o"
    # The kernels read the CPU's features on import, so each target needs its own process.
    _run_command(
        [sys.executable, "-m", f"{__name__}.emit", target, object_path],
        {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features},
    )
    return object_path


def _link_library(
    build_directory: str,
    compiler: Sequence[str],
    targets: Sequence[str],
    object_paths: Sequence[str],
) -> Path:
    """Compile dispatch.c, link it with `object_paths`, and return the shared library's path."""
    if sys.platform == "darwin":
        name = "libsdss.dylib"
        linker_flag = f"-Wl,-install_name,@rpath/{name}"
    else:
        name = "libsdss.so"
        linker_flag = f"-Wl,-soname,{name},--no-undefined"
    library_path = Path(build_directory, name)
    flags = ["-shared", "-fPIC", "-O2", f"-I{get_include()}", "-o", str(library_path)]
    defines = [f"-DSDSS_HAS_{target.upper()}" for target in targets]
    dispatch_source = str(Path(__file__).with_name("dispatch.c"))
    _run_command([*compiler, *flags, *defines, linker_flag, dispatch_source, *object_paths, "-lm"])
    return library_path


def _run_command(command: Sequence[str], extra_environment: dict[str, str] | None = None) -> None:
    """Run `command` with `extra_environment` set, and raise OSError with its stderr if it fails."""
    process = subprocess.run(
        command, env=os.environ | (extra_environment or {}), capture_output=True, text=True
    )
    if process.returncode:
        raise OSError(f"{command[0]} failed: {process.stderr[-2000:]}")
