"""`co --on`: who may administer, and who may not."""

import json
import os
import subprocess

import pytest

from connectonion import address
from connectonion.cli.main import main
from connectonion.client.call import CallHandle, new_request
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.trust import manage
from connectonion.trust.store import TrustStore
from support.hosts import CO, Host, co, descendants, wait_for
from support.models import ModelServer, plan, results, run

pytestmark = pytest.mark.xdist_group("admin")

# Everything that an owner could think of listing, and none of it leads to administration.
YAML = 'model: scripted\npermissions:\n  admin: true\n  "Bash(sh *)": true\n'


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    project, home = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home")
    with ModelServer() as model, Host(project, home, yaml=YAML, env=model.environment) as host:
        yield host


def caller(host, **how):
    keys = address.from_seed(os.urandom(32))
    manage.add(str(host.project), keys["address"], **how)
    return keys


def on(host, keys, *words):
    return host.co("--on", host.address, *words, env={"CO_KEY": address.to_text(keys)})


def send(host, keys, args, tool="admin", **options):
    connector = Connector(Destination(host.address, keys=keys, urls=[host.url]))
    try:
        return CallHandle(connector, new_request(tool, args, 30, kind="admin", **options)).wait()
    finally:
        connector.close()


def role_of(host, key):
    return TrustStore.read(str(host.project)).caller(key).role


@pytest.mark.parametrize("how", [{}, {"named_role": "coder"}, {"approver": True}, "admins.txt"], ids=str)
def test_a_caller_who_is_no_admin_cannot_administer(host, how):
    if how == "admins.txt":
        keys = address.from_seed(os.urandom(32))
        (host.project / ".co/admins.txt").write_text(keys["address"])
    else:
        keys = caller(host, **how)
    argv = ["trust", "add", keys["address"], "--admin"]
    done = on(host, keys, *argv)
    assert (done.returncode, "only the owner and admins" in done.err) == (126, True)
    assert send(host, keys, {"argv": argv}, ask=True).error_kind == "blocked", "nobody is asked to approve it"
    assert not host.connect(keys=keys).call("admin", argv=argv).ok
    assert role_of(host, keys["address"]) != "admin"
    logged = [row["decision"] for row in host.audit() if row["caller"] == keys["address"] and row["call_kind"]]
    assert logged == ["blocked", "blocked"]


def test_neither_the_model_nor_a_command_can_administer_even_for_the_owner(host):
    victim = caller(host)["address"]
    argv = ["trust", "add", victim, "--admin"]
    line = f"sh -c 'HOME={host.home} {CO} --on {host.address} {' '.join(argv)}'"
    as_tool, as_command = results(host.connect().input(plan(("admin", {"argv": argv}), run(line))))
    assert "admin" in as_tool and "cannot administer" in as_command
    assert host.call(line).returncode == 126
    assert role_of(host, victim) == "trusted"


@pytest.mark.parametrize("words", [["check", "--json", "rm", "--force", "x"], ["reject", "0"]])
def test_the_output_and_exit_code_are_those_of_the_local_verb(host, words):
    remote, local = on(host, caller(host, admin=True), *words), host.co(*words)
    assert (remote.returncode, remote.out, remote.err) == (local.returncode, local.out, local.err)
    last = host.audit()[-1]
    assert (last["args"], last["entry"], last["exit_code"]) == ({"argv": words}, "admin", local.returncode)


@pytest.mark.parametrize("argv", [["host"], ["call", "box", "ls"], [], "status", ["log", 1], ["log", "\0"], None])
def test_only_the_listed_verbs_run(host, argv):
    assert "runs only these verbs" in send(host, host.keys, {"argv": argv}).error


@pytest.mark.parametrize("step", ["remove", "block", "add --role reader", "add --no-role", "add --expires 1s"])
def test_shutting_oneself_out_needs_force(host, step):
    keys = caller(host, admin=True)
    argv = ["trust", *step.split(), keys["address"]]
    assert b"add --force" in send(host, keys, {"argv": argv}).stderr
    assert send(host, keys, {"argv": argv, "force": True}).ok
    wait_for(lambda: not send(host, keys, {"argv": ["status"]}).ok, "its access to end")


def test_following_the_log_ends_with_its_caller(host):
    before = set(descendants(host.process.pid))
    command, environment = [CO, "--on", host.address, "log", "-f", "--json"], os.environ | {"HOME": str(host.home)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as follower:
        assert json.loads(follower.stdout.readline())["time"]
        follower.kill()
    wait_for(lambda: set(descendants(host.process.pid)) <= before, "the verb to end")


def test_a_groups_json_has_the_host_in_each_object(host, start_host):
    keys = caller(host, admin=True)
    other = start_host()
    manage.add(str(other.project), keys["address"], admin=True)
    for name, member in (("web1", host), ("web2", other)):
        main(["remote", "add", name, member.address, "--url", member.url, "--group", "web"])
    for verb in (["trust", "list"], ["log", "-n", "2"]):
        done = co("--on", "@web", *verb, "--json", env={"CO_KEY": address.to_text(keys)})
        rows = [json.loads(line) for line in done.out.splitlines()]
        mine = {row["host"] for row in rows if keys["address"] in (row.get("address"), row.get("caller"))}
        assert (done.returncode, mine) == (0, {"web1", "web2"})


@pytest.mark.parametrize("yaml", [YAML, "permissions:\n  bash: {allowed: true, sandbox: true}\n", "permissions: ["])
def test_status_from_afar_is_what_the_hosts_shell_shows(host, yaml):
    host.write_yaml(yaml)
    try:
        for words in (["status"], ["status", "--json"]):
            here, afar = host.co(*words), host.co("--on", host.address, *words)
            assert (afar.returncode, afar.out, afar.err) == (0, here.out, here.err) and host.url in afar.out
    finally:
        host.write_yaml(YAML)
