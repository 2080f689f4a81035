import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.trust import manage
from connectonion.trust.admission import Offer
from connectonion.trust.lists import ListFile
from connectonion.trust.onboarding import OnboardingRefused
from trust.people import ALICE, BOB, HOST, OWNER

LEVELS = ["open", "careful", "strict"]
TYPED = ["  {} ", "{} # spam", "{}, *bbb*", "eve {}", "- {}", "* {}", '"{}"', "[{}];", f"{HOST},{{}}", "eve\t{}"]


def add(folder, address, name=None, approver=False):
    manage.add(str(folder), address, [], name=name, approver=approver)


@pytest.mark.parametrize("level", LEVELS)
def test_owners_and_added_callers_get_in_at_every_level(make_trust, folder, level):
    trust = make_trust(level)
    add(folder, ALICE, "alice", approver=True)
    assert trust.admit(HOST) == Caller(HOST, "owner")
    assert trust.admit(OWNER) == Caller(OWNER, "owner")
    assert trust.admit(ALICE) == Caller(ALICE, "approver", "alice")
    assert trust.admit(BOB) == (Caller(BOB, is_stranger=True) if level == "open" else None)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("address", [ALICE, OWNER])
def test_a_block_wins_at_once(make_trust, folder, level, address):
    add(folder, address)
    trust = make_trust(level, whitelist=[address])
    assert trust.admit(address)
    manage.block(str(folder), address)
    assert trust.admit(address) is None
    assert trust.refusal(address).startswith("forbidden: this address is blocked")


def test_a_refusal_says_how_to_get_in(make_trust):
    refusal = make_trust().refusal(BOB)
    assert refusal.startswith("forbidden: ")
    assert refusal.endswith(f"co trust add {BOB}")


def test_strict_drops_those_who_onboarded(make_trust, folder):
    make_trust().onboard(ALICE, {"invite_code": manage.invite(str(folder), name=None, seconds=60)}, "ip")
    code = manage.invite(str(folder), name=None, seconds=60)
    strict = make_trust("strict")
    assert strict.admit(ALICE) is None
    assert strict.offer(BOB) is None
    with pytest.raises(OnboardingRefused, match="forbidden"):
        strict.onboard(BOB, {"invite_code": code}, "ip")


@pytest.mark.parametrize(("file", "under_strict"), [("whitelist", True), ("admins", True), ("contacts", False)])
def test_upstreams_lists_are_followed_live(make_trust, folder, file, under_strict):
    careful, strict = make_trust(), make_trust("strict")
    path = folder / ".co" / f"{file}.txt"
    assert careful.admit(ALICE) is None
    path.write_text(f"{ALICE}\n")
    assert careful.admit(ALICE) == Caller(ALICE, "trusted")
    assert bool(strict.admit(ALICE)) == under_strict
    path.write_text(f"{BOB}\n")
    assert careful.admit(ALICE) is None
    path.unlink()
    assert careful.admit(BOB) is None


@pytest.mark.parametrize("file", ["whitelist", "admins", "contacts"])
def test_lists_in_the_home_folder_only_block(make_trust, private_home, file):
    (path := private_home / f".co/{file}.txt").write_text(ALICE)
    (private_home / ".co/blocklist.txt").write_text(BOB)
    trust = make_trust()
    assert (trust.admit(ALICE), make_trust("open").admit(BOB)) == (None, None)
    assert [f"{path} admits nobody" in warning for warning in trust.warnings] == [True]
    named = make_trust(whitelist=path)
    assert (bool(named.admit(ALICE)), named.warnings) == (True, [])


def test_a_latin_1_comment_harms_nothing(make_trust, co_trust, folder):
    (path := folder / ".co/blocklist.txt").write_bytes(f"{ALICE} # Jürgen\n{BOB} # Zoë\n".encode("latin-1"))
    trust = make_trust("open")
    assert (trust.admit(ALICE), bool(trust.admit(OWNER))) == (None, True)
    co_trust("add", BOB)
    assert path.read_bytes() == f"{ALICE} # Jürgen\n".encode("latin-1")


