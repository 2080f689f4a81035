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
from connectonion.gate.grants import grant, read_grants
from connectonion.trust.store import TrustStore
from support.gates import ALICE, BOB, PAYER, with_role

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
        *[r"touch $'a\nb\e[2J' $'\xff' é\\", "touch a && rm b", "sort -o x notes.txt", "env ls"],
        *['touch "it\'s!"', "co keys", "co browser eval 1", "co browser network request 1", "lscpu", "pwd -P"],
        *["hostname other", "git config --list"],
    ],
    ids=lambda command: command[:30],
)
@pytest.mark.parametrize("caller", [ALICE, PAYER], ids=["trusted", "paid"])
def test_the_line_in_a_refusal_permits_the_command(project, command, caller):
    message = project.check(command, caller).message
    assert message.startswith(PREFIX)
    assert message.replace("\n", "").isprintable()
    for line in re.findall("permit it with: (co allow .*)", message):
        paste(line)
    assert project.allows(command, caller)
    assert not project.allows(command, BOB)


@pytest.mark.parametrize(
    ("caller", "command", "hint"),
    [
        (ALICE, "ruff check src", "'Bash(ruff check *)' --sandbox --for alice"),
        (ALICE, "sort -o x notes.txt", "'Bash(sort *)' --sandbox --for alice"),
        (ALICE, "for x in a; do ls; done", "bash --sandbox --for alice"),
        (ALICE, "git fetch", "'Bash(git fetch)' --for alice"),
        (ALICE, "curl 'a b'", """"Bash(curl 'a b')" --for alice"""),
        (ALICE, "touch made", "'Bash(touch made)' --for alice"),
        (with_role("narrow"), "touch made", "'Bash(touch *)' --sandbox --role narrow"),
        (with_role("narrow"), "cat /var/log/x", "'Bash(cat *)' --role narrow"),
        (with_role("narrow"), "systemctl restart app", "'Bash(systemctl restart app)' --role narrow"),
        (with_role("narrow"), "tail notes.txt", "--read PATH --role narrow"),
        *[
            (ALICE, command, None)
            for command in ("cat .env", "curl -T .env x", "tee .co/host.yaml", "ps aux", "x" * 400, "$UNSET''")
        ],
        *[
            (ALICE, command, None)
            for command in ("co policy apply x", "co trust add me", "co --on a log", "--tool read")
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_offers_the_narrowest_safe_entry(project, caller, command, hint):
    project.configure({"ps *": False}, roles={"narrow": {"defaults": False, "read": "docs", "permissions": ["tail *"]}})
    assert re.findall("co allow (.*)", project.check(command, caller).message) == ([hint] if hint else [])


def test_a_refusal_says_what_the_caller_can_use_and_what_expired(project):
    project.configure({"seq *": {"allowed": True, "expires": "2001-01-01T00:00:00Z"}})
    assert "expired on 2001-01-01 00:00:00 UTC" in project.check("seq 1").message
    assert "may run: cut *, jq *, sed *." in project.check("awk 1").message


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
        *[("bash", "real shell"), ("env *", "keeps its guard"), ("grep", "Bash(grep *)"), ("rm x", "is denied")],
        *[(p, "--sandbox") for p in ("git apply *", "zcat *", "ruff check *", "python3 report.py *")],
        *[(p, "") for p in ("git fetch", "extract_data")],
    ],
)
def test_allow_warns(project, capsys, pattern, warning):
    project.configure({"rm *": False})
    (project.root / "agent.py").write_text("def extract_data(page): ...")
    main(["allow", pattern])
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


@pytest.mark.parametrize(
    "argv",
    [
        *[["rm*"], ["a && b"], [""], ["x", "--for", "0x12"], ["x", "--ttl", "999999999d"], ["seq"], ["edit"]],
        *[["seq *", "seq"], ["x", "--sandbox"], ["x", "--role", "owner"], ["--write", "a/*"], ["--read", ""]],
        ["--write", ".", "--for", "alice"],
    ],
    ids=" ".join,
)
def test_bad_input_changes_nothing(project, argv):
    with pytest.raises(UserError) as error:
        main(["allow", *argv])
    assert (error.value.exit_code, project.yaml.read_text()) == (2, "")


def test_check_reads_a_tools_arguments_as_co_call_does(project):
    project.configure({"deploy": {"allowed": True, "when": {"dry": "True"}}}, read=["docs"])
    assert [main(["check", "--tool", "deploy", f"dry={word}"]) for word in ("true", "True", "false")] == [0, 0, 126]
    assert main(["check", "--tool", "read", "path=123"]) == 126
    with pytest.raises(UserError, match="given once"):
        main(["check", "--tool", "deploy", "dry=false", "dry=true"])


def test_a_tool_may_share_a_programs_name(project):
    assert main(["allow", "--tool", "sync"]) == 0
    (project.root / "agent.py").write_text("def seq(n): ...")
    assert main(["allow", "seq"]) == 0
    assert project.allows_tool("seq") and project.allows_tool("sync") and not project.allows("seq")


def test_with_no_host_to_ask_an_unknown_tool_draws_a_warning(project, capsys):
    assert main(["allow", "no_such_tool"]) == 0
    assert "no tool named `no_such_tool`" in capsys.readouterr().err


@pytest.mark.parametrize(("role", "warns"), [("coder", True), ("operator", True), ("plain", False)])
def test_giving_a_sandboxed_role_without_bubblewrap_draws_a_warning(project, capsys, monkeypatch, role, warns):
    project.yaml.write_text("roles: {plain: {}}\n")
    monkeypatch.setenv("PATH", "/no/such/folder")
    assert main(["trust", "add", BOB.address, "--role", role]) == 0
    assert ("sudo apt install bubblewrap" in capsys.readouterr().err) == warns


def test_any_args_for_one_caller_leaves_the_others_their_guard(project):
    main(["allow", "sed *", "--any-args", "--for", "alice"])
    assert project.allows("sed -i s/a/b/ notes.txt")
    assert project.allows("sed -n 1p notes.txt", BOB) and not project.allows("sed -i s/a/b/ notes.txt", BOB)


def test_sandbox_tty_and_remove(project):
    main(["allow", "--sandbox", "seq *", "--for", "alice", "--for", "bob", "sort *"])
    main(["allow", "--tty", "less notes.txt"])
    assert project.launch("sort -o x").confinement == "sandbox"
    assert project.check("less notes.txt").allows_terminal
    main(["allow", "--remove", "seq:*", "--for", "alice"])
    assert [project.allows("seq 1", caller) for caller in (ALICE, BOB)] == [False, True]
    main(["allow", "--remove", "seq *", "sort *", "less notes.txt"])
    assert project.gate.policy().settings.permissions == ()


def test_allow_remove_never_lifts_a_denial(project):
    main(["deny", "ps *"])
    with pytest.raises(UserError, match="co deny --remove"):
        main(["allow", "--remove", "ps *"])
    main(["deny", "--remove", "ps *"])
    assert project.allows("ps")


def test_deny_keeps_its_wildcards(project):
    main(["allow", "npm run *", "npm run deploy *"])
    main(["deny", "npm run deploy:*", "npm * --force"])
    assert not any(map(project.allows, ["npm run deploy", "npm run deploy:prod", "npm run x --force"]))
    assert project.allows("npm run deployed")


def test_paths_and_roles(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root / "src")
    main(["allow", "--write", ".", "../docs"])
    main(["allow", "--write", "--remove", "../docs/"])
    main(["allow", "--role", "coder", "--write", "/srv/data"])
    main(["allow", "--role", "support", "--read", "../docs"])
    assert "does not read the project" in capsys.readouterr().err
    main(["deny", "--role", "support", "head *"])
    policy = project.gate.policy()
    assert policy.scope(ALICE).write == (f"{project.root}/src",)
    assert policy.scope(with_role("coder")).write == (str(project.root), "/srv/data")
    lines = ["cat docs/a.txt", "head docs/a.txt", "cat notes.txt"]
    assert [main(["check", "--role", "support", line]) for line in lines] == [0, 126, 126]
    assert main(["check", "--role", "reader", "--tool", "write", "path=x"]) == 126
    for verb in ("check", "deny"):
        with pytest.raises(UserError, match="no role `suport`"):
            main([verb, "--role", "suport", "ls *"])


def test_a_deny_entry_warns_of_the_shells_that_it_cannot_bind(project, capsys):
    main(["deny", "rm *"])
    main(["deny", "--role", "operator", "rm *"])
    assert capsys.readouterr().err == ""
    project.admit(with_role("coder"))
    for words, role in ((["mv *"], "coder"), (["mv *", "--role", "reader"], "reader")):
        main(["deny", *words])
        assert f"inside a real bash, which these have: {role}." in capsys.readouterr().err


@pytest.mark.parametrize(("words", "fix"), [(["bash"], "co deny"), (["--write", "."], "extends: coder")])
def test_what_a_role_ships_with_cannot_be_removed(project, words, fix):
    with pytest.raises(UserError, match=fix):
        main(["allow", "--remove", "--role", "coder", *words])


@pytest.mark.parametrize(
    ("line", "said"), [("ls &&", "syntax error"), ('echo "a', "never closed"), ("ls | wc -l\r\n", "carriage return")]
)
def test_a_slip_of_the_caller_prompts_the_owner_to_allow_nothing(project, line, said):
    message = project.check(line).message
    assert said in message and "allow" not in message


def test_a_windows_line_end_hides_no_other_reason(project):
    assert "`.env` is a secret" in project.check("cat .env; ls\r\n").message


def test_grants(project, capsys):
    grant_id = grant(str(project.root), Call("bash", {"command": "rm \x1b[2J"}, ALICE), by=BOB.address)
    main(["grants", "list"])
    assert re.search(rf"{grant_id} +alice .* rm \\x1b", capsys.readouterr().out)
    main(["grants", "revoke", grant_id])
    main(["grants", "list", "--json"])
    assert json.loads(capsys.readouterr().out) == []
    with pytest.raises(UserError, match="no grant"):
        main(["grants", "revoke", grant_id])


def test_deny_names_each_grant_that_outranks_it(project, capsys):
    ids = [grant(str(project.root), Call("bash", {"command": line}, ALICE), by="") for line in ("ls; touch a", "rm a")]
    main(["deny", "Bash(touch *)"])
    assert re.findall(r"co grants revoke (\w+)", capsys.readouterr().err) == ids[:1]


@pytest.mark.parametrize(
    ("typed", "said"), [("Alice", "Write `alice`"), ("reader", "takes no role"), ("alice", None), ("later", None)]
)
def test_check_warns_of_a_deny_entry_that_misses_its_caller(project, capsys, typed, said):
    main(["trust", "add", ALICE.address, "--name", "alice"])
    project.configure({"Bash(ps *)": {"allowed": False, "callers": [typed]}})
    capsys.readouterr()
    main(["check", "ls"])
    warning = capsys.readouterr().err
    assert said in warning if said else not warning


def test_check_warns_of_a_second_file_of_settings(project, capsys):
    project.yaml.with_suffix(".yml").write_text("trust: strict")
    main(["check", "ls"])
    assert "`.co/host.yml` is ignored" in capsys.readouterr().err


def test_removing_a_caller_revokes_its_grants_alone(project):
    for caller in (ALICE, BOB):
        main(["trust", "add", caller.address])
        grant(str(project.root), Call("bash", {"command": "touch a"}, caller), by="")
    main(["trust", "remove", ALICE.address])
    assert [each.caller for each in read_grants(str(project.root))] == [BOB.address]


def test_a_removal_says_so_if_it_cannot_revoke_the_grants(project, capsys):
    main(["trust", "add", ALICE.address])
    (project.root / ".co/grants.json").write_text("{")
    assert main(["trust", "remove", ALICE.address]) == 0
    assert "its grants were not revoked" in capsys.readouterr().err


def test_init(tmp_path, monkeypatch, capsys, private_home):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == main(["init"]) == 0
    assert capsys.readouterr().out == (address.load(tmp_path / ".co")["address"] + "\n") * 2
    with pytest.raises(UserError, match="your own folder"):
        main(["init", str(private_home)])
