"""The experts and the whole layer: one C call forward, and one backward."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from libmoe._library import Error
from libmoe.torch import _writers
from libmoe.torch._operators import Backward, Operator, needs_grad
from libmoe.torch._options import ACTIVATION, ROUTING, Function, GateLayout, GroupScore, Score
from libmoe.torch._plan import Plan, empty_maps
from libmoe.torch._route import empty_routes
from libmoe.torch._tensors import (
    autocast,
    buffer_names,
    buffers,
    dense_rows,
    floats,
    indices,
    parameter_gradients,
    size,
    widened,
)

_EXPERT_PARAMETERS = ("w1", "b1", "w2", "b2")
_ROUTER_PARAMETERS = ("router", "router_bias")
_LAYER_PARAMETERS = _ROUTER_PARAMETERS + _EXPERT_PARAMETERS
_MAPS = "offsets row_of_slot slot_of_row token_of_row"
_EXPERTS_SAVED = f"x w1 b1 w2 b2 weights h {_MAPS}"


def _empty_out_and_h(call: SimpleNamespace, rows: int) -> dict[str, Tensor]:
    results = {"out": call.x.new_empty(call.x.shape)}
    if call.train:
        results["h"] = call.x.new_empty(rows, size(call.w1, 1))
    return results


def _empty_experts(call: SimpleNamespace) -> dict[str, Tensor]:
    x, ids, local_experts = call.x, call.ids, size(call.w1, 0)
    if ids is None:
        rows = size(x if call.token_of_row is None else call.token_of_row, 0)
        return _empty_out_and_h(call, rows)
    results = _empty_out_and_h(call, ids.numel())
    if call.train:
        token_count = None if call.tokens is None else size(x, 0)
        return results | empty_maps(x, ids.shape, local_experts, ids.numel(), token_count)
    return results


def _empty_layer(call: SimpleNamespace) -> dict[str, Tensor]:
    x, local_experts = call.x, size(call.w1, 0)
    results = {"logits": floats(x, size(x, 0), size(call.router, 0))}
    if not call.train:
        return results | _empty_out_and_h(call, 0) | {"counts": indices(x, local_experts)}
    results |= empty_routes(x, call)
    slots = results["weights"]
    results |= empty_maps(x, slots.shape, local_experts, slots.numel())
    return results | _empty_out_and_h(call, slots.numel())


def _empty_gradient(backward: Backward, name: str) -> Tensor | None:
    tensor = backward.saved[name]
    return tensor.new_empty(tensor.shape) if name in backward.wanted else None


def _spared_logits(call: Mapping[str, Any]) -> str:
    """The weights of a softmax over the best experts say all that its gradient needs."""
    best = call["bias"] is None and call["groups"] == 1 and not call["replay"]
    return "logits" if best and call["score"] == "softmax" and call["renormalize"] else ""


def _experts_gradient(backward: Backward) -> dict[str, Tensor | None]:
    outputs, gradients = parameter_gradients(backward, _EXPERT_PARAMETERS)
    dx, dweights = _empty_gradient(backward, "x"), _empty_gradient(backward, "weights")
    dout = dense_rows(backward.grads["out"])
    given = backward.saved | outputs | {"dout": dout, "dx": dx, "dweights": dweights}
    _writers.experts_grad(given, overwrite_h=backward.claim("h"))
    return {"x": dx, "weights": dweights, **gradients}


def _layer_gradient(backward: Backward) -> dict[str, Tensor | None]:
    saved, dout, dlogits = backward.saved, backward.grads["out"], backward.grads["logits"]
    dx = _empty_gradient(backward, "x")
    given = saved | {"dx": dx, "dlogits": None if dlogits is None else dense_rows(dlogits)}
    if dout is None:  # a loss on the logits alone does not reach the experts
        outputs, gradients = parameter_gradients(backward, _ROUTER_PARAMETERS)
        _writers.router_grad(given | outputs, dweights=torch.zeros_like(saved["weights"]))
    else:
        outputs, gradients = parameter_gradients(backward, _LAYER_PARAMETERS)
        _writers.layer_grad(given | outputs, dout=dense_rows(dout), overwrite_h=backward.claim("h"))
    return {"x": dx, **gradients}


_experts = Operator(
    "experts",
    tensors=f"x w1 b1 w2 b2 weights ids tokens expert_map {_MAPS} slot_offsets",
    options=f"{ACTIVATION} train kernel",
    carried=buffer_names(_EXPERT_PARAMETERS),
    results=f"out h {_MAPS} slot_offsets",
    allocate=_empty_experts,
    saves=dict.fromkeys(("x", "weights", *_EXPERT_PARAMETERS), f"{_EXPERTS_SAVED} slot_offsets"),
    gradient=_experts_gradient,
)
_layer = Operator(
    "layer",
    tensors="x router router_bias w1 b1 w2 b2 bias ids expert_map",
    options=f"{ROUTING} {ACTIVATION} train kernel",
    carried=buffer_names(_LAYER_PARAMETERS),
    results=f"out logits counts h ids weights {_MAPS}",
    allocate=_empty_layer,
    differentiable="out logits",
    saves=dict.fromkeys(
        ("x", *_LAYER_PARAMETERS), f"{_EXPERTS_SAVED} router router_bias logits ids"
    ),
    spares=_spared_logits,
    gradient=_layer_gradient,
)


def experts(
    x: Tensor,
    ids: Tensor | Plan | None,
    weights: Tensor | None,
    w1: Tensor,
    w2: Tensor,
    *,
    tokens: Tensor | None = None,
    expert_map: Tensor | None = None,
    offsets: Tensor | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: Function = "silu",
    gate_layout: GateLayout = "concatenated",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    accumulate: Mapping[str, Tensor] | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Runs each token through its experts, and returns their weighted sum [T,H].

        g, u = w1[e] x + b1[e]
        out  = the sum of weight * (w2[e] (f(min(g, limit)) * (clamp(u, ±limit) + beta)) + b2[e])

    Args:
        x: [T,H]
        ids: each token's experts [T,K], where -1 and E mean "none"; or [S], with `tokens`; or a
            Plan; or None, with `offsets`, for rows that are already grouped by expert.
        weights: one for each slot, or for each grouped row. None means 1.
        w1: [L,2I,H], or [L,I,H] with no gate. Pass `w1.mT` for weights stored transposed.
        w2: [L,H,I], likewise.
        tokens: [S], ascending: each slot's token.
        expert_map: [E] each expert's local number, or -1 for one that lives elsewhere.
        offsets: int32 [L+1]: expert e owns the rows of x from offsets[e] up to offsets[e+1].
        b1, b2: [L,2I] and [L,H].
        activation: f, which is "silu", "gelu", "gelu_tanh", "relu" or "relu2".
        gate_layout: g and u are "concatenated" or "interleaved"; or "none", for plain f(h).
        alpha: silu is g * sigmoid(alpha * g).
        accumulate: buffers by parameter name, f32 or of x's dtype. Backward adds those gradients
            to them, and leaves `.grad` alone.
        kernel: pins a kernel or a family of them, such as "portable".
    """
    operands = (*autocast((x, w1, b1, w2, b2)), widened(weights))
    routing: tuple[Tensor | None, ...]
    if ids is not None and offsets is not None:
        raise Error("experts: the routing is ids, a Plan or offsets; with offsets, pass ids=None")
    if isinstance(ids, Plan):
        routing = (None, tokens, expert_map, *ids[1:])
    else:
        routing = (ids, tokens, expert_map, offsets, None, None, None, None)
    options = (activation, gate_layout, alpha, beta, limit, needs_grad(operands), kernel)
    out: Tensor = _experts(operands + routing, options, buffers(accumulate, _EXPERT_PARAMETERS))[0]
    return out


