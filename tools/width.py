#!/usr/bin/env python3
"""Times every operation on MOE_BACKEND beside its floor, at shapes that nobody tuned for.

A kernel's floor is its operands' bytes or its arithmetic, whichever takes longer on an H100, plus
its launches. A recipe's floor is the sum of its kernels'. The MiB are the workspace.
"""

import argparse
import json
import math
import random
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

BYTES_PER_US, FLOPS_PER_US, F32_FLOPS_PER_US, LAUNCH_US = 3.0e6, 655e6, 60e6, 3.0

# Cases of `moe bench`. A product has H columns in and I out.
KERNELS = {
    "route": "route",
    "route_grad": "route_grad",
    "plan": "plan",
    "plan_chunks": "plan_chunks T={S}",
    "plan_sorted": "plan_sorted",
    "gather": "gather",
    "combine": "combine",
    "combine_wgrad": "combine_wgrad",
    "act": "act",
    "act_grad": "act_grad",
    # As the layer calls them.
    "logits": "matmul -index -offsets wide=1 transposed=0 I={E}",
    "top_k": "route dtype=f32",
    "up": "matmul_act",
    "up_alone": "matmul_act -h",
    "down": "matmul -index skip_unowned=1 H={I} I={H}",
    "scalars": "gather -row_of_slot dtype=f32 T={S} H=1 K=1",
    "dh": "matmul_act_grad transposed={other}",
    "dw2": "matmul_wgrad -x_index +g_index H={I} I={H}",
    "dx": "matmul -index skip_unowned=1 transposed={other} H={W} I={H}",
    "dw1": "matmul_wgrad I={W}",
    "dlogits": "route_grad -logits +weights",
    "drouter": "matmul_wgrad -offsets -x_index transposed=0 I={E}",
    "router_dx": "matmul -index -offsets transposed=1 H={E} I={H}",
}
ROUTER = ["logits", "top_k", "plan"]
ROUTER_GRAD = ["dlogits", "drouter", "router_dx"]
EXPERTS_GRAD = ["scalars", "dh", "scalars", "dw2", "dx", "dw1", "combine"]
RECIPES = {
    "router": ("router transposed=0", ROUTER),
    "router_grad": ("router_grad -logits +weights transposed=0", ROUTER_GRAD),
    "experts": ("experts", ["plan", "up", "down", "combine"]),
    "experts_grad": ("experts_grad", EXPERTS_GRAD),
    "forward": ("forward", [*ROUTER, "up", "down", "combine"]),
    "inference": ("inference", [*ROUTER, "up_alone", "down", "combine"]),
    "backward": ("backward -logits", ROUTER_GRAD + EXPERTS_GRAD),
}


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Shape":
        words = text.split(",")
        if len(words) < 5 or not all(word.isdecimal() for word in words[:5]):
            raise argparse.ArgumentTypeError(f"expected T,H,I,E,K and any options, got '{text}'")
        return cls(tuple(map(int, words[:5])), tuple(words[5:]))

    def __str__(self) -> str:
        return ",".join([*map(str, self.sizes), *self.options])

    def option(self, name: str, default: str = "") -> str:
        return dict(word.partition("=")[::2] for word in self.options).get(name, default)

    def case(self, name: str) -> str:
        sizes = dict(zip("THIEK", self.sizes, strict=True))
        template = KERNELS[name] if name in KERNELS else RECIPES[name][0]
        operation, *words = template.format(
            **sizes,
            S=sizes["T"] * sizes["K"],
            W=2 * sizes["I"],
            other=int("transposed=1" not in self.options),
        ).split()
        given = [f"{letter}={size}" for letter, size in sizes.items()]
        return " ".join([operation, *given, *self.options, *words])


