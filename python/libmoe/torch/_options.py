"""The scalar arguments of the operations: their place in a torch schema and in a C struct."""

import ctypes
import functools
import numbers
import struct
from typing import Any, Literal, get_args

from libmoe._library import Error

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]
GroupScore = Literal["max", "top2"]
Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
GateLayout = Literal["concatenated", "interleaved", "none"]

# moe_routing and moe_activation, member by member.
ROUTING = "top_k score renormalize scale groups keep_groups group_score replay"
ACTIVATION = "activation gate_layout alpha beta limit"

# Each lists the names of a C enum in its order.
_CHOICES = {
    "score": get_args(Score),
    "group_score": get_args(GroupScore),
    "activation": get_args(Function),
    "gate_layout": get_args(GateLayout),
}
_MEMBERS = {
    **dict.fromkeys(_CHOICES, "str"),
    **dict.fromkeys(("top_k", "groups"), "int"),
    **dict.fromkeys(("keep_groups", "align", "capacity"), "int?"),
    **dict.fromkeys(("renormalize", "replay", "accumulate"), "bool"),
    **dict.fromkeys(("skip_unowned", "keep_unrouted", "overwrite_h"), "bool"),
    **dict.fromkeys(("scale", "alpha", "beta"), "float"),
    "limit": "float?",
}
# C reads 0 as "the default", which is not what a caller who wrote 0 means.
_NEVER_ZERO = {"scale", "alpha", "limit", "groups", "keep_groups", "align", "capacity"}

# The options that are no member of an argument struct decide which results there are.
SCHEMA_TYPES = _MEMBERS | {
    "train": "bool",
    "dtype": "ScalarType",
    "local_experts": "SymInt",
    "token_count": "SymInt?",
    "kernel": "str?",
}


def _pack_member(name: str, value: Any) -> bytes:
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise ValueError(f"expected one of {', '.join(_CHOICES[name])}")
        value = _CHOICES[name].index(value)
    elif value is None and _MEMBERS[name].endswith("?"):
        value = 0
    elif not isinstance(value, numbers.Real):  # a tensor could change behind the cached call
        raise ValueError("expected a Python number")
    elif name in _NEVER_ZERO and ctypes.c_float(float(value)).value == 0:
        raise ValueError("it must not be zero")
    return struct.pack("f" if _MEMBERS[name].startswith("float") else "i", value)


@functools.lru_cache(maxsize=1024)
def pack(operation: str, names: tuple[str, ...], values: tuple[Any, ...]) -> bytes:
    """The members that lie between an argument struct's header and its first tensor."""
    packed = b""
    for name, value in zip(names, values, strict=True):
        try:
            packed += _pack_member(name, value) if name in _MEMBERS else b""
        except (ValueError, OverflowError, struct.error) as error:
            raise Error(f"{operation}: {name} is {value!r}: {error}") from None
    return packed
