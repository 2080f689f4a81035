"""A network that delays, stalls, cuts and corrupts never makes a call run twice, or a result lie."""

import asyncio
import sys
import time
from contextlib import ExitStack

import pytest

from connectonion.protocol.channel import RESULT_SECONDS
from stress.rig import YAML, assert_at_most_once, counted_call, figure, scaled, script
from support.hosts import wait_for
from support.proxy import Faults, Proxy
from support.relays import RelayProcess, free_port

CLIENTS, CALLS_AT_ONCE, TIMEOUT, SECONDS = 24, 2, 1, 15


@pytest.fixture(params=["direct", "client to relay", "relay to host"])
def stage(request, start_host, tmp_path):
    """A host, the proxy on one leg of the way to it, and the options that make a client take that way."""
    yaml = YAML + "limits: {keepalive_seconds: 1}\n"
    with ExitStack() as stack:
        if request.param == "direct":
            host = start_host(yaml=yaml, script=script())
            proxy = stack.enter_context(Proxy(host.port))
            yield host, proxy, {"url": proxy.url}
            return
        port = free_port()
        proxy = stack.enter_context(Proxy(port))
        urls = [proxy.url, f"ws://127.0.0.1:{port}"]
        for_client, for_host = urls if request.param == "client to relay" else reversed(urls)
        relay = stack.enter_context(RelayProcess("--port", port, "--public-url", for_host))
        host = start_host(yaml=yaml, script=script(relay_url=for_host, relay_only=True), home=tmp_path / "elsewhere")
        relay.wait_until_listed(host.address)
        yield host, proxy, {"relay_url": for_client}


async def keep_calling(remote, name, until, results):
    for number in range(scaled(300)):
        label, started = f"{name}-{number}", time.monotonic()
        if started > until:
            return
        results[label] = await counted_call(remote, label, TIMEOUT)
        assert time.monotonic() - started < TIMEOUT + RESULT_SECONDS + 3, "it hung past its timeout"
        await asyncio.sleep(0 if results[label].ok else 0.2)


def test_no_call_runs_twice(stage, request):
    host, proxy, route = stage
    remotes, results = [host.connect(**route) for _ in range(CLIENTS)], {}
    is_shared = "relay to host" in request.node.name  # where each fault strikes every client
    proxy.tamper = faults = Faults(0.003 if is_shared else 0.005)

    async def main():
        until, lanes = time.monotonic() + SECONDS, enumerate(remotes * CALLS_AT_ONCE)
        await asyncio.gather(*(keep_calling(remote, f"lane{n}", until, results) for n, remote in lanes))

    asyncio.run(main())
    proxy.tamper = None
    for remote in remotes:
        wait_for(lambda remote=remote: remote.call("same", value="back", timeout=TIMEOUT).ok, "it to recover", 120)
    wait_for(lambda: not host.commands(), "the commands to end")
    figure(f"{assert_at_most_once(host, results)}; faults: {dict(faults.struck)}")
    assert faults.struck and any(result.ok for result in results.values())


def test_full_pipes_pass_a_relay_with_small_messages(start_capped_host, tmp_path):
    fill = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20); os.write(1, bytes(1 << 20)); os._exit(0)"
    (tmp_path / "fill.py").write_text(fill)
    with RelayProcess("--max-buffer", "4M", "--max-message", "1M") as relay:
        host = start_capped_host("--relay", relay.url, "--relay-only", yaml=YAML, home=tmp_path / "elsewhere")
        relay.wait_until_listed(host.address)
        remote, line = host.connect(relay_url=relay.url), f"sh -c '{sys.executable} -S {tmp_path}/fill.py'"
        for _ in range(scaled(100)):
            assert remote.call("bash", command=line).stdout == bytes(1 << 20)
