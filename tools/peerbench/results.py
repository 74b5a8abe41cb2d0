"""The results file. Reading it needs neither PyTorch nor a GPU."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .cases import Case, Shape

LIBMOE = "libmoe"
COMPAT = "libmoe.compat"
YARDSTICK = "bare products"

Result = dict[str, Any]


@dataclass
class Row:
    """One case, and the results of the peers that were checked and timed on it."""

    label: str
    shape: Shape
    baseline: str | None
    peers: dict[str, Result] = field(default_factory=dict)

    def seconds(self, peer: str, step: str) -> float | None:
        return float(self.peers[peer]["seconds"][step]) if peer in self.peers else None

    def teraflops(self, peer: str, step: str) -> float | None:
        seconds = self.seconds(peer, step)
        passes = 2 if step == "backward" else 1
        return seconds and passes * self.peers[peer]["flops"] / seconds / 1e12

    def lead(self, step: str, over: Iterable[str] | None = None) -> float | None:
        """How many times as fast libmoe is as the best of some peers; by default, of all."""
        rivals = self.peers.keys() - {LIBMOE, COMPAT, YARDSTICK} if over is None else over
        best = min(filter(None, (self.seconds(peer, step) for peer in rivals)), default=None)
        ours = self.seconds(LIBMOE, step)
        return best and ours and best / ours

    def fact(self, name: str) -> float | None:
        """A figure of the case, which is the same for every peer."""
        return next((float(r[name]) for r in self.peers.values() if name in r), None)


@dataclass
class Results:
    command: str
    date: str
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    @staticmethod
    def read(path: Path) -> "Results":
        try:
            return Results(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a results file: {error}") from error

    def write(self, path: Path) -> None:
        """Replaces the file in one step, so that an interrupted run leaves a whole one."""
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    def add(self, case: Case, peer: str, outcome: Result) -> None:
        names = {"suite": case.suite, "case": case.label, "baseline": case.baseline, "peer": peer}
        self.results.append({**names, "shape": list(case.shape), **outcome})

    def rows(self, suite: str) -> list[Row]:
        rows: dict[tuple[str, Shape], Row] = {}
        for result in self.results:
            if result["suite"] == suite and "seconds" in result:
                key = result["case"], Shape(*result["shape"])
                row = rows.setdefault(key, Row(*key, result["baseline"]))
                row.peers[result["peer"]] = result
        return list(rows.values())


def peers_of(rows: Iterable[Row]) -> list[str]:
    """libmoe first and the yardstick last."""
    names = dict.fromkeys(peer for row in rows for peer in row.peers)
    return sorted(names, key=lambda name: {LIBMOE: 0, COMPAT: 1, YARDSTICK: 3}.get(name, 2))
