"""Many relay processes as one, over core NATS.

co.host.ADDRESS     the node that holds a host's link subscribes; so this is the directory
co.node.NODE.LINK   a link's chunks; an empty message says that the link is gone
co.announced        unchallenged ANNOUNCEs, so that none can be replayed at another node
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from connectonion.core.errors import ProtocolError, UserError
from connectonion.core.text import printable
from connectonion.net.backoff import backoff
from connectonion.net.multiplexer import Stream
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame
from connectonion.protocol.relay import Announcement
from connectonion.relay.node_link import NodeLink
from connectonion.relay.state import HostRoute, RelayState

BEAT_SECONDS = 1
DEAD_SECONDS = 10
_REQUEST_SECONDS = 2.5  # upstream's clients give a lookup 3
_CONNECT_SECONDS = 5  # for each server, which gets two tries
_FAILURES = (OSError, errors.Error)


class Cluster:
    """Keeps this process connected to NATS. Without that it still serves its own hosts to its own clients."""

    def __init__(self, urls: Sequence[str], state: RelayState, log: Callable[[str], None]) -> None:
        self._urls = list(urls)
        self._state = state
        self._log = log
        self._node = _NatsNode(state, log)

    async def start(self) -> None:
        try:
            await self._node.connect(self._urls)
        except _FAILURES as error:
            cause = printable(str(self._node.last_error or error) or "no answer in time")
            raise UserError(f"cannot use NATS: {cause}. Start nats-server, or check --nats.") from None

    async def run(self) -> None:
        while True:
            await self._node.serve()
            self._log("lost NATS: hosts at other nodes are out of reach. Trying again until it works.")
            lost_at = time.monotonic()
            while not await self._rejoin():
                await asyncio.sleep(backoff(time.monotonic() - lost_at, 0.5, 5))
            self._log("connected to NATS again")

    async def _rejoin(self) -> bool:
        self._node = _NatsNode(self._state, self._log)
        with suppress(UserError):
            await self.start()
            return True
        return False


class _NatsNode:
    """This process as a node: one connection to NATS, under a new random name. It is the relay's `Directory`.

    The client is never let reconnect: it would send what it buffered meanwhile, and some errors end it for good.
    """

    def __init__(self, state: RelayState, log: Callable[[str], None]) -> None:
        self._state, self._log = state, log
        self._was_denied = False
        self._client, self._closed = Client(), asyncio.Event()
        self._id = os.urandom(8).hex()
        self._outbox: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue()  # one task runs them, in order
        self._subscriptions: dict[str, Subscription] = {}
        self._links: dict[tuple[str, str], NodeLink] = {}  # by the other node, and the link's id
        self._opened: dict[str, NodeLink] = {}  # those that we opened, by the other node
        self.last_error: Exception | None = None

    async def connect(self, urls: list[str]) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS * len(urls)):
                await self._client.connect(
                    urls,
                    name="co relay",
                    error_cb=self._note_error,
                    disconnected_cb=self._forget_servers,
                    closed_cb=self._note_closed,
                    allow_reconnect=True,  # otherwise it gives up at the first server that hangs
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=5,
                    no_echo=True,
                )
                await self._client.subscribe(f"co.node.{self._id}.*", cb=self._chunk_received)
                await self._client.subscribe("co.announced", cb=self._announcement_received)
                await self._client.flush()
        except BaseException:
            await self._disconnect()
            raise
        self._state.directory = self
        self._state.metrics.nats.set(1)
        for host in self._state.hosts:
            self.claim(host)

    async def serve(self) -> None:
        """Serve until the connection is lost."""
        writer = asyncio.create_task(self._write())
        try:
            while self._client.is_connected and not writer.done():
                self._beat()
                await asyncio.wait([writer], timeout=BEAT_SECONDS)
        finally:
            self._state.directory = None
            self._state.metrics.nats.set(0)
            for key in list(self._links):
                self._drop_link(key, "node_lost")
            writer.cancel()
            await self._disconnect()

    def claim(self, host: str) -> None:
        self._outbox.put_nowait(partial(self._subscribe, host))
        link = self._state.hosts[host]
        unproven = None if link.challenged else link.timestamp
        self._publish_frame(f"co.host.{host}", {"type": "CLAIM", "age": link.age, "timestamp": unproven})

    def release(self, host: str) -> None:
        self._outbox.put_nowait(partial(self._unsubscribe, host))

    def share(self, announcement: Announcement) -> None:
        self._publish_frame("co.announced", {"type": "SEEN", "entry": announcement[:3]})

    async def locate(self, host: str) -> HostRoute | None:
        try:
            reply = await self._client.request(f"co.host.{host}", b'{"type":"LOCATE"}', _REQUEST_SECONDS)
            found = frames.parse(reply.data)
        except (*_FAILURES, ProtocolError):
            return None
        if found["type"] != "HERE" or self._state.directory is not self:
            return None
        return HostRoute(found["endpoints"], partial(self._open, found["node"]))

    def _open(self, node: str, host: str) -> Stream:
        if node not in self._opened:
            self._opened[node] = self._add_link(node, os.urandom(8).hex())
        return self._opened[node].streams.open(host)

    def _add_link(self, node: str, name: str) -> NodeLink:
        link = NodeLink(partial(self._publish_chunk, node, name), self._client.max_payload, self._state)
        self._links[node, name] = link
        return link

    def _drop_link(self, key: tuple[str, str], reason: str) -> None:
        link = self._links.pop(key)
        if self._opened.get(key[0]) is link:
            del self._opened[key[0]]
        self._state.metrics.drops[reason].inc()
        link.close()
        self._publish_chunk(*key, b"")

    def _beat(self) -> None:
        for key, link in list(self._links.items()):
            if time.monotonic() - link.heard_at > DEAD_SECONDS:
                self._drop_link(key, "node_lost")
            else:
                link.beat()

    def _publish_chunk(self, node: str, name: str, chunk: bytes) -> None:
        # With a reply subject, NATS itself answers with an empty message if the other node no longer listens.
        reply = f"co.node.{self._id}.{name}" if chunk else ""
        self._outbox.put_nowait(partial(self._client.publish, f"co.node.{node}.{name}", chunk, reply))

    def _publish_frame(self, subject: str, frame: Frame) -> None:
        if len(data := frames.encode(frame)) <= self._client.max_payload:
            self._outbox.put_nowait(partial(self._client.publish, subject, bytes(data)))

    async def _chunk_received(self, message: Msg) -> None:
        name = message.subject.rpartition(".")[2]
        if not message.data:
            for key in [key for key in self._links if key[1] == name]:
                self._drop_link(key, "node_lost")
            return
        key = message.reply.split(".")[2], name
        try:
            (self._links.get(key) or self._add_link(*key)).receive(message.data)
        except ProtocolError:
            self._drop_link(key, "nats_gap")

    async def _host_wanted(self, message: Msg) -> None:
        address, frame = message.subject.rpartition(".")[2], frames.parse(message.data)
        host = self._state.hosts.get(address)
        if frame["type"] == "CLAIM":
            self._claim_received(address, frame["age"], frame["timestamp"])
        elif host:
            self._publish_frame(message.reply, {"type": "HERE", "node": self._id, "endpoints": host.route.endpoints})
        else:
            self._publish_frame(message.reply, {"type": "GONE"})

    def _claim_received(self, address: str, age: float, timestamp: float | None) -> None:
        """Another node has a link to this host too. The younger link wins, unless its ANNOUNCE is a replay."""
        host = self._state.hosts.get(address)
        if host is None or host.age <= age:  # ages, since the nodes' clocks may differ
            return
        if timestamp is not None and timestamp <= host.timestamp:  # replayed at a node too new to have seen it
            self._publish_frame(f"co.host.{address}", {"type": "CLAIM", "age": 0, "timestamp": None})
        else:
            self._state.evict(address)

    async def _announcement_received(self, message: Msg) -> None:
        self._state.replays.record(*frames.parse(message.data)["entry"])

    async def _subscribe(self, host: str) -> None:
        self._subscriptions[host] = await self._client.subscribe(f"co.host.{host}", cb=self._host_wanted)

    async def _unsubscribe(self, host: str) -> None:
        await self._subscriptions.pop(host).unsubscribe()

    async def _write(self) -> None:
        with suppress(*_FAILURES):
            while self._client.is_connected:
                await (await self._outbox.get())()

    async def _disconnect(self) -> None:
        with suppress(*_FAILURES):
            async with asyncio.timeout(1):
                await (self._closed.wait() if self._client.is_reconnecting else self._client.close())

    async def _forget_servers(self) -> None:
        """Leave the client no server to reconnect to. It then closes itself, and drops what it had not sent.

        Closed in any other way, it writes that data to the socket that it has lost, and fails before its clean-up.
        """
        if not self._client.is_closed:
            self._client.set_server_pool([])

    async def _note_error(self, error: Exception) -> None:
        self.last_error = error
        if "permissions violation" in str(error).lower() and not self._was_denied:  # NATS keeps the connection open
            self._was_denied = True
            self._log(f"{printable(str(error))}. Let this NATS user publish and subscribe to co.> and _INBOX.>")

    async def _note_closed(self) -> None:
        """Give the writer something to run, so that it notices that the connection has closed."""
        self._closed.set()
        self._outbox.put_nowait(self._client.flush)
