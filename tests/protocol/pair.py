"""The two ends of a connection, joined by nothing but function calls."""

import pytest

from connectonion import address
from connectonion.protocol import handshake, signing
from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.client_end import ClientConnection
from connectonion.protocol.connection import Resume
from connectonion.protocol.host_end import HostConnection
from connectonion.protocol.messages import (
    Connected,
    Request,
)
from connectonion.protocol.stdin import OutgoingStdin

HOST, CLIENT = (address.from_seed(bytes([n]) * 32) for n in (1, 2))
WELCOME = Connected("chat", "new", 1 << 20, 15)


class Pair:
    """With `upstream`, the two ends agree on no extension, so each takes the other for upstream."""

    def __init__(self, *, upstream=False, sealed=True, host=HOST, **options):
        self.client = ClientConnection(CLIENT, HOST["address"])
        self.host = HostConnection(host, signing.ReplayCache(), **options)
        self.messages = 0
        if sealed:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(handshake, "EXTENSIONS", () if upstream else handshake.EXTENSIONS)
                self.client.offer_seal()
                self.to_host()
                self.to_client()

    def to_host(self):
        return [event for message in self.client.outgoing() if (event := self.host.receive(message))]

    def to_client(self):
        messages = self.host.outgoing()
        self.messages += len(messages)
        return [event for message in messages for event in self.client.receive(message)]

    def open(self):
        self.client.authenticate(Resume())
        self.to_host()
        self.host.admit(WELCOME)
        self.to_client()
        return self

    def call(self, exec_id="1", tool="bash", *, streamed=False, args=None, **fields):
        events = []
        request, stdin = Request(exec_id, tool, args or {}, **fields), OutgoingStdin() if fields.get("stdin") else None
        channel = ClientChannel(request, events.append, streamed=streamed, stdin=stdin)
        self.client.open(channel)
        return channel, events
