"""`.co/trust.json`: callers, open invites and spent payments. One file, so that spending and admitting are one step."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from connectonion import address as addresses
from connectonion.core.errors import UserError
from connectonion.state import store

Standing = Literal["approver", "trusted", "paid", "blocked"]
Route = Literal["owner", "invite", "code", "payment"]


class Member(NamedTuple):
    role: Standing
    via: Route
    name: str | None
    since: float


class Invite(NamedTuple):
    name: str | None  # for whoever uses it
    expires: float


@dataclass
class TrustStore:
    callers: dict[str, Member]
    invites: dict[str, Invite]  # by the digest of the code
    payments: dict[str, str]  # the provider's id of a payment -> whom it admitted

    def enter(self, address: str, role: Standing, via: Route, name: str | None = None) -> None:
        """A caller keeps the name it had, unless given another."""
        earlier = self.callers.get(address)
        self.callers[address] = Member(role, via, name or (earlier.name if earlier else None), round(time.time()))

    def named(self, name: str) -> str | None:
        return next((address for address, member in self.callers.items() if member.name == name), None)

    def open_invite(self, code_digest: str) -> Invite | None:
        invite = self.invites.get(code_digest)
        return invite if invite and invite.expires > time.time() else None


def digest(code: str) -> str:
    """An invite's code is 128 random bits, so a fast hash is enough to keep it from a reader of the file."""
    return hashlib.sha256(code.encode(errors="surrogatepass")).hexdigest()


def path(project: str) -> str:
    return os.path.join(project, ".co", "trust.json")


def read(project: str) -> TrustStore:
    return _parse(store.read_json(path(project)), project)


@contextmanager
def edit(project: str) -> Iterator[TrustStore]:
    with store.edit_json(path(project)) as stored:
        ledger = _parse(stored, project)
        yield ledger
        stored["callers"] = {address: member._asdict() for address, member in ledger.callers.items()}
        stored["invites"] = {key: invite._asdict() for key, invite in ledger.invites.items() if ledger.open_invite(key)}
        stored["payments"] = ledger.payments


def _parse(stored: Mapping[str, Any], project: str) -> TrustStore:
    callers, invites, payments = (stored.get(part, {}) for part in ("callers", "invites", "payments"))
    try:
        if not all(isinstance(part, dict) for part in (callers, invites, payments)):
            raise ValueError("callers, invites and payments must be objects")
        return TrustStore(
            {addresses.parse(address): _member(record) for address, record in callers.items()},
            {key: _invite(record) for key, record in invites.items()},
            payments,
        )
    except ValueError as error:
        raise UserError(f"{path(project)} is damaged ({error}). Mend it, or move it away to start afresh.") from None


def _member(record: Any) -> Member:
    match record:
        case {
            "role": "approver" | "trusted" | "paid" | "blocked",
            "via": "owner" | "invite" | "code" | "payment",
            "name": str() | None,
            "since": int() | float(),
        }:
            return Member(*(record[field] for field in Member._fields))
    raise ValueError(f"a caller is recorded as {record!r:.80}")


def _invite(record: object) -> Invite:
    match record:
        case {"name": str() | None as name, "expires": int() | float() as expires} if 0 <= expires < 1e15:
            return Invite(name, expires)
    raise ValueError(f"an invite is recorded as {record!r:.80}")
