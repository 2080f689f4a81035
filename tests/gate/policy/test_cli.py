"""co init, check, allow, deny and grants."""

import json
import os
import re
import subprocess
import time

import pytest

from connectonion import address
from connectonion.cli.main import main
from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from connectonion.gate.grants import grant
from connectonion.trust.store import TrustStore
from support.gates import ALICE, BOB, PAYER

PREFIX = "blocked: command not in the permission whitelist. "


def paste(line):
    """Real bash reads the line, as the owner's terminal would."""
    words = subprocess.check_output(["bash", "-c", "co() { printf '%s\\0' \"$@\"; }; " + line])
    assert main([os.fsdecode(word) for word in words.split(b"\0")[:-1]]) == 0


@pytest.mark.parametrize(
    "command",
    [
        *[
            "git fetch",
            "ls | awk '{print $1}'",
            "touch \"it's\" '*' '' '~' '$X' 'a  b' x:*",
            "rm *.txt",
            "./ls",
            "'a=b'",
        ],
        *[r"touch $'a\nb\e[2J' $'\xff' é\\", "touch a && rm b", "touch " + "x " * 500, "sort -o x notes.txt", "env ls"],
        *["cat .env", "ps aux", "co keys", "co browser eval 1", "co browser network request 1", "lscpu", "pwd -P"],
        *["hostname other", "git config --list"],
    ],
    ids=lambda command: command[:30],
)
@pytest.mark.parametrize("caller", [ALICE, PAYER], ids=["trusted", "paid"])
def test_the_line_in_a_refusal_permits_the_command(project, command, caller):
    project.configure({"Bash(ps *)": False} if caller is ALICE else {})
    message = project.check(command, caller).message
    assert message.startswith(PREFIX)
    assert message.replace("\n", "").isprintable()
    for line in re.findall("permit it with: (co allow .*)", message):
        paste(line)
    assert project.allows(command, caller)


def test_a_guards_refusal_also_offers_any_args(project):
    paste(re.search("co allow --any-args .*", project.check("sort -o x").message)[0])
    assert project.allows("sort -o y")


def test_switching_commands_back_on_is_not_offered_as_a_real_shell(project):
    project.configure({"bash": False})
    assert "co allow" not in project.check("ls").message


def test_the_line_that_would_permit_a_secret_comes_with_a_caution(project):
    assert "hand the secret to every caller" in project.check("cat .env").message


def test_check(project, capsys):
    assert main(["check", "ls | wc -l"]) == 0
    assert capsys.readouterr().out == "allowed by Bash(ls *), Bash(wc *)\n"
    assert main(["check", "echo", "a; rm b", "--json"]) == 0
    assert main(["check", "--tool", "read", "path=notes.txt"]) == 0
    capsys.readouterr()
    assert main(["check", "--json", "rm", "b"]) == 126
    decision = json.loads(capsys.readouterr().out)
    assert (decision["allowed"], decision["reason"].startswith(PREFIX)) == (False, True)


def test_check_knows_a_callers_name_and_role(project):
    with TrustStore.edit(str(project.root)) as book:
        book.put(ALICE.address, "trusted", "owner", name="alice")
        book.put(PAYER.address, "paid", "payment")
    main(["allow", "seq *", "--for", "alice"])
    assert [main(["check", "--for", who, "seq 1"]) for who in ("alice", ALICE.address, "bob")] == [0, 0, 126]
    assert main(["check", "--for", PAYER.address, "ls"]) == 126


def test_allow_and_deny_undo_each_other(project):
    for verb in ("allow", "deny", "allow"):
        main([verb, "seq *"])
        assert project.allows("seq 1") == (verb == "allow")
    assert project.yaml.read_text() == 'permissions:\n  "Bash(seq *)": {allowed: true}\n'


def test_allow_undoes_a_denial_for_one_caller(project):
    main(["deny", "ls *", "--for", "alice"])
    assert not project.allows("ls")
    main(["allow", "ls *", "--for", "alice"])
    assert project.allows("ls") and project.allows("ls", BOB)


def test_each_caller_has_its_own_expiry(project, monkeypatch):
    main(["allow", "seq *", "--for", "alice", "--ttl", "1h"])
    main(["allow", "seq *", "--for", BOB.address.upper(), "--ttl", "3h"])
    assert [project.allows("seq 1", caller) for caller in (ALICE, BOB, PAYER)] == [True, True, False]
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert [project.allows("seq 1", caller) for caller in (ALICE, BOB)] == [False, True]


def test_allow_takes_nothing_from_other_callers(project):
    main(["allow", "--any-args", "sort *", "--for", "alice"])
    assert project.allows("sort -o x")
    assert project.allows("sort", BOB)
    assert not project.allows("sort -o x", BOB)


@pytest.mark.parametrize("scope", [["--for", "alice"], ["--ttl", "1h"]])
def test_a_partial_allow_does_not_erase_a_denial(project, scope):
    main(["deny", "ps *"])
    with pytest.raises(UserError, match="denial wins"):
        main(["allow", "ps *", *scope])


@pytest.mark.parametrize(
    ("pattern", "warning"),
    [
        *[(p, "hands over a shell") for p in ("python3 *", "sh -c *", "xargs *", "find . *", "/bin/su *", "Bash(*)")],
        *[(p, "hands over a shell") for p in ("timeout 5 *", "python3 -u *", "tee *", "cp -r *")],
        ("cat .env", "`.env` is a secret"),
        *[("bash", "real shell"), ("env *", "keeps its guard"), ("seq", "Bash(seq *)"), ("rm x", "is denied")],
        *[(p, "") for p in ("kubectl get *", "python3 report.py *", "git fetch", "extract_data")],
    ],
)
def test_allow_warns(project, capsys, pattern, warning):
    project.configure({"rm *": False})
    main(["allow", pattern])
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


@pytest.mark.parametrize("argv", [["rm*"], ["a && b"], [""], ["x", "--for", "0x12"], ["x", "--ttl", "999999999d"]])
def test_bad_input_changes_nothing(project, argv):
    with pytest.raises(UserError) as error:
        main(["allow", *argv])
    assert (error.value.exit_code, project.yaml.read_text()) == (2, "")


def test_grants(project, capsys):
    grant_id = grant(str(project.root), Call("bash", {"command": "rm \x1b[2J"}, ALICE), by=BOB.address)
    main(["grants", "list"])
    assert re.search(rf"{grant_id} +alice .* rm \\x1b", capsys.readouterr().out)
    main(["grants", "revoke", grant_id])
    main(["grants", "list", "--json"])
    assert json.loads(capsys.readouterr().out) == []
    with pytest.raises(UserError, match="no grant"):
        main(["grants", "revoke", grant_id])


def test_init(tmp_path, monkeypatch, capsys, private_home):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == main(["init"]) == 0
    assert capsys.readouterr().out == (address.load(tmp_path / ".co")["address"] + "\n") * 2
    with pytest.raises(UserError, match="your own folder"):
        main(["init", str(private_home)])
