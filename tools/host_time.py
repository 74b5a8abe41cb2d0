#!/usr/bin/env python3
"""Measures what eager calls of `libmoe.torch` cost the host: the first, and each later one."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

# The GPU is idle at the start of a round, and these calls fill a small part of its launch queue, so
# the host never waits.
CALLS, ROUNDS = 12, 15
TOKENS = (1, 8, 64, 512, 4096, 16384)
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8


def microseconds(call: Callable[[], object]) -> float:
    """The median round's mean. Each starts with an untimed call, as waiting cools the caches."""
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        call()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS)
    return 1e6 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    router, tokens = normal(EXPERTS, HIDDEN), normal(max(TOKENS), HIDDEN)
    w1, w2 = normal(EXPERTS, 2 * WIDTH, HIDDEN), normal(EXPERTS, HIDDEN, WIDTH)
    torch.cuda.synchronize()

    start = time.perf_counter()
    import libmoe.torch as moe

    moe.layer(tokens[:1], router, w1, w2, TOP_K)
    torch.cuda.synchronize()
    print(f"Import and first call: {1e3 * (time.perf_counter() - start):.0f} ms\n")

    print("| Microseconds at T | layer | experts | route | plan | gather | combine |")
    print("|---" * 7 + "|")
    for count in TOKENS:
        x = tokens[:count]
        logits = moe.layer(x, router, w1, w2, TOP_K)[1]
        ids, weights, plan = moe.route_and_plan(logits, TOP_K)
        calls = (
            partial(moe.layer, x, router, w1, w2, TOP_K, renormalize=True),
            partial(moe.experts, x, ids, weights, w1, w2),
            partial(moe.route, logits, TOP_K),
            partial(moe.plan, ids, EXPERTS),
            partial(moe.gather, x, plan),
            partial(moe.combine, moe.gather(x, plan), plan, weights),
        )
        print(f"| {count} |", *(f"{microseconds(call):.1f} |" for call in calls))


if __name__ == "__main__":
    main()
