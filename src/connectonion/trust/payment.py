"""Ask a payment provider, never the caller, what was paid. Stripe Checkout is the provider that ships."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

from connectonion.config.settings import Payment
from connectonion.core.errors import UserError, missing_extra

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
    """A payment is a paid Checkout Session whose `client_reference_id` is the caller's address."""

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
        self._sessions = client.v1.checkout.sessions
        self._host_address = host_address

    def payments(self, caller: str, price: Payment, receipt: str | None) -> Iterator[str]:
        import stripe

        try:
            for session_id in [receipt] if receipt else self._search(caller):
                session = self._fetch(session_id)
                if session and self._pays(session, caller, price):
                    yield session["id"]
        except stripe.StripeError as error:  # its own text can quote part of the key
            raise UserError(f"Stripe could not be asked ({type(error).__name__})") from None

    def _search(self, caller: str) -> Iterator[str]:
        """Stripe cannot filter by `client_reference_id`, so look through the latest sessions."""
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
        charge = (session.get("payment_intent") or {}).get("latest_charge") or {}
        kept = (session.get("amount_total") or 0) - charge.get("amount_refunded", 0)  # a refund leaves it "paid"
        return bool(
            session.get("payment_status") == "paid"
            and (session.get("client_reference_id") or "").lower() == caller
            and (session.get("metadata") or {}).get("co_host", self._host_address).lower() == self._host_address
            and session.get("currency") == currency
            and kept >= math.ceil(price.amount * 10 ** _DECIMALS.get(currency, 2))
            and not charge.get("disputed")
        )


def from_environment(host_address: str) -> StripeCheckout | None:
    key = os.environ.get("STRIPE_API_KEY", "").strip() or os.environ.get("STRIPE_SECRET_KEY", "").strip()
    return StripeCheckout(key, host_address, api_base=os.environ.get("STRIPE_API_BASE")) if key else None
