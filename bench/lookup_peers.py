"""The one-stage objective with numeric features and table look-ups, in SciPy, JAX and PyTorch.

Every record has the same number of entries, so the frameworks get rectangular arrays, which suit them
best. Gradients are analytic, and for PyTorch also by autograd. Tables stay level-major throughout.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from scipy import sparse
from scipy.special import expit

from sdss_fast.threads import limit_blas_threads, map_parallel

from .common import THREAD_COUNT
from .peers import compute_torch_loss

CHUNK_SIZE = 2**15


def _compute_surrogate(xp, sigmoid, scores, treatment, weights):
    """Return the summed surrogate and its gradient in the (n, K - 1) `scores`, in array module `xp`."""
    is_observed = xp.arange(1, scores.shape[1] + 1) == treatment[:, None]
    observed_score = xp.where(is_observed, scores, 0).sum(1)
    g = xp.where(is_observed, 1, sigmoid(2 * (observed_score[:, None] - scores)))
    g_reference = xp.where(treatment == 0, 1, sigmoid(2 * observed_score))
    terms = weights * g.prod(1) * g_reference
    log_gradient = xp.where(is_observed, ((1 - g).sum(1) + 1 - g_reference)[:, None], g - 1)
    return terms.sum(), 2 * terms[:, None] * log_gradient


def _make_scipy_peer(x, indices, values, treatment, weights, n_table_rows, n_partitions):
    """Return a peer that computes CSR products on `n_partitions` partitions in parallel."""
    partitions = []
    for rows in np.array_split(np.arange(len(x)), n_partitions):
        indptr = np.arange(len(rows) + 1, dtype="int32") * indices.shape[1]
        entries = np.ones(indptr[-1], "float32") if values is None else values[rows].ravel()
        matrix = sparse.csr_array(
            (entries, indices[rows].ravel(), indptr), (len(rows), n_table_rows)
        )
        partitions.append((x[rows], matrix, treatment[rows], weights[rows]))

    def evaluate_partition(partition, coefficients, table):
        x, matrix, treatment, weights = partition
        scores = matrix @ table + x @ coefficients.T
        value = 0.0
        for start in range(0, len(x), CHUNK_SIZE // 4):
            chunk = slice(start, start + CHUNK_SIZE // 4)
            chunk_scores = np.asfortranarray(scores[chunk])
            # The gradient overwrites the scores.
            chunk_value, scores[chunk] = _compute_surrogate(
                np, expit, chunk_scores, treatment[chunk], weights[chunk]
            )
            value += float(chunk_value)
        return value, scores.T @ x, matrix.T @ scores

    @limit_blas_threads
    def evaluate(coefficients, table):
        results = map_parallel(
            lambda partition: evaluate_partition(partition, coefficients, table), partitions
        )
        return list(map(sum, zip(*results, strict=True)))

    return evaluate


def _evaluate_jax_chunk(
    coefficients, table, table_gradient, x, indices, values, treatment, weights
):
    factors = 1.0 if values is None else values[:, :, None]
    scores = x @ coefficients.T + (table.at[indices].get(mode="promise_in_bounds") * factors).sum(1)
    value, score_gradient = _compute_surrogate(jnp, jax.nn.sigmoid, scores, treatment, weights)
    updates = score_gradient[:, None] * factors
    table_gradient = table_gradient.at[indices].add(updates, mode="promise_in_bounds")
    return value, score_gradient.T @ x, table_gradient


def _make_jax_peer(arrays, chunk_size):
    chunks = [
        [
            None if array is None else jnp.asarray(array[start : start + chunk_size])
            for array in arrays
        ]
        for start in range(0, len(arrays[0]), chunk_size)
    ]
    evaluate_chunk = jax.jit(_evaluate_jax_chunk, donate_argnums=2)

    def evaluate(coefficients, table):
        table = jnp.asarray(table)
        table_gradient = jnp.zeros(table.shape)
        values = []
        gradients = []
        for chunk in chunks:
            value, gradient, table_gradient = evaluate_chunk(
                coefficients, table, table_gradient, *chunk
            )
            values.append(value)
            gradients.append(gradient)
        return sum(values), sum(gradients), np.asarray(table_gradient)

    return evaluate


def _compute_torch_scores(coefficients, table, x, indices, values):
    bags = torch.nn.functional.embedding_bag(indices, table, mode="sum", per_sample_weights=values)
    return x @ coefficients.T + bags


def _compute_torch_gradients(coefficients, table, x, indices, values, treatment, weights):
    scores = _compute_torch_scores(coefficients, table, x, indices, values)
    value, score_gradient = _compute_surrogate(torch, torch.sigmoid, scores, treatment, weights)
    updates = score_gradient[:, None] * (1.0 if values is None else values[:, :, None])
    gradient = score_gradient.T @ x
    return value, gradient, torch.zeros_like(table).index_put_((indices,), updates, accumulate=True)


def _compute_torch_value(coefficients, table, x, indices, values, treatment, weights):
    scores = _compute_torch_scores(coefficients, table, x, indices, values)
    scores = torch.nn.functional.pad(scores, (1, 0))
    return -len(x) * compute_torch_loss([scores], [treatment], weights)


def _make_torch_peer(arrays, use_autograd):
    tensors = [None if array is None else torch.from_numpy(array) for array in arrays]
    function = _compute_torch_value if use_autograd else _compute_torch_gradients
    compiled = torch.compile(function, dynamic=False)

    def evaluate(coefficients, table):
        parameters = [
            torch.from_numpy(array).requires_grad_(use_autograd) for array in (coefficients, table)
        ]
        result = compiled(*parameters, *tensors)
        if use_autograd:
            result = result.detach(), *torch.autograd.grad(result, parameters)
        return [tensor.numpy() for tensor in result]

    return evaluate


def make_lookup_peers(x, indices, values, treatment, weights, n_table_rows):
    """Return {(library, variant): function}.

    Every function maps (K - 1, p) coefficients and an (n_table_rows, K - 1) table to the surrogate and
    its two gradients, summed over records. `indices` and `values` have shape (n, entries);
    `values=None` means all ones.
    """
    arrays = x, indices.astype("int32"), values, treatment, weights
    return {
        ("SciPy", "1 partition per thread"): _make_scipy_peer(*arrays, n_table_rows, THREAD_COUNT),
        ("SciPy", "4 partitions per thread"): _make_scipy_peer(
            *arrays, n_table_rows, 4 * THREAD_COUNT
        ),
        ("JAX jit", "whole"): _make_jax_peer(arrays, chunk_size=len(x)),
        ("JAX jit", "chunks"): _make_jax_peer(arrays, chunk_size=CHUNK_SIZE),
        ("torch.compile", "analytic"): _make_torch_peer(arrays, use_autograd=False),
        ("torch.compile", "autograd"): _make_torch_peer(arrays, use_autograd=True),
    }
