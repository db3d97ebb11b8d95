"""Call the kernels from your own Numba code."""

import numpy as np
from numba import njit

import sdss_fast as sf
from sdss_fast.kernels import pass_over, phi_and_grad


@njit(nogil=True)
def evaluate_records(scores, treatments, weights):
    """Return J and its gradient in the (n, K) `scores` of one stage, one record at a time."""
    n = len(scores)
    value = 0.0
    gradient = np.empty_like(scores)
    for i in range(n):
        value += weights[i] / n * phi_and_grad(scores[i], treatments[i], gradient[i])
        gradient[i] *= weights[i] / n
    return value, gradient


@njit(nogil=True)
def evaluate_ranges(packed, theta, edges):
    """Return J and its gradient in `theta`, summed over the record ranges between `edges`."""
    value = 0.0
    gradient = np.zeros_like(theta)
    range_gradient = np.empty_like(theta)
    for i in range(len(edges) - 1):
        value += pass_over(packed, theta, edges[i], edges[i + 1], range_gradient)
        gradient += range_gradient
    return value, gradient


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    history = rng.normal(size=(1000, 4))
    treatments = rng.integers(3, size=1000)
    weights = rng.random(1000)
    objective = sf.Objective([history], [treatments], weights, shuffle=False)
    theta = rng.normal(size=objective.size)
    scores = np.c_[np.zeros(1000), history @ theta.reshape(2, 4).T]
    print("record by record:", evaluate_records(scores, treatments, weights)[0])
    print(
        "in three ranges: ",
        evaluate_ranges(objective.packed, theta, np.array([0, 10, 700, 1000]))[0],
    )
