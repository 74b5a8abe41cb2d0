"""vLLM's permutation operators, `torch.ops._moe_C`. They write into their arguments.

`token_expert_indices` must hold t*K + k, as vLLM's callers make it; it is not read. The scratch
arguments hold nothing of use afterwards.
"""

import torch
from torch import Tensor

from libmoe import Error
from libmoe.compat._maps import positions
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


def _sort_keys(topk_ids: Tensor, expert_map: Tensor | None, n_expert: int) -> Tensor:
    """Keys below 2E that give every slot a row: local experts, then the others by global id.

    An id out of range has the key E.
    """
    keys = positions(topk_ids, n_expert)
    if expert_map is not None:
        keys = torch.where(expert_map < 0, keys + n_expert, expert_map)
    # Both -1 and E read the last element.
    return torch.nn.functional.pad(keys, (0, 1), value=n_expert)[topk_ids.clamp(-1, n_expert)]


def _sort(
    keys: Tensor, key_count: int, n_local_expert: int, first_rows: Tensor, **maps: Tensor
) -> None:
    if first_rows.shape != (n_local_expert + 1,) or n_local_expert > key_count:
        raise Error(
            f"expert_first_token_offset has shape {list(first_rows.shape)}, expected "
            f"[n_local_expert + 1] with n_local_expert = {n_local_expert}, at most n_expert"
        )
    offsets = indices(keys, key_count + 1)
    _writers.plan(maps, ids=keys, offsets=offsets, align=None, capacity=None)
    first_rows.copy_(offsets[: n_local_expert + 1])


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

    With an `expert_map`, a slot that is not local gets a row past the last offset, and that row's
    `permuted_idx` is left as it was. Without one, an id of -1 or E gets the row -1.
    """
    slots = topk_ids.numel()
    permuted_idx, token_of_row = permuted_idx[:slots], indices(topk_ids, slots)
    keys, key_count, slot_of_row = topk_ids, n_expert, permuted_idx
    if expert_map is not None:
        keys, key_count = _sort_keys(topk_ids, expert_map, n_expert), 2 * n_expert
        slot_of_row = indices(topk_ids, slots)
    maps = {"row_of_slot": inv_permuted_idx, "slot_of_row": slot_of_row}
    _sort(
        keys,
        key_count,
        n_local_expert,
        expert_first_token_offset,
        token_of_row=token_of_row,
        **maps,
    )
    _copy_rows(input, token_of_row, permuted_input[:slots], **maps)
    if expert_map is not None:
        local = positions(topk_ids, slots) < expert_first_token_offset[-1]
        torch.where(local, slot_of_row, permuted_idx, out=permuted_idx)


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
    keys = _sort_keys(topk_ids, expert_map, n_expert)
    _sort(keys, 2 * n_expert, n_local_expert, expert_first_token_offset, row_of_slot=scatter_idx)


def moe_unpermute(
    permuted_hidden_states: Tensor,
    topk_weights: Tensor,
    inv_permuted_idx: Tensor,
    expert_first_token_offset: Tensor | None,
    topk: int,
    hidden_states: Tensor,
) -> None:
    """Sums each token's weighted rows, but for those past the last offset."""
    row_of_slot = inv_permuted_idx.view(-1, topk)
    if expert_first_token_offset is not None:
        row_of_slot = row_of_slot.masked_fill(row_of_slot >= expert_first_token_offset[-1], -1)
    _writers.combine(
        src=permuted_hidden_states,
        row_of_slot=row_of_slot,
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
