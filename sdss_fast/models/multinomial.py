"""Multinomial logistic regression with an estimated ridge penalty, and linear discriminant analysis."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import defaults
from ..arrays import Array
from ..columns import Features, SparseBlock, iter_batches
from ..objective.base import PackedObjective
from ..objective.supervised import build_classification_objective
from ..search.run_context import RunContext
from .glm import LOGIT
from .random_effects import RandomEffects

# Both are fractions of a standardised feature's variance.
_VARIANCE_TOLERANCE = 1e-9
_MIN_WITHIN_CLASS_VARIANCE = 0.01
_GRADIENT_TOLERANCE = 1e-4  # on the gradient of the mean log-likelihood


def maximize_penalized_likelihood(
    likelihood: PackedObjective,
    start: Array,
    free_indices: Array,
    penalty_gradient: Callable[[Array], Array],
    context: RunContext,
) -> Array:
    """Return the theta that maximises n likelihood(theta) - b . penalty_gradient(b) / 2, by L-BFGS.

    Here b = theta[free_indices], and `penalty_gradient` is linear. The other entries stay at `start`.
    """
    from scipy.optimize import minimize

    theta = start.copy()

    def compute_loss(free_values: Array) -> tuple[float, Array]:
        theta[free_indices] = free_values
        value, gradient = likelihood.value_and_grad(theta)
        ridge_gradient = penalty_gradient(free_values) / likelihood.n_records
        return free_values @ ridge_gradient / 2 - value, ridge_gradient - gradient[free_indices]

    def check_time_limit(_: Array) -> None:
        if not context.has_time_remaining():
            raise StopIteration

    if len(free_indices):
        result = minimize(
            compute_loss,
            theta[free_indices],
            jac=True,
            method="L-BFGS-B",
            callback=check_time_limit,
            options={"gtol": _GRADIENT_TOLERANCE, "maxiter": 1000},
        )
        theta[free_indices] = result.x
    return theta


def fit_logistic(
    features: Features,
    n_nonconstant_columns: int,
    codes: Array,
    n_classes: int,
    weights: Array,
    context: RunContext,
) -> Array:
    """Return the (K, p) coefficients of the model softmax(coefficients @ x) for the (n,) classes `codes`.

    `features` is standardised, with the intercept column first. The ridge penalty grows as the features
    get less informative, so a randomised trial gets its arms' frequencies. With d degrees of freedom,
    the score test of no association is a chi-square of mean d. Its excess, chi-square / d - 1, gives
    a moment estimate of the coefficients' prior variance. The formula is specific to this package,
    and the coverage benchmark supports it.
    """
    frequencies = np.bincount(codes, weights, n_classes) / (weights.sum() or 1)
    observed_classes = np.flatnonzero(frequencies)
    n_observed = len(observed_classes)
    coefficients = np.zeros((n_classes, features.shape[1]))
    coefficients[:, 0] = np.log(np.maximum(frequencies, 1e-12))
    degrees_of_freedom = (n_observed - 1) * n_nonconstant_columns
    if degrees_of_freedom <= 0:
        return coefficients

    rows = np.flatnonzero(weights)
    n = len(rows)
    x = features.read_dense(rows)[:, 1:]
    codes = codes[rows]
    weights = weights[rows] / weights[rows].mean()
    centered_x = weights[:, None] * (x - weights @ x / n)
    scores = np.array([np.bincount(codes, column, n_classes) for column in centered_x.T])
    score_variances = np.bincount(codes, weights**2, n_classes)
    chi_square = (scores[:, observed_classes] ** 2 / score_variances[observed_classes]).sum()
    excess = chi_square / degrees_of_freedom - 1
    null_std = np.sqrt(2 / degrees_of_freedom)  # of `excess`, under no association
    if not excess > null_std:
        return coefficients
    saturation = defaults.SCORE_TEST_SATURATION_FACTOR * excess * degrees_of_freedom / n
    inflation = defaults.LOGISTIC_PRIOR_VARIANCE_FACTOR * (1 + saturation)
    prior_variance = inflation * excess * n_observed / n

    # The kernel fixes the reference class's score at 0, and its logits are twice its scores.
    reference_class = observed_classes[0]
    other_classes = observed_classes[1:]
    start = (coefficients[other_classes] - coefficients[reference_class]) / 2

    def compute_penalty_gradient(theta: Array) -> Array:
        """Penalise the classes' slopes about their mean; with two classes, penalise their difference."""
        is_slope = np.arange(start.shape[1]) > 0
        slopes = theta.reshape(start.shape) * is_slope
        mean_slopes = slopes.sum(axis=0) / n_observed if n_observed > 2 else 0
        return (4 * (slopes - mean_slopes) / prior_variance).ravel()

    labels = np.searchsorted(observed_classes, codes)
    likelihood = build_classification_objective(
        features[rows], labels, n_observed, weights, eligible=None, hidden_layers=(), n_threads=1
    )
    theta = maximize_penalized_likelihood(
        likelihood, start.ravel(), np.arange(start.size), compute_penalty_gradient, context
    )
    coefficients[other_classes] = coefficients[reference_class] + 2 * theta.reshape(start.shape)
    return coefficients


