"""The Hypothesis profile and the fixtures that all tests share."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sdss_fast import defaults

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _limit_cross_fitting_repeats(monkeypatch):
    """Limit cross-fitting to 2 repetitions: the default of up to 100 would dominate the run time."""
    monkeypatch.setattr(defaults, "MAX_REPEATS", 2)


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of public study data, whose sources docs/development.md lists."""
    directory = os.environ.get("SDSS_FAST_DATA")
    if not directory:
        pytest.skip("SDSS_FAST_DATA is not set")
    return Path(directory)


# A shell starts background jobs with SIGINT ignored, which would make the interruption tests hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
