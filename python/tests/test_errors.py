"""Bad input raises libmoe.Error, with a message that names the cause."""

import os
import subprocess
import sys

import pytest
import torch

import libmoe
import libmoe.torch as moe
from plain import layer_tensors


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.double(), r"layer: x is torch\.float64"),
        ("x", lambda x: x[None], "layer: x has rank 3"),
        ("x", lambda x: x[0, 0], "layer: x has rank 0"),
        ("x", lambda x: x[None, None], "layer: x has rank 4"),
        ("x", lambda x: x.T.contiguous().T, "layer: x .*stride"),
        ("x", lambda x: x.to_sparse(), "layer: x has layout torch.sparse_coo"),
        ("router", lambda _: None, "layer: router is required"),
        ("w1", lambda _: None, "layer: w1 is required"),
        ("router", lambda router: router[:, :8], "layer: router .*H"),
        ("w1", lambda w1: w1.half(), "w1 has dtype f16"),
        ("w1", lambda w1: w1.repeat(1, 1, 2)[..., ::2], "w1 .*stride"),
        ("w2", lambda w2: w2[..., :5], "W = 16, expected 10"),
        ("top_k", lambda _: 5, "top_k is 5, expected 1 to 4"),
        ("top_k", lambda _: -1, "top_k is -1"),
        ("score", lambda _: "softmin", "score is 'softmin': expected one of softmax, sigmoid"),
        ("scale", lambda _: 0.0, "scale is 0.0: it must not be zero"),
        ("scale", lambda _: 1e-60, "it must not be zero"),
        ("scale", lambda _: torch.tensor(2.0), "expected a Python number"),
        ("limit", lambda _: -1.0, "limit is -1"),
        ("kernel", lambda _: "fastest", 'no kernel "fastest"'),
        ("accumulate", lambda _: {"w3": None}, "accumulate names 'w3'"),
    ],
)
def test_bad_layer_argument(device, training, name, spoil, message):
    arguments = layer_tensors() | {"top_k": 2}
    with torch.set_grad_enabled(training), pytest.raises(libmoe.Error, match=message) as caught:
        moe.layer(**arguments | {name: spoil(arguments.get(name))})
    assert caught.value.status == libmoe.Status.INVALID


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["x", "w2"])
def test_tensors_on_two_devices(other, training, name):
    tensors = layer_tensors()
    with torch.set_grad_enabled(training), pytest.raises(libmoe.Error, match=f"is on {other}"):
        moe.layer(**tensors | {name: tensors[name].to(other)}, top_k=2)


def test_bad_plan_arguments(device):
    ids = torch.zeros(3, 2, dtype=torch.int64)
    with pytest.raises(libmoe.Error, match="align and capacity exclude each other"):
        moe.plan(ids, 4, align=8, capacity=2)
    with pytest.raises(libmoe.Error, match="tokens and token_count go together"):
        moe.plan(ids[0], 4, tokens=ids[0])
    with pytest.raises(libmoe.Error, match="ids has dtype f32"):
        moe.plan(ids.float(), 4)
    with pytest.raises(libmoe.Error, match="token_count is -3"):
        moe.plan(ids[0], 4, tokens=ids[0], token_count=-3)
    for function in (moe.gather, moe.combine):
        with pytest.raises(libmoe.Error, match=f"{function.__name__}: plan is a Tensor"):
            function(torch.zeros(3, 1), ids)


def test_a_module_refuses_bad_settings_when_it_is_made():
    with pytest.raises(libmoe.Error, match=r"no option renormalise; it has .*renormalize"):
        moe.MoE(16, 8, 4, 2, renormalise=True)
    with pytest.raises(libmoe.Error, match="no option bias; it has expert_biases"):
        moe.MoE(16, 8, 4, 2, bias=True)
    with pytest.raises(libmoe.Error, match=r"are \(16, 0, 4\), expected 1 or more"):
        moe.MoE(16, 0, 4, 2)


@pytest.mark.parametrize("training", [False, True])
def test_a_routing_is_not_taken_in_two_ways(device, training):
    x, router, w1, w2 = layer_tensors().values()
    ids, weights, plan = moe.route_and_plan(x @ router.T, 2)
    with torch.set_grad_enabled(training):
        for routing in (ids, plan):
            with pytest.raises(libmoe.Error, match="with offsets, pass ids=None"):
                moe.experts(x, routing, weights, w1, w2, offsets=plan.offsets)
        with pytest.raises(libmoe.Error, match=r"\[18, 16\], but the plan has 9 tokens"):
            moe.matmul(moe.gather(x, plan), w1, plan)


def test_a_lazy_view_is_not_taken_for_its_memory(device):
    z, plan = torch.randn(2, 1, dtype=torch.complex64), moe.plan(torch.tensor([[1], [0]]), 2)
    for stored, lazy in ((z, z.conj()), (z.imag, z.conj().imag)):
        assert torch.equal(moe.gather(stored, plan), stored.flip(0))
        with pytest.raises(libmoe.Error, match="src is a lazy view"):
            moe.gather(lazy, plan)


def test_bad_balancing_arguments():
    with pytest.raises(libmoe.Error, match="score is 'sigmod'"):
        moe.load_balancing_loss(torch.randn(6, 4), torch.ones(4), "sigmod")
    with pytest.raises(libmoe.Error, match="each of all E experts"):
        moe.load_balancing_loss(torch.randn(6, 4), torch.ones(1))


def test_a_message_uses_the_callers_names(device):
    x, router, w1, w2 = layer_tensors().values()
    with pytest.raises(libmoe.Error, match="experts: offsets has dtype i64, expected i32"):
        moe.experts(x, None, None, w1, w2, offsets=torch.arange(5))
    with pytest.raises(RuntimeError, match=r"argument 'x'.*list"):
        moe.layer(x.tolist(), router, w1, w2, 2)


def test_an_id_out_of_range_is_reported_once(device):
    def wild():
        moe.plan(torch.tensor([[0, 9]]), 4)
        moe.synchronize(device)

    with pytest.raises(libmoe.Error, match="out of range") as caught:
        wild()
    assert caught.value.status == libmoe.Status.INDEX_FAULT
    assert moe.plan(torch.tensor([[0, 3]]), 4).counts.tolist() == [1, 0, 0, 1]


def test_a_missing_library_says_what_to_do(tmp_path):
    environment = os.environ | {
        "MOE_LIBRARY": str(tmp_path / "libmoe.so"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", "import libmoe"]
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert f"ImportError: {tmp_path}/libmoe.so" in stderr
    assert "set MOE_LIBRARY" in stderr
