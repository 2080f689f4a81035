"""Which entry decides."""

import json
import re

import pytest

from connectonion.cli.main import main
from connectonion.client.terminal import LOGIN_SHELL
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.gate.check import check
from connectonion.gate.grants import grant, read_grants, revoke
from support.gates import ADMIN, ALICE, BOB, PAYER

ANY_ARGS = {"allowed": True, "any_args": True}


@pytest.mark.parametrize(
    ("permissions", "allowed", "refused"),
    [
        ({}, ["ls", "ls -la /tmp", "'ls' src", "pwd", ""], ["lsof", "./ls", "/bin/ls", "pwd -P", "ls; rm x", "''"]),
        ({"Bash(touch a)": True}, ["touch a", "touch  'a'"], ["touch", "touch a b", "'touch a'", "touch ab"]),
        ({"Bash(say 'a b' '*')": True}, ["say 'a b' '*'"], ["say a b '*'", "say 'a b' x"]),
        ({"Bash(touch ~/a)": True}, ["touch ~/a", "touch $HOME/a"], ["touch '~/a'"]),
        ({"Bash(cat *)": False}, ["head notes.txt"], ["cat", "c'a't notes.txt", "ls || echo | cat"]),
        ({"Bash(cat notes.txt)": False}, ["cat docs/a.txt"], ["cat notes.tx?"]),
        ({"Bash(touch *)": True, "Bash(touch é)": False}, ["touch e"], ["touch é", r"touch $'\xc3'$'\xa9'"]),
        ({"Bash(git *)": True, "Bash(git tag *)": False}, ["git log --output=x"], ["git tag", "git 'tag' x"]),
        ({"Bash(git *)": False, "Bash(git fetch)": True}, ["ls"], ["git fetch", "git status"]),
        ({"Bash(sort *)": True}, ["sort notes.txt"], ["sort -o x", "sort .env", "sort *.txt"]),
        ({"bash(sort:*)": {"allowed": True, "callers": ["alice"], "expires": "2999-01-01"}}, ["sort"], ["sort -o x"]),
        ({"Bash(sort *)": {"allowed": True, "when": {"command": "*"}}}, ["sort"], ["sort -o x"]),
        ({"Bash(hostname *)": True}, ["hostname"], ["hostname other"]),
        ({"Bash(sort *)": ANY_ARGS}, ["sort -o x", "sort .env"], ["sort < .env", "sort > x"]),
        ({"Bash(*)": True}, ["rm x | tee y"], ["rm $(x)"]),
        ({"bash": False, "Bash(seq *)": True}, [], ["ls", "seq 1", "cd src", ""]),
        ({"bash": True, "Bash(rm *)": False}, ["rm $(x) > y"], ["a\0"]),
        ({"bash": {"allowed": True, "when": {"command": "git *"}}}, ["git", "git push"], ["git a; rm b", "git $(a)"]),
        ({"bash": {"allowed": True, "when": {"command": "seq 1*"}}}, ["seq 10"], ["seq 2", "seq 1; rm b"]),
        ({"bash": {"allowed": True, "when": {"command": "sort *"}}}, ["sort"], ["sort -o x"]),
        ({"bash": {"allowed": False, "when": {"command": "*notes*"}}}, ["ls"], ["ls; cat no'tes'.txt"]),
        ({"Bash(seq *)": {"allowed": True, "expires": "2001-01-01"}}, [], ["seq 1"]),
        ({"Bash(ls *)": {"allowed": False, "expires": "2001-01-01"}}, ["ls"], []),
        ({"Bash(ls *)": {"allowed": True, "callers": ["bob"]}}, [], ["ls"]),
        ({"Bash(seq *)": {"allowed": True, "when": {"command": "seq *"}}}, ["seq", "seq 1"], []),
        ({"Bash(sed *)": True, "Bash(ss *)": True}, ["sed -n 1p notes.txt", "ss -t"], ["sed -i x .env", "ss -K"]),
        ({"Bash(find *)": True, "Bash(rg *)": True}, ["find docs"], ["find . -delete", "rg --pre sh x"]),
        ({"Bash(sed *)": ANY_ARGS, "Bash(ss *)": ANY_ARGS}, ["sed -i x .env", "ss -K"], []),
        ({}, ["git -C src --no-pager log", "python -m pytest -q"], ["git -c a=b log", "python -m pip install x"]),
        ({"Bash(pytest *)": False, "python *": True}, ["python x.py"], ["python -m pytest", "python -Bm pytest"]),
        ({"Bash(git fetch)": True}, [], ["git -C /tmp fetch"]),
        (
            {"Bash(*)": True, "git push * --force": False, "terraform destroy*": False, "* --yes *": False},
            ["git push a", "git push a --force-with-lease", "terraform plan", "x --yesterday"],
            ["git push --force", "git -C . push a b --force", "terraform destroy", "terraform destroyer x", "x --yes"],
        ),
        ({"Bash(npm run *)": True, "Bash(npm run deploy:*)": False}, ["npm run a"], ["npm run deploy:prod x"]),
        ({"Bash(rm *)": True, "Bash(rm [a] '*' x*)": False}, ["rm a b xy"], ["rm '[a]' '*' xy"]),
        ({"Bash(*)": True, "Bash(curl * | sh)": False}, ["curl a | sha256sum"], ["ls; curl a b|sh -s"]),
        ({"Bash(cd /etc)": False}, ["cd src"], ["cd /etc && ls"]),
    ],
)
def test_commands(project, permissions, allowed, refused):
    project.configure(permissions)
    assert [command for command in allowed + refused if project.allows(command)] == allowed


