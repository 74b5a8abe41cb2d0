"""A `torch.distributed` process group as the transport of a cluster, with torch's allocator."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from ctypes import byref, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed

from libmoe import _cluster
from libmoe._library import Status, failure
from libmoe.torch._launch import device_handle


class _Callbacks:
    """What the library calls. An exception must not cross into C, so each becomes a status."""

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self.group = weakref.ref(group)
        self.device = device
        self.on_device = device.type == "cuda" and "nccl" in distributed.get_backend_config(group)
        self.blocks: dict[int, Tensor] = {}

    def _bytes_of(self, message: _cluster.Message) -> Tensor:
        if not self.on_device:
            memory = (ctypes.c_uint8 * message.bytes).from_address(message.data)
            return torch.frombuffer(memory, dtype=torch.uint8)
        layout = {"shape": (message.bytes,), "typestr": "|u1", "data": (message.data, False)}
        array = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        return torch.as_tensor(array, device=self.device)

    def _on_stream(self, stream: int) -> contextlib.AbstractContextManager[Any]:
        if self.on_device:
            return torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device))
        return contextlib.nullcontext()

    def exchange(self, _state: None, messages: Any, error: int) -> int:
        listed = messages.contents
        try:
            with self._on_stream(listed.stream):
                operations = [
                    distributed.P2POp(
                        kind, self._bytes_of(one), group=self.group(), group_peer=one.peer
                    )
                    for kind, some in (
                        (distributed.irecv, listed.receives[: listed.receive_count]),
                        (distributed.isend, listed.sends[: listed.send_count]),
                    )
                    for one in some
                ]
                for request in distributed.batch_isend_irecv(operations):
                    request.wait()
        except BaseException as problem:
            _cluster.write_error(error, problem)
            return Status.DEVICE_ERROR
        return 0

    def take(self, _user: None, size: int, mem: Any, error: int) -> int:
        try:
            block = torch.empty(size, dtype=torch.uint8, device=self.device)
        except BaseException as problem:
            _cluster.write_error(error, problem)
            return Status.OUT_OF_MEMORY
        self.blocks[block.data_ptr()] = block
        mem[0] = _cluster.Mem(block.data_ptr(), 0)
        return 0

    def give_back(self, _user: None, mem: _cluster.Mem) -> None:
        del self.blocks[mem.handle]


class Cluster:
    """One rank's `moe_cluster`. Every rank of the group makes it at the same point."""

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        callbacks = _Callbacks(group, device)
        backend = b"hip" if torch.version.hip else b"cuda"
        transport = _cluster.Transport(
            size=ctypes.sizeof(_cluster.Transport),
            rank=group.rank(),
            ranks=group.size(),
            backend=backend if callbacks.on_device else None,
            exchange=_cluster.ExchangeFunction(callbacks.exchange),
        )
        allocator = _cluster.Allocator(
            take=_cluster.TakeFunction(callbacks.take),
            give_back=_cluster.GiveBackFunction(callbacks.give_back),
        )
        self._called_from_c = (transport, allocator)
        self.blocks = callbacks.blocks
        self.device = device
        self.handle = c_void_p()
        opened = c_void_p(device_handle(device))
        if status := _cluster.open_cluster(
            opened, byref(transport), byref(allocator), byref(self.handle)
        ):
            raise failure(status)
        weakref.finalize(self, _cluster.close_cluster, self.handle).atexit = False

    @contextlib.contextmanager
    def or_refuse(self) -> Iterator[None]:
        """For the work before a call. If it raises, the other ranks' call fails too."""
        try:
            yield
        except Exception as error:
            _cluster.refuse(self.handle, str(error).encode(errors="replace"))
            raise


_clusters: weakref.WeakKeyDictionary[distributed.ProcessGroup, dict[torch.device, Cluster]]
_clusters = weakref.WeakKeyDictionary()


def cluster_of(group: distributed.ProcessGroup, device: torch.device) -> Cluster:
    """Layers share one cluster for each group and device."""
    clusters = _clusters.setdefault(group, {})
    if device not in clusters:
        clusters[device] = Cluster(group, device)
    return clusters[device]
