"""ParallelMoE on three processes, against the plain layer on all ranks' tokens.

Starting torch takes seconds, so one group of processes runs every scenario, and writes down
what each raised.
"""

import datetime
import gc
import os
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed, multiprocessing
from torch.utils.checkpoint import checkpoint

import libmoe
import plain
from libmoe.torch import MoE, _group
from libmoe.torch.parallel import ParallelMoE, place

RANKS = 3
HIDDEN, WIDTH, EXPERTS, TOP_K = 16, 8, 6, 3


def whole_layer(dtype=torch.float32, **options):
    torch.manual_seed(0)
    whole = MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, dtype=dtype, **options)
    for tensor in (whole.b1, whole.b2, whole.router_bias, whole.bias):
        if tensor is not None:
            torch.nn.init.normal_(tensor, std=0.2)
    return whole


def compare(whole, tokens, *, call=lambda layer, x: layer(x), **arguments):
    rank, dtype = distributed.get_rank(), whole.router.dtype
    layer = ParallelMoE(whole, **arguments)
    x, dout = (torch.randn(sum(tokens), HIDDEN).to(dtype) for _ in range(2))
    own_x = x.split(tokens)[rank].clone().requires_grad_()
    out, _ = call(layer, own_x)
    out.backward(dout.split(tokens)[rank])

    exact = {name: p.detach().double().requires_grad_() for name, p in whole.named_parameters()}
    x = x.double().requires_grad_()
    expected, _ = plain.layer(x, top_k=TOP_K, bias=whole.bias, **exact, **whole.options)
    expected.backward(dout.double())
    tolerance = plain.TOLERANCES[dtype]
    plain.assert_near(out, expected.split(tokens)[rank], tolerance, "out")
    plain.assert_near(own_x.grad, x.grad.split(tokens)[rank], tolerance, "dx")
    for name, parameter in layer.named_parameters():
        got, answer = parameter.grad.double(), exact[name].grad
        if name.startswith("router"):
            distributed.all_reduce(got)
        else:
            answer = answer[layer.local_experts]
        plain.assert_near(got, answer, tolerance, name)


def even_split():
    compare(whole_layer(), [5, 5, 5])


def a_rank_without_tokens_and_one_without_experts():
    compare(whole_layer(), [7, 0, 4], placement=[1, 0, 1, 1, 0, 1], chunks=2)


def in_bf16():
    compare(whole_layer(torch.bfloat16, expert_biases=True), [9, 3, 6])


def every_option():
    biases = {"expert_biases": True, "router_bias": True, "selection_bias": True}
    options = {"score": "sigmoid", "renormalize": True, "scale": 2.5, "limit": 1.0, "beta": 1.0}
    compare(whole_layer(**biases, **options, gate_layout="interleaved"), [9, 3, 6])


def checkpointing():
    compare(
        whole_layer(), [4, 2, 3], call=lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    )


def the_balancing_loss_reaches_the_router():
    whole = whole_layer()
    layer, x = ParallelMoE(whole), torch.randn(RANKS, 7, HIDDEN)[distributed.get_rank()]
    layer(x)[1].backward()
    whole(x)[1].backward()
    plain.assert_near(layer.router.grad, whole.router.grad, 1e-5)
    assert layer.counts.sum() == 7 * TOP_K


def inference_and_backward_leave_no_memory():
    layer, x = ParallelMoE(whole_layer()), torch.randn(2, 3, HIDDEN)
    with torch.no_grad():
        inferred, _ = layer(x)
    out, _ = layer(x)
    assert torch.equal(out, inferred)
    cluster = _group.cluster_of(distributed.group.WORLD, layer.router.device)
    assert cluster.blocks
    out.sum().backward()
    gc.collect()
    assert not cluster.blocks


def built_on_the_meta_device():
    layer, x = ParallelMoE(whole_layer()), torch.randn(4, HIDDEN)
    loaded = ParallelMoE(MoE(HIDDEN, WIDTH, EXPERTS, TOP_K, device="meta"))
    loaded.to_empty(device=x.device).load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x)[0], layer(x)[0])


def mistakes_raise_on_every_rank():
    layer, odd = ParallelMoE(whole_layer()), distributed.get_rank() == 1
    with pytest.raises(libmoe.Error, match=r"x is torch\.float64"):
        layer(torch.randn(2, HIDDEN, dtype=torch.float64 if odd else None))
    with pytest.raises(libmoe.Error, match=r"rank 1: .*H = 17"):
        layer(torch.randn(2, HIDDEN + odd))
    other = ParallelMoE(whole_layer(), [0, 1, 2, 0, 1, 2] if odd else None)
    with pytest.raises(libmoe.Error, match="disagree on the placement"):
        other(torch.randn(2, HIDDEN))
    even_split()


def a_second_derivative_is_refused():
    x = torch.randn(2, HIDDEN, requires_grad=True)
    (dx,) = torch.autograd.grad(ParallelMoE(whole_layer())(x)[0].sum(), x, create_graph=True)
    with pytest.raises(libmoe.Error, match="no second derivative"):
        dx.sum().backward()


def the_manual_runs():
    manual = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    (sample,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    names = {}
    exec(sample.replace("dist.init_process_group()", ""), names)
    assert names["layer"].w1.grad.isfinite().all()


def a_lost_rank_is_an_error():
    layer = ParallelMoE(whole_layer())
    if distributed.get_rank() != 1:
        with pytest.raises(libmoe.Error) as raised:
            layer(torch.randn(2, HIDDEN))
        assert raised.value.status == libmoe.Status.DEVICE_ERROR


SCENARIOS = [
    even_split,
    a_rank_without_tokens_and_one_without_experts,
    in_bf16,
    every_option,
    checkpointing,
    the_balancing_loss_reaches_the_router,
    inference_and_backward_leave_no_memory,
    built_on_the_meta_device,
    mistakes_raise_on_every_rank,
    a_second_derivative_is_refused,
    the_manual_runs,
    a_lost_rank_is_an_error,  # last: rank 1 ends without making the call
]


def run_rank(rank, folder, device, backend, scenarios):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # lets the ranks share one GPU
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group(backend, f"file://{folder}/store", patience, RANKS, rank)
    torch.set_default_device(device)
    for scenario in scenarios:
        try:
            scenario()
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{scenario.__name__}.{rank}").write_text(outcome)
        if outcome != "passed":
            break  # the ranks may be out of step now
    os._exit(0)


@pytest.mark.parametrize(
    ("device_name", "backend"),
    [
        ("cpu", "gloo"),
        pytest.param("cuda", "gloo", marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_scenarios(tmp_path, device_name, backend):
    # Under NCCL a lost rank is for torch's watchdog, which ends the process.
    scenarios = SCENARIOS if backend == "gloo" else SCENARIOS[:-1]
    multiprocessing.spawn(run_rank, (tmp_path, device_name, backend, scenarios), RANKS)
    for scenario in scenarios:
        outcomes = [(tmp_path / f"{scenario.__name__}.{rank}").read_text() for rank in range(RANKS)]
        assert set(outcomes) == {"passed"}, "\n".join(outcomes)


def test_place_gives_the_faster_rank_more():
    assert sorted(place([1] * 8, [3, 1])) == [0] * 6 + [1] * 2
    assert sorted(place([1] * 8, [3, 1], room=[5, 5])) == [0] * 5 + [1] * 3
    with pytest.raises(libmoe.Error, match="room for 4 of 8"):
        place([1] * 8, [3, 1], room=[2, 2])
