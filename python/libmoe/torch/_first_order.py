"""Refuses second derivatives.

torch's `once_differentiable` lets one through as zero, unless the incoming gradient has a graph of
its own and the outer call is a plain `backward()`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from libmoe._library import Error, Status

Gradients = tuple[Tensor | None, ...]


class _Gradients(torch.autograd.Function):
    """Ties gradients to all that they were computed from."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        raise Error("libmoe's operations have no second derivative", Status.UNSUPPORTED)


_tie: Any = _Gradients.apply


def first_order(
    backward: Callable[[Any, Sequence[Any], Sequence[Any]], Gradients],
) -> Callable[..., Gradients]:
    """Makes autograd's `backward(ctx, *grads)` of a function of (ctx, saved tensors, grads)."""

    def wrapped(ctx: Any, *grads: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors  # checkpointing lets them be unpacked only once
        if not is_grad_enabled():
            return backward(ctx, saved, grads)
        gradients: Gradients = _tie(partial(backward, ctx, saved, grads), *saved, *grads)
        return gradients

    return wrapped
