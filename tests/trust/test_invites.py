import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.protocol.invitation import Invitation
from connectonion.trust import manage, onboarding
from connectonion.trust.admission import Offer
from connectonion.trust.onboarding import OnboardingRefused
from trust.people import ALICE, BOB, HOST, OWNER, stranger


@pytest.fixture
def invite(folder):
    return lambda name=None, seconds=600: manage.invite(str(folder), name=name, seconds=seconds)


def attempt(trust, address, code, source="ip"):
    try:
        return trust.onboard(address, {"invite_code": code}, source).role
    except OnboardingRefused as refusal:
        return str(refusal).partition(":")[0]


def test_an_invite_admits_one_caller_for_good(make_trust, invite, folder):
    trust = make_trust()
    assert trust.offer(ALICE) is None
    code = invite("alice")
    assert code not in (folder / ".co/trust.json").read_text()
    assert trust.offer(ALICE) == Offer(("invite_code",))
    assert trust.onboard(ALICE, {"invite_code": f" {code}\n"}, "ip") == Caller(ALICE, "trusted", "alice")
    assert attempt(trust, BOB, code) == "Invalid invite code"
    assert trust.offer(BOB) is None
    assert make_trust().admit(ALICE) == Caller(ALICE, "trusted", "alice")


def test_the_whole_token_works_as_a_code_at_its_own_host(make_trust, invite):
    trust, code = make_trust(), invite()
    assert attempt(trust, ALICE, Invitation(BOB, code).encode()) == "Invalid invite code"
    assert attempt(trust, ALICE, Invitation(HOST, code).encode()) == "trusted"


def test_an_invite_expires(make_trust, invite, monkeypatch):
    trust, code, later = make_trust(), invite(seconds=600), time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert trust.offer() is None
    assert attempt(trust, ALICE, code) == "Invalid invite code"


@pytest.mark.parametrize(
    "code", ["OpenOnion", "", None, 7, True, ["x"], {"a": 1}, "\ud800", "co1_", "x" * 60_000], ids=type
)
def test_no_code_is_built_in(make_trust, invite, code):
    invite()
    assert attempt(make_trust(), ALICE, code) == "Invalid invite code"


def test_of_many_racing_for_an_invite_one_wins(make_trust, invite):
    code, hosts = invite(), [make_trust(), make_trust()]
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda n: attempt(hosts[n % 2], stranger(n), code), range(12)))
    assert sorted(results) == ["Invalid invite code"] * 11 + ["trusted"]
    assert sum(bool(hosts[0].admit(stranger(n))) for n in range(12)) == 1


def test_a_blocked_caller_does_not_use_an_invite_up(make_trust, invite, folder):
    trust, code = make_trust(), invite()
    manage.block(str(folder), BOB)
    assert trust.offer(BOB) is None
    assert attempt(trust, BOB, code) == "forbidden"
    assert attempt(trust, ALICE, code) == "trusted"


@pytest.mark.parametrize(
    ("known_as", "admin", "after"),
    [
        ({}, False, ("trusted", "laptop")),
        ({"admin": True}, True, ("admin", "laptop")),
        ({"admin": True}, False, ("admin", None)),
        ("owner", True, ("owner", "laptop")),
        ("owner", False, ("owner", None)),
    ],
)
def test_a_caller_who_already_gets_in_uses_an_invite_up_too(make_trust, folder, known_as, admin, after):
    trust, address = make_trust(), OWNER if known_as == "owner" else ALICE
    if address == ALICE:
        attempt(trust, ALICE, manage.invite(str(folder), seconds=600, **{"name": None} | known_as))
    code = manage.invite(str(folder), name="laptop", seconds=600, admin=admin)
    caller = trust.onboard(address, {"invite_code": code}, "ip")
    assert (caller.role, caller.name) == after
    assert attempt(trust, BOB, code) == "Invalid invite code"


def test_an_invite_stays_open_for_its_name_if_the_key_has_another(make_trust, invite):
    trust, code = make_trust(), invite("bob")
    attempt(trust, ALICE, invite("alice"))
    assert attempt(trust, ALICE, code).startswith("This key already gets in as alice, and the invite is for bob")
    assert trust.onboard(BOB, {"invite_code": code}, "ip").name == "bob"


def test_an_invite_never_takes_a_name_from_its_holder(make_trust, invite, folder):
    code = invite("ci")
    manage.add(str(folder), BOB, [], name="ci", approver=False)
    with pytest.raises(OnboardingRefused, match="Another caller now has this invite's name"):
        make_trust().onboard(ALICE, {"invite_code": code, "name": "ci"}, "ip")
    assert make_trust().admit(ALICE) is None, "with no name, no deny entry for that name would bind it"


def test_an_invite_outlives_a_failure_to_record_its_use(make_trust, invite, monkeypatch):
    def full_disk(*_):
        raise UserError("cannot write: No space left on device")

    trust, code = make_trust(), invite()
    with monkeypatch.context() as patch:
        patch.setattr(store, "write_atomic", full_disk)
        assert "could not record" in attempt(trust, ALICE, code)
    assert trust.admit(ALICE) is None
    assert attempt(trust, ALICE, code) == "trusted"


def test_a_standing_code_admits_any_number(make_trust, monkeypatch):
    monkeypatch.setenv("CO_INVITE_CODE", "team")
    trust, count = make_trust(), onboarding.PER_SOURCE + 1
    assert [attempt(trust, stranger(n), "team") for n in range(count)] == ["trusted"] * count


@pytest.mark.parametrize(
    ("guesser", "limit"),
    [
        (lambda n: (ALICE, f"ip{n}"), onboarding.PER_ADDRESS),
        (lambda n: (stranger(n), "ip"), onboarding.PER_SOURCE),
        (lambda n: (stranger(n), f"ip{n}"), onboarding.IN_ALL),
    ],
    ids=["one address", "one source", "fresh everything"],
)
def test_guesses_are_limited_for_a_while(make_trust, monkeypatch, guesser, limit):
    monkeypatch.setenv("CO_INVITE_CODE", "team")
    trust = make_trust()

    def guess(number, code="wrong"):
        address, source = guesser(number)
        return attempt(trust, address, code, source)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(guess, range(100))).count("Invalid invite code") == limit
    assert guess(100, "team") == "Too many attempts"
    later = time.monotonic() + onboarding.WINDOW_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert guess(100, "team") == "trusted"


def test_guessers_cannot_lock_out_an_invite(make_trust, invite):
    trust, code = make_trust(), invite()
    results = [attempt(trust, stranger(n), "wrong", f"ip{n % 3}") for n in range(100)]
    assert results[-1] == "Too many attempts"
    assert attempt(trust, ALICE, code, "ip0") == "trusted"
