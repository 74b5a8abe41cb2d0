"""Routing: from logits to each token's experts and their weights."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from libmoe.torch import _writers
from libmoe.torch._operators import Backward, Operator
from libmoe.torch._options import ROUTING, GroupScore, Score
from libmoe.torch._plan import Plan, empty_maps
from libmoe.torch._tensors import floats, size, widened


def empty_routes(
    beside: Tensor, call: SimpleNamespace, dtype: torch.dtype = torch.int32
) -> dict[str, Tensor]:
    """The weights of a call with routing options, and its ids unless they are given."""
    shape = (size(beside, 0), max(call.top_k, 1))
    routes = {"weights": floats(beside, *shape)}
    if call.ids is None:
        routes["ids"] = beside.new_empty(shape, dtype=dtype)
    return routes


def _empty_routes_and_maps(call: SimpleNamespace) -> dict[str, Tensor]:
    routes = empty_routes(call.logits, call, call.dtype)
    slots = routes["weights"]
    return routes | empty_maps(slots, slots.shape, call.local_experts, slots.numel())


def _route_gradient(backward: Backward) -> dict[str, Tensor]:
    logits = backward.saved["logits"]
    dlogits = logits.new_empty(logits.shape)
    dweights = backward.grads["weights"].contiguous()
    _writers.route_grad(backward.saved, dweights=dweights, dlogits=dlogits)
    return {"logits": dlogits}


_route = Operator(
    "route",
    tensors="logits bias ids",
    options=f"{ROUTING} dtype",
    results="weights ids",
    allocate=lambda call: empty_routes(call.logits, call, call.dtype),
    differentiable="weights",
    saves={"logits": "logits ids"},
    gradient=_route_gradient,
)
_route_and_plan = Operator(
    "route_and_plan",
    operation="router",
    tensors="logits bias ids expert_map",
    options=f"{ROUTING} dtype local_experts",
    results="weights ids counts offsets row_of_slot slot_of_row token_of_row",
    allocate=_empty_routes_and_maps,
    differentiable="weights",
    saves={"logits": "logits ids"},
    gradient=_route_gradient,
)


def _route_arguments(
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = False,
    score: Score = "softmax",
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    keep_groups: int | None = None,
    group_score: GroupScore = "max",
    ids: Tensor | None = None,
    ids_dtype: torch.dtype = torch.int32,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    routing = (top_k, score, renormalize, scale, groups, keep_groups, group_score, ids is not None)
    return (logits, widened(bias), ids), (*routing, ids_dtype)


def route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    """Picks each token's `top_k` experts. Returns ids [T,K], best first, and f32 weights [T,K].

    Ties go to the lower id, and NaN ranks last. The weights have a gradient.

    Args:
        logits: [T,E]

    Keyword Args:
        score: "softmax" (the default), "sigmoid" or "sqrt_softplus", from logits to weights.
        renormalize: divide a token's weights by their sum.
        scale: then multiply them by this.
        bias: [E], added to the scores for the choice only.
        groups, keep_groups: choose among the best `keep_groups` of `groups` runs of experts.
        group_score: a group is worth its best score ("max", the default) or best two ("top2").
        ids: [T,K]. Take these experts, and compute only their weights.
        ids_dtype: torch.int32 (the default) or torch.int64.
    """
    weights, ids = _route(*_route_arguments(logits, top_k, **options))
    return options["ids"] if ids is None else ids, weights


def route_and_plan(
    logits: Tensor,
    top_k: int,
    *,
    experts: int | None = None,
    expert_map: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Plan]:
    """`route`, then a packed `plan`, in fewer launches. Returns ids, weights and the plan.

    `experts` and `expert_map` are those of `plan`; by default every expert is local.
    """
    tensors, routing = _route_arguments(logits, top_k, **options)
    local_experts = size(logits, 1) if experts is None else experts
    weights, ids, *maps = _route_and_plan((*tensors, expert_map), (*routing, local_experts))
    return options["ids"] if ids is None else ids, weights, Plan(*maps)
