"""Draws a campaign: rates on one shape, and the speed over ggml of every format on all."""

import io
import statistics
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from campaign_steps.summary import grouped, over, quantized
from packmul.bench.grid import Cell
from packmul.bench.machine import Machine

_SHAPE = 4096, 4096
_COLOURS = {"q4_k": "tab:blue", "q8_0": "tab:orange", "iq2_xs": "tab:green"}


def draw(machine: Machine, results: list[Cell]) -> str:
    """An SVG, which is the same for the same results."""
    style = {"svg.fonttype": "none", "svg.hashsalt": "packmul", "font.size": 9}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 3.8), layout="constrained")
        rates, speeds = figure.subplots(1, 2)
        _draw_rates(rates, machine, results)
        _draw_speeds(speeds, results)
        counts = sorted({cell.rows for cell in results})
        for axes in (rates, speeds):
            axes.set(xscale="log", xlabel="Rows")
            axes.set_xticks(counts, map(str, counts))
            axes.minorticks_off()
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(edgecolor="none", framealpha=1)
        picture = io.StringIO()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()


def _draw_rates(axes: Any, machine: Machine, results: list[Cell]) -> None:
    shapes = [cell.shape for cell in results]
    shape = _SHAPE if _SHAPE in shapes else shapes[0]
    curves = grouped((it for it in results if it.shape == shape), lambda it: it.format)

    def line(cells: list[Cell], peer: str, **style: Any) -> None:
        rates = {it.rows: it.gop_s / speed for it, speed in over(peer, cells).items()}
        axes.plot(rates.keys(), rates.values(), **style)

    for name, colour in _COLOURS.items():
        line(curves[name], "packmul", color=colour, marker=".", label=name)
        line(curves[name], "ggml", color=colour, linestyle="--", label=f"ggml {name}")
    line(next(iter(curves.values())), "dense_bf16", color="grey", label="PyTorch bf16")
    axes.axhline(machine.limits["int8_gop_s"], color="black", linestyle=":", label="int8 peak")
    axes.set(title=f"Gop/s on a {shape[0]} x {shape[1]} weight", ylim=(0, None))


def _draw_speeds(axes: Any, cells: list[Cell]) -> None:
    def line(cells: list[Cell], **style: Any) -> None:
        speeds = over("ggml", cells)
        by_rows = grouped(speeds, lambda it: it.rows)
        means = [statistics.geometric_mean(speeds[it] for it in same) for same in by_rows.values()]
        axes.plot(by_rows.keys(), means, **style)

    for name, curve in grouped(quantized(cells), lambda it: it.format).items():
        if name in _COLOURS:
            line(curve, color=_COLOURS[str(name)], marker=".", label=name, zorder=3)
        else:
            line(curve, color="lightgrey", linewidth=0.8)
    line(quantized(cells), color="black", label="mean of all formats", zorder=3)
    axes.set(title="Speed over ggml, mean of the shapes", yscale="log")
    axes.set_yticks(ticks := [1, 2, 3, 5, 10], map(str, ticks))
