#!/usr/bin/env python3
"""Measures what `libmoe.torch.layer` costs the host: the first call, and each later one."""

import statistics
import time

import torch

# Few enough that the launch queue never fills, so the host never waits for the GPU.
CALLS, ROUNDS = 50, 40
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8


@torch.no_grad()
def main() -> None:
    shapes = (
        (EXPERTS, HIDDEN),
        (EXPERTS, 2 * WIDTH, HIDDEN),
        (EXPERTS, HIDDEN, WIDTH),
        (512, HIDDEN),
    )
    router, w1, w2, tokens = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in shapes)
    torch.cuda.synchronize()

    start = time.perf_counter()
    from libmoe.torch import layer

    layer(tokens[:1], router, w1, w2, TOP_K)
    torch.cuda.synchronize()
    print(f"import and first call: {1e3 * (time.perf_counter() - start):.0f} ms")

    for count in (1, 8, 64, 512):
        x, times = tokens[:count], []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for _ in range(CALLS):
                layer(x, router, w1, w2, TOP_K, renormalize=True)
            times.append((time.perf_counter() - start) / CALLS)
            torch.cuda.synchronize()
        print(f"T = {count}: {1e6 * statistics.median(times):.1f} us a call")


if __name__ == "__main__":
    main()
