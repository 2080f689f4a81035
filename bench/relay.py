"""A relayed warm call beside a direct one, and the memory of one relay process that holds many hosts.

python -m bench.relay [--hosts N] [--calls N] [--json]
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from bench.measure import megabytes
from connectonion import address, connect
from connectonion.core.url import Url
from connectonion.net.dial import get_json
from connectonion.server.relay_client import RelayClient

_HOST = """
import sys
from connectonion import Agent, host

def noop() -> str:
    return ""

host(Agent("bench", tools=[noop]), port=0, relay_url=sys.argv[1], relay_only=True)
"""
_CALLS = {"uname": ("bash", {"command": "uname"}), "no-op tool": ("noop", {})}
_WARM_UP = 50
_BATCH = 200


@contextmanager
def _serving(folder: Path, arguments: list[str], ready: str) -> Iterator[tuple[int, re.Match[str]]]:
    """A Python process's pid, and the line of its log that says it is ready."""
    with tempfile.NamedTemporaryFile("w+") as log:
        environment = {**os.environ, "HOME": str(folder.parent)}
        with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stderr=log) as process:
            try:
                while not (found := re.search(ready, text := Path(log.name).read_text())):
                    if process.poll() is not None:
                        raise SystemExit(text)
                    time.sleep(0.05)
                yield process.pid, found
            finally:
                process.terminate()


def measure_calls(home: Path, relay_url: str, samples: int) -> dict[str, dict[str, float]]:
    """Median milliseconds for each call, by each way. The ways take turns in random order."""
    project = home / "project"
    (project / ".co").mkdir(parents=True)
    (project / ".co" / "host.yaml").write_text("permissions:\n  noop: true\n")
    host, keys = address.load_or_create(project / ".co")["address"], address.load_or_create(home / ".co")
    with ExitStack() as stack:
        stack.enter_context(_serving(project, ["-c", _HOST, relay_url], "connected to the relay"))
        direct_url = json.loads((home / ".co" / "hosts" / f"{host}.json").read_text())["url"]
        ways = {
            "direct": stack.enter_context(connect(host, keys=keys, url=direct_url)),
            "relayed": stack.enter_context(connect(host, keys=keys, url=f"{relay_url}/ws/input")),
        }
        medians = {}
        for name, (tool, args) in _CALLS.items():
            times: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(_WARM_UP + samples):
                for way in random.sample(list(ways), len(ways)):
                    started = time.perf_counter()
                    result = ways[way].call(tool, **args)
                    times[way].append(time.perf_counter() - started)
                    if not result.ok:
                        raise SystemExit(f"{name}, {way}: {result.error}")
            medians[name] = {way: 1000 * statistics.median(times[way][_WARM_UP:]) for way in ways}
        return medians


async def measure_hosts(relay_url: str, count: int, memory: Callable[[str], float]) -> dict[str, float]:
    """Each host is the real uplink with a key of its own, and announces two endpoints."""
    endpoints = ["http://127.0.0.1:8000", "ws://127.0.0.1:8000/ws"]
    idle, started = memory("VmRSS"), time.monotonic()
    identities = [address.from_seed(os.urandom(32)) for _ in range(count)]
    uplinks = [
        RelayClient(keys, relay_url, _no_session, endpoints=endpoints, name="bench", log=lambda _: None)
        for keys in identities
    ]
    tasks = []
    for first in range(0, count, _BATCH):
        batch = uplinks[first : first + _BATCH]
        tasks += [asyncio.create_task(uplink.run()) for uplink in batch]
        async with asyncio.timeout(30):
            while not all(uplink.connected for uplink in batch):
                await asyncio.sleep(0.01)
    seconds = time.monotonic() - started
    for keys in random.sample(identities, min(count, 100)):
        if not get_json(Url.parse(relay_url).at(f"/api/agents/{keys['address']}"), 10)["online"]:
            raise SystemExit("the relay does not know a host that it had let in")
    held = sum(uplink.connected for uplink in uplinks)
    figures = {"hosts": held, "seconds": seconds, "idle_mb": idle, "peak_mb": memory("VmHWM")}
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return figures


def _no_session(link: object) -> NoReturn:
    raise AssertionError("nobody calls these hosts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--calls", type=int, default=500, help="samples of each call, by each way")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, args.hosts + 1000), hard))

    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "relay").mkdir()
        relay = ["-m", "connectonion", "relay", "--bind", "127.0.0.1", "--port", "0"]
        with _serving(home / "relay", relay, r"listening on (\S+)\n") as (pid, listening):
            calls = measure_calls(home, listening[1], args.calls)
            hosts = asyncio.run(measure_hosts(listening[1], args.hosts, lambda field: megabytes([pid], field)))

    if args.json:
        print(json.dumps({"calls_ms": calls, "relay": hosts}))
        return
    print("| Warm call, median | Direct | Relayed | Ratio |\n|---|--:|--:|--:|")
    for name, ms in calls.items():
        print(f"| {name} | {ms['direct']:.2f} ms | {ms['relayed']:.2f} ms | {ms['relayed'] / ms['direct']:.2f}x |")
    print(
        f"\n{hosts['hosts']:,} hosts announced in {hosts['seconds']:.1f} s; the relay went from "
        f"{hosts['idle_mb']:.0f} MB to a peak of {hosts['peak_mb']:.0f} MB"
    )


if __name__ == "__main__":
    main()
