"""What a connection can and cannot do before and after it authenticates."""

import json
import os
import random
import socket
import time
import urllib.request
from unittest import mock

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from connectonion import address
from connectonion.protocol import handshake, signing
from connectonion.protocol.messages import Request
from support import toolbox
from support.hosts import ALLOW_SH, wait_for
from support.raw import RawCaller, exec_frame


def get(host, path):
    with urllib.request.urlopen(host.url.replace("ws:", "http:") + path, timeout=30) as response:
        return json.load(response)


def test_health_info_and_lookup(box):
    assert get(box, "/health")["status"] == "healthy"
    info = get(box, "/info")
    assert (info["address"], info["name"], info["trust"]) == (box.address, "box", "careful")
    assert {"bash", "read", "add"} <= set(info["tools"])
    assert f"{box.url}/ws" in get(box, f"/api/agents/{box.address}")["endpoints"]


@pytest.mark.parametrize("sealed", [False, True])
def test_an_exec_before_authentication_runs_nothing(box, tmp_path, sealed):
    with RawCaller(box) as caller:
        if sealed:
            caller.seal()
        caller.send(exec_frame(f"sh -c 'touch {tmp_path}/ran'"))
        assert caller.receive()["message"] == "authenticate first (send CONNECT)"
    assert not (tmp_path / "ran").exists()


def test_a_stranger_is_told_how_to_get_in(box):
    keys = address.generate()
    result = box.connect(keys=keys).call("bash", command="pwd")
    assert result.error_kind == "auth"
    assert f"co trust add {keys['address']}" in result.error


def test_open_lets_anyone_in_and_the_projects_key_is_an_owner(start_host):
    assert start_host("--trust", "open").connect(keys=address.generate()).call("bash", command="pwd").ok
    strict = start_host("--trust", "strict")
    assert strict.connect(keys=address.load(strict.project / ".co")).call("bash", command="pwd").ok


def test_a_replayed_sealed_frame_runs_once_and_ends_the_connection(box, tmp_path):
    with RawCaller(box) as caller:
        message = caller.seal().connect().wrap(exec_frame(f"sh -c 'echo x >> {tmp_path}/count'"))
        caller.socket.send(message)
        assert caller.result()["status"] == "success"
        caller.socket.send(message)
        assert caller.receive_clear()["message"].startswith("sealed frame rejected")
        with pytest.raises(ConnectionClosed):
            caller.receive_clear()
    assert (tmp_path / "count").read_text() == "x\n"


def test_a_running_exec_id_cannot_be_used_again(box):
    with RawCaller(box) as caller:
        caller.seal().connect().send(exec_frame("sleep 30"))
        caller.send(exec_frame("pwd"))
        assert "still running" in caller.result()["message"]


@pytest.mark.parametrize("skew", [360, -86400 * 400])
def test_a_wrong_clock_stops_no_connection_of_ours(box, skew):
    real = time.time
    with mock.patch("time.time", lambda: real() + skew):
        assert box.connect().call("bash", command="pwd").ok


def test_a_plain_peer_signs_each_command_and_gets_one_frame(box):
    with RawCaller(box) as caller:
        caller.seal(()).connect().send(exec_frame("pwd"))
        assert caller.receive()["message"] == "unauthorized: signed command required"
        caller.send(signing.sign_command(address.generate(), box.address, exec_frame("pwd")))
        assert "does not own this connection" in caller.receive()["message"]
        caller.send(signing.sign_command(box.keys, box.address, exec_frame("sh -c 'echo err >&2; echo out'")))
        result = caller.receive()
    assert result["result"] == "out\nerr\n"
    assert set(result) == {"type", "exec_id", "tool", "status", "result", "duration_ms"}


def test_clear_text_needs_the_owners_opt_in_and_cannot_be_replayed(start_host):
    host = start_host()
    connect = handshake.connect_frame(host.keys, host.address, handshake.UNSEALED)
    with RawCaller(host) as caller:
        caller.send(connect)
        assert "allow_unsealed" in caller.receive()["message"]
    host.write_yaml("allow_unsealed: true\n")
    with RawCaller(host) as caller, RawCaller(host) as thief:
        caller.send(connect)
        assert caller.receive()["type"] == "CONNECTED"
        thief.send(connect)
        assert thief.receive()["message"] == "unauthorized: this CONNECT was already used"
        command = signing.sign_command(host.keys, host.address, exec_frame("pwd"))
        caller.send(command)
        assert caller.receive()["status"] == "success"
        caller.send(command)
        assert caller.receive()["message"] == "unauthorized: signed command already used"