def fit_discriminant(features: Features, codes: Array, n_classes: int, weights: Array) -> Array:
    """Return (K, p) coefficients like those of `fit_logistic`, by linear discriminant analysis.

    It suits very many classes with few rows each. With whitened features, class a has the logit
    log frequency_a + m_a . x - |m_a|^2 / 2, in the metric of the within-class covariance. In each
    direction, the class means m_a are shrunk by the fraction of their variance that is not sampling
    noise, as in a random-effects analysis of variance.
    """
    from scipy.sparse import csr_array

    n, p = features.shape
    weights = weights / weights.mean()
    class_sums = np.zeros((n_classes, p))
    gram = np.zeros((p, p))
    for batch in iter_batches(n, p):
        x = features.read_dense(batch)
        indices = (codes[batch], np.arange(len(x)))
        class_sums += csr_array((weights[batch], indices), (n_classes, len(x))) @ x
        gram += x.T @ (weights[batch, None] * x)
    class_weights = np.maximum(class_sums[:, 0], 1e-12)
    grand_mean = gram[0] / n
    class_means = class_sums / class_weights[:, None] - grand_mean

    variances, principal_axes = np.linalg.eigh(gram / n - np.outer(grand_mean, grand_mean))
    is_retained = variances > _VARIANCE_TOLERANCE
    whitening = principal_axes[:, is_retained] / np.sqrt(variances[is_retained])
    between_covariance = (class_weights / n * (class_means @ whitening).T) @ class_means @ whitening
    between_variances, discriminant_axes = np.linalg.eigh(between_covariance)

    sampling_variances = np.bincount(codes, weights**2, n_classes) / class_weights**2
    null_variance = class_weights @ sampling_variances / n  # between classes with equal true means
    signal = (between_variances - null_variance) / max(1 - null_variance, _VARIANCE_TOLERANCE)
    signal = np.clip(signal, 0, 1 - _MIN_WITHIN_CLASS_VARIANCE)
    within_variances = 1 - signal
    mean_variances = signal + np.outer(sampling_variances, within_variances) + 1e-300
    shrunk_means = class_means @ whitening @ discriminant_axes * signal / mean_variances

    coefficients = shrunk_means / within_variances @ (whitening @ discriminant_axes).T
    squared_norms = (shrunk_means**2 / within_variances).sum(axis=1)
    coefficients[:, 0] = np.log(class_weights / n) - coefficients @ grand_mean - squared_norms / 2
    return coefficients


def fit_level_logits(
    sparse_blocks: Sequence[SparseBlock],
    logits: Array,
    codes: Array,
    weights: Array,
    context: RunContext,
) -> list[Array]:
    """Return a (width, K) table of random effects per sparse block, to add to the (K, n) `logits`.

    `logits` come from a model of the (n,) classes `codes` on the other features. The classes take
    Newton steps one at a time. With two classes, the effects of class 0 stay at 0.
    """
    from scipy.special import logsumexp

    n_classes = len(logits)
    logits = logits.astype(np.float64)
    weights = (
        weights * weights.sum() / (weights @ weights)
    )  # They sum to the effective sample size.
    first_class = 1 if n_classes == 2 else 0
    effects_by_class = {
        code: RandomEffects(sparse_blocks)
        for code in range(first_class, n_classes)
        if (codes == code).any()
    }
    for _ in range(defaults.MAX_NEWTON_ITERATIONS // 2):
        log_normalizer = logsumexp(logits, axis=0)
        for code, effects in effects_by_class.items():
            if not context.has_time_remaining():
                break
            probabilities = np.clip(np.exp(logits[code] - log_normalizer), 1e-9, 1 - 1e-9)
            precisions = weights * LOGIT.compute_variance(probabilities)
            gradients = weights * ((codes == code) - probabilities)
            step = effects.compute_newton_step(precisions, gradients)
            log_odds = np.log(probabilities / (1 - probabilities))
            step_length = LOGIT.backtrack_step_length(log_odds, step, weights)
            effects.apply_step(step_length)
            logits[code] += step_length * step
            log_normalizer += np.log1p(probabilities * np.expm1(step_length * step))
    tables = [np.zeros((block.width, n_classes)) for block in sparse_blocks]
    for code, effects in effects_by_class.items():
        for table, class_table in zip(tables, effects.to_tables(), strict=True):
            table[:, code] = class_table[:, 0]
    return tables
