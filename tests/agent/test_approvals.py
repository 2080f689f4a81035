"""Unlisted calls: the model's, and those made with `--ask`."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.scripts import YAML, admit, unique_name
from connectonion import ApprovalPendingError
from connectonion.protocol.messages import Reply
from connectonion.state import approval_store
from support.hosts import CO, wait_for
from support.models import plan, results, run

pytestmark = pytest.mark.xdist_group("agent")


class Person:
    def __init__(self, answer):
        self.answer, self.asked = answer, []

    def __call__(self, request):
        self.asked.append(request["arguments"])
        return self.answer


def deploy(target):
    return "deploy", {"target": target}


def waiting(host, count=1):
    wait_for(lambda: len(approval_store.waiting(str(host.project))) == count, f"{count} requests")
    return approval_store.waiting(str(host.project))


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.mark.parametrize(("scope", "times_asked"), [("once", [3, 4, 5]), ("session", [2, 2, 3]), ("always", [2, 2, 2])])
def test_how_long_an_approval_lasts(host, scope, times_asked):
    remote, person = host.connect(keys=admit(host, "approver")), Person({"approved": True, "scope": scope})
    done = results(remote.input(plan(deploy("a"), deploy("a"), deploy("b")), on_approval=person))
    assert done == ["deployed a", "deployed a", "deployed b"]
    counts = [len(person.asked)]
    for _ in range(2):
        assert results(remote.input(plan(deploy("a")), on_approval=person)) == ["deployed a"]
        counts.append(len(person.asked))
        remote.reset()
    assert counts == times_asked
    host.write_yaml(YAML + "  deploy: false\n")
    assert remote.call("deploy", target="a").ok == (scope == "always")
    assert host.connect().call("deploy", target="a").error_kind == "blocked"


@pytest.mark.parametrize("answer", [False, None, "yes", {"approved": False, "feedback": "not now"}])
def test_only_true_approves_and_the_model_is_told(host, answer):
    made = unique_name()
    [said] = results(host.connect().input(plan(run(f"touch {made}")), on_approval=Person(answer)))
    assert said.startswith("blocked") and "rejected" in said and ("not now" in said) == isinstance(answer, dict)
    assert not (host.project / made).exists()


def test_a_hard_rejection_ends_the_turn(host, model):
    remote, person = host.connect(), Person({"approved": False, "mode": "reject_hard"})
    assert "rejected" in remote.input(plan([deploy("a"), run("echo never")]), on_approval=person).text
    assert len(model.requests) == 1 and host.audit()[-1]["tool"] == "deploy"
    assert remote.input("hi").text == "echo 2: hi"


def test_no_answer_means_no(host):
    host.write_yaml("limits: {approval_seconds: 0.3}\n" + YAML)
    remote = host.connect()

    def too_late(_):
        wait_for(lambda: remote.status == "idle")
        return True

    assert "expired" in results(remote.input(plan(deploy("a")), on_approval=too_late))[0]
    result = host.connect(ask=True).call("deploy", target="a")
    assert result.error_kind == "blocked" and "approval_seconds" in result.error


def test_with_no_callback_it_is_answered_later_or_on_the_host(host):
    remote = host.connect()
    with pytest.raises(ApprovalPendingError, match="respond_to_approval"):
        remote.input(plan(deploy("a")))
    assert remote.status == "waiting"
    assert results(remote.respond_to_approval()) == ["deployed a"]
    with pytest.raises(ApprovalPendingError):
        remote.input(plan(deploy("b")))
    host.co("approve", waiting(host)[0]["id"])
    wait_for(lambda: remote.status == "idle")
    assert results(remote.ui[-1]["content"]) == ["deployed b"]
    with pytest.raises(ApprovalPendingError):
        remote.input(plan(deploy("c")))
    assert results(asyncio.run(remote.respond_to_approval_async())) == ["deployed c"]


def test_a_caller_cannot_widen_its_rights_through_the_model(host, model):
    remote, person = host.connect(keys=admit(host)), Person(True)
    assert results(remote.input(plan(deploy("a")), on_approval=person)) == [remote.call("deploy", target="a").error]
    offered = [tool["function"]["name"] for tool in model.requests[0]["tools"]]
    assert not person.asked and "add" in offered and "deploy" not in offered


def test_nobody_approves_a_secret_or_a_denied_command(host):
    host.write_yaml(YAML + '  "Bash(date *)": false\n')
    person = Person(True)
    said = results(host.connect().input(plan([run("cat .co/keys/agent.key"), run("date")]), on_approval=person))
    assert not person.asked and [text[:7] for text in said] == ["blocked"] * 2


def test_an_approver_who_was_demoted_meanwhile_cannot_approve(host):
    keys = admit(host, "approver")

    def demoted(_):
        admit(host, keys=keys)
        return True

    assert results(host.connect(keys=keys).input(plan(deploy("a")), on_approval=demoted))[0].startswith("blocked")


def test_co_call_ask_runs_exactly_what_was_shown(host):
    folder, command = unique_name(), "touch a\ntouch '\x1b[2J'"
    (host.project / folder).mkdir()
    words = [CO, "call", "--ask", "--tool", "bash", host.address, f"command={command}", f"cwd={folder}"]
    with subprocess.Popen(words, env=host.env, stderr=subprocess.PIPE, text=True) as call:
        note = call.stderr.readline()
        [request] = json.loads(host.co("approvals", "--json").out)
        assert request["args"] == {"command": command, "cwd": folder} and request["caller"] == host.keys["address"]
        assert f"co approve {request['id']}" in note
        shown = host.co("approvals").out
        assert json.dumps(command) in shown and f"cwd: {folder}" in shown and "\x1b" not in shown
        assert host.co("approve", request["id"]).returncode == 0
    assert call.returncode == 0 and sorted(p.name for p in (host.project / folder).iterdir()) == ["\x1b[2J", "a"]
    assert "no request" in host.co("approve", request["id"]).err
    events = [json.loads(line) for line in host.co("log", "--json", "--events").out.splitlines()]
    # An earlier test's edit of trust is logged when the host notices it, which may be in between.
    events = [event for event in events if not event.get("event", "").endswith("_changed")]
    assert [event.get("event") for event in events[-3:]] == ["approval_requested", "approval_ended", None]
    assert "approved by the owner" in events[-1]["reason"]


def test_reject_and_always(host, pool):
    remote = host.connect(keys=admit(host), ask=True)
    rejected = pool.submit(remote.call, "deploy", target="x")
    host.co("reject", waiting(host)[0]["id"])
    assert rejected.result().error_kind == "blocked" and "rejected" in rejected.result().error
    approved = pool.submit(remote.call, "deploy", target="x")
    host.co("approve", waiting(host)[0]["id"], "--always")
    assert approved.result().text == remote.call("deploy", target="x").text == "deployed x"
    assert host.connect().call("deploy", target="x").error_kind == "blocked"


def test_requests_are_capped_and_go_with_their_caller(host, pool):
    host.write_yaml("limits: {approvals_per_caller: 2}\n" + YAML)
    remote = host.connect(ask=True)
    assert "stdin" in remote.call("bash", command="sh", stdin="touch unseen").error
    assert remote.call("deploy", target="x", timeout=0.3).error_kind == "timeout"
    waiting(host, 0)
    for target in "ab":
        pool.submit(remote.call, "deploy", target=target)
    waiting(host, 2)
    assert "approvals_per_caller" in remote.call("deploy", target="c").error
    remote.close()
    waiting(host, 0)


def test_a_caller_cannot_answer_its_own_request(host, pool):
    remote = host.connect(keys=admit(host, "approver"), ask=True)
    asked = pool.submit(remote.call, "deploy", target="x")
    [request] = waiting(host)
    remote._connector.driver().send(Reply(request["id"], approved=True))
    assert host.call("co", "approve", request["id"]).returncode == 126
    host.write_yaml(YAML + f'  "Bash({CO} approve *)": true\n')
    assert "cannot answer requests" in remote.call("bash", command=f"{CO} approve {request['id']}").error
    host.write_yaml(YAML + '  "Bash(sh *)": true\n')
    orphan = f"sh -c 'env -i setsid -f {CO} approve {request['id']} 2>&1 | cat'"
    assert "cannot answer requests" in remote.call("bash", command=orphan).text
    assert waiting(host) == [request]
    remote.close()
    assert not asked.result().ok
    waiting(host, 0)


def test_a_killed_hosts_requests_are_gone(start_host, pool):
    host = start_host()
    pool.submit(host.connect(ask=True).call, "bash", command="touch x")
    [request] = waiting(host)
    host.process.kill()
    host.process.wait()
    assert host.co("approvals", "--json").out == "[]\n"
    assert host.co("approve", request["id"]).returncode == 1
