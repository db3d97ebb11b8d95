"""Run one target under atheris: `python -m fuzz.parsers.worker NAME SECONDS DIRECTORY`."""

import importlib
import random
import sys
import traceback
from pathlib import Path

import atheris

_INPUT_TIMEOUT_SECONDS = 60
_MAX_MEMORY_MEGABYTES = 2048
_MAX_INPUT_BYTES = 2**16
_STRUCTURAL_MUTATION_PROBABILITY = 0.7


def fuzz_target(name: str, seconds: int, directory: Path) -> None:
    """Fuzz until the time limit. Save the first input of each distinct failure, and continue."""
    with atheris.instrument_imports(include=["sdss_fast"]):
        # The package imports its modules lazily, which would bypass the instrumentation.
        importlib.import_module("sdss_fast.io.reading")
        importlib.import_module("sdss_fast.data.tables")
        target = importlib.import_module(f"fuzz.parsers.{name}")
    corpus_directory = directory / "corpus"
    scratch_directory = directory / "scratch"
    corpus_directory.mkdir(exist_ok=True)
    scratch_directory.mkdir(exist_ok=True)
    for index, seed in enumerate(target.generate_seeds(scratch_directory)):
        (corpus_directory / f"seed-{index}").write_bytes(seed)
    signatures: set[str] = set()
    unraisable_errors: list[BaseException | None] = []
    sys.unraisablehook = lambda event: unraisable_errors.append(event.exc_value)

    def run_input(data: bytes) -> None:
        unraisable_errors.clear()
        try:
            target.check_input(data, scratch_directory)
            assert not unraisable_errors, unraisable_errors
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            signature = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            if signature not in signatures:
                signatures.add(signature)
                path = directory / f"finding-{len(signatures)}"
                path.write_bytes(data)
                print(f"FINDING {path.name}: {signature}: {str(error)[:300]!a}", file=sys.stderr)
                traceback.print_exc(limit=-12)

    def mutate_input(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if rng.random() < _STRUCTURAL_MUTATION_PROBABILITY:
            return target.mutate_input(data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    options = [
        f"-max_total_time={seconds}",
        f"-timeout={_INPUT_TIMEOUT_SECONDS}",
        f"-report_slow_units={_INPUT_TIMEOUT_SECONDS}",  # The first input pays for lazy imports.
        f"-rss_limit_mb={_MAX_MEMORY_MEGABYTES}",
        f"-max_len={_MAX_INPUT_BYTES}",
        f"-artifact_prefix={directory / 'finding-'}",
    ]
    atheris.Setup([name, *options, str(corpus_directory)], run_input, custom_mutator=mutate_input)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz_target(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
