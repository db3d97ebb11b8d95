"""The propensity classifier on problems that exceed MAX_CLASSIFIER_ELEMENTS."""

import numpy as np
import pytest
from scipy.special import softmax

from sdss_fast import defaults
from sdss_fast.columns import Features
from sdss_fast.models.classifier import Classifier, ClassifierOptions


@pytest.mark.parametrize("max_elements", [2**14, 2**18])
def test_many_class_probabilities_are_accurate_under_size_limit(monkeypatch, max_elements):
    """Depending on `max_elements`, the fit uses discriminant analysis or a subsample."""
    monkeypatch.setattr(defaults, "MAX_CLASSIFIER_ELEMENTS", max_elements)
    rng = np.random.default_rng(0)
    row_count = 20_000
    class_count = 60
    x = rng.normal(size=(row_count, 3))
    slopes = rng.normal(0, 0.8, class_count)
    intercepts = rng.normal(0, 0.5, (class_count, 1))
    true_probabilities = softmax(np.outer(slopes, x[:, 0]) + intercepts, axis=0)
    labels = (true_probabilities.cumsum(axis=0)[:-1] < rng.random(row_count)).sum(axis=0)

    def compute_divergence(probabilities):
        return np.mean(true_probabilities * np.log(true_probabilities / probabilities))

    features = Features.from_array(x, "x")
    weights = np.ones(row_count)
    model = Classifier(
        features, labels, class_count, weights, np.ones(row_count, bool), ClassifierOptions()
    )
    divergence = compute_divergence(model.predict_probabilities(features, None))
    marginal_divergence = compute_divergence(true_probabilities.mean(axis=1)[:, None])
    assert divergence < 0.15 * marginal_divergence
