"""The split search of policy trees."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdss_fast.columns import Features
from sdss_fast.learners.tree.growth import NodeData, predict_options
from sdss_fast.learners.tree.variables import CategoricalVariable, NumericVariable, choose_threshold
from sdss_fast.search.run_context import RunContext


def compute_brute_force_score(splits, scores, row_mask, depth):
    """Return the maximum total score on `row_mask` of any tree of `splits`, up to `depth`."""
    best_score = scores[row_mask].sum(axis=0).max()
    if depth == 0:
        return best_score
    for split in splits:
        right_score = compute_brute_force_score(splits, scores, row_mask & split, depth - 1)
        left_score = compute_brute_force_score(splits, scores, row_mask & ~split, depth - 1)
        best_score = max(best_score, right_score + left_score)
    return best_score


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 60), st.integers(2, 5), st.integers(1, 2))
def test_tree_search_matches_brute_force(seed, row_count, treatment_count, depth):
    """The three variables are numeric, numeric with missing values, and categorical."""
    rng = np.random.default_rng(seed)
    x = rng.integers(7, size=(row_count, 2)) / 3
    codes = rng.integers(4, size=row_count)
    scores = rng.normal(size=(row_count, treatment_count))
    is_missing = rng.random(row_count) < 0.3
    features = Features.from_array(x, "x")
    variables = (
        NumericVariable(0, features.select_columns([0])),
        NumericVariable(1, features.select_columns([1]), 2, is_missing),
        CategoricalVariable(3, codes, 4),
    )
    splits = [x[:, 0] > threshold for threshold in np.unique(x[:, 0])]
    splits += [
        np.where(is_missing, missing_side, x[:, 1] > threshold)
        for threshold in [-1, *np.unique(x[:, 1])]
        for missing_side in (False, True)
    ]
    splits += [np.array([0, *sides], bool)[codes] for sides in itertools.product([0, 1], repeat=3)]
    rows = np.arange(row_count)
    tree = NodeData(variables, scores, rows, 1, RunContext()).grow_tree(depth, 0.0)
    expected = compute_brute_force_score(splits, scores, np.ones(row_count, bool), depth)
    assert scores[rows, predict_options(tree, rows)].sum() == pytest.approx(expected, abs=1e-9)


@given(st.floats(-1e300, 1e300), st.floats(-1e300, 1e300))
def test_split_threshold_lies_between_adjacent_values(first_value, second_value):
    lower, upper = sorted([first_value, second_value])
    assert lower == upper or lower <= choose_threshold(lower, upper) < upper
