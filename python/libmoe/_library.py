"""The C API through ctypes. Nothing here knows about PyTorch."""

import ctypes
import enum
import functools
import itertools
import os
import re
import struct
from array import array
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from importlib import resources
from typing import NamedTuple


class Status(enum.IntEnum):
    """Why a call failed: `moe_status` of moe/moe.h."""

    INVALID = 1
    UNSUPPORTED = 2
    UNAVAILABLE = 3
    OUT_OF_MEMORY = 4
    DEVICE_ERROR = 5
    INDEX_FAULT = 6


class Error(RuntimeError):
    """A call that libmoe refused or could not finish. The message names the cause."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message)
        self.status = status


class _COperand(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("offset", c_uint32),
        ("flags", c_uint32),
        ("type", c_int32),
        ("shape", c_char_p),
    )


class _CSignature(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("args_size", c_uint32),
        ("operand_count", c_uint32),
        ("operands", POINTER(_COperand)),
    )


class _CChoice(ctypes.Structure):
    _fields_ = (("workspace_bytes", c_uint64), ("kernel", c_char_p))


def _load() -> ctypes.CDLL:
    path = os.environ.get("MOE_LIBRARY") or str(resources.files("libmoe") / "lib" / "libmoe.so")
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"{error}. Install libmoe with pip, or set MOE_LIBRARY to the libmoe.so of a build."
        ) from error
    library.moe_version.restype = c_char_p
    library.moe_last_error.restype = c_char_p
    library.moe_signature_of.restype = POINTER(_CSignature)
    library.moe_query.argtypes = (c_void_p,) * 4
    library.moe_run.argtypes = (c_void_p,) * 3
    library.moe_sync.argtypes = library.moe_poll.argtypes = (c_void_p,) * 2
    return library


c_api = _load()
run, poll, sync = c_api.moe_run, c_api.moe_poll, c_api.moe_sync


_NESTED_MEMBER = re.compile(r"\b(maps|params|dparams)\.\w+")


def version() -> str:
    return str(c_api.moe_version().decode())


def failure(status: int) -> Error:
    """The exception for this thread's latest failed call."""
    message = c_api.moe_last_error().decode(errors="replace")
    return Error(_NESTED_MEMBER.sub(lambda found: _operand_name(found[0]), message), Status(status))


@functools.cache
def open_device(spec: str) -> int:
    """The `moe_device` for a spec such as "cuda:1". It stays open as long as the process lives."""
    device = c_void_p()
    if status := c_api.moe_open(spec.encode(), None, ctypes.byref(device)):
        raise failure(status)
    return device.value or 0


class Operand(NamedTuple):
    offset: int  # of its moe_tensor in the argument struct, in bytes
    output: bool
    bytes_only: bool  # the operation may copy it without knowing its dtype


class Signature(NamedTuple):
    code: int
    size: int
    operands: dict[str, Operand]


_OPERAND_OUTPUT = 2
_TYPE_BYTES = 1


def _operand_name(member: str) -> str:
    """Flattens nested members: "params.w1" is w1, and "dparams.w1" is dw1."""
    group, _, name = member.rpartition(".")
    return "d" + name if group == "dparams" else name


def _signatures() -> dict[str, Signature]:
    found = {}
    for code in itertools.count(1):
        if not (pointer := c_api.moe_signature_of(code)):
            break
        described = pointer.contents
        operands = {
            _operand_name(operand.name.decode()): Operand(
                operand.offset, bool(operand.flags & _OPERAND_OUTPUT), operand.type == _TYPE_BYTES
            )
            for operand in described.operands[: described.operand_count]
        }
        found[described.name.decode()] = Signature(code, described.args_size, operands)
    return found


SIGNATURES = _signatures()


class DType(enum.IntEnum):
    F32 = 1
    F16 = 2
    BF16 = 3
    I32 = 4
    I64 = 5
    U8 = 6


_HEADER = struct.Struct("II")
# A moe_tensor of each rank.
_TENSORS = [struct.Struct("QQii" + 2 * f"{rank}q{24 - 8 * rank}x") for rank in range(4)]
ABSENT = bytes(_TENSORS[0].size)


def pack_tensor(address: int, dtype: DType, shape: Sequence[int], stride: Sequence[int]) -> bytes:
    """A `moe_tensor`. Axes past the third are cut, as the library refuses such a rank."""
    rank = len(shape)
    if rank > 3:
        shape, stride = shape[:3], stride[:3]
    return _TENSORS[len(shape)].pack(address, 0, dtype, rank, *shape, *stride)


_EXEC_WORDS = 7
# The members of moe_exec, which ends a call's words.
STREAM, WORKSPACE, _WORKSPACE_BYTES, _KERNEL = (word - _EXEC_WORDS for word in (0, 1, 3, 4))


class Call:
    """A checked argument struct and its `moe_exec`, as 64-bit words.

    To run it on other tensors of the same layout, copy `words` and write the addresses into the
    words listed in `address_words`, and into STREAM and WORKSPACE.
    """

    __slots__ = ("_kernel", "address_words", "device", "exec_offset", "words", "workspace_bytes")

    def __init__(
        self,
        device: int,
        signature: Signature,
        options: bytes,
        views: Mapping[str, bytes],
        kernel: str | None,
    ) -> None:
        args = bytearray(signature.size + 8 * _EXEC_WORDS)
        header = _HEADER.pack(signature.size, signature.code) + options
        args[: len(header)] = header
        offsets = [signature.operands[name].offset for name in views]
        for offset, view in zip(offsets, views.values(), strict=True):
            args[offset : offset + len(view)] = view

        self.device = device
        self.words = array("Q", args)
        self.address_words = [offset // 8 for offset in offsets]
        self.exec_offset = signature.size
        if kernel is not None:
            self._kernel = ctypes.create_string_buffer(kernel.encode())
            self.words[_KERNEL] = ctypes.addressof(self._kernel)

        choice = _CChoice()
        start = self.words.buffer_info()[0]
        if status := c_api.moe_query(device, start, start + self.exec_offset, ctypes.byref(choice)):
            raise failure(status)
        self.workspace_bytes = self.words[_WORKSPACE_BYTES] = choice.workspace_bytes