@pytest.mark.parametrize("file", ["trust.json", "whitelist.txt"])
def test_a_slow_save_stops_new_calls_and_no_running_one(make_trust, folder, monkeypatch, file):
    path = folder / ".co" / file
    add(folder, ALICE) if file == "trust.json" else path.write_text(ALICE)
    trust, content = make_trust(), path.read_bytes()
    alice = trust.admit(ALICE, "10.0.0.1")
    path.unlink()
    assert (trust.admit(ALICE), trust.readmit(alice).source, bool(trust.admit(OWNER))) == (None, "10.0.0.1", True)
    assert "Try again" in trust.refusal(ALICE)
    with path.open("wb") as half_written:
        assert (trust.admit(ALICE), trust.readmit(alice)) == (None, alice)
        half_written.write(content)
    assert trust.admit(ALICE) == alice
    path.unlink()
    assert trust.readmit(alice)
    later = time.time() + 5
    monkeypatch.setattr(time, "time", lambda: later)
    assert trust.readmit(alice) is None, "by now it was deleted, and not being saved"


def test_a_block_holds_while_its_list_is_saved_and_while_another_is_damaged(make_trust, folder):
    (path := folder / ".co/blocklist.txt").write_text(BOB)
    trust = make_trust("open")
    alice = trust.admit(ALICE)
    path.unlink()
    assert trust.admit(BOB) is None
    path.write_bytes(b"\xff\xfe\x00")
    assert (trust.readmit(alice), trust.problem()) == (alice, "the host cannot read its lists of callers")
    manage.block(str(folder), ALICE)
    assert trust.readmit(alice) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", [*(form.format(ALICE) for form in TYPED), ALICE.upper(), "0xAA*", "*aa", "eve: 0xaa*"])
def test_a_blocklist_as_people_type_it(make_trust, folder, encoding, line):
    (folder / ".co/blocklist.txt").write_bytes(f"{line}\r\n\r\n# {BOB}\r\n* not a pattern".encode(encoding))
    trust = make_trust("open")
    assert trust.admit(ALICE) is None
    assert trust.admit(BOB)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("blocklist", ALICE[:-1]),
        ("blocklist", f"{ALICE}a"),
        ("blocklist", ALICE[2:]),
        ("blocklist", f"{BOB} 0xaaaa...aaaa"),
        ("blocklist", "\0\0"),
        ("whitelist", f"alice {ALICE}"),
        ("whitelist", f"{BOB} {ALICE}"),
    ],
)
def test_a_line_that_has_no_effect_is_reported(make_trust, co_trust, folder, caplog, file, line):
    running = make_trust()
    (folder / f".co/{file}.txt").write_text(f"# list\n{line}\n")
    assert running.admit(ALICE) is None
    [at_start] = make_trust().warnings
    for said in (at_start, caplog.text, co_trust("list").err):
        assert said.count(f"{file}.txt, line 2: ") == 1


def test_lifting_a_block_keeps_the_others_on_its_line(make_trust, co_trust, folder):
    (folder / ".co/blocklist.txt").write_text(f"{ALICE.upper()}, {BOB}\n")
    co_trust("add", ALICE)
    assert (bool(make_trust("open").admit(ALICE)), make_trust("open").admit(BOB)) == (True, None)


@pytest.mark.fuzz
@settings(derandomize=True, deadline=None, database=None, max_examples=100 * int(os.environ.get("FUZZ_SCALE", 1)))
@given(st.text(st.characters(codec="utf-8", exclude_characters="#\0")), st.text(st.characters(codec="utf-8")))
def test_an_address_in_a_blocklist_is_blocked_or_reported(tmp_path_factory, before, after):
    path = tmp_path_factory.getbasetemp() / "blocklist.txt"
    path.write_text(f"{before}{ALICE}{after}")
    listed = ListFile("blocked", str(path)).read()
    assert listed.holds(ALICE) or listed.warnings


def test_patterns_admit_only_under_careful_and_never_as_admins(make_trust, folder):
    (folder / ".co/whitelist.txt").write_text("0xaa*\n")
    (folder / ".co/admins.txt").write_text("*\n")
    assert make_trust().admit(ALICE)
    assert make_trust().admit(BOB) is None
    assert make_trust("strict").admit(ALICE) is None


def test_a_pattern_matches_a_whole_address_and_one_that_cannot_draws_a_warning(make_trust, private_home):
    (private_home / ".co/blocklist.txt").write_text("aaaa*\n*bbbb*\n")
    trust = make_trust("open")
    assert trust.admit(ALICE) and trust.admit(BOB) is None
    [warning] = trust.warnings
    assert "line 1: 'aaaa*' blocks nobody" in warning


