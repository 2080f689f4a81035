"""Turn a stranger into a caller, in return for an invite, a standing code or a payment."""

import hmac
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

from connectonion.config.settings import Payment
from connectonion.core.errors import ConnectOnionError, UserError
from connectonion.protocol import invitation
from connectonion.trust.payment import PaymentVerifier
from connectonion.trust.store import Invite, TrustStore, Via, digest

StoreEditor = Callable[[str], AbstractContextManager[TrustStore]]  # opens the store on behalf of an address

# How many attempts may fail within the window. A new address costs nothing, so its own count is not enough.
WINDOW_SECONDS = 60
PER_ADDRESS = 5
PER_SOURCE = 15
IN_ALL = 30

BLOCKED = "forbidden: this address is blocked"
_INVALID = "Invalid invite code"
_TOO_MANY = f"Too many attempts: rate limit reached. Try again in {WINDOW_SECONDS} seconds."
_log = logging.getLogger("connectonion")


class OnboardingRefused(ConnectOnionError):
    """Why a stranger was not let in, in words that are fit to send to it."""

    def __init__(self, message: str, code: str = "UNAUTHORIZED") -> None:
        super().__init__(message, code)


class CodeRedeemer:
    """Admits the bearer of an invite, which works once, or of a standing code, which works for any number."""

    def __init__(self, edit: StoreEditor, host_address: str, standing_codes: Iterable[str]) -> None:
        self._edit = edit
        self._host_address = host_address
        self._standing = [digest(code) for code in standing_codes]
        self._guesses = _RateLimiter()

    def invite_for(self, submitted: object, known: TrustStore) -> Invite | None:
        """The open invite that has this code."""
        return known.open_invites().get(digest(self._code_in(submitted)))

    def redeem(self, address: str, submitted: object, source: str, known: TrustStore) -> None:
        """Record the caller if its code is good, or raise OnboardingRefused.

        A standing code may be short, so everyone's wrong guesses count against it. An invite cannot be guessed, so
        only this address's do.
        """
        self._guesses.check(address)
        key = digest(self._code_in(submitted))
        if key in known.open_invites():
            self._spend_invite(address, key)
            return
        self._guesses.take(address, source)
        if not any(hmac.compare_digest(key, code) for code in self._standing):
            raise OnboardingRefused(_INVALID, "INVALID_INVITE")
        self._guesses.refund(address)
        with self._edit(address) as known:
            _record(known, address, "code")

    def use_up(self, address: str, submitted: object, *, takes_name: bool) -> None:
        """Close an invite that was brought by a caller who has all that it gives, but perhaps a name.

        Whoever joined takes the token for spent, and stops guarding it.
        """
        with self._edit(address) as known:
            invite = known.invites.pop(digest(self._code_in(submitted)), None)
            if invite and invite.name and takes_name and not known.name_of(address) and not known.named(invite.name):
                if record := known.callers.get(address):
                    known.callers[address] = record._replace(name=invite.name)
                else:
                    _record(known, address, "invite", invite)

    def _code_in(self, submitted: object) -> str:
        """The code itself, or the one inside a whole token for this host."""
        code = submitted.strip() if isinstance(submitted, str) else ""
        with suppress(UserError):
            token = invitation.decode(code)
            if token.address == self._host_address:
                return token.code
        return code

    def _spend_invite(self, address: str, key: str) -> None:
        with self._edit(address) as known:
            if key not in known.open_invites():  # another caller won the race
                raise OnboardingRefused(_INVALID, "INVALID_INVITE")
            _record(known, address, "invite", known.invites.pop(key))


class PaymentRedeemer:
    """Admits a stranger for whom the provider knows of a payment that has admitted nobody yet."""

    def __init__(self, edit: StoreEditor, price: Payment, verifier: PaymentVerifier) -> None:
        self._edit = edit
        self.price = price
        self._verifier = verifier
        self._lookups = _RateLimiter()  # each one spends the owner's quota at the provider

    def redeem(self, address: str, submitted: object, source: str, known: TrustStore) -> None:
        """Record the caller if it has paid. `submitted` is a receipt, or a claimed amount, which is ignored."""
        self._lookups.take(address, source)
        payment_id = self._unspent_payment(address, _receipt_in(submitted), known)
        with self._edit(address) as known:
            if payment_id in known.payments:
                raise OnboardingRefused("That payment was already used")
            known.payments[payment_id] = address
            _record(known, address, "payment")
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


class _RateLimiter:
    """Remembers the attempts of the last minute: never more than `IN_ALL`, however many strangers try."""

    def __init__(self) -> None:
        self._attempts: deque[tuple[float, str, str]] = deque()  # time, address and source
        self._lock = threading.RLock()

    def check(self, address: str) -> None:
        """Refuse an address that has used up its own attempts."""
        with self._lock:
            while self._attempts and self._attempts[0][0] <= time.monotonic() - WINDOW_SECONDS:
                self._attempts.popleft()
            if sum(who == address for _, who, _ in self._attempts) >= PER_ADDRESS:
                raise OnboardingRefused(_TOO_MANY, "LIMIT")

    def take(self, address: str, source: str) -> None:
        """Count an attempt before it is made, so that a burst of them cannot outrun the limit."""
        with self._lock:
            self.check(address)
            if len(self._attempts) >= IN_ALL or sum(where == source for _, _, where in self._attempts) >= PER_SOURCE:
                raise OnboardingRefused(_TOO_MANY, "LIMIT")
            self._attempts.append((time.monotonic(), address, source))

    def refund(self, address: str) -> None:
        """Forget the address's latest attempt, which succeeded."""
        with self._lock:
            if own := [attempt for attempt in self._attempts if attempt[1] == address]:
                self._attempts.remove(own[-1])


def _receipt_in(submitted: object) -> str | None:
    """The submitted text, unless it is empty or an amount."""
    if not isinstance(submitted, str):
        return None
    try:
        float(submitted)
    except ValueError:
        return submitted.strip() or None
    return None


def _record(known: TrustStore, address: str, via: Via, invite: Invite | None = None) -> None:
    """Store a caller who has onboarded. An invite may change a known caller's role and expiry, and nothing else may."""
    earlier = known.callers.get(address)
    if earlier and earlier.role == "blocked":
        raise OnboardingRefused(BLOCKED, "CALLER_BLOCKED")
    if invite is None:
        if earlier is None or earlier.role == "paid":
            known.put(address, "paid" if via == "payment" else "trusted", via)
        return
    changes: dict[str, Any] = {}
    if invite.name and not known.name_of(address):  # an invite renames nobody
        if known.named(invite.name):  # with no name, the deny entries for this one would not bind it
            raise OnboardingRefused(
                f"Another caller now has this invite's name, {invite.name}. "
                "To renew that caller, join with its key, and without --new-key. Otherwise ask for a new invite."
            )
        changes["name"] = invite.name
    if invite.named_role or invite.admin:
        changes["named_role"] = invite.named_role
    if invite.access_seconds:
        changes["expires"] = time.time() + invite.access_seconds
    elif earlier and earlier.has_expired:
        changes["expires"] = None
    known.put(address, "admin" if invite.admin else "trusted", via, **changes)
