import asyncio
import json
import os

import pytest

from connectonion import Agent, bash, host
from support.hosts import co


@pytest.mark.parametrize(
    ("value", "text"),
    [(" é\n", " é\n"), ("", ""), (None, "null"), (True, "true"), ({"a": [1, "é"]}, '{"a": [1, "é"]}')],
)
def test_text_is_sent_as_it_is_and_the_rest_as_json(remote, value, text):
    result = remote.call("same", value=value)
    assert (result.text, result.ok, result.exit_code, result.error) == (text, True, None, None)


def test_methods_async_functions_and_the_agent_parameter(remote):
    assert json.loads(remote.call("point").text) == {"x": 1}
    assert remote.call("doze", seconds=0).text == "awake"
    assert remote.call("whose").text == "box"
    assert "unexpected argument 'agent'" in remote.call("whose", agent="me").error


def test_the_factory_runs_once(remote):
    first = int(remote.call("bump").text)
    assert int(remote.call("bump").text) == first + 1
    assert remote.call("factories").text == "1"


def test_an_agents_tool_replaces_a_built_in_but_bash_stays_gated(remote):
    assert remote.call("search", query="x").text == "replaced"
    assert remote.call("bash", command="touch x").error_kind == "blocked"


@pytest.mark.parametrize(
    ("tool", "args", "words"),
    [
        ("add", {}, "missing argument 'a'. Expected: add(a: integer, b?: integer)"),
        ("add", {"a": 1, "c": 2}, "unexpected argument 'c'"),
        ("add", {"a": "1"}, "must be integer"),
        ("add", {"a": True}, "must be integer"),
        ("greet", {"name": "x", "mood": "sly"}, "must be 'glad' or 'grim'"),
        ("absent", {}, "unknown tool 'absent'"),
        ("fail", {}, "ValueError: planned failure"),
        ("fail", {"how": "exit"}, "SystemExit: 3"),
        ("fail", {"how": "stop"}, "StopIteration"),
        ("fail", {"how": "timeout"}, "TimeoutError: planned failure"),
        ("ask_user", {"question": "well?"}, "direct call"),
        ("same", {"value": object()}, "not sent"),
        ("bash", {}, "command"),
        ("bash", {"command": "ls", "cwd": "missing"}, "missing"),
    ],
)
def test_a_failure_is_one_clear_line(remote, tool, args, words):
    result = remote.call(tool, **args)
    assert (result.status, result.error_kind) == ("error", "failed")
    assert words in result.error and "\n" not in result.error


def test_an_unlisted_tool_is_blocked(remote):
    result = remote.call("unlisted")
    assert result.error.startswith("blocked: command not in the permission whitelist.")
    assert (result.error_kind, result.text) == ("blocked", "")
    assert "no tool named 'nothing'" in remote.call("nothing").error


def test_file_tools_read_the_project_but_no_secret(box, remote):
    (box.project / "hello.txt").write_text("hello\n")
    assert remote.call("read", path="hello.txt").text == "hello\n"
    assert remote.call("read_file", path=".co/keys/agent.key").error_kind == "blocked"


def test_arguments_named_tool_and_timeout(remote):
    assert remote.call("clash", tool_args={"tool": "saw", "timeout": 7}).text == "saw 7"


def test_an_image_shows_in_a_notebook(remote):
    result = remote.call("picture")
    assert result.images == [result.text]
    assert result._repr_mimebundle_()["image/png"] == "iVBORw0KGgo="


def test_forty_blocking_tools_delay_no_other_call(remote):
    async def main():
        naps = [asyncio.create_task(remote.call_async("nap", seconds=5)) for _ in range(40)]
        await asyncio.sleep(0.2)
        quick = await asyncio.gather(remote.call_async("add", a=1), remote.call_async("bash", command="uname"))
        assert [result.ok for result in quick] == [True, True]
        assert not any(nap.done() for nap in naps)
        for nap in naps:
            nap.cancel()

    asyncio.run(main())


def test_a_blocking_tool_times_out_and_is_said_to_run_on(remote):
    result = remote.call("nap", seconds=5, timeout=0.3)
    assert (result.error_kind, "may still be running" in result.error) == ("timeout", True)
    assert "still" not in remote.call("doze", seconds=5, timeout=0.3).error


def test_co_tools_lists_only_what_may_run(box):
    listing = json.loads(box.co("tools", "--json", box.address).out)
    names = {tool["name"] for tool in listing["tools"]}
    assert {"add", "bash", "read"} <= names and not {"unlisted", "absent"} & names
    assert "sh *" in listing["patterns"]
    assert "add(a: integer, b?: integer)" in box.co("tools", box.address).out


def test_bash_is_also_a_plain_function():
    assert bash("echo $((1 + 2)); exit 4") == "3\n\nExit code: 4"


def test_host_warns_of_upstreams_arguments_and_says_why_it_cannot_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="workers"), pytest.raises(SystemExit, match="takes an Agent"):
        host(lambda: "no agent", workers=4)
    with pytest.raises(ValueError, match="not a tool"):
        Agent("box", tools=["bash"])


def test_the_banner_has_the_address_the_url_and_a_line_that_works(box):
    assert box.address in box.log and box.url in box.log and "gets the whitelist" in box.log
    pasted = box.log.partition("Try it:\n")[2].splitlines()[0].split()
    assert box.co(*pasted[1:]).out.startswith(os.uname().sysname)


def test_status_inside_outside_and_from_afar(box, tmp_path):
    inside = json.loads(box.co("status", "--json").out)
    assert (inside["address"], inside["running"], inside["trust"]) == (box.address, True, "careful")
    assert json.loads(co("status", "--json", home=box.home, cwd=tmp_path).out) == {"address": box.keys["address"]}
    assert box.call("co status --json | jq -r .address").out == box.address + "\n"


@pytest.mark.parametrize("fault", ["port", "second", "home", "key", "yaml", "trust", "relay"])
def test_a_host_that_cannot_start_says_why_in_one_line(box, tmp_path, fault):
    key = tmp_path / ".co" / "keys" / "agent.key"
    key.parent.mkdir(parents=True)
    key.write_bytes(b"short" if fault == "key" else b"k" * 32)
    (tmp_path / ".co" / "host.yaml").write_text("port: 1\npermissions: [\n" if fault == "yaml" else "")
    before = key.read_bytes()
    args, words = {
        "port": (["--port", box.port], "already in use"),
        "second": ([], "already runs"),
        "home": ([], "cannot be a project"),
        "key": ([], "corrupt"),
        "yaml": ([], "line"),
        "trust": (["--trust", "lax"], "lax"),
        "relay": (["--relay-only"], "needs a relay"),
    }[fault]
    folder = {"second": box.project, "home": box.home}.get(fault, tmp_path)
    done = box.co("host", "--bind", "127.0.0.1", "--port", 0, *args, cwd=folder)
    assert done.returncode in (1, 2) and words in done.err and done.err.count("\n") == 1
    assert key.read_bytes() == before


@pytest.mark.parametrize("text", ["\ud800", "\udc7f", "\udc80", "\udfff", "\0"])
def test_text_that_is_no_text_gets_an_answer_wherever_it_stands(remote, text):
    calls = [(text, {}), ("bash", {"command": text}), ("bash", {"command": "ls", "cwd": text}), ("add", {text: 1})]
    calls += [(tool, {"path": text}) for tool in ("read", "list_files", "unlisted")]
    for tool, args in calls:
        result = remote.call(tool, tool_args=args)
        assert result.error_kind in ("blocked", "failed") and "the host failed" not in result.error
