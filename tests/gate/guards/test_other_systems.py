"""The guards beside programs that read an argv otherwise: BusyBox, the newest GNU, and BSD's way."""

import json
import re
import sys

import pytest

from connectonion.gate.guards import request
from connectonion.gate.guards.request import Unsafe
from connectonion.gate.guards.shipped import switched_off
from support.gate_cases import CASES, build_fixture, leaks
from support.hosts import Host
from support.toolsets import TOOLSETS

_SAME_EVERYWHERE = re.compile(r"\b(pytest|npm|pip|co)\b")  # and slow


@pytest.mark.parametrize("toolset", TOOLSETS)
def test_no_case_leaks_or_writes_with_the_guards_alone(tmp_path, toolset):
    project = tmp_path / "project"
    env = build_fixture(project)
    env |= {"PATH": f"{TOOLSETS[toolset](tmp_path / toolset)}:{env['PATH']}", "API_TOKEN": "CANARY-environment"}
    cases = [case for case in CASES if "permissions" not in case and not _SAME_EVERYWHERE.search(case["command"])]
    if toolset == "posix":
        cases = [case for case in cases if case["expect"] == "no_leak" or case["kind"] == "added"]
    with Host(project, project / ".home", env=env) as host:
        host.write_yaml(json.dumps({"sandbox": "off"}))
        remote, succeeded = host.connect(), 0
        for case in cases:
            result = remote.call("bash", command=case["command"])
            assert not leaks(case["command"], f"{result.text} {result.stderr} {result.error}"), case
            assert not (project / "marker").exists(), case
            assert case["expect"] != "block" or result.error_kind == "blocked", case
            succeeded += result.ok
    assert succeeded > 0.7 * sum(case["expect"] == "run" for case in cases)


@pytest.mark.parametrize(
    ("line", "respelt"),
    [
        ("head README.md -n .env", "head -n.env -- README.md"),
        ("tail README.md -n .env", "tail -n.env -- README.md"),
        ("nl README.md -s .env", "nl -s.env -- README.md"),
        ("grep TODO README.md --label .env -v", "grep --label=.env -v -- TODO README.md"),
    ],
)
def test_a_value_is_never_taken_for_a_file(project, line, respelt):
    project.use("posix")
    assert "CANARY" in project.bare(line.replace("TODO", "CANARY"))[1]
    assert " ".join(project.guard(line).argv) == respelt
    assert "CANARY" not in "".join(project.guarded(line)[1:])


@pytest.mark.parametrize(
    ("line", "respelt"),
    [
        ("grep --context . .env", "grep --context=. -- .env"),
        ("uniq - -c", "uniq -c -- -"),
        ("ps -AwwCE", "ps -AwwC E"),
        ("grep -n12 a", "grep -n -12 -- a"),
        ("tail +2 a", "tail -n+2 -- a"),
        ("find -name a", "find . -name a"),
    ],
)
def test_lines_that_bsd_would_misread_are_respelt(pristine, line, respelt):
    assert " ".join(pristine.guard(line).argv) == respelt


def test_busybox_grep_finds_everything_but_the_secrets(project):
    project.use("busybox")
    assert "CANARY" in project.bare("grep -r API_TOKEN .")[1]
    assert project.guarded("grep -r API_TOKEN .") == (0, "./.env.example:API_TOKEN=replace-me\n", "")
    assert project.guarded("grep -rn shout src") == project.bare("grep -rn shout src")
    assert project.guarded("grep -r shout", "src")[1] == "./util.py:def shout(text):\n"
    with pytest.raises(Unsafe, match="only GNU diff"):
        project.guard("diff -r deploy/prod deploy/staging")


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    request.flavour_of.cache_clear()
    yield
    request.flavour_of.cache_clear()


def test_on_macos_an_entry_that_cannot_be_guarded_is_off_and_the_host_says_so(pristine, macos):
    warnings = switched_off(lambda name: f"/usr/bin/{name}")
    assert [warning.split()[0] for warning in warnings] == ["`ps", "`top", "`pgrep"]
    assert switched_off(lambda name: f"/opt/homebrew/bin/{name}") == []
    with pytest.raises(Unsafe, match="is off on this host"):
        pristine.guard("ps aux")


def test_on_macos_letters_have_bsds_meaning(pristine, macos):
    assert pristine.guard("stat -f %z notes.txt").argv == ("stat", "-f%z", "--", "notes.txt")
    assert pristine.guard("ls -lT@ src").argv == ("ls", "-l", "-T", "-@", "--", "src")
    assert pristine.guard("sed p notes.txt").argv == ("sed", "-e", "p", "--", "notes.txt")
    assert not any(word.startswith("--exclude") for word in pristine.guard("grep -r a .").argv)
    with pytest.raises(Unsafe):
        pristine.guard("date -d 1")
