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
from connectonion.config.load import TEMPLATE, read_whole, settings_path
from connectonion.config.parse import parse_settings
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry, Settings
from connectonion.core.errors import UserError
from connectonion.state import store


class Draft:
    """host.yaml during an edit. Each method changes both the YAML and `settings`, which the YAML must read back as."""

    def __init__(self, data: bytes, path: str) -> None:
        self.settings = self._before = parse_settings(data, path)
        self._data, self._path = data, path
        self._text = decode(data).replace("\r\n", "\n")
        self._yaml = YAML()
        self._yaml.preserve_quotes, self._yaml.width = True, 1 << 30
        indent = len(found[1]) if (found := re.search(r"(?m)^( +)[^\s#]", self._text)) else 2
        offset = 0 if re.search(r"(?m)^- ", self._text) else indent
        self._yaml.indent(mapping=indent, sequence=offset + 2, offset=offset)
        self._root = self._yaml.load(self._text) or CommentedMap()
        self._unedited = self._dump()

    @property
    def is_changed(self) -> bool:
        return _meaning(self.settings) != _meaning(self._before)

    def entries(self, pattern: Pattern) -> list[Entry]:
        return [entry for entry in self.settings.permissions if _is_pattern(entry.pattern, pattern)]

    def set_entries(self, pattern: Pattern, entries: Sequence[Entry]) -> None:
        """Replace all of a pattern's entries."""
        others = [entry for entry in self.settings.permissions if not _is_pattern(entry.pattern, pattern)]
        self.settings = replace(self.settings, permissions=(*others, *entries))
        if not self._root.get("permissions"):
            self._root["permissions"] = CommentedMap()
        permissions = self._root["permissions"]
        value = _entry(entries[0]) if len(entries) == 1 else _flow(CommentedSeq(map(_entry, entries)))
        for item in permissions if isinstance(permissions, list) else [permissions]:
            if isinstance(item, dict) and (key := next((key for key in item if _is_pattern(key, pattern)), None)):
                item[key] = value
                return
        if isinstance(permissions, dict):
            permissions[Quoted(str(pattern))] = value
        elif places := [place for place, item in enumerate(permissions) if _is_pattern(item, pattern)]:
            permissions[places[0]] = {Quoted(str(pattern)): value}
        else:
            permissions.append({Quoted(str(pattern)): value})

    def render(self) -> bytes:
        """The edited file, in the encoding and line ends that it had."""
        text = "\n".join(_place_comments(self._text.split("\n"), self._unedited, self._dump()))
        if "\r\n" in decode(self._data):
            text = text.replace("\n", "\r\n")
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
def editing(project: str) -> Iterator[Draft]:
    """Edit host.yaml under its lock. An exception, or an edit that changes no meaning, leaves the file alone."""
    path = settings_path(project)
    with store.locked(path):
        data = read_whole(path, timeout=2)
        try:
            draft = Draft(TEMPLATE.encode() if data is None else data, path)
        except (YAMLError, ValueError):
            raise _cannot_edit(path) from None
        yield draft
        if draft.is_changed:
            _write(path, draft.render())


def _cannot_edit(path: str) -> UserError:
    return UserError(f"cannot edit {path} without changing what else it says. Make this change by hand.")


def _meaning(settings: Settings) -> Settings:
    """The settings without the spelling and order of their patterns."""
    entries = (replace(entry, pattern=str(parse_pattern(entry.pattern))) for entry in settings.permissions)
    return replace(settings, permissions=tuple(sorted(entries, key=lambda entry: entry.pattern)))


def _is_pattern(key: object, pattern: Pattern) -> bool:
    try:
        return isinstance(key, str) and parse_pattern(key) == pattern
    except NeverMatches:
        return False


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


def _place_comments(original: list[str], unedited: list[str], edited: list[str]) -> list[str]:
    """Mend two habits of ruamel.yaml, which ties each comment to the value before it.

    It appends an entry below the comment that heads the next setting, and drops the comments of a replaced value.
    """
    start = top = _first_difference(unedited, edited)
    end = start + len(edited) - len(unedited)
    if end > start and edited[end:] == unedited[start:] and edited[start].startswith(" "):
        while top and edited[top - 1][:1] in ("", "#"):
            top -= 1
        edited = edited[:top] + edited[start:end] + edited[top:start] + edited[end:]
    kept = "\n".join(edited)
    comments = (found[0].strip() for line in original if (found := re.search(r"(^|\s)#.*", line)))
    start = _first_difference(original, edited)
    return edited[:start] + [comment for comment in comments if comment not in kept] + edited[start:]


def _first_difference(old: list[str], new: list[str]) -> int:
    return next((number for number, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new) - 1)


def _write(path: str, data: bytes) -> None:
    if not os.path.exists(path):
        store.write_atomic(path, data, 0o644)
        return
    before = os.stat(path)
    store.write_atomic(path, data, stat.S_IMODE(before.st_mode))
    with suppress(PermissionError):
        os.chown(path, before.st_uid, before.st_gid)  # under sudo, the host's user must still be able to read it
    os.chmod(path, stat.S_IMODE(before.st_mode))  # the umask may have narrowed it
