"""A custom score model, additive splines, trained with the score-level kernel and `maximize`."""

import numpy as np
from sklearn.preprocessing import SplineTransformer

import sdss_fast as sf


class SplineObjective:
    """The one-stage surrogate of spline scores. `maximize` uses `size` and `value_and_grad`."""

    def __init__(self, history, treatments, weights, n_treatments):
        self.splines = SplineTransformer(n_knots=8, sparse_output=True).fit(history)
        self.basis = self.splines.transform(history)
        self.treatments = treatments
        self.weights = weights
        self.shape = (self.basis.shape[1], n_treatments)
        self.size = self.shape[0] * self.shape[1]

    def value_and_grad(self, theta):
        """Return J and its gradient in `theta`, by the chain rule through the scores."""
        scores = self.basis @ theta.reshape(self.shape)
        value, (gradient,) = sf.surrogate_value_and_grad([scores], [self.treatments], self.weights)
        return value, (self.basis.T @ gradient).ravel()

    def predict(self, theta, history):
        """Return the highest-scoring treatment for every row of `history`."""
        return (self.splines.transform(history) @ theta.reshape(self.shape)).argmax(axis=1)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    history, test_history = rng.uniform(-2, 2, size=(2, 20_000, 3))
    treatments = rng.integers(3, size=20_000)
    weights = (0.2 + (treatments == (history**2).argmax(axis=1))) * 3  # outcome / propensity
    objective = SplineObjective(history, treatments, weights, 3)
    result = sf.maximize(objective, np.zeros(objective.size), "adam", sf.Cosine(0.3), 200)
    recommended = objective.predict(result.theta, test_history)
    agreement = np.mean(recommended == (test_history**2).argmax(axis=1))
    print(f"agreement with the best rule: {agreement:.3f}")
