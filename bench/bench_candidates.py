"""The kernel for candidate lists, against compiled PyTorch."""

import functools

import numpy as np
import pytest
import torch

import sdss_fast as sf

from .common import assert_agree, make_objective_arrays
from .peers import compute_torch_loss, compute_torch_value_and_grad


def _compute_scores(coefficients, item_biases, x, items, candidates):
    return (items[candidates] * (x @ coefficients.T)[:, None]).sum(2) + item_biases[candidates]


def _compute_gradients(coefficients, item_biases, x, candidates, slots, weights, items):
    """Return J and its analytic gradients in `coefficients` and `item_biases`."""
    scores = _compute_scores(coefficients, item_biases, x, items, candidates)
    value, (score_gradient,) = compute_torch_value_and_grad([scores], [slots], weights)
    loadings = (items[candidates] * score_gradient[:, :, None]).sum(1)
    gradient = loadings.T @ x
    bias_gradient = torch.zeros_like(item_biases).index_put_(
        (candidates,), score_gradient, accumulate=True
    )
    return value, gradient, bias_gradient


def _compute_gradients_with_bags(coefficients, item_biases, x, candidates, slots, weights, items):
    """Return J and its gradients in `coefficients` and the scores, using `embedding_bag`."""
    scores = _compute_scores(coefficients, item_biases, x, items, candidates)
    value, (score_gradient,) = compute_torch_value_and_grad([scores], [slots], weights)
    loadings = torch.nn.functional.embedding_bag(
        candidates, items, mode="sum", per_sample_weights=score_gradient
    )
    return value, loadings.T @ x, score_gradient


def _compute_value(coefficients, item_biases, x, candidates, slots, weights, items):
    """Return J, for autograd."""
    scores = _compute_scores(coefficients, item_biases, x, items, candidates)
    return -compute_torch_loss([scores], [slots], weights)


def make_torch_peer(variant, arrays, items, chunk_size):
    """Compile `variant`, and return a function that averages J and its gradients over chunks."""
    compiled = torch.compile(variant, dynamic=False)
    items = torch.from_numpy(items)
    chunks = list(
        zip(*(torch.from_numpy(array).split(chunk_size) for array in arrays), strict=True)
    )
    use_autograd = variant is _compute_value

    def evaluate_chunk(parameters, x, candidates, slots, weights):
        result = compiled(*parameters, x, candidates, slots, weights, items)
        if use_autograd:
            return result.detach(), *torch.autograd.grad(result, parameters)
        if variant is _compute_gradients_with_bags:
            value, gradient, score_gradient = result
            bias_gradient = torch.zeros(len(items))
            bias_gradient.scatter_add_(0, candidates.ravel(), score_gradient.ravel())
            return value, gradient, bias_gradient
        return result

    def evaluate(*blocks):
        parameters = [torch.from_numpy(block).requires_grad_(use_autograd) for block in blocks]
        outputs = zip(*(evaluate_chunk(parameters, *chunk) for chunk in chunks), strict=True)
        return [(sum(output) / len(chunks)).numpy() for output in outputs]

    return evaluate


@pytest.mark.parametrize(
    ("n_items", "n_candidates", "p", "n_item_features"),
    [(2000, 20, 10, 8), (100_000, 20, 10, 8), (31_000, 53, 21, 13)],
)
def test_kernel(recorder, n_items, n_candidates, p, n_item_features):
    n = 2**19
    rng = np.random.default_rng(1)
    (x,), (slots,), weights = make_objective_arrays(n, 1, n_candidates, p)
    items = rng.standard_normal((n_items, n_item_features), "f4")
    starts = rng.integers(n_items, size=(n, 1))
    offsets = rng.integers(1, n_items // n_candidates, (n, n_candidates)).cumsum(axis=1)
    candidates = (starts + offsets) % n_items
    objective = sf.Objective(
        [x],
        [candidates[np.arange(n), slots]],
        weights,
        dtype="float32",
        treatment_features=[items],
        candidates=[candidates],
    )
    theta = rng.normal(0, 0.03, objective.size)
    value, gradient = objective.value_and_grad(theta)
    expected = [value, *(block.squeeze() for block in objective.split_theta(gradient)[0])]

    contenders = {"ours": lambda: objective.value_and_grad(theta)}
    torch.compiler.reset()
    for variant in _compute_gradients, _compute_gradients_with_bags, _compute_value:
        for chunk_size in n, 2**15:
            peer = make_torch_peer(variant, (x, candidates, slots, weights), items, chunk_size)
            blocks = [block.astype("f4").squeeze() for block in objective.split_theta(theta)[0]]
            assert_agree(peer(*blocks), expected, 5e-3)
            contenders[variant, chunk_size] = functools.partial(peer, *blocks)
    times = recorder.time_contenders(contenders, rounds=2, repeats=2)
    seconds = times.pop("ours")
    peer_seconds = min(times.values())
    recorder.start_row(
        "candidate kernel",
        items=n_items,
        candidates=n_candidates,
        features=f"{p} x {n_item_features}",
    )
    recorder.add_cells({"sdss_fast": 1e9 * seconds / n, "torch.compile": 1e9 * peer_seconds / n})
    recorder.add_metric("speed-up", peer_seconds / seconds, at_least=4)
