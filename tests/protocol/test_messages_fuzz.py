"""The readers of frames and messages, on random input."""

import os
import random

import pytest

from connectonion.core.errors import ERROR_KINDS, ProtocolError
from connectonion.core.result import Outcome
from connectonion.protocol import frames, messages
from connectonion.protocol.messages import Cancel, Connected, Credit, Error, Position, Request, Resize, Result

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
JUNK = [None, True, 0, -1, 0.5, 1e308, 10**30, float("nan"), float("inf"), "", "7", "\ud800", [], [1, "2"], {"a": []}]


def text(rng, letters='a1 "\\{é\n\0\ud800'):
    return "".join(rng.choices(letters, k=rng.randint(1, 6)))


def to_host(rng):
    exec_id, number = text(rng, 'a1 "{\n'), rng.randint(1, messages.MAX_WINDOW)
    size = rng.randrange(500), rng.randrange(500)
    options = {"timeout": number / 8, "window": number, "stdin": True, "ask": True, "as_typed": {"a": text(rng)}}
    options |= {"kind": rng.choice(["job", "copy", "admin", "terminal"]), "term": text(rng), "terminal_size": size}
    chosen = dict(rng.sample(list(options.items()), rng.randint(0, len(options))))
    request = Request(exec_id, text(rng), {text(rng): text(rng)}, **chosen)
    return rng.choice([request, request, Credit(exec_id, number), Cancel(exec_id), Resize(exec_id, size)])


def to_client(rng):
    exec_id, number, kind = text(rng), rng.randrange(1 << 50), rng.choice([None, *ERROR_KINDS])
    outcome = Outcome(kind, kind and text(rng), rng.choice([None, 0, 1, 255]), number)
    return rng.choice(
        [
            Result(exec_id, outcome),
            Credit(exec_id, number),
            Position(exec_id, rng.choice([0, number]), rng.random() < 0.5),
            Error(text(rng), rng.choice([None, text(rng)]), rng.choice([None, text(rng)])),
            Connected(text(rng), text(rng), number + 1, rng.choice([None, 0.5])),
        ]
    )


def read_at_host(frame):
    return messages.read_at_host(frame, 0)


def over_the_wire(frame):
    return frames.decode(frames.encode(frame))


both_directions = pytest.mark.parametrize(
    ("make", "read"), [(to_host, read_at_host), (to_client, messages.read_at_client)], ids=["to host", "to client"]
)


@both_directions
def test_any_message_reads_back_as_itself(make, read):
    rng = random.Random(1)
    for _ in range(2000 * SCALE):
        sent = make(rng)
        received = read(over_the_wire(sent.frame()))
        assert (type(received), received) == (type(sent), sent)


@both_directions
def test_a_damaged_message_is_refused_or_has_numbers_that_can_be_used(make, read):
    rng, outcomes = random.Random(2), set()
    for _ in range(3000 * SCALE):
        frame = make(rng).frame()
        frame[rng.choice([name for name in frame if name != "type"])] = rng.choice(JUNK)
        try:
            message = read(over_the_wire(frame))
        except ProtocolError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        match message:
            case Credit(_, number) | Position(_, number) | Result(_, Outcome(duration_ms=number)):
                assert type(number) is int and 0 <= number < 1 << 63, frame
            case Request(timeout=timeout, window=window):
                assert timeout is None or 0 < timeout < float("inf"), frame
                assert window is None or (type(window) is int and 0 < window <= messages.MAX_WINDOW), frame
    assert outcomes == ({"read", "refused"} if make is to_host else {"read"})


def test_a_bundle_gives_back_its_frames_and_a_damaged_one_only_a_protocol_error():
    rng, refused = random.Random(3), 0
    for _ in range(1000 * SCALE):
        chunk = frames.Data(rng.randint(frames.STDIN, frames.NOTE), text(rng, "a1{"), rng.randbytes(rng.randrange(400)))
        sent = rng.choices([chunk, to_client(rng).frame()], k=rng.randint(1, 4))
        bundle = bytearray(frames.bundle([frames.encode(frame) for frame in sent]))
        assert [frames.decode(plain) for plain in frames.unbundle(bytes(bundle))] == sent
        at = rng.randrange(len(bundle))
        bundle[at : at + rng.choice([1, 1000])] = rng.randbytes(rng.randrange(3))
        try:
            for plain in frames.unbundle(bytes(bundle)):
                frames.decode(plain)
        except ProtocolError:
            refused += 1
    assert refused > 100
