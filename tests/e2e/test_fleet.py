"""A fleet behind a relay, run from the caller's side alone."""

import json
import os
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest

from connectonion import address
from support.hosts import CO, Host, co, wait_for
from support.relays import RelayProcess

NAMES = ("web1", "web2", "web3")
POLICY = 'permissions:\n  "Bash(sh restart.sh)": true\n'


def new_key():
    made = co("key", "new")
    return made.out.strip(), made.err.strip()


@pytest.mark.timeout(300)
def test_three_hosts_from_provisioning_to_a_rolling_run(tmp_path):
    key, admin = new_key()
    laptop = partial(co, cwd=tmp_path, env=(environment := {"CO_KEY": key}))
    with ExitStack() as stack:
        relay, hosts = stack.enter_context(RelayProcess()), {}
        for name in NAMES:
            host = hosts[name] = Host(tmp_path / name, tmp_path / f"{name}-home", "--relay", relay.url, "--relay-only")
            assert host.co("init").out.strip() == host.address
            assert host.co("trust", "add", admin, "--name", "ops", "--admin").returncode == 0
            (host.project / "restart.sh").write_text(f"touch restarted; exit {7 if name == 'web2' else 0}")
            stack.enter_context(host)
            laptop("remote", "add", name, host.address, "--relay", relay.url, "--group", "web")
            relay.wait_until_listed(host.address)

        # A policy is pushed, and a broken one is refused with its line.
        (tmp_path / "good.yaml").write_text(POLICY)
        (tmp_path / "typo.yaml").write_text(POLICY + '  "Bash(make)": {alowed: true}\n')
        assert laptop("--on", "@web", "policy", "apply", "good.yaml").returncode == 0
        refused = laptop("--on", "web1", "policy", "apply", "typo.yaml")
        assert refused.returncode != 0 and "typo.yaml, line 3" in refused.err
        assert laptop("--on", "web1", "check", "sh restart.sh").returncode == 0

        # A file that was broken by hand is repaired.
        hosts["web3"].write_yaml("permissions: [\n")
        assert laptop("call", "web3", "uname").returncode == 126
        assert laptop("--on", "web3", "policy", "apply", "good.yaml").returncode == 0
        assert laptop("call", "web3", "uname").returncode == 0
        rows = map(json.loads, laptop("--on", "web3", "log", "--events", "--json").out.splitlines())
        authors = [row["name"] for row in rows if row.get("event") == "policy_changed"]
        assert authors == ["ops", None, "ops"]

        # A request is answered.
        asking = [CO, "call", "--ask", "web1", "seq -f approved%g 1"]
        with subprocess.Popen(asking, env=os.environ | environment, stdout=subprocess.PIPE) as waiting:
            stack.callback(waiting.kill)
            [request] = wait_for(lambda: json.loads(laptop("--on", "web1", "approvals", "--json").out))
            assert laptop("--on", "web1", "approve", request["id"]).returncode == 0
            assert waiting.stdout.read() == b"approved1\n"

        # The admin's own key is rotated, which it has to mean.
        next_key, next_admin = new_key()
        rotate = ("--on", "@web", "trust", "replace", "ops", next_admin)
        assert laptop(*rotate).err.count("add --force") == 3
        assert laptop(*rotate, "--force").returncode == 0
        assert laptop("--on", "web1", "status").returncode == 255
        environment["CO_KEY"] = next_key
        assert laptop("--on", "web1", "status").out == hosts["web1"].co("status").out

        # A rolling run stops at the first failure.
        rolled = laptop("call", "--parallel", 1, "--fail-fast", "@web", "sh restart.sh")
        assert (rolled.returncode, rolled.err.splitlines()[-1]) == (7, "not started, because a host failed: web3")
        assert [(host.project / "restarted").exists() for host in hosts.values()] == [True, True, False]
    assert address.load(os.path.expanduser("~/.co")) is None, "CO_KEY needs no key at home"
