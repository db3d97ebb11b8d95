"""Prediction of conditional average treatment effects (CATE) from the fitted outcome models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Array
from ..causal.q_functions import OutcomeModelScorer
from ..columns import Features
from ..models.base import OutcomeModel
from ..regime import Regime
from ..regime.inputs import (
    PredictionBatch,
    PredictOptions,
    concatenate_results,
    is_single_record,
    iter_prediction_batches,
)


class _ContrastScorer(OutcomeModelScorer):
    """Scores each treatment by its predicted outcome minus that of the first treatment."""

    def bind_features(self, features: Features) -> Callable[[slice], Array]:
        predict_outcomes = super().bind_features(features)

        def predict_contrasts(rows: slice) -> Array:
            q_values = predict_outcomes(rows)
            reference = np.where(q_values[:1] > -np.inf, q_values[:1], 0)
            return q_values - reference

        return predict_contrasts


def predict_cate(
    models: Sequence[OutcomeModel],
    regime: Regime,
    history: Any,
    stage: int | None,
    options: PredictOptions,
) -> Array:
    """Return the (n, K) CATE of each treatment against the first, or (K,) for a single record.

    `models` has an outcome model for each rule of `regime`. `history`, `stage` and `options` are
    those of a prediction. An entry is NaN if the record has no decision, or if the rule may not
    recommend that treatment to it.
    """
    # Stages may differ in their reference treatment, so this raises unless `stage` selects one.
    regime.get_rule(stage)
    contrast_rules = []
    for rule, model in zip(regime.rules, models, strict=True):
        scored_indices = slice(None) if rule.catalogue else rule.scored_indices
        contrast_rules.append(replace(rule, scorer=_ContrastScorer(model, scored_indices)))
    rule = replace(regime, rules=tuple(contrast_rules)).resolve_rule(history, stage)

    batches = iter_prediction_batches(rule, history, options)
    chunks = (chunk for batch in batches for chunk in _iter_batch_effects(batch))
    empty_result = np.empty((0, len(rule.scored_indices)))
    effects = concatenate_results(chunks, history, empty_result, np.nan)
    return effects[0] if is_single_record(rule, history) else effects


def _iter_batch_effects(batch: PredictionBatch) -> Iterator[Array]:
    """Return the contrasts of `batch` slice by slice, with NaN for unavailable treatments."""

    def compute_effects(rows: slice) -> Array:
        contrasts = batch.compute_scores(rows)
        has_decision = batch.has_decision
        is_available = contrasts > -np.inf
        if has_decision is not None:
            is_available &= has_decision[rows, None]
        return np.where(is_available, contrasts, np.nan)

    return batch.map_slices(compute_effects)
