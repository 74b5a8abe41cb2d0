"""Runs a C operation on torch tensors.

Everything that depends only on layouts and options is worked out once and kept: the argument
struct, the workspace size and the results' layouts.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from libmoe import _library
from libmoe._library import Call, DType, Error, Status, pack_tensor
from libmoe.torch import _options
from libmoe.torch._repeat import Repeat, Tensors, raw_stream, repeater

# Given a call's tensors and options by name, makes its results.
Allocate = Callable[[SimpleNamespace], Mapping[str, Tensor]]

_DTYPES = {
    torch.float32: DType.F32,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
}
# Token counts that differ at every step must not grow the cache without end.
_CACHED_KEYS, _CALLS_PER_KEY = 1024, 16


def device_handle(device: torch.device) -> int:
    if device.type == "cpu":
        return _library.open_device("cpu")
    if device.type == "cuda":
        return _library.open_device(f"{'hip' if torch.version.hip else 'cuda'}:{device.index}")
    raise Error(f"no backend runs tensors on {device}", Status.UNAVAILABLE)


def view_of(name: str, tensor: Tensor, bytes_only: bool = False) -> bytes:
    """A `moe_tensor`. With `bytes_only`, a matrix of another dtype is viewed as bytes."""
    if tensor.is_neg() or tensor.is_conj():
        raise Error(f"{name} is a lazy view; call resolve_neg() and resolve_conj() on it")
    if tensor.layout != torch.strided:
        raise Error(f"{name} has layout {tensor.layout}; call to_dense() on it")
    shape, stride = tensor.shape, tensor.stride()
    if dtype := _DTYPES.get(tensor.dtype):
        return pack_tensor(tensor.data_ptr(), dtype, shape, stride)
    if bytes_only and tensor.dim() == 2:
        size = tensor.itemsize
        byte_stride = (stride[0] * size, 1 if shape[1] == 1 else stride[1])
        return pack_tensor(tensor.data_ptr(), DType.U8, (shape[0], shape[1] * size), byte_stride)
    raise Error(
        f"{name} is {tensor.dtype}; libmoe computes in float32, float16 or bfloat16, with int32 or "
        "int64 indices"
    )


def synchronize(device: torch.device | str) -> None:
    """Waits for the device's current stream, and raises if a kernel met an index out of range."""
    device = torch.empty(0, device=device).device  # resolves "cuda" to the current GPU
    stream = raw_stream(device.index) if device.type == "cuda" else 0
    if status := _library.sync(device_handle(device), stream):
        raise _library.failure(status)


class Launcher:
    """One C operation, with its tensor arguments, options and results in a fixed order."""

    def __init__(
        self,
        operation: str,
        tensors: Sequence[str],
        options: Sequence[str],
        results: Sequence[str] = (),
        allocate: Allocate = lambda _: {},
    ) -> None:
        self.operation = operation
        self.tensors = tensors
        self.options = tuple(options)
        self.results = results
        self._allocate = allocate
        self._signature = _library.SIGNATURES[operation]
        self._cache: dict[tuple[Any, ...], tuple[Repeat, ...]] = {}

    def allocate(self, tensors: Tensors, options: Sequence[Any]) -> Tensors:
        """Uninitialised results. It works on fake tensors too."""
        self._check_devices(tensors)
        named = zip((*self.tensors, *self.options), (*tensors, *options), strict=True)
        made = self._allocate(SimpleNamespace(**dict(named)))
        return tuple(map(made.get, self.results))

    def launch(self, tensors: Any, options: tuple[Any, ...]) -> Tensors:
        """The hot path. The first tensor is never None."""
        key = options, tensors[0].shape
        for repeat in self._cache.get(key, ()):
            if (results := repeat(tensors)) is not None:
                return results
        if len(self._cache) >= _CACHED_KEYS:
            self._cache.clear()
        repeat = self._prepare(tensors, options)
        self._cache[key] = (repeat, *self._cache.get(key, ()))[:_CALLS_PER_KEY]
        return cast(Tensors, repeat(tensors))

    def _prepare(self, tensors: Any, options: tuple[Any, ...]) -> Repeat:
        packed = _options.pack(self.operation, self.options, options)
        results = self.allocate(tensors, options)
        named = zip((*self.tensors, *self.results), (*tensors, *results), strict=True)
        operands = self._signature.operands
        views = {
            name: view_of(f"{self.operation}: {name}", tensor, operands[name].bytes_only)
            for name, tensor in named
            if tensor is not None
        }
        kernel = options[self.options.index("kernel")] if "kernel" in self.options else None
        device = tensors[0].device
        call = Call(device_handle(device), self._signature, packed, views, kernel)
        return repeater(call, device, tensors, results)

    def _check_devices(self, tensors: Any) -> None:
        first, device = self.tensors[0], tensors[0].device
        for name, tensor in zip(self.tensors, tensors, strict=True):
            if tensor is not None and (other := tensor.device) != device:
                raise Error(f"{self.operation}: {name} is on {other}, but {first} is on {device}")
