"""Supervised losses for the outcome models and initial policies, negated for maximization.

Each loss returns its value and overwrites the scores with its gradient with respect to them.
"""

import math
from typing import Any

from .compiler import compile_inline
from .plan import ABSENT, LOGISTIC, POISSON, StagePlan
from .simd.exponentials import exp2, split_exponent
from .simd.vectors import broadcast_like, maximum, minimum, where
from .surrogate import apply_softmax, compute_sigmoid_terms, count_scores

_LN_2 = math.log(2)
MAX_LOG_MEAN = 40.0
"""Above this linear predictor u, e^u is extended linearly, so that a large step cannot overflow."""


@compile_inline
def _compute_log(x: Any) -> Any:
    """Return the natural logarithm of x >= 1, from the power series of artanh."""
    mantissa, exponent = split_exponent(x)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = broadcast_like(x, 0.0)
    for power in range(25, 0, -2):
        series = series * (ratio * ratio) + 2.0 / power
    return series * ratio + _LN_2 * exponent


@compile_inline
def _compute_log_likelihood(loss: int, prediction: Any, response: Any) -> Any:
    """Return the log-likelihood, up to a constant, and its derivative in u = `prediction`.

    With y = `response`, it is -(y - u)^2 / 2 for SQUARED_ERROR, y u - log(1 + e^u) for LOGISTIC,
    and y u - e^u for POISSON.
    """
    if loss == LOGISTIC:
        factor, mean = compute_sigmoid_terms(0.5 * prediction)
        log_likelihood = response * prediction - maximum(prediction, 0.0) - _compute_log(factor)
        return log_likelihood, response - mean
    if loss == POISSON:
        clipped = minimum(prediction, MAX_LOG_MEAN)
        mean = exp2(clipped * (1 / _LN_2))
        log_likelihood = response * prediction - mean * (1.0 + (prediction - clipped))
        return log_likelihood, response - mean
    residual = response - prediction
    return -0.5 * residual * residual, residual


@compile_inline
def _get_factor(first_row: int, record: Any, b: int, treatment: Any) -> Any:
    """Return row `first_row + b` of `record`, or [treatment == b] if `first_row` is ABSENT."""
    if first_row != ABSENT:
        return record[first_row + b]
    return where(treatment == b, broadcast_like(treatment, 1.0), 0.0)


@compile_inline
def compute_regression_loss(loss: int, stage: StagePlan, record: Any, scratch: Any) -> Any:
    """Return the weighted log-likelihood at u = offset + shared + sum_b factor_b * output_b."""
    shared_output = scratch + (stage.score_row + 1)
    treatment_outputs = shared_output + 1
    n_treatments = stage.n_scores - 2
    treatment = scratch[stage.treatment_row]
    prediction = shared_output[0]
    weight = record[stage.weight_row]
    for b in range(n_treatments):
        prediction += _get_factor(stage.factor_row, record, b, treatment) * treatment_outputs[b]
    if stage.offset_row != ABSENT:
        prediction += record[stage.offset_row]
    value, derivative = _compute_log_likelihood(loss, prediction, record[stage.target_row])
    weighted_derivative = weight * derivative
    shared_output[0] = weighted_derivative
    for b in range(n_treatments):
        treatment_outputs[b] = (
            _get_factor(stage.factor_row, record, b, treatment) * weighted_derivative
        )
    return weight * value


@compile_inline
def compute_cross_entropy(stage: StagePlan, record: Any, scratch: Any) -> Any:
    """Return weight * sum_b label_b * log softmax(2 * scores)_b.

    The labels need not sum to 1, and must be 0 for ineligible treatments.
    """
    n_scores = count_scores(stage, scratch)
    scores = scratch + stage.score_row
    treatment = scratch[stage.treatment_row]
    weight = record[stage.weight_row]
    label_sum = labelled_score = broadcast_like(weight, 0.0)
    for b in range(n_scores):
        label = _get_factor(stage.factor_row, record, b, treatment)
        label_sum += label
        labelled_score += label * scores[b]
    max_score, normalizer = apply_softmax(scores, n_scores)
    for b in range(n_scores):
        label = _get_factor(stage.factor_row, record, b, treatment)
        scores[b] = 2.0 * weight * (label - label_sum * scores[b])
    return weight * (
        2.0 * (labelled_score - label_sum * max_score) - label_sum * _compute_log(normalizer)
    )
