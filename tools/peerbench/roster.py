"""Who is timed on which operation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import layer_peers, ours
from . import movement_peers as adapters
from .cases import Case
from .results import COMPAT, LIBMOE, YARDSTICK
from .trial import Peer

Adapter = Callable[..., Any]

libmoe = partial(Peer, LIBMOE, "libmoe.torch", package="libmoe")
sonicmoe = partial(Peer, "SonicMoE", "sonicmoe.functional", package="sonic-moe")


def compat(module: str, adapter: Adapter) -> Peer:
    return Peer(COMPAT, f"libmoe.compat.{module}", adapter, "libmoe")


def vllm(adapter: Adapter) -> Peer:
    return Peer("vLLM", "vllm._custom_ops", lambda _, o: adapter(torch.ops._moe_C, o), "vllm")


def megablocks(function: str, graph: bool = True) -> tuple[Peer, Peer]:
    adapter = partial(adapters.megablocks, function)
    return (
        Peer(COMPAT, "libmoe.compat.megablocks", adapter, "libmoe", graph),
        Peer("MegaBlocks", "megablocks.backend.kernels", adapter, "megablocks", graph),
    )


ROSTER: dict[str, tuple[Peer, ...]] = {
    "train": (
        libmoe(ours.whole_layer),
        *layer_peers.TRAINING,
        Peer(YARDSTICK, "torch", list, "torch", note="equal groups; no routing, gate or combine"),
    ),
    "infer": (libmoe(ours.whole_layer), *layer_peers.INFERENCE),
    "route": (
        libmoe(ours.route),
        compat("flag_gems", adapters.topk_softmax),
        Peer("FlagGems", "flag_gems.fused.topk_softmax", adapters.topk_softmax, "flag-gems"),
        Peer("vLLM", "vllm._custom_ops", adapters.topk_softmax, "vllm"),
        sonicmoe(adapters.sonic_route),
    ),
    "plan": (
        libmoe(ours.plan),
        compat("vllm", adapters.vllm_plan),
        sonicmoe(adapters.sonic_plan),
        vllm(adapters.vllm_plan),
    ),
    "route_and_plan": (
        libmoe(ours.route_and_plan),
        sonicmoe(adapters.sonic_route_and_plan),
        vllm(adapters.vllm_route_and_plan),
    ),
    "gather": (libmoe(ours.gather), *megablocks("gather")),
    # The size of its result is read back from the device.
    "padded_gather": (libmoe(ours.gather), *megablocks("padded_gather", graph=False)),
    "binned_gather": (libmoe(ours.gather), *megablocks("binned_gather")),
    "plan_and_gather": (
        libmoe(ours.plan_and_gather),
        compat("vllm", adapters.vllm_permute),
        vllm(adapters.vllm_permute),
    ),
    "combine": (
        libmoe(ours.combine),
        *megablocks("scatter"),
        sonicmoe(adapters.sonic_combine),
        vllm(adapters.vllm_unpermute),
    ),
    "binned_combine": (libmoe(ours.combine), *megablocks("binned_scatter")),
    "combine_wgrad": (libmoe(ours.combine_wgrad), *megablocks("scatter_wgrad")),
    "chunk_sort": (
        libmoe(ours.chunk_sort),
        compat("transformer_engine", adapters.sort_chunks),
        Peer(
            "Transformer Engine",
            "transformer_engine.pytorch.triton.permutation",
            adapters.sort_chunks,
            "transformer-engine",
        ),
    ),
}

NAMES = sorted({peer.name for peers in ROSTER.values() for peer in peers})


def entrants(case: Case) -> list[Peer]:
    if case.suite == "options":
        return [libmoe(ours.whole_layer)]
    return [peer for peer in ROSTER[case.operation] if case.shape.tokens >= peer.min_tokens]
