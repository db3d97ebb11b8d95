"""Doubly robust evaluation in NumPy and scikit-learn. It imports nothing from sdss_fast."""

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold


def predict_q_values(x, treatment, target, k, x_new):
    """Fit least squares for each of `k` treatments, and return the (k, len(x_new)) predictions."""
    models = (LinearRegression().fit(x[treatment == a], target[treatment == a]) for a in range(k))
    return np.array([model.predict(x_new) for model in models])


def estimate_doubly_robust(policy, histories, treatments, outcome, k, known_propensities=True):
    """Return the value of `policy` and its standard error by 5-fold cross-fitting.

    Unlike `sf.evaluate`, it computes no gains or diagnostics.
    """
    scores = np.empty(len(outcome))
    choices = [policy(t, x) for t, x in enumerate(histories, start=1)]
    stages = list(zip(histories, treatments, choices, strict=True))
    for train, test in KFold(5, shuffle=True, random_state=0).split(outcome):
        target = outcome[train]
        fold_scores = outcome[test]
        for x, treatment, choice in reversed(stages):
            x_train = x[train]
            q = predict_q_values(x_train, treatment[train], target, k, x)
            q = q[choice, np.arange(len(x))]
            propensity = 1 / k
            if not known_propensities:
                model = LogisticRegression().fit(x_train, treatment[train])
                propensity = model.predict_proba(x[test])[np.arange(len(test)), treatment[test]]
            target = q[train]
            fold_scores = q[test] + (choice == treatment)[test] / propensity * (
                fold_scores - q[test]
            )
        scores[test] = fold_scores
    return scores.mean(), scores.std() / len(scores) ** 0.5
