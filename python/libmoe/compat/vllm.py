"""vLLM's permutation operators, `torch.ops._moe_C`. They write into their arguments.

`token_expert_indices` must hold t*K + k, as vLLM's callers make it; it is not read. The scratch
arguments hold nothing of use afterwards.
"""

import torch
from torch import Tensor

from libmoe import Error
from libmoe.torch import _writers
from libmoe.torch._tensors import indices, widened

__all__ = [
    "moe_permute",
    "moe_permute_sort_workspace_size",
    "moe_permute_unpermute_supported",
    "moe_permute_with_scratch",
    "moe_prepare_scatter",
    "moe_unpermute",
    "shuffle_rows",
]


def _sort(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    n_local_expert: int,
    first_rows: Tensor,
    keep_unrouted: bool,
    maps: dict[str, Tensor],
) -> None:
    if first_rows.shape != (n_local_expert + 1,) or n_local_expert > n_expert:
        raise Error(
            f"expert_first_token_offset has shape {list(first_rows.shape)}, expected "
            f"[n_local_expert + 1] with n_local_expert = {n_local_expert}, at most n_expert"
        )
    if expert_map is None and n_local_expert < n_expert:  # the first experts are the local ones
        expert_map = topk_ids.new_full((n_expert,), -1)
        torch.arange(n_local_expert, out=expert_map[:n_local_expert])
        keep_unrouted = True
    _writers.plan(
        maps,
        ids=topk_ids,
        expert_map=expert_map,
        offsets=indices(topk_ids, n_local_expert + 1),
        offsets_copy=first_rows,
        align=None,
        capacity=None,
        keep_unrouted=keep_unrouted,
    )


def _copy_rows(src: Tensor, index: Tensor, out: Tensor, **maps: Tensor) -> None:
    if src.dtype != out.dtype:
        raise Error(f"the output is {out.dtype}, but the input is {src.dtype}")
    _writers.gather(maps, src=src, index=index, out=out)


def moe_permute(
    input: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    n_local_expert: int,
    topk: int,
    permuted_input: Tensor,
    expert_first_token_offset: Tensor,
    inv_permuted_idx: Tensor,
    permuted_idx: Tensor,
) -> None:
    """Copies tokens to expert order, and writes the offsets and the maps in both directions.

    With an `expert_map`, a slot that is not local gets a row past the last offset. That row and its
    `permuted_idx` are left as they were. Without one, an id of -1 or E gets the row -1.
    """
    slots, first_rows = topk_ids.numel(), expert_first_token_offset
    token_of_row = indices(topk_ids, slots)
    maps = {
        "row_of_slot": inv_permuted_idx,
        "slot_of_row": permuted_idx[:slots],
        "token_of_row": token_of_row,
    }
    experts = (expert_map, n_expert, n_local_expert)
    _sort(topk_ids, *experts, first_rows, expert_map is not None, maps)
    _copy_rows(
        input,
        token_of_row,
        permuted_input[:slots],
        row_of_slot=inv_permuted_idx,
        row_count=first_rows[-1:],
    )


def moe_permute_with_scratch(
    input: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    n_local_expert: int,
    topk: int,
    permuted_input: Tensor,
    expert_first_token_offset: Tensor,
    inv_permuted_idx: Tensor,
    permuted_idx: Tensor,
    sort_workspace: Tensor,
    permuted_experts_id: Tensor,
    sorted_row_idx: Tensor,
    topk_ids_for_sort: Tensor,
) -> None:
    """`moe_permute`. Its scratch comes from torch's allocator, which is safe in a graph."""
    routing = (topk_ids, token_expert_indices, expert_map, n_expert, n_local_expert, topk)
    moe_permute(
        input, *routing, permuted_input, expert_first_token_offset, inv_permuted_idx, permuted_idx
    )


def moe_prepare_scatter(
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    n_local_expert: int,
    expert_first_token_offset: Tensor,
    scatter_idx: Tensor,
    sort_workspace: Tensor,
    sorted_experts: Tensor,
    sorted_rows: Tensor,
    topk_ids_for_sort: Tensor,
) -> None:
    """Writes the offsets, and a distinct row for every slot, whatever its id."""
    experts = (expert_map, n_expert, n_local_expert)
    _sort(topk_ids, *experts, expert_first_token_offset, True, {"row_of_slot": scatter_idx})


def moe_unpermute(
    permuted_hidden_states: Tensor,
    topk_weights: Tensor,
    inv_permuted_idx: Tensor,
    expert_first_token_offset: Tensor | None,
    topk: int,
    hidden_states: Tensor,
) -> None:
    """Sums each token's weighted rows, but for those past the last offset."""
    first_rows = expert_first_token_offset
    _writers.combine(
        src=permuted_hidden_states,
        row_of_slot=inv_permuted_idx.view(-1, topk),
        row_count=None if first_rows is None else first_rows[-1:],
        weights=widened(topk_weights),
        out=hidden_states,
    )


def shuffle_rows(input_tensor: Tensor, dst2src_map: Tensor, output_tensor: Tensor) -> None:
    """output[r] = input[dst2src_map[r]], or zeros where that is out of range."""
    index = dst2src_map.flatten()[: len(output_tensor)].clamp(min=-1)
    _copy_rows(input_tensor, index.masked_fill_(index >= len(input_tensor), -1), output_tensor)


def moe_permute_sort_workspace_size(num_expanded_rows: int, n_expert: int) -> int:
    """The bytes that `sort_workspace` needs: none."""
    return 0


def moe_permute_unpermute_supported() -> bool:
    return True
