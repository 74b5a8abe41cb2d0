"""One peer on one case, inside a worker: run, check, then time."""

import importlib
import importlib.metadata
import os
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import layer, movement, roster, timing
from .cases import Case
from .results import YARDSTICK
from .trial import Peer, Step, Trial, WrongResultError, judge

# The share of the window that each of a peer's alternative settings gets.
AUDITION = 0.05

# With fewer rows an expert, inference is bound by memory, and the clock speed does not show.
HEAVY_ROWS = 128

TUNING_CLOCK = timing.TuningClock()


@dataclass(frozen=True)
class Job:
    case: Case
    peer: str
    device: str
    # Seconds to time for. At 0 the job only checks, and at None it only runs, which compiles.
    window: float | None

    @property
    def heavy(self) -> bool:
        """Whether it brings a GPU to its power limit."""
        shape = self.case.shape
        prefill = self.case.operation == "infer" and shape.slots >= HEAVY_ROWS * shape.experts
        return self.device == "cuda" and (prefill or self.case.operation == "train")

    @property
    def bytes(self) -> int:
        """A generous guess at the device memory that it takes."""
        shape = self.case.shape
        weights = 2 * shape.experts * shape.expert_elements
        rows = 2 * shape.slots * (3 * shape.hidden + 6 * shape.width)
        gradients = weights if self.case.operation == "train" else 0
        copies = 3 if self.case.suite == "rows" else 1
        return (weights + gradients + copies * rows) * (1 if self.window is None else 3)


def describe(device: str) -> dict[str, Any]:
    machine = {"device": platform.machine() + " CPU", "torch": str(torch.__version__)}
    if device == "cpu":
        return {**machine, "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU; --device cpu tries the benchmark on tiny shapes")
    card = torch.cuda.get_device_properties(device)
    return {**machine, "device": card.name, "memory": card.total_memory, "cuda": torch.version.cuda}


@cache
def open_device(name: str) -> torch.device:
    device = torch.device(name)
    torch.set_num_threads(1)
    if device.type == "cuda":
        # The default stream cannot be captured, and a backward pass follows its forward's stream.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        vars(importlib.import_module("triton.testing"))["do_bench"] = TUNING_CLOCK
        # Triton's and QuACK's autotuners would otherwise store the choices of a rehearsal.
        os.environ.update(TRITON_CACHE_AUTOTUNING="0", QUACK_FORCE_CACHE_UPDATE="1")
    return device


def still_works(device: str) -> bool:
    """False once a kernel's fault or a broken capture has spoilt this process."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


@cache
def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
        return getattr(sys.modules.get(package), "__version__", "unknown")


def make_trial(case: Case, peer: Peer, module: ModuleType, device: torch.device) -> Trial:
    torch.manual_seed(0)
    if peer.name == YARDSTICK:
        return layer.bare_products(case, device)
    makers: dict[str, Callable[..., Trial]] = {"train": layer.train, "infer": layer.infer}
    case = replace(case, options=replace(case.options, **peer.prefers))
    return makers.get(case.operation, movement.move)(case, partial(peer.adapter, module), device)


def run(steps: Sequence[Step]) -> list[Tensor]:
    return [result for step in steps for result in step()]


def memory(trial: Trial, forward: Step, backward: Step) -> dict[str, float]:
    """What forward keeps for backward, x included; and the peak beyond the inputs and weights."""

    def requested(when: str) -> int:
        """Without the allocator's rounding, which depends on what it happens to have cached."""
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{when}"])

    before = requested("current")
    torch.cuda.reset_peak_memory_stats()
    (out,) = forward()
    kept = requested("current") - before - out.nbytes + trial.facts["x_bytes"]
    backward()
    return {"kept_bytes": kept, "peak_bytes": requested("peak") - before}


def check_and_time(trial: Trial, graph: bool, window: float, heavy: bool) -> dict[str, Any]:
    expected = trial.expected()
    figures: dict[str, Any] = {**trial.facts, "graph": graph, "error": 0.0}
    checked: list[Sequence[timing.Action]] = []
    for setting in trial.settings:
        steps = list(setting.values())
        run(steps)
        if torch.cuda.is_initialized() and "x_bytes" in trial.facts:
            figures |= memory(trial, *steps)
        actions, results = timing.capture(steps) if graph else (steps, [])
        trial.reset()
        for action in actions:
            results += action() or []
        figures["error"] = max(figures["error"], judge(results, expected))
        checked.append(actions)
    if window:
        if len(checked) > 1:
            checked.sort(key=lambda actions: sum(timing.medians(actions, AUDITION * window)))
        medians = (timing.steady_medians if heavy else timing.medians)(checked[0], window)
        seconds = [median / trial.calls for median in medians]
        figures["seconds"] = dict(zip(trial.settings[0], seconds, strict=True))
    return figures


def failure(status: str, error: Exception) -> dict[str, Any]:
    return {
        "status": status,
        "reason": f"{type(error).__name__}: {error}".strip().splitlines()[0],
        "traceback": "".join(traceback.format_exception(error))[-3000:],
    }


def attempt(job: Job, peer: Peer) -> dict[str, Any]:
    device = open_device(job.device)
    try:
        module = importlib.import_module(peer.module)
    except ModuleNotFoundError as error:
        return {"status": "missing", "reason": str(error)}
    TUNING_CLOCK.start_job(bool(job.window))
    trial = make_trial(job.case, peer, module, device)
    if job.window is None:
        for setting in trial.settings:
            run(list(setting.values()))
        return {"status": "ok"}
    figures = check_and_time(trial, peer.graph and device.type == "cuda", job.window, job.heavy)
    figures["configurations_tuned"] = TUNING_CLOCK.configurations
    return {
        "status": "ok",
        "window": job.window,
        "version": version(peer.package),
        "note": peer.note,
        **figures,
    }


def measure(job: Job) -> dict[str, Any]:
    """The job's figures, or the reason why there are none."""
    peer = next(peer for peer in roster.ROSTER[job.case.operation] if peer.name == job.peer)
    try:
        return attempt(job, peer)
    except WrongResultError as error:
        return failure("wrong", error)
    except Exception as error:  # A peer may raise anything.
        return failure("failed", error)
