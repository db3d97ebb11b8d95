"""Dense embeddings of sparse blocks, from their levels' effects on the outcome under each treatment.

A rule with a free weight for each level would overfit the rare levels. The outcome model's random effects
are already shrunk, so a rule only learns weights for the principal components of their sums. The fitted
rule stores the product of those weights and the embedding as a table for each block.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import defaults
from ..arrays import Array
from ..causal.q_functions import QFunction
from ..causal.scores import NuisanceModels, NuisancePredictions
from ..columns import Features, compute_in_batches, sample_rows
from ..models.base import RegressionData
from ..models.ensemble_learner import EnsembleLearner
from ..models.random_effects import sum_embeddings


class Embedding(NamedTuple):
    """The sum of each block times its table, minus `centers`: uncorrelated columns of variance 1."""

    tables: Sequence[Array]  # for each block, (its width, `n_components`)
    centers: Array

    @property
    def n_components(self) -> int:
        return len(self.centers)

    def __call__(self, features: Features) -> Features:
        """Return the (n, `n_components`) embedding of the sparse blocks of `features`."""

        def embed_batch(rows: slice) -> Array:
            return sum_embeddings(features.sparse_blocks, self.tables, rows).T - self.centers

        template = np.broadcast_to(0, len(features))  # only supplies the row count
        embedded = compute_in_batches(template, np.float32, embed_batch, (self.n_components,))
        return Features.from_array(embedded, "embedding")

    def compose_weights(self, weights: Array) -> tuple[list[Array], Array]:
        """Return the tables and biases equivalent to (m, `n_components`) `weights` on the embedding."""
        return [table @ weights.T for table in self.tables], -weights @ self.centers


def fit_embedding(features: Features, effects: Sequence[Array]) -> Embedding | None:
    """Fit a whitened PCA of the records' summed `effects`, a table for each sparse block.

    Returns None if the sums are constant.
    """
    if not any(table.any() for table in effects):
        return None
    rows = sample_rows(len(features), defaults.EMBEDDING_SAMPLE_ROWS, 0)
    sums = sum_embeddings(features.sparse_blocks, effects, rows).T
    centers = sums.mean(axis=0)
    _, singular_values, axes = np.linalg.svd(sums - centers, full_matrices=False)
    min_singular_value = defaults.MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    components = np.flatnonzero(singular_values > min_singular_value)
    components = components[: defaults.MAX_EMBEDDING_COMPONENTS]
    if not len(components):
        return None
    whitening = axes[components].T * np.sqrt(len(rows)) / singular_values[components]
    return Embedding([table @ whitening for table in effects], centers @ whitening)


def get_or_fit_random_effects(
    nuisance: NuisanceModels, predictions: NuisancePredictions, t: int, fallback: EnsembleLearner
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Return the random effects at stage index `t`: of the rule's sparse blocks, and of the catalogue's.

    They come from the stage's Q-function if it has them all. Otherwise `fallback` is fitted to the
    next stage's state values.
    """
    data = predictions.batch
    stage = data.stages[t]
    model = nuisance.q_functions[t].model
    history_keys = [block.get_identity_key() for block in stage.history.sparse_blocks]
    rule_keys = [block.get_identity_key() for block in stage.features.sparse_blocks]
    effects_by_key = dict(zip(history_keys, model.get_level_effects(), strict=False))
    has_level_effects = set(rule_keys) <= set(effects_by_key)
    if has_level_effects and (model.get_treatment_effects() or not stage.catalogue):
        return [effects_by_key[key] for key in rule_keys], model.get_treatment_effects()

    is_censored = data.endpoint.is_censored_after(stage.stage_number)
    weights = data.weights * stage.has_decision * ~is_censored
    rows = np.flatnonzero(weights)
    if not len(rows):
        return [], model.get_treatment_effects()
    greedy_choices = map(
        QFunction.select_greedy, nuisance.q_functions, data.stages, predictions.action_values
    )
    target = predictions.compute_state_values([greedy.best_values for greedy in greedy_choices])[
        t + 1
    ]
    history = stage.features.concat_columns(Features(stage.history.columns, len(data)))[rows]
    regression_data = RegressionData(
        history, stage.codes[rows], stage.n_options, target[rows], weights[rows], data.endpoint.sign
    )
    model = fallback.fit(regression_data)
    return model.get_level_effects(), model.get_treatment_effects()
