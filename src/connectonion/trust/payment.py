"""Ask a payment provider, never the caller, what was paid. Stripe Checkout is the provider that ships."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol
from urllib.parse import urlsplit

from connectonion.config.settings import Payment
from connectonion.core.errors import UserError, missing_extra

_NO_LINK = (
    "payment has no `link`, so only a Checkout Session whose metadata has this host's address under co_host admits "
    "its buyer. For a Payment Link, put it in host.yaml: onboard: {payment: {link: ...}}"
)
_SEARCH_SECONDS = 30 * 86400
_SEARCH_SESSIONS = 1000
# Stripe counts in hundredths of a unit, but for these currencies.
_DECIMALS = {
    **dict.fromkeys(("bif", "clp", "djf", "gnf", "jpy", "kmf", "krw", "mga"), 0),
    **dict.fromkeys(("pyg", "rwf", "vnd", "vuv", "xaf", "xof", "xpf"), 0),
    **dict.fromkeys(("bhd", "jod", "kwd", "omr", "tnd"), 3),
}


class PaymentVerifier(Protocol):
    """A payment provider, as `host(payment_verifier=)` takes it."""

    def payments(self, caller: str, price: Payment, receipt: str | None) -> Iterable[str]:
        """Lasting ids of settled payments of at least `price`, made for the address `caller`.

        `receipt` is the caller's unchecked hint about where to look. The host keeps track of which ids are spent.
        May block; raises if the provider cannot be asked.
        """


class StripeCheckout:
    """Checks payments with Stripe: each is a paid Checkout Session with the caller as its `client_reference_id`."""

    def __init__(self, api_key: str, host_address: str, *, api_base: str | None = None) -> None:
        try:
            import stripe
        except ImportError:
            raise missing_extra("stripe", "Onboarding by payment") from None
        stripe.enable_telemetry = False
        client = stripe.StripeClient(
            api_key,
            base_addresses={"api": api_base} if api_base else {},
            http_client=stripe.RequestsClient(timeout=10),
            max_network_retries=1,
        )
        self._api = client.v1
        self._sessions = client.v1.checkout.sessions
        self._host_address = host_address
        self._is_test_mode = "_test_" in api_key

    def warnings(self, price: Payment) -> Iterator[str]:
        """The ways in which a stranger could get in for nothing, or pay and not get in."""
        if self._is_test_mode:
            yield "the Stripe key is a test key, so anyone can get in with a test card, for nothing"
        if not price.link:
            yield _NO_LINK

    def payments(self, caller: str, price: Payment, receipt: str | None) -> Iterator[str]:
        import stripe

        try:
            for session_id in [receipt] if receipt else self._search(caller):
                session = self._fetch(session_id)
                if session and self._pays(session, caller, price) and self._is_for_this_host(session, price):
                    yield session["id"]
        except stripe.StripeError as error:  # its own text can quote part of the key
            raise UserError(f"Stripe could not be asked ({type(error).__name__})") from None

    def _search(self, caller: str) -> Iterator[str]:
        """The ids of a caller's recent sessions. Stripe cannot filter by `client_reference_id`, so this does."""
        since = int(time.time()) - _SEARCH_SECONDS
        listing = self._sessions.list({"status": "complete", "created": {"gte": since}, "limit": 100})
        for session in islice(listing.auto_paging_iter(), _SEARCH_SESSIONS):
            if (session.client_reference_id or "").lower() == caller:
                yield session.id

    def _fetch(self, session_id: str) -> dict[str, Any] | None:
        import stripe

        if not re.fullmatch("cs_[A-Za-z0-9_]{1,250}", session_id):
            return None
        try:
            return self._sessions.retrieve(session_id, {"expand": ["payment_intent.latest_charge"]}).to_dict()
        except stripe.InvalidRequestError as error:
            if error.http_status == 404:
                return None
            raise

    def _pays(self, session: dict[str, Any], caller: str, price: Payment) -> bool:
        currency = price.currency.lower()
        if (session.get("client_reference_id") or "").lower() != caller:
            return False
        if session.get("payment_status") != "paid" or session.get("currency") != currency:
            return False
        charges = self._charges(session)  # a session stays "paid" after a refund or a dispute
        kept = (session.get("amount_total") or 0) - sum(charge.get("amount_refunded", 0) for charge in charges)
        is_disputed = any(charge.get("disputed") for charge in charges)
        return bool(kept >= math.ceil(price.amount * 10 ** _DECIMALS.get(currency, 2)) and not is_disputed)

    def _charges(self, session: dict[str, Any]) -> list[dict[str, Any]]:
        """A session's charges. A subscription's are on its first invoice, as its session has no PaymentIntent."""
        intents = [session.get("payment_intent")]
        if not intents[0] and session.get("invoice"):
            expand = ["data.payment.payment_intent.latest_charge"]
            paid = self._api.invoice_payments.list({"invoice": session["invoice"], "status": "paid", "expand": expand})
            intents = [item.to_dict()["payment"].get("payment_intent") for item in paid.auto_paging_iter()]
        return [intent["latest_charge"] for intent in intents if intent and intent.get("latest_charge")]

    def _is_for_this_host(self, session: dict[str, Any], price: Payment) -> bool:
        """Whether a session was made for this host. A buyer can put its address on any Payment Link of the account."""
        if named := (session.get("metadata") or {}).get("co_host"):
            return bool(named.strip().lower() == self._host_address)
        if not price.link or not session.get("payment_link"):
            return False
        used, wanted = urlsplit(self._api.payment_links.retrieve(session["payment_link"]).url), urlsplit(price.link)
        return (used.hostname, used.path.rstrip("/")) == (wanted.hostname, wanted.path.rstrip("/"))


def from_environment(host_address: str) -> StripeCheckout | None:
    """The Stripe verifier, if the environment has a key for it."""
    key = os.environ.get("STRIPE_API_KEY", "").strip() or os.environ.get("STRIPE_SECRET_KEY", "").strip()
    return StripeCheckout(key, host_address, api_base=os.environ.get("STRIPE_API_BASE")) if key else None
