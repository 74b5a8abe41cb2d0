"""What is measured: suites of cases, as plain data."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

TABLES = ("training", "inference", "rows")
FURTHER = ("skew", "options", "drawn", "sweep")


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def expert_elements(self) -> int:
        """The weights of one gated expert."""
        return 3 * self.hidden * self.width

    def __str__(self) -> str:
        return ", ".join(map(str, self))


@dataclass(frozen=True)
class Options:
    """The form of a layer. The defaults are the plain case: bf16 SwiGLU without biases."""

    dtype: str = "bfloat16"
    function: str = "silu"
    gate: str = "concatenated"  # or "interleaved", or "none"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0
    biases: bool = False
    transposed: bool = False
    routing: str = "fused"  # or computed first, and handed over as "ids" or as "ragged" slots
    local_stride: int = 0  # an expert map keeps every so-manyth expert; 0 means no map
    accumulate: bool = False  # add the weight gradients to f32 buffers


@dataclass(frozen=True)
class Case:
    suite: str
    label: str
    operation: str
    shape: Shape
    options: Options = Options()
    loads: tuple[float, ...] | None = None  # each expert's share of the slots; None is uniform
    baseline: str | None = None  # the label of the case that this one is a variation of


QWEN3 = Shape(16384, 2048, 768, 128, 8)
GPT_OSS = Shape(16384, 2880, 2880, 32, 4)
MIXTRAL = Shape(8192, 4096, 14336, 8, 2)
OLMOE = Shape(16384, 2048, 1024, 64, 8)

# The shapes for which SonicMoE publishes figures.
HEADLINE = (
    Shape(40960, 768, 256, 128, 8),
    Shape(24576, 1536, 256, 128, 8),
    Shape(24576, 1536, 1024, 32, 2),
    Shape(32768, 4096, 512, 128, 8),
    Shape(32768, 4096, 2048, 64, 4),
)
MODELS = {"Qwen3": QWEN3, "gpt-oss": GPT_OSS, "Mixtral": MIXTRAL}
SERVED = {**MODELS, "DeepSeek-V3 / 8": Shape(0, 7168, 256, 256, 8)}
SWEPT = {
    "Phi-3.5-MoE": Shape(0, 4096, 6400, 16, 2),
    "Qwen1.5-MoE": Shape(0, 2048, 1408, 60, 4),
    "Laguna XS.2": Shape(0, 2048, 512, 256, 8),
}

VARIATIONS = {
    "f16": Options(dtype="float16"),
    "biases": Options(biases=True),
    "gelu gate": Options(function="gelu"),
    "tanh gelu gate": Options(function="gelu_tanh"),
    "relu gate": Options(function="relu"),
    "relu2 gate": Options(function="relu2"),
    "relu2, no gate": Options(function="relu2", gate="none"),
    "clamp": Options(alpha=1.702, beta=1.0, limit=7.0),
    "interleaved": Options(gate="interleaved"),
    "transposed": Options(transposed=True),
    "interleaved, transposed": Options(gate="interleaved", transposed=True),
    "expert map": Options(local_stride=1),
    "7 of 8 slots unrouted": Options(local_stride=8),
    "f32 accumulation": Options(accumulate=True),
}


def zipf(experts: int) -> tuple[float, ...]:
    """Loads that fall with the root of the rank: the busiest of 128 takes 6 times the mean."""
    return tuple(rank**-0.5 for rank in range(1, experts + 1))


def training() -> Iterator[Case]:
    for shape in HEADLINE:
        yield Case("training", str(shape), "train", shape)
    for model, shape in MODELS.items():
        yield Case("training", f"{model}: {shape}", "train", shape)


def inference() -> Iterator[Case]:
    for model, shape in SERVED.items():
        for tokens in (1, 8, 64, 512, 4096):
            yield Case("inference", model, "infer", shape._replace(tokens=tokens))


def rows() -> Iterator[Case]:
    def routing(operation: str, tokens: int, experts: int = 128, top_k: int = 8) -> Case:
        label = f"{operation.replace('_', ' ')}, T={tokens}, E={experts}, K={top_k}"
        return Case("rows", label, operation, Shape(tokens, 0, 0, experts, top_k))

    yield routing("route", 32768)
    yield routing("route", 32768, 256)
    yield routing("route", 32768, 512, 10)
    yield routing("plan", 32768)
    yield routing("plan", 4096)
    yield routing("route_and_plan", 16)
    for operation in (
        "gather",
        "padded_gather",
        "binned_gather",
        "plan_and_gather",
        "combine",
        "binned_combine",
        "combine_wgrad",
        "chunk_sort",
    ):
        label = operation if operation == "combine_wgrad" else operation.replace("_", " ")
        yield Case("rows", label, operation, QWEN3._replace(width=0))


def skew(measured: Mapping[str, Sequence[float]]) -> Iterator[Case]:
    yield Case("skew", "uniform", "train", OLMOE)
    crowded = [float(expert < OLMOE.top_k) for expert in range(OLMOE.experts)]
    loads = {**(measured or {"Zipf": zipf(OLMOE.experts)}), "all on K experts": crowded}
    for label, shares in loads.items():
        yield Case("skew", label, "train", OLMOE, loads=tuple(shares), baseline="uniform")


def options() -> Iterator[Case]:
    yield Case("options", "plain", "train", QWEN3)
    for label, form in VARIATIONS.items():
        yield Case("options", label, "train", QWEN3, form, baseline="plain")
    yield Case("options", "given ids", "train", QWEN3, Options(routing="ids"))
    yield Case("options", "ragged", "train", QWEN3, Options(routing="ragged"), baseline="given ids")


def drawn(seed: int) -> Iterator[Case]:
    """Ten shapes with 8 to 896 experts, at most 2 GB of weights and 0.2 to 2 TFLOP forward."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def draw(experts: int) -> Shape:
        while True:
            hidden, width = 8 * between(64, 896), 8 * between(16, 512)
            top_k = rng.randint(2, min(22, experts // 3))
            shape = Shape(between(1000, 40000), hidden, width, experts, top_k)
            flops = 2 * shape.slots * shape.expert_elements
            if hidden > experts and experts * shape.expert_elements < 1e9 and 2e11 < flops < 2e12:
                return shape

    for step in range(10):
        shape = draw(round(8 * 112 ** (step / 9)))
        yield Case("drawn", str(shape), "train", shape)


def sweep() -> Iterator[Case]:
    """Every power of two, coarse steps first, so that a run cut short still spans the range."""
    for power in sorted(range(16), key=lambda power: power % 3):
        for model, shape in SWEPT.items():
            sized = shape._replace(tokens=2**power)
            yield Case("sweep", model, "infer", sized, loads=zipf(shape.experts))


def suite(name: str, loads: Mapping[str, Sequence[float]], seed: int) -> list[Case]:
    cases = (*training(), *inference(), *rows(), *skew(loads), *options(), *drawn(seed), *sweep())
    return [case for case in cases if case.suite == name]


def shrunk(case: Case) -> Case:
    """The same case at a size that any CPU runs at once."""
    tokens, hidden, width, experts, top_k = case.shape
    experts = min(experts, 16)
    shape = Shape(
        math.ceil(tokens**0.4), min(hidden, 64), min(width, 32), experts, min(top_k, experts // 2)
    )
    return replace(case, shape=shape, loads=case.loads and case.loads[:experts])
