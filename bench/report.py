"""The table in docs/performance.md, and the plot in the README."""

import itertools
import os
import platform
import re
import statistics
from collections.abc import Sequence
from html import escape
from pathlib import Path

from bench.measure import Figure

DOCS = Path(__file__).parents[1] / "docs"
HEADER = "| Work | Contender | Median | Quartiles | Comparison | Target |\n|---|---|--:|--:|---|---|"
_PLOTTED = (
    "Warm `uname`",
    "Warm no-op tool",
    "`co call uname`, whole process",
    "First `co call`, whole process",
    "`cat` of 500 MB",
)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(figure: Figure, *, first: bool = True) -> str:
    spread = statistics.quantiles(figure.samples, method="inclusive")[::2] if len(figure.samples) > 1 else ()
    target = ""
    if figure.target is not None:
        target = f"{'≤' if figure.at_most else '≥'} {figure.target:g}: {'met' if figure.met else '**missed**'}"
    comparison = "" if figure.ratio is None else figure.phrase.format(number(figure.ratio))
    if comparison and figure.runs:
        comparison += f" ({', '.join(map(number, figure.runs))})"
    cells = [
        figure.work if first else "",
        figure.contender,
        f"{number(figure.median)} {figure.unit}",
        " to ".join(map(number, spread)),
        comparison,
        target,
    ]
    return f"| {' | '.join(cells)} |"


def publish(figures: Sequence[Figure], appendices: dict[str, str]) -> None:
    rows = [
        row(figure, first=not index)
        for _, group in itertools.groupby(figures, lambda figure: figure.work)
        for index, figure in enumerate(group)
    ]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    parts = [f"Measured on {machine}, Linux, Python {platform.python_version()}.", "\n".join([HEADER, *rows])]
    parts += [f"### {title}\n\n{text.strip()}" for title, text in appendices.items()]
    page = DOCS / "performance.md"
    before, start, rest = page.read_text().partition("<!-- make bench -->\n")
    page.write_text(before + start + "\n\n".join(parts) + "\n" + "".join(rest.partition("<!-- end -->")[1:]))
    (DOCS / "benchmark.svg").write_text(plot(figures))


def plot(figures: Sequence[Figure]) -> str:
    shapes, y = [], 8
    for work in _PLOTTED:
        group = [
            figure for figure in figures if figure.work == work and not figure.contender.startswith(("local", "ours,"))
        ]
        is_rate = group[0].unit.endswith("/s")
        title = f"{work.replace('`', '')} ({'longer' if is_rate else 'shorter'} is better)"
        shapes.append(f'<text x="12" y="{(y := y + 22)}" font-weight="bold">{escape(title)}</text>')
        longest = max(figure.median for figure in group)
        for figure in sorted(group, key=lambda figure: figure.median, reverse=is_rate):
            y, width, is_ours = y + 21, max(2, 440 * figure.median / longest), figure.contender == "ours"
            label, colour = ("connectonion-exec", "#0969da") if is_ours else (figure.contender, "#afb8c1")
            shapes += [
                f'<text x="150" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="160" y="{y - 12}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{166 + width:.0f}" y="{y}">{number(figure.median)} {figure.unit}</text>',
            ]
        y += 12
    canvas = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([canvas, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
