"""Draws the rows of one kind of scaling, with one panel per model and one colour per method."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter

Row = dict[str, Any]
PANELS_ACROSS = 3


def distinct(rows: list[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def column(rows: list[Row], key: str, scale: float = 1e3) -> list[float]:
    return [scale * row[key] for row in rows]


def draw_method(axes: Axes, rows: list[Row], colour: str) -> None:
    name = rows[0]["method"]
    if name == "auto":
        name += f" ({rows[0]['resolved_method']})"
    measured = [row for row in rows if row["source"] == "measured"]
    predicted = [row for row in rows if row["source"] == "predicted"]
    if measured:
        ranks = column(measured, "ranks", 1)
        style: Row = {"color": colour, "marker": "o", "linewidth": 2, "zorder": 3}
        axes.plot(ranks, column(measured, "step_seconds"), label=f"{name}, measured", **style)
        spread = column(measured, "least_seconds"), column(measured, "most_seconds")
        axes.vlines(ranks, *spread, color=colour)
    for row in measured:
        if row["oversubscribed"]:
            place = (row["ranks"], 1e3 * row["step_seconds"])
            axes.annotate("cores shared", place, (6, 6), textcoords="offset points", fontsize=7)
    axes.plot(
        column(predicted, "ranks", 1),
        column(predicted, "predicted_seconds"),
        label=f"{name}, predicted",
        color=colour,
        linestyle=":",
        marker="s",
        markersize=9,
        markerfacecolor="none",
    )


def draw_model(axes: Axes, rows: list[Row]) -> None:
    for index, method in enumerate(distinct(rows, "method")):
        draw_method(axes, [row for row in rows if row["method"] == method], f"C{index}")
    first = min(rows, key=lambda row: row["ranks"])
    size = f"layers: {first['layers']}"
    if first["scaling"] == "weak":
        size = f"layers per rank: {first['layers'] / first['ranks']:g}"
    axes.set_title(f"{first['model']} ({size})", parse_math=False)
    axes.set_xscale("log", base=2)
    ranks = sorted(distinct(rows, "ranks"))
    axes.set_xticks(ranks, [str(count) for count in ranks])
    axes.xaxis.set_minor_locator(NullLocator())
    if first["scaling"] == "strong":
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(xlabel="trainers", ylabel="optimizer step (ms)")
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)


def draw(rows: list[Row], path: Path) -> None:
    models = distinct(rows, "model")
    across = min(len(models), PANELS_ACROSS)
    down = math.ceil(len(models) / across)
    figure = Figure(figsize=(1.5 + 5 * across, 0.6 + 4 * down), layout="constrained")
    for index, model in enumerate(models, 1):
        axes = figure.add_subplot(down, across, index)
        draw_model(axes, [row for row in rows if row["model"] == model])
    figure.suptitle(
        f"{rows[0]['scaling'].capitalize()} scaling on {rows[0]['device']}\n"
        "solid: measured median and range; dotted and hollow: predicted",
        fontsize=10,
    )
    figure.savefig(path, dpi=120)
