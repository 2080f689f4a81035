"""Read `permissions:`, in each of the shapes that people write it."""

import re
from collections.abc import Iterator

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from connectonion.config import values
from connectonion.config.document import ConfigError, duplicate, fields, is_null, line_of, pairs, shown
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry

# `source` is only a label, and `match` is what upstream's own template calls `when`.
_FIELDS = ("allowed", "reason", "source", "any_args", "when", "match", "callers", "expires", "sandbox", "tty")
_WITH_THE_CONVERSATION = ("session_end", "turn_end")
# Upstream's `co init` writes three whole chains. They match nothing there either, and the owner did not write them.
_UPSTREAM_CHAINS = ("Bash(pwd && ls -F)", 'Bash(uname -a; lscpu | grep "Model name";', "Bash(sw_vers; sysctl -n ")


def items(permissions: Node) -> Iterator[tuple[ScalarNode, Node | None]]:
    """Each pattern and its value, which a pattern in a plain list lacks."""
    if not isinstance(permissions, SequenceNode):
        yield from pairs(permissions, "`permissions`")
        return
    for item in permissions.value:
        if not isinstance(item, ScalarNode):
            yield from pairs(item, "an item of `permissions`")
        elif not is_null(item):
            yield item, None


def read_entries(permissions: Node, notes: list[ConfigError]) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    seen: dict[Pattern, Node] = {}
    for key, value in items(permissions):
        variants = _variants(key, value)
        try:
            pattern = parse_pattern(key.value)
        except NeverMatches as flaw:
            mistake = ConfigError(key, f"{shown(key.value)} can never match: {flaw}")
            if not all(entry.allowed for entry in variants):
                raise mistake from None  # the owner believes that something is refused
            if not key.value.startswith(_UPSTREAM_CHAINS):
                notes.append(mistake)
            continue
        if pattern in seen:
            raise duplicate(key, seen[pattern])
        seen[pattern] = key
        if any(entry.input_only for entry in variants):
            reason = "expires with a session or turn, so it covers input() but no direct call"
            notes.append(ConfigError(key, f"{shown(key.value)} {reason}. Remove `expires` to cover both"))
        entries += variants
    return tuple(entries)


def _variants(key: ScalarNode, value: Node | None) -> list[Entry]:
    """A list holds several entries for one pattern, such as one for each caller."""
    if value is None:
        return [Entry(key.value.strip(), line=line_of(key))]
    nodes = value.value if isinstance(value, SequenceNode) else [value]
    if not 0 < len(nodes) <= 1024:
        raise ConfigError(
            key, f"{shown(key.value)} needs from 1 to 1024 entries. Write true, false or {{allowed: true}}"
        )
    return [read_entry(key, node) for node in nodes]


def read_entry(key: ScalarNode, node: Node) -> Entry:
    pattern = key.value.strip()
    if not isinstance(node, MappingNode):
        return Entry(pattern, values.boolean(node, pattern[:80]), line=line_of(key))
    found = fields(node, "an entry", _FIELDS)
    if "allowed" not in found:
        raise ConfigError(key, f"{shown(pattern)} does not say whether it is allowed. Add `allowed: true` or `false`")
    if "when" in found and "match" in found:
        raise ConfigError(found["match"], "`match` is another name for `when`. Keep one of the two")
    allowed = values.boolean(found["allowed"], "allowed")
    when = found.get("when") or found.get("match")
    expiry = _expiry(found["expires"]) if "expires" in found else "never"
    return Entry(
        pattern,
        allowed,
        reason=values.text(found["reason"], "reason") if "reason" in found else "",
        any_args="any_args" in found and values.boolean(found["any_args"], "any_args"),
        when={name.value: values.text(glob, name.value) for name, glob in pairs(when, "`when`")} if when else {},
        callers=_callers(found["callers"]) if "callers" in found else (),
        expires_at=expiry if isinstance(expiry, float) else None,
        input_only=allowed and expiry in _WITH_THE_CONVERSATION,
        line=line_of(key),
        sandbox="sandbox" in found and values.boolean(found["sandbox"], "sandbox"),
        tty="tty" in found and values.boolean(found["tty"], "tty"),
    )


def _callers(node: Node) -> tuple[str, ...]:
    callers = values.texts(node, "callers")
    if not callers:
        raise ConfigError(node, "`callers` names nobody. List names or addresses, or remove it to mean everyone")
    for caller in callers:
        if caller.lower().startswith("0x") and not re.fullmatch("0x[0-9a-f]{64}", caller.lower()):
            raise ConfigError(node, f"{shown(caller)} is not a whole address. Write 0x and all 64 hex digits")
        if "," in caller:
            raise ConfigError(node, f"{shown(caller)} is read as one name. Write a list: [{caller[:80]}]")
    return tuple(caller.lower() if caller.lower().startswith("0x") else caller for caller in callers)


def _expiry(node: Node) -> str | float:
    """One of upstream's types, or a time."""
    if isinstance(node, MappingNode):
        found = fields(node, "`expires`", ("type", "at"))
        if "at" in found:
            return values.timestamp(found["at"], "at")
        node = found.get("type", node)
    kind = "never" if is_null(node) else values.text(node, "expires").lower()
    return kind if kind in ("never", *_WITH_THE_CONVERSATION) else values.timestamp(node, "expires")
