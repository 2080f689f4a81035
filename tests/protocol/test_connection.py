"""The two ends of a connection, joined by nothing but function calls."""

import os
import random
import time

import pytest

from connectonion import address
from connectonion.core.errors import ConnectError, ProtocolError
from connectonion.core.result import CANCELLED, Chunk, Outcome
from connectonion.protocol import frames, handshake, signing
from connectonion.protocol.channel import RESULT_SECONDS, STDIN_WINDOW, ClientChannel, HostChannel
from connectonion.protocol.client_end import ClientConnection
from connectonion.protocol.connection import TRANSITIONS, Resume
from connectonion.protocol.frames import CHUNK_BYTES, STDERR, STDIN, STDOUT, Data
from connectonion.protocol.host_end import Abandoned, Hello, HostConnection
from connectonion.protocol.messages import (
    LISTING,
    Connected,
    Error,
    Interrupt,
    Prompt,
    Reply,
    Request,
    TurnEvent,
    read_at_host,
)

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
        channel = ClientChannel(Request(exec_id, tool, args or {}, **fields), events.append, streamed=streamed)
        self.client.open(channel)
        return channel, events


def test_both_ends_pass_through_the_same_states():
    pair = Pair()
    assert (pair.client.state, pair.host.state) == ("SEALED", "SEALED")
    pair.client.authenticate(Resume("chat", "turn"))
    [hello] = pair.to_host()
    assert hello == Hello(CLIENT["address"], Resume("chat", "turn"))
    assert (pair.client.state, pair.host.state) == ("AUTHENTICATING", "AUTHENTICATING")
    pair.host.admit(WELCOME)
    assert pair.to_client() == [WELCOME]
    assert (pair.client.state, pair.host.state) == ("OPEN", "OPEN")


def test_only_connected_leads_to_open():
    assert [(state, kind) for state, moves in TRANSITIONS.items() for kind, to in moves.items() if to == "OPEN"] == [
        ("AUTHENTICATING", "CONNECTED")
    ]


@pytest.mark.parametrize("kind", ["EXEC", "LIST_TOOLS", "REQUEST", "INPUT", "CONNECTED", "SEAL", "ERROR"])
@pytest.mark.parametrize("state", ["SEALED", "AUTHENTICATING", "ONBOARDING"])
def test_a_stranger_opens_no_channel(state, kind):
    pair = Pair()
    if state != "SEALED":
        pair.client.authenticate(Resume())
        pair.to_host()
    if state == "ONBOARDING":
        pair.host.refuse(Error("no"))
    frame = frames.encode({"type": kind, "exec_id": "1", "tool": "bash"})
    assert pair.host.receive(pair.client.agreement.cipher.encrypt(frame)) is None
    assert (pair.host.state, pair.host.channels) == (state, {})


def test_an_invite_is_submitted_when_the_host_asks_for_one():
    pair = Pair(upstream=True)
    pair.client.authenticate(Resume(), {"invite_code": "secret"})
    assert pair.to_host()[0].credentials is None
    pair.host.offer_onboarding(["invite_code"], None, None)
    pair.to_client()
    assert pair.to_host()[0].credentials["invite_code"] == "secret"
    pair.host.admit(WELCOME)
    assert pair.to_client() == [Connected("chat", "new")]


@pytest.mark.parametrize(
    ("code", "kind"), [("LIMIT", "limit"), ("CALLER_BLOCKED", "auth"), ("HOST_OFFLINE", "transport")]
)
def test_a_refusal_is_told_by_its_code_and_not_by_its_words(code, kind):
    pair = Pair()
    pair.client.authenticate(Resume())
    pair.to_host()
    pair.host.refuse(Error("limit: signature expired, agent not connected", code))
    with pytest.raises(ConnectError) as refused:
        pair.to_client()
    assert (refused.value.code, refused.value.kind) == (code, kind)


def test_another_host_and_an_unsealed_caller_are_refused():
    with pytest.raises(ConnectError) as wrong:
        Pair(host=CLIENT)
    with pytest.raises(ConnectError) as clear:
        pair = Pair(sealed=False)
        pair.client.authenticate(Resume())
        pair.to_host()
        pair.to_client()
    assert (wrong.value.code, clear.value.code) == ("WRONG_HOST", "UNSEALED")


def test_a_small_call_follows_connect_at_once_and_a_large_one_holds_back_the_rest():
    pair = Pair()
    pair.client.authenticate(Resume())
    for exec_id, size in enumerate([1, 10_000, 1]):
        pair.call(str(exec_id), args={"command": "x" * size})
    early = pair.client.outgoing()
    assert len(early) == 2
    pair.host.receive(early[0])
    pair.host.admit(WELCOME)
    assert pair.host.receive(early[1]).request.exec_id == "0"
    pair.to_client()
    assert [channel.request.exec_id for channel in pair.to_host()] == ["1", "2"]


