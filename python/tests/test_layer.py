"""`layer` and `experts` against plain torch in float64."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import libmoe.torch as moe
import plain
from plain import DTYPES, TOLERANCES, assert_near, compare, layer_tensors, normal


def expert_tensors(**sizes):
    tensors = layer_tensors(**sizes)
    tokens, experts = len(tensors["x"]), len(tensors.pop("router"))
    return tensors | {"ids": torch.randint(experts, (tokens, 3)), "weights": normal(tokens, 3)}


def biases(tensors):
    w1, w2 = tensors["w1"], tensors["w2"]
    return {
        "b1": normal(*w1.shape[:2], dtype=w1.dtype),
        "b2": normal(*w2.shape[:2], dtype=w2.dtype),
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(9, 16, 8, 4), (1, 64, 64, 8), (33, 5, 7, 3)], ids=str)
def test_layer(device, dtype, shape):
    tensors = layer_tensors(*shape, dtype=dtype)
    frozen = {name: tensor.detach() for name, tensor in tensors.items()}
    for arguments in (tensors, frozen):
        compare(moe.layer, plain.layer, arguments | {"top_k": 2}, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 2048, 768, 32), (61, 2880, 360, 16), (4099, 768, 256, 64)], ids=str
)
def test_layer_at_model_widths(dtype, shape):
    with torch.device("cuda"):
        tensors = layer_tensors(*shape, dtype=dtype) | {"top_k": 4, "renormalize": True}
        compare(moe.layer, plain.layer, tensors, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": True},
        {"score": "sigmoid", "scale": 2.5},
        {"score": "sqrt_softplus"},
        {"groups": 4, "keep_groups": 1},
        {"groups": 4, "keep_groups": 2, "group_score": "top2", "score": "sigmoid"},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu"},
        {"activation": "relu2", "gate_layout": "none"},
        {"gate_layout": "interleaved", "alpha": 1.702, "beta": 1.0, "limit": 0.5},
    ],
    ids=str,
)
def test_layer_options(device, options):
    tensors = layer_tensors(20, experts=12, gated=options.get("gate_layout") != "none")
    compare(moe.layer, plain.layer, tensors | options | {"top_k": 3})


@pytest.mark.parametrize("name", ["router_bias", "bias", "ids", "b1", "b2", "expert_map"])
def test_layer_optional_tensors(device, name):
    tensors = layer_tensors()
    optional = biases(tensors) | {
        "router_bias": normal(4),
        "bias": torch.randn(4),
        "ids": torch.randint(4, (9, 2)),
        "expert_map": torch.tensor([1, -1, -1, 0]),
    }
    if name == "expert_map":
        tensors |= {n: tensors[n][:2].detach().requires_grad_() for n in ("w1", "w2")}
    compare(moe.layer, plain.layer, tensors | {"top_k": 2, name: optional[name]})


@pytest.mark.parametrize("training", [False, True])
def test_layer_counts(device, training):
    with torch.set_grad_enabled(training):
        _, logits, counts = moe.layer(**layer_tensors(), top_k=2)
    assert counts.tolist() == logits.topk(2).indices.flatten().bincount(minlength=4).tolist()


def test_layer_with_a_loss_on_the_logits_alone(device):
    tensors = layer_tensors()
    moe.layer(**tensors, top_k=2)[1].sum().backward()
    assert_near(tensors["x"].grad, tensors["router"].sum(0).expand(9, -1), 1e-5)
    assert_near(tensors["router"].grad, tensors["x"].sum(0).expand(4, -1), 1e-5)
    assert tensors["w1"].grad is None


def test_layer_without_tokens(device):
    tensors = layer_tensors(0)
    out, logits, counts = moe.layer(**tensors, top_k=2)
    out.sum().backward()
    assert (out.shape, logits.shape, counts.tolist()) == ((0, 16), (0, 4), [0] * 4)
    assert not any(tensor.grad.any() for tensor in tensors.values())


@pytest.mark.parametrize("name", ["x", "router", "router_bias", "w1", "b1", "w2", "b2"])
def test_each_gradient_on_its_own(device, name):
    tensors = layer_tensors() | {"router_bias": normal(4)}
    tensors = {n: t.requires_grad_(n == name) for n, t in (tensors | biases(tensors)).items()}
    compare(lambda **a: moe.layer(**a)[0], lambda **a: plain.layer(**a)[0], tensors | {"top_k": 2})


class Recorder(TorchDispatchMode):
    """Lists the calls that do more than allocate or make a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.calls.append((op.name(), dict(zip((a.name for a in op._schema.arguments), args))))  # noqa: B905
        return op(*args, **(kwargs or {}))


def test_training_is_one_call_each_way_and_skips_frozen_weights(device):
    x, router, w1, w2 = layer_tensors().values()
    stored = w1.detach().mT.contiguous().requires_grad_()
    dout = torch.randn_like(x)
    with Recorder() as recorder:
        moe.layer(x, router, stored.mT, w2.detach(), 2)[0].backward(dout)
    (forward, _), (backward, arguments) = recorder.calls
    assert (forward, backward) == ("libmoe::layer", "libmoe::layer_grad_into")
    assert arguments["dw2"] is None
    assert arguments["dlogits"] is None
    assert arguments["dw1"].data_ptr() == stored.grad.data_ptr()


