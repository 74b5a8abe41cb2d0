"""Routing, plans, row movement and the grouped product."""

import pytest
import torch

import libmoe.torch as moe
import plain
from plain import DTYPES, assert_near, compare, normal

IDS = [[2, 0], [2, -1], [0, 2], [3, 2]]  # three experts, so -1 and 3 have no route


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", [moe.route, moe.route_and_plan])
def test_route(device, dtype, function):
    arguments = {"logits": normal(7, 12, dtype=dtype), "top_k": 3, "bias": torch.randn(12)}
    arguments |= {"score": "sigmoid", "renormalize": True, "groups": 3, "keep_groups": 2}
    expected, _ = plain.route(**arguments | {"logits": arguments["logits"].double()})
    assert function(**arguments)[0].tolist() == expected.tolist()
    compare(lambda **a: function(**a)[1], lambda **a: plain.route(**a)[1], arguments, dtype)


def test_route_breaks_ties_low_and_ranks_nan_last(device):
    logits = torch.tensor([[1.0, 1.0, 1.0, 1.0, 1.0], [torch.nan, 1.0, torch.nan, 3.0, 2.0]])
    ids, _ = moe.route(logits, 2, ids_dtype=torch.int64)
    assert (ids.dtype, ids.tolist()) == (torch.int64, [[0, 1], [3, 4]])


def test_route_replays_ids(device):
    arguments = {"logits": normal(5, 6), "top_k": 2, "ids": torch.randint(6, (5, 2))}
    assert moe.route(**arguments)[0] is arguments["ids"]
    compare(lambda **a: moe.route(**a)[1], lambda **a: plain.route(**a)[1], arguments)


def test_route_and_plan_is_route_then_plan(device):
    logits, local = torch.randn(9, 4), {"experts": 2, "expert_map": torch.tensor([-1, 1, 0, -1])}
    ids, _, plan = moe.route_and_plan(logits, 2, **local)
    for got, expected in zip(plan[:5], moe.plan(ids, **local)[:5], strict=True):
        assert torch.equal(got, expected)


@pytest.mark.parametrize(
    ("options", "offsets", "row_of_slot", "token_of_row"),
    [
        ({}, [0, 2, 2, 6], [2, 0, 3, -1, 1, 4, -1, 5], [0, 2, 0, 1, 2, 3, -1, -1]),
        (
            {"align": 3},
            [0, 3, 3, 9],
            [3, 0, 4, -1, 1, 5, -1, 6],
            [0, 2, -1, 0, 1, 2, 3] + [-1] * 7,
        ),
        ({"capacity": 2}, [0, 2, 4, 6], [4, 0, 5, -1, 1, -1, -1, -1], [0, 2, -1, -1, 0, 1]),
    ],
)
def test_plan(device, options, offsets, row_of_slot, token_of_row):
    plan = moe.plan(torch.tensor(IDS), 3, **options)
    assert plan.counts.tolist() == [2, 0, 4]
    assert plan.offsets.tolist() == offsets
    assert plan.row_of_slot.flatten().tolist() == row_of_slot
    assert plan.token_of_row.tolist() == token_of_row


@pytest.fixture(params=["packed", "padded", "binned", "ragged"])
def plan(request, device):
    ids = torch.tensor(IDS)
    if request.param == "ragged":
        return moe.plan(
            ids.flatten(), 3, tokens=torch.tensor([0, 0, 0, 1, 3, 3, 3, 3]), token_count=4
        )
    options = {"packed": {}, "padded": {"align": 4}, "binned": {"capacity": 3}}[request.param]
    return moe.plan(ids, 3, **options)


def gather_matrix(plan, weights):
    """The [R,T] matrix that gathers; its transpose combines."""
    matrix = (plan.token_of_row[:, None] == torch.arange(4)).double()
    return matrix if weights is None else matrix * weights.flatten()[plan.slot_of_row, None]


