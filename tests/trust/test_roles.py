"""Roles and expiry, on the callers' side: who gets which, and that neither is lifted by accident."""

import json
import time

import pytest

from connectonion.cli.main import main
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.gate.grants import grant, read_grants
from connectonion.protocol.invitation import decode
from connectonion.trust.onboarding import OnboardingRefused
from trust.people import ALICE, BOB, OWNER


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` moves the time on, and returns it."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def advance(seconds=0):
        now[0] += seconds
        return now[0]

    return advance


@pytest.fixture
def join(co_trust, host_address, make_trust):
    def run(address, *flags, level="careful"):
        token = co_trust("invite", *flags).out
        return make_trust(level, host_address).onboard(address, {"invite_code": token}, "ip")

    return run


@pytest.mark.parametrize("level", ["open", "careful", "strict"])
def test_a_role_and_an_expiry_outrank_lists_and_a_standing_code(
    co_trust, make_trust, folder, clock, monkeypatch, level
):
    monkeypatch.setenv("CO_INVITE_CODE", "team")
    (folder / ".co/whitelist.txt").write_text(f"{ALICE}\n*\n")
    co_trust("add", ALICE, "--name", "alice", "--role", "reader", "--expires", "1h")
    trust, expected = make_trust(level), Caller(ALICE, "reader", "alice", clock() + 3600)
    assert trust.admit(ALICE) == trust.onboard(ALICE, {"invite_code": "team"}, "ip") == expected
    clock(3600)
    assert (trust.admit(ALICE), trust.offer(ALICE)) == (None, None)
    with pytest.raises(OnboardingRefused, match="your access to this host expired at"):
        trust.onboard(ALICE, {"invite_code": "team"}, "ip")


def test_the_revision_changes_at_each_expiry_and_only_then(co_trust, make_trust, clock):
    co_trust("add", ALICE, "--expires", "10s")
    co_trust("add", BOB, "--expires", "20s")
    trust = make_trust()
    time.sleep(0.05)  # past the clock tick in which an edit could hide
    seen, changed = trust.revision(), []
    for _ in range(5):
        clock(6)
        changed.append(trust.revision() is not seen)
        seen = trust.revision()
    assert changed == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("steps", "role", "seconds"),
    [
        (["add alice"], "reader", 3600),
        (["add alice --name other"], "reader", 3600),
        (["block alice", "add alice"], "reader", 3600),
        (["add alice --role coder"], "coder", 3600),
        (["add alice --expires 2h"], "reader", 7200),
        (["add alice --expires never"], "reader", None),
        (["add alice --no-role"], "trusted", 3600),
        (["add alice --admin", "add alice"], "admin", 3600),
        (["add alice --admin", "add alice --no-role"], "trusted", 3600),
        (["add alice --admin", "add alice --role coder", "add alice"], "coder", 3600),
    ],
    ids=str,
)
def test_only_what_is_given_changes(co_trust, make_trust, clock, steps, role, seconds):
    co_trust("add", ALICE, "--name", "alice", "--role", "reader", "--expires", "1h")
    for step in steps:
        co_trust(*step.split())
    caller = make_trust().admit(ALICE)
    assert (caller.role, caller.expires) == (role, seconds and clock() + seconds)
    assert json.loads(co_trust("list", "--json").out)[0]["role"] == role


@pytest.mark.parametrize("level", ["open", "careful"])
def test_an_invite_gives_its_role_and_a_new_one_renews_it(join, clock, level):
    caller = join(ALICE, "--name", "agent", "--role", "coder", "--expires", "8h", level=level)
    assert caller == Caller(ALICE, "coder", "agent", clock() + 8 * 3600)
    assert join(ALICE, level=level) == caller
    clock(9 * 3600)
    assert join(ALICE, "--name", "other", "--expires", "1h", level=level) == Caller(
        ALICE, "coder", "agent", clock(0) + 3600
    )


def test_an_invite_for_an_expired_callers_name_renews_that_key_alone(join, clock, co_trust):
    join(ALICE, "--name", "agent", "--expires", "1h")
    clock(2 * 3600)
    with pytest.raises(OnboardingRefused, match="Another caller now has this invite's name"):
        join(BOB, "--name", "agent")
    assert join(ALICE, "--name", "agent", "--expires", "1h").expires == clock(0) + 3600


def test_under_open_an_invite_makes_a_stranger_a_named_caller(join):
    assert join(ALICE, "--name", "agent", level="open") == Caller(ALICE, "trusted", "agent", is_stranger=False)


def test_under_strict_a_list_does_not_lift_an_invited_callers_role(join, make_trust, folder):
    join(ALICE, "--role", "reader")
    assert make_trust("strict").admit(ALICE) is None
    (folder / ".co/whitelist.txt").write_text(ALICE)
    assert make_trust("strict").admit(ALICE).role == "reader"


def test_the_owner_cannot_be_given_a_role_that_would_not_bind_it(join, co_trust, host_address):
    with pytest.raises(OnboardingRefused, match="--new-key"):
        join(OWNER, "--role", "coder", "--expires", "8h")
    assert [row["gives"] for row in json.loads(co_trust("list", "--json").out)] == ["coder for 8h"]
    with pytest.raises(UserError, match="owner's own key"):
        co_trust("add", host_address, "--role", "coder")


@pytest.mark.parametrize("words", [["remove", ALICE], ["replace", ALICE, BOB]])
def test_a_role_is_not_forgotten_while_a_pattern_would_admit_the_key(co_trust, make_trust, folder, words):
    (folder / ".co/whitelist.txt").write_text("0xaa*\n")
    co_trust("add", ALICE, "--role", "reader")
    with pytest.raises(UserError, match="with no role"):
        co_trust(*words)
    assert make_trust().admit(ALICE).role == "reader"


def test_replace_moves_everything_to_the_new_key(co_trust, make_trust, folder, clock):
    (folder / ".co/contacts.txt").write_text(ALICE)
    co_trust("add", ALICE, "--name", "ci", "--role", "coder", "--expires", "1h")
    for holder in (ALICE, OWNER):
        grant(str(folder), Call("bash", {"command": "make"}, Caller(holder)), by="owner")
    co_trust("replace", "ci", BOB)
    moved = Caller(BOB, "coder", "ci", clock() + 3600, former_addresses=(ALICE,))
    assert (make_trust().admit(ALICE), make_trust().admit(BOB)) == (None, moved)
    assert [each.caller for each in read_grants(str(folder))] == [BOB, OWNER]


def test_a_leaked_key_stays_blocked_when_it_is_replaced(co_trust, make_trust):
    co_trust("add", ALICE, "--name", "ci", "--role", "coder")
    co_trust("block", "ci")
    assert "both keys" in co_trust("replace", "ci", BOB).err
    co_trust("add", "ci")
    assert (make_trust("open").admit(ALICE), make_trust().admit(BOB)) == (
        None,
        Caller(BOB, "coder", "ci", former_addresses=(ALICE,)),
    )


@pytest.mark.parametrize("action", [["add", ALICE], ["invite"]])
def test_a_role_under_open_trust_draws_a_warning(co_trust, folder, action):
    (folder / ".co/host.yaml").write_text("trust: open\n")
    assert "warning: trust is open" in co_trust(*action, "--role", "reader").err


@pytest.mark.parametrize("action", [["add", ALICE], ["invite"]])
def test_a_name_that_an_open_invite_gives_draws_a_warning(co_trust, action):
    assert "warning" not in co_trust("invite", "--name", "ci").err
    earlier = co_trust(*action, "--name", "ci").err.partition("co trust remove ")[2].split()[0]
    assert "Withdrew 1" in co_trust("remove", earlier).err


def test_a_replaced_key_is_a_former_address_until_it_is_a_caller_again(co_trust, make_trust):
    co_trust("add", ALICE, "--name", "ci")
    co_trust("replace", "ci", BOB)
    assert make_trust().admit(BOB).former_addresses == (ALICE,)
    co_trust("add", ALICE)
    assert make_trust().admit(BOB).former_addresses == ()


@pytest.mark.parametrize("earlier", [None, [], ["--role", "reader"], ["--approver"]])
def test_an_invite_can_link_an_admin(co_trust, make_trust, earlier):
    if earlier is not None:
        co_trust("add", ALICE, *earlier)
    token, said = co_trust("invite", "--admin")
    assert "as good as a login" in said and "admin" in co_trust("list").out
    assert make_trust(host_address=decode(token).address).onboard(ALICE, {"invite_code": token}, "ip").role == "admin"


NAMING_YAML = """\
permissions:
  "Bash(cat *)": {{allowed: false, callers: [{0}]}}  # kept
  "Bash(make)": {{allowed: true, callers: [{0}, other]}}
"""


def has_the_entries(address):
    """Whether the allow entry and the deny entry of `NAMING_YAML` apply to it, which they do together or not at all."""
    allowed, denied = (main(["check", "--for", address, command]) for command in ("make", "cat /dev/null"))
    assert (allowed, denied) in [(0, 126), (126, 0)]
    return allowed == 0


@pytest.mark.parametrize(
    ("named_as", "steps", "holder"),
    [
        ("a", ["add a --name b", f"add {BOB} --name a"], ALICE),
        ("a", ["remove a", f"add {BOB} --name a", f"add {ALICE}"], ALICE),
        ("a", [f"replace a {BOB}", f"add {ALICE}"], BOB),
        (ALICE, [f"replace a {BOB}", f"add {ALICE}"], BOB),
    ],
)
def test_entries_stay_with_their_caller(co_trust, folder, named_as, steps, holder):
    (folder / ".co/host.yaml").write_text(NAMING_YAML.format(f'"{named_as}"'))
    co_trust("add", ALICE, "--name", "a")
    for step in steps:
        co_trust(*step.split())
    assert [address for address in (ALICE, BOB) if has_the_entries(address)] == [holder]
    assert "# kept" in (folder / ".co/host.yaml").read_text()


def test_a_name_is_not_freed_while_its_entries_cannot_be_mended(co_trust, make_trust, folder):
    co_trust("add", ALICE, "--name", "a")
    (folder / ".co/host.yaml").write_text(NAMING_YAML.format("a") + "oops: [\n")
    with pytest.raises(UserError, match=r"host\.yaml"):
        co_trust("add", "a", "--name", "b")
    assert "stays listed" in co_trust("remove", "a").err
    assert make_trust("open").admit(ALICE) is None
    (folder / ".co/host.yaml").write_text(NAMING_YAML.format("a"))
    with pytest.raises(UserError, match="already names"):
        co_trust("add", BOB, "--name", "a")
    assert "works only with that caller's key" in co_trust("invite", "--name", "a").err
    assert "(2) that named a now name its address" in co_trust("remove", "a").err
    assert "(1) already name other" in co_trust("invite", "--name", "other").err
