#!/usr/bin/env python3
"""Times libmoe beside every other MoE library that is installed, and prints Markdown tables.

Each result is checked against plain PyTorch before it is timed. A peer that is missing, fails or
is wrong is recorded with the reason. The exit status is 1 if libmoe itself has such a record.

suites:
  training   the whole layer, forward and backward, with the memory kept and at the peak
  inference  the whole layer in a CUDA graph, with cold weights
  rows       routing and row movement
  skew       training with uneven loads, against uniform ones
  options    each option of the layer, against the plain case
  drawn      training on ten shapes drawn from --seed
  sweep      inference from 1 to 32768 tokens, with uneven loads

peers, by package:
  sonic-moe, vllm, transformers, liger-kernel, megablocks, transformer-engine, flag-gems;
  scattermoe (github.com/shawntan/scattermoe); triton_kernels (in Triton's repository, 3.5)
"""

import argparse
import datetime
import json
import math
import os
import shlex
import sys
from pathlib import Path

from peerbench import cases, tables
from peerbench.results import COMPAT, LIBMOE, Results

SUITES = (*cases.TABLES, *cases.FURTHER)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--suites",
        nargs="+",
        choices=(*SUITES, "all"),
        default=cases.TABLES,
        metavar="SUITE",
        help="in this order, or 'all' (default: the first three)",
    )
    add("--peers", nargs="*", metavar="NAME", help="only these beside libmoe (default: all)")
    add("--further-peers", nargs="*", metavar="NAME", help="likewise, for the last four suites")
    add(
        "--window",
        nargs="+",
        type=seconds,
        default=[0.5],
        metavar="SECONDS",
        help="how long to time a peer on a case, in all suites or in each; 0 only checks (0.5)",
    )
    add("--loads", type=Path, metavar="JSON", help='for skew: {"name": [64 counts of slots], ...}')
    add("--seed", type=int, default=0, help="for drawn (0)")
    add("-o", "--output", type=Path, default=Path("peers.json"), help="the results (peers.json)")
    add("--charts", type=Path, metavar="FOLDER", help="draw SVG charts there; needs matplotlib")
    add("--show", type=Path, metavar="JSON", help="measure nothing, and show these results")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries tiny shapes (cuda)")
    add("--workers", type=count, default=min(16, os.cpu_count() or 1), help="processes (cores)")
    add("--timeout", type=seconds, default=900, help="seconds for a peer on a case (900)")
    return parser


def read_loads(path: Path) -> dict[str, list[float]]:
    experts, top_k = cases.OLMOE.experts, cases.OLMOE.top_k
    try:
        named = json.loads(path.read_bytes())
        loads = {name: [float(load) for load in counts] for name, counts in named.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} must hold a JSON object of lists of numbers: {error}") from error
    for name, counts in loads.items():
        valid = len(counts) == experts and all(0 <= load < math.inf for load in counts)
        if not valid or not 0 < top_k * max(counts) <= sum(counts):
            raise ValueError(
                f"{path}: {name} must be {experts} counts, none negative or over 1/{top_k} of all"
            )
    return loads


def measure(args: argparse.Namespace) -> Results:
    loads = read_loads(args.loads) if args.loads else {}
    suites = SUITES if "all" in args.suites else args.suites
    windows = args.window * len(suites) if len(args.window) == 1 else args.window
    if len(windows) != len(suites):
        raise ValueError(f"--window takes one value, or one for each of the {len(suites)} suites")
    if not args.output.parent.is_dir() or args.output.is_dir():
        raise ValueError(f"--output {args.output} must name a file in a folder that exists")
    # Imported late, since --help and --show need no PyTorch.
    from peerbench import roster
    from peerbench.measure import Job, describe
    from peerbench.pool import Pool
    from peerbench.run import run

    for name in (args.peers or []) + (args.further_peers or []):
        if name not in roster.NAMES:
            raise ValueError(f"no peer is called {name!r}; there are: {', '.join(roster.NAMES)}")

    def jobs(suite: str, window: float) -> list[Job]:
        further = suite in cases.FURTHER and args.further_peers is not None
        names = args.further_peers if further else args.peers
        return [
            Job(cases.shrunk(case) if args.device == "cpu" else case, name, args.device, window)
            for case in cases.suite(suite, loads, args.seed)
            for name in (peer.name for peer in roster.entrants(case))
            if names is None or name in (LIBMOE, COMPAT, *names)
        ]

    command = shlex.join(["tools/peers.py", *sys.argv[1:]])
    results = Results(command, str(datetime.date.today()), describe(args.device))
    pool = Pool(args.workers, args.timeout, results.machine["memory"])
    run(pool, list(map(jobs, suites, windows)), results, args.output)
    return results


def main() -> int:
    args = make_parser().parse_args()
    try:
        results = Results.read(args.show) if args.show else measure(args)
        print(tables.markdown(results))
        if args.charts:
            from peerbench.charts import draw

            draw(results, args.charts)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"peers.py: {error}", file=sys.stderr)
        return 2
    return any(r["peer"] in (LIBMOE, COMPAT) and r["status"] != "ok" for r in results.results)


if __name__ == "__main__":
    sys.exit(main())
