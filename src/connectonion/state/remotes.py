"""The caller's side of `~/.co`: names for hosts, their groups and keys, and the default relay.

This module imports little, since a cold `co call` passes here.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from connectonion import address as addresses
from connectonion.core import store
from connectonion.core.errors import UsageError, UserError
from connectonion.core.url import checked_url

EVERY_REMOTE = "all"  # as a group, unless the user has made one of that name
_VERSION = 3


class SavedRemote(NamedTuple):
    """A host that the user has named, and the routes to it."""

    name: str
    address: str
    urls: tuple[str, ...] = ()
    relay: str | None = None
    groups: tuple[str, ...] = ()
    key: str | None = None  # the address of a key that was made for this remote alone
    via: str | None = None  # the name of the remote through which it is reached


def saved() -> list[SavedRemote]:
    """Every remote, in order of name."""
    return _remotes_in(store.read_json(remotes_path(), _VERSION))


def find(name_or_address: str) -> SavedRemote | None:
    """The remote with this name or address. Of several names for one address, one that has a route wins."""
    wanted = name_or_address.strip()
    matches = [remote for remote in saved() if remote.name == wanted or remote.address == wanted.lower()]
    return max(matches, key=lambda remote: (bool(remote.urls), bool(remote.relay)), default=None)


def named(name_or_address: str) -> SavedRemote | None:
    """The remote with this name, which must exist. None for an address."""
    if name_or_address.strip().lower().startswith("0x"):
        return None
    return find(name_or_address) or _refuse_unknown(name_or_address)


def middles(remote: SavedRemote | None) -> list[SavedRemote]:
    """The remotes through which this one is reached, the nearest to it first. Raises UserError."""
    chain = [remote] if remote else []
    while chain and (name := chain[-1].via):
        if name in (each.name for each in chain):
            raise UserError(f"remotes are reached via each other in a circle: {', '.join(each.name for each in chain)}")
        if not (middle := find(name)):
            raise UserError(f"{chain[-1].name} is reached via {name[:80]!r}, which is no name in `co remote list`")
        chain.append(middle)
    return chain[1:]


def is_group(text: str) -> bool:
    """Whether what stands for a host is `@GROUP` or `a,b,c`."""
    return text.startswith("@") or "," in text


def group(text: str | Iterable[str]) -> list[SavedRemote]:
    """The hosts of a group in order of name, or of a list of names, addresses and @groups in its own order.

    Each host comes once however many names it has, so that a call runs once on each. In a group, the name that uses
    your usual key wins over one with a key of its own, which may be an agent's.
    """
    known = {remote.name: remote for remote in saved()}
    members: list[SavedRemote] = []
    if isinstance(text, str):
        text = text.split(",") if "," in text else ["@" + text.removeprefix("@")]
    if not (items := [str(item).strip() for item in text]):
        raise UsageError("the list of hosts is empty")
    for item in items:
        if item.startswith("@"):
            found = [remote for remote in known.values() if item[1:] in remote.groups]
            if not (found := found or (list(known.values()) if item[1:] == EVERY_REMOTE else [])):
                raise UsageError(
                    f"no remote is in the group {item[1:]!r}. Add one with: co remote add NAME ADDRESS --group GROUP"
                )
            usual = {remote.address for remote in found if not remote.key}
            members += (remote for remote in found if not remote.key or remote.address not in usual)
        elif item.lower().startswith("0x"):
            address = addresses.parse(item)
            members.append((find(address) or SavedRemote(address, address))._replace(name=address, key=None))
        else:
            members.append(known.get(item) or _refuse_unknown(item))
    unique: dict[str, SavedRemote] = {}
    for member in members:
        unique.setdefault(member.address, member)
    return list(unique.values())


def save(remote: SavedRemote) -> None:
    """Add a remote, or replace what is saved under its name. A name never moves to another host unasked."""
    name, address = parse_name(remote.name), addresses.parse(remote.address)
    record = {
        "address": address,
        "urls": list(dict.fromkeys(map(checked_url, remote.urls))),
        "relay": None if remote.relay is None else checked_url(remote.relay),
        "groups": sorted({parse_name(group.removeprefix("@")) for group in remote.groups}),
    }
    if remote.key:
        record["key"] = remote.key
    if remote.via:
        record["via"] = middles(remote)[0].name
    with _edit() as stored:
        for other in _remotes_in(stored):
            if other.name == name and other.address != address:
                raise UserError(f"{name} already names {other.address}. Free it first with: co remote remove {name}")
        stored.setdefault("remotes", {})[name] = record


def remove(name: str) -> None:
    with _edit() as stored:
        if all(remote.name != name for remote in _remotes_in(stored)):
            raise UserError(f"no remote is named {name!r}. See them with: co remote list")
        if beyond := [remote.name for remote in _remotes_in(stored) if remote.via == name]:
            raise UserError(
                f"these are reached via {name}, so remove them or give them another --via: {', '.join(beyond)}"
            )
        del stored["remotes"][name]


def keys_for(remote: SavedRemote | None = None) -> addresses.Keys:
    """The identity to call with: `CO_KEY`, else the remote's own key, else the user's, which is made if need be."""
    if "CO_KEY" in os.environ:
        return addresses.from_text(os.environ["CO_KEY"], "CO_KEY")
    if remote is None or remote.key is None:
        return addresses.load_or_create(store.user_dir())
    path = _key_path(remote.key)
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return addresses.from_text(file.read(4096), path)
    except OSError as error:
        raise UserError(
            f"cannot read {remote.name}'s own key {path}: {error.strerror}. Restore it, or join with --new-key."
        ) from None


def key_path_for(remote: SavedRemote | None) -> str:
    """The file that `keys_for` reads, unless `CO_KEY` is set."""
    return _key_path(remote.key) if remote and remote.key else addresses.key_path(store.user_dir())


@contextmanager
def joining(new_keys: addresses.Keys | None) -> Iterator[None]:
    """Around the spending of an invite: show first that a remote can be saved, and store its new key if it has one."""
    with _edit():
        pass
    if new_keys is None:
        yield
        return
    store.write_atomic(_key_path(new_keys["address"]), f"{addresses.to_text(new_keys)}\n".encode())
    try:
        yield
    finally:
        if all(remote.key != new_keys["address"] for remote in saved()):
            _delete_key(new_keys["address"])


def tidy_name(wanted: str | None, address: str) -> str:
    """A valid name close to the one that a host suggests."""
    name = re.sub(r"[^\w.-]+", "-", wanted or "").lstrip("_.-")[:40].rstrip(".-")
    return name if _is_name(name) else f"host-{address[2:8]}"


def free_name(wanted: str | None, address: str) -> str:
    """As `tidy_name`, with a number added if a remote has that name."""
    stem, taken = tidy_name(wanted, address), {remote.name for remote in saved()}
    name, count = stem, 1
    while name in taken:
        count += 1
        name = f"{stem}-{count}"
    return name


def default_relay() -> str | None:
    """`CO_RELAY`, else what `co remote relay` saved."""
    relay = os.environ.get("CO_RELAY", "").strip() or store.read_json(config_path()).get("relay")
    if not isinstance(relay, str | None):
        raise UserError(f"the relay in {config_path()} is not a URL. Set it again with: co remote relay URL")
    return relay or None


def set_default_relay(url: str | None) -> None:
    with store.edit_json(config_path()) as config:
        config["relay"] = None if url is None else checked_url(url)


def parse_name(text: str) -> str:
    """A name for a host, a group or a caller: one shell word that cannot pass for an address or an option."""
    if not _is_name(text):
        raise UsageError(
            f"{text[:80]!r} cannot be a name: use up to 64 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit but not with 0x"
        )
    return text


def _refuse_unknown(text: str) -> NoReturn:
    raise UsageError(f"{text[:80]!r} is neither an address (0x and 64 hex digits) nor a name in `co remote list`")


def _is_name(text: str) -> bool:
    return re.fullmatch(r"(?!0[xX])[^\W_][\w.-]{0,63}", text) is not None


@contextmanager
def _edit() -> Iterator[dict[str, Any]]:
    """Change the stored remotes. A key that none of them uses any more is deleted."""
    with store.edit_json(remotes_path(), _VERSION) as stored:
        before = {remote.key for remote in _remotes_in(stored) if remote.key}
        yield stored
        after = {remote.key for remote in _remotes_in(stored) if remote.key}
    for key in before - after:
        _delete_key(key)


def _remotes_in(stored: Mapping[str, Any]) -> list[SavedRemote]:
    records = stored.get("remotes", {})
    if not isinstance(records, dict):
        raise UserError(f"{remotes_path()} is damaged. Mend it, or move it away to start afresh.")
    return [_remote(name, records[name]) for name in sorted(records)]


def _remote(name: str, record: Any) -> SavedRemote:
    match record:
        case {"address": str(address), "urls": list(urls), "relay": str() | None as relay, "groups": list(groups)}:
            key, via = record.get("key"), record.get("via")
            is_key = key is None or (isinstance(key, str) and addresses.is_address(key))
            is_text = all(isinstance(text, str) for text in [*urls, *groups, "" if via is None else via])
            if is_key and is_text and addresses.is_address(address):
                return SavedRemote(name, addresses.parse(address), tuple(urls), relay, tuple(groups), key, via)
    raise UserError(f"{remotes_path()} is damaged at {name!r}. Mend it, or move it away to start afresh.")


def remotes_path() -> str:
    return os.path.join(store.user_dir(), "remotes.json")


def _key_path(address: str) -> str:
    return os.path.join(store.user_dir(), "keys", f"{address}.key")


def _delete_key(address: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(_key_path(address))


def config_path() -> str:
    return os.path.join(store.user_dir(), "config.json")
