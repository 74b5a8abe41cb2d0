"""The operations in plain torch, and a way to compare libmoe with them in float64."""

import torch
from torch.nn import functional

# The most that norm(got - expected) may be of norm(expected): a few roundings of each dtype.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCES)

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


def route(
    logits,
    top_k,
    *,
    score="softmax",
    renormalize=False,
    scale=1.0,
    bias=None,
    groups=1,
    keep_groups=None,
    group_score="max",
    ids=None,
):
    scores = SCORES[score](logits)
    if ids is None:
        keys = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
        worth = keys.topk(2 if group_score == "top2" else 1).values.sum(-1)
        rank = worth.argsort(descending=True, stable=True).argsort()
        keys = keys.masked_fill((rank >= (keep_groups or groups))[..., None], -torch.inf)
        ids = keys.flatten(1).argsort(descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids.long())
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


def activate(h, activation="silu", gate_layout="concatenated", alpha=1.0, beta=0.0, limit=None):
    function = {
        "silu": lambda g: g * torch.sigmoid(alpha * g),
        "gelu": functional.gelu,
        "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
        "relu": torch.relu,
        "relu2": lambda g: torch.relu(g) ** 2,
    }[activation]
    if gate_layout == "none":
        return function(h)
    gate, up = h.chunk(2, -1) if gate_layout == "concatenated" else (h[:, 0::2], h[:, 1::2])
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * (up + beta)


def experts(x, ids, weights, w1, w2, *, tokens=None, expert_map=None, b1=None, b2=None, **options):
    if tokens is None:
        tokens = torch.arange(len(x), device=x.device).repeat_interleave(ids.shape[1])
    ids = ids.flatten().long()
    if expert_map is not None:
        ids = functional.pad(expert_map, (0, 1), value=-1)[ids]
    nothing = [None] * len(w1)
    parameters = zip(
        w1, nothing if b1 is None else b1, w2, nothing if b2 is None else b2, strict=True
    )
    slots, rows = [], []
    for expert, (up, up_bias, down, down_bias) in enumerate(parameters):
        slots.append((ids == expert).nonzero()[:, 0])
        h = functional.linear(x[tokens[slots[-1]]], up, up_bias)
        rows.append(functional.linear(activate(h, **options), down, down_bias))
    slots, rows = torch.cat(slots), torch.cat(rows)
    if weights is not None:
        rows = rows * weights.flatten()[slots, None]
    return torch.zeros_like(x).index_add(0, tokens[slots], rows.to(x.dtype))


def layer(x, router, w1, w2, top_k, *, router_bias=None, **options):
    logits = functional.linear(x, router, router_bias)
    routing = {name: options.pop(name) for name in route.__kwdefaults__ if name in options}
    return experts(x, *route(logits, top_k, **routing), w1, w2, **options), logits


def normal(*shape, dtype=torch.float32, scale=1.0):
    return torch.randn(shape).mul_(scale).to(dtype).requires_grad_()


def layer_tensors(tokens=9, hidden=16, width=8, experts=4, *, gated=True, dtype=torch.float32):
    """x, router, w1 and w2 by name, scaled so that every intermediate is near 1."""
    return {
        "x": normal(tokens, hidden, dtype=dtype),
        "router": normal(experts, hidden, dtype=dtype, scale=hidden**-0.5),
        "w1": normal(experts, width * (1 + gated), hidden, dtype=dtype, scale=hidden**-0.5),
        "w2": normal(experts, hidden, width, dtype=dtype, scale=width**-0.5),
    }


def assert_near(got, expected, tolerance, name="result"):
    assert got.shape == expected.shape, name
    error, size = (got.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size, f"{name}: error {error:.3g} on a norm of {size:.3g}"


def compare(ours, theirs, arguments, dtype=torch.float32):
    """Checks the results of `ours`, and the gradient of each argument that takes one.

    `theirs` runs in float64. Both take the arguments by name, and return a tensor or a tuple of
    them; further results of `ours` are not checked.
    """
    leaves = [name for name, value in arguments.items() if getattr(value, "requires_grad", False)]
    exact = arguments | {
        name: value.detach().double().requires_grad_(value.requires_grad)
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    got, expected = (
        results if isinstance(results, tuple) else (results,)
        for results in (ours(**arguments), theirs(**exact))
    )
    got = got[: len(expected)]
    for result, answer in zip(got, expected, strict=True):
        assert_near(result, answer, TOLERANCES[dtype])
    if not leaves:
        return
    grads = [torch.randn_like(result) for result in got]
    gradients = torch.autograd.grad(got, [arguments[name] for name in leaves], grads)
    answers = torch.autograd.grad(expected, [exact[n] for n in leaves], [g.double() for g in grads])
    for name, gradient, answer in zip(leaves, gradients, answers, strict=True):
        assert_near(gradient, answer, TOLERANCES[dtype], f"gradient of {name}")
