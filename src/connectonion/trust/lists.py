"""Upstream's files of addresses: one a line, `#` for comments and `*` for any run of characters."""

import json
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from connectonion import address as addresses
from connectonion.config.load import read_whole
from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.errors import UsageError, UserError

ListKind = Literal["admin", "whitelisted", "contact", "blocked"]
_FILES: dict[ListKind, str] = {
    "blocked": "blocklist.txt",
    "admin": "admins.txt",
    "whitelisted": "whitelist.txt",
    "contact": "contacts.txt",
}
_ADDRESS_OR_PATTERN = re.compile(r"0x[0-9a-f]{64}(?![0-9a-f])|0x[0-9a-f]*\*[0-9a-f*]*")
_MOST_WARNINGS = 10
_SAVE_SECONDS = 0.1


class AddressList(NamedTuple):
    """The addresses and patterns of one list. `origin` is its path, or the argument of `host()` that gave it."""

    kind: ListKind
    origin: str
    exact: frozenset[str]
    patterns: tuple[str, ...]
    warnings: tuple[str, ...] = ()  # about lines that do not mean what they seem to

    def pattern_for(self, address: str) -> str | None:
        return next((pattern for pattern in self.patterns if fnmatchcase(address, pattern)), None)

    def holds(self, address: str) -> bool:
        return address in self.exact or self.pattern_for(address) is not None


class ListFile(NamedTuple):
    """A list on disk."""

    kind: ListKind
    path: str

    def read(self) -> AddressList:
        entries, warnings = [], []
        for number, line in enumerate(read_text(self.path).splitlines(), 1):
            text = _without_comment(line)
            found = self._entries(text)
            entries += found
            if text and len(found) < max(text.count("0x"), 1):
                warnings.append(f"{self.path}, line {number}: {self._advice(line, found)}")
        return _address_list(self.kind, self.path, entries)._replace(warnings=tuple(warnings[:_MOST_WARNINGS]))

    def drop(self, address: str) -> None:
        """Take out the address, and keep the other lines as they were written."""
        with store.locked(self.path):
            kept = []
            for line in read_text(self.path).splitlines(keepends=True):
                found = self._entries(_without_comment(line))
                if address not in found:
                    kept.append(line)
                elif set(found) != {address}:  # the line blocks others too
                    kept.append(re.sub(address, "", line, flags=re.IGNORECASE))
            data = "".join(kept).encode(errors="surrogateescape")
            store.write_atomic(self.path, data, stat.S_IMODE(os.stat(self.path).st_mode))

    def _entries(self, text: str) -> list[str]:
        """A line's addresses and patterns. Any address on a line is blocked, but only one that starts it is trusted."""
        if _is_pattern(text):
            return [text]
        if self.kind == "blocked":
            return _ADDRESS_OR_PATTERN.findall(text)
        first = text.split()[0].rstrip(",") if text else ""
        return [first] if addresses.is_address(first) else []

    def _advice(self, line: str, found: list[str]) -> str:
        what = f"part of {line.strip()[:80]!r}" if found else repr(line.strip()[:80])
        effect = "blocks" if self.kind == "blocked" else "admits"
        return f"{what} {effect} nobody. Start each line with one whole address (0x and 64 hex digits), or with #"


def is_shared(path: str) -> bool:
    """Whether a list is in `~/.co`, where it serves all of a user's hosts."""
    return os.path.dirname(path) == store.user_dir()


def folders(project: str) -> list[str]:
    """The two folders that may hold lists: the project's `.co/` and the user's."""
    return [os.path.join(project, ".co"), store.user_dir()]


def paths_in(folder: str) -> list[str]:
    """The paths at which a folder may have lists."""
    return [file.path for file in _usual(folder)]


def present(project: str) -> list[ListFile]:
    """The lists with upstream's file names that exist. One that may exist but is out of reach is included, so that
    reading it fails.

    Of those in `~/.co` only the blocklist counts, or an address that one host was meant for would get into all.
    """
    own, home = (_usual(folder) for folder in folders(project))
    return [file for file in (*own, *(file for file in home if file.kind == "blocked")) if not _absent(file.path)]


def ignored_in_home(named: Collection[ListFile]) -> Iterator[str]:
    """A warning for each list in `~/.co` that seems to admit somebody, unless it is one of those `named`."""
    for file in _usual(store.user_dir()):
        with suppress(UserError):
            is_ignored = file.kind != "blocked" and file.path not in (each.path for each in named)
            if is_ignored and ((listed := file.read()).exact or listed.patterns):
                yield f"{file.path} admits nobody, since lists in ~/.co only block. Add a caller with: co trust add"


def _usual(folder: str) -> list[ListFile]:
    return [ListFile(kind, os.path.join(folder, name)) for kind, name in _FILES.items()]


def configured(project: str, settings: Settings) -> list[ListFile]:
    """The usual lists that exist, and those that host.yaml names."""
    named: dict[ListKind, str | None] = {"whitelisted": settings.whitelist, "blocked": settings.blacklist}
    files = present(project) + [from_setting(project, kind, path) for kind, path in named.items() if path]
    return list(dict.fromkeys(files))


def from_setting(project: str, kind: ListKind, path: store.StrPath) -> ListFile:
    """A list that `whitelist` or `blacklist` names."""
    return ListFile(kind, os.path.normpath(os.path.join(project, os.path.expanduser(path))))


def from_argument(kind: ListKind, origin: str, values: Iterable[object]) -> AddressList:
    """A list passed to `host()`. Raises UsageError for an item that is neither an address nor a pattern."""
    entries = [str(value).strip().lower() for value in values]
    for entry in entries:
        if not addresses.is_address(entry) and not _is_pattern(entry):
            raise UsageError(f"{origin} holds {entry[:80]!r}, which is not an address: expected 0x and 64 hex digits")
    return _address_list(kind, origin, entries)


def read_text(path: str) -> str:
    """A file's text, once nobody is writing it. Bytes that are not UTF-8, as in a Latin-1 comment, are kept as such."""
    data = read_whole(path, timeout=0 if _is_old(path) else _SAVE_SECONDS)
    if data is None:
        raise UserError(f"cannot read {path}: No such file or directory")
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError:
        raise UserError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def _is_old(path: str) -> bool:
    """Whether the file last changed too long ago for a save to be worth waiting for, which stalls the host's loop."""
    try:
        return abs(time.time() - os.stat(path).st_ctime) > _SAVE_SECONDS
    except OSError:
        return True


def _address_list(kind: ListKind, origin: str, entries: list[str]) -> AddressList:
    patterns = () if kind == "admin" else tuple(filter(_is_pattern, entries))
    return AddressList(kind, origin, frozenset(filter(addresses.is_address, entries)), patterns)


def _without_comment(line: str) -> str:
    return line.partition("#")[0].strip().lower()


def _is_pattern(entry: str) -> bool:
    """Whether it has a `*` and could match an address, which starts with 0x."""
    return "*" in entry and entry.startswith(("*", "0*", "0x")) and set(entry) <= set("*x0123456789abcdef")


def _absent(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
