"""Row movement: from tokens to rows in expert order, back again, and between runs of rows."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from libmoe.torch import _writers
from libmoe.torch._operators import Backward, Operator
from libmoe.torch._plan import Plan, check_plan, plan_chunks, token_count_of
from libmoe.torch._tensors import dense_rows, floats, size, widened


def _empty_rows(src: Tensor, index: Tensor) -> Tensor:
    return src.new_empty(size(index, 0), size(src, -1))


def _empty_tokens(src: Tensor, row_of_slot: Tensor, slot_offsets: Tensor | None) -> Tensor:
    return src.new_empty(token_count_of(row_of_slot, slot_offsets), size(src, -1))


def combined(rows: Tensor, saved: dict[str, Any]) -> Tensor:
    """Sums rows into tokens through the maps and weights in `saved`: the adjoint of a gather."""
    out = _empty_tokens(rows, saved["row_of_slot"], saved["slot_offsets"])
    _writers.combine(saved, src=rows, out=out)
    return out


def gathered(src: Tensor, saved: dict[str, Any]) -> Tensor:
    """Reads `src` through the index, and the weights if there are any, in `saved`."""
    out = _empty_rows(src, saved["index"])
    _writers.gather(saved, src=src, out=out)
    return out


def slot_products(rows: Tensor, tokens: Tensor, saved: dict[str, Any]) -> Tensor:
    """For each slot, the dot product of its row and its token: the gradient of its weight."""
    dweights = floats(rows, *saved["row_of_slot"].shape)
    _writers.combine_wgrad(saved, src=rows, dout=tokens, dweights=dweights)
    return dweights


def _gather_gradient(backward: Backward) -> dict[str, Tensor | None]:
    saved, wanted, grads, _ = backward
    drows = dense_rows(grads["out"])
    return {
        "src": combined(drows, saved) if "src" in wanted else None,
        "weights": slot_products(drows, saved["src"], saved) if "weights" in wanted else None,
    }


def _combine_gradient(backward: Backward) -> dict[str, Tensor | None]:
    saved, wanted, grads, _ = backward
    dout = dense_rows(grads["out"])
    return {
        "src": gathered(dout, saved) if "src" in wanted else None,
        "weights": slot_products(saved["src"], dout, saved) if "weights" in wanted else None,
        "add": dout if "add" in wanted else None,
    }


def _permute_gradient(backward: Backward) -> dict[str, Tensor]:
    return {
        "src": gathered(dense_rows(backward.grads["out"]), {"index": backward.saved["inverse"]})
    }


def _empty_gather(call: SimpleNamespace) -> dict[str, Tensor]:
    return {"out": _empty_rows(call.src, call.index)}


_gather = Operator(
    "gather",
    tensors="src index weights slot_of_row row_of_slot slot_offsets",
    allocate=_empty_gather,
    saves={"src": "weights row_of_slot slot_offsets", "weights": "src row_of_slot slot_offsets"},
    gradient=_gather_gradient,
)
_combine = Operator(
    "combine",
    tensors="src row_of_slot slot_offsets weights add",
    carried="index slot_of_row",
    allocate=lambda call: {"out": _empty_tokens(call.src, call.row_of_slot, call.slot_offsets)},
    saves={
        "src": "weights row_of_slot slot_offsets",
        "weights": "src row_of_slot slot_offsets",
        "add": "",
    },
    gradient=_combine_gradient,
)
_permute = Operator(
    "permute",
    operation="gather",
    tensors="src index",
    carried="inverse",
    allocate=_empty_gather,
    saves={"src": ""},
    gradient=_permute_gradient,
)


def gather(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Copies the tokens x [T,H] to their rows [R,H]. A row with no slot is zeros.

    With `weights`, shaped like the plan's ids, each row is multiplied by its slot's weight.
    Without, x may have any dtype.
    """
    check_plan("gather", plan)
    maps = (plan.slot_of_row, plan.row_of_slot, plan.slot_offsets)
    out: Tensor = _gather((x, plan.token_of_row, widened(weights), *maps))[0]
    return out


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """Sums each token's rows [R,H] into [T,H], in f32 and in slot order.

    Args:
        rows: at least those up to the plan's last offset.
        weights: shaped like the plan's ids. The weight of a slot with no row is not used.
        add: [T,H], where the sum starts; a shared expert's output, for one.
    """
    check_plan("combine", plan)
    tensors = (rows, plan.row_of_slot, plan.slot_offsets, widened(weights), add)
    inverse = [plan.token_of_row, plan.slot_of_row]
    if rows.requires_grad and (extra := size(rows, 0) - size(plan.token_of_row, 0)):
        inverse = [
            each[:extra] if extra < 0 else pad(each, (0, extra), value=-1) for each in inverse
        ]
    out: Tensor = _combine(tensors, carried=inverse)[0]
    return out


def permute(x: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    """x[source] for a vector or a matrix, where `destination` is the inverse of `source`."""
    if x.dim() == 1:
        return permute(x.unsqueeze(1), source, destination).squeeze(1)
    out: Tensor = _permute((x, source), carried=(destination,))[0]
    return out


def sort_chunks(x: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """Reorders runs of rows of x, [N,H] or [N], of any dtype.

    The runs have `sizes` [C] rows, and output run j is input run `order[j]`. Rows past the last run
    stay in place.
    """
    destination, source = plan_chunks(sizes, order, size(x, 0))
    return permute(x, source, destination)
