"""The grouped matrix product."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from libmoe._library import Error
from libmoe.torch import _writers
from libmoe.torch._operators import Backward, Operator
from libmoe.torch._plan import Plan, token_count_of
from libmoe.torch._rows import combined
from libmoe.torch._tensors import (
    autocast,
    buffer_names,
    buffers,
    dense_rows,
    parameter_gradients,
    size,
)

_PARAMETERS = ("w", "bias")


def _empty_product(call: SimpleNamespace) -> dict[str, Tensor]:
    rows = size(call.x if call.index is None else call.index, 0)
    return {"out": call.x.new_empty(rows, size(call.w, -2), dtype=call.dtype)}


def _gradient(backward: Backward) -> dict[str, Tensor]:
    saved, wanted, grads, _ = backward
    w, offsets = saved["w"], saved["offsets"]
    g = dense_rows(grads["out"].to(w.dtype))
    outputs, gradients = parameter_gradients(backward, _PARAMETERS)
    if wanted - {"x"}:
        inputs = {"x": saved["x"], "x_index": saved["index"]} if "w" in wanted else {}
        _writers.matmul_wgrad(outputs, g=g, offsets=offsets, **inputs)
    if "x" in wanted:
        indexed = saved["row_of_slot"] is not None
        drows = g.new_empty(g.shape[0], w.shape[-1])
        _writers.matmul(x=g, offsets=offsets, w=w.mT, out=drows, skip_unowned=indexed)
        gradients["x"] = combined(drows, saved) if indexed else drows
    return gradients


_matmul = Operator(
    "matmul",
    tensors="x w bias index offsets",
    options="skip_unowned dtype",
    carried=f"row_of_slot slot_offsets {buffer_names(_PARAMETERS)}",
    allocate=_empty_product,
    saves={"x": "w offsets", "w": "w offsets x index", "bias": "w offsets bias"},
    gradient=_gradient,
)


def matmul(
    x: Tensor,
    w: Tensor,
    offsets: Tensor | Plan | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    skip_unowned: bool = False,
    accumulate: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """out[r] = w[e] x[r] + bias[e], for the rows r of each expert e. Returns [R,out].

    Args:
        x: [R,in], grouped by expert; or the tokens [T,in], if `offsets` is a Plan.
        w: [L,out,in]. Pass `w.mT` for weights stored as [L,in,out].
        offsets: int32 [L+1]. With a Plan, rows are read from their tokens and never copied.
            Without either, one expert owns every row.
        bias: [L,out]
        out_dtype: x's dtype, or torch.float32.
        skip_unowned: rows that no expert owns may hold anything instead of zeros.
        accumulate: buffers by name, "w" and "bias", that backward adds those gradients to.
    """
    operands = autocast((x, w, bias))
    index = row_of_slot = slot_offsets = None
    if isinstance(offsets, Plan):
        _, offsets, row_of_slot, _, index, slot_offsets = offsets
        if size(x, 0) != (tokens := token_count_of(row_of_slot, slot_offsets)):
            raise Error(
                f"matmul: x has shape {list(x.shape)}, but the plan has {tokens} tokens; for rows "
                "that are already grouped, pass plan.offsets"
            )
    options = (skip_unowned, out_dtype or operands[0].dtype)
    carried = (row_of_slot, slot_offsets, *(buffers(accumulate, _PARAMETERS) or (None, None)))
    out: Tensor = _matmul((*operands, index, offsets), options, carried)[0]
    return out
