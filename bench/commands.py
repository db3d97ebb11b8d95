"""Calls of the command line in a new process, and a pandas script that reads the same log."""

from .common import run_python

READ_SCRIPT = """
import sys, pandas
frame = getattr(pandas, "read_" + sys.argv[1].rpartition(".")[2])(sys.argv[1])
columns = [name for name in frame if name.startswith("x")]
histories = [frame[columns[:5]].to_numpy(), frame[columns].to_numpy()]
treatments = [frame["a1"].to_numpy(), frame["a2"].to_numpy()]
outcome = frame["y"].to_numpy()
"""


def make_cli_call(*arguments):
    """Return a function that runs `sdss-fast` with `arguments` in a new process."""
    return lambda: run_python("import sys, sdss_fast.cli as cli; sys.exit(cli.main())", *arguments)


def ensure_simulated_log(directory, row_count, suffix):
    """Return the path of a simulated log in `directory`, writing it if it does not exist."""
    path = directory / f"{row_count}.{suffix}"
    if not path.exists():
        make_cli_call("simulate", "-n", row_count, "--out", path)()
    return path
