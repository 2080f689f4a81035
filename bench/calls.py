"""Single calls, bursts, bulk output and memory, beside every peer."""

import asyncio
import hashlib
import itertools
import os
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.contenders import CO, SHARING, UNAME, X25519, AsyncPeers, OpenSsh, Upstream
from bench.measure import Figure, Sampler, check, compare, interleave, megabytes, output_of, per_second, timed
from support.hosts import Host, descendants

_IN_FLIGHT = 64
_UNAME_PATH = shutil.which("uname")
# As a host gives its commands. Loading the locale is a good part of what `uname` costs, so the floor must do it too.
_LOCALE = {name: value for name, value in os.environ.items() if name == "LANG" or name.startswith("LC_")}


def local_spawn() -> str:
    source, sink = os.pipe()
    pid = os.posix_spawn(_UNAME_PATH, ["uname"], _LOCALE, file_actions=[(os.POSIX_SPAWN_DUP2, sink, 1)])
    os.close(sink)
    output = os.read(source, 100)
    os.close(source)
    os.waitpid(pid, 0)
    return output.decode()


def idle_memory(host: Host, upstream: Upstream) -> list[Figure]:
    """After one call each. Pages that a host's processes share count once for each of them."""
    with host.connect() as remote:
        check(remote.call("bash", command="uname").text, UNAME)
    upstream.timed("bash", {"command": "uname"}, UNAME, 1)()
    ours, theirs = ([pid, *descendants(pid)] for pid in (host.process.pid, upstream.process.pid))
    samples = {"ours": [megabytes(ours)], "upstream": [megabytes(theirs)]}
    return compare("Idle host memory (RSS), spawners included", "MB", samples, {"upstream": 2})


def warm(host: Host, upstream: Upstream, master: list[str], peers: AsyncPeers) -> Iterator[Figure]:
    remote = host.connect()
    uname = {
        "ours": timed(lambda: remote.call("bash", command="uname").text, UNAME, 30),
        "upstream": upstream.timed("bash", {"command": "uname"}, UNAME, 6),
        "ssh ControlMaster": timed(lambda: output_of([*master, "uname"]), UNAME, 10),
        "MCP SDK": peers.timed(lambda: peers.mcp("run", program="uname"), UNAME, 30),
        "asyncssh": peers.timed(lambda: peers.asyncssh("uname"), UNAME, 30),
        "local spawn": timed(local_spawn, UNAME, 30),
    }
    targets = {"upstream": 10, "ssh ControlMaster": 4, "MCP SDK": 2, "asyncssh": 1.1}
    yield from compare("Warm `uname`", "ms", interleave(uname, 20), targets, {"local spawn": 1.7})
    numbers = itertools.count()
    alternating = {
        "ours": timed(lambda: remote.call("bash", command=f"uname # {next(numbers)}").text, UNAME),
        "ssh ControlMaster": timed(lambda: output_of([*master, "uname"]), UNAME),
        "local spawn": timed(local_spawn, UNAME),
    }
    work = "Warm `uname`, a new line each time, contenders alternating"
    yield from compare(work, "ms", interleave(alternating, 300), {"ssh ControlMaster": 4}, {"local spawn": 2.1})
    noop = {
        "ours": timed(lambda: remote.call("noop").text, "ok", 50),
        "ours, async tool": timed(lambda: remote.call("async_noop").text, "ok", 50),
        "upstream": upstream.timed("noop", {}, "ok", 6),
        "MCP SDK": peers.timed(lambda: peers.mcp("noop"), "ok", 50),
        "asyncssh": peers.timed(lambda: peers.asyncssh("noop"), "ok", 50),
    }
    yield from compare("Warm no-op tool", "ms", interleave(noop, 20), {"upstream": 40, "MCP SDK": 4, "asyncssh": 1.5})


def _co_call(host: Host, program: object, env: dict[str, str], times: int = 1) -> Sampler:
    return timed(lambda: output_of([program, "call", host.address, "uname"], host.env | env), UNAME, times)


def shared(host: Host, master: list[str]) -> Iterator[Figure]:
    """From a script, with the contenders alternating call by call."""
    native = {
        "ours": _co_call(host, CO, SHARING),
        "ssh ControlMaster": timed(lambda: output_of([*master, "uname"]), UNAME),
    }
    yield from compare("`co call uname`, whole process", "ms", interleave(native, 200), {"ssh ControlMaster": 2})
    piped = {
        "ours": timed(lambda: output_of([CO, "call", host.address, "cat"], host.env | SHARING, "line\n"), "line\n"),
        "ssh ControlMaster": timed(lambda: output_of([*master, "cat"], None, "line\n"), "line\n"),
    }
    yield from compare("`co call cat` of a piped line", "ms", interleave(piped, 200), {"ssh ControlMaster": 2})
    launcher = f"{CO}-python"
    python = {"ours": _co_call(host, launcher, SHARING), "ours, CO_SHARE=0": _co_call(host, launcher, {})}
    yield from compare("The same with the Python launcher", "ms", interleave(python, 40), {"ours, CO_SHARE=0": 3})