def layer(
    x: Tensor,
    router: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_k: int,
    *,
    renormalize: bool = False,
    score: Score = "softmax",
    scale: float = 1.0,
    groups: int = 1,
    keep_groups: int | None = None,
    group_score: GroupScore = "max",
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    router_bias: Tensor | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    expert_map: Tensor | None = None,
    gate_layout: GateLayout = "concatenated",
    activation: Function = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    kernel: str | None = None,
    accumulate: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A whole MoE layer: `x @ router.T + router_bias`, then `route`, then `experts`.

    The keywords are those of `route` and `experts`; `accumulate` may also name "router" and
    "router_bias".

    Args:
        x: [T,H]
        router: [E,H]
        w1: [E,2I,H]
        w2: [E,H,I]

    Returns:
        out [T,H]; the f32 logits [T,E], which take a gradient; and the int32 number of slots of
        each local expert.
    """
    operands = autocast((x, router, router_bias, w1, b1, w2, b2))
    routing = (top_k, score, renormalize, scale, groups, keep_groups, group_score, ids is not None)
    expert_options = (activation, gate_layout, alpha, beta, limit, needs_grad(operands), kernel)
    given_routing = (widened(bias), ids, expert_map)
    carried = buffers(accumulate, _LAYER_PARAMETERS)
    results = _layer(operands + given_routing, routing + expert_options, carried)
    return results[0], results[1], results[2]