@pytest.mark.parametrize("weighted", [False, True])
def test_gather(plan, weighted):
    weights = normal(*plan.row_of_slot.shape) if weighted else None
    arguments = {"x": normal(4, 5), "plan": plan, "weights": weights}
    compare(moe.gather, lambda x, plan, weights: gather_matrix(plan, weights) @ x, arguments)


@pytest.mark.parametrize("spare", [None, 0, 20], ids=["planned", "trimmed", "longer"])
@pytest.mark.parametrize("weighted", [False, True])
def test_combine(plan, weighted, spare):
    owned = int(plan.offsets[-1])

    def combine(rows, plan, weights, add):
        return add + gather_matrix(plan, weights)[:owned].T @ rows[:owned]

    weights = normal(*plan.row_of_slot.shape) if weighted else None
    rows = normal(len(plan.token_of_row) if spare is None else owned + spare, 5)
    compare(
        moe.combine, combine, {"rows": rows, "plan": plan, "weights": weights, "add": normal(4, 5)}
    )


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.bool, torch.int16, torch.int64, torch.float64], ids=str
)
def test_gather_copies_any_dtype(device, dtype):
    x = torch.randint(3, (4, 6)).to(dtype)[:, 1:]
    rows = moe.gather(x, moe.plan(torch.tensor([[1], [0], [1], [0]]), 2))
    assert rows.dtype == dtype
    assert torch.equal(rows.double(), x.double()[[1, 3, 0, 2]])


@pytest.mark.parametrize("shape", [(8,), (8, 3)], ids=str)
def test_sort_chunks(device, shape):
    arguments = {
        "x": normal(*shape),
        "sizes": torch.tensor([2, 0, 1, 3]),
        "order": torch.tensor([3, 1, 0, 2]),
    }
    compare(moe.sort_chunks, lambda x, **_: x[[3, 4, 5, 0, 1, 2, 6, 7]], arguments)


def grouped_product(x, w, offsets, bias):
    row = torch.arange(len(x))[:, None]
    owns = ((offsets[:-1] <= row) & (row < offsets[1:])).double()
    return torch.einsum("re,eoi,ri->ro", owns, w, x) + owns @ bias


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(device, dtype, transposed):
    w = normal(3, 16, 8, dtype=dtype).mT if transposed else normal(3, 8, 16, dtype=dtype)
    arguments = {"x": normal(7, 16, dtype=dtype), "w": w, "bias": normal(3, 8, dtype=dtype)}
    compare(
        moe.matmul,
        grouped_product,
        arguments | {"offsets": torch.tensor([0, 4, 4, 6]).int()},
        dtype,
    )


def test_matmul_reads_tokens_through_a_plan(plan):
    def product(x, w, offsets, bias):
        return grouped_product(gather_matrix(plan, None) @ x, w, plan.offsets, bias)

    arguments = {"x": normal(4, 6), "w": normal(3, 5, 6), "bias": normal(3, 5), "offsets": plan}
    compare(moe.matmul, product, arguments)


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_dense_matmul_with_each_gradient_on_its_own(device, name):
    arguments = {"x": normal(7, 6), "w": normal(5, 6), "bias": normal(5)}
    arguments = {n: tensor.requires_grad_(n == name) for n, tensor in arguments.items()}
    compare(moe.matmul, lambda x, w, bias: x @ w.T + bias, arguments)


def test_matmul_keeps_f32_sums(device):
    x, w = normal(7, 16, dtype=torch.bfloat16), normal(8, 16, dtype=torch.bfloat16)
    main = torch.ones(8, 16)
    out = moe.matmul(x, w, out_dtype=torch.float32, accumulate={"w": main})
    out.sum().backward()
    assert_near(out, x.double() @ w.double().T, 1e-5)
    assert_near(main, 1 + x.double().sum(0).expand(8, -1), 1e-5)
    assert w.grad is None
