"""The surrogate as a PyTorch loss over any model's scores. Needs the `torch` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .objective import surrogate_value_and_grad


@torch.library.custom_op("sdss_fast::surrogate", mutates_args=(), device_types="cpu")
def compute_surrogate(
    scores: list[Tensor],
    treatments: list[Tensor],
    weights: Tensor,
    eligible: list[Tensor | None],
    surrogate: str,
    scale: float,
) -> list[Tensor]:
    """Return `scale * J`, then its gradient in each stage's `scores`, without copying the inputs."""
    # NumPy requests huge pages, so first writes to its memory are several times faster.
    gradients = [np.empty(tensor.shape, f"f{tensor.element_size()}") for tensor in scores]
    value, _ = surrogate_value_and_grad(
        [tensor.detach().numpy() for tensor in scores],
        [tensor.numpy() for tensor in treatments],
        weights.detach().numpy(),
        [None if mask is None else mask.numpy() for mask in eligible],
        surrogate,
        scale=scale,
        out=gradients,
        n_threads=torch.get_num_threads(),
    )
    return [torch.tensor(value, dtype=scores[0].dtype), *map(torch.from_numpy, gradients)]


@compute_surrogate.register_fake
def _create_fake_outputs(scores: list[Tensor], *_: Any) -> list[Tensor]:
    return [scores[0].new_empty(()), *(tensor.new_empty(tensor.shape) for tensor in scores)]


def _save_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    """Return the gradients in the scores, and None for every other input."""
    value_gradient = output_gradients[0]
    score_gradients = [
        None if value_gradient is None else value_gradient * gradient
        for gradient in ctx.saved_tensors
    ]
    other_gradients = (
        [None] * len(flags) if isinstance(flags, list) else None
        for flags in ctx.needs_input_grad[1:]
    )
    return score_gradients, *other_gradients


compute_surrogate.register_autograd(_backward, setup_context=_save_gradients)


def surrogate_loss(
    scores: Sequence[Tensor],
    treatments: Sequence[Tensor],
    weights: Tensor,
    eligible: Sequence[Tensor | None] | None = None,
    surrogate: str = "product",
    scale: float = 1.0,
) -> Tensor:
    """Return the loss -J, to minimise. It is differentiable once, and only in `scores`.

    The arguments are those of `surrogate_value_and_grad`, as CPU tensors.
    """
    masks = [None] * len(scores) if eligible is None else list(eligible)
    for tensor in *scores, *treatments, weights, *masks:
        if tensor is not None and tensor.device.type != "cpu":
            raise ValueError(
                f"sdss_fast runs on the CPU, but a tensor is on {tensor.device}; move it with .cpu()"
            )
    if any(
        tensor.dtype != scores[0].dtype or tensor.dtype not in (torch.float32, torch.float64)
        for tensor in scores
    ):
        raise ValueError("the scores must all be float32, or all float64")
    if weights.requires_grad:
        raise ValueError("the loss is not differentiable in the weights; detach them")
    return compute_surrogate(list(scores), list(treatments), weights, masks, surrogate, -scale)[0]
