"""libmoe's own adapters, through libmoe.torch."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .layer import Forward, Layer
from .movement import Operands
from .trial import Step


def whole_layer(moe: ModuleType, layer: Layer) -> list[Forward]:
    options, top_k = layer.options, layer.shape.top_k
    keywords = {
        "b1": layer.b1,
        "b2": layer.b2,
        "expert_map": layer.expert_map,
        "activation": options.function,
        "gate_layout": options.gate,
        "alpha": options.alpha,
        "beta": options.beta,
        "limit": options.limit or None,
        "accumulate": dict(zip(("w1", "w2"), layer.accumulators, strict=False)) or None,
    }
    tokens = torch.arange(layer.shape.slots, dtype=torch.int32, device=layer.w1.device) // top_k

    def fused(x: Tensor) -> Any:
        out, *_ = moe.layer(
            x, layer.router, layer.w1, layer.w2, top_k, renormalize=True, **keywords
        )
        return out

    def in_two_calls(x: Tensor) -> Any:
        ids, weights = moe.route(x @ layer.router.T, top_k, renormalize=True)
        if options.routing == "ids":
            return moe.experts(x, ids, weights, layer.w1, layer.w2, **keywords)
        return moe.experts(
            x, ids.flatten(), weights.flatten(), layer.w1, layer.w2, tokens=tokens, **keywords
        )

    return [fused if options.routing == "fused" else in_two_calls]


def route(moe: ModuleType, o: Operands) -> Step:
    return lambda: moe.route(o.logits, o.shape.top_k)


def make_plan(moe: ModuleType, o: Operands) -> Any:
    return moe.plan(o.ids, o.shape.experts, align=o.align, capacity=o.capacity or None)


def plan(moe: ModuleType, o: Operands) -> Step:
    def step() -> list[Tensor]:
        maps = make_plan(moe, o)
        return [maps.offsets, maps.row_of_slot]

    return step


def route_and_plan(moe: ModuleType, o: Operands) -> Step:
    def step() -> list[Tensor]:
        ids, weights, maps = moe.route_and_plan(o.logits, o.shape.top_k)
        return [ids, weights, maps.offsets, maps.row_of_slot]

    return step


def gather(moe: ModuleType, o: Operands) -> Step:
    maps = make_plan(moe, o)
    # A padded plan has rows for the worst routing, which this one does not fill.
    return lambda: [moe.gather(o.x, maps)[: len(o.rows)]]


def plan_and_gather(moe: ModuleType, o: Operands) -> Step:
    return lambda: [moe.gather(o.x, make_plan(moe, o))]


def combine(moe: ModuleType, o: Operands) -> Step:
    maps = make_plan(moe, o)
    return lambda: [moe.combine(o.rows, maps, o.weights)]


def combine_wgrad(moe: ModuleType, o: Operands) -> Step:
    weights = o.weights.clone().requires_grad_()
    out = moe.combine(o.rows, make_plan(moe, o), weights)
    return lambda: torch.autograd.grad(out, weights, o.x, retain_graph=True)


def chunk_sort(moe: ModuleType, o: Operands) -> Step:
    return lambda: [moe.sort_chunks(o.rows, o.counts, o.chunk_order)]
