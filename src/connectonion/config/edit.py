"""Change one pattern of host.yaml by splicing its text, so that comments and layout stay as the owner left them."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import yaml
from yaml import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from connectonion.config.document import compose, decode, encoding_of, pairs
from connectonion.config.entries import items
from connectonion.config.load import parse_settings, settings_path
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry, Settings
from connectonion.config.snapshot import read_whole
from connectonion.config.template import TEMPLATE
from connectonion.core.errors import UserError
from connectonion.state import store

Change = Callable[[list[Entry], Settings], list[Entry]]


def edit_entries(project: str, pattern: Pattern, change: Change) -> bool:
    """Replace a pattern's entries with what `change` makes of them. False if that changes nothing."""
    path = settings_path(project)
    with store.locked(path):
        data = read_whole(path, patience=2)
        data = TEMPLATE.encode() if data is None else data
        before = parse_settings(data, path)
        old, others = _partition(before, pattern)
        new = change(old, before)
        if _meaning(new) == _meaning(old):
            return False
        key, value = _quoted(str(pattern)), _render(new)
        for text in _candidates(decode(data), pattern, key, value):
            with suppress(UserError):
                after = parse_settings(edited := text.encode(encoding_of(data)), path)
                written, kept = _partition(after, pattern)
                if (_meaning(written), _meaning(kept), _rest(after)) == (
                    _meaning(new),
                    _meaning(others),
                    _rest(before),
                ):
                    break
        else:
            raise UserError(f"cannot edit {path} safely. Put this under `permissions:` by hand: {key}: {value}")
        _write(path, edited)
    return True


def _partition(settings: Settings, pattern: Pattern) -> tuple[list[Entry], list[Entry]]:
    same: list[Entry] = []
    others: list[Entry] = []
    for entry in settings.permissions:
        (same if parse_pattern(entry.pattern) == pattern else others).append(entry)
    return same, others


def _meaning(entries: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, pattern=str(parse_pattern(entry.pattern)), line=None) for entry in entries]


def _rest(settings: Settings) -> Settings:
    return replace(settings, permissions=(), warnings=())


def _write(path: str, data: bytes) -> None:
    if not os.path.exists(path):
        store.write_atomic(path, data, 0o644)
        return
    before = os.stat(path)
    store.write_atomic(path, data, stat.S_IMODE(before.st_mode))
    with suppress(PermissionError):
        os.chown(path, before.st_uid, before.st_gid)  # under sudo, the host's user must still be able to read it
    os.chmod(path, stat.S_IMODE(before.st_mode))  # the umask has had its say


def _quoted(text: str) -> str:
    return yaml.dump(text, default_style='"', allow_unicode=True, width=1 << 30).strip()


def _render(entries: Sequence[Entry]) -> str:
    """On one line, so that no cut through it is valid YAML that has lost its `callers` or `expires`."""
    rendered = ["{" + ", ".join(_fields(entry)) + "}" for entry in entries]
    return rendered[0] if len(rendered) == 1 else f"[{', '.join(rendered)}]"


def _fields(entry: Entry) -> Iterator[str]:
    yield f"allowed: {str(entry.allowed).lower()}"
    if entry.any_args:
        yield "any_args: true"
    if entry.sandbox:
        yield "sandbox: true"
    if entry.tty:
        yield "tty: true"
    if entry.callers:
        yield f"callers: [{', '.join(map(_quoted, entry.callers))}]"
    if entry.when:
        yield "when: {" + ", ".join(f"{_quoted(name)}: {_quoted(glob)}" for name, glob in entry.when.items()) + "}"
    if entry.expires_at is not None:
        yield "expires: " + _quoted(datetime.fromtimestamp(entry.expires_at, UTC).isoformat().replace("+00:00", "Z"))
    if entry.input_only:
        yield "expires: session_end"
    if entry.reason:
        yield f"reason: {_quoted(entry.reason)}"


