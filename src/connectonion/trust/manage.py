"""What the owner does to the roster. A running host sees each change at its next look."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from connectonion import address as addresses
from connectonion.core.errors import UsageError, UserError
from connectonion.state.remotes import parse_name
from connectonion.trust import ledger
from connectonion.trust.ledger import Invite, TrustStore
from connectonion.trust.lists import AddressList, ListFile, is_shared

_INVITE_ID_CHARS = 8


class Standing(NamedTuple):
    """A line of `co trust list`."""

    address: str | None  # or a pattern; None for an invite that nobody has used yet
    name: str | None
    role: str
    via: str
    since: str | None = None
    expires: str | None = None
    id: str | None = None


def resolve(project: str, who: str) -> str:
    if addresses.is_address(who) or who.strip().lower().startswith("0x"):
        return addresses.parse(who)
    address = ledger.read(project).named(who.strip())
    if address is None:
        raise UsageError(f"{who[:80]!r} is neither an address nor a caller's name. See them with: co trust list")
    return address


def add(project: str, address: str, files: Sequence[ListFile], *, name: str | None, approver: bool) -> list[str]:
    """Trust an address, lifting any block. Returns the lists that had to be edited."""
    with ledger.edit(project) as book:
        _check_name(book, name, address)
        edited = _unblock(address, files)
        book.enter(address, "approver" if approver else "trusted", "owner", name)
    return edited


def block(project: str, address: str) -> None:
    with ledger.edit(project) as book:
        book.enter(address, "blocked", "owner")


def remove(project: str, address: str, files: Sequence[ListFile]) -> list[str]:
    """Make an address a stranger again. Returns the files that held it."""
    allowing = [file for file in files if file.kind != "blocked"]
    with ledger.edit(project) as book:
        edited = [file.path for file in allowing if address in file.read().exact]
        for file in allowing:
            if file.path in edited:
                file.drop(address)
        if book.callers.pop(address, None):
            edited.append(ledger.path(project))
    return edited


def invite(project: str, *, name: str | None, seconds: float) -> str:
    """Open an invite and return its code, of which only a digest is kept."""
    code = secrets.token_hex(16)
    with ledger.edit(project) as book:
        _check_name(book, name, None)
        book.invites[ledger.digest(code)] = Invite(name, time.time() + seconds)
    return code


def withdraw(project: str, id_or_name: str) -> int:
    """Close the open invites with this id or name, and say how many there were."""
    with ledger.edit(project) as book:
        found = [key for key, invite in book.invites.items() if id_or_name in (key[:_INVITE_ID_CHARS], invite.name)]
        for key in found:
            del book.invites[key]
    return len(found)


def standings(project: str, listed: Sequence[AddressList]) -> Iterator[Standing]:
    book = ledger.read(project)
    for address, member in book.callers.items():
        yield Standing(address, member.name, member.role, member.via, since=_utc(member.since))
    for addresses_in in listed:
        role = "blocked" if addresses_in.kind == "blocked" else "trusted"
        for entry in (*sorted(addresses_in.exact), *addresses_in.patterns):
            yield Standing(entry, None, role, addresses_in.origin)
    for key, invite in book.invites.items():
        if book.open_invite(key):
            yield Standing(None, invite.name, "invited", "invite", None, _utc(invite.expires), key[:_INVITE_ID_CHARS])


def _check_name(book: TrustStore, name: str | None, address: str | None) -> None:
    """Grants are bound to names, so two callers never share one."""
    if name is not None and book.named(parse_name(name)) not in (None, address):
        raise UserError(f"{name} already names {book.named(name)}. Pick another, or run: co trust remove {name}")


def _unblock(address: str, files: Sequence[ListFile]) -> list[str]:
    blocking = [file for file in files if file.kind == "blocked" and file.read().holds(address)]
    for file in blocking:
        if pattern := file.read().pattern_for(address):
            raise UserError(f"the pattern {pattern} in {file.path} blocks that address. Edit the file first.")
        if is_shared(file.path):
            raise UserError(f"{file.path} blocks that address for all of your hosts. Take its line out first.")
    for file in blocking:
        file.drop(address)
    return [file.path for file in blocking]


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
