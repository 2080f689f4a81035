"""`.co/trust.json`: known callers, open invites and spent payments.

They share one file, so that spending an invite or a payment and admitting its bearer are one atomic step.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self

from connectonion import address as addresses
from connectonion.core import store
from connectonion.core.calls import RESERVED_ROLES, Caller
from connectonion.core.errors import UserError

_VERSION = 2
_LATEST_TIME = 1e15

StoredRole = Literal["admin", "approver", "trusted", "paid", "blocked"]
Via = Literal["owner", "invite", "code", "payment"]


class CallerRecord(NamedTuple):
    """What is stored about one address. `via` is how it came in."""

    role: StoredRole
    via: Via
    name: str | None
    since: float
    named_role: str | None = None  # kept apart from `role`, so that it outlasts a block
    expires: float | None = None
    former_addresses: Sequence[str] = ()  # its keys before each `co trust replace`, oldest first

    @property
    def is_limited(self) -> bool:
        return self.named_role is not None or self.expires is not None

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


class Invite(NamedTuple):
    """A code that admits one caller, under `name`, until `expires`."""

    name: str | None
    expires: float
    named_role: str | None = None
    access_seconds: float | None = None  # how long its caller may stay, from the moment of joining
    admin: bool = False

    @property
    def is_limited(self) -> bool:
        return self.named_role is not None or self.access_seconds is not None


class TrustStore:
    """The contents of the file. Changes last only if they are made inside `edit`."""

    def __init__(self, project: str, stored: Mapping[str, Any]) -> None:
        callers, invites, payments = (stored.get(part, {}) for part in ("callers", "invites", "payments"))
        self.exists = "callers" in stored  # false for a file that is missing
        try:
            if not all(isinstance(part, dict) for part in (callers, invites, payments)):
                raise ValueError("callers, invites and payments must be objects")
            self.callers = {addresses.parse(address): _caller_record(record) for address, record in callers.items()}
            self.invites = {key: _invite(record) for key, record in invites.items()}  # by the digest of the code
            self.payments: dict[str, str] = payments  # the address that each payment admitted, by the provider's id
        except ValueError as error:
            raise UserError(f"{path(project)} is damaged ({error}). Mend it, or move it away.") from None

    @classmethod
    def read(cls, project: str) -> Self:
        return cls(project, store.read_json(path(project), _VERSION))

    @classmethod
    @contextmanager
    def edit(cls, project: str) -> Iterator[Self]:
        with store.edit_json(path(project), _VERSION) as stored:
            known = cls(project, stored)
            yield known
            stored["callers"] = {address: record._asdict() for address, record in known.callers.items()}
            stored["invites"] = {key: invite._asdict() for key, invite in known.open_invites().items()}
            stored["payments"] = known.payments

    def put(self, address: str, role: StoredRole, via: Via, name: str | None = None, **limits: Any) -> None:
        """Record a caller. It keeps its name, its named role and its expiry, unless it is given new ones."""
        earlier = self.callers.get(address) or CallerRecord(role, via, None, 0)
        name, since = name or earlier.name, round(time.time())
        self.callers[address] = earlier._replace(role=role, via=via, name=name, since=since, **limits)
        if role != "blocked":
            self.reclaim(address)

    def reclaim(self, address: str) -> None:
        """Take an address out of every caller's `former_addresses`, as it is a caller again.

        Two would share its jobs.
        """
        for key, record in self.callers.items():
            if address in record.former_addresses:
                kept = tuple(each for each in record.former_addresses if each != address)
                self.callers[key] = record._replace(former_addresses=kept)

    def caller(self, address: str, source: str = "") -> Caller:
        """What is known of an address, without asking whether it gets in. A blocked one has the role `blocked`."""
        record = self.callers.get(address)
        if record is None:
            return Caller(address, source=source)
        role = "blocked" if record.role == "blocked" else record.named_role or record.role
        return Caller(address, role, record.name, record.expires, False, tuple(record.former_addresses), source)

    def roles_in_use(self) -> frozenset[str]:
        """The named roles that callers have or had, or that an open invite gives.

        Blocked and expired callers count, since what they wrote is still there.
        """
        records: list[CallerRecord | Invite] = [*self.callers.values(), *self.open_invites().values()]
        return frozenset(record.named_role for record in records if record.named_role)

    def name_of(self, address: str) -> str | None:
        return self.callers[address].name if address in self.callers else None

    def named(self, name: str) -> str | None:
        """The address that has this name."""
        return next((address for address, record in self.callers.items() if record.name == name), None)

    def open_invites(self) -> dict[str, Invite]:
        return {key: invite for key, invite in self.invites.items() if invite.expires > time.time()}


def digest(code: str) -> str:
    """What is stored in place of an invite's code. The code is 128 random bits, so a fast hash is enough."""
    return hashlib.sha256(code.encode(errors="surrogatepass")).hexdigest()


def path(project: str) -> str:
    return os.path.join(project, ".co", "trust.json")


def _caller_record(stored: Any) -> CallerRecord:
    match stored:
        case {
            "role": "admin" | "approver" | "trusted" | "paid" | "blocked",
            "via": "owner" | "invite" | "code" | "payment",
            "name": str() | None,
            "since": int() | float(),
        }:
            record = CallerRecord._make(map(stored.get, CallerRecord._fields))
            former = record.former_addresses or []
            are_addresses = isinstance(former, list) and all(addresses.is_address(str(each)) for each in former)
            if are_addresses and _are_valid(record.named_role, record.since, record.expires):
                return record._replace(former_addresses=tuple(former))
    raise ValueError(f"a caller is recorded as {stored!r:.80}")


def _invite(stored: Any) -> Invite:
    match stored:
        case {"name": str() | None, "expires": int() | float()}:
            invite = Invite._make(map(stored.get, Invite._fields))
            if _are_valid(invite.named_role, invite.expires, invite.access_seconds):
                return invite._replace(admin=invite.admin is True)
    raise ValueError(f"an invite is recorded as {stored!r:.80}")


def _are_valid(named_role: object, *times: object) -> bool:
    if not isinstance(named_role, str | None) or named_role in ("", *RESERVED_ROLES):
        return False
    return all(value is None or (isinstance(value, int | float) and 0 <= value < _LATEST_TIME) for value in times)
