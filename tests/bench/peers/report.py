"""Tables, targets and the chart."""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from timing import Result, Row


@dataclass(frozen=True)
class Target:
    claim: str
    wanted: float | None  # None: the figure is only reported
    measured: float
    unit: str = "x"  # a speedup must reach `wanted`; a time in "ms" must stay under it

    def cells(self) -> list[str]:
        measured = f"{self.measured:.2f} {self.unit}"
        if self.wanted is None:
            return [self.claim, "", measured, ""]
        met = self.measured <= self.wanted if self.unit == "ms" else self.measured >= self.wanted
        return [self.claim, f"{self.wanted:g} {self.unit}", measured, "met" if met else "MISSED"]


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def cell(result: Result) -> str:
    decimals = 1 if result.seconds >= 0.01 else 2 if result.seconds >= 0.001 else 3
    return f"{1e3 * result.seconds:.{decimals}f}" + (
        f" ({result.accuracy})" if result.accuracy else ""
    )


def rows_table(rows: list[Row], peers: tuple[str, ...]) -> str:
    """The last columns compare the first contender with the fastest peer, and with the fastest
    that kept the band."""
    names = list(dict.fromkeys(name for row in rows for name in row.results))
    compared = any(peer in names for peer in peers)
    lines = [["Matrices", "Input", *names] + ["Lead", "In band"] * compared]
    for row in rows:
        cells = (cell(row.results[name]) if name in row.results else "" for name in names)
        lines.append([row.case, row.inputs, *cells])
        if compared:
            leads = (peers, row.in_band(peers))
            lines[-1] += [f"{row.speedup(names[0], of):.2f}" if of else "" for of in leads]
    spread = statistics.median(r.spread for row in rows for r in row.results.values())
    return f"{markdown(lines)}\n\nA step is typically {spread:.0%} off its cell's median."


def targets_table(targets: list[Target]) -> str:
    return markdown([["Target", "Wanted", "Measured", ""], *(t.cells() for t in targets)])


def replace_section(page: Path, name: str, text: str) -> None:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    updated, found = re.subn(
        f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}", page.read_text(), flags=re.DOTALL
    )
    if not found:
        raise SystemExit(f"{page} has no section between {start} and {end}")
    page.write_text(updated)


def draw_chart(rows: list[Row], peers: tuple[str, ...], title: str, path: Path) -> None:
    """Speeds relative to the fastest peer, on the input that is worst for the first contender."""
    from matplotlib.figure import Figure

    ours = next(iter(rows[0].results))
    worst = [
        min((row for row in rows if row.case == case), key=lambda row: row.speedup(ours, peers))
        for case in dict.fromkeys(row.case for row in rows)
    ]
    names = [ours, *(peer for peer in peers if all(peer in row.results for row in rows))]
    height = 0.84 / len(names)
    figure = Figure(figsize=(8, 1.3 + 0.14 * len(worst) * len(names)), layout="constrained")
    axes = figure.subplots()
    for i, (name, color) in enumerate(
        zip(names, ["#0b6bcb", "#8a8f98", "#e3a857", "#7fb685", "#b07cc6"], strict=False)
    ):
        bars = axes.barh(
            [place + (i - (len(names) - 1) / 2) * height for place in range(len(worst))],
            [row.speedup(name, peers) for row in worst],
            height,
            color=color,
            label="muonshard" if name == ours else name,
        )
        if name == ours:
            axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=3, fontsize=9)
    labels = [re.sub(r"(?<=\d)x(?=\d)", "\N{MULTIPLICATION SIGN}", row.case) for row in worst]
    axes.set_yticks(range(len(worst)), labels, fontsize=9)
    axes.set(
        ylim=(len(worst) - 0.5, -0.5),
        xlabel="Speed relative to the fastest peer (higher is better)",
    )
    axes.margins(x=0.08)
    axes.axvline(1, color="#555555", linewidth=0.6, linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
