"""Bytes to YAML nodes, which know their lines, and the checks that every mapping of host.yaml gets."""

import codecs
import re
from collections.abc import Collection, Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class ConfigError(ConnectOnionError):
    """Something wrong on one line. The message has the cause and the fix."""

    def __init__(self, where: Node | int, message: str) -> None:
        super().__init__(printable(message))
        self.line = where if isinstance(where, int) else line_of(where)


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def shown(text: str) -> str:
    return f"`{text}`" if len(text) <= 80 else f"`{text[:77]}...`"


def encoding_of(data: bytes) -> str:
    """These codecs leave a byte order mark in the text, so an edit writes back the same one."""
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")  # as YAML tells them apart
    return next((name for bom, name in _BOMS.items() if data.startswith(bom)), unmarked)


def decode(data: bytes) -> str:
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(line, f"this is not {encoding.upper()} text. Save the file as UTF-8") from None


def compose(text: str) -> MappingNode | None:
    """The top mapping, or None for a file that sets nothing."""
    try:
        root: Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(line, f"{text[error.position]!a} cannot be in YAML. Remove it, or save as UTF-8") from None
    except (RecursionError, ValueError, OverflowError):
        raise ConfigError(1, "the file is nested too deeply, or has an impossible escape. Simplify it") from None
    if root is None or is_null(root):
        return None
    if not isinstance(root, MappingNode):
        raise ConfigError(root, "expected settings as `name: value`. Patterns go under `permissions:`")
    return root


def _explain(error: yaml.MarkedYAMLError, text: str) -> ConfigError:
    opened_earlier = (error.context or "").startswith(("while scanning", "while parsing a flow"))
    mark = (opened_earlier and error.context_mark) or error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return ConfigError(error.problem_mark.line + 1, "YAML does not allow a tab here. Use spaces")
    if odd := re.search(r"(?m)(^ *|:)\xa0", text):
        return ConfigError(
            text.count("\n", 0, odd.start()) + 1, "YAML takes a no-break space for text. Type a plain space"
        )
    if any(re.match(r"""\s*(".*"|'.*'):\S""", typed) for typed in text.splitlines()[line - 1 : line]):
        return ConfigError(line, "YAML needs a space after each colon. Add one")
    problem = " ".join(filter(None, [error.context, error.problem]))[:200]
    return ConfigError(line, f"not valid YAML ({problem}). Check its indentation, quotes and brackets")


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.tag.endswith(":null")


def pairs(node: Node, what: str) -> Iterator[tuple[ScalarNode, Node]]:
    """A mapping's items, with `<<: *anchor` merged in. Nothing at all counts as an empty mapping."""
    if is_null(node):
        return
    if not isinstance(node, MappingNode):
        raise ConfigError(node, f"{what} takes `name: value` pairs. Indent them on the lines below it")
    seen: dict[str, Node] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise ConfigError(key, "a key must be plain text. Put it in double quotes")
        if key.value in seen:
            raise duplicate(key, seen[key.value])
        seen[key.value] = key
        if key.value != "<<":
            yield key, value
    for key, value in node.value:
        if key.value == "<<":
            if not isinstance(value, MappingNode) or any(inner.value == "<<" for inner, _ in value.value):
                raise ConfigError(key, "`<<` takes one mapping, with no `<<` of its own. Write the values out")
            yield from (pair for pair in pairs(value, what) if pair[0].value not in seen)


def fields(node: Node, what: str, known: Collection[str]) -> dict[str, Node]:
    """A mapping whose keys are all known. A misspelt one would otherwise leave a rule silently off."""
    found: dict[str, Node] = {}
    for key, value in pairs(node, what):
        if key.value not in known:
            guess = nearest(key.value, known)
            fix = f"Did you mean `{guess}`?" if guess else f"It takes: {', '.join(sorted(known))}"
            fix = "Put a space after the colon" if ":" in key.value else fix
            raise ConfigError(key, f"{what} has no key {shown(key.value)}. {fix}")
        found[key.value] = value
    return found


def nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name[:80].lower(), known, 1, cutoff)), None)


def duplicate(key: Node, first: Node) -> ConfigError:
    return ConfigError(key, f"{shown(key.value)} is a duplicate of line {line_of(first)}. Keep one of the two")
