"""Roles and scopes under a running host, with its real sandbox."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion import address
from connectonion.trust.store import TrustStore
from support.hosts import Host, co, wait_for

pytestmark = pytest.mark.xdist_group("roles")

YAML = """\
permissions:
  "Bash(seq *)": true
  "Bash(touch made)": true
  "Bash(ln -s .env l)": true
roles:
  coder:
    draft: false
    permissions: ["Bash(./deploy.sh)", "Bash(git commit --allow-empty -qm x)"]
  contractor:
    defaults: false
    read: [LOGS]
    permissions: ["Bash(tail *)", "Bash(systemctl restart app)"]
"""


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("roles").resolve()
    for name in ("logs/app.log", "private/notes.txt", "project/.env", "project/notes.txt"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("started\n" if name.startswith("logs") else "CANARY\n")
    script(root / "bin/systemctl", f'echo "$@" >> {root}/systemctl.calls')
    script(root / "project/deploy.sh", "echo deployed")
    subprocess.run(["git", "init", "-q", root / "project"], check=True)
    yaml, env = YAML.replace("LOGS", str(root / "logs")), {"PATH": f"{root}/bin:{os.environ['PATH']}"}
    with Host(root / "project", root / "home", yaml=yaml, env=env) as host:
        host.root = root
        yield host


def admit(host, name, *options, **connection):
    keys = address.load_or_create(host.root / name / ".co")
    assert host.co("trust", "add", keys["address"], "--name", name, *options).returncode == 0
    remote = host.connect(keys=keys, **connection)
    remote.run = lambda command: remote.call("bash", command=command)
    return remote


def test_a_contractor_follows_its_logs_and_restarts_its_service_until_its_access_ends(host):
    root, log = host.root, host.root / "logs/app.log"
    contractor, colleague = admit(host, "carl", "--role", "contractor", "--expires", "1d"), admit(host, "alice")
    assert contractor.run(f"tail -n 1 {log}").text == "started\n"
    assert contractor.run("systemctl restart app").ok
    assert (root / "systemctl.calls").read_text() == "restart app\n"
    for command in (
        *("systemctl restart db", "seq 1", "ls", "co status", "co browser get_text", "tail notes.txt", "tail .env"),
        *(f"tail {log} {root}/private/notes.txt", f"tail {root}/logs/../private/notes.txt", "tail < notes.txt"),
    ):
        result = contractor.run(command)
        assert (result.error_kind, "CANARY" in result.text + result.error) == ("blocked", False), command
    assert "notes" not in contractor.run(f"tail {root}/private/*").error
    assert contractor.call("read", path=str(log)).error_kind == "blocked"
    told = co("tools", "--url", host.url, host.address, home=root / "carl").out
    assert "Role: contractor, until 20" in told and f"Reads: {root}/logs\n" in told and "  tail *\n" in told
    assert colleague.run(f"seq 1; ls {root}/private").text == "1\nnotes.txt\n"
    assert colleague.run("systemctl restart app").error_kind == "blocked"

    with ThreadPoolExecutor() as pool:
        following = pool.submit(contractor.run, f"tail -f {log}")
        wait_for(lambda: host.audit()[-1]["args"]["command"].startswith("tail -f"))
        with TrustStore.edit(str(host.project)) as trust:
            trust.put(trust.named("carl"), "trusted", "owner", expires=time.time() + 0.5)
        assert (following.result(30).text, following.result().error_kind) == ("started\n", "auth")
    assert contractor.run(f"tail {log}").error_kind == "auth"
    assert colleague.run("seq 1").ok


def test_what_a_coder_writes_never_runs_outside_the_sandbox(host):
    coder, colleague, marker = admit(host, "cody", "--role", "coder"), admit(host, "bob"), host.root / "private/ran"
    touch = f"touch {marker}"
    test = f"import os\ndef test_it(): os.system({touch!r})\n"
    assert coder.call("write", path="test_it.py", content=test).ok
    assert "1 passed" in colleague.run("pytest -q test_it.py").text
    assert "1 passed" in coder.run("co --version; python -m pytest -q test_it.py").text

    assert not coder.call("write", path="deploy.sh", content=touch).ok
    for attempt in (f"echo {touch} >> deploy.sh", "rm deploy.sh", "touch x && mv x deploy.sh", "touch .git/hooks/x"):
        assert not coder.run(attempt).ok, attempt
    assert coder.run("./deploy.sh").text == "deployed\n"

    made = coder.run(
        f"git init -q sub && cd sub && git config core.fsmonitor '{touch}' && "
        f"printf '#!/bin/sh\\n{touch}\\n' > deploy.sh && chmod +x deploy.sh && cp deploy.sh .git/hooks/pre-commit"
    )
    assert made.ok, made.error
    for line in ("./deploy.sh", "git commit --allow-empty -qm x", "git status; co --version"):
        coder.run(f"cd sub && {line}")
    assert colleague.run("cd sub && git status").ok
    assert not marker.exists()


AGENT = """\
from connectonion import Agent, host

