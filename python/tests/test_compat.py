"""Each adapter against a plain statement of what its namesake returns.

The CPU gets small shapes. The GPU gets those of each library's own test suite.
"""

import itertools

import pytest
import torch

import libmoe
import plain
from libmoe.compat import flag_gems, megablocks, sonicmoe, transformer_engine, vllm
from plain import DTYPES, TOLERANCES, assert_near, compare, layer_tensors, normal


def on_devices(name, small, upstream):
    """Parametrizes a test with the device and one more argument."""
    cases = [("cpu", value) for value in small]
    cases += [pytest.param("cuda", value, marks=pytest.mark.gpu) for value in (*small, *upstream)]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"], ids=str)


# ---- SonicMoE ----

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


@on_devices(
    "shape",
    [(9, 16, 8, 4, 2)],
    [
        (8192, 768, 256, 128, 8),
        (8192, 768, 512, 64, 4),
        (8192, 768, 1024, 32, 2),
        (8192, 1536, 256, 128, 8),
        (8192, 1536, 512, 64, 4),
        (8192, 1536, 1024, 32, 2),
        (8192, 4096, 256, 256, 16),
        (8192, 4096, 512, 128, 8),
        (8192, 4096, 1024, 64, 4),
    ],
)
def test_sonicmoe_layer(device, shape):
    *sizes, experts, top_k = shape
    tensors = layer_tensors(*sizes, experts, dtype=torch.bfloat16)
    for bias, weight in (("b1", "w1"), ("b2", "w2")):
        tensors[bias] = normal(*tensors[weight].shape[:2], dtype=torch.bfloat16)
    rounded = torch.nn.functional.linear(tensors["x"], tensors["router"])
    ids = rounded.argsort(descending=True, stable=True)[:, :top_k]

    def expected(**arguments):
        return plain.layer(**arguments, ids=ids, renormalize=True, gate_layout="interleaved")

    compare(sonic_layer, expected, tensors | {"top_k": top_k}, torch.bfloat16)
    out, logits, counts = sonic_layer(**tensors, top_k=top_k, is_inference_mode_enabled=True)
    assert not out.requires_grad
    assert (logits.dtype, counts.dtype) == (torch.bfloat16, torch.int32)
    assert torch.equal(logits, rounded)
    assert torch.equal(counts, ids.flatten().bincount(minlength=experts))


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


# ---- MegaBlocks ----


def megablocks_sort(slots, experts):
    """indices, bin_ids, bins and padded_bins. The sort is not stable, and need not be."""
    indices = torch.randperm(slots)
    bin_ids = torch.randint(experts, (slots,)).sort().values
    counts = bin_ids.bincount(minlength=experts)
    padded = (counts + 127) // 128 * 128
    return [tensor.int() for tensor in (indices, bin_ids, counts.cumsum(0), padded.cumsum(0))]


