"""Importing this module registers `experts_implementation="libmoe"` with transformers."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate

import libmoe.torch as moe
from libmoe._gates import Activation, identify
from libmoe.torch._options import Function, GateLayout
from libmoe.torch._tensors import autocast, dense_rows

__all__ = ["experts_forward"]

_PARAMETERS = {
    f"{name}{suffix}"
    for name in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
}
_STOCK_FUNCTIONS: dict[type, Function] = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu"]): "gelu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
    type(ACT2FN["relu"]): "relu",
    type(ACT2FN["relu2"]): "relu2",
}


def _gate(module: Any) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def _measured_activation(module: Any) -> Activation | None:
    state = itertools.chain(module.named_parameters(), module.named_buffers())
    if any(name not in _PARAMETERS for name, _ in state):
        return None  # the gate may learn
    layout: GateLayout = "concatenated" if module.is_concatenated else "interleaved"
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    # Tracers and checkpointing must not take the probe for a part of the model.
    with _disable_current_modes():
        try:
            return identify(_gate(module), layout if module.has_gate else "none", width)
        except (RuntimeError, ValueError):  # the gate does not run on the CPU in float64
            return _stock_activation(module)


def _stock_activation(module: Any) -> Activation | None:
    """What can be told without calling the gate, as under torch.compile."""
    custom = type(module)._apply_gate is not _default_apply_gate or "_apply_gate" in vars(module)
    if module.has_gate and custom:
        return None
    function = _STOCK_FUNCTIONS.get(type(module.act_fn))
    return function and Activation(function, "concatenated" if module.has_gate else "none")


def _activation(module: Any) -> Activation | None:
    """The module's gate as one of libmoe's activations, or None if it must run as it is."""
    if not hasattr(module, "_libmoe_activation"):
        if torch.compiler.is_compiling():
            return _stock_activation(module)
        module._libmoe_activation = _measured_activation(module)
    found: Activation | None = module._libmoe_activation
    return found


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward of a `use_experts_implementation` module, on its weights as they lie."""
    w1, w2 = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    b1 = b2 = None
    if module.has_bias:
        b1 = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        b2 = module.down_proj_bias
    x, w1 = autocast((hidden_states, w1))
    x = x if x.dtype == w1.dtype else x.to(w1.dtype)
    x, ids, weights = dense_rows(x), top_k_index.contiguous(), top_k_weights.contiguous()

    out: Tensor
    if found := _activation(module):
        function, gate_layout, alpha, beta, limit = found
        out = moe.experts(
            x,
            ids,
            weights,
            w1,
            w2,
            b1=b1,
            b2=b2,
            activation=function,
            gate_layout=gate_layout,
            alpha=alpha,
            beta=beta,
            limit=limit,
        )
    else:
        plan = moe.plan(ids, w1.shape[0])
        h = moe.matmul(x, w1, plan, bias=b1)
        rows = moe.matmul(dense_rows(_gate(module)(h)), w2, plan.offsets, bias=b2)
        out = moe.combine(rows, plan, weights)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


ExpertsInterface.register("libmoe", experts_forward)
