"""The states of a connection, and what each end does with a frame that does not fit them."""

import os
import random

import pytest

from connectonion.core.errors import ConnectError
from connectonion.core.result import Outcome
from connectonion.protocol import frames, signing
from connectonion.protocol.channel import HostChannel
from connectonion.protocol.connection import TRANSITIONS, Resume
from connectonion.protocol.host_end import Hello
from connectonion.protocol.messages import (
    Connected,
    Error,
    Prompt,
    Request,
    read_at_host,
)
from protocol.pair import CLIENT, HOST, WELCOME, Pair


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


def test_every_error_of_a_host_has_a_code_so_that_its_words_are_never_read():
    pair = Pair()
    pair.host.receive(b"timestamp")
    [in_clear] = pair.host.outgoing()
    assert frames.parse(in_clear)["code"] == "BAD_FRAME"
    pair = Pair().open()
    pair.host.receive(pair.client.agreement.cipher.encrypt(frames.encode({"type": "timestamp"})))
    assert pair.to_client() == [Error("unknown message type: 'timestamp'", "BAD_FRAME")]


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
