"""Each adapter that routes or moves rows against a plain statement of what its namesake returns."""

import contextlib
import itertools

import pytest
import torch

import libmoe
import plain
from libmoe.compat import flag_gems, megablocks, transformer_engine, vllm
from plain import DTYPES, TOLERANCES, assert_near, compare, normal
from shapes import on_devices

# ---- MegaBlocks ----


def megablocks_sort(slots, experts, padding=128):
    """indices, bin_ids, bins and padded_bins. The sort is not stable, and need not be."""
    indices = torch.randperm(slots)
    bin_ids = torch.randint(experts, (slots,)).sort().values
    counts = bin_ids.bincount(minlength=experts)
    padded = -(-counts // padding) * padding
    return [tensor.int() for tensor in (indices, bin_ids, counts.cumsum(0), padded.cumsum(0))]


@pytest.mark.parametrize("layout", ["packed", "padded", "binned"])
@on_devices(
    "shape",
    [(4, 2, 2, 1), (4, 2, 2, 2), (4, 2, 2, 4), (50, 1, 4, 1), (33, 24, 64, 4)],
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
        row_shape = [int(padded_bins[-1])]
        rows = padded_bins.roll(1)[bin_ids] * (bin_ids > 0) + place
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


@pytest.mark.parametrize("padding", [1, 128, 512])
def test_megablocks_takes_any_padding(device, padding):
    indices, bin_ids, bins, padded_bins = megablocks_sort(40, 2, padding)
    x = torch.arange(1.0, 41)[:, None]
    rows = megablocks.padded_gather(x, indices, bin_ids, None, bins, padded_bins, 1)
    assert rows.shape == (padded_bins[-1], 1)
    assert torch.equal(rows[rows != 0], indices + 1)


def test_megablocks_reports_a_slot_that_comes_twice(device):
    indices, bin_ids, bins, _ = megablocks_sort(8, 2)
    indices[0] = indices[1]

    def scatter_and_wait():
        megablocks.scatter(torch.randn(8, 4), indices, bin_ids, None, bins, 2)
        libmoe.torch.synchronize(device)

    with pytest.raises(libmoe.Error, match="index"):
        scatter_and_wait()
    with contextlib.suppress(libmoe.Error):  # from the threads that were still at work
        libmoe.torch.synchronize(device)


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
        x.new_ones(ids.numel(), x.shape[1]),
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
        assert (rows[owned:] == 1).all()

    prepared = torch.empty_like(first), torch.empty_like(inverse)
    vllm.moe_prepare_scatter(ids, ids, expert_map, experts, local, *prepared, *scratch)
    assert all(map(torch.equal, prepared, (first, inverse)))

    rows[owned:], out = torch.nan, torch.empty_like(x)
    vllm.moe_unpermute(rows, weights, inverse, first if ranks > 1 else None, top_k, out)
    assert_near(out, x * (weights * (keys < local)).sum(1, keepdim=True), 4e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@on_devices(
    "shape",
    [(5, 16, 1), (8, 64, 6), (64, 64, 6), (384, 64, 1)],
    list(itertools.product((1, 7, 33, 64, 128), (2048,), (1, 6, 8))),
)
def test_vllm_permutes_any_dtype(device, dtype, shape):
    tokens, hidden, top_k = shape
    x, ids = torch.randn(tokens, hidden).to(dtype), torch.randint(16, (tokens, top_k))
    rows = vllm_permute(x, ids, None, 16, 16)[0]
    assert torch.equal(rows.float(), x.float()[ids.flatten().argsort(stable=True) // top_k])


@pytest.mark.parametrize(
    ("expert_map", "offsets", "inverse", "kept"),
    [
        (None, [0, 1, 2, 3, 3], [0, -1, 1, -1, 2], [1, 0, 1, 0, 1]),
        (None, [0, 1, 2], [0, 2, 1, 3, 4], [1, 0, 1, 0, 0]),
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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_devices("tokens", [1, 16], [32, 64, 128, 256, 512, 1024])
def test_vllm_shuffles_and_repeats_rows(device, dtype, tokens):
    for hidden in (1, 128, 256, 512, 1024, 2048, 4096):
        x = torch.randn(tokens, hidden).to(dtype)
        for index in (torch.randperm(tokens), torch.randint(tokens, (2 * tokens,))):
            out = x.new_empty(len(index), hidden)
            vllm.shuffle_rows(x, index.int(), out)
            assert torch.equal(out, x[index])


# ---- Transformer Engine ----


def bits(tensor):
    """FP8 can be neither indexed nor compared as it is."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def chunks(rows, count):
    """Sizes, an order, and the source of each sorted row."""
    sizes, order = torch.randint(count, (rows,)).bincount(minlength=count), torch.randperm(count)
    runs = torch.arange(rows).split(sizes.tolist())
    return sizes.int(), order.int(), torch.cat([runs[index] for index in order.tolist()])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@on_devices(
    "shape",
    [(0, 4096), (10, 16), (12, 16), (20, 5), (23, 16)],
    [(rows, 4096) for rows in (2039, 2048, 4096, 8192, 10240, 20480)],
)
def test_chunk_sort(device, dtype, shape):
    x, probs = normal(*shape, dtype=dtype), normal(shape[0])
    grads = [torch.randn(leaf.shape).to(leaf.dtype) for leaf in (x, probs)]
    for experts, ranks in itertools.product((7, 8, 16), (1, 2, 8)):
        sizes, order, source = chunks(len(x), experts * ranks)
        rows = transformer_engine.moe_sort_chunks_by_index(x, sizes, order)
        results = transformer_engine.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)
        assert torch.equal(bits(rows), bits(results[0]))
        for result, leaf, grad in zip(results, (x, probs), grads, strict=True):
            assert torch.equal(bits(result), bits(leaf)[source])
            assert torch.equal(bits(*torch.autograd.grad(result, leaf, grad))[source], bits(grad))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_devices("shape", [(9, 5)], [(4096, 2880)])
def test_chunk_sort_by_any_permutation(device, dtype, shape):
    x, probs, row_map = torch.randn(shape).to(dtype), torch.rand(shape[0]), torch.randperm(shape[0])
    for forward, index in ((True, row_map.argsort()), (False, row_map)):
        got = transformer_engine.sort_chunks_by_map(x, row_map.int(), probs, *shape, forward)
        assert all(map(torch.equal, got, (x[index], probs[index])))


def test_chunk_sort_wants_a_prob_for_each_row(device):
    sort = transformer_engine.moe_sort_chunks_by_index_with_probs
    with pytest.raises(libmoe.Error, match="probs has 9 rows, but inp has 6"):
        sort(torch.randn(6, 2), torch.randn(9), *chunks(6, 2)[:2])


def test_chunk_sort_compiles(device):
    sizes, order, source = chunks(20, 14)
    sort = transformer_engine.moe_sort_chunks_by_index_with_probs
    compiled = torch.compile(sort, fullgraph=True, backend="aot_eager")
    compare(
        lambda x, probs: compiled(x, probs, sizes, order),
        lambda x, probs: (x[source], probs[source]),
        {"x": normal(20, 8), "probs": normal(20)},
    )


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
