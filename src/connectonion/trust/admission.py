"""Decide whether an address may call a host, and if it may not, how it can get in."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from connectonion import address as addresses
from connectonion.config.settings import Payment
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.core.store import StrPath
from connectonion.core.text import utc_time
from connectonion.trust import levels, lists
from connectonion.trust.lists import AddressList, ListFile
from connectonion.trust.onboarding import BLOCKED, CodeRedeemer, OnboardingRefused, PaymentRedeemer
from connectonion.trust.payment import PaymentVerifier, from_environment
from connectonion.trust.snapshot import LiveTrust, TrustSnapshot
from connectonion.trust.store import Invite, TrustStore

_log = logging.getLogger("connectonion")
UNREADABLE = "the host cannot read its lists of callers"
_NOT_APPLIED = "the host cannot apply what host.yaml now says of who gets in"
_OWN_KEY = "The invite is still open. Join with a key of its own: co join TOKEN --new-key"
_DAMAGED = f"forbidden: {UNREADABLE}. Try again, or have its owner see why with: co trust list"


class Offer(NamedTuple):
    """The ways in which a stranger can onboard."""

    methods: tuple[str, ...]
    payment_amount: float | None = None
    payment_link: str | None = None


class Trust:
    """Decides who may call a host, by its files as they are at each moment. Addresses are in canonical form."""

    def __init__(
        self,
        project: str,
        *,
        owners: Collection[str],
        level: levels.TrustSetting,
        whitelist: Iterable[str] | StrPath | None = None,
        blacklist: Iterable[str] | StrPath | None = None,
        payment: Payment | None = None,
        host_address: str,
        verifier: PaymentVerifier | None = None,
        recording: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Each onboarding writes to the trust store inside `recording(address)`, so that the audit log can name it."""
        self._rules = levels.load(level, project)
        self.level: str = self._rules.level
        self._owners = frozenset(map(addresses.parse, [host_address, *owners]))
        self._project, self._recording = project, recording
        extra = [
            _extra_list(project, "whitelisted", "whitelist", whitelist),
            _extra_list(project, "blocked", "blacklist", blacklist),
        ]
        given = [each for each in extra if isinstance(each, AddressList) and (each.exact or each.patterns)]
        named = [each for each in extra if isinstance(each, ListFile)]
        self._live = LiveTrust(project, named, given, self._warn)
        self._revision: tuple[object, float] = (None, 0)  # a snapshot, and when the next access in it expires
        self.is_outdated = False  # newer settings could not be applied, so only those who can mend them get in
        self.warnings: list[str] = []  # for the host's banner
        self._is_serving = False  # once it is, the banner has been printed, so new warnings are logged
        if problem := self._live.get().problem:
            raise problem
        self._is_serving = True
        self.warnings += lists.ignored_in_home(named)
        self._codes = CodeRedeemer(self._edit, host_address, self._rules.codes)
        self._payments = self._payment_redeemer(payment, verifier, host_address)

    def admit(self, address: str, source: str = "") -> Caller | None:
        """The caller that this address is, or None if it may start nothing now."""
        snapshot = self._live.get()
        return None if self._is_in_doubt(address, snapshot) else self._decide(address, snapshot, source)

    def readmit(self, caller: Caller) -> Caller | None:
        """As `admit`, for work that already runs. A file that is damaged or being saved ends none of it."""
        snapshot = self._live.get()
        admitted = self._decide(caller.address, snapshot, caller.source)
        if admitted is None or caller.inside is None:
            return admitted
        is_same = admitted.may_administer and _as_it_stands(caller.inside.address, snapshot) == caller.inside
        return replace(admitted, inside=caller.inside) if is_same else None

    def is_outsider(self, address: str) -> bool:
        """Whether an address does not get in, or does only as a stranger. False while a file cannot be read."""
        snapshot = self._live.get()
        caller = self._decide(address, snapshot)
        return snapshot.is_settled and (caller is None or caller.is_stranger)

    def put_inside(self, caller: Caller, who: str) -> Caller:
        """The caller under `--in WHO`. Raises UserError. WHO may have expired, as work is reviewed afterwards."""
        if not caller.may_administer:
            raise UserError(f"only the owner and admins may use --in, and your role is {caller.role}.")
        snapshot = self._live.get()
        inside = _as_it_stands(snapshot.known.named(who) or who.lower(), snapshot)
        if inside is None:
            raise UserError(f"no caller that may have a sandbox is named {who[:80]!r}. See: co --on HOST trust list")
        return replace(caller, inside=inside)

    def describe(self, address: str, source: str) -> Caller:
        """What is known of an address that was not let in, for the log."""
        known = self._live.get().known
        return replace(known.caller(address, source), is_stranger=address not in known.callers)

    def problem(self) -> str | None:
        """Why nobody gets in, in words that are fit for anyone to read."""
        return UNREADABLE if self._live.get().problem else _NOT_APPLIED if self.is_outdated else None

    def revision(self) -> object:
        """A token that stays the same object until a file changes or an access expires.

        While it does, the host need not ask again about its open connections.
        """
        snapshot, now = self._live.get(), time.time()
        if snapshot is not self._revision[0] or now >= self._revision[1]:
            records = snapshot.known.callers.values()
            coming = [record.expires for record in records if record.expires and record.expires > now]
            self._revision = (snapshot, min(coming, default=math.inf))
        return self._revision

    def offer(self, address: str | None = None) -> Offer | None:
        """What a stranger can onboard with right now."""
        snapshot = self._live.get()
        if self.level != "careful" or not snapshot.is_settled or self.is_outdated:
            return None
        if address and (snapshot.blocks(address) or snapshot.expired_at(address)):
            return None
        methods = ("invite_code",) if self._rules.codes or snapshot.known.open_invites() else ()
        if self._payments is None:
            return Offer(methods) if methods else None
        price = self._payments.price
        link = _link_for(price.link, address) if price.link and address else price.link
        return Offer((*methods, "payment"), float(price.amount), link)

    def refusal(self, address: str) -> str:
        """Why `admit` said no, and how to get in, in words for the caller."""
        snapshot = self._live.get()
        if self._is_in_doubt(address, snapshot):
            return f"forbidden: {_NOT_APPLIED}. Its own output says why." if self.is_outdated else _DAMAGED
        reason = "forbidden: this host does not know you"
        if snapshot.blocks(address):
            reason = BLOCKED
        elif ended := snapshot.expired_at(address):
            renewal = f"Its owner can renew it with: co trust add {address} --expires 1d"
            return f"forbidden: your access to this host expired at {utc_time(ended)}. {renewal}"
        elif self.level == "careful" and self.offer() is None:
            reason += ", and has no open invite (each works once, and expires)"
        return f"{reason}. Its owner can let you in with: co trust add {address}"

    def refusal_code(self, address: str) -> str:
        """The code that goes with `refusal` in an ERROR frame."""
        snapshot = self._live.get()
        if self._is_in_doubt(address, snapshot):
            return "NOT_TRUSTED"
        if snapshot.blocks(address):
            return "CALLER_BLOCKED"
        return "ACCESS_EXPIRED" if snapshot.expired_at(address) else "NOT_TRUSTED"

    def onboard(self, address: str, payload: Mapping[str, object], source: str, *, has_entries: bool = False) -> Caller:
        """Let in whoever brings a good `invite_code` or `payment`. Blocks on the disk and on the provider.

        `has_entries` says that allow entries name this address, as they still do after its removal.
        """
        code, payment = payload.get("invite_code"), payload.get("payment")
        caller, snapshot = self.admit(address, source), self._live.get()
        if not snapshot.is_settled:  # recording the caller now could replace a trust store that is being saved
            raise OnboardingRefused(_DAMAGED, "NOT_TRUSTED")
        if snapshot.blocks(address) or (self.is_outdated and not caller):
            raise self._refused(address)
        invite = None if self.level == "strict" else self._codes.invite_for(code, snapshot.known)
        if invite and (problem := _why_not_for(invite, caller)):
            raise OnboardingRefused(f"{problem}. {_OWN_KEY}")
        if invite and invite.named_role and has_entries and address not in snapshot.known.callers:
            raise OnboardingRefused(f"Entries from earlier give this key more than the invite's role. {_OWN_KEY}")
        if caller and not _changes_access(caller, code, invite):
            if invite:  # an admin who tries a guest's invite does not take the guest's name
                with _recording_failures(address):
                    self._codes.use_up(address, code, takes_name=invite.admin or not caller.may_approve)
            return self.admit(address, source) or caller
        if self.level == "strict" or (snapshot.expired_at(address) and not invite):
            raise self._refused(address)
        with _recording_failures(address):
            if code or not payment:
                self._codes.redeem(address, code, source, snapshot.known)
            elif self._payments:
                self._payments.redeem(address, payment, source, snapshot.known)
            else:
                raise OnboardingRefused("This host takes no payment")
        caller = self.admit(address, source)
        if caller is None:
            raise self._refused(address)
        return caller

    def _decide(self, address: str, snapshot: TrustSnapshot, source: str = "") -> Caller | None:
        if snapshot.blocks(address):
            return None
        record = snapshot.known.callers.get(address)
        if address in self._owners:
            return Caller(address, "owner", record.name if record else None, source=source)
        caller = snapshot.known.caller(address, source)
        if record and record.has_expired:
            return None
        is_known = record is not None and (record.via == "owner" or self.level != "strict")
        if is_known and caller.role != "paid":
            return caller
        if self._is_listed(address, snapshot):  # a list lets a caller in, and lifts neither its role nor its expiry
            return caller if caller.has_named_role else replace(caller, role="trusted")
        if self.level == "open":
            return replace(caller, role="trusted", is_stranger=True)
        return caller if is_known else None

    def _is_in_doubt(self, address: str, snapshot: TrustSnapshot) -> bool:
        """Whether the answer about this address may depend on a file that cannot be read just now."""
        if self.is_outdated and not ((caller := self._decide(address, snapshot)) and caller.may_administer):
            return True
        if snapshot.if_deleted and self._decide(address, snapshot) != self._decide(address, snapshot.if_deleted):
            return True
        return snapshot.problem is not None

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            if self._is_serving:
                _log.warning("%s", warning)

    def _payment_redeemer(
        self, price: Payment | None, verifier: PaymentVerifier | None, host_address: str
    ) -> PaymentRedeemer | None:
        """None unless there is a price, a level at which strangers can onboard, and a way to check a payment."""
        if price is None and self._rules.price:
            price = Payment(self._rules.price)
        if price is None or self.level != "careful":
            return None
        if verifier is None:
            verifier = from_environment(host_address)
            if verifier is None:
                self.warnings.append("payment is not offered, since none could be checked: set STRIPE_API_KEY")
                return None
            self.warnings += verifier.warnings(price)
        return PaymentRedeemer(self._edit, price, verifier)

    @contextmanager
    def _edit(self, address: str) -> Iterator[TrustStore]:
        with self._recording(address), TrustStore.edit(self._project) as known:
            yield known

    def _refused(self, address: str) -> OnboardingRefused:
        return OnboardingRefused(self.refusal(address), self.refusal_code(address))

    def _is_listed(self, address: str, snapshot: TrustSnapshot) -> bool:
        by_address_only = self.level == "strict"
        return any(
            address in listed.exact if by_address_only else listed.holds(address)
            for listed in snapshot.lists
            if listed.kind in self._rules.admits
        )


