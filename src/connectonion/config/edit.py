"""Change host.yaml and keep its comments. Every edit is read back, and saved only if it means what was intended."""

import codecs
import io
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from connectonion.config.document import decode
from connectonion.config.entries import PASTED_LISTS
from connectonion.config.load import TEMPLATE, last_good_path, read_whole, save_last_good, settings_path
from connectonion.config.parse import parse_settings
from connectonion.config.pattern import NeverMatches, Pattern, ends_in_colon, parse_pattern
from connectonion.config.settings import Entry, Role, Settings
from connectonion.core import store
from connectonion.core.errors import UserError

POLICY_KEYS = ("defaults", "secrets", "read", "write", "network", "permissions", "roles")


class Draft:
    """host.yaml during an edit. Each method changes both the YAML and `settings`, which the YAML must read back as."""

    def __init__(self, data: bytes, path: str) -> None:
        self.settings = self._before = parse_settings(data, path)
        self.replaces_broken = False
        self._data, self._path = data, path
        self._text = re.sub(r"\r\n?", "\n", decode(data))
        self._yaml = YAML()
        self._yaml.preserve_quotes, self._yaml.width = True, 1 << 30
        indent = len(found[1]) if (found := re.search(r"(?m)^( +)[^\s#]", self._text)) else 2
        offset = 0 if re.search(r"(?m)^- ", self._text) else indent
        self._yaml.indent(mapping=indent, sequence=offset + 2, offset=offset)
        try:
            self._root = self._yaml.load(self._text) or CommentedMap()
        except (YAMLError, ValueError):
            raise _cannot_edit(path) from None
        self._original = [*self._text.splitlines(), ""]

    @property
    def is_changed(self) -> bool:
        return _meaning(self.settings) != _meaning(self._before)

    def section(self, role: str | None) -> Role | Settings:
        """What the file says of a role, or with None, at its top."""
        return self.settings.roles.get(role, Role()) if role else self.settings

    def entries(self, pattern: Pattern, role: str | None = None) -> list[Entry]:
        return [entry for entry in self.section(role).permissions if _is_pattern(entry.pattern, pattern)]

    def set_entries(self, pattern: Pattern, entries: Sequence[Entry], role: str | None = None) -> None:
        """Replace all of a pattern's entries."""
        others = [entry for entry in self.section(role).permissions if not _is_pattern(entry.pattern, pattern)]
        # One key spells them all, and a deny entry needs its `:*` kept.
        colon = next((entry.pattern for entry in entries if not entry.allowed and ends_in_colon(entry.pattern)), None)
        key = Quoted(colon or str(pattern))
        section = self._change(role, permissions=(*others, *entries))
        permissions = _child(section, "permissions")
        value = _entry(entries[0]) if len(entries) == 1 else _flow(CommentedSeq(map(_entry, entries)))
        places = list(_places(permissions, pattern))
        denies = not all(entry.allowed for entry in entries)
        in_place = entries and places and isinstance(places[0][0], dict)
        if in_place and (not denies or ends_in_colon(places[0][1]) == bool(colon)):
            mapping, old_key = places.pop(0)
            mapping[old_key], entries = value, ()
        for collection, place in reversed(places):
            del collection[place]
        if entries and isinstance(permissions, list):
            permissions.append({key: value})
        elif entries:
            permissions[key] = value
        elif not permissions:
            section["permissions"] = None  # under `{}`, a line typed in by hand would be an error

    def set_paths(self, name: str, paths: Sequence[str], role: str | None = None) -> None:
        """Replace `read` or `write`."""
        self._change(role, **{name: tuple(paths)})[name] = _flow(CommentedSeq(map(Quoted, paths)))

    def take_policy(self, other: "Draft") -> None:
        """Replace each of the `POLICY_KEYS` that another file has."""
        # Comments inside the replaced keys go with them. Only those at the margin are put back.
        self._original = [line if line.startswith("#") else line.partition("#")[0] for line in self._original]
        for name in POLICY_KEYS:
            if name in other._root:
                self._change(None, **{name: getattr(other.settings, name)})[name] = other._root[name]
        if "permissions" in other._root:
            self._change(None, denied_reads=other.settings.denied_reads)

    @property
    def keys(self) -> list[str]:
        return list(map(str, self._root))

    def _change(self, role: str | None, **changes: Any) -> Any:
        """Record what a section must come to mean, and return its YAML."""
        if role is None:
            self.settings = replace(self.settings, **changes)
            return self._root
        changed = replace(self.settings.roles.get(role, Role()), **changes)
        self.settings = replace(self.settings, roles={**self.settings.roles, role: changed})
        return _child(_child(self._root, "roles"), role)

    def render(self) -> bytes:
        """The edited file, in the encoding and line ends that it had."""
        text = "\n".join(_place_comments(self._original, self._dump()))
        if line_end := re.search(r"\r\n?", decode(self._data)):
            text = text.replace("\n", line_end[0])
        encoding = json.detect_encoding(self._data)
        if self._data.startswith(codecs.BOM_UTF16_BE):  # Python would write this machine's byte order
            text, encoding = "\ufeff" + text, "utf-16-be"
        data = text.encode(encoding)
        with suppress(UserError):
            if _meaning(parse_settings(data, self._path)) == _meaning(self.settings):
                return data
        raise _cannot_edit(self._path)

    def _dump(self) -> list[str]:
        stream = io.StringIO()
        if self._root:
            self._yaml.dump(self._root, stream)
        return stream.getvalue().split("\n")


