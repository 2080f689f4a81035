"""Requests for jobs, copies, terminals, forwards and administration, with random arguments, sent to a real host."""

import os
import random

import pytest

from connectonion.protocol import frames
from support.ports import Server, add_caller
from support.raw import RawCaller

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
YAML = 'write: [uploads]\nread: [.]\npermissions: {"Bash(printf *)": {allowed: true, tty: true}}\n'
JUNK = [None, True, -1, 0.5, 1e308, 10**30, float("nan"), "", "x", "x" * 300, "\0", "\ud800", [], [[]], [1], {}]
CALL = {"tool": "bash", "args": {"command": "printf a"}}
TYPED = {"stdin": True, "window": 1 << 16, "term": "xterm", "terminal_modes": {"VINTR": 3, "IXON": 0}}
REQUESTS = [
    {"kind": "job", "tool": "start", "args": {"id": "a", "call": CALL, "offset": 0, "follow": True}},
    {"kind": "job", "tool": "attach", "args": {"id": "a", "offset": 0, "follow": True, "caller": None}},
    {"kind": "job", "tool": "kill", "args": {"id": "a", "caller": None}},
    {"kind": "job", "tool": "list", "args": {}},
    {"kind": "copy", "tool": "read", "args": {"path": "notes.txt", "recursive": False, "total": True}},
    {"kind": "copy", "tool": "write", "args": {"path": "uploads/", "recursive": True, "names": ["a"]}},
    {"kind": "terminal", **CALL, "term": "xterm", "terminal_size": [24, 80]},
    {"kind": "resume", "tool": "start", **TYPED, "args": {"id": "a", "call": CALL, "offset": 0, "follow": True}},
    {"kind": "resume", "tool": "attach", **TYPED, "args": {"id": "a", "offset": 0, "follow": True, "input": "a"}},
    {"kind": "admin", "tool": "admin", "args": {"argv": ["no-such-verb"], "force": False}},
]


def damaged(rng, fields):
    name = rng.choice(list(fields))
    if isinstance(fields[name], dict) and fields[name] and rng.random() < 0.9:
        return fields | {name: damaged(rng, fields[name])}
    return fields | {name: rng.choice(JUNK)}


def answers_to(caller):
    """The host's frames, less output and progress. Several may come in one bundle."""
    while True:
        for frame in map(frames.decode, frames.unbundle(caller.channel.cipher.decrypt(caller.socket.recv(30)))):
            if not isinstance(frame, frames.Data) and frame["type"] not in ("PING", "POSITION", "CREDIT"):
                yield frame


def test_each_is_answered_and_the_connection_lives_on(start_host):
    host, rng, succeeded = start_host(yaml=YAML), random.Random(1), set()
    (host.project / "uploads").mkdir(exist_ok=True)
    (host.project / "notes.txt").write_text("a")
    with RawCaller(host) as caller:
        answers = answers_to(caller.seal().connect())
        for number in range(500 * SCALE):
            request = rng.choice(REQUESTS)
            if request["tool"] == "start":
                request = request | {"args": request["args"] | {"id": rng.choice(["a", f"job-{number}"])}}
            request = damaged(rng, request) | {"kind": request["kind"]}
            caller.send({"type": "REQUEST", "exec_id": str(number), **request})
            answer = next(answers)
            assert (answer["type"], answer.get("exec_id")) == ("EXEC_RESULT", str(number)), (request, answer)
            assert "Traceback" not in host.log, f"{request}\n{host.log}"
            if answer["status"] == "success":
                succeeded.add(request["kind"])
    assert succeeded == {"job", "copy", "terminal", "resume"}


def test_a_guests_forward_reaches_only_its_listed_port(start_host):
    rng, statuses = random.Random(2), set()
    with Server(lambda _: None) as listed, Server(lambda _: None) as other:
        host = start_host(yaml=f"forward: [{listed.port}]\n")
        ports = [listed.port, other.port, other.port, float(other.port), str(other.port), other.port + 65536]
        with RawCaller(host, add_caller(host, "guest")) as caller:
            answers = answers_to(caller.seal().connect())
            for number in map(str, range(200 * SCALE)):
                args = {
                    "host": rng.choice(["localhost", "LOCALHOST.", "127.0.0.1"]),
                    "port": rng.choice(ports),
                    "id": "a",
                }
                tool = rng.choice(["connect", "connect", "listen", "accept"])
                request = damaged(rng, {"tool": tool, "args": args}) | {"window": 1 << 16, "stdin": True}
                caller.send({"type": "REQUEST", "exec_id": number, "kind": "forward", **request})
                caller.send(frames.Data(frames.STDIN, number, b""))
                answer = next(answers)
                assert (answer["type"], answer.get("exec_id")) == ("EXEC_RESULT", number), (request, answer)
                statuses.add(answer.get("error_kind"))
        assert listed.connections and not other.connections and statuses >= {"blocked", "failed"}
