"""Single values, read from the text that was typed: YAML's own types would make `"false"` true."""

import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from yaml import Node, ScalarNode, SequenceNode

from connectonion.config.document import Mistake, is_null, shown

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_QUANTITY = re.compile(r"((?:[0-9]{1,3}(?:,[0-9]{3}){1,4}|[0-9_]{0,15}[0-9])(?:\.[0-9]{1,9})?)\s*([a-z]*)")
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS: dict[str, int | Decimal] = {"": 1, "ms": Decimal("0.001"), "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def wrong(node: Node, name: str, expected: str) -> Mistake:
    found = "a list or mapping" if not isinstance(node, ScalarNode) else shown(node.value) if node.value else "empty"
    return Mistake(node, f"`{name}` is {found}. Write {expected}")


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


def quantity(node: Node, name: str, units: Mapping[str, int | Decimal], expected: str) -> Decimal:
    match = _QUANTITY.fullmatch(node.value.strip().lower()) if isinstance(node, ScalarNode) else None
    if match is None or match[2] not in units:
        raise wrong(node, name, expected)
    return Decimal(re.sub("[,_]", "", match[1])) * units[match[2]]


def whole_number(node: Node, name: str, low: int = 1, high: int = 1 << 31) -> int:
    expected = f"a whole number from {low} to {high}"
    value = quantity(node, name, {"": 1}, expected)
    if not low <= value <= high or value % 1:
        raise wrong(node, name, expected)
    return int(value)


def size(node: Node, name: str) -> int:
    expected = "a size above zero, such as 4096, 64KiB or 16MiB"
    if value := int(quantity(node, name, _BYTES, expected)):
        return value
    raise wrong(node, name, expected)


def seconds(node: Node, name: str) -> float:
    expected = "a time above zero, such as 10s, 5m or 24h"
    if value := float(quantity(node, name, _SECONDS, expected)):
        return value
    raise wrong(node, name, expected)


def timestamp(node: Node, name: str) -> float:
    """A time without a zone is the host's local time."""
    try:
        return datetime.fromisoformat(text(node, name)).timestamp()
    except (ValueError, OverflowError):
        raise wrong(node, name, "never, or a date and time such as 2030-01-31T18:00:00Z") from None
