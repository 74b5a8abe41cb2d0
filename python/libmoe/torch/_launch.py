"""Runs a C operation on torch tensors, with as little host work as possible.

Everything that depends only on layouts and options is worked out once and kept: the argument
struct, the workspace size and the results' layouts. A later call allocates, writes addresses into
a copy of the struct, and runs. The copy is what lets threads share the cache.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from libmoe import _library
from libmoe._library import STREAM, WORKSPACE, Call, DType, Error, Status, View, poll, run
from libmoe.torch import _options

Tensors = Sequence[Tensor | None]
# Given a call's tensors and options by name, makes its results.
Allocate = Callable[[SimpleNamespace], Mapping[str, Tensor]]

# What the code that torch.compile generates calls, at half the cost of the public functions.
_empty_strided_cpu = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
_empty_strided_cuda = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_DTYPES = {
    torch.float32: DType.F32,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
}
# Kernels choose by alignment up to 16 bytes, and each needs its own workspace.
_ALIGNMENT_MASK = 15
# Token counts that differ at every step must not grow the cache without end.
_CACHED_CALLS = 1024


def _open(device: torch.device) -> int:
    if device.type == "cpu":
        return _library.open_device("cpu")
    if device.type == "cuda":
        return _library.open_device(f"{'hip' if torch.version.hip else 'cuda'}:{device.index}")
    raise Error(f"no backend runs tensors on {device}", Status.UNAVAILABLE)


def synchronize(device: torch.device | str) -> None:
    """Waits for the device's current stream, and raises if a kernel met an index out of range."""
    device = torch.empty(0, device=device).device  # resolves "cuda" to the current GPU
    stream = _raw_stream(device.index) if device.type == "cuda" else 0
    if status := _library.sync(_open(device), stream):
        raise _library.failure(status)


class _Prepared(NamedTuple):
    call: Call
    gpu: int | None
    # Each result that exists: its place among the results, and its shape, stride and dtype.
    results: list[tuple[int, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]]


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
        self.options = options
        self.results = results
        self._allocate = allocate
        self._signature = _library.SIGNATURES[operation]
        self._cache: dict[tuple[Any, ...], _Prepared] = {}

    def allocate(self, tensors: Tensors, options: Sequence[Any]) -> Tensors:
        """Uninitialised results. It works on fake tensors too."""
        self._common_device(tensors)
        named = zip((*self.tensors, *self.options), (*tensors, *options), strict=True)
        made = self._allocate(SimpleNamespace(**dict(named)))
        return tuple(made.get(name) for name in self.results)

    def launch(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensors:
        """The hot path. It calls no helpers, and keys on whatever is cheapest to read and hash."""
        layouts = list(options)
        addresses = []
        for tensor in tensors:
            if tensor is None:
                layouts.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                strides = tensor.is_contiguous() or tensor.stride()
                alignment = address & _ALIGNMENT_MASK
                layouts += tensor.shape, strides, tensor.dtype, tensor.device, alignment
        key = tuple(layouts)
        prepared = self._cache.get(key)
        if prepared is None:
            if len(self._cache) >= _CACHED_CALLS:
                self._cache.clear()
            prepared = self._cache[key] = self._prepare(tensors, options)
        call, gpu, result_layouts = prepared

        words = call.words[:]
        if gpu is None:
            empty, stream = _empty_strided_cpu, 0
        elif gpu == _current_gpu():
            empty = _empty_strided_cuda
            stream = words[STREAM] = _raw_stream(gpu)
        else:
            with torch.cuda.device(gpu):
                return self.launch(tensors, options)

        results: list[Tensor | None] = [None] * len(self.results)
        for place, layout in result_layouts:
            result = results[place] = empty(*layout)
            addresses.append(result.data_ptr())
        for word, address in zip(call.address_words, addresses):  # noqa: B905 (keywords cost time)
            words[word] = address
        if call.workspace_bytes:
            # Freed on return: torch reuses it only for later work on this stream.
            workspace = empty((call.workspace_bytes,), (1,), torch.uint8)
            words[WORKSPACE] = workspace.data_ptr()

        start = words.buffer_info()[0]
        if status := run(call.device, start, start + call.exec_offset) or poll(call.device, stream):
            raise _library.failure(status)
        return results

    def _prepare(self, tensors: Tensors, options: tuple[Any, ...]) -> _Prepared:
        named_options = dict(zip(self.options, options, strict=True))
        packed = _options.pack(self.operation, named_options)
        device = self._common_device(tensors)
        results = self.allocate(tensors, options)
        named = zip((*self.tensors, *self.results), (*tensors, *results), strict=True)
        views = {name: self._view(name, tensor) for name, tensor in named if tensor is not None}
        kernel, last = named_options.get("kernel"), _options.pack_last(named_options)
        call = Call(_open(device), self._signature, packed, views, kernel, last)
        layouts = [
            (place, (tuple(result.shape), result.stride(), result.dtype))
            for place, result in enumerate(results)
            if result is not None
        ]
        return _Prepared(call, device.index if device.type == "cuda" else None, layouts)

    def _common_device(self, tensors: Tensors) -> torch.device:
        named = zip(self.tensors, tensors, strict=True)
        (first, device), *others = ((name, t.device) for name, t in named if t is not None)
        for name, other in others:
            if other != device:
                raise Error(f"{self.operation}: {name} is on {other}, but {first} is on {device}")
        return device

    def _view(self, name: str, tensor: Tensor) -> View:
        shape, stride = tuple(tensor.shape), tensor.stride()
        if tensor.dtype in _DTYPES:
            return View(tensor.data_ptr(), _DTYPES[tensor.dtype], shape, stride)
        if self._signature.operands[name].bytes_only and tensor.dim() == 2:
            size = tensor.itemsize
            byte_stride = (stride[0] * size, 1 if shape[1] == 1 else stride[1])
            return View(tensor.data_ptr(), DType.U8, (shape[0], shape[1] * size), byte_stride)
        raise Error(
            f"{self.operation}: {name} is {tensor.dtype}; libmoe computes in float32, float16 or "
            "bfloat16, with int32 or int64 indices"
        )
