"""moe/parallel.h through ctypes. Nothing here knows about PyTorch."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)

from libmoe._library import ABSENT, Error, c_api, failure

ERROR_BYTES = 2048


class Message(ctypes.Structure):
    _fields_ = (("peer", c_int32), ("data", c_void_p), ("bytes", c_uint64))


class Exchange(ctypes.Structure):
    _fields_ = (
        ("sends", POINTER(Message)),
        ("receives", POINTER(Message)),
        ("send_count", c_int32),
        ("receive_count", c_int32),
        ("stream", c_void_p),
    )


class Mem(ctypes.Structure):
    _fields_ = (("handle", c_void_p), ("offset", c_uint64))


ExchangeFunction = CFUNCTYPE(c_int, c_void_p, POINTER(Exchange), c_void_p)
TakeFunction = CFUNCTYPE(c_int, c_void_p, c_uint64, POINTER(Mem), c_void_p)
GiveBackFunction = CFUNCTYPE(None, c_void_p, Mem)


class Transport(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("backend", c_char_p),
        ("state", c_void_p),
        ("exchange", ExchangeFunction),
        ("wait", c_void_p),
        ("close", c_void_p),
    )


class Allocator(ctypes.Structure):
    _fields_ = (("user", c_void_p), ("take", TakeFunction), ("give_back", GiveBackFunction))


# The tensors that end moe_parallel_args and moe_parallel_grad_args.
ARGS = "x router router_bias bias logits ids tokens weights w1 b1 w2 b2 counts out"
GRAD_ARGS = "dout dlogits dx dweights drouter drouter_bias dw1 db1 dw2 db2"

open_cluster, close_cluster = c_api.moe_cluster_open, c_api.moe_cluster_close
forward, backward = c_api.moe_parallel_forward, c_api.moe_parallel_backward
refuse, free_pass = c_api.moe_cluster_refuse, c_api.moe_pass_free


def pack(options: bytes, names: str, views: Mapping[str, bytes]) -> bytes:
    """An argument struct: its size, the members that follow that, and its tensors."""
    packed = bytearray(4) + options + bytes(-(4 + len(options)) % 8)
    for name in names.split():
        packed += views.get(name, ABSENT)
    packed[:4] = bytes(c_uint32(len(packed)))
    return bytes(packed)


def write_error(address: int, error: BaseException) -> None:
    """Fills in a `moe_error`."""
    message = f"{type(error).__name__}: {error}".encode(errors="replace")[: ERROR_BYTES - 1] + b"\0"
    ctypes.memmove(address, message, len(message))


def place(
    loads: Sequence[float], speeds: Sequence[float], room: Sequence[int] | None = None
) -> list[int]:
    """Each expert's rank, such that the ranks finish at about the same time.

    Args:
        loads: each expert's work, in any unit.
        speeds: each rank's speed, in any unit. A rank of speed 0 gets no expert.
        room: the most experts that each rank can hold.
    """
    experts, ranks = len(loads), len(speeds)
    if room is not None and len(room) != ranks:
        raise Error(f"place: room has {len(room)} entries, but speeds has {ranks}")
    placement = (c_int32 * experts)()
    if status := c_api.moe_place(
        c_int64(experts),
        (c_double * experts)(*loads),
        ranks,
        (c_double * ranks)(*speeds),
        None if room is None else (c_int32 * ranks)(*room),
        placement,
    ):
        raise failure(status)
    return list(placement)