def test_a_web_page_is_refused_unless_its_origin_is_listed(start_host):
    host = start_host(yaml="origins: [https://tools.example]\n")
    with pytest.raises(InvalidStatus, match="403"), RawCaller(host, origin="https://evil.example"):
        pass
    with RawCaller(host, origin="https://tools.example") as caller:
        assert handshake.STREAM in caller.seal().connect().channel.accepted


@pytest.mark.parametrize("verb", ["remove", "block"])
def test_losing_trust_ends_running_commands_at_once(start_host, verb):
    host, keys = start_host(yaml=ALLOW_SH), address.generate()
    assert host.co("trust", "add", keys["address"]).returncode == 0
    remote = host.connect(keys=keys)
    events = remote.stream("bash", command="sh -c 'echo started; sleep 100'")
    assert next(events).data == b"started\n"
    assert host.co("trust", verb, keys["address"]).returncode == 0
    assert next(events).error_kind == "auth"
    wait_for(lambda: not host.commands(), "the command to end")
    assert remote.call("bash", command="pwd").error_kind == "auth"


def test_invite_then_join_links_two_users_across_a_restart(start_host, tmp_path):
    host, guest = start_host(script=toolbox.SCRIPT), tmp_path / "guest"
    guest.mkdir()
    token = host.co("trust", "invite").out.strip()
    stranger = host.connect(keys=(keys := address.generate())).call("bash", command="pwd")
    assert stranger.error == (
        "agent requires onboarding — this host does not know you. With an invite, run `co join TOKEN`, or run input() "
        f"once to onboard. Or its owner can let you in with: co trust add {keys['address']}"
    )
    assert stranger.error_kind == "onboarding"
    assert host.co("join", token, home=guest, cwd=guest).out == "box\n"
    host.stop()
    host.start()
    assert host.co("call", "box", "echo", "hi", home=guest, cwd=guest).out == "hi\n"
    again = host.co("join", token, home=tmp_path, cwd=tmp_path)
    assert (again.returncode, "Invalid invite code" in again.err) == (255, True)


JUNK = [None, True, -1, 1e300, "", "x" * 300, "\ud800", "0x" + "0" * 64, [], [[]], {}, {"a": {}}, 10**30, float("nan")]
TYPES = ["SEAL", "CONNECT", "EXEC", "CREDIT", "CANCEL", "LIST_TOOLS", "ONBOARD_SUBMIT", "INPUT", "INTERRUPT", "SEALED"]
FIELDS = ["to", "from", "ephemeral", "timestamp", "signature", "payload", "ext", *Request._fields, "bytes"]


@pytest.mark.fuzz
@pytest.mark.parametrize("stage", ["clear", "sealed", "admitted"])
def test_junk_frames_crash_nothing_and_run_nothing(start_host, stage):
    host, rng = start_host(yaml=ALLOW_SH), random.Random(stage)
    for _ in range(40 * int(os.environ.get("FUZZ_SCALE", 1))):
        hello = handshake.SealOffer(host.keys, host.address).hello
        with RawCaller(host) as caller:
            if stage != "clear":
                caller.seal()
            if stage == "admitted":
                caller.connect()
            payload = {name: rng.choice(JUNK) for name in rng.sample(FIELDS, 2)}
            models = [hello, exec_frame("touch ran"), {"type": "CONNECT", **signing.envelope(host.keys, payload)}]
            try:
                for _ in range(10):
                    frame = rng.choice(models) | {name: rng.choice(JUNK) for name in rng.sample(FIELDS, 2)}
                    caller.send(frame | ({"type": rng.choice(TYPES)} if rng.random() < 0.5 else {}))
                caller.socket.send(rng.choice([rng.randbytes(50), "[" * 50_000, "nonsense"]))
                caller.socket.recv(30)
            except ConnectionClosed:
                pass
        with socket.create_connection(("127.0.0.1", host.port)) as plain:
            plain.sendall(
                rng.choice([b"GET /ws HTTP/1.1\r\n\r\n", b"POST / HTTP/1.1\r\n\r\n", b""]) + rng.randbytes(90)
            )
    assert host.connect().call("bash", command="pwd").ok
    assert [record["args"] for record in host.audit() if record["decision"] == "allowed"] == [{"command": "pwd"}]
