"""`co cp` beside scp over a warm ControlMaster: one large file, many small ones, memory, and a slow link."""

import hashlib
import os
import shutil
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.calls import random_file
from bench.contenders import CO, SHARING, OpenSsh
from bench.load import run_with_peak
from bench.measure import Figure, Sampler, check, compare, interleave, megabytes, output_of, timed
from support.hosts import Host
from support.proxy import Proxy

_SCP = "scp ControlMaster"
_ROUND_TRIP_MS = 50
Contender = tuple[Sequence[object], str]  # the command, and what goes before a remote path


def copying(folder: Path, ssh: OpenSsh, master: list[str]) -> Iterator[Figure]:
    """Both are connected already, except where memory is measured."""
    with Host(folder / "files", folder / "home", yaml="write: [copies]\n") as host:
        place = host.project / "copies"
        place.mkdir()
        yield from _memory(host, place)
        contenders = _contenders(host, host.url, master)
        yield from _both_ways("5,000 small files", _small_files(place / "small", 5000), contenders, 3)
        yield from _far(host, ssh, place)


def large_copy(folder: Path, master: list[str]) -> Iterator[Figure]:
    with Host(folder / f"large-{os.urandom(4).hex()}", folder / "home", yaml="write: [copies]\n") as host:
        (large := host.project / "copies" / "large").parent.mkdir()
        random_file(large, 500_000_000)
        yield from _both_ways("one 500 MB file", large, _contenders(host, host.url, master), 1.5)
        large.unlink()


def _contenders(host: Host, url: str, master: list[str]) -> dict[str, Contender]:
    port, control = (master[master.index(option) + 1] for option in ("-p", "-S"))
    scp = ["scp", "-F", "none", "-Bqpr", "-P", port, "-o", f"ControlPath={control}"]
    return {"ours": ([CO, "cp", "-r", "--url", url], f"{host.address}:"), _SCP: (scp, "127.0.0.1:")}


def _both_ways(work: str, source: Path, contenders: Mapping[str, Contender], target: float) -> Iterator[Figure]:
    for way, is_upload in (("to the host", True), ("from the host", False)):
        samplers = {name: _sampler(each, source, is_upload) for name, each in contenders.items()}
        yield from compare(f"`co cp` of {work}, {way}", "ms", interleave(samplers, 5), {_SCP: target})


def _sampler(contender: Contender, source: Path, is_upload: bool) -> Sampler:
    """Each copy goes to a new path, and is compared with its source once the clock has stopped."""
    (command, remote), copy, expected = contender, source.with_name("copy"), _digests(source)
    paths = [source, f"{remote}{copy}"] if is_upload else [f"{remote}{source}", copy]

    def sample() -> Sequence[float]:
        os.sync()  # or the writing out of the last one's files would be held against this one
        taken = timed(lambda: output_of([*command, *paths], os.environ | SHARING), "")()
        check(_digests(copy), expected)
        shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
        return taken

    return sample


def _far(host: Host, ssh: OpenSsh, place: Path) -> Iterator[Figure]:
    """scp gets fewer files, since it takes several round trips for each."""
    delay = _ROUND_TRIP_MS / 2000
    with Proxy(host.port, delay=delay) as ours, Proxy(ssh.port, delay=delay) as theirs:
        contenders = _contenders(host, ours.url, ssh.over_master(theirs.port))
        for name, source, count in (("ours", place / "small", 5000), (_SCP, _small_files(place / "few", 20), 20)):
            for way, is_upload in (("to the host", True), ("from the host", False)):
                taken = interleave({name: _sampler(contenders[name], source, is_upload)}, 2)[name]
                trips, target = statistics.median(taken) / _ROUND_TRIP_MS / count, 0.02 if name == "ours" else None
                label = f"{name}, {count:,} small files {way}"
                yield Figure(
                    "Copying on a 50 ms link", label, taken, "ms", trips, "{} round trips a file", target, True
                )


def _memory(host: Host, place: Path) -> Iterator[Figure]:
    """Growth is the peak during the copy less the peak of copying one byte."""
    (place / "byte").write_text("x")
    expected, copy = random_file(place / "random", 1_000_000_000), place / "copy"
    _, client_before = run_with_peak([CO, "cp", place / "byte", f"{host.address}:{copy}"], host, os.devnull)
    host_before = megabytes([host.process.pid], "VmHWM")
    for way, paths in (
        ("to the host", [place / "random", f"{host.address}:{copy}"]),
        ("from the host", [f"{host.address}:{place}/random", copy]),
    ):
        _, client_peak = run_with_peak([CO, "cp", *paths], host, os.devnull)
        check(_digests(copy), {".": expected})
        copy.unlink()
        growth = {"host": megabytes([host.process.pid], "VmHWM") - host_before, "client": client_peak - client_before}
        for side, grown in growth.items():
            yield Figure("Memory growth over a `co cp` of 1 GB", f"{side}, {way}", [grown], "MB", grown, "", 50, True)
    (place / "random").unlink()


def _small_files(root: Path, count: int) -> Path:
    """Of up to 4 kB, in folders of 50."""
    for number in range(count):
        (folder := root / str(number // 50)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_bytes(os.urandom(number * 997 % 4000))
    return root


def _digests(root: Path) -> dict[str, str]:
    digests = {}
    for path in filter(Path.is_file, [root, *root.rglob("*")]):
        with path.open("rb") as file:
            digests[str(path.relative_to(root))] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
