"""The whole layer: its inputs, its right answer, and the trials for training and inference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .cases import Case, Options, Shape
from .trial import Step, Trial

# An H100's limits, from which the inference floors follow.
BYTES_PER_SECOND = 3.0e12
FLOPS = 700e12

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda g: functional.relu(g).square(),
}


@dataclass
class Layer:
    """w1 is [L,W,H] and w2 is [L,H,I], however they lie in memory."""

    shape: Shape
    options: Options
    router: Tensor
    w1: Tensor
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    expert_map: Tensor | None
    accumulators: list[Tensor] = field(default_factory=list)  # f32, for w1 and w2

    @property
    def parameters(self) -> list[Tensor]:
        return [p for p in (self.router, self.w1, self.w2, self.b1, self.b2) if p is not None]


# Computes the layer's output for some tokens.
Forward = Callable[[Tensor], Tensor]
# A peer's adapter, with its module bound: gives a Forward for each setting worth trying.
Adapter = Callable[[Layer], Sequence[Forward]]


def make_layer(case: Case, device: torch.device) -> Layer:
    _, hidden, width, experts, _ = case.shape
    options = case.options
    dtype = getattr(torch, options.dtype)
    kept = torch.arange(0, experts, options.local_stride or 1, device=device)
    expert_map = torch.full((experts,), -1, dtype=torch.int32, device=device)
    expert_map[kept] = torch.arange(len(kept), dtype=torch.int32, device=device).flip(0)

    def normal(*size: int, deviation: float) -> Tensor:
        return torch.empty(len(kept), *size, dtype=dtype, device=device).normal_(std=deviation)

    def weight(outputs: int, inputs: int) -> Tensor:
        if options.transposed:
            return normal(inputs, outputs, deviation=inputs**-0.5).mT
        return normal(outputs, inputs, deviation=inputs**-0.5)

    # Cosines with random signs: dense, and orthonormal, so that make_tokens can set each logit.
    angles = torch.outer(torch.arange(1.0, experts + 1), torch.arange(0.5, hidden)).to(device)
    signs = torch.randn(hidden, device=device).sign()
    router = (angles * (math.pi / hidden)).cos() * signs * math.sqrt(2 / hidden)
    up = width if options.gate == "none" else 2 * width
    return Layer(
        case.shape,
        options,
        router.to(dtype),
        weight(up, hidden),
        weight(hidden, width),
        normal(up, deviation=0.5) if options.biases else None,
        normal(hidden, deviation=0.5) if options.biases else None,
        expert_map if options.local_stride else None,
    )


def draw_ids(case: Case, tokens: int, device: torch.device) -> Tensor:
    """K distinct experts for each token, in the proportions of the case's loads."""
    experts, top_k = case.shape.experts, case.shape.top_k
    odds = torch.ones(experts, device=device)

    def draw(count: int) -> Tensor:
        delays = torch.empty(count, experts, device=device).exponential_()
        return (odds / delays).topk(top_k).indices

    if case.loads:
        # A token takes an expert only once, so the odds must be steeper than the loads.
        sample = 16384
        loads = torch.tensor(case.loads, dtype=torch.float32, device=device)
        wanted = loads * (sample * top_k / loads.sum())
        odds = loads.clone()
        for _ in range(20):
            taken = torch.zeros(sample, experts, device=device).scatter_(1, draw(sample), 1.0)
            odds *= wanted / taken.sum(0).clamp(min=1)
    return draw(tokens)


