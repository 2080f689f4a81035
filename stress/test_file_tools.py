"""The file tools under load, on a host whose memory is capped."""

import asyncio
import hashlib
import os
import time

import pytest

from stress.rig import cpu_seconds, figure, megabytes

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def host(start_capped_host):
    return start_capped_host()


def at_once(count, call):
    async def gather():
        return await asyncio.gather(*(call() for _ in range(count)))

    return asyncio.run(gather())


def test_24_reads_of_60_megabytes(host):
    text = os.urandom(30_000_000).hex().encode()
    (host.project / "large").write_bytes(text)
    remote, before = host.connect(), megabytes(host.process.pid, "VmHWM")

    async def digest():
        return hashlib.sha256((await remote.call_async("read", path="large", timeout=240)).stdout).digest()

    assert at_once(24, digest) == [hashlib.sha256(text).digest()] * 24
    grown = megabytes(host.process.pid, "VmHWM") - before
    figure(f"the host grew by {grown:.0f} MB")
    assert grown < 100


@pytest.mark.parametrize(("tool", "args"), [("search", {"query": "absent"}), ("grep", {"pattern": "(a+)+$"})])
def test_16_searches_that_time_out(host, tool, args):
    (host.project / "text").write_text(("a" * 100 + "!\n") * 200_000)
    for number in range(2000):
        os.link(host.project / "text", host.project / f"text{number}")
    remote = host.connect()
    results = at_once(16, lambda: remote.call_async(tool, timeout=1, **args))
    assert {result.error_kind for result in results} == {"timeout"}
    time.sleep(1)
    before = cpu_seconds(host.process.pid)
    time.sleep(2)
    used = cpu_seconds(host.process.pid) - before
    figure(f"{used:.2f} s of processor time in 2 s afterwards")
    assert used < 0.2 and not host.commands()
