"""Upstream's dialect, at both ends."""

import pytest

from connectonion.core.result import Outcome
from connectonion.protocol.frames import STDOUT
from connectonion.protocol.messages import (
    LISTING,
    Error,
    Interrupt,
    Prompt,
    Reply,
    TurnEvent,
)
from protocol.pair import Pair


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
