"""Transformer Engine's chunk sort. Sizes and order stay on the device."""

from torch import Tensor

from libmoe import Error
from libmoe.torch import _writers
from libmoe.torch._plan import plan_chunks
from libmoe.torch._rows import gathered, permute, sort_chunks
from libmoe.torch._tensors import dense_rows, indices

__all__ = [
    "make_chunk_sort_map",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "sort_chunks_by_map",
]


def make_chunk_sort_map(
    split_sizes: Tensor, sorted_indices: Tensor, num_tokens: int, num_splits: int
) -> Tensor:
    """Each source row's destination, as int32."""
    return plan_chunks(split_sizes[:num_splits], sorted_indices[:num_splits], num_tokens)[0]


def sort_chunks_by_map(
    inp: Tensor,
    row_id_map: Tensor,
    probs: Tensor | None,
    num_tokens: int,
    hidden_size: int,
    is_forward: bool,
) -> tuple[Tensor, Tensor | None]:
    """Moves row i, and its prob, to `row_id_map[i]`; or back from there. It has no gradient."""
    index = row_id_map[:num_tokens]
    if is_forward:
        inverse = indices(index, len(index), 1)
        _writers.plan_sorted(order=index, row_of_slot=inverse, capacity=None)
        index = inverse.view(-1)
    source = {"index": index.int()}
    out = gathered(dense_rows(inp[:, :hidden_size]), source)
    return out, None if probs is None else gathered(probs.reshape(-1, 1), source)[:, 0]


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Splits the rows into runs of `split_sizes`, and joins those in the order `sorted_index`."""
    return sort_chunks(dense_rows(inp), split_sizes, sorted_index)


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for the rows and for one prob per row, each with its own gradient."""
    if probs.shape[0] != inp.shape[0]:
        raise Error(f"probs has {len(probs)} rows, but inp has {len(inp)}")
    destination, source = plan_chunks(split_sizes, sorted_index, len(inp))
    return permute(dense_rows(inp), source, destination), permute(probs, source, destination)
