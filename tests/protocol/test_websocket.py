"""Our client's framing against the `websockets` library."""

import os
import random
import threading

import pytest
from websockets.sync.server import serve

from connectonion.core.errors import ProtocolError
from connectonion.core.url import Url
from connectonion.net.client_socket import ClientSocket
from connectonion.protocol import websocket


@pytest.fixture(scope="module")
def echo():
    def handle(connection):
        for message in connection:
            if message == "in pieces":
                connection.ping()
                connection.send(["é" * 200, "", "z"])
            elif message == "goodbye":
                connection.close(1001, "going away")
            else:
                connection.send(message)

    with serve(handle, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Url.parse(f"127.0.0.1:{server.socket.getsockname()[1]}")


@pytest.fixture
def socket(echo):
    socket = ClientSocket(echo, 30)
    yield socket
    socket.close()


@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 32768, 32769, 65535, 65536, 5_000_001])
def test_every_length_encoding(socket, size):
    for message in (os.urandom(size), "x" * size):
        socket.queue(message)
        assert socket.receive(30) == message


def test_fragments_and_pings(socket):
    socket.queue("in pieces")
    assert socket.receive(30) == "é" * 200 + "z"


def test_a_close_frame_gives_its_reason(socket):
    socket.queue("goodbye")
    with pytest.raises(ConnectionError, match="going away"):
        socket.receive(30)


def test_a_huge_length_is_refused_before_it_is_buffered():
    decoder = websocket.Decoder()
    decoder.feed(b"\x82\x7f" + (1 << 40).to_bytes(8))
    with pytest.raises(ProtocolError, match="more than"):
        decoder.next_message()


@pytest.mark.fuzz
def test_any_bytes_give_messages_or_a_protocol_error():
    rng, outcomes = random.Random(1), set()
    for _ in range(2000 * int(os.environ.get("FUZZ_SCALE", 1))):
        decoder = websocket.Decoder()
        decoder.feed(bytes(rng.choice([0, 1, 2, 3, 126, 127, 0x80, 0x81, 0x82, 0x88, 0x89]) for _ in range(20)))
        try:
            while (message := decoder.next_message()) is not None:
                outcomes.add(type(message))
        except ProtocolError:
            outcomes.add(ProtocolError)
    assert outcomes == {str, bytearray, ProtocolError}


@pytest.mark.fuzz
def test_messages_are_whole_however_their_bytes_arrive():
    rng = random.Random(2)
    for _ in range(10 * int(os.environ.get("FUZZ_SCALE", 1))):
        sent = [rng.randbytes(rng.choice([0, 7, 126, 32768, 32769, 70_000, 1 << 20, (1 << 20) + 1])) for _ in range(4)]
        wire = memoryview(b"".join(websocket.frame_head(websocket.BINARY, len(each)) + each for each in sent))
        decoder, received = websocket.Decoder(), []
        while wire:
            size = min(len(wire), len(decoder.gap) or len(wire), rng.choice([1, 9, 40_000, 600_000]))
            if decoder.gap:
                decoder.gap[:size] = wire[:size]
                decoder.fill(size)
            else:
                decoder.feed(wire[:size])
            wire = wire[size:]
            received += iter(decoder.next_message, None)
        assert received == sent
