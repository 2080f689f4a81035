"""Read YAML as nodes, which know their line numbers, and read typed values from those nodes.

Each value is read from its text and not by its YAML type, under which a quoted `"false"` would count as true.
"""

import json
import re
from collections.abc import Collection, Iterator
from datetime import datetime

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import parse_duration, parse_quantity, parse_size, printable


class ConfigError(ConnectOnionError):
    """Something wrong on one line. The message has the cause and the fix."""

    def __init__(self, where: Node | int, message: str) -> None:
        super().__init__(printable(message))
        self.line = where if isinstance(where, int) else line_of(where)


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def shown(text: str) -> str:
    """Text from the file, quoted and shortened for a message."""
    return f"`{text}`" if len(text) <= 80 else f"`{text[:77]}...`"


def decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(line, f"this is not {error.encoding.upper()} text. Save the file as UTF-8") from None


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
    """A YAML error in the owner's terms, on the line where the mistake most likely is."""
    opened_earlier = (error.context or "").startswith(("while scanning", "while parsing a flow"))
    mark = (opened_earlier and error.context_mark) or error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    if error.problem_mark and text.startswith("\t", error.problem_mark.index):
        return ConfigError(error.problem_mark.line + 1, "YAML does not allow a tab here. Use spaces")
    if error.problem_mark and text.startswith("```", error.problem_mark.index):
        return ConfigError(error.problem_mark.line + 1, "this is a Markdown code fence, and not YAML. Remove it")
    if odd := re.search(r"(?m)(^ *|:)\xa0", text):
        return ConfigError(
            text.count("\n", 0, odd.start()) + 1, "YAML takes a no-break space for text. Type a plain space"
        )
    if re.match(r"""\s*(".*"|'.*'):\S""", "".join(text.splitlines()[line - 1 : line])):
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
    """A mapping's values by key. An unknown key is an error, since a misspelt one would silently leave a rule off."""
    found: dict[str, Node] = {}
    for key, value in pairs(node, what):
        if key.value not in known:
            if ":" in key.value:
                fix = "Put a space after the colon"
            elif guess := nearest(key.value, known):
                fix = f"Did you mean `{guess}`?"
            else:
                fix = f"It takes: {', '.join(sorted(known))}"
            raise ConfigError(key, f"{what} has no key {shown(key.value)}. {fix}")
        found[key.value] = value
    return found


def nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name[:80].lower(), known, 1, cutoff)), None)


def duplicate(key: Node, first: Node) -> ConfigError:
    return ConfigError(key, f"{shown(key.value)} is a duplicate of line {line_of(first)}. Keep one of the two")


_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def wrong(node: Node, name: str, expected: str) -> ConfigError:
    """The error for a value that is not what its setting takes."""
    found = "a list or mapping"
    if isinstance(node, ScalarNode):
        found = shown(node.value) if node.value else "empty"
    return ConfigError(node, f"`{name}` is {found}. Write {expected}")


def text(node: Node, name: str) -> str:
    if not isinstance(node, ScalarNode) or "\0" in node.value:
        raise wrong(node, name, "one piece of text, in quotes")
    return "" if is_null(node) else str(node.value).strip()


def texts(node: Node, name: str) -> tuple[str, ...]:
    """A list, or a single item written without one."""
    items = node.value if isinstance(node, SequenceNode) else [node]
    return tuple(value for item in items if (value := text(item, name)))


def run_together(node: Node) -> Iterator[ScalarNode]:
    """The items of a list that look like several in one: typed with commas and no brackets, or lines with no dashes."""
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        if isinstance(item, ScalarNode):
            outside_braces = re.sub(r"\{[^{}]*\}", "", item.value)
            if "," in outside_braces or item.start_mark.line != item.end_mark.line:
                yield item


def as_boolean(node: Node) -> bool | None:
    return _BOOLEANS.get(node.value.strip().lower()) if isinstance(node, ScalarNode) else None


def boolean(node: Node, name: str) -> bool:
    value = as_boolean(node)
    if value is None:
        raise wrong(node, name, "true or false")
    return value


def typed(node: Node) -> str:
    """A scalar's text as it was typed. Empty for a list or a mapping."""
    return str(node.value) if isinstance(node, ScalarNode) else ""


def whole_number(node: Node, name: str, low: int = 1, high: int = 1 << 31) -> int:
    value = parse_quantity(typed(node), {"": 1})
    if value is None or not low <= value <= high or value % 1:
        raise wrong(node, name, f"a whole number from {low} to {high}")
    return int(value)


def size(node: Node, name: str) -> int:
    if value := parse_size(typed(node)):
        return value
    raise wrong(node, name, "a size above zero, such as 4096, 64KiB or 16MiB")


def seconds(node: Node, name: str) -> float:
    if value := parse_duration(typed(node)):
        return value
    raise wrong(node, name, "a time above zero, such as 10s, 5m or 24h")


def timestamp(node: Node, name: str) -> float:
    """Seconds since the epoch. A time without a zone is the host's local time."""
    try:
        return datetime.fromisoformat(text(node, name)).timestamp()
    except (ValueError, OverflowError):
        raise wrong(node, name, "never, or a date and time such as 2030-01-31T18:00:00Z") from None
