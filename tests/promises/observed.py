"""The surface that shows only in use: frames, routes and JSON keys, from a real host and relay."""

import json
import re
import subprocess
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from connectonion import address
from connectonion.client.call import list_tools
from connectonion.protocol import frames, signing
from connectonion.protocol.relay import announce
from support.hosts import CO, wait_for
from support.raw import RawCaller, exec_frame
from support.relays import RelayProcess, Wires

YAML = 'onboard: {payment: {amount: 1, link: "https://pay.invalid"}}\npermissions: {"Bash(sleep *)": true}\n'
SCRIPT = """
from types import SimpleNamespace as Object
from connectonion import Agent, host

class Llm:
    def complete(self, messages, tools=None):
        steps = [("bash", {"command": "printf a"}), ("ask_user", {"question": "Which?"})]
        steps = {"work": steps, "ask": steps[1:]}.get(messages[-1]["content"], [])
        return Object(content="done", tool_calls=[Object(id=name, name=name, arguments=args) for name, args in steps])

host(Agent("box", llm=Llm()), port=PORT, bind="127.0.0.1", payment_verifier=Object(payments=lambda *_: ["paid"]))
"""
LISTINGS = (
    "status --json",
    "check --json ls",
    "grants list --json",
    "log --json -n 1",
    "log --json --events",
    "trust list --json",
    "remote list --json",
    "tools --json box",
    "doctor --json box",
    "ask --json box hi",
    "call --json box uname",
    "call --json @web uname",
)
_OWN_KEYS = ("args", "arguments", "as_typed", "parameters")  # what is inside these is the user's


def facts(host):
    with RelayProcess() as relay:
        yield from _frames(host, relay)
        yield from _routes("relay", relay.port, host.address, "/health", "/api/agents/ADDRESS", "/metrics")
    yield from _routes("host", host.port, host.address, "/health", "/api/agents/ADDRESS", "/info")
    yield from _listings(host)


def keys(label, value, joint=" "):
    if isinstance(value, list):
        for item in value:
            yield from keys(label, item, joint)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{label}{joint}{key}"
            if key not in _OWN_KEYS:
                yield from keys(f"{label}{joint}{key}", inner, ".")


def _frames(host, relay):
    """Whatever this process encodes or decodes while it talks to them."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_to_json", lambda frame: seen.append(frame) or json.dumps(frame))
        patch.setattr(frames, "json", SimpleNamespace(loads=lambda text: seen.append(json.loads(text)) or seen[-1]))
        _converse(host)
        with RawCaller(host) as plain:  # as upstream's client
            plain.seal(extensions=()).connect()
            for frame in ({"type": "PING"}, exec_frame("uname"), exec_frame("rm x"), {"type": "EXEC"}):
                plain.send(signing.sign_command(host.keys, host.address, frame) if frame["type"] == "EXEC" else frame)
                plain.result()
        with Wires() as wires:
            announcing = partial(announce, address.generate(), relay.url, [], "box")
            link = wires.announce(relay, announcing())
            seen.append(link.frame())
            link.send(answer := announcing(seen[-1]["challenge"]))
            seen += [answer, link.frame(), wires.client(relay, host.address).frame()]
    for frame in seen:
        yield from keys(f"frame {frame['type']}", frame)


def _converse(host):
    token = host.co("trust", "invite").out.strip()
    host.connect(keys=address.generate()).input("hi", on_onboard=lambda *_: {"invite_code": token})
    host.connect(keys=address.generate()).input("hi", on_onboard=lambda *_: {"payment": 1})
    list_tools(host.connect()._connector)
    with host.connect(ask=True) as remote:
        assert not remote.input("ask").done
        remote.stop()
        remote.input("work", on_approval=lambda _: {"approved": True, "scope": "always"}, on_ask=lambda _: "this")
        with closing(remote.stream("bash", command="echo a; sleep 60")) as events:
            next(events)
        assert list(remote.stream("bash", command="cat", stdin=bytes(8 << 20)))[-1].ok


def _routes(server, port, host, *paths):
    for path in paths:
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", path.replace("ADDRESS", host))
            response = connection.getresponse()
            label, body = f"route {server} GET {path} {response.status}", response.read().decode()
        if path == "/metrics":
            yield from (f"{label} {metric}" for metric in re.findall(r"# TYPE (co_\w+(?<!_created) \w+)", body))
        else:
            yield from keys(label, json.loads(body))


def _listings(host):
    host.co("remote", "add", "box", host.address, "--group", "web")
    with subprocess.Popen([CO, "call", "--ask", "box", "printf b"], env=host.env) as asking:
        yield from keys("json co approvals", wait_for(lambda: json.loads(host.co("approvals", "--json").out)))
        asking.terminate()
    for listing in LISTINGS:
        label = listing.replace(" --json", "").removesuffix(" -n 1")
        yield from keys(f"json co {label}", [json.loads(line) for line in host.co(*listing.split()).out.splitlines()])
    offered = json.loads(host.co("tools", "--json", "box").out)
    yield from (f"shipped entry {pattern}" for pattern in offered["patterns"] if "sleep" not in pattern)
    for tool in offered["tools"]:
        yield f"tool {tool['name']} needs {tool['parameters'].get('required', [])}"
        yield from (f"tool {tool['name']} takes {name}" for name in tool["parameters"]["properties"])
