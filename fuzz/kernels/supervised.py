"""Checks of the supervised losses and of a network's outputs.

The oracle is the loss in complex arithmetic: Im f(theta + ih v) / h is its derivative along v.
"""

import numpy as np

from sdss_fast.columns import CandidateLists, CandidateSet, CsrBlock, Features, OneHotBlock
from sdss_fast.objective.supervised import (
    build_classification_objective,
    build_regression_objective,
    compute_network_outputs,
)

from .inputs import (
    FEATURE_COUNTS,
    LEVEL_COUNTS,
    RECORD_COUNTS,
    TOLERANCE,
    TREATMENT_COUNTS,
    assert_close,
    draw_candidates,
    draw_dtype,
    draw_dyadic,
    draw_eligible,
    draw_features,
    draw_flag,
    draw_item,
    draw_network,
    draw_size,
    draw_sparse,
)

# Its square underflows, so the real part of a ReLU input stays exactly 0 at a tie.
_COMPLEX_STEP = 1e-200
_LOG_LIKELIHOODS = {
    "squared_error": lambda y, u: -0.5 * (y - u) ** 2,
    "logistic": lambda y, u: y * u - np.log(1 + np.exp(u)),
    "poisson": lambda y, u: y * u - np.exp(u),
}


def _draw_feature_blocks(rng, row_count):
    """Return `Features` of dense columns, and of up to two categories or sparse blocks."""
    blocks = []
    for _ in range(draw_item(rng, [0, 0, 1, 2])):
        if draw_flag(rng):
            level_count = draw_size(rng, LEVEL_COUNTS)
            blocks.append(OneHotBlock(rng.integers(level_count, size=(row_count, 1)), level_count))
        else:
            values = draw_features(rng, row_count, draw_size(rng, FEATURE_COUNTS))
            blocks.append(CsrBlock(draw_sparse(rng, values)))
    dense = draw_features(rng, row_count, draw_size(rng, FEATURE_COUNTS))
    return Features(Features.from_array(dense, "features").columns, row_count, blocks)


def _apply_later_layers(units, layers, activation):
    """Return the (records, outputs) of a network, from those of its first layer."""
    for layer in layers:
        units = np.tanh(units) if activation == "tanh" else units * (units.real > 0)
        units = units @ layer[:, :-1].T + layer[:, -1]
    return units


def _compute_outputs(objective, theta, features, activation):
    first_layer, *later_layers = objective.layers(theta)[0]
    units = features.read_dense() @ first_layer.T
    for block, table in zip(features.sparse_blocks, objective.tables(theta)[0], strict=False):
        units = units + block.to_csr() @ table
    return _apply_later_layers(units, later_layers, activation)


def _compare_with_oracle(rng, objective, compute_terms, weights, dtype):
    """Compare with the weighted mean of `compute_terms(theta)`, and with its derivative."""
    theta = draw_dyadic(rng, objective.size, 0.125)
    direction = rng.normal(size=objective.size)
    terms = compute_terms(theta + 1j * _COMPLEX_STEP * direction)
    expected = np.mean(weights * terms)
    scale = np.mean(weights * (1 + np.abs(terms)))
    value, gradient = objective.value_and_grad(theta)
    assert_close(value, expected.real, TOLERANCE[dtype], scale)
    scale += np.linalg.norm(gradient)
    assert_close(gradient @ direction, expected.imag / _COMPLEX_STEP, TOLERANCE[dtype], scale)


