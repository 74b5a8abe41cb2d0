"""`experts_implementation="libmoe"` against transformers' own "eager"."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from libmoe.transformers import _activation
from plain import TOLERANCES, assert_near
from tiny_models import architectures, experts_of, tiny_model

QWEN3 = ("qwen3_moe", "Qwen3MoeForCausalLM")
GPT_OSS = ("gpt_oss", "GptOssForCausalLM")


def assert_like_eager(model, run, tolerance=1e-4):
    """Compares the result of `run`, and the gradient of every parameter."""
    runs = []
    for implementation in ("eager", "libmoe"):
        model.set_experts_implementation(implementation)
        assert {e.config._experts_implementation for e in experts_of(model)} == {implementation}
        model.zero_grad()
        out = run()
        torch.manual_seed(1)
        out.backward(torch.randn_like(out))
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        runs.append(gradients | {"logits": out})
    expected, got = runs
    assert got.keys() == expected.keys()
    assert all(parameter.grad.any() for parameter in experts_of(model)[0].parameters())
    for name in got:
        assert_near(got[name], expected[name], tolerance, name)


@pytest.mark.parametrize(("architecture", "class_name"), list(architectures()))
def test_every_architecture(device, architecture, class_name):
    model = tiny_model(architecture, class_name)
    embeddings = torch.randn(2, 7, 32)
    tokens = torch.randint(1, 64, (2, 7))
    talks = "Talker" in class_name  # it has no vocabulary of its own
    inputs = {"inputs_embeds": embeddings} if talks else {"input_ids": tokens}
    assert_like_eager(model, lambda: model(**inputs, use_cache=False)[0])
    assert all(map(_activation, experts_of(model))), "a gate is not fused"


def test_the_constants_of_a_gate_are_measured():
    experts = experts_of(tiny_model(*GPT_OSS))[0]
    assert _activation(experts) == ("silu", "interleaved", pytest.approx(1.702), 1.0, 7.0)


@pytest.mark.parametrize(
    "gate",
    [
        lambda gate, up: gate.tanh() * up,
        lambda gate, up: torch.nn.functional.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0),
        lambda gate, up: torch.nn.functional.silu(up) * gate,
        lambda gate, up: (gate @ torch.eye(16)) * up,
    ],
    ids=["tanh", "clamped afterwards", "swapped", "f32 only"],
)
def test_a_gate_that_libmoe_lacks_runs_between_the_products(device, gate):
    model, tokens = tiny_model(*GPT_OSS), torch.randint(64, (2, 7))
    for experts in experts_of(model):
        experts._apply_gate = lambda h: gate(h[..., 0::2], h[..., 1::2])
    assert_like_eager(model, lambda: model(tokens).logits)
    assert not any(map(_activation, experts_of(model)))


def test_a_gate_with_parameters_learns(device):
    model, tokens = tiny_model(*QWEN3, hidden_act="prelu"), torch.randint(64, (2, 7))
    assert_like_eager(model, lambda: model(tokens).logits)


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_with_f32_tokens_and_expert_parallel_ids(device, weight_dtype):
    model = tiny_model(*QWEN3)
    experts = experts_of(model)[0]
    x, weights = torch.randn(7, 32), torch.rand(7, 2)
    ids = torch.tensor([[0, 4], [1, 2], [4, 4], [3, 0], [2, 4], [1, 3], [0, 2]])
    expected = experts(x, ids.clamp(max=3), weights * (ids < 4))
    model.to(weight_dtype).set_experts_implementation("libmoe")
    with torch.autocast(device, torch.bfloat16):
        got = experts(x, ids, weights)
    assert got.dtype == torch.float32
    assert_near(got, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize(
    ("architecture", "warm", "fused"),
    [(QWEN3, False, True), (GPT_OSS, False, False), (GPT_OSS, True, True)],
)
def test_layers_compile_with_their_own_gates(device, architecture, warm, fused):
    model, graphs = tiny_model(*architecture, num_hidden_layers=3), []
    inputs = (torch.randn(7, 32), torch.rand(7, 4).topk(2).indices, torch.rand(7, 2))
    for index, experts in enumerate(experts_of(model)):
        experts.limit = 0.5 + index
    model.set_experts_implementation("eager")
    answers = [experts(*inputs) for experts in experts_of(model)]

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    model.set_experts_implementation("libmoe")
    for experts, expected in zip(experts_of(model), answers, strict=True):
        if warm:
            experts(*inputs)
        assert_near(
            torch.compile(experts, fullgraph=True, backend=backend)(*inputs), expected, 1e-5
        )
    assert all(("libmoe.experts" in code) == fused for code in graphs)
    assert len(graphs) == 1 or architecture == GPT_OSS


def assert_generates_like_eager(model, tokens, count):
    assert experts_of(model)[0].config._experts_implementation == "libmoe"
    got = model.generate(tokens, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    model.set_experts_implementation("eager")
    expected = model.generate(tokens, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    assert got.tolist() == expected.tolist()


def test_a_saved_model_loads_and_generates(device, tmp_path):
    tiny_model(*QWEN3).save_pretrained(tmp_path)
    with torch.device("cpu"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="libmoe")
    assert_generates_like_eager(model.to(device), torch.randint(1, 64, (2, 5)), 8)


@pytest.mark.download
def test_a_pretrained_model_generates_the_same_text():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        name, experts_implementation="libmoe", dtype=torch.float32
    )
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    assert_generates_like_eager(model.to(device), prompt.input_ids.to(device), 20)
