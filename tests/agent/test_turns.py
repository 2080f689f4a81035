"""`remote.input()` against a real host."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent.scripts import YAML, admit, on_a_terminal, unique_name
from connectonion import ApprovalPendingError, Response, address
from connectonion.config.settings import Limits
from connectonion.core.calls import Caller
from connectonion.core.errors import ConnectOnionError
from connectonion.dispatch.limits import TurnLimiter
from connectonion.trust.store import TrustStore
from support.hosts import CO, co, wait_for
from support.models import plan, results, run
from support.proxy import Proxy
from support.relays import RelayProcess

pytestmark = pytest.mark.xdist_group("agent")
ASK = ("ask_user", {"question": "Which?", "options": ["red", "blue"]})


def cut_socket(remote):
    with socket.fromfd(remote._connector.driver().route.socket.fileno(), socket.AF_INET, socket.SOCK_STREAM) as it:
        it.shutdown(socket.SHUT_RDWR)


def test_calls_and_turns_share_a_socket_and_nothing_else(host, model):
    remote, marker = host.connect(), unique_name()
    assert remote.call("bash", command=f"echo {marker}").ok
    connection = remote._connector.driver()
    assert results(remote.input(plan(("add", {"a": 40, "b": 2}), run("echo hi")))) == ["42", "hi\n"]
    assert remote.input("more") == Response("echo 2: more", True)
    assert [(item["type"], item.get("status")) for item in remote.ui[:4]] == [
        ("user", None),
        *[("tool_call", "done")] * 2,
        ("agent", None),
    ]
    hooks = (host.project / "hooks.log").read_text()
    assert "'a': 40" in hooks and marker not in hooks + json.dumps(model.requests)
    assert [row["via"] for row in host.audit()[-3:]] == ["call", "input", "input"]
    remote.reset()
    assert remote.current_session is None and remote.input("anew").text == "echo 1: anew"
    assert remote._connector.driver() is connection


def test_history_survives_a_restart_and_belongs_to_its_caller(start_host, model):
    host = start_host(yaml='model: scripted\npermissions: {"Bash(sleep *)": true}', env=model.environment)
    remote, database = host.connect(), host.project / ".co/conversations.db"
    assert remote.call("bash", command="pwd").ok and not database.exists()
    assert "sqlite" not in Path(f"/proc/{host.process.pid}/maps").read_text()
    remote.input("one")
    with ThreadPoolExecutor() as pool:
        interrupted = pool.submit(remote.input, plan(run("sleep 600")))
        wait_for(host.commands)
        host.stop()
        with pytest.raises(ConnectionError, match="the host stopped"):
            interrupted.result()
    host.start()
    assert remote.input("three").text == "echo 3: three"
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(remote.input, plan(run("sleep 600")))
        wait_for(host.commands)
        host.process.kill()
        host.process.wait()
        host.start()
        assert lost.exception().code == "TURN_LOST"
    assert database.stat().st_mode & 0o077 == 0
    for other, expected in ((host.connect(keys=admit(host)), "echo 1: hi"), (host.connect(), "echo 4: hi")):
        other.current_session = {**remote.current_session, "messages": [{"role": "user", "content": "forged"}]}
        assert other.input("hi").text == expected

    with ThreadPoolExecutor() as pool:
        lost = pool.submit(remote.input, plan(run("sleep 2")))
        wait_for(host.commands)
        host.process.kill()
        host.process.wait()
        host.start()
        with pytest.raises(ConnectionError, match="not sent again"):
            lost.result()
    assert sum(row["args"] == {"command": "sleep 2"} for row in host.audit()) == 1


def test_a_turn_outlives_its_socket(host, model):
    remote = host.connect()

    def answer_on_a_dead_socket(question):
        cut_socket(remote)
        return "blue"

    assert results(remote.input(plan(ASK, run("echo after")), on_ask=answer_on_a_dead_socket)) == ["blue", "after\n"]
    assert len(model.requests) == 3


def test_a_turn_that_ends_while_its_caller_is_away_is_replayed(host, model, monkeypatch):
    remote = host.connect()
    connect = remote._connector.destination.open

    def come_back_late(*args):
        wait_for(lambda: len(model.requests) == 3 and host.connect().input("meanwhile").done)
        return connect(*args)

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(remote.input, plan(run("sleep 0.5"), run("echo missed")))
        wait_for(lambda: len(remote.ui) > 1)
        monkeypatch.setattr(remote._connector.destination, "open", come_back_late)
        cut_socket(remote)
        assert results(answer.result()) == ["(no output)", "missed\n"]
    assert [item["status"] for item in remote.ui if item["type"] == "tool_call"] == ["done", "done"]


def test_a_question_with_no_callback_is_answered_by_the_next_input(host):
    remote = host.connect(keys=admit(host))
    assert remote.input(plan(ASK)) == Response("Which?", False) and remote.status == "waiting"
    assert "nobody" in remote.call("ask_user", question="?").error
    assert results(remote.input("red")) == ["red"] and remote.status == "idle"


def test_calls_go_on_during_a_turn_and_stop_ends_its_commands(host):
    remote = host.connect()
    assert remote.stop() is False
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(remote.input, plan([run("sleep 600"), run("echo never")]))
        wait_for(host.commands)
        assert remote.status == "working" and remote.call("add", a=1, b=1).text == "2"
        twin = host.connect()
        twin.current_session = remote.current_session
        with pytest.raises(ConnectionError, match="still running"):
            twin.input("me too")
        assert remote.stop() is True and not host.commands()
        assert answer.result().text == "Stopped."
    assert remote.input("go on").text == "echo 2: go on"


def test_the_next_input_replaces_a_turn_that_timed_out(host):
    remote = host.connect()
    remote.input("first")
    with pytest.raises(TimeoutError, match="goes on"):
        remote.input("hang", timeout=0.5)
    assert remote.input("next").text.endswith(": next")


def test_a_removed_callers_turn_ends_though_it_has_hung_up(host):
    keys = admit(host)
    remote = host.connect(keys=keys)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(remote.input, plan(run("sleep 600")))
        wait_for(host.commands)
        remote.close()
        with pytest.raises(ConnectionError, match="closed"):
            answer.result()
    assert host.commands()
    host.co("trust", "remove", keys["address"])
    wait_for(lambda: not host.commands())


def test_async_input_its_limit_and_its_cancellation(host):
    keys = admit(host)

    async def on_ask(question):
        return question["options"][1]

    async def main():
        remote = host.connect(keys=keys)
        with pytest.raises(RuntimeError, match="input_async"):
            remote.input("hi")
        assert results(await remote.input_async(plan(ASK), on_ask=on_ask)) == ["blue"]
        task = asyncio.create_task(remote.input_async(plan(run("sleep 600"))))
        await asyncio.to_thread(wait_for, host.commands)
        task.cancel()
        await asyncio.to_thread(wait_for, lambda: remote.status == "idle" and not host.commands())
        remotes = [host.connect(keys=keys) for _ in range(17)]
        ends = await asyncio.gather(*(one.input_async(plan(ASK)) for one in remotes), return_exceptions=True)
        assert [(end.code, str(end)) for end in ends if isinstance(end, Exception)] == [
            ("LIMIT", "Agent error: limit: you have 16 turns running. Wait for one, or stop it.")
        ]
        assert sum(await asyncio.gather(*(one.stop_async() for one in remotes))) == 16

    asyncio.run(main())


def test_a_failing_model_or_a_bad_prompt_fails_only_its_turn(host, model):
    remote = host.connect()
    model.faults.append((404, {"error": {"message": "no such model"}}))
    with pytest.raises(ConnectionError, match=r"Agent error: .*no such model"):
        remote.input("hi")
    with pytest.raises(ConnectionError, match="data URL"):
        remote.input("hi", images=["cat.png"])
    assert remote.input("hi \ud800").text == "echo 1: hi ?"


def test_co_ask(host):
    made = unique_name()
    done = host.co("ask", "--json", host.address, plan(run("echo hi"), run(f"touch {made}"), ASK))
    asked = json.loads(done.out)
    assert (done.returncode, asked["text"]) == (1, "Which?")
    assert "$ echo hi" in done.err and "no terminal" in done.err and not (host.project / made).exists()
    done = host.co("ask", "--session", asked["session_id"], host.address, "-", input=b"red")
    assert done.returncode == 0 and results(done.out)[2] == "red"

    done = on_a_terminal([CO, "ask", host.address, plan(run(f"touch {made}"), ASK)], "y\n2\n", home=host.home)
    assert results(done.stdout) == ["(no output)", "blue"] and (host.project / made).exists()
    assert f"command: touch {made}" in done.stderr
    assert host.co("ask", "--timeout", "1", host.address, "hang").returncode == 124


def test_co_ask_sends_stdin_or_says_that_it_did_not(host):
    whole = host.co("ask", host.address, "explain", "-", input=b"the log")
    assert (whole.out, whole.err) == ("echo 1: explain\n\nthe log\n", "")
    part = host.co("ask", host.address, "explain", input=b"the log")
    assert part.out == "echo 1: explain\n" and "stdin was not sent" in part.err


def test_each_co_ask_on_a_kept_connection_has_a_conversation_of_its_own(host):
    def ask(*words):
        done = host.co("ask", "--json", "--url", proxy.url, *words[:-1], host.address, words[-1], env={"CO_SHARE": "1"})
        return json.loads(done.out)

    with Proxy(host.port) as proxy:
        try:
            first, second = ask("one"), ask("two")
            assert (first["text"], second["text"]) == ("echo 1: one", "echo 1: two")
            assert (ask("--session", first["session_id"], "more")["text"], proxy.connections) == ("echo 2: more", 1)
            question = ask(plan(ASK))
            assert ask("three")["text"] == "echo 1: three"
            assert results(ask("--session", question["session_id"], "red")["text"]) == ["red"]
        finally:
            shutil.rmtree(host.home / ".co" / "share")


def test_co_ask_prints_the_command_that_answers_by_the_same_route(host, tmp_path):
    options = {"home": tmp_path, "env": {"CO_KEY": address.to_text(host.keys)}}
    asked = co("ask", "--url", host.url, host.address, plan(ASK), **options)
    *words, placeholder = asked.err.partition("Answer with: co ")[2].split()
    assert (placeholder, results(co(*words, "red", **options).out)) == ("ANSWER", ["red"])


def test_ctrl_c_ends_co_ask_and_the_commands_of_its_turn(host):
    with subprocess.Popen(
        [CO, "ask", host.address, plan(run("sleep 600"))], env=host.env, stderr=subprocess.PIPE
    ) as ask:
        wait_for(host.commands)
        ask.send_signal(signal.SIGINT)
        assert ask.wait(30) == 130 and not host.commands() and b"Traceback" not in ask.stderr.read()


def test_a_turn_through_a_relay(start_host, model):
    with RelayProcess() as relay:
        host = start_host("--relay", relay.url, "--relay-only", yaml="model: scripted", env=model.environment)
        relay.wait_until_listed(host.address)
        remote = host.connect(url=relay.url + "/ws/input")

        def approve_on_a_dead_socket(request):
            cut_socket(remote)
            return True

        assert results(remote.input(plan(run("expr 1 + 1")), on_approval=approve_on_a_dead_socket)) == ["2\n"]


def test_a_direct_call_loads_no_conversation(host):
    script = f"import sys, connectonion as c; assert c.connect({host.address!r}).call('add', a=1, b=1).ok"
    loaded = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"], env=host.env, text=True)
    assert "client.remote" in loaded and "conversation" not in loaded and "connectonion.agent" not in loaded


def test_a_host_that_died_is_a_connection_error_however_short_the_timeout(start_host, model):
    host = start_host(yaml="model: scripted", env=model.environment)
    remote = host.connect()
    with pytest.raises(ApprovalPendingError):
        remote.input(plan(run("touch never")))
    host.process.kill()
    host.process.wait()
    assert remote.call("bash", command="pwd").error_kind == "transport"
    with pytest.raises(ConnectionError, match="refused") as unsent:
        remote.input("anything")
    assert "unknown" not in str(unsent.value)
    with pytest.raises(ConnectionError, match="unknown"):
        remote.respond_to_approval(False, timeout=1.5)


def test_co_ask_fails_at_a_host_with_no_model(start_host):
    host = start_host()
    done = host.co("ask", host.address, "hello")
    assert done.returncode == 1 and "`model:`" in done.out


def test_paid_callers_and_strangers_get_only_so_many_turns_a_day(host, monkeypatch):
    keys = address.from_seed(os.urandom(32))
    with TrustStore.edit(str(host.project)) as known:
        known.put(keys["address"], "paid", "payment")
    host.write_yaml(YAML + "limits: {turns_per_day: 2}\n")
    paid, owner = host.connect(keys=keys), host.connect()
    assert all(remote.input("hello").done for remote in (paid, paid, owner, owner, owner))
    with pytest.raises(ConnectOnionError, match="turns_per_day"):
        paid.input("hello")

    limiter, limits = TurnLimiter(), Limits(turns_per_day=1)
    limiter.take(Caller("one", is_stranger=True), limits)
    with pytest.raises(ConnectOnionError, match="strangers have had 1 turns"):
        limiter.take(Caller("another", is_stranger=True), limits)
    tomorrow = time.monotonic() + 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: tomorrow)
        limiter.take(Caller("another", is_stranger=True), limits)
