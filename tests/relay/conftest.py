import asyncio
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from connectonion.net.listen import listen
from connectonion.relay.admission import AllowList
from connectonion.relay.app import Relay
from connectonion.relay.limits import RelayLimits
from connectonion.relay.state import RelayState
from connectonion.server.relay_client import RelayClient
from support.hosts import wait_for
from support.relays import new_keys, relay, start_relay, wires  # noqa: F401


class EchoSession:
    """Sends every message back, but for a few words that it obeys."""

    def __init__(self, link):
        self.link = link
        self.is_closed = False
        self.flooded = 0
        self._flooding = None

    def receive(self, message):
        if message == "close":
            self.link.send("bye")
            self.link.close()
        elif message == "crash":
            raise RuntimeError("planned failure")
        elif message == "limit":
            self.link.limit_messages(100)
        elif isinstance(message, str) and message.startswith("flood "):
            self._flooding = asyncio.create_task(self._flood(int(message.split()[1])))
        else:
            self.link.send(message)

    async def _flood(self, count):
        while self.flooded < count and not self.is_closed:
            await self.link.writable.wait()
            self.link.send(self.flooded.to_bytes(4) * (64 << 10))
            self.flooded += 1

    def on_closed(self):
        self.is_closed = True


class Background:
    """A coroutine on a loop and a thread of its own, until it is stopped."""

    def __init__(self, coroutine):
        self.loop = asyncio.new_event_loop()
        self._task = self.loop.create_task(coroutine)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        with suppress(asyncio.CancelledError):
            self.loop.run_until_complete(self._task)
        self.loop.run_until_complete(asyncio.sleep(0.01))
        self.loop.close()

    def stop(self):
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()


class EchoHost(Background):
    """A real RelayClient, whose sessions echo."""

    def __init__(self, relay_url, endpoints=()):
        keys = new_keys()
        self.address, self.sessions, self.said = keys["address"], [], []
        self.relay_client = RelayClient(
            keys, relay_url, self._open, endpoints=[*endpoints], name="echo", log=self.said.append
        )
        super().__init__(self.relay_client.run())

    def _open(self, link):
        self.sessions.append(EchoSession(link))
        return self.sessions[-1]


@pytest.fixture
def relay_in_process():
    """For tests that shorten the relay's own clocks."""
    with ExitStack() as stack:

        def start(allowed=(), allow_file=None, nats_urls=()):
            state, ready = RelayState(RelayLimits(), AllowList(allowed, allow_file, print), []), threading.Event()
            listener = stack.enter_context(listen("127.0.0.1", 0))
            url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
            stack.callback(
                Background(Relay(state).serve(listener, nats_urls=nats_urls, ready=ready.set, log=print)).stop
            )
            wait_for(ready.is_set, "the relay to listen")
            return SimpleNamespace(url=url, state=state)

        yield start


@pytest.fixture
def echo_host():
    with ExitStack() as stack:

        def start(relay_url, *, wait=True, **options):
            host = EchoHost(relay_url, **options)
            stack.callback(host.stop)
            if wait:
                wait_for(lambda: host.relay_client.connected, "the host to connect")
            return host

        yield start
