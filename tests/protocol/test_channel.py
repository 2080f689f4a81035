"""One call's windows, stdin, cancelling and deadline."""

import os
import time

import pytest

from connectonion.core.errors import ConnectError, ProtocolError
from connectonion.core.result import CANCELLED, Chunk, Outcome
from connectonion.protocol.channel import RESULT_SECONDS, STDIN_WINDOW
from connectonion.protocol.connection import Resume
from connectonion.protocol.frames import CHUNK_BYTES, STDERR, STDIN, STDOUT, Data
from connectonion.protocol.host_end import StopCall
from protocol.pair import Pair


def test_output_is_cut_to_chunks_and_waits_for_credit():
    pair = Pair().open()
    ours, events = pair.call(streamed=True)
    [theirs] = pair.to_host()
    theirs.write(STDERR, bytes(theirs.request.window))
    assert not theirs.has_credit
    pair.to_client()
    assert set(events) == {Chunk("stderr", bytes(CHUNK_BYTES))}
    assert ours.note_consumed(theirs.request.window)
    ours.give_credit()
    assert pair.to_host() == [theirs]
    assert theirs.has_credit


def test_a_host_that_ignores_the_window_breaks_the_connection():
    pair = Pair().open()
    pair.call(streamed=True)
    pair.to_host()[0].write(STDOUT, bytes(9 << 20))
    with pytest.raises(ProtocolError):
        pair.to_client()


def test_stdin_arrives_whole_within_its_window():
    pair, data, received = Pair().open(), os.urandom(5 << 20), b""
    ours, _ = pair.call(stdin=True)
    ours.stdin.write(data)
    ours.stdin.write(b"")
    theirs = pair.to_host()[0]
    assert ours.stdin.unsent_bytes == len(data) - STDIN_WINDOW
    while (piece := theirs.read()) != b"":
        received += piece or b""
        pair.to_client()
        pair.to_host()
    assert received == data


def test_stdin_past_its_window_ends_the_call():
    pair = Pair().open()
    pair.call(stdin=True)
    pair.client.send(Data(STDIN, "1", bytes(STDIN_WINDOW + 1)))
    assert pair.to_host()[1].outcome.error_kind == "limit"


def test_a_cancelled_call_finishes_only_when_the_host_says_so():
    pair = Pair().open()
    ours, events = pair.call()
    [theirs] = pair.to_host()
    ours.cancel(Outcome("failed", "my reason"))
    assert (pair.to_host(), events) == ([StopCall(theirs, CANCELLED)], [])
    theirs.finish(CANCELLED)
    pair.to_client()
    assert [result.error for result in events] == ["my reason"]


@pytest.mark.parametrize(("upstream", "grace"), [(False, RESULT_SECONDS), (True, 0)])
def test_a_late_call_expires(monkeypatch, upstream, grace):
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    ours, events = Pair(upstream=upstream).open().call(timeout=5)
    assert ours.time_left() == 5 + grace
    monkeypatch.setattr(time, "monotonic", lambda: 105 + grace)
    assert ours.expire() is not upstream
    assert [result.error_kind for result in events] == ["timeout"]


def test_only_a_call_that_left_is_in_doubt_when_the_connection_is_lost():
    pair = Pair()
    pair.client.authenticate(Resume())
    (_, sent), (_, held) = pair.call("1"), pair.call("2", args={"command": "x" * 10_000})
    pair.client.close(ConnectError("lost"))
    assert ["unknown" in result.error for result in sent + held] == [True, False]
