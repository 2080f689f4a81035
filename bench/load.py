"""A host that is old, crowded or busy, beside a fresh one; a gigabyte each way; and fifty hosts at once."""

import asyncio
import hashlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench.calls import random_file
from bench.contenders import CO, UNAME, OpenSsh, our_host, running
from bench.measure import Figure, check, compare, interleave, megabytes, output_of, timed
from connectonion import ExecResult
from connectonion.state import remotes
from support.hosts import Host

_IDLERS = """
import sys
from connectonion import connect

remotes = [connect(sys.argv[1]) for _ in range(1000)]
print(all(remote.call("noop").ok for remote in remotes), flush=True)
sys.stdin.read()
"""


def ageing(folder: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        entries = [f"Bash(program{n} verb{n % 7} *)" for n in range(1000)]
        hosts = {
            "fresh": our_host(folder, "fresh"),
            "after 100,000 calls": our_host(folder, "old"),
            "with 1,000 whitelist entries": our_host(folder, "listed", entries),
            "with 1,000 idle clients": our_host(folder, "crowded"),
        }
        callers = {name: stack.enter_context(host).connect() for name, host in hosts.items()}

        async def age(lane: int) -> None:
            for n in range(2000):
                tool, args = ("bash", {"command": "uname"}) if n % 10 == 0 else ("noop", {})
                check((await callers["after 100,000 calls"].call_async(tool, **args)).ok, True)

        async def age_all() -> None:
            await asyncio.gather(*map(age, range(50)))

        asyncio.run(age_all())
        crowded = hosts["with 1,000 idle clients"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": crowded.env}
        idlers = stack.enter_context(running([sys.executable, "-c", _IDLERS, crowded.address], **pipes))
        check(idlers.stdout.readline(), b"True\n")
        samplers = {
            name: timed(lambda remote=remote: remote.call("bash", command="uname").text, UNAME, 20)
            for name, remote in callers.items()
        }
        samples = interleave(samplers, 50)
    work, fresh = "Warm `uname` on a used host", samples.pop("fresh")
    yield Figure(work, "fresh", fresh, "ms")
    for name, taken in samples.items():
        yield Figure(
            work, name, taken, "ms", statistics.median(taken) / statistics.median(fresh), "{}x fresh", 1.2, True
        )


def beside_bulk(host: Host) -> Iterator[Figure]:
    remote, stop = host.connect(), threading.Event()

    def stream() -> None:
        for event in remote.stream("bash", command="cat /dev/zero", timeout=None):
            check(isinstance(event, ExecResult), False)
            if stop.is_set():
                return

    small = {
        "`uname`": timed(lambda: remote.call("bash", command="uname").text, UNAME, 1000),
        "no-op tool": timed(lambda: remote.call("noop").text, "ok", 1000),
    }
    idle = {name: statistics.median(sampler()) for name, sampler in small.items()}
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(stream)
        time.sleep(0.3)
        busy = {name: statistics.quantiles(sampler(), n=100)[98] for name, sampler in small.items()}
        stop.set()
        streaming.result()
    for name, worst in busy.items():
        work = "99th percentile beside a bulk stream"
        yield Figure(work, name, [worst], "ms", worst / idle[name], "{}x its idle median", 20, True)


def gigabyte(folder: Path) -> Iterator[Figure]:
    """Growth is the peak during the transfer less the peak after one small call."""
    with our_host(folder, "gigabyte") as host:
        path = host.project / "random"
        expected = random_file(path, 1_000_000_000)
        call = [CO, "call", "--timeout", "0", "-i", host.address]
        _, client_before = run_with_peak([*call, "uname"], host, os.devnull)
        host_before = megabytes([host.process.pid], "VmHWM")
        for way, words, stdin, result in (
            ("to the caller", ["cat", path], os.devnull, expected),
            ("to the host", ["sha256sum"], path, hashlib.sha256(f"{expected}  -\n".encode()).hexdigest()),
        ):
            digest, client_peak = run_with_peak([*call, *words], host, stdin)
            check(digest, result)
            growth = {
                "host": megabytes([host.process.pid], "VmHWM") - host_before,
                "client": client_peak - client_before,
            }
            for side, grown in growth.items():
                yield Figure(
                    "Memory growth over 1 GB, checksums equal", f"{side}, {way}", [grown], "MB", grown, "", 50, True
                )
        path.unlink()


def run_with_peak(command: list[object], host: Host, stdin: object) -> tuple[str, float]:
    """The SHA-256 of its output, and its peak memory. `ru_maxrss` would report this process's, from before exec."""
    with open(stdin, "rb") as source, ThreadPoolExecutor() as pool:
        process = subprocess.Popen(command, env=host.env, stdin=source, stdout=subprocess.PIPE)
        digest, peak = pool.submit(hashlib.file_digest, process.stdout, "sha256"), 0.0
        while process.poll() is None:
            try:
                peak = megabytes([process.pid], "VmHWM")
            except IndexError:
                break  # it has just ended
            time.sleep(0.002)
        check(process.wait(), 0)
        return digest.result().hexdigest(), peak


def fleet(folder: Path, ssh: OpenSsh) -> list[Figure]:
    with ExitStack() as stack:
        hosts = [stack.enter_context(our_host(folder, f"fleet{n}")) for n in range(50)]
        for n, host in enumerate(hosts):
            remotes.save(remotes.SavedRemote(f"box{n}", host.address, (host.url,), groups=("fleet",)))
        pool = stack.enter_context(ThreadPoolExecutor(50))
        samplers = {
            "ours": timed(lambda: output_of([CO, "call", "@fleet", "uname"], hosts[0].env).count(UNAME), 50),
            "50 cold ssh at once": timed(
                lambda: [*pool.map(output_of, [[*ssh.cold(), "uname"]] * 50)].count(UNAME), 50
            ),
        }
        return compare("`co call @GROUP uname`, 50 hosts", "ms", interleave(samplers, 3), {"50 cold ssh at once": 5})
