"""What a permitted line is launched with, and the bounds on checking one."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion.core.calls import Call
from connectonion.gate.check import check
from connectonion.gate.permit import Redirect, Refusal
from support import lines
from support.gates import ADMIN, ALICE, Project


@pytest.mark.parametrize(
    ("command", "allowed"),
    [
        ("cd docs && sort *.txt", True),
        ("cd docs; sort *.txt", True),
        ("cd docs; cd ..; sort *.txt", False),
        ("cd missing; cat env-link", False),
        ("cd docs | cat env-link", False),
        ("echo | cd docs; cat env-link", False),
        ("ls && cd docs; cat env-link", False),
        ("cd docs && cat ../env-link", False),
        ("cd docs || rm x", False),
        ("mkdir new && cd new && sort *.txt", True),
        ("cd -", False),
    ],
)
def test_the_check_follows_cd(project, command, allowed):
    project.configure({"mkdir *": True})
    assert project.allows(command) == allowed


def test_each_command_is_checked_again_as_it_starts(project):
    permit = project.check("cat docs/*")
    (project.root / "docs/c.txt").symlink_to("../.env")
    assert isinstance(permit.launch(permit.line.steps[0].pipeline[0], permit.cwd), Refusal)


def test_cwd(project):
    assert project.check("ls", cwd="docs", description="look", timeout=5).cwd == str(project.root / "docs")
    assert project.check("ls", cwd="~").cwd == os.environ["HOME"]
    refusal = project.check("ls", cwd="missing")
    assert (refusal.kind, "missing" in refusal.message) == ("failed", True)
    assert not project.allows("ls", cwd="a\0")
    project.configure({"cd *": False})
    assert not project.allows("ls", cwd="docs")


@pytest.mark.parametrize("args", [{}, {"command": 1}, {"command": "ls", "cwd": 1}, {"command": "ls", "env": {}}])
def test_wrong_arguments(project, args):
    assert check(Call("bash", args, ALICE), project.gate.policy()).kind == "failed"


def test_kinds_and_redirects(project):
    kinds = [project.launch(command).kind for command in ("ls", "cd", "echo", "pwd", "co status")]
    assert kinds == ["program", "cd", "echo", "pwd", "co"]
    assert project.launch("wc -l 2>&1 < note*").redirects == (Redirect(2, 1), Redirect(0, "notes.txt"))
    assert project.check("wc < *.txt").kind == "failed"
    assert not project.allows("wc < env-link")


def test_the_environment_is_minimal(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hidden")
    monkeypatch.setenv("OTHER", "hidden")
    project.restart()
    project.configure({"deploy *": True}, pass_env=["TOKEN"])
    assert "hidden" not in project.launch("env").env.values()
    deploy = project.launch("LANG=C deploy x$TOKEN")
    assert (deploy.argv, deploy.env["TOKEN"], deploy.env["LANG"]) == (("deploy", "x"), "hidden", "C")
    assert "OTHER" not in deploy.env
    assert deploy.program is None


def test_programs_come_from_the_absolute_entries_of_path(project, monkeypatch):
    (project.root / "ls").touch(0o755)
    monkeypatch.setenv("PATH", ".::src:/bin")
    project.restart()
    launch = project.launch("ls")
    assert (launch.program, launch.env["PATH"]) == ("/bin/ls", "/bin")


def test_a_program_that_comes_or_goes_is_seen_at_once(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.root))
    project.restart()
    assert project.launch("ls").program is None
    (project.root / "ls").touch(0o755)
    assert project.launch("ls").program == str(project.root / "ls")
    (project.root / "ls").unlink()
    assert project.launch("ls").program is None


@pytest.mark.parametrize(
    ("prefix", "allowed"),
    [
        *[
            (p, True)
            for p in ("TZ=Asia/Tokyo", "TZ=:UTC", "TZ=", "TZ='<+03>-3'", "LC_ALL=de_DE.UTF-8@euro", "NO_COLOR=1")
        ],
        *[(p, False) for p in ("TZ=:/x", "TZ=/x", "TZ=../../x", "TZ=a/../../x", "TZ=~/x", "LANG=../x", "LC_ALL=$HOME")],
    ],
)
def test_a_prefix_is_no_way_to_read_a_file(project, prefix, allowed):
    assert project.allows(f"{prefix} date") == allowed


def test_threads_decide_alike_while_the_project_changes(project):
    expected = {"cat env-link": False, "grep -r x . | sort": True, "cd docs && wc *.txt": True, "sort *.txt": False}

    def decide(numbered):
        number, command = numbered
        (project.root / f"new{number}").touch()  # so that the secrets are surveyed again
        return project.allows(command)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(decide, enumerate([*expected] * 25))) == [*expected.values()] * 25


def test_limits_are_named(project):
    project.configure(limits={"command_bytes": 20, "subcommands": 2})
    assert project.allows("ls;ls " + "x" * 14)
    for command, name in [("ls " + "é" * 9, "command_bytes"), ("ls;ls|ls", "subcommands")]:
        refusal = project.check(command)
        assert (refusal.kind, name in refusal.message) == ("limit", True)


@pytest.mark.parametrize(
    "command",
    [
        "echo " + "*/../" * 30 + "*",
        "echo " + "[" * 100_000,
        "echo " + "$HOME" * 26_000 + "[a]*",
        "".join(f"ls && cd many/{number}/../..; ls && cd many/{number};" for number in range(20)),
    ],
    ids=["paths", "brackets", "variables", "folders"],
)
def test_too_much_work_is_refused(project, command):
    for number in range(20):
        (project.root / f"many/{number}").mkdir(parents=True)
    assert project.check(command).kind == "limit"


def test_many_stars_do_not_backtrack(project):
    (project.root / ("a" * 200)).touch()
    pattern = "*a" * 60 + "*b*"
    assert project.launch(f"echo {pattern}").argv == ("echo", pattern)


@pytest.mark.fuzz
def test_no_generated_line_is_refused(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    _, env = lines.make_folder(tmp_path / "project")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    project = Project(tmp_path / "project")
    rng = random.Random(1)
    for _ in range(300 * int(os.environ.get("FUZZ_SCALE", 1))):
        verdict = project.check(line := lines.line(rng), ADMIN)
        assert not isinstance(verdict, Refusal), line
