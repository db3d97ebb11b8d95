"""The transitions of a long table of episodes, and the validation of such a table."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdss_fast as sf
from tests.support.episodes import fit_episode_model, load_episodes, simulate_episodes


@given(st.integers(0, 10**6), st.sampled_from([1.0, 0.7]), st.booleans(), st.booleans())
def test_discounted_rewards_sum_to_episode_outcome(seed, discount, has_rewards, lower_is_better):
    table = simulate_episodes(30, seed, stop_probability=0.2, max_weeks=8)
    table = table.sample(frac=0.85, random_state=seed)
    is_due = np.random.default_rng(seed).random(len(table)) < 0.8
    table = table.assign(due=is_due, y=table["id"] ** 0.5)
    outcome_argument = {"reward": "r"} if has_rewards else {"outcome": "y"}
    data = sf.Trajectories.from_long(
        table,
        id="id",
        stage="week",
        discount=discount,
        higher_is_better=not lower_is_better,
        stages=sf.Stage("a", ["x"], when="due", cost={1: 0.3}, optional=True),
        **outcome_argument,
    )
    subset = data[np.array([5, 1, 5, 20])]
    transitions = subset.transitions
    discounted_rewards = transitions.cumulative_discount * transitions.records.endpoint.utility
    returns = transitions.initial_reward + transitions.sum_by_episode(discounted_rewards)
    np.testing.assert_allclose(returns, subset.endpoint.utility, atol=1e-9)

    # 1 / cumulative_discount is a fixed point of discounting the next row's value.
    inverse_discount = 1 / transitions.cumulative_discount
    has_next = transitions.next_discount > 0
    next_values = transitions.get_discounted_next_values(inverse_discount)
    np.testing.assert_allclose(next_values[has_next], inverse_discount[has_next])


def test_invalid_episodes_raise_with_stage_and_row():
    table = simulate_episodes(50, 0)
    row = table.index[table["week"] == 12][0]
    is_invalid = table.index == row
    with pytest.raises(ValueError, match=f"column 'a', row {row}: the treatment is empty") as error:
        load_episodes(table.assign(a=table["a"].mask(is_invalid, None)))
    assert str(error.value).startswith("stage 12,")
    with pytest.raises(ValueError, match=f"column 'r', row {row}: the outcome is empty"):
        load_episodes(table.assign(r=table["r"].mask(is_invalid, np.nan)))
    with pytest.raises(ValueError, match=r"stage 2, column 'a', row \d+: 1 was started earlier"):
        load_episodes(table, absorbing=1)
    with pytest.raises(ValueError, match="discount must be"):
        load_episodes(table, discount=1.5)
    long_table = pd.DataFrame({"id": 1, "week": range(10_001), "x": 0, "tired": 0, "a": 0, "r": 0})
    with pytest.raises(ValueError, match="the limit is 10,000"):
        load_episodes(long_table)

    wide_data = sf.Trajectories([table[["x"]]], [table["a"]], table["r"])
    with pytest.raises(ValueError, match="needs a long table"):
        fit_episode_model(wide_data, shared=True)
    with pytest.raises(ValueError, match="needs a long table"):
        sf.evaluate(1, wide_data, "markov")
