"""Numerical gradients, to check the analytical ones against."""

import numpy as np


def compute_numerical_gradient(objective, theta, step=1e-6):
    """Return the gradient of `objective` at `theta` by central differences."""
    perturbations = step * np.eye(len(theta))
    upper_values, _ = objective.value_and_grad(theta + perturbations)
    lower_values, _ = objective.value_and_grad(theta - perturbations)
    return (upper_values - lower_values) / (2 * step)
