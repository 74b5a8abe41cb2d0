"""Finds which of libmoe's activations a function computes, by calling it.

Models keep their gates' constants under many names, and their configs do not always say that there
are any, so the constants are measured.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from libmoe.torch import _writers
from libmoe.torch._options import Function, GateLayout


class Activation(NamedTuple):
    activation: Function
    gate_layout: GateLayout
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


_SMALL = 2.0**-6  # below any limit
_HUGE = 2.0**40  # above any limit


def _join(gate: Tensor, up: Tensor, gate_layout: GateLayout) -> Tensor:
    if gate_layout == "none":
        return gate
    return torch.stack((gate, up), -2 if gate_layout == "concatenated" else -1).flatten(-2)


def _candidates(
    function: Callable[[Tensor], Tensor], gate_layout: GateLayout, width: int
) -> list[Activation]:
    """Solves a = f(g) * (clamp(u, limit) + beta) for the constants, at one g and three u."""
    gate = torch.full((3, width), _SMALL, dtype=torch.float64, device="cpu")
    up = gate.new_tensor([[0.0], [_SMALL], [_HUGE]]).expand(3, width)
    at_zero, at_small, at_huge = function(_join(gate, up, gate_layout))[:, 0].tolist()
    f, beta, limit = at_zero, 0.0, _HUGE
    if gate_layout != "none":
        f = (at_small - at_zero) / _SMALL
        if not f > 0:
            return []
        beta, limit = at_zero / f, (at_huge - at_zero) / f

    def single(value: float) -> float:
        return torch.tensor(value, dtype=torch.float32, device="cpu").item()

    constants = (single(beta), single(limit) if 0 < limit < _HUGE / 2 else None)
    found = [Activation(name, gate_layout, 1.0, *constants) for name in get_args(Function)]
    if _SMALL / 2 < f < _SMALL:
        alpha = math.log(f / (_SMALL - f)) / _SMALL
        found.append(Activation("silu", gate_layout, single(alpha), *constants))
    return found


def identify(
    function: Callable[[Tensor], Tensor], gate_layout: GateLayout, width: int
) -> Activation | None:
    """The activation that agrees with `function` on rows of I = `width`, if there is one."""
    sizes = torch.logspace(-6, 14, 41, base=2, device="cpu")
    values = torch.cat((-sizes, sizes))
    pairs = torch.cartesian_prod(values, values)
    rows = -(-len(pairs) // width)
    gate, up = pairs[torch.arange(rows * width, device="cpu") % len(pairs)].T.reshape(2, rows, -1)
    h = _join(gate, up, gate_layout).contiguous()

    expected, got = function(h.double()), torch.empty_like(gate)
    # What f32 rounding explains. The two forms of GELU differ by a hundred times as much.
    allowed = 2e-6 * (expected.abs() + (1 if gate_layout == "none" else 1 + up.abs()))
    for candidate in _candidates(function, gate_layout, width):
        _writers.act(candidate._asdict(), h=h, a=got)
        if ((got - expected).abs() <= allowed).all():
            return candidate
    return None
