"""`.co/trust.json`: known callers, open invites and spent payments.

They share one file, so that spending an invite or a payment and admitting its bearer are one atomic step.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self

from connectonion import address as addresses
from connectonion.core.errors import UserError
from connectonion.state import store

StoredRole = Literal["approver", "trusted", "paid", "blocked"]
Via = Literal["owner", "invite", "code", "payment"]


class CallerRecord(NamedTuple):
    """What is stored about one address. `via` is how it came in."""

    role: StoredRole
    via: Via
    name: str | None
    since: float


class Invite(NamedTuple):
    """A code that admits one caller, under `name`, until `expires`."""

    name: str | None
    expires: float


class TrustStore:
    """The contents of the file. Changes last only if they are made inside `edit`."""

    def __init__(self, project: str, stored: Mapping[str, Any]) -> None:
        callers, invites, payments = (stored.get(part, {}) for part in ("callers", "invites", "payments"))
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
        return cls(project, store.read_json(path(project)))

    @classmethod
    @contextmanager
    def edit(cls, project: str) -> Iterator[Self]:
        with store.edit_json(path(project)) as stored:
            known = cls(project, stored)
            yield known
            stored["callers"] = {address: record._asdict() for address, record in known.callers.items()}
            stored["invites"] = {key: invite._asdict() for key, invite in known.open_invites().items()}
            stored["payments"] = known.payments

    def put(self, address: str, role: StoredRole, via: Via, name: str | None = None) -> None:
        """Record a caller. It keeps the name that it had, unless it is given another."""
        self.callers[address] = CallerRecord(role, via, name or self.name_of(address), round(time.time()))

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


def _caller_record(record: Any) -> CallerRecord:
    match record:
        case {
            "role": "approver" | "trusted" | "paid" | "blocked",
            "via": "owner" | "invite" | "code" | "payment",
            "name": str() | None,
            "since": int() | float(),
        }:
            return CallerRecord(*(record[field] for field in CallerRecord._fields))
    raise ValueError(f"a caller is recorded as {record!r:.80}")


def _invite(record: object) -> Invite:
    match record:
        case {"name": str() | None as name, "expires": int() | float() as expires} if 0 <= expires < 1e15:
            return Invite(name, expires)
    raise ValueError(f"an invite is recorded as {record!r:.80}")