def test_with_an_empty_whitelist_nothing_runs(project):
    project.configure(defaults=False)
    assert not any(map(project.allows, ["ls", "cd src", "echo", "pwd", "co status", "< notes.txt", "$UNSET", ""]))
    assert not project.allows_tool("read")
    assert not project.gate.policy().permits_tool("bash", ALICE)


def test_callers(project):
    project.configure({"seq *": {"allowed": True, "callers": ["alice", PAYER.address.upper()]}})
    impostor = Caller(BOB.address, name=PAYER.address)
    assert [project.allows("seq 1", caller) for caller in (ALICE, PAYER, BOB, impostor)] == [True, True, False, False]


def test_when_narrows_a_shipped_tool(project):
    project.configure({"read": {"allowed": True, "when": {"path": "docs/*"}}})
    assert project.allows_tool("read", path="docs/old/a.txt")
    assert not project.allows_tool("read", path="notes.txt")
    assert not project.allows_tool("read", path="docs/../notes.txt")
    assert not project.allows_tool("read")
    project.configure({"read": {"allowed": False, "when": {"path": "docs/*"}}})
    assert project.allows_tool("read", path="notes.txt")
    assert not project.allows_tool("read", path="./docs/a.txt")


def test_an_entry_that_ends_with_the_session_covers_no_direct_call(project):
    project.configure({"deploy": {"allowed": True, "expires": {"type": "session_end"}}})
    assert project.allows_tool("deploy", via="input")
    assert not project.allows_tool("deploy")


def test_payment_buys_only_status_and_the_owners_entries(project):
    project.configure({"Bash(seq *)": True, "Bash(ls *)": True, "read": True, "task": True, "report": True})
    commands = ["co status", "seq 1", "ls", "cat notes.txt", "co browser get_text", "co --help"]
    assert [command for command in commands if project.allows(command, PAYER)] == ["co status", "seq 1"]
    assert [tool for tool in ("read", "glob", "task", "report") if project.allows_tool(tool, PAYER)] == ["report"]
    assert project.gate.policy().patterns(PAYER) == ["seq *", "co status"]


@pytest.mark.parametrize("command", ["x docs/*", "docs/*", "x $HOME", "TZ=~ co status", "co status < .e*"])
def test_a_refusal_shows_no_names_to_a_caller_who_cannot_list_them(project, private_home, command):
    def shows_names(caller):
        message = project.check(command, caller).message
        return any(name in message for name in ("a.txt", ".env", str(private_home)))

    assert shows_names(ALICE)
    assert not shows_names(PAYER)


def test_listings_leave_out_what_is_denied(project):
    project.configure({"git *": False, "cat x": False, "grep": False, "seq *": {"allowed": True, "callers": "bob"}})
    policy = project.gate.policy()
    assert {"cat *", "git log *", "git status", "seq *"} & set(policy.patterns(ALICE)) == {"cat *"}
    assert "seq *" in policy.patterns(BOB)
    assert [policy.permits_tool(tool, ALICE) for tool in ("read", "grep", "other")] == [True, False, False]


PASTED = {
    "allow": ["Bash(npm run:*)", "Bash(git *)", "Bash(npm run *)", "Bash(git * main)", "WebFetch(domain:a.b)", "Edit"],
    "ask": ["Bash(git push:*)"],
    "deny": ["Bash(npm run deploy:*)", "Read(./docs/**)", "Read(/notes.txt)", "Write(src/**)", "mcp__db__*"],
    "defaultMode": "acceptEdits",
}