@pytest.mark.parametrize("upstream", [False, True])
def test_a_call_gives_the_same_result_in_either_dialect(upstream):
    pair = Pair(upstream=upstream).open()
    _, events = pair.call(args={"command": "uname"})
    [channel] = pair.to_host()
    assert channel.request.args == {"command": "uname"}
    channel.write(STDOUT, b"Linux\n")
    channel.finish(Outcome(None, None, 0, 3))
    pair.messages = 0
    pair.to_client()
    assert [(each.ok, each.stdout, each.exit_code, each.duration_ms) for each in events] == [(True, b"Linux\n", 0, 3)]
    assert pair.messages == 1
    assert pair.client.channels == pair.host.channels == {}


def test_output_is_cut_to_chunks_and_waits_for_credit():
    pair = Pair().open()
    ours, events = pair.call(streamed=True)
    [theirs] = pair.to_host()
    theirs.write(STDERR, bytes(theirs.request.window))
    assert not theirs.has_credit
    pair.to_client()
    assert set(events) == {Chunk("stderr", bytes(CHUNK_BYTES))}
    ours.acknowledge(theirs.request.window)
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
    ours.write(data)
    ours.write(b"")
    theirs = pair.to_host()[0]
    assert ours.unsent_bytes == len(data) - STDIN_WINDOW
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
    assert (pair.to_host(), events) == ([Abandoned(theirs, CANCELLED)], [])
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


@pytest.mark.parametrize("fields", [{"stdin": True}, {"kind": LISTING}, {"kind": "unheard-of"}])
def test_what_upstream_cannot_do_is_never_sent(fields):
    pair = Pair(upstream=True).open()
    _, [result] = pair.call(**fields)
    assert "was not sent" in result.error
    assert pair.client.outgoing() == []


def test_upstreams_error_is_given_to_the_turn_or_to_the_only_call():
    pair = Pair(upstream=True).open()
    _, events = pair.call()
    pair.client.send(Prompt("turn", "hello"))
    pair.host.send(Error("first"))
    pair.host.send(Error("forbidden: second"))
    assert pair.to_client() == [Error("first", None, "turn")]
    assert [result.error_kind for result in events] == ["auth"]


def test_an_interrupt_rejects_upstreams_open_approval():
    pair = Pair(upstream=True).open()
    pair.host.send(TurnEvent({"type": "approval_needed", "id": "a"}))
    pair.to_client()
    pair.client.send(Interrupt())
    assert pair.to_host() == [Reply("a", approved=False, mode="reject_hard")]


@pytest.mark.fuzz
@pytest.mark.parametrize("upstream", [False, True])
def test_no_frame_makes_either_end_raise_anything_else(upstream):
    rng, pair = random.Random(1), Pair(upstream=upstream).open()
    kinds = ["EXEC", "REQUEST", "LIST_TOOLS", "CREDIT", "CANCEL", "INPUT", "INTERRUPT", "ASK_USER_RESPONSE"]
    kinds += ["APPROVAL_RESPONSE", "EXEC_RESULT", "ERROR", "CONNECTED", "OUTPUT", "approval_needed", "RESIZE"]
    fields = [
        *Request._fields,
        *Prompt._fields,
        "bytes",
        "status",
        "error",
        "error_kind",
        "exit_code",
        "code",
        "result",
    ]
    values = [None, True, 0, -1, 1e308, 10**30, "", "1", "bash", "\ud800", [], [[]], [1, 2], {}, {"a": []}]
    opened = 0
    for _ in range(2000 * int(os.environ.get("FUZZ_SCALE", 1))):
        frame = {"type": rng.choice(kinds), "exec_id": str(rng.randrange(9)), "tool": "bash"}
        frame |= {rng.choice(fields): rng.choice(values) for _ in range(rng.randrange(4))}
        command = signing.sign_command(CLIENT, HOST["address"], frame) if upstream else frame
        event = pair.host.receive(pair.client.agreement.cipher.encrypt(frames.encode(command)))
        if isinstance(event, HostChannel):
            opened += 1
            event.finish(Outcome())
        pair.to_client()
        pair.call("1")
        pair.client.receive(pair.host.agreement.cipher.encrypt(frames.encode(frame)))
        for each in list(pair.client.channels.values()):
            each.finish(Outcome())
        for event in pair.to_host():
            event.finish(Outcome())
    assert opened
    assert pair.host.state == pair.client.state == "OPEN"


@pytest.mark.parametrize(("answer", "text"), [(None, ""), (["red", "blue"], "red, blue"), (3, "3"), ("yes", "yes")])
def test_an_answer_of_any_shape_reaches_the_model_as_plain_text(answer, text):
    assert read_at_host({"type": "ASK_USER_RESPONSE", "answer": answer}, 0).text == text