def test_lists_given_as_values_or_paths(make_trust, folder):
    (folder / "friends").write_text(ALICE)
    for whitelist in ([f" {ALICE.upper()} "], iter([ALICE]), ALICE, "friends", folder / "friends"):
        trust = make_trust("strict", whitelist=whitelist)
        assert (bool(trust.admit(ALICE)), bool(trust.admit(BOB))) == (True, False)
    trust = make_trust("open", blacklist="friends")
    assert trust.admit(ALICE) is None
    (folder / "friends").unlink()
    assert trust.admit(ALICE) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "carefull"}, "open, careful, strict"),
        ({"level": ""}, "open, careful, strict"),
        ({"level": object()}, "open, careful, strict"),
        ({"blacklist": [ALICE[:-1]]}, "not an address"),
        ({"blacklist": "missing.txt"}, "cannot read"),
        ({"level": "Trust nice people.\nNobody else."}, "has no rules"),
        ({"level": "---\nallow: [friends]\n---\n"}, "unknown rule 'friends'"),
        ({"level": "---\ndefault: maybe\n---\n"}, "allow, deny or ask"),
        ({"level": "---\nonboard: {invite_code: true}\n---\n"}, "the code itself"),
        ({"level": "---\nonboard: {payment: NaN}\n---\n"}, "an amount"),
        ({"level": "---\nonboard: {payment: -1}\n---\n"}, "an amount"),
        ({"level": "---\ndefault: deny\n\tallow: []\n---\n"}, "line 3"),
    ],
)
def test_a_bad_setting_stops_the_host(make_trust, options, message):
    with pytest.raises(UserError, match=message):
        make_trust(**options)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("trust.json", b""),
        ("trust.json", b'{"version": 3}'),
        ("trust.json", b'{"version": 1, "callers": []}'),
        ("trust.json", b'{"version": 1, "callers": {"%s": {"role": "owner"}}}' % ALICE.encode()),
        ("trust.json", b'{"version": 1, "invites": {"x": {"name": null, "expires": NaN}}}'),
        ("trust.json", b'{"version": 2, "invites": {"x": {"name": null, "expires": 1, "named_role": "owner"}}}'),
        ("blocklist.txt", b"\xff\xfe\x00"),
    ],
)
def test_a_damaged_file_admits_nobody_until_it_is_mended(make_trust, folder, file, content):
    trust = make_trust("open")
    (folder / ".co" / file).write_bytes(content)
    assert trust.admit(ALICE) is None
    assert "co trust list" in trust.refusal(ALICE)
    with pytest.raises(UserError, match=file):
        make_trust("open")
    (folder / ".co" / file).unlink()
    assert trust.admit(ALICE)


def test_a_settled_roster_costs_three_stats(make_trust, folder, monkeypatch):
    add(folder, ALICE)
    trust = make_trust()
    time.sleep(0.05)  # past the clock tick in which an edit could hide
    trust.admit(ALICE)
    looked_at, real_stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path: looked_at.append(path) or real_stat(path))
        patch.setattr("builtins.open", None)
        caller = trust.admit(ALICE)
    assert caller
    assert len(looked_at) == 3


def test_a_policy_file(make_trust, folder, monkeypatch):
    monkeypatch.setenv("TEAM_CODE", "from-env")
    monkeypatch.setenv("CO_INVITE_CODE", "not-named-by-the-policy")
    (folder / "policy.md").write_text(
        "---\r\nallow: [whitelisted, contact]\r\ndeny: [blocked]\r\n"
        "onboard:\r\n  invite_code: [0123, $TEAM_CODE, $UNSET, null]\r\ndefault: ask\r\n---\r\nBe careful.\r\n"
    )
    (folder / ".co/admins.txt").write_text(BOB)
    trust = make_trust("policy.md")
    assert (trust.level, trust.offer(), trust.admit(BOB)) == ("careful", Offer(("invite_code",)), None)
    for wrong in ("$UNSET", "null", "", "not-named-by-the-policy"):
        with pytest.raises(OnboardingRefused, match="Invalid invite code"):
            trust.onboard(ALICE, {"invite_code": wrong}, "ip")
    assert trust.onboard(ALICE, {"invite_code": "0123"}, "ip").role == "trusted"
    assert trust.onboard(BOB, {"invite_code": "from-env"}, "ip").role == "trusted"


@pytest.mark.parametrize(
    ("text", "level"),
    [
        (" Open ", "open"),
        ("---\ndefault: allow\n---", "open"),
        ("\n  ---\n  allow: [contact]\n  default: deny\n  ---\n", "careful"),
        ("---\nallow: [whitelisted]\ndefault: ask\n---\n", "strict"),
    ],
)
def test_a_policy_amounts_to_a_level(make_trust, text, level):
    assert make_trust(text).level == level
