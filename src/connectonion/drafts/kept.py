"""The folder in which a host keeps one caller's lasting things: its draft, and its sandbox's HOME.

It is outside the project, so that nothing done to the project's files reaches it.
"""

import os
from typing import NamedTuple

from connectonion import address as addresses
from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.drafts.folder import delete_tree
from connectonion.trust.store import TrustStore

_PARTS = ("draft", "home")


class Kept(NamedTuple):
    """What a host keeps for one caller."""

    name: str | None
    address: str
    parts: list[str]  # `draft`, `home` or both


def kept_folder(project: str, address: str) -> str:
    """The real path of a caller's folder, which may not exist yet."""
    keys = addresses.load(os.path.join(project, ".co"))
    if keys is None:
        raise UserError("this project has no key, by which its callers' drafts are found. Restore .co/keys.")
    return os.path.join(os.path.realpath(store.user_dir()), "kept", keys["address"], address)


def remember(project: str, caller: Caller) -> str:
    """Make a caller's folder, and return it. It holds the caller's name, by which it is found after a removal."""
    folder = kept_folder(project, caller.address)
    store.make_private_dir(folder)
    if caller.name and caller.name != _stored_name(folder):
        with store.edit_json(os.path.join(folder, "caller.json")) as stored:
            stored["name"] = caller.name
    return folder


def home(project: str, caller: Caller) -> str:
    """Make the HOME of a caller's sandbox, and return it."""
    folder = os.path.join(remember(project, caller), "home")
    os.makedirs(folder, 0o700, exist_ok=True)
    os.chmod(folder, 0o700)  # the caller may have shut itself out
    return folder


def all_kept(project: str) -> list[Kept]:
    """Each caller that has a draft or a HOME. One that was removed has its last name, unless another has that now."""
    if addresses.load(os.path.join(project, ".co")) is None or not os.path.isdir(top := kept_folder(project, "")):
        return []
    known, found = TrustStore.read(project), []
    for address in filter(addresses.is_address, sorted(os.listdir(top))):
        folder = os.path.join(top, address)
        last_name = _stored_name(folder)
        name = known.name_of(address) or (last_name if last_name and not known.named(last_name) else None)
        if parts := [part for part in _PARTS if os.path.isdir(os.path.join(folder, part))]:
            found.append(Kept(name, address, parts))
    return found


def find(project: str, who: str) -> Kept | None:
    """What is kept for the caller with this name or address."""
    found = [kept for kept in all_kept(project) if who == kept.name or who.lower() == kept.address]
    if len(found) > 1:
        raise UserError(f"several removed callers were named {who}. Use one of: {', '.join(k.address for k in found)}")
    return found[0] if found else None


def check_move(project: str, old: str, new: str) -> None:
    if find(project, old) and find(project, new):
        raise UserError(
            f"{new} has a draft or a HOME here already, which would be lost. Nothing was changed. "
            f"Delete them first with: co trust remove --purge {new}"
        )


def move(project: str, old: str, new: str) -> None:
    """Hand what is kept for one key to another."""
    check_move(project, old, new)
    if find(project, old):
        purge(project, new)
        os.rename(kept_folder(project, old), kept_folder(project, new))


def purge(project: str, address: str) -> None:
    """Delete all that is kept for a caller."""
    remove(kept_folder(project, address))


def remove(folder: str) -> None:
    """Delete a folder. It leaves its place in one step, so that a `kill -9` never leaves half of it in use."""
    gone = f"{folder}.deleted"
    delete_tree(gone)
    if os.path.lexists(folder):
        os.rename(folder, gone)
        delete_tree(gone)


def _stored_name(folder: str) -> str | None:
    name = store.read_json(os.path.join(folder, "caller.json")).get("name")
    return name if isinstance(name, str) else None