@contextmanager
def _recording_failures(address: str) -> Iterator[None]:
    """Turn a failure to write the trust store into a refusal. Its cause is for the owner alone."""
    try:
        yield
    except UserError as error:
        _log.warning("cannot onboard %s: %s", address, error)
        raise OnboardingRefused("The host could not record you. Nothing was used up; try again later.") from None


def _as_it_stands(address: str, snapshot: TrustSnapshot) -> Caller | None:
    """The stored caller at an address, unless it is blocked.

    Once it has expired, `expires` is 0. It then differs from the earlier value, which ends an admin's `--in` work.
    """
    record = snapshot.known.callers.get(address)
    if record is None or record.role == "blocked":
        return None
    caller = snapshot.known.caller(address)
    return replace(caller, expires=0) if record.has_expired else caller


def _changes_access(caller: Caller, code: object, invite: Invite | None) -> bool:
    """Whether a code would change what a caller has who already gets in. `invite` is the open one with that code."""
    if invite and (invite.is_limited or caller.is_stranger or (invite.admin and not caller.may_administer)):
        return True
    return caller.role == "paid" and bool(code)


def _why_not_for(invite: Invite, caller: Caller | None) -> str | None:
    """Why a key that already gets in may not use an invite, or None."""
    if caller is None or caller.is_stranger or caller.role == "paid":
        return None
    if caller.may_approve and invite.is_limited:  # it would be demoted, or keep far more than the invite gives
        return f"This key is already the host's {caller.role}, so the invite's role and expiry would not bind it"
    if invite.name not in (None, caller.name) and (invite.is_limited or caller.name):
        return f"This key already gets in as {caller.name or 'another caller'}, and the invite is for {invite.name}"
    return None


def _extra_list(
    project: str, kind: lists.ListKind, argument: str, value: Iterable[str] | StrPath | None
) -> ListFile | AddressList:
    """The list that `whitelist` or `blacklist` gives: a file's path, one address, or several."""
    if isinstance(value, str) and addresses.is_address(value):
        value = [value]
    value = value or ()
    if isinstance(value, str | os.PathLike):
        return lists.from_setting(project, kind, value)
    return lists.from_argument(kind, argument, value)


def _link_for(link: str, address: str) -> str:
    """The payment link for one caller. Stripe copies the parameter into the session, which ties the two together."""
    parts = urlsplit(link)
    query = {**dict(parse_qsl(parts.query)), "client_reference_id": address}
    return parts._replace(query=urlencode(query)).geturl()
