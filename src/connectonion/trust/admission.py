"""The host's questions: may this address call, and if not, what can it do about that?"""

import logging
import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from connectonion import address as addresses
from connectonion.config.settings import Payment
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.state.store import StrPath
from connectonion.trust import lists, policy
from connectonion.trust.onboarding import BLOCKED, Codes, OnboardingRefused, PaymentRedeemer
from connectonion.trust.payment import PaymentVerifier, from_environment
from connectonion.trust.roster import LiveRoster, TrustSnapshot

_log = logging.getLogger("connectonion")
_DAMAGED = "forbidden: the host cannot read its lists of callers. Its owner can see why with: co trust list"


class Offer(NamedTuple):
    methods: tuple[str, ...]
    payment_amount: float | None = None
    payment_link: str | None = None


class Trust:
    """Addresses are in canonical form. Every answer follows the files as they are at that moment."""

    def __init__(
        self,
        project: str,
        *,
        owners: Collection[str],
        level: StrPath,
        whitelist: Iterable[str] | StrPath | None = None,
        blacklist: Iterable[str] | StrPath | None = None,
        payment: Payment | None = None,
        host_address: str,
        verifier: PaymentVerifier | None = None,
    ) -> None:
        self._policy = policy.load(level, project)
        self.level: str = self._policy.level
        self._owners = frozenset(map(addresses.parse, [host_address, *owners]))
        extra = [
            _source(project, "whitelisted", "whitelist", whitelist),
            _source(project, "blocked", "blacklist", blacklist),
        ]
        self._roster = LiveRoster(project, extra)
        roster = self._roster.get()
        if isinstance(roster, UserError):
            raise roster
        self.warnings = [  # for the host's banner
            f"the addresses in {listed.origin} are trusted by all of your hosts. See them with: co trust list"
            for listed in roster.lists
            if lists.is_shared(listed.origin)
            and listed.kind in self._policy.admits
            and (listed.exact or listed.patterns)
        ]
        self._codes = Codes(project, host_address, self._policy.codes)
        self._till: PaymentRedeemer | None = None
        price = payment or (Payment(self._policy.price) if self._policy.price else None)
        if price and self.level == "careful":
            if verifier := verifier or from_environment(host_address):
                self._till = PaymentRedeemer(project, price, verifier)
            else:
                self.warnings.append("payment is not offered, since none could be checked: set STRIPE_API_KEY")

    def admit(self, address: str) -> Caller | None:
        roster = self._roster.get()
        if isinstance(roster, UserError) or roster.blocks(address):
            return None
        member = roster.ledger.callers.get(address)
        name = member.name if member else None
        if address in self._owners:
            return Caller(address, "owner", name)
        if member and member.via != "owner" and self.level == "strict":
            member = None
        if member and member.role in ("approver", "trusted"):
            return Caller(address, member.role, name)
        if self.level == "open" or self._is_listed(address, roster):
            return Caller(address, "trusted", name)
        return Caller(address, "paid", name) if member else None

    def revision(self) -> object:
        """The same object for as long as no list has changed, so that open connections need not each ask."""
        return self._roster.get()

    def offer(self, address: str | None = None) -> Offer | None:
        """What a stranger can onboard with right now."""
        roster = self._roster.get()
        if self.level != "careful" or isinstance(roster, UserError) or (address and roster.blocks(address)):
            return None
        invited = self._codes.standing or any(map(roster.ledger.open_invite, roster.ledger.invites))
        methods = ("invite_code",) if invited else ()
        if self._till is None:
            return Offer(methods) if methods else None
        price = self._till.price
        link = _link_for(price.link, address) if price.link and address else price.link
        return Offer((*methods, "payment"), float(price.amount), link)

    def refusal(self, address: str) -> str:
        roster = self._roster.get()
        if isinstance(roster, UserError):
            return _DAMAGED
        reason = "forbidden: this host does not know you"
        if roster.blocks(address):
            reason = BLOCKED
        elif self.level == "careful" and self.offer() is None:
            reason += ", and has no open invite (each works once, and expires)"
        return f"{reason}. Its owner can let you in with: co trust add {address}"

    def onboard(self, address: str, payload: Mapping[str, object], source: str) -> Caller:
        """Let in whoever brings a good `invite_code` or `payment`. Blocks on the disk and on the provider."""
        code, payment = payload.get("invite_code"), payload.get("payment")
        caller = self.admit(address)
        if caller and (caller.role != "paid" or not code):  # nothing to gain, so nothing is spent
            return caller
        roster = self._roster.get()
        if self.level != "careful" or isinstance(roster, UserError) or roster.blocks(address):
            raise OnboardingRefused(self.refusal(address))
        try:
            if code or not payment:
                self._codes.redeem(address, code, source, roster.ledger)
            elif self._till:
                self._till.redeem(address, payment, source, roster.ledger)
            else:
                raise OnboardingRefused("This host takes no payment")
        except UserError as error:
            _log.warning("cannot onboard %s: %s", address, error)
            raise OnboardingRefused("The host could not record you. Nothing was used up; try again later.") from None
        caller = self.admit(address)
        if caller is None:
            raise OnboardingRefused(self.refusal(address))
        return caller

    def _is_listed(self, address: str, roster: TrustSnapshot) -> bool:
        by_address_only = self.level == "strict"
        return any(
            address in listed.exact if by_address_only else listed.holds(address)
            for listed in roster.lists
            if listed.kind in self._policy.admits
        )


def _source(
    project: str, kind: lists.Kind, argument: str, value: Iterable[str] | StrPath | None
) -> lists.ListFile | lists.AddressList:
    if isinstance(value, str) and addresses.is_address(value):
        value = [value]
    value = value or ()
    if isinstance(value, str | os.PathLike):
        return lists.at(project, kind, value)
    return lists.given(kind, argument, value)


def _link_for(link: str, address: str) -> str:
    """A Stripe Payment Link copies this parameter into the session, which ties the payment to the caller."""
    parts = urlsplit(link)
    query = {**dict(parse_qsl(parts.query)), "client_reference_id": address}
    return parts._replace(query=urlencode(query)).geturl()
