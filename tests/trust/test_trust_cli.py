import json
import subprocess
import sys

import pytest

from connectonion.config.load import init_project
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.protocol import invitation
from connectonion.state import running
from connectonion.trust.onboarding import OnboardingRefused
from trust.people import ALICE, BOB


def test_add_block_and_remove_by_name(co_trust, make_trust):
    trust = make_trust("strict")
    assert co_trust("add", f" {ALICE.upper()} ", "--name", "alice").out == ""
    assert trust.admit(ALICE) == Caller(ALICE, "trusted", "alice")
    co_trust("block", "alice")
    assert trust.admit(ALICE) is None
    assert co_trust("list").out.splitlines()[1].split()[:3] == ["alice", ALICE, "blocked"]
    co_trust("add", "alice", "--approver")
    assert trust.admit(ALICE) == Caller(ALICE, "approver", "alice")
    co_trust("remove", "alice")
    assert trust.admit(ALICE) is None
    assert json.loads(co_trust("list", "--json").out) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", ALICE[:-1]], "not an address"),
        (["block", "carol"], "neither an address nor"),
        (["remove", "carol"], "neither an address nor"),
        (["remove", BOB], "none of the lists"),
        (["add", BOB, "--name", "alice"], "already names"),
        (["add", BOB, "--name", "a\x1b[2J"], "cannot be a name"),
        (["add", BOB, "--name", ALICE], "cannot be a name"),
        (["invite", "--name", "alice"], "already names"),
        (["add", BOB, "--role", "codr"], "no role 'codr'. Pick one of reader, coder, operator"),
        (["add", BOB, "--role", ""], "no role ''"),
        (["add", BOB, "--role", "coder", "--admin"], "not allowed with"),
        (["add", BOB, "--role", "coder", "--approver"], "not allowed with"),
        (["add", BOB, "--expires", "0"], "not a duration"),
        (["invite", "--role", "admin"], "reserved"),
        (["replace", "alice", ALICE], "already a caller"),
        (["replace", BOB, ALICE], "nothing to move"),
        (["invite", "--ttl", "soon"], "not a duration"),
        (["invite", "--url", "ftp://x"], "not a URL"),
    ],
)
def test_a_mistake_changes_nothing(co_trust, words, message):
    co_trust("add", ALICE, "--name", "alice")
    before = co_trust("list", "--json").out
    with pytest.raises(UserError, match=message):
        co_trust(*words)
    assert co_trust("list", "--json").out == before


def test_remove_takes_a_caller_out_of_every_list(co_trust, make_trust, folder):
    (folder / ".co/host.yaml").write_text("whitelist: friends.txt\n")
    paths = [folder / ".co/contacts.txt", folder / ".co/whitelist.txt", folder / "friends.txt"]
    for path in paths:
        path.write_bytes(f"# team\r\n{ALICE.upper()} # alice\r\n{BOB}\r\n".encode())
    co_trust("add", ALICE)
    assert len(json.loads(co_trust("list", "--json").out)) == 7
    said = co_trust("remove", ALICE).err
    assert make_trust(whitelist="friends.txt").admit(ALICE) is None
    for path in paths:
        assert path.read_bytes() == f"# team\r\n{BOB}\r\n".encode()
        assert str(path) in said


def test_remove_says_why_a_caller_still_gets_in(co_trust, folder, host_address):
    (folder / ".co/whitelist.txt").write_text("0xaa*\n")
    with pytest.raises(UserError, match=r"pattern 0xaa\* in .*whitelist.txt.*co trust block"):
        co_trust("remove", ALICE)
    with pytest.raises(UserError, match="owner's own"):
        co_trust("remove", host_address)
    (folder / ".co/host.yaml").write_text("trust: open\n")
    co_trust("add", BOB)
    assert "still gets in" in co_trust("remove", BOB).err


def test_a_broken_host_yaml_does_not_stop_removing_or_blocking(co_trust, make_trust, folder):
    co_trust("add", ALICE)
    (folder / ".co/host.yaml").write_text("permissions: [\n")
    co_trust("remove", ALICE)
    co_trust("block", BOB)
    assert make_trust().admit(ALICE) is None
    assert make_trust("open").admit(BOB) is None


def test_add_lifts_this_projects_block_but_not_a_wider_one(co_trust, make_trust, folder, private_home):
    (folder / ".co/blocklist.txt").write_text(f"{ALICE}\n")
    co_trust("add", ALICE)
    assert make_trust().admit(ALICE)
    (private_home / ".co/blocklist.txt").write_text(f"{BOB}\n")
    with pytest.raises(UserError, match="all of your hosts"):
        co_trust("add", BOB)
    (folder / ".co/blocklist.txt").write_text("0xbb*\n")
    with pytest.raises(UserError, match="the pattern"):
        co_trust("add", BOB)


def test_invite_prints_one_token_that_onboards(co_trust, make_trust, host_address, monkeypatch):
    monkeypatch.setenv("CO_RELAY", "ws://127.0.0.1:9")
    printed = co_trust("invite", "--name", "alice", "--ttl", "10m")
    [token] = printed.out.split()
    assert f"co join {token}" in printed.err
    assert "gets the whitelist" in printed.err
    found = invitation.decode(token)
    assert (found.address, found.relay, found.name) == (host_address, "ws://127.0.0.1:9", "box")
    assert "ws://127.0.0.1:8123" in found.urls
    assert make_trust(host_address=host_address).onboard(ALICE, {"invite_code": token}, "ip").name == "alice"


@pytest.mark.parametrize(
    ("endpoints", "relay", "flags", "expected"),
    [
        (["ws://192.0.2.1:1/ws"], None, [], (("ws://192.0.2.1:1/ws",), None)),
        ([], "ws://relay.example", [], ((), "ws://relay.example")),
        ([], None, [], (("ws://127.0.0.1:1",), None)),
        (
            [],
            None,
            ["--url", "box.example:2", "--relay", "wss://r.example"],
            (("ws://box.example:2",), "wss://r.example"),
        ),
    ],
)
def test_invite_gives_the_routes_of_the_running_host(co_trust, host_address, endpoints, relay, flags, expected):
    with running.registered(host_address, running.RunningHost(1, "ws://127.0.0.1:1", endpoints, relay, "careful", "")):
        found = invitation.decode(co_trust("invite", *flags).out)
    assert (found.urls, found.relay) == expected


def test_a_strict_host_gives_no_invite(co_trust, folder):
    (folder / ".co/host.yaml").write_text("trust: strict\n")
    with pytest.raises(UserError, match="co trust add"):
        co_trust("invite")


@pytest.mark.parametrize("key", ["id", "name"])
def test_an_invite_can_be_withdrawn(co_trust, make_trust, key):
    code = invitation.decode(co_trust("invite", "--name", "alice").out).code
    [row] = json.loads(co_trust("list", "--json").out)
    co_trust("remove", row[key])
    with pytest.raises(OnboardingRefused, match="Invalid invite code"):
        make_trust().onboard(ALICE, {"invite_code": code}, "ip")


@pytest.mark.parametrize("words", [["trust", "add", "0x" + "ab" * 32], ["approvals"]])
def test_a_verb_that_does_not_ask_the_gate_does_not_load_it(tmp_path, words):
    init_project(str(tmp_path))
    script = "import sys; from connectonion.cli.main import run; assert run() == 0; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, *words], cwd=tmp_path, text=True).split()
    assert not {"connectonion.gate.policy", "connectonion.access.finder", "ruamel.yaml", "asyncio"} & set(loaded)
