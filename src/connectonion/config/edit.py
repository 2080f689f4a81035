"""Change host.yaml and keep its comments. Every edit is read back, and saved only if it means what was intended."""

import codecs
import io
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from connectonion.config.document import decode
from connectonion.config.entries import PASTED_LISTS
from connectonion.config.load import TEMPLATE, check_not_lost, last_good_path, read_whole, save_last_good, settings_path
from connectonion.config.parse import parse_settings
from connectonion.config.pattern import NeverMatches, Pattern, ends_in_colon, parse_pattern
from connectonion.config.settings import Entry, Role, Settings
from connectonion.core import store
from connectonion.core.errors import UserError

POLICY_KEYS = ("defaults", "secrets", "public", "read", "write", "network", "forward", "listen", "permissions", "roles")


class SettingsEdit:
    """host.yaml during an edit. Each method changes both the YAML and `settings`, and `render` compares the two."""

    def __init__(self, data: bytes, path: str) -> None:
        self.settings = self._before = parse_settings(data, path)
        self.replaces_broken = False
        self._data, self._path = data, path
        self._pattern_of = cache(_pattern_of)  # an edit compares every entry several times
        text = re.sub(r"\r\n?", "\n", decode(data))
        self._yaml = _yaml_indented_as(text)
        try:
            self._root = self._yaml.load(text) or CommentedMap()
        except (YAMLError, ValueError):
            raise _cannot_edit(path) from None
        self._original = [*text.splitlines(), ""]

    @property
    def is_changed(self) -> bool:
        return self._meaning(self.settings) != self._meaning(self._before)

    def section(self, role: str | None) -> Role | Settings:
        """What the file says of a role, or with None, at its top."""
        return self.settings.roles.get(role, Role()) if role else self.settings

    def entries(self, pattern: Pattern, role: str | None = None) -> list[Entry]:
        return [entry for entry in self.section(role).permissions if self._pattern_of(entry.pattern) == pattern]

    def set_entries(self, pattern: Pattern, entries: Sequence[Entry], role: str | None = None) -> None:
        """Replace all of a pattern's entries. With none, the pattern is removed."""
        others = [entry for entry in self.section(role).permissions if self._pattern_of(entry.pattern) != pattern]
        section = self._change(role, permissions=(*others, *entries))
        permissions = _child(section, "permissions")
        places = list(self._places(permissions, pattern))
        # All of the entries go under one key, which must end in `:*` if a deny entry among them does.
        colon_key = next((entry.pattern for entry in entries if _denies_with_colon(entry)), None)
        is_written = bool(entries and places) and _can_reuse(*places[0], entries, needs_colon=bool(colon_key))
        if is_written:
            mapping, key = places.pop(0)
            mapping[key] = _entries_yaml(entries)
        for collection, place in reversed(places):
            del collection[place]
        if entries and not is_written:
            _append(permissions, Quoted(colon_key or str(pattern)), _entries_yaml(entries))
        elif not permissions:
            section["permissions"] = None  # under `{}`, a line typed in by hand would be an error

    def set_paths(self, name: str, paths: Sequence[str], role: str | None = None) -> None:
        """Replace a list, such as `read` or `forward`."""
        are_ports = name in ("forward", "listen")
        items = (int(path) if are_ports and path.isdecimal() else Quoted(path) for path in paths)
        self._change(role, **{name: tuple(paths)})[name] = _flow(CommentedSeq(items))

    def set_browser_shared(self, shared: Sequence[str]) -> None:
        browser = replace(self.settings.browser, shared=tuple(shared))
        _child(self._change(None, browser=browser), "browser")["shared"] = _flow(CommentedSeq(map(Quoted, shared)))

    def take_policy(self, other: "SettingsEdit") -> None:
        """Replace each of the `POLICY_KEYS` that another file has."""
        # Comments inside the replaced keys go with them. Only those at the margin are put back.
        self._original = [line if line.startswith("#") else line.partition("#")[0] for line in self._original]
        for name in POLICY_KEYS:
            if name in other._root:
                self._change(None, **{name: getattr(other.settings, name)})[name] = other._root[name]
        if "permissions" in other._root:
            self._change(None, denied_reads=other.settings.denied_reads, denied_writes=other.settings.denied_writes)

    @property
    def keys(self) -> list[str]:
        return list(map(str, self._root))

    def render(self) -> bytes:
        """The edited file, in the encoding and line ends that it had. Raises UserError if it reads back wrong."""
        text = "\n".join(_place_comments(self._original, self._dump()))
        if line_end := re.search(r"\r\n?", decode(self._data)):
            text = text.replace("\n", line_end[0])
        encoding = json.detect_encoding(self._data)
        if self._data.startswith(codecs.BOM_UTF16_BE):  # Python would write this machine's byte order
            text, encoding = "\ufeff" + text, "utf-16-be"
        data = text.encode(encoding)
        with suppress(UserError):
            if self._meaning(parse_settings(data, self._path)) == self._meaning(self.settings):
                return data
        raise _cannot_edit(self._path)

    def _change(self, role: str | None, **changes: Any) -> Any:
        """Apply changes to `settings`, for a role or the top of the file, and return the YAML mapping to change too."""
        if role is None:
            self.settings = replace(self.settings, **changes)
            return self._root
        changed = replace(self.settings.roles.get(role, Role()), **changes)
        self.settings = replace(self.settings, roles={**self.settings.roles, role: changed})
        return _child(_child(self._root, "roles"), role)

    def _places(self, collection: Any, pattern: Pattern) -> Iterator[tuple[Any, Any]]:
        """Each mapping and key, or list and index, where `permissions:` has the pattern."""
        if isinstance(collection, dict):
            for key, value in collection.items():
                if isinstance(key, str) and self._pattern_of(key) == pattern:
                    yield collection, key
                elif key in PASTED_LISTS and isinstance(value, list):
                    yield from self._places(value, pattern)
            return
        for index, item in enumerate(collection):
            if isinstance(item, str) and self._pattern_of(item) == pattern:
                yield collection, index
            elif isinstance(item, dict):
                yield from self._places(item, pattern)

    def _meaning(self, settings: Settings) -> object:
        """A value that is equal for settings that differ only in the spelling and order of their patterns."""

        def by_pattern(entries: Sequence[Entry]) -> object:
            found = defaultdict(list)
            for entry in entries:
                found[self._pattern_of(entry.pattern), _denies_with_colon(entry)].append(replace(entry, pattern=""))
            return found

        roles = {
            name: (replace(role, permissions=()), by_pattern(role.permissions)) for name, role in settings.roles.items()
        }
        return replace(settings, permissions=(), roles={}), by_pattern(settings.permissions), roles

    def _dump(self) -> list[str]:
        stream = io.StringIO()
        if self._root:
            self._yaml.dump(self._root, stream)
        return stream.getvalue().split("\n")


