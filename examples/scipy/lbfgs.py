"""Optimise the objective with SciPy's L-BFGS."""

import numpy as np
from scipy.optimize import minimize

import sdss_fast as sf


def fit_theta(objective, ridge=1e-4):
    """Return a local maximiser of `objective` under an L2 penalty of strength `ridge`.

    Without the penalty, the scores grow without bound. With many treatments, J is below SciPy's
    tolerances, so this minimises `loss_and_grad`, which is well scaled. J is not concave: with many
    treatments that are each optimal for few records, try several starting points.
    """

    def compute_penalized_loss(theta):
        value, gradient = objective.loss_and_grad(theta)
        return value + ridge * theta @ theta, gradient + 2 * ridge * theta

    return minimize(compute_penalized_loss, np.zeros(objective.size), jac=True, method="L-BFGS-B").x


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    n_records = 20_000
    n_treatments = 20
    history = rng.normal(size=(n_records, 2))
    treatments = rng.integers(n_treatments, size=n_records)
    optimal = 1 + np.c_[history, -history].argmax(axis=1)  # Only treatments 1 to 4 are optimal.
    weights = (0.1 + (treatments == optimal)) * n_treatments  # outcome / propensity
    theta = fit_theta(sf.Objective([history], [treatments], weights)).reshape(n_treatments - 1, 2)
    recommended = np.c_[np.zeros(n_records), history @ theta.T].argmax(axis=1)
    print(f"agreement with the best rule: {np.mean(recommended == optimal):.3f}")
