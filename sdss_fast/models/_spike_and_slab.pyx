# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The spike-and-slab prior of `linear.py`. It is compiled because NumPy's overhead dominates on its small arrays."""

from libc.math cimport log, log1p, sqrt, tanh

import numpy as np

cdef double EPSILON = 1e-9
cdef int N_ITERATIONS = 3


cdef class SpikeAndSlab:
    """Empirical Bayes estimator of the normal priors that shrink each column as a spike-and-slab prior would.

    A column's coefficients are N(0, slab_variance) with probability `inclusion_rate`, and otherwise all 0.
    """

    cdef double inclusion_rate, slab_variance
    cdef readonly object inclusion_probabilities  # (p,) posterior probability that a column is nonzero

    def __init__(self, double inclusion_rate):
        """Start from `inclusion_rate`, an initial estimate of the fraction of nonzero columns."""
        self.inclusion_rate = inclusion_rate
        self.slab_variance = 0.03
        self.inclusion_probabilities = np.ones(1)

    def update(self, const double[:, :] means, const double[:, :] variances, const double[:] prior):
        """Re-estimate the hyperparameters, and return the next (p,) prior variances.

        `means` and `variances` are the (K, p) posterior under the (p,) variances `prior`. Column 0 is the intercept.
        """
        cdef Py_ssize_t a, j, iteration
        cdef Py_ssize_t k = means.shape[0]
        cdef Py_ssize_t p = means.shape[1]
        cdef double precision, z_squared, shrinkage, log_odds, second_moment, mean_shrinkage, variance
        cdef double total_shrinkage, total_precision, total_z_squared, n_included, slab_moment
        if (variances.shape[0], variances.shape[1], prior.shape[0]) != (k, p, p):
            raise ValueError(f"variances must have shape ({k}, {p}), and prior {p} entries")
        self.inclusion_probabilities = np.empty(p)
        next_prior = np.empty(p)
        cdef double[::1] inclusion_probabilities = self.inclusion_probabilities
        cdef double[::1] out = next_prior
        with nogil:
            for iteration in range(N_ITERATIONS):
                n_included = slab_moment = 0
                for j in range(p):
                    log_odds = log(self.inclusion_rate / (1 - self.inclusion_rate))
                    second_moment = total_shrinkage = total_precision = total_z_squared = 0
                    for a in range(k):
                        # Dividing the posterior by the prior leaves the coefficient's likelihood.
                        precision = max(1 / variances[a, j] - 1 / prior[j], EPSILON)
                        z_squared = (means[a, j] / variances[a, j]) ** 2 / precision
                        # The posterior mean under the slab is `shrinkage` times the unpenalised estimate.
                        shrinkage = self.slab_variance * precision / (1 + self.slab_variance * precision)
                        log_odds += 0.5 * (shrinkage * z_squared - log1p(self.slab_variance * precision))
                        second_moment += shrinkage * (1 + shrinkage * z_squared) / precision / k
                        total_shrinkage += shrinkage
                        total_precision += precision
                        total_z_squared += z_squared
                    inclusion_probabilities[j] = 0.5 + 0.5 * tanh(0.5 * log_odds)
                    if j > 0:
                        n_included += inclusion_probabilities[j]
                        slab_moment += inclusion_probabilities[j] * second_moment
                        mean_shrinkage = inclusion_probabilities[j] * total_shrinkage / k
                        variance = mean_shrinkage / (1 - mean_shrinkage + EPSILON) * k / total_precision
                    else:  # Intercepts have no spike: their variance is a moment estimate.
                        variance = (total_z_squared - 0.5 * k + 1) / total_precision
                    variance = max(variance, EPSILON)
                    # Damp the iteration: `prior` keeps a weight of 1/4 on the log scale.
                    out[j] = min(max(sqrt(variance * sqrt(variance * prior[j])), 1e-7), 100)
                self.inclusion_rate = (n_included + 0.5) / (p + 1)
                self.slab_variance = (slab_moment + 0.01) / (n_included + 0.5)
        return next_prior