def check_regression(rng):
    row_count = draw_size(rng, RECORD_COUNTS)
    features = _draw_feature_blocks(rng, row_count)
    hidden_layers, activation = draw_network(rng)
    if draw_flag(rng):
        treatment_count = draw_size(rng, TREATMENT_COUNTS)
        treatments = rng.integers(treatment_count, size=row_count)
        factors = np.eye(treatment_count)[treatments]
    else:
        treatment_count = draw_size(rng, FEATURE_COUNTS)
        treatments = factors = draw_dyadic(rng, (row_count, treatment_count), 0.25)
    response, weights, offset = rng.random((3, row_count))
    has_offset = draw_flag(rng)
    loss = draw_item(rng, list(_LOG_LIKELIHOODS))
    dtype = draw_dtype(rng)
    objective = build_regression_objective(
        *(features, treatments, treatment_count, response, weights, hidden_layers, 1),
        activation=activation,
        dtype=dtype,
        loss=loss,
        offset=offset if has_offset else None,
    )

    def compute_terms(theta):
        outputs = _compute_outputs(objective, theta, features, activation)
        predictions = outputs[:, 0] + (factors * outputs[:, 1:]).sum(axis=1)
        return _LOG_LIKELIHOODS[loss](response, predictions + (offset if has_offset else 0))

    _compare_with_oracle(rng, objective, compute_terms, weights, dtype)


def check_classification(rng):
    row_count = draw_size(rng, RECORD_COUNTS)
    features = _draw_feature_blocks(rng, row_count)
    hidden_layers, activation = draw_network(rng)
    treatment_count = draw_size(rng, TREATMENT_COUNTS)
    codes = rng.integers(treatment_count, size=row_count)
    items = np.tile(np.arange(treatment_count), (row_count, 1))
    catalogue = None
    if draw_flag(rng):
        catalogue = draw_dyadic(rng, (treatment_count, draw_size(rng, FEATURE_COUNTS)), 0.25)
        lists = None
        if draw_flag(rng):
            items = draw_candidates(rng, codes, treatment_count)
            lists = CandidateLists.from_values(items, treatment_count, "candidates")
            items = items[:, : lists.max_length]
            codes = (items == codes[:, None]).argmax(axis=1)
        features = features.with_candidates(CandidateSet(catalogue, (), lists))
    option_count = items.shape[1]
    eligible = draw_eligible(rng, codes, option_count)
    is_allowed = (items >= 0) if eligible is None else (items >= 0) & eligible
    is_soft = draw_flag(rng)
    labels = is_allowed * rng.random(items.shape) if is_soft else np.eye(option_count)[codes]
    weights = rng.random(row_count)
    has_own_terms = catalogue is not None and draw_flag(rng)
    dtype = draw_dtype(rng)
    objective = build_classification_objective(
        *(
            features,
            labels if is_soft else codes,
            option_count,
            weights,
            eligible,
            hidden_layers,
            1,
        ),
        activation=activation,
        dtype=dtype,
        own_terms=has_own_terms,
    )

    def compute_terms(theta):
        outputs = _compute_outputs(objective, theta, features, activation)
        scores = np.pad(outputs, [(0, 0), (1, 0)]) if catalogue is None else outputs @ catalogue.T
        if has_own_terms:
            scores = scores + objective.tables(theta)[0][-1].T
        logits = 2 * np.take_along_axis(scores, items, axis=1)
        normalizer = np.log((is_allowed * np.exp(logits)).sum(axis=1, keepdims=True))
        return (labels * (logits - normalizer)).sum(axis=1)

    _compare_with_oracle(rng, objective, compute_terms, weights, dtype)


def check_network_outputs(rng):
    row_count = draw_size(rng, [0, *RECORD_COUNTS])
    x = rng.normal(size=(row_count, draw_size(rng, FEATURE_COUNTS)))
    hidden_layers, activation = draw_network(rng)
    output_counts = [*hidden_layers, draw_size(rng, TREATMENT_COUNTS) - 1]
    input_counts = [x.shape[1], *(width + 1 for width in hidden_layers)]
    layers = [rng.normal(0, 0.3, shape) for shape in zip(output_counts, input_counts, strict=True)]
    outputs = _apply_later_layers(x @ layers[0].T, layers[1:], activation)
    expected = np.pad(outputs, [(0, 0), (1, 0)]).T
    assert_close(
        compute_network_outputs(layers, x, activation), expected, TOLERANCE["float32"], 1.0
    )


CHECKS = [check_regression, check_classification, check_network_outputs]