def test_permissions_pasted_from_claude_code(project):
    project.yaml.write_text(json.dumps({"permissions": PASTED}, indent=2))
    commands = ["npm run test", "git fetch", "npm run deploy:prod", "git push", "cat docs/a.txt", "cat notes.txt"]
    assert [command for command in commands if project.allows(command)] == commands[:2]
    lines = project.yaml.read_text().splitlines()
    warned = [lines[int(re.search(r"line (\d+)", text)[1]) - 1] for text in project.gate.policy().warnings]
    for word in ("git * main", "WebFetch", '"Edit"', '"ask"', "mcp__db", "defaultMode"):
        assert any(word in line for line in warned)
    main(["deny", "npm run *"])
    main(["deny", "--remove", "git push *"])
    assert [command for command in commands if project.allows(command)] == ["git fetch", "git push"]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"permissions": {"tail *": {"allowed": True, "when": {"command": "tail *logs/app/*"}}}}, "use `read:`"),
        ({"permissions": {"report": {"allowed": True, "sandbox": True}}}, "only to commands"),
        ({"permissions": ["seq"]}, "`Bash(seq *)`"),
        ({"network": True}, "loopback"),
        ({"write": [".git"]}, "hooks"),
        ({"roles": {"a": {"write": [".co"]}}}, "the role `a`"),
    ],
)
def test_warnings(project, settings, warning):
    project.configure(**settings)
    [said] = project.gate.policy().warnings
    assert warning in said


@pytest.mark.parametrize(
    ("command", "allowed"),
    [("cd src && less a", True), ("seq 1 | less", True), ("ls", False), ("more a", False), ("less a; ls", False)],
)
def test_only_some_entries_get_a_terminal(project, command, allowed):
    tty, sandboxed = {"allowed": True, "tty": True}, {"allowed": True, "sandbox": True}
    project.configure({"less *": tty, "seq *": sandboxed, "more *": True})
    assert project.check(command).allows_terminal == allowed


def test_a_real_shell_is_warned_about(project):
    project.configure({"bash": True})
    assert "real shell" in project.gate.policy().warnings[0]
    assert project.launch("echo $(id) > x").argv == ("bash", "-c", "--", "echo $(id) > x")


def test_a_bare_word_that_is_denied_refuses_the_tool_and_the_program(project):
    only_the_tool = {"allowed": False, "when": {"pattern": "*"}}
    denied = {"ls": False, "Read": False, "pytest": False, "sha*": False, "grep": only_the_tool}
    project.configure({**denied, "./ls *": {"allowed": True, "sandbox": True}})
    assert main(["deny", "uname"]) == 0
    commands = ["grep a notes.txt", "echo ls", "ls -l", "./ls", "python -m pytest", "sha256sum notes.txt", "uname"]
    assert [command for command in commands if project.allows(command)] == commands[:2]
    assert [tool for tool in ("glob", "read", "grep") if project.allows_tool(tool)] == ["glob"]
    assert "ls *" not in project.gate.policy().patterns(ALICE) and not project.gate.policy().warnings


def test_a_pasted_rule_that_cannot_be_narrowed_binds_everyone(project):
    for_bob = {"allowed": False, "callers": ["bob"]}
    project.configure({"Read(notes.txt)": for_bob}, roles={"intern": {"permissions": {"deny": ["Read(docs/**)"]}}})
    assert [project.allows(f"cat {path}") for path in ("src/app.py", "notes.txt", "docs/a.txt")] == [True, False, False]
    assert ["binds them all" in warning for warning in project.gate.policy().warnings] == [True, True]


@pytest.mark.parametrize(("path", "is_open"), [("notes.txt", False), ("./notes.txt", True)])
def test_a_pasted_rule_for_a_bare_name_holds_in_any_folder(project, path, is_open):
    (project.root / "docs/notes.txt").write_text("mine")
    project.configure({"deny": [f"Read({path})"]})
    assert [project.allows(f"cat {folder}notes.txt") for folder in ("", "docs/")] == [False, is_open]


def test_a_broken_file_never_falls_back(project):
    project.yaml.write_text("permissions: [")
    with pytest.raises(UserError, match="line 1"):
        project.check("ls")
    with pytest.raises(UserError, match="line 1"):
        project.restart()


def test_a_grant_is_one_call_of_one_caller_and_outranks_the_project(project):
    call = Call("bash", {"command": "rm notes.txt", "description": "tidy"}, ALICE)
    grant_id = grant(str(project.root), call, by=BOB.address)
    assert grant(str(project.root), call, by=BOB.address) == grant_id
    project.configure({"Bash(rm *)": False, "bash": False})
    assert project.check("rm notes.txt").entry == f"grant {grant_id}"
    assert not project.allows("rm notes.txt", BOB)
    assert not project.allows("rm notes.txt other")
    assert not project.allows("rm notes.txt", cwd="docs")
    revoke(str(project.root), grant_id)
    assert not project.allows("rm notes.txt")


