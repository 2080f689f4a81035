"""`input()` with upstream's own client and host."""

import pytest

from agent.scripts import admit
from connectonion import ApprovalPendingError, Response, connect
from support.models import plan, results
from support.peers import CLIENT_KEYS, NEW, OLD, UpstreamHost, upstream_client

pytestmark = pytest.mark.xdist_group("agent")
ASK = ("ask_user", {"question": "Which?"})


def test_their_new_client_onboards_at_a_host_with_no_model(start_host):
    host = start_host()
    token = host.co("trust", "invite").out.strip()
    steps = "--invite", token, "--input", "hi", "--call", "bash", "--args", '{"command": "echo in"}'
    said, called = upstream_client(NEW, host.address, host.url, *steps)["results"]
    assert "no model" in said["text"] and called["text"] == "in\n"


def test_their_new_client_converses_approves_and_answers(host):
    admit(host, "approver", CLIENT_KEYS)
    task = plan(("add", {"a": 1, "b": 2}), ("deploy", {"target": "x"}), ASK)
    steps = "--approve", "yes", "--answer", "red", "--input", task, "--input", "again"
    report = upstream_client(NEW, host.address, host.url, *steps)
    first, second = (result["text"] for result in report["results"])
    assert results(first) == ["3", "deployed x", "red"] and second == "echo 2: again"
    assert [item["status"] for item in report["ui"] if item["type"] == "tool_call"] == ["done"] * 3


def test_their_old_client_answers_with_its_next_prompt_and_gets_no_frame_too_large(host, model):
    admit(host, "approver", CLIENT_KEYS)
    model.faults.append((200, {"choices": [{"message": {"content": "é" * 500_000}}]}))
    steps = "--input", "a long one", "--input", plan(ASK), "--input", "red", "--input", "again"
    long, asked, answered, again = upstream_client(OLD, host.address, host.url, *steps)["results"]
    assert "shortened" in long["text"] and long["text"].count("é") > 100_000
    assert (asked["text"], asked["done"]) == ("Which?", False)
    assert results(answered["text"]) == ["red"] and again["text"] == "echo 2: again"


@pytest.mark.parametrize("version", [NEW, OLD])
def test_our_client_at_their_host(version, tmp_path):
    unlisted = 'tool bash {"command": "python3 -c pass"}'
    code = "OpenOnion" if version == OLD else "sesame"
    with (
        UpstreamHost(version, tmp_path, "--invite", code) as host,
        connect(host.address, url=host.url, allow_unsealed=version == OLD) as remote,
    ):
        assert remote.input("one", on_onboard=lambda *_: {"invite_code": code}) == Response("echo 1: one", True)
        assert remote.call("add", a=1, b=2).text == "3"
        assert remote.input("two").text == "echo 2: two"
        remote.close()
        assert remote.input("three").text == "echo 3: three"
        assert remote.input('tool add {"a": 2, "b": 2}').text == "result: 4"
        assert [item["status"] for item in remote.ui if item["type"] == "tool_call"] == ["done"]
        assert remote.input('tool ask_user {"question": "Which?", "options": []}') == Response("Which?", False)
        assert remote.input("red").text == "result: red"
        with pytest.raises(ApprovalPendingError):
            remote.input(unlisted)
        assert remote.respond_to_approval().text == "result: (no output)"
        with pytest.raises(ApprovalPendingError):
            remote.input(unlisted)
        assert remote.stop()
        remote.reset()
        assert remote.input("anew").text == "echo 1: anew"
