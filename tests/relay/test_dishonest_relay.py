"""A relay can neither read what it carries, nor change it and get anything run."""

import base64
import json
from contextlib import ExitStack

import pytest

from support.hosts import wait_for
from support.relayed_hosts import RelayedHost
from support.standin_relays import PlainRelay, Tap

pytestmark = pytest.mark.xdist_group("dishonest relay")
SEAL, CONNECT, FIRST_CALL = range(3)  # a client's messages, by number
SEALED_OK, CONNECTED, FIRST_OUTPUT = range(3)  # the host's


@pytest.fixture(scope="module", params=["binary seal", "JSON seal"])
def scene(request, relay, tmp_path_factory):
    """A host whose link to the relay is tapped. It allows unsealed callers, so only the client can refuse that."""
    with ExitStack() as stack:
        honest = relay if request.param == "binary seal" else stack.enter_context(PlainRelay())
        uplink = stack.enter_context(Tap(honest.url))
        host = stack.enter_context(RelayedHost(tmp_path_factory.mktemp("host"), uplink.url, allow_unsealed=True))
        wait_for(
            lambda: relay.lookup(host.address)["online"] if honest is relay else honest.host, "the host to announce"
        )
        host.relay_url, host.uplink = honest.url, uplink
        yield host


def at(position, change):
    return lambda number, message: change(message) if number == position else [message]


def flipped(message):
    if isinstance(message, bytes):
        return [message[:-1] + bytes([message[-1] ^ 1])]
    frame = json.loads(message)
    return [json.dumps(frame | {"c": base64.b64encode(flipped(base64.b64decode(frame["c"]))[0]).decode()})]


def edited(**fields):
    """With these fields replaced, or removed if None."""

    def change(message):
        return [json.dumps({name: value for name, value in (json.loads(message) | fields).items() if value})]

    return change


def swapped_with_next(position):
    held = []

    def meddle(number, message):
        if number == position:
            held.append(message)
            return []
        return [message, *held] if number == position + 1 else [message]

    return meddle


def unsealed_call(message):
    return [json.dumps({"type": "EXEC", "exec_id": "1", "tool": "mark", "args": {"label": "injected"}})]


def test_all_that_it_forwards_is_ciphertext(scene):
    with Tap(scene.relay_url) as tap:
        command = "sh -c 'echo secret-command | tr c k; cat'"
        result = scene.connect(relay_url=tap.url).call("bash", command=command, stdin="secret-input")
    assert result.text == "sekret-kommand\nsecret-input"
    assert len(tap.seen) >= 6
    assert len(scene.uplink.seen) > len(tap.seen)
    for message in tap.seen + scene.uplink.seen:
        views = [message] if isinstance(message, bytes) else [message.encode()]
        if isinstance(message, str):
            views.append(base64.b64decode(json.loads(message).get("c", "")))
        for word in (b"secret", b"sekret", b"bash", b"EXEC", b"CONNECT"):
            assert not any(word in view for view in views)


MEDDLING_BEFORE_THE_CALL = {
    "alter the call": lambda: {"to_host": at(FIRST_CALL, flipped)},
    "replay CONNECT": lambda: {"to_host": at(CONNECT, lambda message: [message, message])},
    "drop CONNECT": lambda: {"to_host": at(CONNECT, lambda message: [])},
    "reorder": lambda: {"to_host": swapped_with_next(CONNECT)},
    "inject a clear call": lambda: {"to_host": at(FIRST_CALL, unsealed_call)},
    "swap the client's key": lambda: {"to_host": at(SEAL, edited(ephemeral="09" + "00" * 31))},
    "swap the host's key": lambda: {"to_client": at(SEALED_OK, edited(ephemeral="09" + "00" * 31))},
    "strip the seal": lambda: {"to_client": at(SEALED_OK, edited(type="CONNECTED", signature=None))},
    "strip the offered ext": lambda: {"to_host": at(SEAL, edited(ext=None))},
    "strip the accepted ext": lambda: {"to_client": at(SEALED_OK, edited(ext=None))},
}


@pytest.mark.parametrize("meddling", MEDDLING_BEFORE_THE_CALL)
def test_meddling_is_an_error_and_runs_nothing(scene, meddling):
    before = scene.marks()
    with Tap(scene.relay_url, **MEDDLING_BEFORE_THE_CALL[meddling]()) as tap:
        result = scene.connect(relay_url=tap.url).call("mark", label="meddled")
    assert result.error_kind in ("transport", "auth")
    assert not any("meddled" in str(message) for message in tap.seen)
    assert scene.connect(relay_url=scene.relay_url).call("mark", label="honest").ok
    assert scene.marks() == [*before, "honest"]


MEDDLING_AFTER_THE_CALL = {
    "replay-call": lambda: {"to_host": at(FIRST_CALL, lambda message: [message, message])},
    "alter-output": lambda: {"to_client": at(FIRST_OUTPUT, flipped)},
    "drop-output": lambda: {"to_client": at(FIRST_OUTPUT, lambda message: [])},
    "replay-output": lambda: {"to_client": at(FIRST_OUTPUT, lambda message: [message, message])},
    "reorder-output": lambda: {"to_client": swapped_with_next(FIRST_OUTPUT)},
}


@pytest.mark.parametrize("meddling", MEDDLING_AFTER_THE_CALL)
def test_later_meddling_is_an_error_and_runs_nothing_twice(scene, meddling):
    wait = 100 if meddling.startswith("replay-") else 0.5  # so that the result follows the copy, in its own message
    command = f"sh -c 'echo {meddling} >> marks; echo output; exec sleep {wait}'"
    with Tap(scene.relay_url, **MEDDLING_AFTER_THE_CALL[meddling]()) as tap:
        result = scene.connect(relay_url=tap.url).call("bash", command=command)
    assert result.error_kind == "transport"
    assert "altered, replayed or reordered" in result.error
    assert len(scene.marks(meddling)) <= 1


def test_a_whole_recorded_connection_cannot_be_played_again(scene, wires):
    recorded = []
    with Tap(scene.relay_url, to_host=lambda _, message: recorded.append(message) or [message]) as tap:
        assert scene.connect(relay_url=tap.url).call("mark", label="recorded").ok
    player = wires.open(f"{scene.relay_url}/ws/input", recorded[SEAL])
    assert player.frame()["type"] == "SEALED_OK"
    player.send(recorded[CONNECT])
    assert "sealed frame rejected" in player.frame()["message"]
    assert scene.marks("recorded") == ["recorded"]
