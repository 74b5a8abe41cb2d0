"""Plans: where each slot lies in expert order."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from libmoe._library import Error
from libmoe.torch import _writers
from libmoe.torch._operators import Operator
from libmoe.torch._tensors import indices, size


class Plan(NamedTuple):
    """A stable sort of slots by expert. All are int32, and -1 means "none"."""

    counts: Tensor
    """[L] slots per expert, before any are dropped."""
    offsets: Tensor
    """[L+1] expert e owns rows offsets[e] up to offsets[e+1]."""
    row_of_slot: Tensor
    """Shaped like ids."""
    slot_of_row: Tensor
    """[R], where R is enough for any routing."""
    token_of_row: Tensor
    """[R]"""
    slot_offsets: Tensor | None = None
    """[T+1] each token's first slot, when tokens have different numbers of them."""


def check_plan(operation: str, plan: object) -> None:
    if not isinstance(plan, Plan):
        raise Error(
            f"{operation}: plan is a {type(plan).__name__}; make a Plan with plan(ids, experts)"
        )


def token_count_of(row_of_slot: Tensor, slot_offsets: Tensor | None) -> int:
    return size(row_of_slot, 0) if slot_offsets is None else size(slot_offsets, 0) - 1


def empty_maps(
    beside: Tensor,
    ids_shape: Sequence[int],
    experts: int,
    rows: int,
    token_count: int | None = None,
) -> dict[str, Tensor]:
    """The members of a Plan, uninitialised."""
    maps = {
        "counts": indices(beside, experts),
        "offsets": indices(beside, experts + 1),
        "row_of_slot": indices(beside, *ids_shape),
        "slot_of_row": indices(beside, rows),
        "token_of_row": indices(beside, rows),
    }
    if token_count is not None:
        maps["slot_offsets"] = indices(beside, token_count + 1)
    return maps


def _rows_needed(slots: int, experts: int, align: int | None, capacity: int | None) -> int:
    """`moe_plan_rows`, which is inline in C."""
    if capacity is not None:
        return experts * max(capacity, 0)
    return slots + min(experts, slots) * (align - 1) if align and align > 1 else slots


def _empty_plan(call: SimpleNamespace) -> dict[str, Tensor]:
    if (call.tokens is None) != (call.token_count is None):
        raise Error("plan: tokens and token_count go together")
    if call.local_experts < 0:
        raise Error(f"plan: experts is {call.local_experts}")
    if call.tokens is not None and call.token_count < 0:
        raise Error(f"plan: token_count is {call.token_count}")
    rows = _rows_needed(call.ids.numel(), call.local_experts, call.align, call.capacity)
    return empty_maps(call.ids, call.ids.shape, call.local_experts, rows, call.token_count)


_plan = Operator(
    "plan",
    tensors="ids tokens expert_map",
    options="align capacity local_experts token_count",
    results=" ".join(Plan._fields),
    allocate=_empty_plan,
    differentiable="",
)


def plan(
    ids: Tensor,
    experts: int,
    *,
    align: int | None = None,
    capacity: int | None = None,
    tokens: Tensor | None = None,
    token_count: int | None = None,
    expert_map: Tensor | None = None,
) -> Plan:
    """Sorts slots by expert, stably, without reading anything back from the device.

    Args:
        ids: [T,K], or [S] with `tokens`. Ids -1 and E get no row.
        experts: L, the number of local experts.
        align: round each expert's rows up to a multiple of this.
        capacity: or give each expert exactly this many rows, for its earliest slots.
        tokens: [S], ascending: each slot's token. It needs `token_count`, which is T.
        expert_map: [E] each expert's local number, or -1 for one that lives elsewhere.
    """
    return Plan(*_plan((ids, tokens, expert_map), (align, capacity, experts, token_count)))


def plan_chunks(sizes: Tensor, order: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """For a reordering of runs of rows: each row's destination, and each destination's source."""
    destination, source = indices(sizes, rows), indices(sizes, rows)
    _writers.plan_chunks(sizes=sizes, order=order, destination=destination, source=source)
    return destination, source
