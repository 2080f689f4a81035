"""Take turns, time, and compare."""

import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

RUNS = 3  # of each headline part, since one run on a shared machine can meet a target that the next one misses

Sampler = Callable[[], Sequence[float]]  # one turn, and the samples that it gave


def interleave(samplers: Mapping[str, Sampler], rounds: int) -> dict[str, list[float]]:
    """Contenders take turns in random order, so that a noisy moment hurts all alike. The first round warms up."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for number in range(rounds + 1):
        for name in random.sample(list(samplers), len(samplers)):
            taken = samplers[name]()
            samples[name] += taken if number else []
    return samples


def timed(work: Callable[[], object], expected: object, times: int = 1) -> Sampler:
    """Milliseconds for each run of `work`, whose every result must be right."""

    def sample() -> list[float]:
        taken = []
        for _ in range(times):
            started = time.perf_counter()
            result = work()
            taken.append((time.perf_counter() - started) * 1000)
            check(result, expected)
        return taken

    return sample


def per_second(sampler: Sampler, amount: float) -> Sampler:
    return lambda: [amount * 1000 / milliseconds for milliseconds in sampler()]


def check(result: object, expected: object) -> None:
    if result != expected:
        raise SystemExit(f"wrong result: {result!r:.300} is not {expected!r:.300}")


def output_of(command: Sequence[str | Path], env: Mapping[str, str] | None = None, piped: str | None = None) -> str:
    stdin = subprocess.DEVNULL if piped is None else None
    return subprocess.run(command, env=env, stdin=stdin, input=piped, capture_output=True, text=True, check=True).stdout


def megabytes(pids: Sequence[int], field: str = "VmRSS") -> float:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(status.partition(f"{field}:")[2].split()[0]) for status in statuses) * 1024 / 1e6


@dataclass(frozen=True)
class Figure:
    """One contender at one piece of work. `ratio` is how it compares with ours, and `target` what that should be."""

    work: str
    contender: str
    samples: Sequence[float]
    unit: str
    ratio: float | None = None
    phrase: str = ""
    target: float | None = None
    at_most: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool:
        assert self.ratio is not None and self.target is not None
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


def merge_runs(figures: Iterable[Figure]) -> list[Figure]:
    """One figure for each row that several runs gave: all their samples, and the median of their ratios."""
    rows: dict[tuple[str, str], list[Figure]] = {}
    for figure in figures:
        rows.setdefault((figure.work, figure.contender), []).append(figure)
    merged = []
    for runs in rows.values():
        figure = replace(runs[0], samples=[sample for run in runs for sample in run.samples])
        if len(runs) > 1 and figure.ratio is not None:
            figure = replace(figure, ratio=statistics.median(run.ratio for run in runs))
        merged.append(figure)
    return merged


def compare(
    work: str,
    unit: str,
    samples: Mapping[str, Sequence[float]],
    at_least: Mapping[str, float],
    at_most: Mapping[str, float] | None = None,
) -> list[Figure]:
    """`at_least` is how many times better than a peer ours should be; `at_most`, how many times a floor's cost."""
    ours = statistics.median(samples["ours"])
    figures = [Figure(work, "ours", samples["ours"], unit)]
    for name, taken in samples.items():
        advantage = (ours / statistics.median(taken)) ** (1 if unit.endswith("/s") else -1)
        if at_most and name in at_most:
            figures.append(Figure(work, name, taken, unit, 1 / advantage, "ours costs {}x", at_most[name], True))
        elif name.startswith("ours,"):
            figures.append(Figure(work, name, taken, unit))
        elif name != "ours":
            figures.append(Figure(work, name, taken, unit, advantage, "{}x", at_least.get(name)))
    return figures
