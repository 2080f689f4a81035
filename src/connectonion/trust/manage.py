"""The owner's changes to who is trusted. A running host follows each one at once."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from connectonion import address as addresses
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import spell_duration, utc_time
from connectonion.state.remotes import parse_name
from connectonion.trust import store
from connectonion.trust.lists import AddressList, ListFile, is_shared
from connectonion.trust.store import CallerRecord, Invite, StoredRole, TrustStore

INVITE_ID_CHARS = 8


class ListingRow(NamedTuple):
    """A line of `co trust list`."""

    address: str | None  # or a pattern; None for an invite that nobody has used yet
    name: str | None
    role: str
    via: str
    since: str | None = None
    expires: str | None = None
    id: str | None = None
    gives: str | None = None  # an invite's role and length of access


def resolve(project: str, who: str) -> str:
    """The address that was typed, or that of the caller with this name."""
    if who.strip().lower().startswith("0x"):
        return addresses.parse(who)
    address = TrustStore.read(project).named(who.strip())
    if address is None:
        raise UsageError(f"{who[:80]!r} is neither an address nor a caller's name. See them with: co trust list")
    return address


def add(
    project: str,
    address: str,
    files: Sequence[ListFile] = (),
    *,
    name: str | None = None,
    approver: bool = False,
    admin: bool = False,
    **limits: Any,
) -> list[str]:
    """Trust an address, lifting any block. Returns the lists that had to be edited.

    `limits` may give `named_role` and `expires`, or lift one with None. The caller keeps what is not given.
    """
    with TrustStore.edit(project) as known:
        check_name(known, name, address)
        edited = _unblock(address, files)
        role: StoredRole = "approver" if approver else "trusted"
        if admin or (known.caller(address).role == "admin" and not approver and "named_role" not in limits):
            role = "admin"
        if role != "trusted":
            limits["named_role"] = None
        known.put(address, role, "owner", name, **limits)
    return edited


def block(project: str, address: str) -> None:
    with TrustStore.edit(project) as known:
        known.put(address, "blocked", "owner")


def remove(project: str, address: str, files: Sequence[ListFile]) -> list[str]:
    """Make an address a stranger again. Returns the files that held it."""
    with TrustStore.edit(project) as known:
        edited = _unlist(address, known.callers.get(address), files)
        if known.callers.pop(address, None):
            edited.append(store.path(project))
    return edited


def expire(project: str, address: str) -> None:
    """End a known caller's access now. Unlike a removal, this keeps its name from passing to another key."""
    with TrustStore.edit(project) as known:
        known.callers[address] = known.callers[address]._replace(expires=time.time())


def replace(project: str, old: str, new: str, files: Sequence[ListFile]) -> list[str]:
    """Move a caller's record to a new key, and make the old one a stranger. Returns the lists that were edited."""
    with TrustStore.edit(project) as known:
        check_replacement(known, old, new, files)
        edited = _unlist(old, known.callers[old], files)
        record = known.callers.pop(old)
        known.callers[new] = record._replace(former_addresses=(*record.former_addresses, old))
        known.reclaim(new)
        if record.role == "blocked":  # both keys stay blocked until the owner adds the caller again
            known.callers[old] = record._replace(name=None, former_addresses=())
    return edited


def invite(
    project: str,
    *,
    name: str | None,
    seconds: float,
    role: str | None = None,
    access_seconds: float | None = None,
    admin: bool = False,
) -> str:
    """Open an invite for `seconds` and return its code, of which only a digest is kept."""
    code = secrets.token_hex(16)
    with TrustStore.edit(project) as known:
        check_name(known, name, expired_holder(known, name))
        known.invites[store.digest(code)] = Invite(name, time.time() + seconds, role, access_seconds, admin)
    return code


def expired_holder(known: TrustStore, name: str | None) -> str | None:
    """The address of the expired caller with this name, whom an invite for that name renews."""
    address = known.named(name) if name else None
    return address if address and known.callers[address].has_expired else None


def withdraw(project: str, id_or_name: str) -> int:
    """Close the open invites with this id or name, and say how many there were."""
    with TrustStore.edit(project) as known:
        found = [key for key, invite in known.invites.items() if id_or_name in (key[:INVITE_ID_CHARS], invite.name)]
        for key in found:
            del known.invites[key]
    return len(found)


def listing(project: str, listed: Sequence[AddressList]) -> Iterator[ListingRow]:
    """The rows of `co trust list`: known callers, then listed addresses, then open invites."""
    known = TrustStore.read(project)
    for address, record in known.callers.items():
        expires = None if record.expires is None else utc_time(record.expires)
        yield ListingRow(address, record.name, known.caller(address).role, record.via, utc_time(record.since), expires)
    for one_list in listed:
        role = "blocked" if one_list.kind == "blocked" else "trusted"
        for entry in (*sorted(one_list.exact), *one_list.patterns):
            yield ListingRow(entry, None, role, one_list.origin)
    for key, invite in known.open_invites().items():
        invite_id, gives = key[:INVITE_ID_CHARS], "admin" if invite.admin else invite.named_role or "trusted"
        if invite.access_seconds:
            gives += f" for {spell_duration(invite.access_seconds)}"
        yield ListingRow(None, invite.name, "invited", "invite", None, utc_time(invite.expires), invite_id, gives)


def check_name(known: TrustStore, name: str | None, address: str | None) -> None:
    """Refuse a name that another caller has, since whitelist entries are bound to names."""
    if name is not None and known.named(parse_name(name)) not in (None, address):
        raise UserError(f"{name} already names {known.named(name)}. Pick another, or run: co trust remove {name}")


def check_replacement(known: TrustStore, old: str, new: str, files: Sequence[ListFile]) -> None:
    if old not in known.callers:
        raise UserError(f"{old} was never added or invited, so there is nothing to move. Use: co trust add {new}")
    if new in known.callers or any(file.kind == "blocked" and file.read().holds(new) for file in files):
        raise UserError(f"{new} is already a caller, or blocked. See: co trust list")
    check_not_widened(old, known.callers[old], files)


def check_not_widened(address: str, record: CallerRecord | None, files: Sequence[ListFile]) -> None:
    """Refuse to forget a caller's role or expiry while a pattern would let it in with neither."""
    for file in files:
        if record and record.is_limited and file.kind != "blocked" and (pattern := file.read().pattern_for(address)):
            raise UserError(
                f"the pattern {pattern} in {file.path} would then let it in with no role and no expiry. "
                f"Nothing was changed. To keep it out, run: co trust block {address}"
            )


def _unlist(address: str, record: CallerRecord | None, files: Sequence[ListFile]) -> list[str]:
    """Take an address out of each list that admits it, and return their paths."""
    check_not_widened(address, record, files)
    holding = [file for file in files if file.kind != "blocked" and address in file.read().exact]
    for file in holding:
        file.drop(address)
    return [file.path for file in holding]


def _unblock(address: str, files: Sequence[ListFile]) -> list[str]:
    """Take an address out of the project's blocklists, and return their paths."""
    blocking = [file for file in files if file.kind == "blocked" and file.read().holds(address)]
    for file in blocking:
        if pattern := file.read().pattern_for(address):
            raise UserError(f"the pattern {pattern} in {file.path} blocks that address. Edit the file first.")
        if is_shared(file.path):
            raise UserError(f"{file.path} blocks that address for all of your hosts. Take its line out first.")
    for file in blocking:
        file.drop(address)
    return [file.path for file in blocking]