@contextmanager
def editing(project: str, *, repair: bool = False) -> Iterator[Draft]:
    """Edit host.yaml under its lock. An exception, or an edit that changes no meaning, leaves the file alone."""
    path = settings_path(project)
    with store.locked(path):
        draft = open_draft(project, repair=repair)
        yield draft
        if draft.is_changed or draft.replaces_broken:
            data = draft.render()
            _write(path, data)
            save_last_good(project, data)


def open_draft(project: str, *, repair: bool = False) -> Draft:
    """With `repair`, the last good settings stand in for a file that is broken, empty or gone."""
    path = settings_path(project)
    good = read_whole(last_good_path(project), timeout=2) if repair else None
    data = read_whole(path, timeout=2)
    if good is not None and data != good and not _is_usable(data, path):
        draft = Draft(good, path)
        draft.replaces_broken = True
        return draft
    return Draft(TEMPLATE.encode() if data is None else data, path)


def _is_usable(data: bytes | None, path: str) -> bool:
    with suppress(UserError):
        return bool(data and data.strip() and parse_settings(data, path))
    return False


def _cannot_edit(path: str) -> UserError:
    return UserError(f"cannot edit {path} without changing what else it says. Make this change by hand.")


def _meaning(settings: Settings) -> Settings:
    """The settings without the spelling and order of their patterns."""

    def plain(entries: Sequence[Entry]) -> tuple[Entry, ...]:
        return tuple(sorted(map(_respelt, entries), key=lambda entry: entry.pattern))

    roles = {name: replace(role, permissions=plain(role.permissions)) for name, role in settings.roles.items()}
    return replace(settings, permissions=plain(settings.permissions), roles=roles)


def _respelt(entry: Entry) -> Entry:
    colon = ":*" if not entry.allowed and ends_in_colon(entry.pattern) else ""
    return replace(entry, pattern=f"{parse_pattern(entry.pattern, deny=True)}{colon}")


def _is_pattern(key: object, pattern: Pattern) -> bool:
    try:
        return isinstance(key, str) and parse_pattern(key, deny=True) == pattern
    except NeverMatches:
        return False


def _child(mapping: Any, name: str) -> Any:
    if not mapping.get(name):
        mapping[name] = CommentedMap()
    return mapping[name]


def _places(collection: Any, pattern: Pattern) -> Iterator[tuple[Any, Any]]:
    """Each mapping and key, or list and index, where `permissions:` has the pattern."""
    if isinstance(collection, dict):
        for key, value in collection.items():
            if _is_pattern(key, pattern):
                yield collection, key
            elif key in PASTED_LISTS and isinstance(value, list):
                yield from _places(value, pattern)
        return
    for index, item in enumerate(collection):
        if _is_pattern(item, pattern):
            yield collection, index
        elif isinstance(item, dict):
            yield from _places(item, pattern)


def _entry(entry: Entry) -> Any:
    """On one line, so that no cut through it is valid YAML that has lost its `callers` or `expires`."""
    expires = "session_end" if entry.input_only else ""
    if entry.expires_at is not None:
        expires = datetime.fromtimestamp(entry.expires_at, UTC).isoformat().replace("+00:00", "Z")
    optional = {
        "any_args": entry.any_args,
        "sandbox": entry.sandbox,
        "tty": entry.tty,
        "callers": list(map(Quoted, entry.callers)),
        "when": {Quoted(name): Quoted(glob) for name, glob in entry.when.items()},
        "expires": Quoted(expires),
        "reason": Quoted(entry.reason),
    }
    return _flow(CommentedMap({"allowed": entry.allowed} | {name: value for name, value in optional.items() if value}))


def _flow(collection: Any) -> Any:
    collection.fa.set_flow_style()
    return collection


def _place_comments(original: list[str], edited: list[str]) -> list[str]:
    """Mend two habits of ruamel.yaml, which ties each comment to a neighbouring value.

    It puts new lines on the wrong side of nearby comments, and drops the comments of a replaced value.
    """
    start = place = _first_difference(original, edited)
    end = start + len(edited) - len(original)
    if end > start and edited[end:] == original[start:]:  # lines were only added
        is_nested = edited[start].startswith(" ")
        while is_nested and place and original[place - 1][:1] in ("", "#"):  # above the next setting's heading
            place -= 1
        while not is_nested and place < len(original) and re.match(" +#", original[place]):  # below indented notes
            place += 1
        return original[:place] + edited[start:end] + original[place:]
    kept = "\n".join(edited)
    comments = (found[0].strip() for line in original if (found := re.search(r"(^|\s)#.*", line)))
    return edited[:start] + [comment for comment in comments if comment not in kept] + edited[start:]


def _first_difference(old: list[str], new: list[str]) -> int:
    return next(
        (number for number, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)) - 1
    )


def _write(path: str, data: bytes) -> None:
    if not os.path.exists(path):
        store.write_atomic(path, data, 0o644)
        return
    before = os.stat(path)
    store.write_atomic(path, data, stat.S_IMODE(before.st_mode))
    with suppress(PermissionError):
        os.chown(path, before.st_uid, before.st_gid)  # under sudo, the host's user must still be able to read it
    os.chmod(path, stat.S_IMODE(before.st_mode))  # the umask may have narrowed it
