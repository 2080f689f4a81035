"""Keys, expiry and the ends of calls, against running hosts."""

import json
import os
import shutil
import time
import urllib.error
import urllib.request

import pytest

from connectonion import address, connect, connect_group
from connectonion.core.errors import UsageError
from connectonion.state import remotes, running
from connectonion.trust import manage
from support.hosts import ALLOW_SH, Host, co, wait_for

STAY = "sh -c 'echo started; exec sleep 600'"


def test_a_remotes_own_key_is_used_wherever_its_name_is(start_host, private_home):
    host = start_host("--name", "box")
    token = host.co("trust", "invite", "--name", "agent", "--expires", "1h").out
    refused = co("join", token)
    assert (refused.returncode, "--new-key" in refused.err) == (255, True), "the owner's key would stay the owner's"
    assert co("join", token, "--new-key", "--url", "ws://me@box").returncode == 2
    assert co("join", token, "--new-key", "--group", "all").out == "box\n"
    assert co("join", token, "--new-key").returncode == 255
    own = remotes.find("box").key
    assert [path.stem for path in (private_home / ".co/keys").glob("0x*")] == [own]

    co("remote", "add", "box", host.address, "--group", "more")
    for target in ("box", "@all", host.address):
        assert co("call", target, "pwd").returncode == 0
    with connect("box") as one, connect_group("more") as many:
        assert one.call("bash", command="pwd").ok and many.call("bash", command="pwd")["box"].ok
    assert [row["name"] for row in host.audit()] == ["agent", "agent", None, "agent", "agent"]
    assert f"lets you in as {own}" in co("doctor", "box").out
    events = map(json.loads, host.co("log", "--events", "--json").out.splitlines())
    changes = [row for row in events if row.get("event") != "connection_refused"][:2]
    assert [(row["event"], row["caller"]) for row in changes] == [
        ("trust_changed", host.keys["address"]),
        ("trust_changed", own),
    ]

    shutil.move(private_home / f".co/keys/{own}.key", private_home / "lost")
    lost = co("call", "box", "pwd")
    assert (lost.returncode, "box's own key" in lost.err) == (255, True), "it never falls back on the owner's key"


def test_an_agents_invite_never_takes_over_your_own_calls(start_host, tmp_path):
    host = start_host(home=tmp_path / "owner")
    mine = host.co("trust", "invite", "--name", "me").out
    assert co("join", mine, "--name", "box", "--url", f"ws://localhost:{host.port}").returncode == 0
    token = host.co("trust", "invite", "--name", "agent", "--role", "reader").out
    assert "--name box-agent" in co("join", token, "--name", "box", "--new-key").err
    assert "--new-key" in co("join", token, "--name", "box").err
    assert co("join", token, "--name", "agent-box", "--new-key").returncode == 0

    agents_key, renewal = remotes.find("agent-box").key, host.co("trust", "invite", "--expires", "1h").out
    assert "leave out --new-key" in co("join", renewal, "--name", "agent-box", "--new-key").err
    assert co("join", host.co("trust", "invite").out).out == "box\n"
    assert f"ws://localhost:{host.port}" in remotes.find("box").urls
    assert [remote.name for remote in remotes.group("@all")] == ["box"]
    for name in ("box", "agent-box"):
        co("call", name, "pwd")
    assert [row["name"] for row in host.audit()] == ["me", "agent"]

    os.unlink(remotes.key_path_for(remotes.find("agent-box")))
    assert co("join", renewal, "--name", "agent-box", "--new-key").returncode == 0
    assert remotes.find("agent-box").key != agents_key


def test_a_removed_key_does_not_bring_its_login_into_a_role(start_host, tmp_path):
    host = start_host(home=tmp_path / "owner")
    co("join", host.co("trust", "invite", "--name", "gg").out, "--name", "box")
    host.co("allow", "bash", "--for", "gg")
    said = host.co("trust", "add", "gg", "--role", "reader").err
    assert "has, and also what names it: bash." in said and "only" not in said
    host.co("trust", "remove", "gg")
    token = host.co("trust", "invite", "--name", "visitor", "--role", "reader").out
    assert "more than the invite's role" in co("join", token).err
    assert co("join", token, "--new-key", "--name", "visit").returncode == 0
    assert "Read-only file system" in co("call", "visit", "touch proof").err


def test_co_key_needs_no_home(start_host):
    host, made = start_host(), co("key", "new")
    host.co("trust", "add", made.err.strip(), "--name", "ci")
    done = host.call("pwd", options=["--url", host.url], home="/nonexistent", env={"CO_KEY": made.out})
    assert (done.returncode, host.audit()[-1]["name"]) == (0, "ci")


@pytest.mark.parametrize("text", ["", "cokey1_" + "a" * 63, "0x" + "a" * 64, "cokey2_" + "a" * 64])
def test_a_bad_co_key_is_named_and_never_shown(monkeypatch, text):
    monkeypatch.setenv("CO_KEY", text)
    with pytest.raises(UsageError, match="CO_KEY must hold a private key") as raised:
        remotes.keys_for()
    assert "aaaa" not in str(raised.value)


