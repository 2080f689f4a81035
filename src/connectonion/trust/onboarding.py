"""Turn a stranger into a caller, for an invite, a standing code or a payment."""

import hmac
import logging
from collections.abc import Iterable
from contextlib import suppress

from connectonion.config.settings import Payment
from connectonion.core.errors import ConnectOnionError, UserError
from connectonion.protocol import invitation
from connectonion.trust import ledger
from connectonion.trust.ledger import TrustStore
from connectonion.trust.payment import PaymentVerifier
from connectonion.trust.throttle import WINDOW_SECONDS, Throttle

_log = logging.getLogger("connectonion")
_INVALID = "Invalid invite code"
_TOO_MANY = f"Too many attempts: rate limit reached. Try again in {WINDOW_SECONDS} seconds."
BLOCKED = "forbidden: this address is blocked"


class OnboardingRefused(ConnectOnionError):
    """Its message is fit to send to the stranger."""


class Codes:
    def __init__(self, project: str, host_address: str, standing: Iterable[str]) -> None:
        self._project = project
        self._host_address = host_address
        self.standing = [ledger.digest(code) for code in standing]
        self._guesses = Throttle()

    def redeem(self, address: str, submitted: object, source: str, known: TrustStore) -> None:
        """An invite is too long to guess, so other people's guesses never hold it up. A standing code may be short."""
        if self._guesses.has_used_up(address):
            raise OnboardingRefused(_TOO_MANY)
        digest = ledger.digest(self._code_in(submitted))
        if known.open_invite(digest):
            self._spend_invite(address, digest)
            return
        if not self._guesses.take(address, source):
            raise OnboardingRefused(_TOO_MANY)
        if not any(hmac.compare_digest(digest, code) for code in self.standing):
            raise OnboardingRefused(_INVALID)
        self._guesses.refund(address)
        with ledger.edit(self._project) as book:
            _enter(book, address, "code")

    def _code_in(self, submitted: object) -> str:
        code = submitted.strip() if isinstance(submitted, str) else ""
        with suppress(UserError):
            whole = invitation.decode(code)
            if whole.address == self._host_address:
                return whole.code
        return code

    def _spend_invite(self, address: str, digest: str) -> None:
        with ledger.edit(self._project) as book:
            invite = book.open_invite(digest)
            if invite is None:  # another caller won the race
                raise OnboardingRefused(_INVALID)
            del book.invites[digest]
            _enter(book, address, "invite", None if invite.name and book.named(invite.name) else invite.name)


class PaymentRedeemer:
    def __init__(self, project: str, price: Payment, verifier: PaymentVerifier) -> None:
        self._project = project
        self.price = price
        self._verifier = verifier
        self._lookups = Throttle()  # each one spends the owner's quota at the provider

    def redeem(self, address: str, submitted: object, source: str, known: TrustStore) -> None:
        """`submitted` is a receipt, or the amount that the caller claims to have paid, which counts for nothing."""
        if not self._lookups.take(address, source):
            raise OnboardingRefused(_TOO_MANY)
        payment_id = self._unspent_payment(address, _receipt_in(submitted), known)
        with ledger.edit(self._project) as book:
            if payment_id in book.payments:
                raise OnboardingRefused("That payment was already used")
            book.payments[payment_id] = address
            _enter(book, address, "payment")
        self._lookups.refund(address)

    def _unspent_payment(self, address: str, receipt: str | None, known: TrustStore) -> str:
        try:
            for payment_id in self._verifier.payments(address, self.price, receipt):
                if payment_id not in known.payments:
                    return payment_id
        except Exception as error:  # a verifier may be the owner's own code, and fail in any way
            _log.warning("cannot check a payment for %s: %s", address, error)
            raise OnboardingRefused("The payment could not be checked. Try again later.") from None
        price = f"{self.price.amount} {self.price.currency.upper()}"
        raise OnboardingRefused(f"No unused payment of {price} was found for {address}")


def _receipt_in(submitted: object) -> str | None:
    if not isinstance(submitted, str):
        return None
    try:
        float(submitted)
    except ValueError:
        return submitted.strip() or None
    return None


def _enter(book: TrustStore, address: str, via: ledger.Route, name: str | None = None) -> None:
    """What the owner decided while the stranger was being checked stands."""
    member = book.callers.get(address)
    if member and member.role == "blocked":
        raise OnboardingRefused(BLOCKED)
    if member is None or member.role == "paid":
        book.enter(address, "paid" if via == "payment" else "trusted", via, name)