def drawn(seed: int, count: int) -> Iterator[Shape]:
    """Sizes are log-uniform. A layer's forward pass has at most 2 GB and about 3 ms of work."""
    draw = random.Random(seed)

    def between(low: int, high: int, multiple: int = 1) -> int:
        size = math.exp(draw.uniform(math.log(low), math.log(high + 1)))
        return int(size) // multiple * multiple

    while count > 0:
        multiple = draw.choice([8, 8, 8, 1])
        dtype = draw.choice(["bf16", "bf16", "f16", "f32"])
        tokens, experts = between(1, 1 << 18), between(2, 1024)
        hidden, width = between(32, 8192, multiple), between(32, 8192, multiple)
        top_k = between(1, min(experts, 16))
        options = [word for word in ("routing=skewed", "transposed=1") if draw.random() < 0.25]
        elements = 3 * experts * hidden * width + tokens * top_k * (hidden + 3 * width)
        flops = 6 * tokens * top_k * hidden * width
        if elements * (4 if dtype == "f32" else 2) < 2e9 and flops < 3000 * rate_of(dtype):
            count -= 1
            yield Shape((tokens, hidden, width, experts, top_k), (f"dtype={dtype}", *options))


def rate_of(dtype: str) -> float:
    return F32_FLOPS_PER_US if dtype == "f32" else FLOPS_PER_US


def floor_of(result: dict[str, Any]) -> float:
    """Plans and products have two launches: one counts or lays out the work, and one does it."""
    launches = 2 if result["case"].startswith(("plan", "matmul")) else 1
    moving = result["terabytes_per_second"] / BYTES_PER_US
    multiplying = result["tflops"] / rate_of(result["dtype"])
    return float(1e6 * result["microseconds"] * max(moving, multiplying) + launches * LAUNCH_US)


def bench(cases: set[str], options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    command = [options.moe, "bench", "--json", "--no-verify", "--set", "renormalize=1"]
    command += ["--shape", "1,1,1,1,1", "--window", str(options.window), "--kernel", options.kernel]
    output = subprocess.run([*command, *sorted(cases)], stdout=subprocess.PIPE, check=False).stdout
    results = json.loads(output or "{}").get("results")
    if results is None:
        raise SystemExit(2)  # the command has said why
    return {result["case"]: result for result in results if result["status"] == "timed"}


def parse_shapes(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The parser's own arguments, and `shapes`: those given and those drawn."""
    add = parser.add_argument
    add("shapes", nargs="*", type=Shape.parse, help="T,H,I,E,K and options: 9,64,32,8,2,dtype=f32")
    add("--draw", type=int, default=0, metavar="N", help="also draw this many shapes")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    options.shapes += drawn(options.seed, options.draw)
    if not options.shapes:
        parser.error("give shapes, or --draw")
    return options


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*KERNELS, *RECIPES], default=[*KERNELS, *RECIPES])
    add("--over", type=float, default=0, help="print only cases over this many times their floor")
    add("--kernel", default="best", help="a kernel or family to pin")
    add("--window", type=int, default=4, metavar="MS", help="how long to time each case")
    add("--moe", default="moe", help="the command's path")
    return parse_shapes(parser)


def main() -> None:
    options = parse_arguments()
    parts = {name: RECIPES[name][1] if name in RECIPES else [name] for name in options.only}
    needed = {*parts, *(part for names in parts.values() for part in names)}
    shapes = options.shapes
    results = bench({shape.case(name) for shape in shapes for name in needed}, options)

    print(f"{'us':>9} {'floor':>9}  ratio {'MiB':>7}")
    ratios = []
    for shape in shapes:
        for name in parts:
            if any(shape.case(each) not in results for each in [name, *parts[name]]):
                print(f"{'not timed':>34}  {name:13} {shape}")
                continue
            result = results[shape.case(name)]
            floor = sum(floor_of(results[shape.case(part)]) for part in parts[name])
            ratios.append(result["microseconds"] / floor)
            kernels = " ".join(dict.fromkeys(step["kernel"] for step in result["steps"]))
            if ratios[-1] > options.over:
                figures = f"{result['microseconds']:9.1f} {floor:9.1f} {ratios[-1]:6.2f}"
                workspace = result["workspace_bytes"] / 2**20
                print(f"{figures} {workspace:7.1f}  {name:13} {shape}  {kernels}")
    if ratios:
        slow = sum(ratio > 2 for ratio in ratios)
        print(f"{slow} of {len(ratios)} over twice their floor; the worst is {max(ratios):.2f}")


if __name__ == "__main__":
    main()
