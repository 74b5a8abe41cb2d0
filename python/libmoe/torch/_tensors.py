"""Small conversions that the operations share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from libmoe._library import Error
from libmoe.torch._operators import Backward

HALVES = (torch.float16, torch.bfloat16)


def size(tensor: Tensor | None, axis: int) -> int:
    """An axis's length, or 0 if there is no such axis, so that the library gets to say so."""
    shape = () if tensor is None else tensor.shape
    return shape[axis] if -len(shape) <= axis < len(shape) else 0


def indices(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.int32)


def floats(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def widened(tensor: Tensor | None) -> Tensor | None:
    """Routing weights and biases are f32, but many models hold them in their own dtype."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def dense_rows(matrix: Tensor) -> Tensor:
    """Copies a matrix only if a row has gaps or rows overlap, as in the gradient of a sum."""
    if matrix.stride(-1) == 1 and matrix.stride(0) >= matrix.shape[-1]:
        return matrix
    return matrix.contiguous()


def autocast(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Under autocast, gives the operands of a product its dtype, as torch does for `linear`."""
    if not _is_any_autocast_enabled():
        return operands
    device_type = operands[0].device.type
    dtype = torch.get_autocast_dtype(device_type)
    if not torch.is_autocast_enabled(device_type) or dtype not in HALVES:
        return operands
    eligible = (torch.float32, *HALVES)
    return tuple([t.to(dtype) if t is not None and t.dtype in eligible else t for t in operands])


def buffer_names(parameters: Sequence[str]) -> str:
    """The carried tensors of an operator whose parameters' gradients may accumulate."""
    return " ".join(f"{name}_buffer" for name in parameters)


def buffers(
    accumulate: Mapping[str, Tensor] | None, parameters: Sequence[str]
) -> tuple[Tensor | None, ...]:
    """The `accumulate` keyword as carried tensors."""
    if not accumulate:
        return ()
    for name in accumulate:
        if name not in parameters:
            raise Error(f"accumulate names {name!r}; expected any of {', '.join(parameters)}")
    return tuple([accumulate.get(name) for name in parameters])


def parameter_gradients(
    backward: Backward, parameters: Sequence[str]
) -> tuple[dict[str, Tensor | bool], dict[str, Tensor]]:
    """Where the wanted parameters' gradients go: the C call's arguments, and those for autograd.

    A gradient has its parameter's strides, so that autograd takes it without a copy. One with a
    buffer is added there instead. A call adds to all or to none, so the others then start at zero.
    """
    saved = backward.saved
    wanted = {name: saved[f"{name}_buffer"] for name in parameters if name in backward.wanted}
    buffered = {name: buffer for name, buffer in wanted.items() if buffer is not None}
    make = torch.zeros_like if buffered else torch.empty_like
    fresh = {name: make(saved[name]) for name in wanted if name not in buffered}
    arguments = {f"d{name}": tensor for name, tensor in (buffered | fresh).items()}
    return {"accumulate": bool(buffered), **arguments}, fresh
