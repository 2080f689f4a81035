"""Single values, read from the text that was typed: YAML's own types would make `"false"` true."""

from datetime import datetime

from yaml import Node, ScalarNode, SequenceNode

from connectonion.config.document import ConfigError, is_null, shown
from connectonion.core.text import parse_duration, parse_quantity, parse_size

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def wrong(node: Node, name: str, expected: str) -> ConfigError:
    found = "a list or mapping" if not isinstance(node, ScalarNode) else shown(node.value) if node.value else "empty"
    return ConfigError(node, f"`{name}` is {found}. Write {expected}")


def text(node: Node, name: str) -> str:
    if not isinstance(node, ScalarNode) or "\0" in node.value:
        raise wrong(node, name, "one piece of text, in quotes")
    return "" if is_null(node) else str(node.value).strip()


def texts(node: Node, name: str) -> tuple[str, ...]:
    """A list, or a single item written without one."""
    items = node.value if isinstance(node, SequenceNode) else [node]
    return tuple(value for item in items if (value := text(item, name)))


def as_boolean(node: Node) -> bool | None:
    return _BOOLEANS.get(node.value.strip().lower()) if isinstance(node, ScalarNode) else None


def boolean(node: Node, name: str) -> bool:
    value = as_boolean(node)
    if value is None:
        raise wrong(node, name, "true or false")
    return value


def typed(node: Node) -> str:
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
    """A time without a zone is the host's local time."""
    try:
        return datetime.fromisoformat(text(node, name)).timestamp()
    except (ValueError, OverflowError):
        raise wrong(node, name, "never, or a date and time such as 2030-01-31T18:00:00Z") from None
