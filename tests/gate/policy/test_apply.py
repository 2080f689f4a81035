"""co policy apply."""

import json
from contextlib import closing

import pytest

from connectonion.audit.writer import AuditLog
from connectonion.cli.main import main
from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from support.gates import ALICE, BOB

BEFORE = "# Mine.\nport: 9000\nsecrets: [notes.txt]\npermissions:\n  seq *: true # old\n# About trust.\ntrust: strict\n"
POLICY = """\
port: 1
permissions:
  yes *: {allowed: true, sandbox: true} # new
  ps *: false
roles:
  a: {read: [docs]}
"""


@pytest.fixture
def apply(project):
    project.yaml.write_text(BEFORE)
    project.restart()

    def apply(text, *options, encoding="utf-8"):
        (project.root / "policy.yaml").write_bytes(text.encode(encoding))
        return main(["policy", "apply", *options, "policy.yaml"])

    return apply


@pytest.mark.parametrize("broken", [None, "permissions: [", ""])
def test_it_replaces_the_keys_that_it_has_and_no_others(project, apply, capsys, broken):
    if broken is not None:
        project.yaml.write_text(broken)
    assert apply(POLICY.replace("\n", "\r\n"), encoding="utf-16") == 0
    settings = project.gate.policy().settings
    assert (settings.port, settings.trust, settings.secrets) == (9000, "strict", ("notes.txt",))
    assert [project.allows(command) for command in ("yes", "seq 1", "ps")] == [True, False, False]
    assert settings.roles["a"].read == ("docs",)
    text = project.yaml.read_text()
    assert ["# Mine." in text, "# About trust." in text, "# new" in text, "# old" in text] == [True, True, True, False]
    assert "left as they are: port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "complaint"), [("\npermisions: []", "policy.yaml, line 2"), ("", "sets none"), ("port: 1", "sets none")]
)
def test_a_bad_file_changes_nothing(project, apply, text, complaint):
    with pytest.raises(UserError, match=complaint):
        apply(text)
    assert project.yaml.read_text() == BEFORE


def test_a_dry_run_lists_the_logged_calls_that_would_change(project, apply, capsys):
    with closing(AuditLog(str(project.root))) as log:
        for caller, command in [(ALICE, "seq 1"), (ALICE, "seq 1"), (BOB, "yes"), (BOB, "ls"), (BOB, "rm x")]:
            log.decision(Call("bash", {"command": command}, caller), allowed=project.allows(command))
        log.decision(Call("read", {"path": "notes.txt"}, BOB), allowed=True)
    assert apply(POLICY + "read: [src]", "--dry-run", "--json") == 0
    rows = [(row["before"], row["after"], row["calls"], row["args"]) for row in json.loads(capsys.readouterr().out)]
    assert rows == [
        ("allowed", "refused", 2, {"command": "seq 1"}),
        ("refused", "sandboxed", 1, {"command": "yes"}),
        ("allowed", "refused", 1, {"command": "ls"}),
        ("allowed", "refused", 1, {"path": "notes.txt"}),
    ]
    assert project.yaml.read_text() == BEFORE


def test_it_lists_what_it_drops(project, apply, capsys):
    project.yaml.write_text(
        "secrets: [a.txt, b.txt]\n"
        "permissions: {seq *: true, yes *: true, Bash(rm *): {allowed: false, callers: [bob]}}\n"
        "roles: {old: {permissions: {make: true}}, a: {read: [docs, src]}}\n"
    )
    dropped = [
        "the allow entry `seq *`",
        "the deny entry `Bash(rm *)` for bob",
        "`b.txt` from secrets",
        "the role old",
        "the allow entry `make` of the role old",
        "`src` from read of the role a",
    ]
    policy = "secrets: [a.txt]\npermissions: {Bash(yes *): true}\nroles: {a: {read: [docs]}}\n"
    apply(policy, "--dry-run")
    assert capsys.readouterr().err.splitlines()[:6] == [f"would drop {what}" for what in dropped]
    apply(policy)
    assert capsys.readouterr().out.splitlines()[1:] == [f"dropped {what}" for what in dropped]


def test_a_dry_run_judges_a_masked_call_unless_an_entry_names_the_value(project, apply, capsys):
    with closing(AuditLog(str(project.root))) as log:
        for command in ("seq --token hunter2", "deploy --token=hunter2"):
            log.decision(Call("bash", {"command": command}, ALICE), allowed=False)
    apply("permissions: {deploy --token=hunter2: true}", "--dry-run", "--json")
    out, err = capsys.readouterr()
    assert [(row["after"], row["call"]) for row in json.loads(out)] == [("refused", "seq --token ***")]
    assert "1 logged calls were not judged" in err
