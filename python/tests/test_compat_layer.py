"""The adapters for SonicMoE against a plain layer."""

import pytest
import torch
from torch.nn.functional import linear

import plain
from libmoe.compat import sonicmoe
from plain import TOLERANCES, assert_near, compare, layer_tensors, normal
from shapes import on_devices

SONIC_ACTIVATIONS = {
    "swiglu": {"activation": "silu"},
    "geglu": {"activation": "gelu_tanh"},
    "reglu": {"activation": "relu"},
    "relu_sq": {"activation": "relu2", "gate_layout": "none"},
    "relu": {"activation": "relu", "gate_layout": "none"},
    "gelu": {"activation": "gelu_tanh", "gate_layout": "none"},
    "silu": {"activation": "silu", "gate_layout": "none"},
}


def sonic_layer(x, router, w1, w2, top_k, b1=None, b2=None, **options):
    w1, w2 = w1.permute(1, 2, 0), w2.permute(1, 2, 0)
    return sonicmoe.moe_TC_softmax_topk_layer(x, router, w1, b1, w2, b2, top_k, 0, **options)


# T, H, I, E, K. The last has an h of more than 2^31 elements.
SONIC_LAYERS = [
    (8192, 768, 256, 128, 8),
    (8192, 768, 512, 64, 4),
    (8192, 768, 1024, 32, 2),
    (8192, 1536, 256, 128, 8),
    (8192, 1536, 512, 64, 4),
    (8192, 1536, 1024, 32, 2),
    (8192, 4096, 256, 256, 16),
    (8192, 4096, 512, 128, 8),
    (8192, 4096, 1024, 64, 4),
    (8192, 4096, 512, 256, 16),
    (8192, 4096, 1024, 128, 8),
    (8192, 4096, 2048, 64, 4),
    (270336, 512, 512, 128, 8),
]
# T, E, K, at which SonicMoE tests its plans alone.
SONIC_PLANS = [
    *((1, 8, 2), (10, 8, 2), (32, 64, 2), (50, 384, 3), (64, 8, 2), (64, 16, 4), (128, 32, 1)),
    *((236, 16, 4), (256, 32, 4), (512, 64, 4), (1000, 96, 7), (1024, 128, 8), (2048, 512, 10)),
    *((8192, 32, 2), (8192, 64, 4), (8192, 128, 8), (8192, 256, 16), (32768, 128, 8)),
]


def expect_layer_by_expert(tensors, ids, out, dout, gradients):
    """Checks a layer's result and gradients in float64, with one expert in memory at a time."""
    x, router = (tensors[name].detach().double().requires_grad_() for name in ("x", "router"))
    weights = (x @ router.T).gather(1, ids).softmax(1).flatten()
    answer, dx, dweights = map(torch.zeros_like, (x, x, weights))
    names = [name for name in ("w1", "b1", "w2", "b2") if name in tensors]
    norms = {name: [] for name in names}  # of each expert's error and answer
    counts = ids.flatten().bincount(minlength=len(router)).tolist()
    for expert, slots in enumerate(ids.flatten().argsort().split(counts)):
        tokens = slots // ids.shape[1]
        own = {"x": x[tokens], "weights": weights[slots]} | {n: tensors[n][expert] for n in names}
        own = {name: tensor.detach().double().requires_grad_() for name, tensor in own.items()}
        a = plain.activate(linear(own["x"], own["w1"], own.get("b1")), gate_layout="interleaved")
        rows = linear(a, own["w2"], own.get("b2")) * own["weights"][:, None]
        rows.backward(dout[tokens].double())
        answer.index_add_(0, tokens, rows.detach())
        dx.index_add_(0, tokens, own["x"].grad)
        dweights[slots] = own["weights"].grad
        for name in names:
            norms[name] += (gradients[name][expert] - own[name].grad).norm(), own[name].grad.norm()

    weights.backward(dweights)
    tolerance = TOLERANCES[out.dtype]
    assert_near(out, answer, tolerance)
    assert_near(gradients["x"], dx + x.grad, tolerance, "gradient of x")
    assert_near(gradients["router"], router.grad, tolerance, "gradient of router")
    for name in names:
        error, size = torch.stack(norms[name]).view(-1, 2).norm(dim=0)
        assert error <= tolerance * size, f"gradient of {name}"


