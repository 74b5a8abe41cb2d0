"""Worker processes, so that a peer that crashes or hangs costs only its own result.

Compiling takes far longer than timing. So the workers first rehearse a suite's jobs all at once,
and then take the device one at a time, each for the jobs that it has compiled."""

import gc
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from .measure import Job, measure, still_works

Outcome = dict[str, Any]

# The share of the device's memory that jobs may be expected to fill at once.
MEMORY_SHARE = 0.7

# More than this after a job is tensors caught in cycles, and worth the time of a collection.
LEFTOVER_BYTES = 256 << 20

# Workers fork from a process that has imported PyTorch and has not touched the device.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo"])


def serve(connection: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Peers print, and stdout is for the tables.
    gc.freeze()  # Collections then skip the objects of the imports.
    healthy = True
    while healthy and (job := connection.recv()):
        outcome = measure(job)
        healthy = outcome["status"] == "ok" or still_works(job.device)
        if healthy:
            if torch.cuda.memory_allocated() > LEFTOVER_BYTES:
                gc.collect()
            torch.cuda.empty_cache()
        connection.send((outcome, healthy))


class Worker:
    """Starts its process when there is work, and again after losing it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.process: multiprocessing.process.BaseProcess | None = None

    def start(self, job: Job) -> None:
        if self.process is None:
            self.connection, theirs = PROCESSES.Pipe()
            self.process = PROCESSES.Process(target=serve, args=(theirs,))
            self.process.start()
            theirs.close()
        self.job = job
        self.started = time.monotonic()
        self.connection.send(job)

    @property
    def patience(self) -> float:
        """Seconds until the job has taken too long."""
        return max(0.0, self.started + self.timeout - time.monotonic())

    def finish(self) -> Outcome:
        outcome: Outcome = {"status": "failed", "reason": f"no result in {self.timeout:g} s"}
        healthy = False
        try:
            if self.connection.poll(self.patience):
                outcome, healthy = self.connection.recv()
        except (EOFError, ConnectionError):
            outcome["reason"] = f"its process ended with status {self.stop()}"
        if not healthy:
            self.stop()
        return {**outcome, "wall_seconds": round(time.monotonic() - self.started, 2)}

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join()
        return process.exitcode


def kernels_of(job: Job) -> tuple[object, str]:
    """Jobs that differ only in their loads share a worker, so that a peer tunes once for them."""
    return (job.case.operation, job.case.shape, job.case.options), job.peer


class Pool:
    def __init__(self, workers: int, timeout: float, memory: int) -> None:
        self.workers = [Worker(timeout) for _ in range(workers)]
        self.memory = MEMORY_SHARE * memory
        self.latest: dict[tuple[object, str], Worker] = {}

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()

    def together(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Runs as many jobs at once as there are workers and memory for."""
        waiting = deque(jobs)
        busy: list[Worker] = []
        while waiting or busy:
            idle = [worker for worker in self.workers if worker not in busy]
            room = self.memory - sum(worker.job.bytes for worker in busy)
            job = next((job for job in waiting if job.bytes <= room or not busy), None)
            if idle and job:
                # One that has run this peer before has its imports and kernels loaded.
                known = {worker for (_, peer), worker in self.latest.items() if peer == job.peer}
                worker = next((worker for worker in idle if worker in known), idle[-1])
                waiting.remove(job)
                worker.start(job)
                self.latest[kernels_of(job)] = worker
                busy.append(worker)
                continue
            ready = wait([w.connection for w in busy], min(w.patience for w in busy))
            for worker in [w for w in busy if w.connection in ready or not w.patience]:
                busy.remove(worker)
                yield worker.job, worker.finish()

    def alone(self, job: Job) -> Outcome:
        """Runs a job while all other workers rest, in the one that rehearsed it."""
        worker = self.latest[kernels_of(job)]
        worker.start(job)
        return worker.finish()
