"""Record the golden master, or compare the present code with a record."""

import argparse
import sys
import time
from pathlib import Path

from .cases import CASES
from .records import (
    compare_platforms,
    compare_results,
    get_platform,
    list_renamed_candidates,
    read_record,
    write_record,
)


def run_case(name):
    """Return {quantity: list of values} for the case `name`, and print its CPU time."""
    start = time.process_time()
    pairs = list(CASES[name]())
    results = dict(pairs)
    assert len(results) == len(pairs), f"case {name!r} yields a quantity twice"
    print(f"{name}: {time.process_time() - start:.1f} CPU seconds", flush=True)
    return results


def record_cases(path):
    write_record(path, get_platform(), {name: run_case(name) for name in CASES})


def compare_cases(path, pattern, tolerance):
    """Print the differences from the record at `path`, and return the cases that have any."""
    platform, expected = read_record(path)
    for line in compare_platforms(platform):
        print(f"warning: another platform, so bits may differ: {line}")
    names = [name for name in {**expected, **CASES} if pattern in name]
    if not names:
        sys.exit(f"no case name contains {pattern!r}; the cases are {', '.join(CASES)}")
    failed = []
    for name in names:
        actual = run_case(name) if name in CASES else {}
        differences = compare_results(expected.get(name, {}), actual, tolerance)
        for line in list_renamed_candidates(expected.get(name, {}), actual):
            print(f"  note: {line}")
        for line in differences:
            print(f"  DIFFERS {name}: {line}")
        if differences:
            failed.append(name)
    print(f"{len(failed)} of {len(names)} cases differ", *failed, sep="\n  ")
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.golden", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="run every case and write the results to FILE")
    record.add_argument("file", type=Path, metavar="FILE")
    compare = commands.add_parser("compare", help="run the cases and list what differs from FILE")
    compare.add_argument("file", type=Path, metavar="FILE")
    compare.add_argument("-k", default="", metavar="CASE", help="only cases whose name contains it")
    compare.add_argument(
        "--tolerance",
        type=float,
        default=0.0,
        help="relative to a quantity's largest magnitude; by default bits must be equal",
    )
    arguments = parser.parse_args()
    if arguments.command == "record":
        record_cases(arguments.file)
    elif compare_cases(arguments.file, arguments.k, arguments.tolerance):
        sys.exit(1)


if __name__ == "__main__":
    main()
