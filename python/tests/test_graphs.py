"""CUDA graphs, streams and threads."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import libmoe.torch as moe
import plain
from libmoe import _library
from libmoe.compat import megablocks, transformer_engine, vllm
from plain import TOLERANCES, assert_near, layer_tensors
from test_compat_layer import sonic_layer
from test_compat_rows import chunks, megablocks_sort, topk_softmax, vllm_permute

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

SIZES = {"hidden": 512, "width": 256, "experts": 16, "dtype": torch.bfloat16}
TOP_K = 4


def frozen_layer(tokens):
    return [tensor.detach() for tensor in layer_tensors(tokens, **SIZES).values()]


def capture(function, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


def replay_with_changing_ids():
    with torch.device("cuda"):
        x, _, w1, w2 = frozen_layer(5)
        inputs = (x, torch.zeros(5, TOP_K, dtype=torch.int64), torch.rand(5, TOP_K), w1, w2)
        graph, out = capture(lambda: moe.experts(*inputs))
        for _ in range(3):
            inputs[1].random_(-1, len(w1))
            before = [tensor.clone() for tensor in inputs]
            graph.replay()
            exact = [t.double() if t.is_floating_point() else t for t in inputs]
            assert_near(out, plain.experts(*exact), TOLERANCES[torch.bfloat16])
            assert all(map(torch.equal, inputs, before))


def test_capture_as_the_very_first_call(device):
    script = "import test_graphs; test_graphs.replay_with_changing_ids()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("tokens", [1, 300])
def test_replay_after_a_larger_call(device, tokens):
    x, *parameters = frozen_layer(tokens)
    graph, results = capture(lambda: moe.layer(x, *parameters, TOP_K))
    moe.layer(*frozen_layer(4096), TOP_K)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, results, moe.layer(x, *parameters, TOP_K)))


def test_a_training_step_replays(device):
    leaves = list(layer_tensors(300, **SIZES).values())

    def step():
        out = moe.layer(*leaves, TOP_K)[0]
        return torch.autograd.grad(out, leaves, out.detach())

    graph, gradients = capture(step)
    leaves[0].detach().normal_()
    graph.replay()
    assert all(map(torch.equal, gradients, step()))


@pytest.mark.parametrize("tokens", [1, 300])
def test_input_written_late_on_a_side_stream(device, tokens):
    x, *parameters = frozen_layer(tokens)
    expected, late = moe.layer(x, *parameters, TOP_K), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = moe.layer(late.copy_(x), *parameters, TOP_K)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("tokens", [1, 300])
def test_two_threads_on_two_streams(device, tokens):
    def repeat(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = torch.stack([moe.layer(*tensors, TOP_K)[0] for _ in range(200)])
            moe.synchronize("cuda")
        return outs

    problems = [frozen_layer(tokens) for _ in range(2)]
    expected = [moe.layer(*tensors, TOP_K)[0] for tensors in problems]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        for outs, out in zip(pool.map(repeat, problems), expected, strict=True):
            assert (outs == out).all()


def test_a_first_eager_call_while_another_thread_captures(device):
    x, *parameters = frozen_layer(2000)
    expected, stream = moe.layer(x, *parameters, TOP_K)[0], torch.cuda.Stream()
    with torch.cuda.stream(stream):  # Fill its pools, as torch may not allocate beside a capture.
        [torch.empty(size, dtype=torch.uint8) for size in (1 << 19, 1 << 28)]

    def on_the_side():
        with torch.cuda.stream(stream):
            return moe.layer(x, *parameters, TOP_K)[0]

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        captured = moe.layer(x, *parameters, TOP_K)[0]
        eager = pool.submit(on_the_side).result()
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(eager, expected)
    assert torch.equal(captured, expected)


def test_a_device_opens_and_closes_while_another_thread_captures(device):
    def open_and_close():
        _library.c_api.moe_close(ctypes.c_void_p(_library.open_device.__wrapped__("cuda")))

    count, graph = torch.zeros(1), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        count.add_(1)
        pool.submit(open_and_close).result()
        count.add_(1)
        graph.capture_end()
    graph.replay()
    assert count.item() == 2


def test_tensors_on_a_gpu_that_is_not_the_current_one(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = frozen_layer(300)
    out = moe.layer(*(tensor.to("cuda:1") for tensor in tensors), TOP_K)[0]
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    assert_near(out.to("cuda:0"), moe.layer(*tensors, TOP_K)[0], TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("token_counts", [(1, 1), (8, 64), (2, 700)], ids=str)
def test_ten_thousand_replays_with_changing_routing_on_two_streams(device, token_counts):
    """Each graph steps through a pool of inputs by itself, and counts its exact answers."""
    pool, replays = 37, 5000

    def lane(tokens):
        _, *parameters = frozen_layer(tokens)
        inputs = torch.randn(pool, tokens, SIZES["hidden"]).bfloat16()
        answers = torch.stack([moe.layer(x, *parameters, TOP_K)[0] for x in inputs])
        exact = plain.layer(inputs[0].double(), *(p.double() for p in parameters), TOP_K)[0]
        assert_near(answers[0], exact, TOLERANCES[torch.bfloat16])
        right = torch.zeros(1, dtype=torch.int64)

        def step():
            turn = right % pool
            out = moe.layer(inputs[turn][0], *parameters, TOP_K)[0]
            right.add_((out == answers[turn]).all())

        stream = torch.cuda.Stream()
        return stream, capture(step, stream)[0], right, step  # step keeps the tensors alive

    lanes = [lane(tokens) for tokens in token_counts]
    torch.cuda.synchronize()
    for _ in range(replays):
        for stream, graph, *_ in lanes:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [int(right) for _, _, right, _ in lanes] == [replays, replays]


def test_the_adapters_replay_with_other_routing(device):
    def routing():
        ids = torch.randint(16, (64, TOP_K), dtype=torch.int32)
        sort = megablocks_sort(ids.numel(), 16)
        return [ids, *sort, *chunks(64, 7)[:2], torch.randn(64, 512).bfloat16()]

    ids, indices, bin_ids, bins, padded_bins, sizes, order, x = inputs = routing()
    _, *parameters = frozen_layer(1)
    weights, rows = torch.rand(64, TOP_K), torch.randn(16 * 128, 512).bfloat16()
    expert_map = torch.arange(16, dtype=torch.int32).sub(8).clamp(min=-1)

    def adapters():
        binned = megablocks.binned_gather(x, indices, None, bins, 12, TOP_K)
        permuted, offsets, inverse, source = vllm_permute(x, ids, expert_map, 16, 8)
        unpermuted, shuffled = torch.empty_like(x), torch.empty_like(x)
        vllm.moe_unpermute(permuted, weights, inverse, offsets, TOP_K, unpermuted)
        vllm.shuffle_rows(x, indices, shuffled)
        return [
            megablocks.gather(x, indices, bin_ids, weights, bins, TOP_K),
            megablocks.padded_scatter(rows, indices, bin_ids, weights, bins, padded_bins, TOP_K),
            megablocks.binned_scatter_wgrad(binned, x, indices, bins, TOP_K),
            *(source, unpermuted, shuffled),
            transformer_engine.moe_sort_chunks_by_index(x, sizes, order),
            *topk_softmax(x, TOP_K, True),
            *sonic_layer(x, *parameters, TOP_K),
        ]

    adapters()  # cuBLAS, which makes SonicMoE's logits, cannot start up inside a capture
    graph, results = capture(adapters)
    for tensor, fresh in zip(inputs, routing(), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert all(map(torch.equal, results, adapters()))