def _candidates(text: str, pattern: Pattern, key: str, value: str) -> Iterator[str]:
    """Ways to make the edit, the tidiest first. Anchors and odd layouts can spoil one, so each is read back."""
    source = _Source(text)
    item = f"{key}: {value}"
    root = compose(text)
    found = [pair for pair in pairs(root, "the file") if pair[0].value == "permissions"] if root else []
    if root is None or not found:
        indent = " " * root.start_mark.column if root else ""
        if root and root.flow_style:
            yield source.with_first_item(root, f"permissions: {{{item}}}")
        for position in (len(text), source.line_end(_end(root)) if root else 0):
            yield source.with_lines(position, [f"{indent}permissions:", f"{indent}  {item}"])
        return
    heading, permissions = found[0]
    for old_key, old_value in items(permissions):
        if _is_pattern(old_key.value, pattern):
            yield source.with_value(old_key, old_value, value)
            yield source.with_value(old_key, None, value, through=source.line_end(old_key.end_mark.index))
            return
    yield from _additions(source, heading, permissions, item)


def _additions(source: "_Source", heading: Node, permissions: Node, item: str) -> Iterator[str]:
    if isinstance(permissions, ScalarNode) or not permissions.value:
        # Nothing yet, spelt as nothing, `null`, `{}` or `[]`.
        start, end = permissions.start_mark.index, permissions.end_mark.index
        bare = _Source(source.text[:start].rstrip(" ") + source.text[end:])
        line = " " * (heading.start_mark.column + 2) + item
        yield bare.with_lines(bare.line_end(heading.end_mark.index), [line])
        yield f"{source.text[:start]} {{{item}}}{source.text[end:]}"
    elif isinstance(permissions, CollectionNode) and permissions.flow_style:
        yield source.with_last_item(permissions, item)
    else:
        line = " " * permissions.start_mark.column + ("- " if isinstance(permissions, SequenceNode) else "") + item
        for position in (_end(permissions), permissions.end_mark.index - 1):
            yield source.with_lines(source.line_end(position), [line])


def _is_pattern(text: str, pattern: Pattern) -> bool:
    try:
        return parse_pattern(text) == pattern
    except NeverMatches:
        return False


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, SequenceNode) else []


def _end(node: Node) -> int:
    """Where its last value ends. A block's own end mark lies past the comments that follow it."""
    for _ in range(8):  # deeper than any setting, and an anchor may hold itself
        if isinstance(node, CollectionNode) and not node.flow_style:
            node = _children(node)[-1]
    return int(node.end_mark.index) - (isinstance(node, ScalarNode) and node.style in ("|", ">"))


class _Source:
    def __init__(self, text: str) -> None:
        self.text = text
        self._newline = "\r\n" if "\r\n" in text else "\n"

    def line_end(self, position: int) -> int:
        end = re.compile(r"\r?\n|\Z").search(self.text, position)
        return end.start() if end else position

    def with_lines(self, position: int, lines: Sequence[str]) -> str:
        """`position` is the end of a line, or of the text."""
        head, tail, added = self.text[:position], self.text[position:], self._newline.join(lines)
        gap = "" if head.endswith("\n") or head in ("", "\ufeff") else self._newline
        return head + gap + added + (tail or self._newline)

    def with_first_item(self, flow: Node, item: str) -> str:
        start = flow.start_mark.index + 1
        return f"{self.text[:start]}{item}{', ' if flow.value else ''}{self.text[start:]}"

    def with_last_item(self, flow: Node, item: str) -> str:
        end = _children(flow)[-1].end_mark.index
        return f"{self.text[:end]}, {item}{self.text[end:]}"

    def with_value(self, key: Node, old: Node | None, value: str, through: int | None = None) -> str:
        """Comments inside the old value move to the lines above the key."""
        start = key.end_mark.index
        end = max(start, through or (_end(old) if old else start))
        line_start = self.text.rfind("\n", 0, start) + 1
        comments = "".join(" " * key.start_mark.column + c + self._newline for c in self._comments(start, end))
        return f"{self.text[:line_start]}{comments}{self.text[line_start:start]}: {value}{self.text[end:]}"

    def _comments(self, start: int, end: int) -> Iterator[str]:
        """Whatever lies between two tokens is blank or a comment."""
        if "#" not in self.text[start:end]:
            return
        for token in yaml.scan(self.text, yaml.SafeLoader):
            yield from re.findall(r"#[^\r\n]*", self.text[start : min(token.start_mark.index, end)])
            start = max(start, token.end_mark.index)
