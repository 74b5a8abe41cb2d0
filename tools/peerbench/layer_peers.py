"""The whole layer in other libraries. Each adapter gives the settings that are worth trying."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .layer import Forward, Layer, route
from .trial import Peer

# Liger's own lists take minutes a shape to compile. These keep their largest tiles.
LIGER_TILES = (
    {"BLOCK_N": 128, "BLOCK_K": 64},
    {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32},
    {"BLOCK_H": 512, "BLOCK_K": 2},
)

# vLLM's tilings, beside its own choice: N, K, warps and stages, for few and for many rows.
VLLM_FEW_ROWS = ((64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 4), (32, 256, 4, 3))
VLLM_MANY_ROWS = ((128, 64, 4, 4), (256, 64, 8, 4), (128, 128, 8, 3))


def swiglu(h: Tensor) -> Tensor:
    g, u = h.chunk(2, -1)
    return functional.silu(g) * u


def routed(layer: Layer, experts: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Forward]:
    """Puts PyTorch's router before a library that has none."""

    def forward(x: Tensor) -> Tensor:
        ids, weights = route(x, layer.router, layer.shape.top_k)
        return experts(x, ids, weights.to(x.dtype))

    return [forward]


def sonicmoe(module: ModuleType, layer: Layer) -> list[Forward]:
    # The device is already warm, and QuACK would warm it for 0.2 s before each of six searches.
    vars(importlib.import_module("quack.autotuner"))["_gpu_warmup"] = lambda: None

    def forward(x: Tensor) -> Any:
        return module.moe_TC_softmax_topk_layer(
            x,
            layer.router,
            layer.w1.permute(1, 2, 0),
            None,
            layer.w2.permute(1, 2, 0),
            None,
            layer.shape.top_k,
            0,
            is_inference_mode_enabled=not x.requires_grad,
        )[0]

    return [forward]


def transformers(module: ModuleType, layer: Layer) -> list[Forward]:
    experts = SimpleNamespace(
        num_experts=layer.shape.experts,
        gate_up_proj=layer.w1,
        down_proj=layer.w2,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        _apply_gate=swiglu,
    )
    return routed(layer, partial(module.grouped_mm_experts_forward, experts))


class Reorder(torch.autograd.Function):
    """rows[order], whose gradient is a gather too, where autograd's own would add atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0][ctx.saved_tensors[0]], None, None


reorder: Callable[[Tensor, Tensor, Tensor], Tensor] = Reorder.apply


def grouped_layer(x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, top_k: int) -> Tensor:
    ids, weights = route(x, router, top_k)
    experts, slots = ids.flatten().int().sort()
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    numbers = torch.arange(len(w1), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    grouped = reorder(x.repeat_interleave(top_k, 0), slots, rows)
    y: Tensor = torch._grouped_mm(swiglu(torch._grouped_mm(grouped, w1.mT, ends)), w2.mT, ends)
    y = reorder(y, rows, slots).unflatten(0, ids.shape)
    return (y * weights[..., None]).sum(1).to(x.dtype)


@cache
def compiled_layer() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(grouped_layer, fullgraph=True, dynamic=False)


def compiled(_: ModuleType, layer: Layer) -> list[Forward]:
    return [lambda x: compiled_layer()(x, layer.router, layer.w1, layer.w2, layer.shape.top_k)]


def scattermoe(module: ModuleType, layer: Layer) -> list[Forward]:
    def experts(x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        plan = module.flatten_sort_count(ids, num_experts=layer.shape.experts)
        h = module.parallel_linear(x, layer.w1.mT, layer.shape.top_k, *plan, grouped_out=True)
        return module.parallel_linear(
            swiglu(h), layer.w2.mT, 1, *plan, gates=weights, grouped_in=True
        )

    return routed(layer, experts)


def liger(module: ModuleType, layer: Layer) -> list[Forward]:
    for kernel in vars(module).values():
        if type(kernel).__name__ == "Autotuner":
            large = [c for c in kernel.configs if c.kwargs in LIGER_TILES]
            kernel.configs = [c for c in large if c.num_stages == 4] or large
    apply = module.LigerFusedMoEFunction.apply
    return routed(layer, lambda x, ids, weights: apply(x, layer.w1, layer.w2, ids.int(), weights))


def vllm(module: ModuleType, layer: Layer) -> list[Forward]:
    def forward(config: dict[str, int] | None, x: Tensor) -> Any:
        logits = functional.linear(x, layer.router)
        weights, ids, _ = module.fused_topk(x, logits, layer.shape.top_k, True)
        with module.override_config(config):
            return module.fused_experts(x, layer.w1, layer.w2, weights, ids)

    rows = layer.shape.slots / layer.shape.experts
    tile_rows = next((size for size in (16, 32, 64) if 1.2 * rows <= size), 128)
    configs = [
        {
            "BLOCK_SIZE_M": tile_rows,
            "BLOCK_SIZE_N": columns,
            "BLOCK_SIZE_K": depth,
            "GROUP_SIZE_M": 8 if rows > tile_rows else 1,
            "num_warps": warps,
            "num_stages": stages,
        }
        for columns, depth, warps, stages in (VLLM_FEW_ROWS if tile_rows < 64 else VLLM_MANY_ROWS)
    ]
    return [partial(forward, config) for config in (None, *configs)]


def matmul_ogs(module: ModuleType, layer: Layer) -> list[Forward]:
    routing = importlib.import_module("triton_kernels.routing").routing
    function = importlib.import_module("triton_kernels.swiglu").swiglu_fn
    specs = module.FnSpecs("swiglu", function, ("alpha", "limit"))
    activation = module.FusedActivation(specs, (1.0, None), 2)

    def forward(x: Tensor) -> Any:
        plan, gather, scatter = routing(functional.linear(x, layer.router), layer.shape.top_k)
        a = module.matmul_ogs(x, layer.w1.mT, None, plan, gather, fused_activation=activation)
        return module.matmul_ogs(
            a, layer.w2.mT, None, plan, scatter_indx=scatter, gammas=plan.gate_scal
        )

    return [forward]


SONICMOE = partial(
    Peer, "SonicMoE", "sonicmoe", sonicmoe, "sonic-moe", prefers={"gate": "interleaved"}
)

TRAINING = (
    SONICMOE(),
    Peer("compiled grouped_mm", "torch._dynamo", compiled, "torch"),
    Peer("ScatterMoE", "scattermoe", scattermoe, "scattermoe", graph=False),
    Peer(
        "Liger",
        "liger_kernel.ops.fused_moe",
        liger,
        "liger-kernel",
        graph=False,
        note="with a shortened autotuning list",
    ),
    Peer("transformers", "transformers.integrations.moe", transformers, "transformers"),
)

INFERENCE = (
    Peer(
        "vLLM",
        "vllm.model_executor.layers.fused_moe",
        vllm,
        "vllm",
        note="Triton experts, best of 4 or 5 tilings, with its top-k and alignment kernels",
    ),
    # Its SwiGLU is gpt-oss's, which adds 1 to the up half.
    Peer(
        "matmul_ogs",
        "triton_kernels.matmul_ogs",
        matmul_ogs,
        "triton-kernels",
        prefers={"gate": "interleaved", "beta": 1.0},
    ),
    # Its tiles have at least 128 rows.
    SONICMOE(min_tokens=512),
)
