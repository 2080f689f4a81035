"""Payments, through Stripe's own SDK against a stand-in on loopback."""

import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from connectonion.config.settings import Payment
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.trust import manage, onboarding
from connectonion.trust.admission import Offer
from connectonion.trust.onboarding import OnboardingRefused
from support.stripe_standin import StripeStandIn
from trust.people import ALICE, BOB, HOST, stranger

PRICE = Payment(Decimal("19.99"), link="https://pay.example/abc?locale=en")


@pytest.fixture
def stripe(monkeypatch):
    with StripeStandIn() as standin:
        for name, value in standin.environment.items():
            monkeypatch.setenv(name, value)
        yield standin


@pytest.fixture
def trust(make_trust, stripe):
    return make_trust(payment=PRICE)


def refusal(trust, payment, address=ALICE):
    with pytest.raises(OnboardingRefused) as refused:
        trust.onboard(address, {"payment": payment}, "ip")
    assert trust.admit(address) is None
    return str(refused.value)


def test_the_offer_ties_the_link_to_the_caller(trust):
    assert trust.offer(ALICE) == Offer(("payment",), 19.99, f"{PRICE.link}&client_reference_id={ALICE}")


@pytest.mark.parametrize("claim", [19.99, "19.99", "receipt"])
def test_a_payment_admits_once_even_after_removal(trust, make_trust, stripe, folder, claim):
    session = stripe.pay(ALICE, 1999, metadata={"co_host": HOST})
    claim = session if claim == "receipt" else claim
    assert trust.onboard(ALICE, {"payment": claim}, "ip") == Caller(ALICE, "paid")
    assert make_trust().admit(ALICE) == Caller(ALICE, "paid")
    manage.remove(str(folder), ALICE, [])
    assert "No unused payment of 19.99 USD" in refusal(make_trust(payment=PRICE), claim)
    stripe.pay(ALICE, 1999)
    assert trust.onboard(ALICE, {"payment": 19.99}, "ip").role == "paid"


@pytest.mark.parametrize(
    "flaw",
    [
        {"amount_total": 1998},
        {"amount_total": None},
        {"currency": "mxn"},
        {"client_reference_id": BOB},
        {"client_reference_id": None},
        {"payment_status": "unpaid"},
        {"payment_status": "no_payment_required"},
        {"metadata": {"co_host": BOB}},
        {"payment_link": "plink_mugs"},
        {"payment_link": None},
        {"mode": "subscription", "refunded": 1999},
        {"mode": "subscription", "disputed": True},
        {"refunded": 1},
        {"disputed": True},
    ],
    ids=str,
)
def test_only_the_right_payment_counts(trust, stripe, flaw):
    session = stripe.pay(ALICE, 1999, **flaw)
    assert "No unused payment" in refusal(trust, session)
    assert "No unused payment" in refusal(trust, 19.99)


@pytest.mark.parametrize(
    "fields", [{}, {"mode": "subscription"}, {"payment_link": "plink_mugs", "metadata": {"co_host": HOST}}], ids=str
)
def test_the_hosts_link_or_its_address_shows_what_was_paid_for(trust, stripe, fields):
    assert trust.onboard(ALICE, {"payment": stripe.pay(ALICE, 1999, **fields)}, "ip").role == "paid"


def test_with_no_link_only_a_purchase_that_names_the_host_admits(make_trust, stripe):
    trust = make_trust(payment=Payment(Decimal(5)))
    assert "no `link`" in trust.warnings[-1]
    for link in ("plink_mugs", None):
        assert "No unused payment" in refusal(trust, stripe.pay(ALICE, 500, payment_link=link))
    assert trust.onboard(ALICE, {"payment": stripe.pay(ALICE, 500, metadata={"co_host": HOST})}, "ip").role == "paid"


@pytest.mark.parametrize(("key", "count"), [("sk_test_x", 1), ("rk_test_x", 1), ("rk_live_x", 0)])
def test_a_test_key_draws_a_warning(make_trust, stripe, monkeypatch, key, count):
    monkeypatch.setenv("STRIPE_API_KEY", key)
    assert ["test card" in warning for warning in make_trust(payment=PRICE).warnings] == [True] * count


