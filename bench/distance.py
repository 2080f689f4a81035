"""A link with 50 ms of round-trip delay, made by a delaying proxy on loopback."""

import asyncio
import statistics
from collections.abc import Iterator

from bench.calls import bytes_from, random_file
from bench.contenders import CO, SHARING, UNAME, OpenSsh
from bench.measure import Figure, interleave, output_of, per_second, timed
from support.hosts import Host
from support.proxy import Proxy

_ROUND_TRIP_MS = 50
_WORK = "50 ms link"


def distance(host: Host, ssh: OpenSsh) -> Iterator[Figure]:
    delay = _ROUND_TRIP_MS / 2000
    with Proxy(host.port, delay=delay) as ours, Proxy(ssh.port, delay=delay) as theirs:
        remote, master = host.connect(url=ours.url), ssh.over_master(theirs.port)

        co_call, env = [CO, "call", "--url", ours.url, host.address], host.env | SHARING

        async def pipelined(tool: str, **args: str) -> set[str]:
            return {
                result.text for result in await asyncio.gather(*(remote.call_async(tool, **args) for _ in range(64)))
            }

        def cold() -> str:
            with host.connect(url=ours.url) as fresh:
                return fresh.call("bash", command="uname").text

        # Whole round trips: what is left over is the two ends' own work.
        latencies = {
            "ours, warm": (timed(lambda: remote.call("bash", command="uname").text, UNAME), 1),
            "ours, `co call`, whole process": (timed(lambda: output_of([*co_call, "uname"], env), UNAME), 1),
            "ours, 64 pipelined no-op calls": (timed(lambda: asyncio.run(pipelined("noop")), {"ok"}), 1),
            "ours, 64 pipelined `uname`": (timed(lambda: asyncio.run(pipelined("bash", command="uname")), {UNAME}), 1),
            "ours, cold, TCP's handshake included": (timed(cold, UNAME), 4),
            "ssh ControlMaster": (timed(lambda: output_of([*master, "uname"]), UNAME), None),
            "ssh, cold": (timed(lambda: output_of([*ssh.cold(port=theirs.port), "uname"]), UNAME), None),
        }
        for name, taken in interleave({name: sampler for name, (sampler, _) in latencies.items()}, 9).items():
            trips, whole = statistics.median(taken) / _ROUND_TRIP_MS, latencies[name][1]
            yield Figure(_WORK, name, taken, "ms", trips, "{} round trips", whole and whole + 0.99, True)

        path, size = host.project / "far", 200_000_000
        random_file(path, size)
        commands = {"ours": co_call, "ssh ControlMaster": master}
        samplers = {
            name: per_second(timed(lambda words=words: bytes_from([*words, "cat", path], env), size), size / 1e6)
            for name, words in commands.items()
        }
        for name, taken in interleave(samplers, 2).items():
            target = 50 if name == "ours" else None
            yield Figure(_WORK, f"{name}, `cat` of 200 MB", taken, "MB/s", statistics.median(taken), "", target)
        path.unlink()
