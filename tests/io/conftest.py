import pandas as pd
import pytest

from tests.support.studies import simulate_trial


@pytest.fixture
def frame():
    """Return a simulated two-stage trial with 600 rows."""
    return pd.DataFrame(simulate_trial())
