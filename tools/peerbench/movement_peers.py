"""Routing and row movement in other libraries. libmoe.compat goes through the same adapters."""

import importlib
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .movement import Operands
from .trial import Step


def topk_softmax(module: ModuleType, o: Operands) -> Step:
    weights, ids, slots = map(torch.empty_like, (o.weights, o.ids, o.ids))

    def step() -> list[Tensor]:
        module.topk_softmax(weights, ids, slots, o.logits)
        return [ids, weights]

    return step


def sonic_route(module: ModuleType, o: Operands) -> Step:
    apply = module.TC_Softmax_Topk_Router_Function.apply
    return lambda: apply(o.logits, o.shape.experts, o.shape.top_k, False, False)[::-1]


def sonic_sort(module: ModuleType, o: Operands, ids: Tensor) -> list[Tensor]:
    counts, offsets, tokens, slots, rows = map(
        torch.empty_like, (o.counts, o.offsets, o.order, o.order, o.order)
    )
    module.TC_topk_router_metadata_triton(ids, len(counts), counts, offsets, tokens, slots, rows)
    return [offsets, rows.view_as(ids)]


def sonic_plan(module: ModuleType, o: Operands) -> Step:
    return lambda: sonic_sort(module, o, o.ids)


def sonic_route_and_plan(module: ModuleType, o: Operands) -> Step:
    route = sonic_route(module, o)

    def step() -> list[Tensor]:
        ids, weights = route()
        return [ids, weights, *sonic_sort(module, o, ids)]

    return step


def sonic_combine(module: ModuleType, o: Operands) -> Step:
    out = torch.empty_like(o.x)
    weights, rows = o.weights.flatten(), o.row_of_slot.flatten()

    def step() -> list[Tensor]:
        module._router_forward(o.rows, out, weights, rows, None, o.shape.top_k, o.x.shape[1], False)
        return [out]

    return step


def megablocks(function: str, module: ModuleType, o: Operands) -> Step:
    top_k, order, weights = o.shape.top_k, o.order, o.weights.flatten()
    experts, bins, padded_bins = o.ids.flatten()[order], o.counts.cumsum(0).int(), o.offsets[1:]
    arguments: dict[str, tuple[Any, ...]] = {
        "gather": (o.x, order, experts, None, bins),
        "padded_gather": (o.x, order, experts, None, bins, padded_bins.clone()),
        "binned_gather": (o.x, order, None, bins, o.capacity),
        "scatter": (o.rows, order, experts, weights, bins),
        "scatter_wgrad": (o.rows, o.x, order, experts, bins),
    }
    if o.capacity:
        arguments["binned_scatter"] = (o.rows.unflatten(0, (-1, o.capacity)), order, weights, bins)
    columns = top_k if function == "scatter_wgrad" else o.shape.hidden
    return lambda: [getattr(module, function)(*arguments[function], top_k).view(-1, columns)]


def vllm_scratch(operators: Any, o: Operands) -> tuple[Tensor, ...]:
    size = operators.moe_permute_sort_workspace_size(o.shape.slots, o.shape.experts)
    return o.ids.new_empty(size, dtype=torch.int8), *(torch.empty_like(o.ids) for _ in range(3))


def slot_numbers(o: Operands) -> Tensor:
    return torch.arange(o.shape.slots, dtype=torch.int32, device=o.ids.device).view_as(o.ids)


def vllm_plan(operators: Any, o: Operands) -> Step:
    experts, slots, scratch = o.shape.experts, slot_numbers(o), vllm_scratch(operators, o)
    maps = [torch.empty_like(o.offsets, dtype=torch.int64), torch.empty_like(o.ids)]

    def step() -> list[Tensor]:
        operators.moe_prepare_scatter(o.ids, slots, None, experts, experts, *maps, *scratch)
        return maps

    return step


def vllm_route_and_plan(operators: Any, o: Operands) -> Step:
    route = topk_softmax(importlib.import_module("vllm._custom_ops"), o)
    plan = vllm_plan(operators, replace(o, ids=route()[0]))
    return lambda: [*route(), *plan()]


def vllm_permute(operators: Any, o: Operands) -> Step:
    experts, slots, scratch = o.shape.experts, slot_numbers(o), vllm_scratch(operators, o)
    rows, offsets = torch.empty_like(o.rows), torch.empty_like(o.offsets, dtype=torch.int64)
    outputs = rows, offsets, torch.empty_like(o.ids), torch.empty_like(o.order)

    def step() -> list[Tensor]:
        operators.moe_permute_with_scratch(
            o.x, o.ids, slots, None, experts, experts, o.shape.top_k, *outputs, *scratch
        )
        return [rows]

    return step


def vllm_unpermute(operators: Any, o: Operands) -> Step:
    out = torch.empty_like(o.x)

    def step() -> list[Tensor]:
        operators.moe_unpermute(o.rows, o.weights, o.row_of_slot, None, o.shape.top_k, out)
        return [out]

    return step


def sort_chunks(module: ModuleType, o: Operands) -> Step:
    def step() -> Any:
        rows = module.make_chunk_sort_map(o.counts, o.chunk_order, len(o.rows), len(o.counts))
        return module.sort_chunks_by_map(o.rows, rows, None, *o.rows.shape, True)[:1]

    return step
