"""What a role gives, what a scope binds, and that two entries never add up to a way out."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import ANY

import pytest

from connectonion.gate.edit import rename_caller
from connectonion.gate.listing import describe_access
from support.gates import ADMIN, ALICE, BOB, PAYER, with_role

IN_PLACE = {"coder": {"draft": False}}
CODER, READER, OPERATOR, CUSTOM = map(with_role, ("coder", "reader", "operator", "custom"))
SANDBOXED = {"allowed": True, "sandbox": True}


def script(path, text="#!/bin/sh\n"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def passing(project, caller, commands):
    return [command for command in commands if project.allows(command, caller)]


def test_a_role_gets_its_own_entries_those_that_name_it_and_the_shipped_ones(project):
    top = {"seq *": True, "Bash(yes)": {"allowed": True, "callers": ["dana"]}, "wc *": False, "co browser *": True}
    project.configure(top, roles={"custom": {"permissions": ["make test", "sed *", "wc *", "Bash(co *)"]}})
    allowed = ["make test", "yes", "ls", "sed -n 1p notes.txt", "co status"]
    refused = ["seq 1", "wc notes.txt", "sed -i s/a/b/ notes.txt", "co browser get_text", "journalctl", "cat ~/x"]
    assert passing(project, CUSTOM, allowed + refused) == allowed
    assert passing(project, ALICE, ["make test", "seq 1"]) == ["seq 1"]
    project.configure(roles={"custom": {"permissions": ["co browser *"]}}, defaults=False)
    assert passing(project, CUSTOM, ["co browser get_text", "ls"]) == ["co browser get_text"]


def test_a_caller_whose_role_has_gone_gets_nothing(project):
    project.configure({"seq *": {"allowed": True, "callers": ["dana"]}})
    assert not project.allows("seq 1", CUSTOM, approved=True) and not project.allows_tool("read", CUSTOM)
    assert project.gate.policy().patterns(CUSTOM) == []


def test_extends_replaces_a_scope_and_a_shipped_name_adds_to_it(project):
    roles = {"coder": {"write": "/srv", "permissions": ["Bash(yes)"]}, "custom": {"extends": "coder", "write": "src"}}
    project.configure(roles=roles)
    policy = project.gate.policy()
    assert policy.scope(CODER).write == (str(project.root), "/srv")
    assert describe_access(policy, CUSTOM) == {
        "project": str(project.root),
        "system": ANY,
        "effects": "any",
        "role": "custom",
        "expires": None,
        "patterns": ["*", "yes"],
        "sandboxed_shell": True,
        "draft": True,
        "no_history": None,
        "forward": (),
        "listen": (),
        "scope": {
            "read": (str(project.root), f"{project.root}/src"),
            "write": (f"{project.root}/src",),
            "network": False,
        },
    }


def test_operator(project):
    allowed = ["journalctl -n 5", "systemctl status x", "pgrep x", "ls /var/log", "awk 1 notes.txt"]
    refused = ["journalctl --vacuum-size=1", "systemctl restart x", "ls ~", "touch x"]
    assert passing(project, OPERATOR, allowed + refused) == allowed
    assert project.launch("awk 1", OPERATOR).confinement == "sandbox"


@pytest.mark.parametrize(
    ("command", "in_shell"),
    [
        *[(line, True) for line in ("ls", "cat .env", "for x in a; do :; done", "yes | tee x", "rm x", "co keys")],
        *[(line, False) for line in ("co status", "yes", "cd docs && /bin/date | wc -l", "ss -l")],
    ],
)
def test_which_lines_go_to_the_sandboxed_bash(project, command, in_shell):
    project.configure(
        {"rm *": False}, roles={"reader": {"permissions": ["Bash(yes)", "Bash(/bin/date)", "ss *", "ls *"]}}
    )
    launch = project.launch(command, READER)
    assert (launch.argv == ("bash", "-c", "--", command) and launch.confinement == "sandbox") == in_shell


def test_a_sandboxed_entry_gets_no_variables_names_or_input_from_outside(project, monkeypatch, private_home):
    monkeypatch.setenv("TOKEN", "hidden")
    (private_home / "diary").touch()
    project.restart()
    project.configure({"seq *": SANDBOXED, "Bash(*)": SANDBOXED}, pass_env=["TOKEN"])
    launch = project.launch("seq ~/d* docs/a*")
    assert (launch.argv[1:], "TOKEN" in launch.env) == ((f"{private_home}/d*", "docs/a.txt"), False)
    assert passing(project, ALICE, ["seq < notes.txt", "seq < ~/diary"]) == ["seq < notes.txt"]
    assert not project.allows("co browser get_text", PAYER)


def test_a_read_scope_binds_shipped_entries_and_file_tools(project):
    project.configure(read=["docs"])
    (project.root / "docs/out").symlink_to("../notes.txt")
    allowed = ["cat docs/a.txt", "ls docs", "cat /etc/passwd", "uname"]
    refused = ["cat notes.txt", "cat docs/out", "ls", "wc < notes.txt", "grep -r x .", "git log", "cd src && ls"]
    assert passing(project, ALICE, allowed + refused) == allowed
    assert project.launch("echo *").argv == ("echo", "*")
    assert [project.allows_tool("read", path=path) for path in ("docs/a.txt", "docs/out")] == [True, False]


def test_who_may_write(project):
    assert not project.gate.policy().permits_tool("write", ALICE)
    project.configure(write=["docs"])
    callers = (ALICE, PAYER, replace(BOB, is_stranger=True), READER)
    assert [project.allows_tool("write", caller, path="docs/x") for caller in callers] == [True, False, False, False]
    assert not project.allows_tool("edit", path="notes.txt")
    project.configure(write=["docs"], defaults=False)
    assert not project.allows_tool("write", path="docs/x")


def test_no_shipped_entry_gives_the_hosts_own_writing_tool(project):
    project.configure(write=["."])
    project.restart(own_tools=["write", "search"])
    assert not project.allows_tool("write", path="x") and not project.allows_tool("search", READER)
    project.configure({"write": True})
    assert project.allows_tool("write", path="/anywhere")


def test_what_is_never_writable(project, monkeypatch):
    for name in ("lib/sub", "venv/bin", ".git", "tools"):
        (project.root / name).mkdir(parents=True)
    (project.root / "venv/pyvenv.cfg").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(project.root / "lib")])
    monkeypatch.setenv("PATH", f"{project.root}/venv/bin:{project.root}/tools/missing:{os.environ['PATH']}")
    project.restart()
    project.configure(write=[".", "lib/sub"])
    writable = ["new", "src/app.py", "lib/sub/x"]
    held = [".co/host.yaml", ".env", ".git/config", "src/.git/x", "lib/x.py", "venv/lib/x.pth", "tools/missing/ls"]
    assert [path for path in writable + held if project.allows_tool("write", path=path)] == writable
    warned = re.findall(r"/(\w+)` is read-only", " ".join(project.gate.policy().warnings))
    assert sorted(warned) == ["lib", "tools"]


def test_a_project_that_the_host_imports_from_is_not_writable_in_place(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(project.root), *sys.path])
    project.admit(CODER)
    assert project.allows_tool("write", CODER, path="json.py") and not project.gate.policy().warnings
    project.configure(roles=IN_PLACE)
    assert not project.allows_tool("write", CODER, path="json.py")
    assert "python -P" in project.gate.policy().warnings[0]


def test_a_link_that_a_caller_can_swap_widens_no_scope(project):
    (project.root / "logs").symlink_to("/var")
    project.configure(roles={"custom": {"read": ["logs"]}})
    assert project.gate.policy().scope(CUSTOM).read == (os.path.realpath("/var"),)
    project.admit(CODER)
    assert project.gate.policy().scope(CUSTOM).read == ()
    assert "`logs` is left out" in project.gate.policy().warnings[0]


def test_test_runners_go_to_the_sandbox_for_guests_and_once_anyone_can_write(project):
    assert [project.launch("pytest", caller).confinement for caller in (ADMIN, ALICE, OPERATOR)] == [
        "none",
        "sandbox",
        "sandbox",
    ]
    project.configure(write=["/srv"])
    assert project.launch("npm test", ADMIN).confinement == "none"
    project.admit(CODER)
    assert project.launch("npm test", ADMIN).confinement == "none"
    project.configure(roles=IN_PLACE)
    assert {project.launch(line, ADMIN).confinement for line in ("pytest", "python -m pytest", "npm test")} == {
        "sandbox"
    }


def test_an_owners_entry_starts_nothing_that_a_caller_can_write(project):
    root = project.root
    script(root / "deploy.sh")
    script(root / "job.sh")
    script(root / "real.sh")
    (root / "link.sh").symlink_to("real.sh")
    project.configure(["./deploy.sh", "sh job.sh", "./link.sh", "./later.sh", "make x", "git fetch"], write=["."])
    assert not any(project.allows_tool("write", path=path) for path in ("deploy.sh", "job.sh"))
    script(root / "later.sh")
    script(root / "src/deploy.sh")
    project.admit(CODER)  # a new policy must not take the caller's later.sh for the owner's
    refused = ["./link.sh", "./later.sh", "cd src && ./deploy.sh", "git fetch"]
    assert passing(project, ALICE, ["./deploy.sh", "sh job.sh", "cd src && sh job.sh", *refused]) == [
        "./deploy.sh",
        "sh job.sh",
    ]
    assert not project.allows("src/deploy.sh", approved=True)
    assert "a caller can write" in project.check("./later.sh").message


def test_git_runs_in_the_sandbox_where_its_caller_could_plant_settings(project):
    subprocess.run(["git", "init", "-q", project.root], check=True)
    project.configure(write=["docs"])
    launches = [
        project.check(line, ADMIN).launches[-1] for line in ("git log", "cd docs && git log", "git -C docs log")
    ]
    assert [launch.confinement for launch in launches] == ["view", "sandbox", "sandbox"]


def test_a_renamed_caller_keeps_its_entries(project):
    named = {"allowed": False, "callers": ["alice", "bob"]}
    project.configure({"cat:*": named}, roles={"custom": {"permissions": {"ls *": named}}})
    assert rename_caller(str(project.root), "alice", "bob") == 2
    assert [entry.callers for entry in project.gate.policy().settings.all_entries] == [("bob",), ("bob",)]
