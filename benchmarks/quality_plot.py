"""Draws docs/quality.svg from the table in docs/calibration.md.

python benchmarks/quality_plot.py
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

DOCS = Path(__file__).parents[1] / "docs"
#: By a method's first words, its marker and colour. Other tools' markers are hollow.
STYLES = {
    "plain": ("X", "grey"),
    "importance": ("s", "tab:green"),
    "awq": ("D", "tab:orange"),
    "awq+gptq": ("P", "tab:purple"),
    "gptq": ("o", "tab:blue"),
    "llama-quantize": ("v", "black"),
    "torchao's AWQ": ("^", "tab:red"),
}
PEERS = ("llama-quantize", "torchao's AWQ")

Row = dict[str, str]


def read_table(page: Path) -> dict[str, list[Row]]:
    """The rows for each model, which only its first row names."""
    section = page.read_text("utf-8").partition("## Quality")[2].replace("`", "")
    lines = [line[1:-1].split("|") for line in section.splitlines() if line.startswith("|")]
    names, _, *rows = ([cell.strip() for cell in line] for line in lines)
    models: dict[str, list[Row]] = defaultdict(list)
    model = ""
    for cells in rows:
        row = dict(zip(names, cells, strict=True))
        model = row["Model"] or model
        if row["KL"]:
            models[model].append(row)
    return models


def draw(axes: Any, model: str, rows: list[Row]) -> None:
    lowest: dict[str, tuple[float, float]] = {}
    for row in rows:
        size, divergence = float(row["MB"]), float(row["KL"])
        method = row["Method"].partition(",")[0]
        marker, colour = STYLES[method]
        fill = "none" if method in PEERS else colour
        axes.scatter(size, divergence, marker=marker, edgecolors=colour, c=fill, label=method)
        if row["Format"] not in lowest or divergence < lowest[row["Format"]][1]:
            lowest[row["Format"]] = size, divergence
    for format, point in lowest.items():
        axes.annotate(format, point, xytext=(0, -14), textcoords="offset points", ha="center")
    axes.set(title=model, xlabel="MB", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plot(models: dict[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    marks = {}
    for place, (model, rows) in enumerate(models.items(), 1):
        draw(axes := figure.add_subplot(1, len(models), place), model, rows)
        marks |= {label: it for it, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.axes[0].set_ylabel("KL divergence from the float model")
    methods = [method for method in STYLES if method in marks]
    handles = [marks[method] for method in methods]
    figure.legend(handles, methods, loc="outside lower center", ncols=len(methods), frameon=False)
    return figure


if __name__ == "__main__":
    # The same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "packmul", "font.size": 9})
    plot(read_table(DOCS / "calibration.md")).savefig(DOCS / "quality.svg", metadata={"Date": None})
