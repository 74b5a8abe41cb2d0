"""MegaBlocks' `megablocks.backend.kernels`.

These take a finished sort. At each position of it, `indices` has the slot and `bin_ids` the expert;
`bins` and `padded_bins` are each expert's end, without and with padding. `weights` go by slot. The
three layouts differ only in which row a position gets. Like their namesakes, they have no gradient.
"""

import torch
from torch import Tensor

import libmoe.torch as moe
from libmoe import Error
from libmoe.compat._maps import positions, scattered
from libmoe.torch._rows import combined, gathered, slot_products
from libmoe.torch._tensors import widened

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


def _packed_rows(indices: Tensor) -> Tensor:
    return positions(indices, indices.numel())


def _padded_rows(bin_ids: Tensor, bins: Tensor, padded_bins: Tensor) -> Tensor:
    padding_before = torch.nn.functional.pad((padded_bins - bins).int(), (1, 0))
    return padding_before.index_select(0, bin_ids.int()).add_(_packed_rows(bin_ids))


def _binned_rows(indices: Tensor, bins: Tensor, capacity: int) -> Tensor:
    bin_ids = torch.searchsorted(bins, _packed_rows(indices), right=True, out_int32=True)
    return moe.plan(bin_ids[:, None], len(bins), capacity=capacity).row_of_slot[:, 0]


def _slots(
    indices: Tensor, rows: Tensor, top_k: int, weights: Tensor | None = None
) -> dict[str, Tensor | None]:
    """What the library needs to know of each slot, given the row of each position."""
    if top_k < 1 or indices.dim() != 1 or len(indices) % top_k or indices.shape != rows.shape:
        raise Error(
            f"indices has shape {list(indices.shape)}, expected [T * top_k] with top_k = {top_k}, "
            "like bin_ids"
        )
    shape = (len(indices) // top_k, top_k)
    if weights is not None and weights.numel() != len(indices):
        raise Error(
            f"weights has {weights.numel()} elements, expected {len(indices)} as in indices"
        )
    return {
        "row_of_slot": scattered(indices, rows).view(shape),
        "weights": None if weights is None else widened(weights.reshape(shape)),
        "slot_offsets": None,
    }


def _gather(
    x: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    top_k: int,
    rows: Tensor,
    row_count: int | None = None,
) -> Tensor:
    slots = _slots(indices, rows, top_k, weights)
    slot_of_row = indices.int()
    if row_count is not None:
        # A dropped position has row -1, and lands in the spare element at the end.
        spared = slot_of_row.new_full((row_count + 1,), -1)
        slot_of_row = spared.index_put_((rows,), slot_of_row)[:-1]
    return gathered(x, slots | {"index": slot_of_row // top_k, "slot_of_row": slot_of_row})


def _wgrad(x: Tensor, grad: Tensor, indices: Tensor, top_k: int, rows: Tensor) -> Tensor:
    return slot_products(x, grad, _slots(indices, rows, top_k)).view(-1).to(x.dtype)


def gather(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """Tokens [T,H] to rows [T*top_k,H]."""
    return _gather(x, indices, weights, top_k, _packed_rows(indices))


def scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """Rows [T*top_k,H] summed into tokens [T,H]."""
    return combined(x, _slots(indices, _packed_rows(indices), top_k, weights))


def scatter_wgrad(
    x: Tensor, grad: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    """The gradient [T*top_k] of `scatter`'s weights."""
    return _wgrad(x, grad, indices, top_k, _packed_rows(indices))


def padded_gather(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> Tensor:
    """`gather`, with zeros in the padding. It waits for `padded_bins[-1]`, the result's length."""
    rows = _padded_rows(bin_ids, bins, padded_bins)
    return _gather(x, indices, weights, top_k, rows, int(padded_bins[-1]))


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
    return combined(x, _slots(indices, _padded_rows(bin_ids, bins, padded_bins), top_k, weights))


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
    return _wgrad(x, grad, indices, top_k, _padded_rows(bin_ids, bins, padded_bins))


def binned_gather(
    x: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    expert_capacity: int,
    top_k: int,
) -> Tensor:
    """Tokens to rows [E,expert_capacity,H]. An expert keeps its earliest positions."""
    rows = _binned_rows(indices, bins, expert_capacity)
    out = _gather(x, indices, weights, top_k, rows, len(bins) * expert_capacity)
    return out.view(len(bins), expert_capacity, out.shape[1])


def _bins_as_rows(x: Tensor, indices: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    if x.dim() != 3 or len(x) != len(bins):
        raise Error(f"x has shape {list(x.shape)}, expected [E,capacity,H] with E = {len(bins)}")
    return x.flatten(0, 1), _binned_rows(indices, bins, x.shape[1])


def binned_scatter(
    x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    """`scatter`, from the rows of `binned_gather`. A dropped slot adds nothing."""
    x, rows = _bins_as_rows(x, indices, bins)
    return combined(x, _slots(indices, rows, top_k, weights))


def binned_scatter_wgrad(
    x: Tensor, grad: Tensor, indices: Tensor, bins: Tensor, top_k: int
) -> Tensor:
    """The gradient of `binned_scatter`'s weights."""
    x, rows = _bins_as_rows(x, indices, bins)
    return _wgrad(x, grad, indices, top_k, rows)
