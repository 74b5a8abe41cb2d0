"""Mixture-of-Experts operations on PyTorch tensors.

A token (T) is an input row, a slot (S) is one token-expert pair, and a row (R) is a position in
expert order. H is the hidden size, I the expert width, E the number of experts, L the number of
those that are local, and K the experts per token.

Every function runs on the tensors' device and its current stream, and never waits for it. A bad
argument raises `libmoe.Error`.
"""

from libmoe.torch._launch import synchronize
from libmoe.torch._layer import experts, layer
from libmoe.torch._matmul import matmul
from libmoe.torch._module import MoE, load_balancing_loss
from libmoe.torch._plan import Plan, plan
from libmoe.torch._route import route, route_and_plan
from libmoe.torch._rows import combine, gather, sort_chunks

__all__ = [
    "MoE",
    "Plan",
    "combine",
    "experts",
    "gather",
    "layer",
    "load_balancing_loss",
    "matmul",
    "plan",
    "route",
    "route_and_plan",
    "sort_chunks",
    "synchronize",
]
