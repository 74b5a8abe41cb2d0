"""An MoE layer whose experts are spread over a `torch.distributed` process group."""

import copy
import ctypes
import itertools
import struct
import weakref
from array import array
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch
from torch import Tensor, distributed, nn

from libmoe import _cluster
from libmoe._cluster import place
from libmoe._library import Error, failure
from libmoe.torch import _options
from libmoe.torch._first_order import Gradients, first_order
from libmoe.torch._group import Cluster, cluster_of
from libmoe.torch._launch import view_of
from libmoe.torch._module import MoE, SelectionBias, load_balancing_loss
from libmoe.torch._operators import needs_grad
from libmoe.torch._tensors import autocast, dense_rows, floats, indices, size, widened

__all__ = ["ParallelMoE", "place"]

_DEFAULTS = {
    "score": "softmax",
    "renormalize": False,
    "scale": 1.0,
    "groups": 1,
    "keep_groups": None,
    "group_score": "max",
    "activation": "silu",
    "gate_layout": "concatenated",
    "alpha": 1.0,
    "beta": 0.0,
    "limit": None,
}
_OPERANDS = ("x", "router", "router_bias", "w1", "b1", "w2", "b2")


class _Layer:
    """Everything about a call but its tensors."""

    def __init__(
        self, cluster: Cluster, placement: Sequence[int], chunks: int, options: Mapping[str, Any]
    ) -> None:
        names = tuple(f"{_options.ROUTING} {_options.ACTIVATION}".split())
        if unknown := options.keys() - names:
            raise Error(f"ParallelMoE has no option {', '.join(sorted(unknown))}")
        values = _DEFAULTS | dict(options) | {"replay": False}
        self.cluster = cluster
        self._placement = array("i", placement)
        self._options = struct.pack(
            "=iqQ", chunks, len(placement), self._placement.buffer_info()[0]
        )
        self._options += _options.pack(
            "ParallelMoE", names, tuple([values[name] for name in names])
        )

    def _views(self, tensors: Mapping[str, Tensor | None]) -> dict[str, bytes]:
        views = {}
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if tensor.device != self.cluster.device:
                raise Error(f"{name} is on {tensor.device}, but router is on {self.cluster.device}")
            views[name] = view_of(name, tensor)
        return views

    def args(self, tensors: Mapping[str, Tensor | None]) -> bytes:
        return _cluster.pack(self._options, _cluster.ARGS, self._views(tensors))

    def grad_args(self, tensors: Mapping[str, Tensor | None]) -> bytes:
        return _cluster.pack(bytes(4), _cluster.GRAD_ARGS, self._views(tensors))

    def stream(self) -> c_void_p:
        device = self.cluster.device
        return c_void_p(
            torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        )


# A pass lives as long as the storage of a small tensor, its ticket. Autograd saves the ticket, and
# so frees the pass after backward, and recomputes it under checkpointing.
_passes: dict[int, tuple[c_void_p, Cluster]] = {}
_numbers = itertools.count()


def _ticket(kept: c_void_p, cluster: Cluster) -> Tensor:
    number = next(_numbers)
    memory = (ctypes.c_int64 * 1)(number)
    _passes[number] = kept, cluster
    weakref.finalize(memory, lambda: _cluster.free_pass(_passes.pop(number)[0])).atexit = False
    return torch.frombuffer(memory, dtype=torch.int64)


