"""Repeats a checked call on other tensors of the same layouts, with as little host work as can be.

A repeat allocates, writes addresses into a copy of the argument struct, and runs. The copy is what
lets threads share it. Loops over the tensors would cost Python a third of that time, so the
function is written out from a template, once for each choice of present arguments and results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from libmoe._library import STREAM, WORKSPACE, Call, failure, poll, run

Tensors = Sequence[Tensor | None]
# Returns the results; or None, having done nothing, for tensors that do not fit.
Repeat = Callable[[Tensors], Tensors | None]

# What the code that torch.compile generates calls, at a fraction of the public functions' cost.
_guards = vars(torch._C._dynamo.guards)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# Kernels choose by alignment up to 16 bytes, and each needs its own workspace.
_ALIGNMENT = 16

# The template's globals.
SCOPE: dict[str, Any] = {"torch": torch, "STREAM": STREAM, "WORKSPACE": WORKSPACE}
SCOPE |= {"run": run, "poll": poll, "failure": failure}
SCOPE |= {"current_gpu": current_gpu, "raw_stream": raw_stream}

_TEMPLATE = """
def bind(call, gpu, fits, empty, offsets, layouts):
    device, exec_offset = call.device, call.exec_offset
    workspace_layout = ((call.workspace_bytes,), (1,), torch.uint8) if call.workspace_bytes else ()
    [{word_names}], [{offset_names}], [{layout_names}] = call.address_words, offsets, layouts

    def repeat(tensors):
        [{arguments}] = tensors
        if not ({absent_are_absent}fits({present})):
            return None
        words = call.words[:]
        {place_arguments}
        if {an_offset_differs}:
            return None
        if gpu is None:
            stream = 0
        elif gpu == current_gpu():
            stream = words[STREAM] = raw_stream(gpu)
        else:
            with torch.cuda.device(gpu):
                return repeat(tensors)
        {place_results}
        if workspace_layout:
            # Freed on return: torch reuses it only for later work on this stream.
            workspace = empty(*workspace_layout)
            words[WORKSPACE] = workspace.data_ptr()
        start = words.buffer_info()[0]
        if status := run(device, start, start + exec_offset) or poll(device, stream):
            raise failure(status)
        return [{results}]

    return repeat
"""


@functools.cache
def _binder(given: tuple[bool, ...], made: tuple[bool, ...]) -> Any:
    arguments = [f"argument{place}" for place in range(len(given))]
    present = [name for name, exists in zip(arguments, given, strict=True) if exists]
    absent = [name for name in arguments if name not in present]
    results = [f"result{place}" if exists else "None" for place, exists in enumerate(made)]
    fresh = [name for name in results if name != "None"]

    def each(names: Sequence[str], form: str = "{0}", between: str = ", ") -> str:
        return between.join(map(form.format, names))

    source = _TEMPLATE.format(
        arguments=each(arguments),
        present=each(present),
        results=each(results),
        word_names=each(present + fresh, "{0}_word"),
        offset_names=each(present, "{0}_offset"),
        layout_names=each(fresh, "{0}_layout"),
        absent_are_absent=each(absent, "{0} is None and ", ""),
        place_arguments=each(present, "words[{0}_word] = {0}_address = {0}.data_ptr()", "; "),
        an_offset_differs=each(
            present, f"{{0}}_address & {_ALIGNMENT - 1} != {{0}}_offset", " or "
        ),
        place_results=each(
            fresh, "{0} = empty(*{0}_layout); words[{0}_word] = {0}.data_ptr()", "; "
        ),
    )
    defined: dict[str, Any] = {}
    exec(compile(source, "<libmoe repeat>", "exec"), SCOPE, defined)
    return defined["bind"]


def repeater(call: Call, device: torch.device, tensors: Tensors, results: Tensors) -> Repeat:
    """For a call that was checked with these arguments and results."""
    present = [tensor for tensor in tensors if tensor is not None]
    given, made = (tuple([t is not None for t in group]) for group in (tensors, results))
    bind: Callable[..., Repeat] = _binder(given, made)
    return bind(
        call,
        device.index if device.type == "cuda" else None,
        _guards["TensorGuards"](*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        _guards[f"_empty_strided_{device.type}"],
        [tensor.data_ptr() % _ALIGNMENT for tensor in present],
        [(tuple(t.shape), t.stride(), t.dtype) for t in results if t is not None],
    )
