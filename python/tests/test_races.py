"""Calls repeated until a rare race would show, as a hang or as other bits."""

import pytest
import torch

import libmoe.torch as moe
from plain import layer_tensors

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def assert_repeats(call, times):
    first, differ = call(), torch.tensor(False)
    for _ in range(times):
        for again, wanted in zip(call(), first, strict=True):
            differ |= (again != wanted).any()
    assert not differ


@pytest.mark.parametrize("grouped", [False, True])
def test_a_product_of_short_tiles(device, grouped):
    """Such tiles are posted as soon as the slowest warp has let go of the last."""
    x, w = torch.randn(56287, 93).bfloat16(), torch.randn(1, 93, 2320).bfloat16().mT
    offsets = torch.tensor([0, len(x)], dtype=torch.int32) if grouped else None
    assert_repeats(lambda: [moe.matmul(x, w, offsets)], 1500)


@pytest.mark.parametrize("hidden", [104, 209, 328, 451, 696])
@pytest.mark.parametrize("width", [29, 48, 53, 69, 88, 117, 137])
def test_the_gradient_of_long_narrow_experts(device, hidden, width):
    """Only this many rows get the widest tiles and keep their stages full. The sums are exact."""
    tokens, experts, top_k = 120000, 11, 4
    ids = torch.rand(tokens, experts).topk(top_k).indices
    x = torch.randint(-1, 2, (tokens, hidden)).bfloat16()
    g = torch.randint(-1, 2, (tokens * top_k, width)).bfloat16()
    w = torch.zeros(experts, width, hidden, dtype=torch.bfloat16, requires_grad=True)
    out = moe.matmul(x, w, moe.plan(ids, experts))

    chosen = [(ids == expert).any(1) for expert in range(experts)]
    groups = g.float().split([int(mask.sum()) for mask in chosen])
    sums = [rows.T @ x[mask].float() for rows, mask in zip(groups, chosen, strict=True)]
    assert torch.equal(
        torch.autograd.grad(out, w, g, retain_graph=True)[0], torch.stack(sums).bfloat16()
    )
    assert_repeats(lambda: torch.autograd.grad(out, w, g, retain_graph=True), 50)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("hidden", "width"), [(35, 1061), (200, 64), (323, 599), (1023, 620), (1024, 621), (2563, 203)]
)
def test_many_experts_with_unaligned_weights(device, hidden, width, transposed):
    """Each block has several tiles, whose stages it refills while it shifts. The sums are exact."""
    tokens, experts, top_k = 6000, 200, 5
    ids = torch.rand(tokens, experts).topk(top_k).indices
    x = torch.randint(-1, 2, (tokens, hidden)).bfloat16()
    w = torch.randint(-1, 2, (experts, width, hidden)).bfloat16()
    w = w.mT.contiguous().mT if transposed else w
    plan = moe.plan(ids, experts)

    sums = [x[(ids == expert).any(1)].float() @ w[expert].float().T for expert in range(experts)]
    assert torch.equal(moe.matmul(x, w, plan), torch.cat(sums).bfloat16())
    assert_repeats(lambda: [moe.matmul(x, w, plan)], 100)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts", "top_k"),
    [
        (60000, 768, 40, 3, 2),
        (9000, 64, 1024, 16, 2),
        (1328, 88, 112, 1010, 8),
        (7830, 116, 207, 25, 13),
        (5, 6760, 352, 7, 3),
        (64, 512, 256, 32, 4),
        (3000, 16, 16, 9000, 40),
    ],
)
def test_a_layer_and_its_gradients(device, tokens, hidden, width, experts, top_k, dtype):
    tensors = list(layer_tensors(tokens, hidden, width, experts, dtype=dtype).values())
    dout = torch.randn_like(tensors[0])

    def step():
        with torch.no_grad():
            served = moe.layer(*tensors, top_k)[0]
        out = moe.layer(*tensors, top_k)[0]
        return [served, out.detach(), *torch.autograd.grad(out, tensors, dout)]

    assert_repeats(step, 300)
