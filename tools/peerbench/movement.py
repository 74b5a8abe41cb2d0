"""Routing and row movement: inputs and right answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import Case, Shape
from .trial import Step, Trial, rotations

PADDING = 128


@dataclass
class Operands:
    """Everything that any of the operations takes. Indices are i32."""

    shape: Shape
    logits: Tensor  # [T,E] f32
    ids: Tensor  # [T,K]
    weights: Tensor  # [T,K] f32
    counts: Tensor  # [E]
    order: Tensor  # [S]: the slots, sorted by expert
    offsets: Tensor  # [E+1], in the operation's layout
    row_of_slot: Tensor  # [T,K], likewise; -1 past an expert's capacity
    align: int
    capacity: int
    x: Tensor  # [T,H]
    rows: Tensor  # [R,H]
    chunk_order: Tensor  # [E]: a new order for the experts' runs of rows


# A peer's adapter, with its module bound. Only the step that it returns is timed.
Adapter = Callable[[Operands], Step]


def make_operands(case: Case, device: torch.device) -> Operands:
    tokens, hidden, _, experts, top_k = case.shape
    # A shuffle of the normal quantiles has no near ties for peers to round differently.
    quantiles = torch.special.ndtri(torch.arange(0.5, experts) / experts).to(device)
    logits = quantiles[torch.rand(tokens, experts, device=device).argsort()]
    weights, ids = logits.softmax(-1).topk(top_k)
    sorted_ids, order = ids.flatten().sort(stable=True)
    counts = sorted_ids.bincount(minlength=experts)

    align = PADDING if case.operation.startswith("padded") else 1
    capacity = case.shape.slots // experts if case.operation.startswith("binned") else 0
    sizes = torch.full_like(counts, capacity) if capacity else -(-counts // align) * align
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    places = torch.arange(len(order), device=device) - (counts.cumsum(0) - counts)[sorted_ids]
    row_of_slot = torch.empty_like(order)
    row_of_slot[order] = torch.where(places < sizes[sorted_ids], offsets[sorted_ids] + places, -1)
    return Operands(
        case.shape,
        logits,
        ids.int(),
        weights,
        counts.int(),
        order.int(),
        offsets.int(),
        row_of_slot.view_as(ids).int(),
        align,
        capacity,
        torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device),
        torch.randn(int(offsets[-1]), hidden, dtype=torch.bfloat16, device=device),
        torch.randperm(experts, device=device).int(),
    )


def route(o: Operands) -> list[Tensor]:
    return [o.ids, o.weights]


def plan(o: Operands) -> list[Tensor]:
    return [o.offsets, o.row_of_slot]


def gather(o: Operands) -> list[Tensor]:
    tokens, k = (o.row_of_slot >= 0).nonzero(as_tuple=True)
    return [torch.zeros_like(o.rows).index_put_((o.row_of_slot[tokens, k],), o.x[tokens])]


def rows_by_slot(o: Operands) -> Tensor:
    return o.rows[o.row_of_slot].float() * (o.row_of_slot >= 0)[..., None]


def chunk_sort(o: Operands) -> list[Tensor]:
    chunks = o.rows.split(o.counts.tolist())
    return [torch.cat([chunks[chunk] for chunk in o.chunk_order.tolist()])]


ANSWERS: dict[str, Callable[[Operands], Sequence[Tensor]]] = {
    "route": route,
    "plan": plan,
    "route_and_plan": lambda o: route(o) + plan(o),
    "gather": gather,
    "combine": lambda o: [(rows_by_slot(o) * o.weights[..., None]).sum(1)],
    "combine_wgrad": lambda o: [(rows_by_slot(o) * o.x[:, None]).sum(2)],
    "chunk_sort": chunk_sort,
}


def bytes_moved(operation: str, o: Operands) -> int:
    """The least that the operation must read and write."""
    if operation == "chunk_sort":
        return 2 * o.rows.nbytes
    if operation == "gather":
        return o.x.nbytes + o.rows.nbytes
    if operation.startswith("combine"):
        return o.x.nbytes + int((o.row_of_slot >= 0).sum()) * o.x[0].nbytes
    return 3 * o.ids.nbytes if operation == "plan" else o.logits.nbytes + 2 * o.ids.nbytes


def move(case: Case, adapter: Adapter, device: torch.device) -> Trial:
    operation = case.operation
    for variety in ("padded_", "binned_", "plan_and_"):
        operation = operation.removeprefix(variety)
    inputs = [make_operands(case, device)]
    moved = bytes_moved(operation, inputs[0])
    inputs += [make_operands(case, device) for _ in range(1, rotations(moved))]
    steps = [adapter(operands) for operands in inputs]
    return Trial(
        [{"call": lambda: [result for step in steps for result in step()]}],
        lambda: [answer for operands in inputs for answer in ANSWERS[operation](operands)],
        len(inputs),
        {"bytes": moved},
    )
