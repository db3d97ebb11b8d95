"""Run each fuzz target in a subprocess, and print its executions, coverage and findings."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import TARGET_NAMES


def run_target(name: str, seconds: int, directory: Path) -> bool:
    """Fuzz target `name` with its corpus and findings in `directory`. Return whether it passed."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob("finding-*"):
        path.unlink()
    log_path = directory / "log.txt"
    with log_path.open("wb") as log_file:
        command = [sys.executable, "-m", "fuzz.parsers.worker", name, str(seconds), str(directory)]
        exit_code = subprocess.call(command, stdout=log_file, stderr=log_file)
    log = log_path.read_text(errors="replace")
    progress = re.findall(r"^#(\d+)\s.* cov: (\d+)", log, re.MULTILINE)
    execution_count, edge_count = map(int, progress[-1]) if progress else (0, 0)
    findings = sorted(directory.glob("finding-*"))
    print(f"{name}: {execution_count:,} executions, {edge_count:,} edges, {len(findings)} findings")
    for line in re.findall(r"^FINDING (.*)", log, re.MULTILINE):
        print(f"  {line}")
    if findings or exit_code:
        print(f"  Exit code {exit_code}. The tracebacks are in {log_path}")
    sys.stdout.flush()
    return not findings and not exit_code


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz.parsers", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGET_NAMES)}")
    parser.add_argument("--seconds", type=int, default=600, help="per target (default: 600)")
    parser.add_argument(
        "--output-directory",
        type=Path,
        help="for the corpus, logs and findings (default: a new temporary directory)",
    )
    arguments = parser.parse_args()
    if unknown_names := set(arguments.targets) - set(TARGET_NAMES):
        parser.error(f"unknown targets: {', '.join(sorted(unknown_names))}")
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    output_directory = arguments.output_directory or Path(tempfile.mkdtemp(prefix="sdss-fuzz-"))
    results = [
        run_target(name, arguments.seconds, output_directory / name)
        for name in arguments.targets or TARGET_NAMES
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
