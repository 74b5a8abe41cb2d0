"""Clocks: for the figures that are reported, and for the peers' autotuners."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .trial import Step

Action = Callable[[], Any]

# Rounds to queue before waiting. More would only fill the launch queue.
BATCH = 100
# The share of the window that is spent first on warming up.
WARM_UP = 0.3
# At its power limit an H100 starts up to 13% fast, and about once a second it dips as far the other
# way. Neither holds a level for this long, so a span whose thirds agree is on the sustained clock.
STEADY_SECONDS, STEADY_SPREAD = 0.12, 0.025
# Work that has not settled after this many thirds is judged on all of them.
MOST_THIRDS = 12
# An autotuner gets this long for each configuration, and from 3 to 8 calls.
TUNING_SECONDS = 0.01
# The device spins this many cycles before a batch, so that the host gets ahead of it.
HEAD_START = 1_000_000


def capture(steps: Sequence[Step]) -> tuple[Sequence[Action], list[Tensor]]:
    """A CUDA graph for each step, and the tensors that their replays write."""
    pool = torch.cuda.graph_pool_handle()
    replays: list[Action] = []
    results: list[Tensor] = []
    for step in steps:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream()):
            results += step()
        replays.append(graph.replay)
    return replays, results


def rounds(actions: Sequence[Action], count: int) -> list[list[float]]:
    """Runs the actions in turn `count` times, and gives the seconds that each took each time."""
    on_gpu = torch.cuda.is_initialized()

    def mark() -> Any:
        if not on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    if on_gpu:
        torch.cuda._sleep(HEAD_START)
    marks = [mark()]
    for action in list(actions) * count:
        action()
        marks.append(mark())
    if on_gpu:
        marks[-1].synchronize()
    spans = [a.elapsed_time(b) / 1e3 if on_gpu else b - a for a, b in itertools.pairwise(marks)]
    return [spans[start : start + len(actions)] for start in range(0, len(spans), len(actions))]


def batched_rounds(actions: Sequence[Action], count: int) -> list[list[float]]:
    batches = (rounds(actions, min(BATCH, count - done)) for done in range(0, count, BATCH))
    return list(itertools.chain.from_iterable(batches))


def column_medians(samples: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def medians(actions: Sequence[Action], window: float) -> list[float]:
    """Each action's median seconds, over `window` seconds and at least three rounds."""
    (first,) = rounds(actions, 1)
    count = max(3, round(window / sum(first)))
    return column_medians(batched_rounds(actions, count + round(WARM_UP * count))[-count:])


def steady_medians(actions: Sequence[Action], window: float) -> list[float]:
    """The same over the first window in which the clock speed holds, whatever ran before."""
    (first,) = rounds(actions, 1)
    count = math.ceil(max(window, STEADY_SECONDS) / 3 / sum(first))
    thirds = []
    for _ in range(MOST_THIRDS):
        thirds.append(batched_rounds(actions, count))
        levels = [sum(column_medians(third)) for third in thirds[-3:]]
        if len(levels) == 3 and max(levels) <= (1 + STEADY_SPREAD) * min(levels):
            del thirds[:-3]
            break
    return column_medians(itertools.chain.from_iterable(thirds))


def brief(kernel: Action) -> float:
    samples = rounds([kernel], 3)
    more = min(5, int(TUNING_SECONDS / samples[-1][0]) - 3)
    samples += rounds([kernel], more) if more > 0 else []
    return statistics.median(seconds for (seconds,) in samples)


class TuningClock:
    """Stands in for triton.testing.do_bench, which Triton's and QuACK's autotuners both call.

    While workers share the device a time means nothing, so each configuration is only compiled.
    Once a worker has the device alone, those choices are forgotten and made again."""

    def __init__(self) -> None:
        self.alone = False
        self.configurations = 0  # that have been timed

    def __call__(
        self, kernel: Action, quantiles: Sequence[float] = (), **_: object
    ) -> float | list[float]:
        kernel()
        milliseconds = 1e3 * brief(kernel) if self.alone else 1.0
        self.configurations += self.alone
        return [milliseconds] * len(quantiles) or milliseconds

    def start_job(self, alone: bool) -> None:
        self.configurations = 0
        if alone and not self.alone:
            for tuner in gc.get_objects():
                if type(tuner).__name__ == "Autotuner":
                    tuner.cache.clear()
        self.alone = alone
