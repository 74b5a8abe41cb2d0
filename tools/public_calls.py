"""One call of each public function of `libmoe.torch` and `libmoe.compat`, at a given shape."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import libmoe.torch as moe
from libmoe.compat import flag_gems, megablocks, sonicmoe, transformer_engine, vllm
from width import Shape

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
OPTION = re.compile(
    r"dtype=(bf16|f16|f32)|int=i(32|64)|pad=\d+|(transposed|autocast)=[01]|x=expanded"
    r"|grad=(expanded|transposed)|routing=\w+"  # the host never sees the routing
)


def public_calls(shape: Shape) -> tuple[dict[str, Callable[[], Any]], list[Tensor]]:
    """The calls by name, and the inputs that take a gradient. Only the indices hold values."""
    for word in shape.options:
        if not OPTION.fullmatch(word):
            raise SystemExit(f"there is no option {word}; see --help")
    tokens, hidden, width, experts, top_k = shape.sizes
    slots, dtype = tokens * top_k, DTYPES[shape.option("dtype", "bf16")]
    stored = torch.float32 if shape.option("autocast") == "1" else dtype
    integer = torch.int64 if shape.option("int") == "i64" else torch.int32
    leaves = []

    def leaf(tensor: Tensor) -> Tensor:
        leaves.append(tensor.requires_grad_())
        return tensor

    def rows_of(count: int) -> Tensor:
        return torch.empty(count, hidden + int(shape.option("pad", "0")), dtype=dtype)[:, :hidden]

    def weight(rows: int, columns: int) -> Tensor:
        if shape.option("transposed") == "1":
            return torch.empty(experts, columns, rows, dtype=stored).mT
        return torch.empty(experts, rows, columns, dtype=stored)

    x = leaf(rows_of(1).expand(tokens, -1) if shape.option("x") == "expanded" else rows_of(tokens))
    rows, logits = leaf(rows_of(slots)), leaf(torch.zeros(tokens, experts))
    weights, probs = leaf(torch.empty(tokens, top_k)), leaf(torch.empty(slots))
    module = moe.MoE(hidden, width, experts, top_k, renormalize=True, device="meta")
    router = module.router = torch.nn.Parameter(torch.empty(experts, hidden, dtype=stored))
    w1 = module.w1 = torch.nn.Parameter(weight(2 * width, hidden))
    w2 = module.w2 = torch.nn.Parameter(weight(hidden, width))
    leaves += module.parameters()

    ids = torch.randint(experts, (tokens, top_k), dtype=integer)
    plan, flat_ids = moe.plan(ids, experts), ids.flatten()
    slot_tokens = torch.arange(slots, dtype=integer) // top_k
    chunks = (plan.counts.to(integer), torch.randperm(experts, dtype=integer))
    sonic = (leaf(w1.detach().permute(1, 2, 0)), None, leaf(w2.detach().permute(1, 2, 0)), None)
    order, bins = plan.slot_of_row.to(integer), plan.offsets[1:].to(integer)
    padded_bins = moe.plan(ids, experts, align=128).offsets[1:].to(integer)
    padded = rows_of(int(padded_bins[-1]))
    capacity = -(-slots // experts)
    binned = rows_of(experts * capacity).unflatten(0, (experts, capacity))
    # Those that a function writes, or does not read.
    new_x, new_rows, new_weights = rows_of(tokens), rows_of(slots), torch.empty(tokens, top_k)
    new_ids, new_map, spare = ids.clone(), plan.row_of_slot.clone(), plan.slot_of_row.clone()
    first_rows = plan.offsets.long()
    sort = (ids, spare, None, experts, experts)
    permute = (x, *sort, top_k, new_rows, first_rows, new_map, spare)

    arguments: dict[Any, tuple[Any, ...]] = {
        moe.experts: (x, ids, weights, w1, w2),
        moe.route: (logits, top_k),
        moe.plan: (ids, experts),
        moe.route_and_plan: (logits, top_k),
        moe.gather: (x, plan),
        moe.combine: (rows, plan, weights),
        moe.matmul: (x, w1, plan),
        moe.sort_chunks: (rows, *chunks),
        moe.load_balancing_loss: (logits, plan.counts),
        sonicmoe.moe_TC_softmax_topk_layer: (x, router, *sonic, top_k, None),
        sonicmoe.moe_general_routing_inputs: (
            (x, probs, slot_tokens, flat_ids, *sonic, experts, None, "swiglu")
        ),
        megablocks.gather: (x, order, spare, None, bins, top_k),
        megablocks.scatter: (rows, order, spare, probs, bins, top_k),
        megablocks.scatter_wgrad: (rows, x, order, spare, bins, top_k),
        megablocks.padded_gather: (x, order, spare, None, bins, padded_bins, top_k),
        megablocks.padded_scatter: (padded, order, spare, probs, bins, padded_bins, top_k),
        megablocks.padded_scatter_wgrad: (padded, x, order, spare, bins, padded_bins, top_k),
        megablocks.binned_gather: (x, order, None, bins, capacity, top_k),
        megablocks.binned_scatter: (binned, order, probs, bins, top_k),
        megablocks.binned_scatter_wgrad: (binned, x, order, bins, top_k),
        vllm.moe_permute: permute,
        vllm.moe_permute_with_scratch: (*permute, *[spare] * 4),
        vllm.moe_prepare_scatter: (*sort, first_rows, new_map, *[spare] * 4),
        vllm.moe_unpermute: (rows, weights, plan.row_of_slot, first_rows, top_k, new_x),
        vllm.shuffle_rows: (x, plan.token_of_row, new_rows),
        vllm.moe_permute_sort_workspace_size: (slots, experts),
        vllm.moe_permute_unpermute_supported: (),
        transformer_engine.make_chunk_sort_map: (*chunks, slots, experts),
        transformer_engine.sort_chunks_by_map: (rows, order, probs, slots, hidden, True),
        transformer_engine.moe_sort_chunks_by_index: (rows, *chunks),
        transformer_engine.moe_sort_chunks_by_index_with_probs: (rows, probs, *chunks),
        flag_gems.topk_softmax: (new_weights, new_ids, new_map, logits),
        moe.synchronize: (x.device,),
        torch.clone: (leaf(torch.empty(1)),),
    }
    calls: dict[str, Callable[[], Any]] = {
        "MoE": partial(module, x),
        "layer": partial(moe.layer, x, router, w1, w2, top_k, renormalize=True),
    }
    for function, given in arguments.items():
        library = function.__module__.removeprefix("libmoe.compat.")
        name = function.__name__ if "libmoe" in library else f"{library}.{function.__name__}"
        calls[name] = partial(function, *given)
    return calls, leaves
