"""Ten times the job takes no more than ten times the processor time or the memory, give or take the noise."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress

import pytest

from connectonion.audit.writer import AuditLog
from connectonion.core.calls import Call, Caller
from stress.rig import YAML, cpu_seconds, figure, megabytes, scaled, script, trust
from support.hosts import CO
from support.relays import new_keys

NOISE = 1.5


def cost_of_co(host, *words):
    """Processor seconds and peak megabytes. `ru_maxrss` would count this process's memory too, so it is sampled."""
    peak, options = 0, {"cwd": host.project, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([CO, *words], **options) as process:
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with suppress(TypeError, OSError):  # it has just ended
                peak = megabytes(process.pid, "VmHWM")
            time.sleep(0.005)
        seconds = cpu_seconds(process.pid)
    assert process.returncode == 0
    return seconds, peak


def cost_of_host(host):
    return cpu_seconds(host.process.pid), megabytes(host.process.pid, "VmHWM")


def whitelist(start_host, size):
    entries = "".join(f'  "Bash(echo n{n} *)": true\n  "Bash(tool{n} run *)": true\n' for n in range(size // 2))
    host = start_host(yaml=YAML + entries)
    remote = host.connect()
    for n in range(500):
        assert remote.call("bash", command=f"echo n{n} x").ok
        assert remote.call("bash", command=f"tool{n} stop").error_kind == "blocked"
    return {"host": cost_of_host(host), "co allow": cost_of_co(host, "allow", "Bash(make)")}


def callers(start_host, size):
    host, known = start_host(yaml=YAML, script=script(trust="strict")), [new_keys() for _ in range(size)]
    trust(host.project, [keys["address"] for keys in known])
    for keys in known[::10]:
        with host.connect(keys=keys) as remote:
            assert remote.call("same", value="in").ok
    return {"host": cost_of_host(host), "co trust list": cost_of_co(host, "trust", "list")}


def log(start_host, size):
    host = start_host()
    host.stop()
    audit, call = AuditLog(str(host.project)), Call("bash", {"command": "git status"}, Caller(host.address, "owner"))
    for _ in range(size):
        audit.outcome(audit.decision(call, allowed=True), exit_code=0, error_kind=None, duration_ms=1)
    audit.close()
    assert host.start().call("pwd").returncode == 0
    whole, tail = cost_of_co(host, "log", "--json"), cost_of_co(host, "log", "-n", "20")
    return {"host": cost_of_host(host), "co log": whole, "co log -n 20": tail}


def output(start_host, size):
    host = start_host()
    client = cost_of_co(host, "call", host.address, f"head -c {size} /dev/zero")
    return {"host": cost_of_host(host), "co call": client}


@pytest.mark.parametrize(("job", "usual"), [(whitelist, 500), (callers, 1000), (log, 20_000), (output, 200_000_000)])
def test_ten_times_the_size(start_host, job, usual):
    size = scaled(usual)
    small, large = job(start_host, size), job(start_host, 10 * size)
    for part, (seconds, memory) in small.items():
        more_seconds, more_memory = large[part]
        figure(f"{part}: {seconds:.2f} to {more_seconds:.2f} s, {memory:.0f} to {more_memory:.0f} MB")
        assert more_seconds < 10 * NOISE * seconds and more_memory < 10 * memory
        if job in (log, output):  # both are streamed
            assert more_memory < memory + 20


def test_the_stdin_of_waiting_calls_is_bounded(start_capped_host):
    host = start_capped_host(yaml=YAML + "limits: {running_calls: 1, request_bytes: 1MiB}\n", script=script())
    remote, data = host.connect(), bytes(4 << 20)
    assert remote.call("same", value="warm").ok
    before = megabytes(host.process.pid)

    async def main():
        return await asyncio.gather(*(remote.call_async("bash", 4, command="sleep 60", stdin=data) for _ in range(100)))

    refused = sum(result.error_kind == "limit" for result in asyncio.run(main()))
    grown = megabytes(host.process.pid, "VmHWM") - before
    figure(f"100 waiting calls with stdin: {refused} refused, and the host grew by {grown:.0f} MB")
    assert refused >= 85 and grown < 60
