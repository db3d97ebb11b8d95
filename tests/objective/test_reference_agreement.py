"""The kernels against the NumPy reference, and the reference against its formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdss_fast as sf
from fuzz.kernels.inputs import TOLERANCE, assert_close
from tests.support.gradients import compute_numerical_gradient
from tests.support.objectives import add_lookups, assert_matches_reference, make_objective_arguments

ROW_COUNTS = st.sampled_from([1, 2, 63, 64, 65, 127, 128, 129, 255, 257, 511, 513, 1500])
# A (treatment count, feature count) pair for each stage.
STAGE_SHAPES = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 19)), min_size=1, max_size=4)
FLAGS = st.fixed_dictionaries(
    dict.fromkeys(["stage_weights", "skipped_decisions", "eligibility"], st.booleans())
)
SURROGATES = st.sampled_from(["product", "softmax"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(
    ROW_COUNTS,
    STAGE_SHAPES,
    FLAGS,
    SURROGATES,
    st.lists(st.integers(1, 21), max_size=3),
    st.sampled_from(["relu", "tanh"]),
    st.integers(0, 99),
)
def test_dense_objective_matches_reference(
    dtype, row_count, stage_shapes, flags, surrogate, hidden_layers, activation, seed
):
    treatment_counts, feature_counts = zip(*stage_shapes, strict=True)
    arguments = make_objective_arguments(row_count, treatment_counts, feature_counts, seed, **flags)
    arguments |= {"surrogate": surrogate, "hidden_layers": hidden_layers, "activation": activation}
    assert_matches_reference(arguments, dtype, seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(
    ROW_COUNTS,
    STAGE_SHAPES,
    FLAGS,
    st.lists(st.integers(1, 21), max_size=2),
    st.booleans(),
    st.data(),
)
def test_mixed_input_objective_matches_reference(
    dtype, row_count, stage_shapes, flags, hidden_layers, use_float16, data
):
    """Combine categories, sparse features, float16 storage and columns that fit in a byte."""
    seed = data.draw(st.integers(0, 99))
    treatment_counts, feature_counts = zip(*stage_shapes, strict=True)
    arguments = make_objective_arguments(row_count, treatment_counts, feature_counts, seed, **flags)
    rng = np.random.default_rng(seed)
    for history in arguments["histories"]:
        is_integer = rng.random(history.shape[1]) < 0.4
        history[:, is_integer] = history[:, is_integer].round()
        history[2::7] *= np.where(is_integer, 1, 1e-5)  # Denormal in float16.
    level_counts = [
        data.draw(st.lists(st.sampled_from([1, 2, 9, 700]), max_size=3)) for _ in stage_shapes
    ]
    sparse_stages = data.draw(st.sets(st.integers(0, 3)))
    arguments = add_lookups(arguments, level_counts, sparse_stages, seed)
    arguments |= {
        "hidden_layers": hidden_layers,
        "feature_dtype": "float16" if use_float16 else None,
    }
    assert_matches_reference(arguments, dtype, seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(ROW_COUNTS, STAGE_SHAPES, FLAGS, SURROGATES, st.sampled_from("CF"))
def test_score_kernel_matches_reference(dtype, row_count, stage_shapes, flags, surrogate, order):
    treatment_counts = [treatment_count for treatment_count, _ in stage_shapes]
    arguments = make_objective_arguments(row_count, treatment_counts, treatment_counts, **flags)
    options = {key: arguments[key] for key in ("treatments", "weights", "eligible")}
    scores = [history.astype(dtype, order=order) for history in arguments["histories"]]
    value, gradients = sf.surrogate_value_and_grad(scores, **options, surrogate=surrogate)
    expected, expected_gradients = sf.reference.surrogate_value_and_grad(
        [stage_scores.astype(float) for stage_scores in scores], **options, surrogate=surrogate
    )
    assert value == pytest.approx(expected, rel=100 * TOLERANCE[dtype])
    assert_close(np.hstack(gradients), np.hstack(expected_gradients), TOLERANCE[dtype])
    assert gradients[0].dtype == dtype


def test_score_kernel_accepts_reversed_views_and_scale():
    arguments = make_objective_arguments(300, (150,), (150,))
    scores = (0.01 * arguments["histories"][0]).astype("float32")[::-1, ::-1]
    treatments = [arguments["treatments"][0][::-1]]
    weights = arguments["weights"][::-1]
    scale = 2.0**149
    value, (gradient,) = sf.surrogate_value_and_grad([scores], treatments, weights, scale=scale)
    expected, (expected_gradient,) = sf.reference.surrogate_value_and_grad(
        [scores.astype(float)], treatments, weights
    )
    assert_close(value, expected * scale, 1e-4)
    assert_close(gradient, expected_gradient * scale, 1e-4)


@pytest.mark.parametrize("objective_class", [sf.reference.Objective, sf.Objective])
@pytest.mark.parametrize("surrogate", ["product", "softmax"])
@pytest.mark.parametrize(
    ("hidden_layers", "activation"), [((), "relu"), ((4, 3), "relu"), ((5,), "tanh")]
)
def test_gradient_matches_finite_differences(objective_class, surrogate, hidden_layers, activation):
    arguments = make_objective_arguments(
        90, stage_weights=True, skipped_decisions=True, eligibility=True
    )
    arguments = add_lookups(arguments, ((3, 5), (2,)), sparse_stages=[1])
    objective = objective_class(
        **arguments, surrogate=surrogate, hidden_layers=hidden_layers, activation=activation
    )
    theta = np.random.default_rng(1).normal(0, 0.5, objective.size)
    _, gradient = objective.value_and_grad(theta)
    assert_close(gradient, compute_numerical_gradient(objective, theta), 1e-6)


def test_reference_matches_per_record_formula():
    arguments = make_objective_arguments(
        20, stage_weights=True, skipped_decisions=True, eligibility=True
    )
    theta = np.random.default_rng(2).normal(size=19)
    stage_coefficients = [theta[:10].reshape(2, 5), theta[10:].reshape(3, 3)]
    expected = 0.0
    for row in range(20):
        product = 1.0
        for stage, coefficients in enumerate(stage_coefficients):
            scores = np.r_[0, coefficients @ arguments["histories"][stage][row]]
            observed = arguments["treatments"][stage][row]
            for alternative in np.flatnonzero(arguments["eligible"][stage][row]):
                if observed >= 0 and alternative != observed:
                    product /= 1 + np.exp(-2 * (scores[observed] - scores[alternative]))
            expected += arguments["weights"][row, stage] * product / 20
    value, _ = sf.reference.Objective(**arguments).value_and_grad(theta)
    assert value == pytest.approx(expected, rel=1e-12)
