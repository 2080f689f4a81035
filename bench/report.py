"""The tables in docs/performance.md, and the plot in the README."""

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
_OPENSSH = ("ssh", "ssh ControlMaster", "scp ControlMaster", "ssh to sshd", "scp to sshd")
# How the works of the opening table start, in its order.
_VERBS = (
    "Warm `uname`, a new",
    "`co call uname`",
    "First",
    "`co ",
    "`git",
    "`rsync",
    "`ssh",
    "`scp",
    "`cat`",
    "A call",
    "A job",
    "A key",
    "Forward:",
)
_PLOTTED = (
    "Warm `uname`",
    "Warm no-op tool",
    "`co call uname`, whole process",
    "First `co call`, whole process",
    "`cat` of 500 MB",
)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(figure: Figure) -> str:
    """For the terminal, where the spread shows whether the machine was quiet."""
    spread = statistics.quantiles(figure.samples, method="inclusive")[::2] if len(figure.samples) > 1 else ()
    return _line(figure.work, figure.contender, _median(figure), " to ".join(map(number, spread)), *_verdict(figure))


def publish(figures: Sequence[Figure], appendices: dict[str, str]) -> None:
    ours = {figure.work: _median(figure) for figure in figures if figure.contender == "ours"}
    others = [figure for figure in figures if figure.contender != "ours"]
    verbs = [each for each in others if each.work.startswith(_VERBS) and each.contender in _OPENSSH]
    verbs.sort(key=lambda each: next(at for at, start in enumerate(_VERBS) if each.work.startswith(start)))
    beside_ssh = [_line(each.work, ours[each.work], _median(each), *_verdict(each)) for each in verbs]
    rest = []
    for work, group in itertools.groupby((each for each in others if each not in verbs), lambda each: each.work):
        for index, figure in enumerate(group):
            start = ("", "") if index else (work, ours.get(work, ""))
            rest.append(_line(*start, figure.contender, _median(figure), *_verdict(figure)))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    parts = [
        "\n".join(["| Work | Ours | OpenSSH | Faster by | Target |\n|---|--:|--:|--:|---|", *beside_ssh]),
        f"Measured on {machine}, Linux, Python {platform.python_version()}.",
        "## Other work, and other peers",
        "\n".join(["| Work | Ours | Beside | Its figure | Comparison | Target |\n|---|--:|---|--:|---|---|", *rest]),
        *(f"### {title}\n\n{text.strip()}" for title, text in appendices.items()),
    ]
    page = DOCS / "performance.md"
    before, start, after = page.read_text().partition("<!-- make bench -->\n")
    page.write_text(before + start + "\n\n".join(parts) + "\n" + "".join(after.partition("<!-- end -->")[1:]))
    (DOCS / "benchmark.svg").write_text(plot(figures))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _median(figure: Figure) -> str:
    return f"{number(figure.median)} {figure.unit}"


def _verdict(figure: Figure) -> tuple[str, str]:
    """How it compares, and its target."""
    comparison = "" if figure.ratio is None else figure.phrase.format(number(figure.ratio))
    if figure.target is None:
        return comparison, ""
    return comparison, f"{'≤' if figure.at_most else '≥'} {figure.target:g}{'' if figure.met else ': **missed**'}"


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
