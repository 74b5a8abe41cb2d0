"""The operations under the rest of PyTorch: opcheck, compile, autocast, checkpointing, threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import libmoe
import libmoe.torch as moe
import plain
from plain import TOLERANCES, assert_near, layer_tensors, normal


def whole(x, router, w1, w2, **options):
    out, logits, counts = moe.layer(x, router, w1, w2, 2, renormalize=True, **options)
    return out * moe.load_balancing_loss(logits, counts)


def from_experts(x, router, w1, w2):
    return moe.experts(x, *moe.route(moe.matmul(x, router), 2), w1, w2, limit=2.0)


def from_primitives(x, router, w1, w2):
    ids, weights, packed = moe.route_and_plan(x @ router.T, 2)
    padded = moe.plan(ids, len(w1), align=4)
    rows = moe.matmul(plain.activate(moe.matmul(x, w1, packed)), w2, packed.offsets)
    out = moe.combine(
        rows, packed, weights, add=moe.combine(moe.gather(x, padded, weights), padded)
    )
    return moe.sort_chunks(out, ids.new_tensor([2, 3]), ids.new_tensor([1, 0]))


PROGRAMS = [whole, from_experts, from_primitives]


def results(program, tensors):
    """The output and every gradient."""
    out = program(**tensors)
    return out, *torch.autograd.grad(out.square().sum(), list(tensors.values()))


def assert_same(got, expected, tolerance=0.0):
    for result, answer in zip(got, expected, strict=True):
        assert_near(result, answer, tolerance)


class Calls(TorchDispatchMode):
    """Keeps a copy of the arguments of one call of each libmoe operator."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "libmoe":
            self.arguments[op] = [a.clone() if torch.is_tensor(a) else a for a in args]
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("program", PROGRAMS)
def test_opcheck(device, program):
    with Calls() as calls:
        results(program, layer_tensors())
    assert calls.arguments
    for op, arguments in calls.arguments.items():
        for argument, declared in zip(arguments, op._schema.arguments, strict=True):
            if torch.is_tensor(argument) and declared.is_write:
                argument.zero_()  # opcheck compares inputs, and leftover bytes may be NaN
            elif torch.is_tensor(argument) and argument.is_floating_point() and op._schema.returns:
                argument.requires_grad_()
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_compiled_graph_serves_any_token_count(device, program):
    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    for tokens in (9, 14):
        tensors = layer_tensors(tokens)
        torch._dynamo.mark_dynamic(tensors["x"], 0)
        with torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile"):
            assert_same(results(compiled, tensors), results(program, tensors), 1e-6)


def test_inductor_trains_accumulates_and_infers(device):
    def program(x, router, w1, w2, main):
        return moe.layer(x, router, w1.mT, w2, 2, accumulate={"w2": main})[0]

    torch.compiler.reset()
    x, router, w1, w2 = layer_tensors().values()
    w1 = w1.detach().mT.contiguous().requires_grad_()
    runs = []
    for function in (program, torch.compile(program, fullgraph=True)):
        main = torch.ones(w2.shape)
        out = function(x, router, w1, w2, main)
        gradients = torch.autograd.grad(out, (x, router, w1), out.detach())
        with torch.no_grad():
            runs.append((out, *gradients, main, function(x, router, w1, w2, main)))
    assert_same(*runs)


def test_export(device):
    module, x = moe.MoE(16, 8, 4, 2), torch.randn(3, 5, 16)
    assert_same(torch.export.export(module, (x,)).module()(x), module(x))


def test_what_was_exported_for_inference_runs_with_gradients_enabled(device):
    module, x = moe.MoE(16, 8, 4, 2), torch.randn(5, 16)
    with torch.no_grad():
        exported = torch.export.export(module, (x,)).module()
    out, _ = exported(x)
    assert torch.equal(out, module(x)[0])
    with pytest.raises(libmoe.Error, match="layer: it was traced without gradients"):
        out.sum().backward()


def test_meta_tensors_give_shapes():
    with torch.device("meta"), torch.no_grad():
        assert [r.shape for r in moe.layer(**layer_tensors(), top_k=2)] == [(9, 16), (9, 4), (4,)]