def test_backward_keeps_only_x_h_and_the_routing(device):
    tensors = layer_tensors(10, 16, 12)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        moe.layer(**tensors, top_k=2)
    kept = [t for t in saved if t.is_floating_point() and not any(t is u for u in tensors.values())]
    assert sorted(t.shape for t in kept) == [(10, 2), (10, 4), (20, 24)]  # weights, logits, h


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("transposed", "gate_layout"),
    list(itertools.product([False, True], ["concatenated", "interleaved"])),
)
def test_experts_in_each_weight_layout(device, dtype, transposed, gate_layout):
    tensors = expert_tensors(dtype=dtype)
    if transposed:
        tensors |= {
            n: tensors[n].detach().mT.contiguous().mT.requires_grad_() for n in ("w1", "w2")
        }
    compare(
        moe.experts, plain.experts, tensors | biases(tensors) | {"gate_layout": gate_layout}, dtype
    )


def test_experts_skip_unrouted_slots(device):
    tensors = expert_tensors()
    tensors["ids"][::2, 0], tensors["ids"][1::3, 2] = -1, 4
    tensors["weights"].detach()[::2, 0] = torch.nan
    compare(moe.experts, plain.experts, tensors)


def test_experts_without_weights(device):
    compare(moe.experts, plain.experts, expert_tensors() | {"weights": None})


def test_experts_on_ragged_routing(device):
    ragged = {"tokens": torch.tensor([0, 0, 0, 2, 5, 5, 8]), "ids": torch.randint(4, (7,))}
    compare(moe.experts, plain.experts, expert_tensors() | ragged | {"weights": normal(7)})


@pytest.mark.parametrize("align", [None, 8])
def test_experts_on_a_plan(device, align):
    def planned(ids, **tensors):
        return moe.experts(ids=moe.plan(ids, 4, align=align), **tensors)

    tensors = expert_tensors()
    compare(planned, plain.experts, tensors | biases(tensors))


@pytest.mark.parametrize("weighted", [False, True])
def test_experts_on_grouped_rows(device, weighted):
    def grouped(ids, **tensors):
        return moe.experts(ids=None, offsets=torch.tensor([0, 3, 3, 7, 8]).int(), **tensors)

    ids = torch.tensor([0, 0, 0, 2, 2, 2, 2, 3, -1])[:, None]
    weights = normal(9) if weighted else None
    compare(grouped, plain.experts, expert_tensors() | {"ids": ids, "weights": weights})


def test_gradients_accumulate_into_f32_buffers(device):
    tensors = layer_tensors(dtype=torch.bfloat16)
    dout = torch.randn_like(tensors["x"])
    once = torch.autograd.grad(moe.layer(**tensors, top_k=2)[0], list(tensors.values()), dout)
    once = dict(zip(tensors, once, strict=True))

    main = {name: torch.ones(tensors[name].shape) for name in ("w1", "w2")}
    outs = [moe.layer(**tensors, top_k=2, accumulate=main)[0] for _ in range(2)]
    for out in outs:
        out.backward(dout)
    for name, tensor in tensors.items():
        assert (tensor.grad is None) == (name in main)
        total = main[name] - 1 if name in main else tensor.grad
        assert_near(total, 2 * once[name], TOLERANCES[torch.bfloat16], name)


def test_strided_tokens_and_an_expanded_gradient(device):
    wide, tensors = normal(9, 40), layer_tensors()
    gradients = [
        torch.autograd.grad(moe.layer(**tensors | {"x": x}, top_k=2)[0].sum(), wide)[0]
        for x in (wide[:, 1:17], wide[:, 1:17].contiguous())
    ]
    assert gradients[1].any()
    assert_near(*gradients, 1e-5)


def test_a_pinned_kernel_gives_the_same_layer(device):
    def pinned(**tensors):
        return moe.layer(**tensors, kernel="recipe")

    compare(pinned, plain.layer, layer_tensors() | {"top_k": 2})


@pytest.mark.parametrize(("renormalize", "kept"), [(True, False), (False, True)])
def test_a_renormalized_softmax_keeps_no_logits(device, renormalize, kept):
    out, logits, _ = moe.layer(**layer_tensors(), top_k=2, renormalize=renormalize)
    saved = [tensor.data_ptr() for tensor in out.grad_fn.saved_tensors if tensor is not None]
    assert (logits.data_ptr() in saved) == kept


def test_a_repeated_call_follows_each_change_of_its_tensors(device):
    """The calls differ in nothing that the first tensor's shape or the options show."""
    x, router, w1, w2 = (tensor.detach() for tensor in layer_tensors(width=8, hidden=16).values())
    bias, shifted = torch.randn(4, 16), torch.randn(x.numel() + 1)[1:].view_as(x)
    changes = [{}, {"b1": bias}, {"b2": bias}, {"w1": w1.mT}, {"x": shifted}]
    changes += [{"router": router[:3], "w1": w1[:3], "w2": w2[:3]}]
    for change in changes * 2:
        arguments = {"x": x, "router": router, "w1": w1, "w2": w2, "top_k": 2} | change
        compare(moe.layer, plain.layer, arguments)