def test_a_tools_grant_covers_only_its_arguments(project):
    grant(str(project.root), Call("deploy", {"to": "test", "n": 1}, ALICE), by=ALICE.address)
    assert project.allows_tool("deploy", n=1, to="test")
    assert not project.allows_tool("deploy", n=1, to="prod")


@pytest.mark.parametrize("text", ["", '{"version": 1, "grants": [{}]}', '{"version": 1, "grants": 3}'])
def test_damaged_grants_stop_calls(project, text):
    (project.root / ".co/grants.json").write_text(text)
    with pytest.raises(UserError, match="damaged"):
        project.check("ls")


@pytest.mark.parametrize(
    ("command", "approvable"),
    [
        *[("rm x", True), ("sort -o x", True), ("co keys", True), ("co browser eval 1", True), ("ps", False)],
        *[("cat .env", False), ("rm x < .env", False), ("rm $(x)", False), ("rm x; ps", False), ("TZ=/a rm x", False)],
    ],
)
def test_approval_lifts_only_what_it_may(project, command, approvable):
    project.configure({"Bash(ps *)": False})
    assert project.check(command).approvable == approvable
    assert project.allows(command, approved=True) == approvable


def test_approval_leaves_the_listed_parts_guarded(project):
    assert project.launch("rm x; cat notes.txt", approved=True).confinement == "view"
    assert project.launch("sort -o x", approved=True).confinement == "none"


@pytest.mark.parametrize(
    ("permissions", "allowed", "refused"),
    [
        ({}, ["status --json", "--version", "--help", "browser -t a take_screenshot"], ["keys", "browserx", "init"]),
        ({}, ["browser go_to shop.example"], ["browser go_to file:///x", "browser eval 1", "browser 'do this'"]),
        ({}, ["browser batch get_text"], ["browser batch get_text 'eval 1'"]),
        ({"Bash(co *)": ANY_ARGS}, ["keys"], ["browser cookies"]),
        ({"Bash(co browser *)": True, "Bash(co browser network *)": True}, [], ["browser network request 1"]),
        ({"Bash(co browser save_state *)": True}, ["browser -t a save_state x"], ["browser cookies"]),
        ({"Bash(co browser cookies *)": True}, ["browser cookies", "browser cookies clear"], []),
        ({"Bash(co browser *)": False}, ["status"], ["browser", "browser get_text"]),
        ({"Bash(co browser get_text *)": False}, [], ["browser -t a get_text", "browser batch get_text"]),
    ],
)
def test_own_cli(project, permissions, allowed, refused):
    project.configure(permissions)
    assert [command for command in allowed + refused if project.allows(f"co {command}")] == allowed


def test_an_alias_in_a_deny_entry_binds_the_verb(project):
    project.configure({"Bash(co browser screenshot *)": False})
    assert not project.allows("co browser take_screenshot")


def test_approval_does_not_reach_steps_that_nobody_saw(project):
    permit = project.check("co browser eval 1; co browser batch --stdin", approved=True)
    assert permit.check_own(["co", "browser", "eval", "1"]) is None
    assert permit.check_own(["co", "browser", "get_text"]) is None
    assert "closed to remote callers" in permit.check_own(["co", "browser", "eval", "2"]).message


def test_the_in_process_browsers_tools_point_to_the_command(project):
    refusal = check(Call("take_screenshot", {}, ALICE), project.gate.policy())
    assert "co browser take_screenshot" in refusal.message
    project.configure({"take_screenshot": True})
    assert project.allows_tool("take_screenshot")


@pytest.mark.parametrize("name", ["extract_data", "download"])
def test_an_own_tool_with_a_browser_verbs_name_is_advised_as_any_other(project, name):
    project.restart([name])
    message = check(Call(name, {}, ALICE), project.gate.policy()).message
    assert f"co allow {name} --for" in message and "browser" not in message


def test_a_grant_keeps_text_that_is_not_unicode_and_a_damaged_one_names_its_field(project):
    root, line = str(project.root), "touch caf\udce9"
    grant(root, Call("bash", {"command": line}, ALICE), by="\udcff")
    assert [(each.args, each.by) for each in read_grants(root)] == [({"command": line}, "\udcff")]
    path = project.root / ".co/grants.json"
    path.write_text(path.read_text().replace('"time": "', '"time": null, "was": "'))
    with pytest.raises(UserError, match=r"grants\.json is damaged \(0: time: "):
        read_grants(root)


def test_the_refusal_of_a_shell_names_the_entry_that_gives_one(project):
    guest, admin = (project.check(LOGIN_SHELL, caller).message for caller in (ALICE, ADMIN))
    assert guest.endswith("co allow bash --sandbox --for alice") and "PATH" not in guest
    assert admin.endswith("co allow bash --for erin")
