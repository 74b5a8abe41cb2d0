"""MegaBlocks' `megablocks.backend.kernels`.

These take a finished sort. At each position of it, `indices` has the slot; `bins` and `padded_bins`
are each expert's end, without and with padding, so `bin_ids` is not read. `weights` go by slot. The
three layouts differ only in which row a position gets. Like their namesakes, they have no gradient.
"""

from typing import Any

import torch
from torch import Tensor

from libmoe import Error
from libmoe.torch import _tensors, _writers
from libmoe.torch._rows import combined, gathered, slot_products

__all__ = [
    "binned_gather",
    "binned_scatter",
    "binned_scatter_wgrad",
    "gather",
    "padded_gather",
    "padded_scatter",
    "padded_scatter_wgrad",
    "scatter",
    "scatter_wgrad",
]


# MegaBlocks pads each expert's rows to a multiple of this.
_USUAL_PADDING = 128


def _maps(
    indices: Tensor,
    top_k: int,
    weights: Tensor | None = None,
    rows: int | None = None,
    **layout: Any,
) -> dict[str, Any]:
    """The operands that move rows, for a `layout` of plan_sorted. A gather says how many `rows`."""
    if top_k < 1 or indices.dim() != 1 or len(indices) % top_k:
        raise Error(
            f"indices has shape {list(indices.shape)}, expected [T * top_k] with top_k = {top_k}"
        )
    shape = (len(indices) // top_k, top_k)
    if weights is not None and weights.numel() != len(indices):
        raise Error(
            f"weights has {weights.numel()} elements, expected {len(indices)} as in indices"
        )
    maps: dict[str, Any]
    maps = {
        "row_of_slot": _tensors.indices(indices, *shape),
        "slot_offsets": None,
        "capacity": None,
    }
    if weights is not None:
        maps["weights"] = _tensors.widened(weights.reshape(shape))
    if rows is not None:
        maps["index"] = maps["token_of_row"] = _tensors.indices(indices, rows)
        maps["slot_of_row"] = None if weights is None else _tensors.indices(indices, rows)
    _writers.plan_sorted(maps | layout, order=indices)
    return maps


def _wgrad(x: Tensor, grad: Tensor, maps: dict[str, Any]) -> Tensor:
    return slot_products(x, grad, maps).view(-1).to(x.dtype)


def gather(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """Tokens [T,H] to rows [T*top_k,H]."""
    return gathered(x, _maps(indices, top_k, weights, indices.numel()))


def scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """Rows [T*top_k,H] summed into tokens [T,H]."""
    return combined(x, _maps(indices, top_k, weights))


def scatter_wgrad(
    x: Tensor, grad: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    """The gradient [T*top_k] of `scatter`'s weights."""
    return _wgrad(x, grad, _maps(indices, top_k))


def padded_gather(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> Tensor:
    """`gather`, with zeros in the padding. It waits for `padded_bins[-1]`, the result's length.

    So that a GPU is not idle meanwhile, the work is first enqueued with room for the usual padding.
    """
    row_count = padded_bins[-1:]

    def gather_into(rows: int) -> Tensor:
        maps = _maps(indices, top_k, weights, rows, ends=bins, row_ends=padded_bins)
        return gathered(x, maps | {"row_count": row_count})

    if not x.is_cuda or torch.compiler.is_compiling():
        return gather_into(int(row_count))
    on_host = row_count.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(x.device).record_event()
    out = gather_into(indices.numel() + min(indices.numel(), len(bins)) * (_USUAL_PADDING - 1))
    arrived.synchronize()
    rows = int(on_host)
    return out.resize_(rows, out.shape[1]) if rows <= len(out) else gather_into(rows)


def padded_scatter(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> Tensor:
    """`scatter`, from the rows of `padded_gather`."""
    return combined(x, _maps(indices, top_k, weights, ends=bins, row_ends=padded_bins))


def padded_scatter_wgrad(
    x: Tensor,
    grad: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> Tensor:
    """The gradient of `padded_scatter`'s weights."""
    return _wgrad(x, grad, _maps(indices, top_k, ends=bins, row_ends=padded_bins))


def binned_gather(
    x: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    expert_capacity: int,
    top_k: int,
) -> Tensor:
    """Tokens to rows [E,expert_capacity,H]. An expert keeps its earliest positions."""
    rows = len(bins) * max(expert_capacity, 0)
    out = gathered(x, _maps(indices, top_k, weights, rows, ends=bins, capacity=expert_capacity))
    return out.view(len(bins), expert_capacity, out.shape[1])


def _bins_as_rows(x: Tensor, bins: Tensor) -> Tensor:
    if x.dim() != 3 or len(x) != len(bins):
        raise Error(f"x has shape {list(x.shape)}, expected [E,capacity,H] with E = {len(bins)}")
    return x.flatten(0, 1)


def binned_scatter(
    x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """`scatter`, from the rows of `binned_gather`. A dropped slot adds nothing."""
    rows = _bins_as_rows(x, bins)
    return combined(rows, _maps(indices, top_k, weights, ends=bins, capacity=x.shape[1]))


def binned_scatter_wgrad(
    x: Tensor, grad: Tensor, indices: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    """The gradient of `binned_scatter`'s weights."""
    rows = _bins_as_rows(x, bins)
    return _wgrad(rows, grad, _maps(indices, top_k, ends=bins, capacity=x.shape[1]))
