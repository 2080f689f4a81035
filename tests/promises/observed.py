"""The surface that shows only in use: frames, routes and JSON keys, from a real host and relay."""

import asyncio
import json
import re
import subprocess
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import pytest

from connectonion import address
from connectonion.client.call import list_tools
from connectonion.protocol import frames, signing
from connectonion.protocol.messages import Request, Resize
from connectonion.protocol.relay import announce
from mcp import Client, StdioServerParameters
from support.hosts import CO, wait_for
from support.raw import RawCaller, exec_frame
from support.relays import RelayProcess, Wires

YAML = """
onboard: {payment: {amount: 1, link: "https://pay.invalid"}}
permissions: {"Bash(sleep *)": {allowed: true, tty: true}}
write: [uploads]
"""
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
    "job list --json box",
    "job attach --json box nap",
    "policy apply --dry-run --json policy.yaml",
)
_OWN_KEYS = ("args", "arguments", "as_typed", "parameters")  # what is inside these is the user's


def facts(host):
    with RelayProcess() as relay:
        yield from _frames(host, relay)
        yield from _routes("relay", relay.port, host.address, "/health", "/api/agents/ADDRESS", "/metrics")
    yield from _routes("host", host.port, host.address, "/health", "/api/agents/ADDRESS", "/info")
    yield from _listings(host)
    yield from _events(host)
    yield from asyncio.run(_mcp_tools(host))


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
        patch.setattr(frames, "_from_json", lambda text: seen.append(json.loads(text)) or seen[-1])
        _converse(host)
        _use_the_extensions(host)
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
        if frame["type"] == "REQUEST":
            yield (label := f"request {frame['kind']} {frame['tool']}")
            yield from (f"{label} {name}" for name, value in frame["args"].items() if value is not None)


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


def _use_the_extensions(host):
    (host.project / "uploads").mkdir(exist_ok=True)
    (host.home / "note").write_text("a")
    with host.connect() as remote:
        assert remote.put(host.home / "note", "uploads/").ok
        assert remote.get("uploads/note", host.home / "copy").ok
        job = remote.start("bash", command="sleep 60", job_name="nap")
        job.kill()
        assert not remote.jobs()[0].wait().ok
        assert (job.id, remote.jobs()[0].state, remote.jobs()[0].exit_code) == ("nap", "done", 143)
    terminal = Request("1", "bash", {"command": "sleep 0"}, kind="terminal", term="xterm", terminal_size=(24, 80))
    admin = Request("2", "admin", {"argv": ["status"], "force": True}, kind="admin")
    with RawCaller(host) as caller:  # only `co` sends these, and it is another process
        caller.seal().connect()
        for message in (terminal, Resize("1", (30, 100)), admin):
            caller.send(message.frame())
        wait_for(
            lambda: {"terminal", "admin"} <= {call["call_kind"] for call in host.audit() if call["exit_code"] == 0}
        )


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
    (host.project / "policy.yaml").write_text("defaults: false\n")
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


def _events(host):
    host.co("allow", "Bash(printf c)")
    for record in map(json.loads, host.co("log", "--json", "--events").out.splitlines()):
        if record.get("event"):
            yield f"event {record['event']}"
            yield from (f"event {record['event']} {key}" for key in record["args"])
        elif record["call_kind"]:
            yield f"log call_kind {record['call_kind']}"


async def _mcp_tools(host):
    async with Client(StdioServerParameters(command=CO, args=["mcp", "box"], env=host.env)) as client:
        tools = (await client.list_tools()).tools
    needs = [f"mcp tool {tool.name} needs {tool.input_schema.get('required', [])}" for tool in tools]
    return needs + [f"mcp tool {tool.name} takes {name}" for tool in tools for name in tool.input_schema["properties"]]