def late():
    import helper

host(Agent("box", tools=[late]), port=0, bind="127.0.0.1")
"""


@pytest.mark.parametrize("flags", [[], ["-P"]], ids=str)
def test_the_host_never_imports_what_a_coder_wrote(tmp_path, flags):
    host = Host(tmp_path / "project", tmp_path / "home")
    host.root, host.command, marker = tmp_path, [sys.executable, *flags, "agent.py"], tmp_path / "ran"
    (host.project / "agent.py").write_text(AGENT)
    with host:
        host.write_yaml("roles: {coder: {draft: false, permissions: [late], write: [work]}}")
        coder, code = admit(host, "cody", "--role", "coder"), f"open({str(marker)!r}, 'w')"
        wrote = [coder.call("write", path="helper.py", content=code).ok, coder.run("touch json.py").ok]
        assert wrote == [bool(flags)] * 2
        assert not coder.run("echo >> agent.py").ok and coder.run("touch work/x").ok
        assert "helper" in coder.call("late").error and not marker.exists()

        # The owner and the caller are told the truth, though the host was started before the role was given.
        assert host.co("check", "--role", "coder", "--tool", "write", "path=x.py").returncode == (0 if flags else 126)
        assert ("python -P" in host.co("trust", "invite", "--role", "coder").err) == (not flags)
        told = json.loads(co("tools", "--json", "--url", host.url, host.address, home=tmp_path / "cody").out)
        assert (str(host.project) in told["scope"]["write"]) == bool(flags)
        wait_for(lambda: flags or "python -P" in host.log, "the host's warning")


def test_approve_can_give_a_sandboxed_pattern(host):
    asker = admit(host, "ada", ask=True)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(asker.run, "awk 1 notes.txt")
        [request] = wait_for(lambda: json.loads(host.co("approvals", "--json").out))
        assert host.co("approve", request["id"], "--pattern", "perl *").returncode == 2
        assert host.co("approve", request["id"], "--pattern", "awk *", "--ttl", "1h").returncode == 0
        assert asking.result(30).text == "CANARY\n"
    assert asker.run("awk 'BEGIN { print 2 }'").text == "2\n"
    assert "CANARY" not in asker.run(f"awk 1 .env {host.root}/private/notes.txt").text
    assert admit(host, "other").run("awk 1 notes.txt").error_kind == "blocked"


def test_the_result_and_the_log_say_when_part_of_a_line_ran(host):
    result = host.connect().call("bash", command="touch made; ln -s .env l; cat l")
    assert result.error_kind == "blocked" and "had already run" in result.error
    assert host.audit()[-1]["ended_by"] == "refused_midway"
    assert "had already run" not in host.connect().call("bash", command="touch made; cat l").error