def cold(host: Host, upstream: Upstream, ssh: OpenSsh) -> list[Figure]:
    def first() -> Sequence[float]:
        """It starts the sharing process, which is sent away again before the next contender's turn."""
        taken = _co_call(host, CO, SHARING)()
        shutil.rmtree(host.home / ".co" / "share")
        time.sleep(0.6)
        return taken

    samplers = {
        "ours": first,
        "ours, CO_SHARE=0": _co_call(host, CO, {}),
        "upstream": timed(lambda: output_of([*upstream.co_call, "uname"], upstream.env), UNAME),
        "ssh": timed(lambda: output_of([*ssh.cold(), "uname"]), UNAME, 2),
        "ssh X25519": timed(lambda: output_of([*ssh.cold(*X25519), "uname"]), UNAME, 2),
    }
    targets = {"upstream": 15, "ssh": 3.1, "ssh X25519": 1.5}
    return compare("First `co call`, whole process", "ms", interleave(samplers, 12), targets)


def in_flight(host: Host, master: list[str], peers: AsyncPeers) -> list[Figure]:
    remote, calls = host.connect(), 10 * _IN_FLIGHT

    async def ours() -> str:
        return (await remote.call_async("bash", command="uname")).text

    def by_tasks(work: Callable[[], Awaitable[str]]) -> Callable[[], Sequence[float]]:
        async def lane() -> set[str]:
            return {await work() for _ in range(calls // _IN_FLIGHT)}

        async def burst() -> set[str]:
            return set().union(*await asyncio.gather(*(lane() for _ in range(_IN_FLIGHT))))

        return per_second(peers.timed(burst, {UNAME}), calls)

    with ThreadPoolExecutor(_IN_FLIGHT) as pool:

        def by_threads(work: Callable[[], str], count: int) -> Callable[[], Sequence[float]]:
            return per_second(timed(lambda: set(pool.map(lambda _: work(), range(count))), {UNAME}), count)

        samplers = {
            "ours": by_tasks(ours),
            "ssh ControlMaster": by_threads(lambda: output_of([*master, "uname"]), 2 * _IN_FLIGHT),
            "MCP SDK": by_tasks(lambda: peers.mcp("run", program="uname")),
            "asyncssh": by_tasks(lambda: peers.asyncssh("uname")),
            "local spawn": per_second(timed(lambda: _local_burst(calls), {UNAME}), calls),
        }
        samples = interleave(samplers, 5)
    return compare("`uname`, 64 in flight", "calls/s", samples, {"ssh ControlMaster": 5, "local spawn": 0.7})


def _local_burst(calls: int) -> set[str]:
    """One thread that keeps 64 children going: the fastest that Python spawns."""
    children, outputs = [], set()
    for number in range(calls + _IN_FLIGHT):
        if number >= _IN_FLIGHT:
            pid, source = children.pop(0)
            outputs.add(os.read(source, 100).decode())
            os.close(source)
            os.waitpid(pid, 0)
        if number < calls:
            source, sink = os.pipe()
            actions = [(os.POSIX_SPAWN_DUP2, sink, 1)]
            children.append((os.posix_spawn(_UNAME_PATH, ["uname"], _LOCALE, file_actions=actions), source))
            os.close(sink)
    return outputs


def random_file(path: Path, size: int) -> str:
    """Returns its SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for _ in range(size // 1_000_000):
            digest.update(piece := os.urandom(1_000_000))
            file.write(piece)
    return digest.hexdigest()


def bytes_from(command: Sequence[object], env: dict[str, str] | None = None, digest: object = None) -> int:
    buffer, size = memoryview(bytearray(1 << 20)), 0
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0) as process:
        while count := process.stdout.readinto(buffer):
            size += count
            if digest:
                digest.update(buffer[:count])
    check(process.returncode, 0)
    return size


def bulk(host: Host, master: list[str]) -> list[Figure]:
    """Each contender's checksum is proved once, and its length every time: hashing would set the pace."""
    path, size = host.project / "bulk", 500_000_000
    expected = random_file(path, size)
    commands = {
        "ours": [CO, "call", host.address, "cat", path],
        "ssh ControlMaster": [*master, "cat", path],
        "local cat": ["cat", path],
    }
    for command in commands.values():
        bytes_from(command, host.env | SHARING, digest := hashlib.sha256())
        check(digest.hexdigest(), expected)
    samplers = {
        name: per_second(timed(lambda command=command: bytes_from(command, host.env | SHARING), size), size / 1e6)
        for name, command in commands.items()
    }
    samples = interleave(samplers, 5)
    path.unlink()
    return compare("`cat` of 500 MB", "MB/s", samples, {"ssh ControlMaster": 1.5})
