"""The fused pass over treatments with features, with and without candidate lists."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from tests.support.objectives import add_lookups, assert_matches_reference, make_objective_arguments


def add_catalogue(
    arguments, item_count=50, feature_count=3, max_list_length=7, stages=(0,), seed=0
):
    """Return `arguments` with a catalogue of `item_count` treatments at each of `stages`.

    Every record gets a candidate list of up to `max_list_length` items, unless that is None.
    """
    rng = np.random.default_rng(seed)
    stage_count = len(arguments["histories"])
    features = [None] * stage_count
    candidates = [None] * stage_count
    treatments = list(arguments["treatments"])
    eligible = list(arguments["eligible"] or [None] * stage_count)
    for stage in stages:
        row_count = len(treatments[stage])
        has_decision = treatments[stage] >= 0
        features[stage] = rng.normal(size=(item_count, feature_count))
        observed = rng.integers(item_count, size=row_count)
        if max_list_length:
            lengths = rng.integers(1, min(max_list_length, item_count) + 1, row_count)
            candidates[stage] = [
                rng.choice(item_count, length, replace=False) for length in lengths
            ]
            observed = [rng.choice(items) for items in candidates[stage]]
            eligible[stage] = None
        elif eligible[stage] is not None:
            is_observed = np.arange(item_count) == observed[:, None]
            eligible[stage] = (rng.random((row_count, item_count)) < 0.7) | is_observed
        treatments[stage] = np.where(has_decision, observed, -1)
    return arguments | {
        "treatments": treatments,
        "eligible": eligible,
        "treatment_features": features,
        "candidates": candidates,
    }


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@settings(max_examples=40)
@given(
    row_count=st.integers(1, 300),
    item_count=st.integers(1, 45),
    feature_count=st.integers(0, 19),
    max_list_length=st.sampled_from([None, 1, 4, 40]),
    stages=st.sampled_from([(0,), (1,), (0, 1)]),
    flags=st.tuples(*[st.booleans()] * 5),
    hidden_layers=st.sampled_from([(), (5,), (9, 3)]),
    surrogate=st.sampled_from(["product", "softmax"]),
)
def test_objective_matches_reference(
    dtype,
    row_count,
    item_count,
    feature_count,
    max_list_length,
    stages,
    flags,
    hidden_layers,
    surrogate,
):
    stage_weights, skipped_decisions, eligibility, own_terms, has_lookups = flags
    arguments = make_objective_arguments(
        row_count,
        stage_weights=stage_weights,
        skipped_decisions=skipped_decisions,
        eligibility=eligibility,
    )
    if has_lookups:
        arguments = add_lookups(arguments, ((7, 30), (4,)), sparse_stages=(1,))
    arguments = add_catalogue(arguments, item_count, feature_count, max_list_length, stages)
    options = {"own_terms": own_terms, "hidden_layers": hidden_layers, "surrogate": surrogate}
    assert_matches_reference(arguments | options, dtype)


@pytest.mark.parametrize("max_list_length", [None, 6])
def test_reference_gradient_matches_finite_differences(max_list_length):
    arguments = make_objective_arguments(80, skipped_decisions=True)
    arguments = add_catalogue(arguments, item_count=9, max_list_length=max_list_length)
    reference = sf.reference.Objective(**arguments, hidden_layers=(4,), activation="tanh")
    theta, direction = np.random.default_rng(0).normal(0, 0.3, (2, reference.size))
    upper_value, _ = reference.value_and_grad(theta + 1e-6 * direction)
    lower_value, _ = reference.value_and_grad(theta - 1e-6 * direction)
    _, gradient = reference.value_and_grad(theta)
    assert (upper_value - lower_value) / 2e-6 == pytest.approx(gradient @ direction, rel=1e-6)


def test_one_hot_treatment_features_match_discrete_objective():
    arguments = make_objective_arguments(200, treatment_counts=(4,), feature_counts=(3,))
    theta = np.linspace(-1, 1, 9)
    featurized = sf.Objective(**arguments, treatment_features=[np.eye(4)[:, 1:]], own_terms=False)
    value, gradient = featurized.value_and_grad(theta)
    expected, expected_gradient = sf.Objective(**arguments).value_and_grad(theta)
    assert_close(value, expected, 1e-12)
    assert_close(gradient, expected_gradient, 1e-12)


@pytest.mark.parametrize("padding", [-1, np.nan])
def test_gradient_is_independent_of_padding_and_thread_count(padding):
    arguments = add_catalogue(make_objective_arguments(20_000))
    padded = np.array(
        [[*items, *[padding] * (9 - len(items))] for items in arguments["candidates"][0]]
    )
    list_objective = sf.Objective(**arguments, n_threads=1)
    padded_objective = sf.Objective(**arguments | {"candidates": [padded, None]}, n_threads=3)
    theta = list_objective.random_starts(1, 0)[0]
    _, expected = list_objective.value_and_grad(theta)
    _, gradient = padded_objective.value_and_grad(theta)
    assert gradient.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("max_list_length", "own_terms"), [(None, True), (7, True), (7, False)])
@pytest.mark.parametrize("options", [{"batch_size": 640}, {"screening": True}])
def test_in_kernel_steps_match_reference_gradient_ascent(max_list_length, own_terms, options):
    arguments = add_catalogue(make_objective_arguments(640), max_list_length=max_list_length)
    arguments["own_terms"] = own_terms
    objective = sf.Objective(**arguments)
    start = objective.random_starts(1, 0)
    expected = sf.maximize(sf.reference.Objective(**arguments), start, step_size=1.0, n_steps=5)
    actual = sf.maximize(objective, start, step_size=1.0, n_steps=5, **options)
    assert_close(actual.last_thetas - start, expected.last_thetas - start, 1e-9)


@pytest.mark.slow
def test_pass_over_supports_candidates_in_user_numba_code():
    objective = sf.Objective(**add_catalogue(make_objective_arguments(300)), shuffle=False)
    theta = objective.random_starts(1, 0)[0]
    gradient = np.empty(objective.size)
    user_kernel = numba.njit(lambda *arguments: sf.kernels.pass_over(*arguments))
    value = user_kernel(objective.packed, theta, 0, 300, gradient)
    expected, expected_gradient = objective.value_and_grad(theta)
    assert_close(value, expected, 1e-12)
    assert_close(gradient, expected_gradient, 1e-12)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([0, 2], "the treatment 1 is not among the candidates"),
        ([1, 2, 2], "the candidate 2 is listed twice"),
        ([1, 3], "the candidate 3 has no row"),
        ([1, -7], "the candidate -7 has no row"),
        ([1, 0.5], "a candidate is not the number of a row"),
        ([-1, 1], "a candidate is empty, and is not at the end"),
        ([1] * 10_001, "there are 10,001 candidates"),
    ],
)
def test_invalid_candidate_list_raises_with_row(items, message):
    with pytest.raises(ValueError, match=f"stage 1 candidates, row 1: {message}"):
        sf.Objective(
            [np.ones((2, 1))],
            [[0, 1]],
            [1, 1],
            treatment_features=[np.eye(3)],
            candidates=[[[0, 1], items]],
        )