def make_tokens(layer: Layer, ids: Tensor) -> Tensor:
    """Normal tokens that the router sends to `ids`, by a margin that no rounding can close."""
    router = layer.router.detach()
    logits = torch.randn(len(ids), len(router), device=ids.device).clamp(max=1.0)
    logits.scatter_(1, ids, 1.25 + torch.rand(ids.shape, device=ids.device))
    x = torch.randn(len(ids), layer.shape.hidden, dtype=router.dtype, device=ids.device)
    return x.addmm_(logits.to(x.dtype) - x @ router.T, router)


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Ids, and f32 weights that sum to 1, in plain PyTorch."""
    logits, ids = functional.linear(x, router).topk(top_k)
    return ids, logits.softmax(-1, dtype=torch.float32)


def activate(h: Tensor, options: Options) -> Tensor:
    function = FUNCTIONS.get(options.function, lambda g: g * (options.alpha * g).sigmoid())
    if options.gate == "none":
        return function(h)
    g, u = (h[:, ::2], h[:, 1::2]) if options.gate == "interleaved" else h.chunk(2, -1)
    if options.limit:
        g, u = g.clamp(max=options.limit), u.clamp(-options.limit, options.limit)
    return function(g) * (u + options.beta)


def reference(layer: Layer, x: Tensor) -> Tensor:
    """The layer as a loop over the experts, with dense products in the layer's dtype."""
    ids, weights = route(x, layer.router, layer.shape.top_k)
    local = (ids if layer.expert_map is None else layer.expert_map[ids]).flatten()
    unrouted, *counts = (local + 1).bincount(minlength=len(layer.w1) + 1).tolist()
    slots = local.argsort()[unrouted:]
    tokens = slots // layer.shape.top_k

    def products(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        biases = [None] * len(weight) if bias is None else bias.unbind()
        return torch.cat([*map(functional.linear, rows.split(counts), weight.unbind(), biases)])

    h = products(x.float().index_select(0, tokens).to(x.dtype), layer.w1, layer.b1)
    y = products(activate(h.float(), layer.options).to(x.dtype), layer.w2, layer.b2)
    out = torch.zeros_like(x, dtype=torch.float32)
    return out.index_add(0, tokens, y * weights.flatten()[slots, None]).to(x.dtype)


def flops(layer: Layer, ids: Tensor) -> float:
    """Of the experts' forward products."""
    rows = ids.numel() if layer.expert_map is None else int((layer.expert_map[ids] >= 0).sum())
    return 2.0 * rows * (layer.w1[0].numel() + layer.w2[0].numel())


def train(case: Case, adapter: Adapter, device: torch.device) -> Trial:
    layer = make_layer(case, device)
    ids = draw_ids(case, case.shape.tokens, device)
    x = make_tokens(layer, ids)
    if case.options.function == "relu":
        # Its gradient jumps at 0. On these grids every order of summing gives h the same sign.
        x.mul_(2**6).round_().div_(2**6)
        layer.w1.mul_(2**13).round_().div_(2**13)
    dout = torch.randn_like(x)
    leaves = [leaf.requires_grad_() for leaf in (x, *layer.parameters)]
    if case.options.accumulate:
        layer.accumulators = [torch.zeros_like(w, dtype=torch.float32) for w in leaves[2:]]

    def steps(compute: Forward, accumulators: list[Tensor]) -> dict[str, Step]:
        pending: list[Tensor] = []

        def forward() -> list[Tensor]:
            pending.append(compute(x))
            return [pending[-1].detach()]

        def backward() -> list[Tensor]:
            gradients = torch.autograd.grad(pending.pop(), leaves, dout, allow_unused=True)
            return [*gradients[: len(leaves) - len(accumulators)], *accumulators]

        return {"forward": forward, "backward": backward}

    def expected() -> list[Tensor]:
        return [t for step in steps(partial(reference, layer), []).values() for t in step()]

    busiest = int(ids.flatten().bincount().max()) * case.shape.experts / ids.numel()
    return Trial(
        [steps(compute, layer.accumulators) for compute in adapter(layer)],
        expected,
        facts={"flops": flops(layer, ids), "busiest_over_mean": busiest, "x_bytes": x.nbytes},
        reset=lambda: [buffer.zero_() for buffer in layer.accumulators],
    )


def infer(case: Case, adapter: Adapter, device: torch.device) -> Trial:
    """Several batches take turns, so that each finds the weights of its experts cold."""
    tokens = case.shape.tokens
    calls = max(1, min(8, 2048 // tokens))
    layer = make_layer(case, device)
    ids = draw_ids(case, calls * tokens, device)
    x = make_tokens(layer, ids)
    batches = [batch.clone() for batch in x.split(tokens)]

    def steps(compute: Forward) -> dict[str, Step]:
        return {"call": torch.no_grad()(lambda: [compute(batch) for batch in batches])}

    used = sum(len(batch.unique()) for batch in ids.split(tokens)) / calls
    work = flops(layer, ids) / calls
    floor = max(used * (layer.w1[0].nbytes + layer.w2[0].nbytes) / BYTES_PER_SECOND, work / FLOPS)
    return Trial(
        [steps(compute) for compute in adapter(layer)],
        lambda: reference(layer, x).split(tokens),
        calls,
        {"flops": work, "floor_seconds": floor},
    )


def bare_products(case: Case, device: torch.device) -> Trial:
    """A yardstick, with nothing to check: the layer's six products as batches of equal groups."""
    layer = make_layer(case, device)
    w1, w2 = layer.w1, layer.w2
    rows = max(1, case.shape.slots // case.shape.experts)
    x, h, a = (
        torch.randn(len(w1), rows, columns, dtype=w1.dtype, device=device)
        for columns in (w1.shape[2], w1.shape[1], w2.shape[2])
    )

    def step(*pairs: tuple[Tensor, Tensor]) -> Step:
        def run() -> list[Tensor]:
            for left, right in pairs:
                torch.bmm(left, right)
            return []

        return run

    steps = {
        "forward": step((x, w1.mT), (a, w2.mT)),
        "backward": step((x, w2), (x.mT, a), (h, w1), (h.mT, x)),
    }
    return Trial([steps], list, facts={"flops": 2.0 * rows * (w1.numel() + w2.numel())})
