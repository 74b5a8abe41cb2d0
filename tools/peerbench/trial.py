"""What an operation hands to the harness, and how its results are judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# A step enqueues work and returns its results.
Step = Callable[[], Sequence[Tensor]]

# Two right bf16 layers differ by up to 2% in a row; a row that lacks one slot of 22 is off by 15%.
TOLERANCE = 0.05


@dataclass(frozen=True)
class Peer:
    """One library's way to do one operation."""

    name: str
    module: str  # imported, and passed to the adapter
    adapter: Callable[..., Any]
    package: str  # the distribution that holds the module
    graph: bool = True  # False if it waits for the device, which rules out a CUDA graph
    prefers: Mapping[str, Any] = field(default_factory=dict)  # overrides the case's Options
    min_tokens: int = 0
    note: str = ""


@dataclass
class Trial:
    """A peer made ready for one case."""

    # Alternative settings, of which the fastest counts. Each has named steps that run in turn.
    settings: list[dict[str, Step]]
    # The right results of all the steps, in order.
    expected: Step
    # How many times a step does the operation, each time on other inputs.
    calls: int = 1
    # Figures that describe the case, such as its operations or bytes.
    facts: dict[str, float] = field(default_factory=dict)
    # Clears whatever the steps add to.
    reset: Callable[[], object] = lambda: None


class WrongResultError(Exception):
    pass


def rotations(bytes_per_call: float) -> int:
    """How many sets of inputs to take in turn, to empty the L2 cache and to hide a launch."""
    return min(16, 4 + int(200e6 / bytes_per_call))


def row_error(found: Tensor, expected: Tensor) -> float:
    """The worst row's distance, relative to its size or, if that is larger, the typical size."""
    if found.shape != expected.shape:
        raise WrongResultError(f"shape {list(found.shape)}, expected {list(expected.shape)}")
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found.long(), expected.long()) else torch.inf
    sizes = torch.linalg.vector_norm(expected, dim=-1, dtype=torch.float32)
    distances = torch.linalg.vector_norm(found - expected, dim=-1, dtype=torch.float32)
    return float((distances / sizes.clamp(min=sizes.square().mean().sqrt())).max())


def judge(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error, or raises if any result is wrong."""
    errors = [row_error(a.detach(), b) for a, b in zip(results, expected, strict=True)]
    for number, error in enumerate(errors):
        if not error <= TOLERANCE:
            raise WrongResultError(f"result {number} is off by {error:.3g} in its worst row")
    return max(errors, default=0.0)