class _Parallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, train: bool, bias: Tensor | None, *operands: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, router = operands[:2]
        with layer.cluster.or_refuse():
            out = x.new_empty(x.shape)
            logits, counts = floats(x, size(x, 0), size(router, 0)), indices(x, size(router, 0))
            tensors = dict(zip(_OPERANDS, operands, strict=True), bias=bias, logits=logits)
            args = layer.args(tensors | {"out": out, "counts": counts})
        kept = c_void_p()
        if status := _cluster.forward(
            layer.cluster.handle, args, layer.stream(), byref(kept) if train else None
        ):
            raise failure(status)
        ctx.mark_non_differentiable(counts)
        if train:
            # The bias is not saved: it may change before backward, which never reads it.
            ctx.layer, ctx.bias = layer, bias
            ctx.save_for_backward(_ticket(kept, layer.cluster), logits, *operands)
        return out, logits, counts

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> Gradients:
        layer: _Layer = ctx.layer
        (ticket, logits, *operands), (dout, dlogits, _) = saved, grads
        with layer.cluster.or_refuse():
            if int(ticket) not in _passes:
                raise Error("ParallelMoE: a hook has moved the saved tensors, and freed the pass")
            tensors = dict(zip(_OPERANDS, operands, strict=True))
            gradients = {
                f"d{name}": torch.empty_like(tensors[name]) if wanted else None
                for name, wanted in zip(_OPERANDS, ctx.needs_input_grad[3:], strict=True)
            }
            given = {"dout": dense_rows(dout), "dlogits": dense_rows(dlogits)}
            args = layer.args(tensors | {"bias": ctx.bias, "logits": logits})
            grad_args = layer.grad_args(gradients | given)
        kept = _passes[int(ticket)][0]
        if status := _cluster.backward(layer.cluster.handle, args, grad_args, layer.stream(), kept):
            raise failure(status)
        return None, None, None, *gradients.values()


_run: Any = _Parallel.apply


class ParallelMoE(SelectionBias):
    """An `MoE` with only this rank's experts. It returns (out, this rank's load-balancing loss).

    Every rank of the group calls it, and later its backward, in the same order, each with its own
    tokens or none. The router is replicated: sum its gradient over the group, as for any such
    weight. The experts' gradients already cover every rank's tokens. A call waits for the device,
    so `torch.compile` leaves it out of its graphs, and a CUDA graph cannot capture it.

    Args:
        whole: the layer to take the router and this rank's experts from, the same on every rank.
            If it is on the meta device, so is this, until `to_empty` and `load_state_dict`.
        placement: each expert's rank in the group. The default is equal runs; see `place`.
        group: the default is all processes. Rows go from device to device if it has NCCL, and
            otherwise through the host.
        chunks: the other ranks' tokens arrive in up to this many chunks; 0 chooses.

    Attributes:
        local_experts: the ids of the experts in `w1`, `w2`, `b1` and `b2`.
        counts: this rank's slots for each of the E experts in the latest call.
    """

    router: Tensor

    def __init__(
        self,
        whole: MoE,
        placement: Sequence[int] | None = None,
        *,
        group: distributed.ProcessGroup | None = None,
        chunks: int = 0,
    ) -> None:
        super().__init__()
        experts = len(whole.router)
        rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
        if placement is None:
            placement = [expert * ranks // experts for expert in range(experts)]
        self.placement = [int(home) for home in placement]
        if len(placement) != experts:
            raise Error(f"placement has {len(placement)} entries, expected E = {experts}")
        self.local_experts = [e for e, home in enumerate(self.placement) if home == rank]
        self.group, self.chunks = group, chunks
        self.options: dict[str, Any] = whole.options | {"top_k": whole.top_k}
        self.counts: Tensor | None = None
        for name in _OPERANDS[1:]:
            parameter = getattr(whole, name)
            if parameter is not None:
                rows = list(range(experts)) if name.startswith("router") else self.local_experts
                parameter = nn.Parameter(parameter.detach()[rows], parameter.requires_grad)
            self.register_parameter(name, parameter)
        self.register_buffer("bias", copy.deepcopy(whole.bias))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        group = self.group or distributed.distributed_c10d._get_default_group()
        cluster = cluster_of(group, self.router.device)
        with cluster.or_refuse():
            layer = _Layer(cluster, self.placement, self.chunks, self.options)
            tokens = dense_rows(x.reshape(-1, x.shape[-1]))
            operands = autocast((tokens, *(getattr(self, name) for name in _OPERANDS[1:])))
        out, logits, counts = _run(layer, needs_grad(operands), widened(self.bias), *operands)
        self.counts = counts
        loss = load_balancing_loss(logits, counts, self.options.get("score", "softmax"))
        return out.view(x.shape), loss

    def extra_repr(self) -> str:
        return f"{len(self.local_experts)} of {len(self.placement)} experts, {self.options}"
