"""A whole run: each suite is rehearsed, then measured, and every result is saved as it comes."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from .measure import Job
from .pool import Outcome, Pool
from .results import Results


def outcomes(pool: Pool, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
    if not any(job.window for job in jobs):
        yield from pool.together(jobs)
        return
    rehearsed = dict(pool.together([replace(job, window=None) for job in jobs]))
    for job in jobs:
        rehearsal = rehearsed[replace(job, window=None)]
        # A failure may have come from sharing the device, but a loss of the process would recur.
        hopeless = rehearsal["status"] != "ok" and "traceback" not in rehearsal
        yield job, rehearsal if hopeless else pool.alone(job)


def summary(outcome: Outcome) -> str:
    times = [f"{step} {1e6 * time:.1f} us" for step, time in outcome.get("seconds", {}).items()]
    return ", ".join(filter(None, (outcome["status"], outcome.get("reason"), *times)))


def run(pool: Pool, suites: list[list[Job]], results: Results, path: Path) -> None:
    with closing(pool):
        for jobs in suites:
            for job, outcome in outcomes(pool, jobs):
                case = job.case
                results.add(case, job.peer, outcome)
                results.write(path)
                where = f"{case.suite}, {case.label}, T={case.shape.tokens}"
                print(f"{where}: {job.peer}: {summary(outcome)}", file=sys.stderr)
