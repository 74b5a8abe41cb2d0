#!/usr/bin/env python3
"""Measures what Python adds to the C calls of every function of libmoe.torch and libmoe.compat.

It runs on the GPU if there is one, and otherwise on the CPU. Times are the host's microseconds:

  whole   an eager call. It is left out on the CPU, where the host also does the arithmetic
  Python  the same with moe_run left out
  new     that again, for shapes and strides that the binding has not met

Then come the number of C calls, and torch's own kernels with the MiB that they write and the number
that wait for the device. torch.clone, of one number, shows what any operation costs.

A shape's options are dtype, int, pad and transposed, as for `moe bench`; autocast=1, with f32
parameters; x=expanded; and grad=expanded or grad=transposed, for the results' gradients.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from width import Shape, parse_shapes

GPU = torch.cuda.is_available()
# The GPU is idle at the start of a round, and these calls fill a small part of its launch queue, so
# the host never waits. Slow cases stop after fewer rounds.
CALLS, ROUNDS, SECONDS = 12, 15, 0.1

# Does what a call needs first, and returns the call.
Ready = Callable[[], Callable[[], Any]]


def microseconds(ready: Ready) -> float:
    """The median round's mean. Each starts with an untimed call, as waiting cools the caches."""
    rounds: list[float] = []
    while len(rounds) < ROUNDS and CALLS * sum(rounds) < SECONDS:
        if GPU:
            torch.cuda.synchronize()
        times = []
        for _ in range(1 + CALLS):
            call = ready()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        rounds.append(statistics.mean(times[1:]))
    return 1e6 * statistics.median(rounds)


class Kernels(TorchDispatchMode):
    """Counts libmoe's operators, and those of torch's that touch data."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: Counter[str] = Counter()
        self.c_calls = self.bytes = self.waits = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if op.namespace == "libmoe":
            self.c_calls += 1
        elif not (op.is_view or "empty" in name or name in ("_unsafe_view", "resize_")):
            self.names[name] += 1
            self.bytes += sum(t.nbytes for t in tree_leaves(results) if torch.is_tensor(t))
            self.waits += torch.Tag.data_dependent_output in op.tags
        return results

    def __str__(self) -> str:
        names = " ".join(self.names.elements())
        return f"{self.c_calls:2} {self.bytes / 2**20:8.1f} {self.waits:5}  {names}"


def differentiable(results: Any) -> list[Tensor]:
    return [t for t in tree_leaves(results) if torch.is_tensor(t) and t.requires_grad]


def gradient_like(result: Tensor, layout: str) -> Tensor:
    if layout == "expanded":
        return result.new_empty(()).expand(result.shape)
    return result.new_empty(result.shape[::-1]).t() if layout else result.new_empty(result.shape)


def backward_of(call: Callable[[], Any], leaves: Sequence[Tensor], layout: str) -> Ready:
    gradients = [gradient_like(result, layout) for result in differentiable(call())]

    def ready() -> Callable[[], Any]:
        for leaf in leaves:
            leaf.grad = None
        return partial(torch.autograd.backward, differentiable(call()), gradients)

    return ready


def figures(ready: Ready) -> str:
    from libmoe.torch._launch import Launcher

    whole = f"{microseconds(ready):.1f}" if GPU else "-"
    with without_kernels():
        python = microseconds(ready)
        with mock.patch.object(Launcher, "_cache", property(lambda _: {}), create=True):
            new = microseconds(ready)
        call = ready()
        with Kernels() as kernels:
            call()
    return f"{whole:>7} {python:9.1f} {new:9.1f} {kernels}"


def without_kernels() -> Any:
    from libmoe.torch import _repeat

    return mock.patch.dict(_repeat.SCOPE, run=lambda *_: 0)


def report(shape: Shape, only: Sequence[str]) -> None:
    from public_calls import DTYPES, public_calls

    device = "cuda" if GPU else "cpu"
    with torch.device(device):
        calls, leaves = public_calls(shape)
    if unknown := set(only) - calls.keys():
        raise SystemExit(f"there is no {', '.join(unknown)}; there are {', '.join(calls)}")
    print(f"\n{shape!s:66} {'whole':>7} {'Python':>9} {'new':>9}  C {'MiB':>8} waits")
    dtype, autocast = DTYPES[shape.option("dtype", "bf16")], shape.option("autocast") == "1"
    for name in only or calls:
        call = calls[name]
        with torch.autocast(device, dtype if autocast else None, enabled=autocast):
            passes: dict[str, Ready] = {"inference": partial(partial, call)}
            with without_kernels():
                if differentiable(call()):
                    backward = backward_of(call, leaves, shape.option("grad"))
                    passes |= {"forward": passes["inference"], "backward": backward}
            for kind, ready in passes.items():
                with torch.set_grad_enabled(kind != "inference"):
                    print(f"{name:56} {kind:9}", figures(ready).rstrip())


def first_call_milliseconds() -> float:
    """Of one token of Qwen3's layer on a GPU. libmoe must not have been imported yet."""
    hidden, width, experts, top_k = (2048, 768, 128, 8) if GPU else (1, 1, 1, 1)
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda" if GPU else "cpu")
    x, router = normal(1, hidden), normal(experts, hidden)
    w1, w2 = normal(experts, 2 * width, hidden), normal(experts, hidden, width)
    if GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    import libmoe.torch as moe

    moe.layer(x, router, w1, w2, top_k)
    moe.synchronize(x.device)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="FUNCTION")
    options = parse_shapes(parser)
    print(f"Import and first call: {first_call_milliseconds():.0f} ms")
    for shape in options.shapes:
        report(shape, options.only)


if __name__ == "__main__":
    main()
