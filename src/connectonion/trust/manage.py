"""The owner's changes to who is trusted. A running host follows each one at once."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from connectonion import address as addresses
from connectonion.core.errors import UsageError, UserError
from connectonion.state.remotes import parse_name
from connectonion.trust import store
from connectonion.trust.lists import AddressList, ListFile, is_shared
from connectonion.trust.store import Invite, TrustStore

_INVITE_ID_CHARS = 8


class ListingRow(NamedTuple):
    """A line of `co trust list`."""

    address: str | None  # or a pattern; None for an invite that nobody has used yet
    name: str | None
    role: str
    via: str
    since: str | None = None
    expires: str | None = None
    id: str | None = None


def resolve(project: str, who: str) -> str:
    """The address that was typed, or that of the caller with this name."""
    if who.strip().lower().startswith("0x"):
        return addresses.parse(who)
    address = TrustStore.read(project).named(who.strip())
    if address is None:
        raise UsageError(f"{who[:80]!r} is neither an address nor a caller's name. See them with: co trust list")
    return address


def add(project: str, address: str, files: Sequence[ListFile], *, name: str | None, approver: bool) -> list[str]:
    """Trust an address, lifting any block. Returns the lists that had to be edited."""
    with TrustStore.edit(project) as known:
        _check_name(known, name, address)
        edited = _unblock(address, files)
        known.put(address, "approver" if approver else "trusted", "owner", name)
    return edited


def block(project: str, address: str) -> None:
    with TrustStore.edit(project) as known:
        known.put(address, "blocked", "owner")


def remove(project: str, address: str, files: Sequence[ListFile]) -> list[str]:
    """Make an address a stranger again. Returns the files that held it."""
    allowing = [file for file in files if file.kind != "blocked"]
    with TrustStore.edit(project) as known:
        edited = [file.path for file in allowing if address in file.read().exact]
        for file in allowing:
            if file.path in edited:
                file.drop(address)
        if known.callers.pop(address, None):
            edited.append(store.path(project))
    return edited


def invite(project: str, *, name: str | None, seconds: float) -> str:
    """Open an invite and return its code, of which only a digest is kept."""
    code = secrets.token_hex(16)
    with TrustStore.edit(project) as known:
        _check_name(known, name, None)
        known.invites[store.digest(code)] = Invite(name, time.time() + seconds)
    return code


def withdraw(project: str, id_or_name: str) -> int:
    """Close the open invites with this id or name, and say how many there were."""
    with TrustStore.edit(project) as known:
        found = [key for key, invite in known.invites.items() if id_or_name in (key[:_INVITE_ID_CHARS], invite.name)]
        for key in found:
            del known.invites[key]
    return len(found)


def listing(project: str, listed: Sequence[AddressList]) -> Iterator[ListingRow]:
    known = TrustStore.read(project)
    for address, record in known.callers.items():
        yield ListingRow(address, record.name, record.role, record.via, since=_utc(record.since))
    for one_list in listed:
        role = "blocked" if one_list.kind == "blocked" else "trusted"
        for entry in (*sorted(one_list.exact), *one_list.patterns):
            yield ListingRow(entry, None, role, one_list.origin)
    for key, invite in known.open_invites().items():
        yield ListingRow(None, invite.name, "invited", "invite", None, _utc(invite.expires), key[:_INVITE_ID_CHARS])


def _check_name(known: TrustStore, name: str | None, address: str | None) -> None:
    """Refuse a name that another caller has, since whitelist entries are bound to names."""
    if name is not None and known.named(parse_name(name)) not in (None, address):
        raise UserError(f"{name} already names {known.named(name)}. Pick another, or run: co trust remove {name}")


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