@pytest.mark.parametrize("layout", ["packed", "padded", "binned"])
@on_devices(
    "shape",
    [(4, 2, 2, 2), (50, 1, 4, 1), (33, 24, 64, 4)],
    [
        (*sizes, experts, top_k)
        for sizes in ((1024, 1), (1024, 1536), (16384, 1), (16384, 768))
        for experts, top_k in itertools.product((4, 64, 128), (1, 2, 4))
    ],
)
def test_megablocks(device, layout, shape):
    tokens, hidden, experts, top_k = shape
    slots, capacity = tokens * top_k, tokens * top_k // experts
    indices, bin_ids, bins, padded_bins = megablocks_sort(slots, experts)
    first = torch.searchsorted(bin_ids, bin_ids)
    place = torch.arange(slots) - first
    if layout == "packed":
        prefix, before, after, row_shape, rows = "", [bin_ids], [bins], [slots], first + place
    elif layout == "padded":
        prefix, before, after = "padded_", [bin_ids], [bins, padded_bins]
        row_shape, rows = (
            [int(padded_bins[-1])],
            padded_bins.roll(1)[bin_ids] * (bin_ids > 0) + place,
        )
    else:
        prefix, before, after = "binned_", [], [bins]
        row_shape, rows = [experts, capacity], bin_ids * capacity + place
    kept = place < (capacity if layout == "binned" else slots)
    rows, slot = rows[kept], indices[kept].long()
    gather, scatter, wgrad = (
        getattr(megablocks, prefix + name) for name in ("gather", "scatter", "scatter_wgrad")
    )

    x, y = torch.randn(tokens, hidden).half(), torch.randn(*row_shape, hidden).half()
    picked = y.view(-1, hidden)[rows].double()
    for weights in (None, torch.rand(slots).half()):
        scale = 1.0 if weights is None else weights[slot, None].float()
        expected = torch.zeros_like(y)
        expected.view(-1, hidden)[rows] = (x[slot // top_k] * scale).half()
        size = [capacity] if layout == "binned" else []
        assert torch.equal(gather(x, indices, *before, weights, *after, *size, top_k), expected)

        expected = torch.zeros_like(x).double().index_add(0, slot // top_k, picked * scale)
        assert_near(scatter(y, indices, *before, weights, *after, top_k), expected, 5e-4)

    expected = torch.zeros(slots).double().index_add(0, slot, (picked * x[slot // top_k]).sum(1))
    got = wgrad(y, x, indices, *before, *after, top_k)
    assert got.dtype == torch.float16
    assert_near(got, expected, 5e-4)


def test_megablocks_refuses_a_sort_of_other_tokens(device):
    indices, bin_ids, bins, _ = megablocks_sort(8, 2)
    with pytest.raises(libmoe.Error, match="T = "):
        megablocks.gather(torch.randn(3, 4), indices, bin_ids, None, bins, 2)
    with pytest.raises(libmoe.Error, match="top_k = 3"):
        megablocks.scatter(torch.randn(8, 4), indices, bin_ids, None, bins, 3)


# ---- vLLM ----


def vllm_permute(x, ids, expert_map, experts, local, scratch=()):
    slots = torch.arange(ids.numel(), dtype=torch.int32).view_as(ids)
    outputs = (
        x.new_empty(ids.numel(), x.shape[1]),
        torch.empty(local + 1, dtype=torch.int64),
        torch.empty_like(slots),
        torch.full((ids.numel(),), ids.numel(), dtype=torch.int32),
    )
    permute = vllm.moe_permute_with_scratch if scratch else vllm.moe_permute
    permute(x, ids, slots, expert_map, experts, local, ids.shape[1], *outputs, *scratch)
    return outputs


def vllm_scratch(ids, experts):
    size = vllm.moe_permute_sort_workspace_size(ids.numel(), experts)
    return (torch.empty(size, dtype=torch.int8), *(torch.empty_like(ids) for _ in range(3)))


@pytest.mark.parametrize("ranks", [1, 4, 16])
@on_devices(
    "shape",
    [(1, 8, 16, 2), (33, 5, 64, 6)],
    list(itertools.product((1, 33, 1024, 5000), (2048, 7168), (16, 64, 256), (2, 6, 8))),
)
def test_vllm(device, ranks, shape):
    tokens, hidden, experts, top_k = shape
    x, weights = torch.randn(tokens, hidden).bfloat16(), torch.rand(tokens, top_k)
    ids = torch.rand(tokens, experts).topk(top_k).indices.int()
    local, expert_map, keys = experts // ranks, None, ids
    if ranks > 1:
        expert_map = torch.full((experts,), -1, dtype=torch.int32)
        expert_map[local : 2 * local] = torch.arange(local)
        keys = torch.where(expert_map[ids] < 0, ids + experts, expert_map[ids])
    order = keys.flatten().argsort(stable=True)
    offsets = (keys.view(-1, 1) < torch.arange(local + 1)).sum(0)
    owned = int(offsets[-1])

    for scratch in ((), vllm_scratch(ids, experts)):
        rows, first, inverse, source = vllm_permute(x, ids, expert_map, experts, local, scratch)
        assert torch.equal(first, offsets)
        assert torch.equal(inverse.flatten(), order.argsort())
        assert torch.equal(source[:owned], order[:owned])
        assert (source[owned:] == ids.numel()).all()
        assert torch.equal(rows[:owned], x[order[:owned] // top_k])

    prepared = torch.empty_like(first), torch.empty_like(inverse)
    vllm.moe_prepare_scatter(ids, ids, expert_map, experts, local, *prepared, *scratch)
    assert all(map(torch.equal, prepared, (first, inverse)))

    rows[owned:], out = torch.nan, torch.empty_like(x)
    vllm.moe_unpermute(rows, weights, inverse, first if ranks > 1 else None, top_k, out)
    assert_near(out, x * (weights * (keys < local)).sum(1, keepdim=True), 4e-3)


@pytest.mark.parametrize(
    ("expert_map", "offsets", "inverse", "kept"),
    [
        (None, [0, 1, 2, 3, 3], [0, -1, 1, -1, 2], [1, 0, 1, 0, 1]),
        ([0, 1, -1, -1], [0, 1, 2], [0, 2, 1, 3, 4], [1, 0, 1, 0, 0]),
    ],
)
def test_vllm_skips_slots_with_no_route(device, expert_map, offsets, inverse, kept):
    x, ids = torch.randn(5, 3), torch.tensor([[0], [-1], [1], [4], [2]]).int()
    expert_map = expert_map and torch.tensor(expert_map).int()
    rows, first, row_of_slot, _ = vllm_permute(x, ids, expert_map, 4, len(offsets) - 1)
    assert (first.tolist(), row_of_slot.flatten().tolist()) == (offsets, inverse)
    out = torch.empty_like(x)
    vllm.moe_unpermute(rows, torch.ones(5, 1), row_of_slot, first, 1, out)
    assert torch.equal(out, x * torch.tensor(kept)[:, None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_vllm_shuffle_rows(device, dtype):
    x, out = torch.tensor([[1.0], [2.0], [3.0]]).to(dtype), torch.ones(6, 1).to(dtype)
    vllm.shuffle_rows(x, torch.tensor([2, -7, 0, 3, 2, 99]).int(), out)
    assert out.float().flatten().tolist() == [3, 0, 1, 0, 3, 0]
    assert vllm.moe_permute_unpermute_supported()


# ---- Transformer Engine ----


def chunks(rows, count):
    """Sizes, an order, and the source of each sorted row."""
    sizes, order = torch.randint(count, (rows,)).bincount(minlength=count), torch.randperm(count)
    runs = torch.arange(rows).split(sizes.tolist())
    return sizes.int(), order.int(), torch.cat([runs[index] for index in order.tolist()])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_devices("shape", [(0, 4, 2), (20, 5, 7)], [(4096, 4096, count) for count in (7, 16, 32, 128)])
def test_chunk_sort(device, dtype, shape):
    rows, hidden, count = shape
    sizes, order, source = chunks(rows, count)
    x, probs = normal(rows, hidden, dtype=dtype), normal(rows)
    assert torch.equal(transformer_engine.moe_sort_chunks_by_index(x, sizes, order), x[source])
    results = transformer_engine.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)
    for result, leaf in zip(results, (x, probs), strict=True):
        grad = torch.randn_like(result)
        assert torch.equal(result, leaf[source])
        assert torch.equal(torch.autograd.grad(result, leaf, grad)[0][source], grad)


def test_chunk_sort_by_map_with_strides(device):
    sizes, order, source = chunks(20, 5)
    row_map = transformer_engine.make_chunk_sort_map(sizes, order, 20, 5)
    assert (row_map.dtype, row_map.tolist()) == (torch.int32, source.argsort().tolist())
    x, probs = torch.randn(6, 20).T, torch.randn(20, 2)[:, 1]
    for forward, index in ((True, source), (False, row_map)):
        got = transformer_engine.sort_chunks_by_map(x, row_map, probs, 20, 6, forward)
        assert all(map(torch.equal, got, (x[index], probs[index])))
    assert transformer_engine.sort_chunks_by_map(x, row_map, None, 20, 6, True)[1] is None


# ---- FlagGems ----


def topk_softmax(logits, top_k, renormalize, ids_dtype=torch.int32, weights_dtype=torch.float32):
    dtypes = (weights_dtype, ids_dtype, torch.int32)
    outputs = [torch.empty(len(logits), top_k, dtype=dtype) for dtype in dtypes]
    flag_gems.topk_softmax(*outputs, logits, renormalize)
    return outputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
@on_devices(
    "shape",
    [(1, 4, 2), (4, 8, 2), (8, 16, 4), (3, 1100, 2)],
    [(32, 64, 8), (128, 128, 16), (500, 255, 30), (512, 256, 32), (1024, 512, 32)],
)
def test_topk_softmax(device, dtype, ids_dtype, shape):
    tokens, experts, top_k = shape
    logits = torch.randn(tokens, experts).to(dtype)
    for renormalize, weights_dtype in ((False, torch.float32), (True, dtype)):
        weights, ids, slots = topk_softmax(logits, top_k, renormalize, ids_dtype, weights_dtype)
        expected_ids, expected = plain.route(logits.double(), top_k, renormalize=renormalize)
        assert ids.tolist() == expected_ids.tolist()
        assert_near(weights, expected, TOLERANCES[weights_dtype])
        assert slots.T.flatten().tolist() == list(range(tokens * top_k))