@pytest.mark.parametrize("program", [whole, from_experts])
def test_autocast_is_a_cast_of_the_operands(device, program):
    def cast(**tensors):
        return program(**{name: tensor.bfloat16() for name, tensor in tensors.items()})

    tensors = layer_tensors()
    got = results(torch.autocast(device, torch.bfloat16)(program), tensors)
    assert [result.dtype for result in got] == [torch.bfloat16] + [torch.float32] * 4
    assert_same(got, results(cast, tensors), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing_gives_the_same_bits(device, program, kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.libmoe.layer.default, torch.ops.libmoe.experts.default]
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(kept)
    tensors = layer_tensors()
    out = checkpoint(program, *tensors.values(), **options)
    out.square().sum().backward()
    assert_same((out, *(tensor.grad for tensor in tensors.values())), results(program, tensors))


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_a_second_derivative_is_refused(device, program, loss):
    tensors = layer_tensors()
    x, out = tensors["x"], program(**tensors)
    (dx,) = torch.autograd.grad(loss(out), x, create_graph=True)
    assert torch.equal(dx, torch.autograd.grad(loss(out), x, retain_graph=True)[0])
    with pytest.raises(libmoe.Error, match="no second derivative"):
        (out.sum() + dx.square().sum()).backward()


@pytest.mark.parametrize("product", [functional.hvp, functional.jvp])
def test_what_rests_on_a_second_derivative_is_refused(product):
    x, *parameters = layer_tensors().values()
    with pytest.raises(libmoe.Error, match="no second derivative"):
        product(lambda x: moe.layer(x, *parameters, 2)[0].sum(), x, x)


def test_forward_mode_is_refused():
    x, *parameters = (tensor.detach() for tensor in layer_tensors().values())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        moe.layer(forward_ad.make_dual(x, x), *parameters, 2)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.functionalize])
def test_a_function_transform_is_refused(transform):
    x, *parameters = (tensor.detach() for tensor in layer_tensors().values())
    with pytest.raises(libmoe.Error, match=r"layer: torch\.func"):
        transform(lambda x: moe.layer(x[0], *parameters, 2)[0].sum())(x[None, None])


def test_threads_share_one_cached_call():
    @torch.no_grad()
    def repeat(tensors):
        return [moe.layer(**tensors, top_k=2)[0] for _ in range(200)]

    problems = [layer_tensors() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for tensors, outs in zip(problems, pool.map(repeat, problems), strict=True):
            assert_same(outs, repeat(tensors))


@pytest.mark.parametrize("score", list(plain.SCORES))
def test_load_balancing_loss(score):
    logits, counts = normal(6, 4), torch.tensor([6, 3, 3, 0])
    scores = plain.SCORES[score](logits)
    shares = (scores / scores.sum(1, keepdim=True)).mean(0)
    expected = 2 * shares[0] + shares[1] + shares[2]
    assert_near(moe.load_balancing_loss(logits, counts, score), expected, 1e-6)
    assert_near(moe.load_balancing_loss(logits, torch.full((4,), 3), score), torch.ones(()), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("score", list(plain.SCORES))
def test_load_balancing_loss_sums_in_f32(device, score, dtype):
    logits = torch.zeros(140_001, 2, dtype=dtype)
    assert_near(moe.load_balancing_loss(logits, torch.tensor([3, 1]), score), torch.ones(()), 1e-6)


def test_module_is_the_layer_on_its_parameters(device):
    options = {"score": "sigmoid", "gate_layout": "none", "activation": "relu2"}
    extras = {"expert_biases": True, "router_bias": True, "selection_bias": True}
    module = moe.MoE(16, 8, 4, 2, **extras, **options)
    state = {name: torch.randn_like(tensor) for name, tensor in module.state_dict().items()}
    module.load_state_dict(state)
    x = torch.randn(2, 5, 16)
    expected, _ = plain.layer(x.flatten(0, 1), top_k=2, **state, **options)
    assert_near(copy.deepcopy(module)(x)[0], expected.view_as(x), 1e-5)


def test_the_selection_bias_keeps_its_precision(device):
    module = moe.MoE(8, 8, 4, 2, selection_bias=True, device="cpu")
    module.bias += 1 + 2**-10
    module.to(device, torch.bfloat16)
    assert (module.w1.dtype, module.bias.device.type) == (torch.bfloat16, device)
    assert module.state_dict()["bias"].tolist() == [1 + 2**-10] * 4


def test_module_learns_and_balances(device):
    module = moe.MoE(8, 8, 4, 2, router_bias=True, renormalize=True)
    module.router_bias.detach()[:2] = 2.0
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    x = torch.randn(32, 8)
    history = []
    for _ in range(80):
        out, imbalance = module(x)
        error = (out - x.roll(1, 1)).square().mean()
        optimizer.zero_grad()
        (error + imbalance).backward()
        optimizer.step()
        history.append((error.item(), imbalance.item()))
    assert history[-1][0] < 0.1 * history[0][0]
    assert history[-1][1] < 1.1 < 1.5 < history[0][1]