@contextmanager
def editing(project: str, *, repair: bool = False) -> Iterator[SettingsEdit]:
    """Edit host.yaml under its lock. An exception, or an edit that changes no meaning, leaves the file alone."""
    path = settings_path(project)
    with store.locked(path):
        edit = begin_edit(project, repair=repair)
        yield edit
        if edit.is_changed or edit.replaces_broken:
            data = edit.render()
            _write(path, data)
            save_last_good(project, data)


def begin_edit(project: str, *, repair: bool = False) -> SettingsEdit:
    """Begin an edit of a project's host.yaml. With `repair`, the last good copy stands in for a broken or lost file."""
    path = settings_path(project)
    good = read_whole(last_good_path(project), timeout=2) if repair else None
    data = read_whole(path, timeout=2)
    if good is not None and data != good and not _is_usable(data, path):
        edit = SettingsEdit(good, path)
        edit.replaces_broken = True
        return edit
    if not data:
        check_not_lost(project)
    return SettingsEdit(TEMPLATE.encode() if data is None else data, path)


def _is_usable(data: bytes | None, path: str) -> bool:
    with suppress(UserError):
        return bool(data and data.strip() and parse_settings(data, path))
    return False


def _cannot_edit(path: str) -> UserError:
    return UserError(f"cannot edit {path} without changing what else it says. Make this change by hand.")


def _yaml_indented_as(text: str) -> YAML:
    """A reader and writer that keeps quotes and long lines, and indents as this text does."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1 << 30
    first_indent = re.search(r"(?m)^( +)[^\s#]", text)
    indent = len(first_indent[1]) if first_indent else 2
    offset = 0 if re.search(r"(?m)^- ", text) else indent
    yaml.indent(mapping=indent, sequence=offset + 2, offset=offset)
    return yaml


def _pattern_of(text: str) -> Pattern | None:
    """The pattern of an allow or a deny entry, or None for text that is neither."""
    try:
        return parse_pattern(text, deny=True)
    except NeverMatches:
        return None


def _denies_with_colon(entry: Entry) -> bool:
    return not entry.allowed and ends_in_colon(entry.pattern)


def _can_reuse(collection: Any, key: Any, entries: Sequence[Entry], *, needs_colon: bool) -> bool:
    """Whether entries can go under a key that is already there. A key's `:*` matters only to a deny entry."""
    if not isinstance(collection, dict):
        return False
    return all(entry.allowed for entry in entries) or ends_in_colon(key) == needs_colon


def _child(mapping: Any, name: str) -> Any:
    if not mapping.get(name):
        mapping[name] = CommentedMap()
    return mapping[name]


def _append(permissions: Any, key: str, value: Any) -> None:
    if isinstance(permissions, list):
        permissions.append({key: value})
    else:
        permissions[key] = value


def _entries_yaml(entries: Sequence[Entry]) -> Any:
    return _entry_yaml(entries[0]) if len(entries) == 1 else _flow(CommentedSeq(map(_entry_yaml, entries)))


def _entry_yaml(entry: Entry) -> Any:
    """An entry on one line, so that a half-written file cannot be valid and lack its `callers` or `expires`."""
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
    """The edited lines, with the comments back in place. ruamel.yaml ties each comment to a neighbouring value.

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
    """The index of the first line that differs, or else of the shorter list's last line."""
    shared = min(len(old), len(new))
    return next((index for index in range(shared) if old[index] != new[index]), shared - 1)


def _write(path: str, data: bytes) -> None:
    """Replace the file, and keep its mode and owner."""
    if not os.path.exists(path):
        store.write_atomic(path, data, 0o644)
        return
    before = os.stat(path)
    store.write_atomic(path, data, stat.S_IMODE(before.st_mode))
    with suppress(PermissionError):
        os.chown(path, before.st_uid, before.st_gid)  # under sudo, the host's user must still be able to read it
    os.chmod(path, stat.S_IMODE(before.st_mode))  # the umask may have narrowed it
