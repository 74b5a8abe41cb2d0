"""Results as SVG charts, one for each suite."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .results import COMPAT, LIBMOE, YARDSTICK, Results, Row, peers_of
from .tables import number

# Each peer keeps its colour from chart to chart. Peers that never meet may share one.
COLOURS = {
    LIBMOE: "#0b5cad",
    COMPAT: "#74aee3",
    "SonicMoE": "#e68a00",
    "compiled grouped_mm": "#2e9e73",
    "ScatterMoE": "#c4719f",
    "Liger": "#8a6d3b",
    "transformers": "#6b6b6b",
    "vLLM": "#2e9e73",
    "matmul_ogs": "#c4719f",
    "MegaBlocks": "#c4719f",
    "FlagGems": "#8a6d3b",
    "Transformer Engine": "#6b6b6b",
    YARDSTICK: "#d4d4d4",
}


def bars(
    axes: Axes, rows: list[Row], value: Callable[[Row, str], float | None], own_scale: bool = False
) -> None:
    """A group of labelled horizontal bars for each row."""
    place = 0.0
    centres = []
    for row in rows:
        peers = peers_of([row])
        centres.append(place + (len(peers) - 1) / 2)
        values = {peer: value(row, peer) or math.nan for peer in peers}
        unit = max(values.values()) if own_scale else 1.0
        for peer, figure in values.items():
            bar = axes.barh(place, figure / unit, 0.9, color=COLOURS[peer], label=peer)
            axes.bar_label(bar, [number(figure)], padding=2, fontsize=7)
            place += 1
        place += 0.8
    axes.set_yticks(centres, [row.label for row in rows])
    axes.set_ylim(place - 0.8, -1)
    axes.margins(x=0.1)


def fit_bars(figure: Figure, rows: list[Row]) -> None:
    figure.set_size_inches(10, 1.4 + 0.13 * sum(len(row.peers) + 0.8 for row in rows))


def throughput(figure: Figure, rows: list[Row]) -> None:
    fit_bars(figure, rows)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, step in zip(panels, ("forward", "backward"), strict=True):
        bars(axes, rows, partial(Row.teraflops, step=step))
        axes.set_xlabel(f"{step}, TFLOP/s (longer is better)")


def movement(figure: Figure, rows: list[Row]) -> None:
    fit_bars(figure, rows)
    axes = figure.subplots()
    bars(
        axes, rows, lambda row, peer: 1e6 * (row.seconds(peer, "call") or math.nan), own_scale=True
    )
    axes.set(xticks=[], xlabel="microseconds, each group to its own scale (shorter is better)")


def latency(figure: Figure, rows: list[Row]) -> None:
    """Time over the floor, since the times themselves span too much to show a difference."""
    models = list(dict.fromkeys(row.label for row in rows))
    figure.set_size_inches(10, 3.6)
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        points = sorted((r for r in rows if r.label == model), key=lambda row: row.shape.tokens)
        for peer in peers_of(points):
            timed = [(row.shape.tokens, row.peers[peer]) for row in points if peer in row.peers]
            ratios = [result["seconds"]["call"] / result["floor_seconds"] for _, result in timed]
            axes.plot([t for t, _ in timed], ratios, ".-", color=COLOURS[peer], label=peer)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(title=model, xlabel="tokens", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(base=8))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("time / floor (lower is better)")


CHARTS = {
    "training": throughput,
    "inference": latency,
    "rows": movement,
    "skew": throughput,
    "options": throughput,
    "drawn": throughput,
    "sweep": latency,
}


def draw(results: Results, folder: Path) -> None:
    """The same results give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    matplotlib.rc("svg", fonttype="none", hashsalt="libmoe")
    matplotlib.rc("axes.spines", top=False, right=False)
    matplotlib.rc("font", size=9)
    for suite, chart in CHARTS.items():
        if not (rows := results.rows(suite)):
            continue
        figure = Figure(layout="constrained")
        chart(figure, rows)
        keys = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        peers = peers_of(rows)
        handles = [keys[peer] for peer in peers]
        figure.legend(handles, peers, loc="outside lower center", ncols=7, frameon=False)
        figure.suptitle(f"{suite.capitalize()}: {results.machine['device']}")
        figure.savefig(folder / f"{suite}.svg", metadata={"Date": None})