def test_two_hosts_of_one_name_are_told_apart_by_their_machines(start_host, tmp_path):
    hosts = [start_host(project=tmp_path / place / "app", home=tmp_path / place) for place in "ab"]
    names = [co("join", host.co("trust", "invite").out).out.strip() for host in [*hosts, hosts[1]]]
    second = remotes.tidy_name(f"app-{os.uname().nodename.partition('.')[0]}", "")
    assert names == ["app", second, second]


def test_the_log_says_why_each_call_was_ended(start_host):
    host = start_host(yaml=ALLOW_SH + "limits: {drain_seconds: 0.1}\n")
    project, keys = str(host.project), [address.from_seed(os.urandom(32)) for _ in range(5)]
    for one in keys:
        manage.add(project, one["address"])
    callers = [host.connect(keys=one) for one in keys]
    streams = [remote.stream("bash", command=STAY) for remote in callers]
    for stream in streams:
        next(stream)

    manage.add(project, keys[0]["address"], expires=(deadline := time.time() + 0.5))
    expired = next(streams[0])
    assert (expired.error_kind, "expired at" in expired.error, time.time() >= deadline) == ("auth", True, True)
    assert "--expires 1d" in host.co("doctor", host.address, env={"CO_KEY": address.to_text(keys[0])}).out
    manage.block(project, keys[1]["address"])
    callers[2].close()
    manage.add(project, keys[3]["address"], named_role="reader")
    wait_for(lambda: len(host.commands()) == 1, "four of the commands to end")
    host.stop()
    assert [(row["error_kind"], row["ended_by"]) for row in host.audit()] == [
        ("auth", "expired"),
        ("auth", "revoked"),
        ("transport", "link_lost"),
        ("auth", "revoked"),
        ("transport", "host_stopped"),
    ]
    assert "host_stopped" in host.co("log").out


def test_a_slow_save_ends_nothing_and_the_log_says_where_callers_are(start_host):
    host, keys = start_host(yaml=ALLOW_SH), address.from_seed(os.urandom(32))
    manage.add(str(host.project), keys["address"])
    remote, path = host.connect(keys=keys), host.project / ".co/trust.json"
    stream = remote.stream("bash", command="sh -c 'echo started; until test -e go; do sleep 0.05; done'")
    next(stream)
    path.rename(backup := path.with_suffix(".json~"))
    assert "Try again" in remote.call("bash", command="pwd").error
    time.sleep(0.3)  # for the host's poll
    backup.rename(path)
    (host.project / "go").touch()
    assert next(stream).ok

    (host.project / ".co/host.yaml").write_text("permissions: [")
    assert remote.call("bash", command="pwd").error.startswith("blocked: the host's host.yaml is broken")
    with pytest.raises(urllib.error.HTTPError, match="503") as health:
        urllib.request.urlopen(f"http{host.url[2:]}/health")
    with health.value:
        assert "host.yaml" in json.load(health.value)["status"]

    manage.remove(str(host.project), keys["address"], [])
    assert host.connect(keys=keys).call("bash", command="pwd").error_kind == "auth"
    rows = [
        json.loads(line) for line in host.co("log", "--events", "--json", "--caller", keys["address"]).out.splitlines()
    ]
    assert ({row["source"] for row in rows}, rows[-1]["event"]) == ({"127.0.0.1"}, "connection_refused")


def test_a_second_host_is_refused_under_any_home(start_host, tmp_path):
    first = start_host()
    (first.project / ".co/approvals").mkdir()
    second = Host(first.project, tmp_path)
    refused = second.co("host", "--port", 0, "--bind", "127.0.0.1")
    assert (refused.returncode, "already runs" in refused.err) == (1, True)
    assert (first.project / ".co/approvals").exists()
    assert json.loads(second.co("status", "--json").out)["running"]


def test_looking_makes_no_project_key(folder):
    for verb in ("status", "trust list", f"trust add 0x{'a' * 64} --expires 1h", "log"):
        assert co(*verb.split(), cwd=folder).returncode == 0
    assert "has no key" in co("status", cwd=folder).err
    assert not (folder / ".co/keys").exists()


def test_a_running_host_follows_its_trust_settings_but_never_opens_itself(start_host):
    host, keys = start_host(yaml="trust: careful"), address.from_seed(os.urandom(32))
    (host.project / "friends").write_text(keys["address"])

    def gets_in():
        return host.connect(keys=keys).call("bash", command="pwd").ok

    host.write_yaml("trust: open")
    wait_for(lambda: "only at a restart" in host.log, "the warning")
    assert not gets_in()
    host.write_yaml("whitelist: friends")
    wait_for(gets_in, "the new list to admit")
    kept = host.connect(keys=keys)
    assert kept.call("bash", command="pwd").ok
    host.write_yaml("whitelist: friends\nblacklist: nosuch.txt")
    wait_for(lambda: "only the owner and admins get in" in host.log, "the warning")
    assert "cannot apply" in kept.call("bash", command="pwd").error and not gets_in()
    assert host.connect().call("bash", command="pwd").ok and "nosuch.txt" in host.co("status").err
    host.write_yaml("whitelist: friends")
    wait_for(gets_in, "the mended file to admit")
    host.write_yaml("trust: strict")
    wait_for(lambda: running.find(host.address).trust == "strict", "the new level")
    assert kept.call("bash", command="pwd").error_kind == "auth"
