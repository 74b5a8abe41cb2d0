"""SonicMoE's `sonicmoe.functional`.

w1 is (2I,H,E) and w2 is (H,I,E): permuted views of [E,2I,H] and [E,H,I]. Gate and up are
interleaved unless `concat_layout` is set. `stream_id` is ignored: work goes to the current stream.
"""

import enum

import torch
from torch import Tensor

import libmoe.torch as moe
from libmoe import Error
from libmoe.torch._options import Function, GateLayout

__all__ = ["ActivationType", "moe_TC_softmax_topk_layer", "moe_general_routing_inputs"]


class ActivationType(enum.Enum):
    SWIGLU = "swiglu"
    GEGLU = "geglu"
    REGLU = "reglu"
    RELU_SQ = "relu_sq"
    RELU = "relu"
    GELU = "gelu"
    SILU = "silu"


_GATED: dict[str, Function] = {"swiglu": "silu", "geglu": "gelu_tanh", "reglu": "relu"}
_PLAIN: dict[str, Function] = {
    "relu_sq": "relu2",
    "relu": "relu",
    "gelu": "gelu_tanh",
    "silu": "silu",
}


def _experts(
    x: Tensor,
    plan: moe.Plan,
    weights: Tensor,
    parameters: tuple[Tensor, Tensor | None, Tensor, Tensor | None],
    activation_type: ActivationType | str,
    inference: bool,
    concat_layout: bool,
) -> Tensor:
    w1, b1, w2, b2 = parameters
    name = activation_type if isinstance(activation_type, str) else activation_type.value
    gate_layout: GateLayout = "concatenated" if concat_layout else "interleaved"
    if name not in _GATED and name not in _PLAIN:
        raise Error(f"activation_type is {name!r}; expected one of {', '.join(_GATED | _PLAIN)}")
    with torch.set_grad_enabled(torch.is_grad_enabled() and not inference):
        return moe.experts(
            x,
            plan,
            weights,
            w1.permute(2, 0, 1),
            w2.permute(2, 0, 1),
            b1=b1,
            b2=b2,
            activation=_GATED[name] if name in _GATED else _PLAIN[name],
            gate_layout=gate_layout if name in _GATED else "none",
        )


def moe_TC_softmax_topk_layer(
    x: Tensor,
    router_w: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    K: int,
    stream_id: int | None,
    activation_type: ActivationType | str = ActivationType.SWIGLU,
    is_inference_mode_enabled: bool = False,
    is_softmax_over_topk: bool = True,
    norm_topk_probs: bool = False,
    concat_layout: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer with a softmax router. Returns out, the logits, and each expert's slot count.

    The logits are rounded to x's dtype before the choice, as SonicMoE's are, so the same experts
    win. `libmoe.torch.layer` keeps them in f32.
    """
    logits = torch.nn.functional.linear(x, router_w)
    renormalize = is_softmax_over_topk or norm_topk_probs
    _, weights, plan = moe.route_and_plan(logits, K, renormalize=renormalize)
    options = (activation_type, is_inference_mode_enabled, concat_layout)
    return _experts(x, plan, weights, (w1, b1, w2, b2), *options), logits, plan.counts


def moe_general_routing_inputs(
    x: Tensor,
    router_scores: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    E: int,
    stream_id: int | None,
    activation_type: ActivationType | str,
    is_inference_mode_enabled: bool = False,
    concat_layout: bool = False,
) -> tuple[Tensor, Tensor]:
    """The experts on a list of slots in ascending token order. Returns out and the slot counts."""
    plan = moe.plan(expert_indices, w2.shape[-1], tokens=token_indices, token_count=x.shape[0])
    out = _experts(
        x,
        plan,
        router_scores,
        (w1, b1, w2, b2),
        activation_type,
        is_inference_mode_enabled,
        concat_layout,
    )
    return out, plan.counts
