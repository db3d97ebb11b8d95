"""Random effects of high-cardinality categories and sparse features, with empirical Bayes shrinkage.

Each block of features z adds z . (shared + specific_a) to a linear predictor, for treatment a. A column's
shared effect, and its specific effects jointly, have a spike-and-slab prior: N(0, slab_variance) with
probability `inclusion_rate`, and otherwise 0. Both hyperparameters maximise the marginal likelihood,
separately for each block's shared and specific effects. So an irrelevant block has no effect at all, and a
rare level has nearly none.

The marginal likelihood treats the columns as independent, given the others' current effects, and the fit is
the posterior mode under normal priors with equal shrinkage. Both approximations are specific to this package.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import defaults
from ..arrays import Array
from ..columns import SparseBlock

# The multiples of the best slab variance that the next Newton step evaluates.
_SLAB_SEARCH_FACTORS = (0.3, 0.65, 1.0, 1.5)
_MAX_LOG_ODDS = 80.0  # Its exponential still fits in float32.


def compute_cell_indices(matrix: Any, codes: Array, n_treatments: int) -> Array:
    """Return, per stored entry of the CSR `matrix`, the flat index of (column, codes[row]) in a (width, K) table."""
    return matrix.indices.astype(np.int64) * n_treatments + np.repeat(codes, np.diff(matrix.indptr))


class _PriorCandidate(NamedTuple):
    """A spike-and-slab prior. Tuples compare by their first field, so the maximum is the most likely."""

    log_likelihood_gain: float  # log marginal likelihood, relative to no effects
    slab_variance: float
    inclusion_rate: float  # 1 for a normal prior


class _MarginalLikelihood(NamedTuple):
    """The marginal likelihood of independent effects b with log-likelihoods score b - information b^2 / 2.

    One event at a rare level gives a score far in the tail of the normal approximation. So sparse priors
    use robust scores, scaled by the rows' squared gradients where those exceed the information.
    """

    squared_scores: Array
    robust_squared_scores: Array
    information: Array
    column_indices: Array | None  # each effect's column, if a column has several effects

    def compute_log_odds(self, slab_variance: float) -> tuple[Array, Array]:
        """Return the log Bayes factors of slab against spike: plain per effect, and robust per column."""
        signal_to_noise = np.float32(slab_variance) * self.information
        score_weights = np.float32(slab_variance / 2) / (1 + signal_to_noise)
        complexity_penalties = np.log1p(signal_to_noise) / 2
        log_odds = score_weights * self.squared_scores - complexity_penalties
        robust_log_odds = score_weights * self.robust_squared_scores - complexity_penalties
        if self.column_indices is not None:
            robust_log_odds = np.bincount(self.column_indices, robust_log_odds).astype(np.float32)
        return log_odds, robust_log_odds

    def evaluate_priors(self, slab_variance: float) -> Iterator[_PriorCandidate]:
        """Yield the normal prior with `slab_variance`, and then a sparse prior per inclusion rate."""
        log_odds, robust_log_odds = self.compute_log_odds(slab_variance)
        yield _PriorCandidate(log_odds.sum(dtype=np.float64), slab_variance, 1.0)
        clipped_log_odds = np.minimum(robust_log_odds, _MAX_LOG_ODDS)
        excess_odds = np.expm1(clipped_log_odds)
        clipped_total = (robust_log_odds - clipped_log_odds).sum(dtype=np.float64)
        for inclusion_rate in defaults.RANDOM_EFFECT_INCLUSION_GRID:
            gain = np.log1p(np.float32(inclusion_rate) * excess_odds).sum(dtype=np.float64)
            yield _PriorCandidate(gain + clipped_total, slab_variance, inclusion_rate)

    def compute_prior_variances(self, slab_variance: float, inclusion_rate: float) -> Array:
        """Return the variances of the normal priors that shrink each effect as the spike-and-slab prior does."""
        if inclusion_rate == 1:
            return np.full(len(self.information), slab_variance)
        _, log_odds = self.compute_log_odds(slab_variance)
        slab_mass = inclusion_rate * np.exp(np.minimum(log_odds, _MAX_LOG_ODDS), dtype=np.float64)
        inclusion = slab_mass / (1 - inclusion_rate + slab_mass)
        if self.column_indices is not None:
            inclusion = inclusion[self.column_indices]
        return inclusion * slab_variance / (1 + (1 - inclusion) * slab_variance * self.information)


class _EffectGroup:
    """The effects of one CSR `matrix` that share a prior: treatment-specific, or shared if `codes` is None.

    Only the (column, treatment) cells that occur in the data get an effect. `self.matrix` is (n, effects).
    """

    def __init__(self, matrix: Any, codes: Array | None, n_treatments: int) -> None:
        self.n_treatments = n_treatments
        cells = (
            matrix.indices if codes is None else compute_cell_indices(matrix, codes, n_treatments)
        )
        self.is_observed = np.zeros(matrix.shape[1] * n_treatments, bool)
        self.is_observed[cells] = True
        observed_cells = np.flatnonzero(self.is_observed)
        n_effects = len(observed_cells)
        effect_index_by_cell = np.empty(len(self.is_observed), np.int32)
        effect_index_by_cell[observed_cells] = np.arange(n_effects)
        indices = effect_index_by_cell[cells]
        shape = (matrix.shape[0], n_effects)
        self.matrix = type(matrix)((matrix.data, indices, matrix.indptr), shape)
        self.squared_matrix = self.matrix
        if (matrix.data != 1).any():
            self.squared_matrix = type(matrix)((matrix.data**2, indices, matrix.indptr), shape)
        self.column_indices = None  # each effect's column, renumbered consecutively
        if n_treatments > 1:
            columns = observed_cells // n_treatments
            self.column_indices = np.cumsum(np.diff(columns, prepend=columns[:1]) > 0)
        self.effects = np.zeros(n_effects)
        self.information = np.zeros(n_effects)
        self.prior_variances = np.zeros(n_effects)
        self._slab_variances = list(defaults.RANDOM_EFFECT_VARIANCE_GRID)

    def fit_prior(self, precisions: Array, gradients: Array, squared_gradients: Array) -> None:
        """Update `information` and `prior_variances`. See `RandomEffects.compute_newton_step` for the arguments."""
        self.information = precisions @ self.squared_matrix
        scores = gradients @ self.matrix + self.information * self.effects
        robust_variances = np.maximum(
            squared_gradients @ self.squared_matrix, self.information + 1e-300
        )
        robust_factors = self.information / robust_variances
        likelihood = _MarginalLikelihood(
            squared_scores=(scores**2).astype(np.float32),
            robust_squared_scores=(scores**2 * robust_factors).astype(np.float32),
            information=self.information.astype(np.float32),
            column_indices=self.column_indices,
        )
        priors = [
            prior
            for variance in self._slab_variances
            for prior in likelihood.evaluate_priors(variance)
        ]
        best_prior = max(priors)
        if best_prior.log_likelihood_gain > defaults.MIN_RANDOM_EFFECT_LOG_LIKELIHOOD_GAIN:
            self.prior_variances = likelihood.compute_prior_variances(
                best_prior.slab_variance, best_prior.inclusion_rate
            )
        else:
            self.prior_variances = np.zeros(len(scores))
        # The next call searches around the best normal prior's variance, and at the best sparse prior's.
        normal_prior = max(prior for prior in priors if prior.inclusion_rate == 1)
        sparse_prior = max(prior for prior in priors if prior.inclusion_rate < 1)
        max_variance = defaults.RANDOM_EFFECT_VARIANCE_GRID[0]
        self._slab_variances = [
            min(normal_prior.slab_variance * factor, max_variance)
            for factor in _SLAB_SEARCH_FACTORS
        ]
        self._slab_variances.append(sparse_prior.slab_variance)

    def to_table(self) -> Array:
        """Return the (width, n_treatments) effects, with 0 in unobserved cells."""
        table = np.zeros(len(self.is_observed))
        table[self.is_observed] = self.effects
        return table.reshape(-1, self.n_treatments)


class RandomEffects:
    """The effects of sparse `blocks`, fitted by Newton steps that alternate with the rest of a model.

    With (n,) treatment `codes`, each block also has treatment-specific effects.
    """

    def __init__(
        self, blocks: Sequence[SparseBlock], codes: Array | None = None, n_treatments: int = 1
    ) -> None:
        self._column_scales = []
        self._groups_by_block = []
        for block in blocks:
            matrix, column_scales = normalize_block(block)
            groups = [_EffectGroup(matrix, None, 1)]
            if codes is not None and n_treatments != 1:
                groups.append(_EffectGroup(matrix, codes, n_treatments))
            self._column_scales.append(column_scales)
            self._groups_by_block.append(groups)
        self._groups = [group for groups in self._groups_by_block for group in groups]

    def compute_newton_step(
        self, precisions: Array, gradients: Array, squared_gradients: Array | None = None
    ) -> Array:
        """Refit the priors and propose a Newton step, which `apply_step` then takes.

        Args:
            precisions: (n,) negative second derivatives of the rows' log-likelihoods in their predictors.
            gradients: (n,) first derivatives.
            squared_gradients: (n,) sums of squared gradients, where a row aggregates several observations.

        Returns:
            The (n,) change in the predictors under the full step.
        """
        from scipy.sparse.linalg import LinearOperator, cg

        n_rows = len(gradients)
        if squared_gradients is None:
            squared_gradients = gradients**2
        for group in self._groups:
            group.fit_prior(precisions, gradients, squared_gradients)
        current_predictors = self._compute_predictor(
            [group.effects for group in self._groups], n_rows
        )
        # For u = effects / prior_stds, the system matrix is the identity plus the information.
        prior_stds = np.concatenate([np.sqrt(group.prior_variances) for group in self._groups])
        group_boundaries = np.cumsum([len(group.effects) for group in self._groups])[:-1]

        def matvec(u: Array) -> Array:
            return self._compute_predictor(np.split(prior_stds * u, group_boundaries), n_rows)

        def rmatvec(values: Array) -> Array:
            products = [
                values @ group.matrix
                if group.prior_variances.any()
                else np.zeros(len(group.effects))
                for group in self._groups
            ]
            return prior_stds * np.concatenate(products)

        diagonal = 1 + prior_stds**2 * np.concatenate([group.information for group in self._groups])
        start = np.concatenate([group.effects for group in self._groups])
        start *= prior_stds / np.maximum(prior_stds**2, 1e-12)
        shape = (len(prior_stds), len(prior_stds))
        solution, _ = cg(
            LinearOperator(shape, lambda u: u + rmatvec(precisions * matvec(u)), dtype=float),
            rmatvec(gradients + precisions * current_predictors),
            start,
            rtol=defaults.CONJUGATE_GRADIENT_TOLERANCE,
            maxiter=defaults.MAX_CONJUGATE_GRADIENT_ITERATIONS,
            M=LinearOperator(shape, lambda u: u / diagonal, dtype=float),
        )
        self._proposed_effects = np.split(prior_stds * solution, group_boundaries)
        return matvec(solution) - current_predictors

    def apply_step(self, step_length: float) -> None:
        """Take the fraction `step_length` of the step that `compute_newton_step` last proposed."""
        for group, proposed_effects in zip(self._groups, self._proposed_effects, strict=True):
            group.effects += step_length * (proposed_effects - group.effects)

    @property
    def degrees_of_freedom(self) -> float:
        """The effective number of parameters."""
        signal_to_noise = (group.prior_variances * group.information for group in self._groups)
        return float(sum((ratios / (1 + ratios)).sum() for ratios in signal_to_noise))

    def to_tables(self) -> list[Array]:
        """Return each block's (width, K) table of shared plus specific effects, in the block's original units."""
        return [
            sum(group.to_table() for group in groups) / column_scales[:, None]
            for groups, column_scales in zip(
                self._groups_by_block, self._column_scales, strict=True
            )
        ]

    def _compute_predictor(self, effects_by_group: Sequence[Array], n_rows: int) -> Array:
        pairs = zip(self._groups, effects_by_group, strict=True)
        return sum(
            (group.matrix @ effects for group, effects in pairs if effects.any()), np.zeros(n_rows)
        )


def normalize_block(block: SparseBlock) -> tuple[Any, Array]:
    """Return `block` as a CSR matrix with scaled columns, and the (width,) divisors.

    A column's divisor is the root mean square of its stored entries.
    """
    matrix = block.to_csr().astype(np.float64, copy=False)
    if block.is_binary:
        return matrix, np.ones(block.width)
    squared_sums = np.bincount(matrix.indices, matrix.data**2, block.width)
    counts = np.bincount(matrix.indices, minlength=block.width)
    scales = np.sqrt(np.where(squared_sums > 0, squared_sums / np.maximum(counts, 1), 1))
    scaled_values = matrix.data / scales[matrix.indices]
    return type(matrix)((scaled_values, matrix.indices, matrix.indptr), matrix.shape), scales


def sum_embeddings(
    blocks: Sequence[SparseBlock], tables: Sequence[Array], rows: slice | Array = slice(None)
) -> Any:
    """Return the (m, n) sum of each block's `rows` times its (width, m) table, or 0 without `blocks`."""
    return sum((block.to_csr(rows) @ table).T for block, table in zip(blocks, tables, strict=True))
