"""What backward keeps: it overwrites the saved h exactly when nothing can read it again."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import libmoe.torch as moe
from libmoe.torch._launch import Launcher
from plain import layer_tensors

H_SHAPE = (20, 24)


def layer(x, router, w1, w2):
    return moe.layer(x, router, w1, w2, 2)[0]


def experts(x, router, w1, w2):
    return moe.experts(x, *moe.route(x @ router.T, 2), w1, w2)


pytestmark = pytest.mark.parametrize("program", [layer, experts])


@pytest.fixture
def inputs(device):
    return list(layer_tensors(10, 16, 12).values())


def gradients(out, inputs, **options):
    return torch.autograd.grad(out, inputs, torch.ones_like(out), **options)


def only_h(tensors):
    (h,) = (tensor for tensor in tensors if tensor is not None and tensor.shape == H_SHAPE)
    return h


def assert_equal(got, expected):
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))


def test_only_the_last_backward_overwrites_h(program, inputs):
    out = program(*inputs)
    h = only_h(out.grad_fn.saved_tensors)
    before = h.clone()
    first = gradients(out, inputs, retain_graph=True)
    assert_equal(gradients(out, inputs, retain_graph=True), first)
    assert torch.equal(h, before)
    assert_equal(gradients(out, inputs), first)
    assert not torch.equal(h, before)


def test_a_hook_keeps_its_h(program, inputs):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        out = program(*inputs)
    before = only_h(kept).clone()
    gradients(out, inputs)
    assert torch.equal(only_h(kept), before)


def test_a_hook_on_h_alone_keeps_it(program, inputs):
    out = program(*inputs)
    h = only_h(out.grad_fn.saved_tensors)
    before = h.clone()
    place = [tensor is h for tensor in out.grad_fn.saved_tensors].index(True)
    out.grad_fn._raw_saved_tensors[place].register_hooks(lambda t: t, lambda t: t)
    gradients(out, inputs)
    assert torch.equal(h, before)


@pytest.mark.parametrize("kind", ["compiled", "checkpointed"])
def test_a_retained_graph_gives_the_same_gradients(program, inputs, kind):
    expected = gradients(program(*inputs), inputs)
    if kind == "compiled":
        torch.compiler.reset()
        out = torch.compile(program, fullgraph=True, backend="aot_eager")(*inputs)
    else:
        out = checkpoint(program, *inputs, use_reentrant=False)
    assert_equal(gradients(out, inputs, retain_graph=True), expected)
    assert_equal(gradients(out, inputs), expected)


def test_a_backward_that_failed_is_not_repeated_on_a_spent_h(program, inputs, monkeypatch):
    out, launch = program(*inputs), Launcher.launch

    def launch_and_fail(*arguments):
        launch(*arguments)
        raise RuntimeError("an index fault")

    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "launch", launch_and_fail)
        with pytest.raises(RuntimeError):
            gradients(out, inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(out, inputs)