@pytest.fixture
def _gives_memory_back():
    """Other processes of a parallel run need it."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("_gives_memory_back")
@pytest.mark.parametrize("biases", [False, True])
@on_devices("shape", [(9, 16, 8, 4, 2)], SONIC_LAYERS)
def test_sonicmoe_layer(device, shape, biases):
    *sizes, experts, top_k = shape
    tensors = layer_tensors(*sizes, experts, dtype=torch.bfloat16)
    for bias, weight in (("b1", "w1"), ("b2", "w2")) if biases else ():
        tensors[bias] = normal(*tensors[weight].shape[:2], dtype=torch.bfloat16)
    rounded = linear(tensors["x"], tensors["router"])
    ids = rounded.argsort(descending=True, stable=True)[:, :top_k]

    inferred, logits, counts = sonic_layer(**tensors, top_k=top_k, is_inference_mode_enabled=True)
    assert not inferred.requires_grad
    assert (logits.dtype, counts.dtype) == (torch.bfloat16, torch.int32)
    assert torch.equal(logits, rounded)
    assert torch.equal(counts, ids.flatten().bincount(minlength=experts))

    out = sonic_layer(**tensors, top_k=top_k)[0]
    assert_near(inferred, out, TOLERANCES[out.dtype])
    dout = torch.randn_like(out)
    gradients = torch.autograd.grad(out, list(tensors.values()), dout)
    torch.cuda.empty_cache()
    expect_layer_by_expert(tensors, ids, out, dout, dict(zip(tensors, gradients, strict=True)))


@on_devices("shape", [(7, 5, 2)], SONIC_PLANS)
def test_sonicmoe_sends_each_token_to_its_experts(device, shape):
    """Expert e multiplies a positive token by e + 1, so a sum shows which experts took part."""
    tokens, experts, top_k = shape
    x, router, factors = torch.rand(tokens, 8), torch.randn(experts, 8), torch.arange(experts) + 1.0
    w1, w2 = torch.eye(8).repeat(experts, 1, 1), torch.eye(8) * factors[:, None, None]
    out, logits, counts = sonic_layer(x, router, w1, w2, top_k, activation_type="relu")
    ids, weights = plain.route(logits.double(), top_k, renormalize=True)
    assert torch.equal(counts, ids.flatten().bincount(minlength=experts))
    assert_near(out, x * (weights * factors[ids]).sum(1, keepdim=True), TOLERANCES[x.dtype])

    scores = torch.rand(tokens, experts) * (torch.rand(tokens, experts) < top_k / experts)
    slots = scores[scores > 0], *(column.int() for column in scores.nonzero().T)
    parameters = w1.permute(1, 2, 0), None, w2.permute(1, 2, 0), None
    out, counts = sonicmoe.moe_general_routing_inputs(x, *slots, *parameters, experts, 0, "relu")
    assert torch.equal(counts, (scores > 0).sum(0))
    assert_near(out, x * (scores.double() * factors).sum(1, keepdim=True), TOLERANCES[x.dtype])


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("activation", list(sonicmoe.ActivationType))
def test_sonicmoe_options(device, activation, norm):
    theirs = {"activation_type": activation, "is_softmax_over_topk": False, "norm_topk_probs": norm}
    ours = SONIC_ACTIVATIONS[activation.value] | {"renormalize": norm}
    compare(
        lambda **tensors: sonic_layer(**tensors, **theirs, concat_layout=True),
        lambda **tensors: plain.layer(**tensors, **ours),
        layer_tensors(gated="gate_layout" not in ours) | {"top_k": 2},
    )


def test_sonicmoe_compiles(device):
    tensors = layer_tensors() | {"top_k": 2}
    compiled = torch.compile(sonic_layer, fullgraph=True, backend="aot_eager")
    options = {"renormalize": True, "gate_layout": "interleaved"}
    compare(compiled, lambda **arguments: plain.layer(**arguments, **options), tensors)


@on_devices("shape", [(9, 16, 8, 4)], [(8192, 768, 256, 32)])
def test_sonicmoe_general_routing(device, shape):
    tensors = layer_tensors(*shape, dtype=torch.bfloat16)
    experts = len(tensors.pop("router"))
    chosen = torch.rand(shape[0], experts) < 0.2
    chosen[0], chosen[1] = True, False
    tokens, ids = (column.int() for column in chosen.nonzero().T)

    def general(x, weights, w1, w2):
        w1, w2 = w1.permute(1, 2, 0), w2.permute(1, 2, 0)
        out, counts = sonicmoe.moe_general_routing_inputs(
            x, weights, tokens, ids, w1, None, w2, None, experts, 0, sonicmoe.ActivationType.SWIGLU
        )
        assert torch.equal(counts, chosen.sum(0))
        return out

    def expected(**arguments):
        return plain.experts(**arguments, ids=ids, tokens=tokens, gate_layout="interleaved")

    weights = normal(len(ids), dtype=torch.bfloat16)
    compare(general, expected, tensors | {"weights": weights}, torch.bfloat16)