@pytest.mark.parametrize(
    "claim", [1e9, True, {"paid": True}, "cs_test_unknown", "cs_x/../../charges", "\ud800"], ids=ascii
)
def test_a_claim_counts_for_nothing(trust, stripe, claim):
    assert "No unused payment" in refusal(trust, claim)
    assert {path for path, _ in stripe.requests} <= {"/v1/checkout/sessions", "/v1/checkout/sessions/cs_test_unknown"}


@pytest.mark.parametrize(("currency", "units"), [("jpy", 5), ("EUR", 500), ("kwd", 5000)])
def test_amounts_are_in_each_currencys_smallest_unit(make_trust, stripe, currency, units):
    trust = make_trust(payment=Payment(Decimal(5), currency, PRICE.link))
    refusal(trust, stripe.pay(ALICE, units - 1, currency=currency.lower()))
    assert trust.onboard(ALICE, {"payment": stripe.pay(ALICE, units, currency=currency.lower())}, "ip")


def test_a_payment_is_found_past_the_first_page_and_no_telemetry_is_sent(trust, stripe):
    stripe.pay(ALICE, 1999)
    for number in range(120):
        stripe.pay(stranger(number), 1999)
    assert trust.onboard(ALICE, {"payment": 19.99}, "ip").role == "paid"
    assert len(stripe.requests) == 4
    assert not [headers for _, headers in stripe.requests if "telemetry" in str(headers).lower()]


def test_an_outage_spends_nothing(trust, stripe):
    session, stripe.outage = stripe.pay(ALICE, 1999), True
    assert "could not be checked" in refusal(trust, session)
    stripe.outage = False
    assert trust.onboard(ALICE, {"payment": session}, "ip")


def test_a_wrong_key_is_shown_to_nobody(make_trust, stripe, monkeypatch, caplog):
    monkeypatch.delenv("STRIPE_API_KEY")
    monkeypatch.setenv("STRIPE_SECRET_KEY", "sk_test_mistyped")
    message = refusal(make_trust(payment=PRICE), 19.99)
    assert "AuthenticationError" in caplog.text
    assert "mistyped" not in message + caplog.text


def test_strangers_cannot_drain_the_quota_at_the_provider(trust, stripe):
    messages = [refusal(trust, 19.99, stranger(number)) for number in range(onboarding.PER_SOURCE + 5)]
    assert "Too many attempts" in messages[-1]
    assert len(stripe.requests) == onboarding.PER_SOURCE


def test_an_invite_raises_a_payer_to_trusted(trust, stripe, folder):
    trust.onboard(ALICE, {"payment": stripe.pay(ALICE, 1999)}, "ip")
    code = manage.invite(str(folder), name=None, seconds=60)
    assert trust.onboard(ALICE, {"invite_code": code}, "ip").role == "trusted"


def test_co_payment_sets_the_price(make_trust, stripe, monkeypatch):
    monkeypatch.setenv("CO_PAYMENT", "10")
    assert make_trust().offer() == Offer(("payment",), 10.0)
    assert make_trust("strict").offer() is None


def test_a_payment_that_cannot_be_checked_is_not_offered(make_trust):
    trust = make_trust(payment=PRICE)
    assert trust.offer() is None
    assert "STRIPE_API_KEY" in trust.warnings[0]
    assert refusal(trust, 19.99) == "This host takes no payment"


def test_the_missing_extra_is_named(make_trust, stripe, monkeypatch):
    monkeypatch.setitem(sys.modules, "stripe", None)
    with pytest.raises(UserError, match=r"connectonion-exec\[stripe\]"):
        make_trust(payment=PRICE)


def test_of_many_racing_with_one_voucher_one_wins(make_trust):
    class Vouchers:
        def payments(self, caller, price, receipt):
            return [receipt]

    def redeem(number):
        try:
            return trust.onboard(stranger(number), {"payment": "voucher-1"}, "ip").role
        except OnboardingRefused:
            return "refused"

    trust = make_trust(payment=PRICE, verifier=Vouchers())
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(redeem, range(8))) == ["paid"] + ["refused"] * 7


def test_a_block_made_while_the_provider_answers_stands(make_trust, folder):
    class Slow:
        def payments(self, caller, price, receipt):
            manage.block(str(folder), caller)
            return ["payment-1"]

    assert "blocked" in refusal(make_trust(payment=PRICE, verifier=Slow()), 19.99)
