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
