"""Results as Markdown."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from .cases import HEADLINE
from .results import LIBMOE, YARDSTICK, Results, Row, peers_of

STEPS = ("forward", "backward")


def number(value: float | None, scale: float = 1.0) -> str:
    if value is None:
        return "-"
    return f"{value * scale:.0f}" if value * scale >= 99.95 else f"{value * scale:#.3g}"


def both(figure: Callable[[str], float | None]) -> str:
    return " / ".join(number(figure(step)) for step in STEPS)


def table(title: str, head: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(map(str, cells)) for cells in (head, ["---"] * len(head), *body)]
    return f"{title}\n\n" + "\n".join(f"| {line} |" for line in lines)


def throughput(rows: list[Row]) -> Iterator[str]:
    peers = peers_of(rows)

    def cells(row: Row) -> list[str]:
        rates = [" / ".join(number(row.teraflops(p, step)) for step in STEPS) for p in peers]
        return [row.label, *rates, both(row.lead)]

    yield table(
        "TFLOP/s, forward / backward. The lead is libmoe's speed over the best peer's.",
        ["T, H, I, E, K", *peers, "Lead"],
        map(cells, rows),
    )


def training(rows: list[Row]) -> Iterator[str]:
    yield from throughput(rows)
    published = [row for row in rows if row.shape in HEADLINE and row.lead("forward", ["SonicMoE"])]
    if published:
        means = both(
            lambda step: statistics.geometric_mean(
                row.lead(step, ["SonicMoE"]) or 1.0 for row in published
            )
        )
        yield f"Lead over SonicMoE on {len(published)} of its shapes, geometric mean: {means}."

    def mebibytes(row: Row, peer: str) -> str:
        result = row.peers.get(peer, {})
        return " / ".join(number(result.get(key), 2**-20) for key in ("kept_bytes", "peak_bytes"))

    peers = [peer for peer in peers_of(rows) if peer != YARDSTICK]
    yield table(
        "MiB kept for backward, x included / at the peak, beyond the inputs and weights.",
        ["T, H, I, E, K", *peers],
        ([row.label, *(mebibytes(row, peer) for peer in peers)] for row in rows),
    )


def variations(rows: list[Row]) -> Iterator[str]:
    peers = peers_of(rows)
    by_label = {row.label: row for row in rows}

    def cells(row: Row) -> list[str]:
        def share(step: str) -> float | None:
            ours = row.teraflops(LIBMOE, step)
            plain = by_label.get(row.baseline or row.label, row).teraflops(LIBMOE, step)
            return ours and plain and ours / plain

        rates = [" / ".join(number(row.teraflops(p, step)) for step in STEPS) for p in peers]
        against = f"{both(share)} of {row.baseline}" if row.baseline in by_label else ""
        return [row.label, number(row.fact("busiest_over_mean")), *rates, against]

    yield table(
        f"TFLOP/s, forward / backward, at T, H, I, E, K = {rows[0].shape}.",
        ["Case", "Busiest expert / mean", *peers, "libmoe's share"],
        map(cells, rows),
    )


def microseconds(row: Row, peers: list[str]) -> list[str]:
    return [*(number(row.seconds(peer, "call"), 1e6) for peer in peers), number(row.lead("call"))]


def inference(rows: list[Row]) -> Iterator[str]:
    peers = peers_of(rows)
    models = [row.label for row in rows]
    yield table(
        "Microseconds. The floor is an H100's: the used experts at 3.0 TB/s, or 700 TFLOP/s.",
        ["Model", "T", "Floor", *peers, "Lead"],
        (
            [r.label, r.shape.tokens, number(r.fact("floor_seconds"), 1e6), *microseconds(r, peers)]
            for r in sorted(rows, key=lambda row: (models.index(row.label), row.shape.tokens))
        ),
    )


def movement(rows: list[Row]) -> Iterator[str]:
    def bandwidth(row: Row) -> str:
        seconds, moved = row.seconds(LIBMOE, "call"), row.fact("bytes")
        return number(seconds and moved and moved / seconds, 1e-12)

    peers = peers_of(rows)
    yield table(
        f"Microseconds. Rows are moved at T, H, I, E, K = {rows[-1].shape}; I plays no part.",
        ["Operation", *peers, "Lead", "libmoe, TB/s"],
        ([row.label, *microseconds(row, peers), bandwidth(row)] for row in rows),
    )


SECTIONS = {
    "training": ("Training", training),
    "inference": ("Inference", inference),
    "rows": ("Routing and row movement", movement),
    "skew": ("Uneven loads", variations),
    "options": ("Options", variations),
    "drawn": ("Shapes drawn at random", throughput),
    "sweep": ("From one token to 32768, with uneven loads", inference),
}


def remarks(results: Results) -> Iterator[str]:
    def remark(result: dict[str, object]) -> str:
        if result["status"] != "ok":
            return f"{result['peer']}: {result['status']}, {result['reason']}"
        eager = "" if result["graph"] else "not in a graph"
        words = filter(None, (f"{result['peer']} {result['version']}", result["note"], eager))
        return "; ".join(map(str, words))

    for text, count in sorted(Counter(map(remark, results.results)).items()):
        yield f"- {text} ({count} {'case' if count == 1 else 'cases'})"


def markdown(results: Results) -> str:
    machine = results.machine
    parts = [f"{machine['device']}, torch {machine['torch']}, {results.date}: `{results.command}`"]
    for suite, (title, section) in SECTIONS.items():
        if rows := results.rows(suite):
            parts += [f"## {title}", *section(rows)]
    return "\n\n".join([*parts, "## Peers", "\n".join(remarks(results))])
