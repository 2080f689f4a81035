"""Read `permissions:`, in each of the shapes that people write it, a list pasted from Claude Code among them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from connectonion.config import document
from connectonion.config.document import ConfigError, duplicate, fields, is_null, line_of, pairs, shown
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry

# `source` is only a label, and `match` is what upstream's own template calls `when`.
_FIELDS = ("allowed", "reason", "source", "any_args", "when", "match", "callers", "expires", "sandbox", "tty")
_INPUT_ONLY_EXPIRIES = ("session_end", "turn_end")
# Upstream's `co init` writes these chains of commands, which can never match. The owner is not warned of them.
_UPSTREAM_CHAINS = ("Bash(pwd && ls -F)", 'Bash(uname -a; lscpu | grep "Model name";', "Bash(sw_vers; sysctl -n ")

# Claude Code's lists, and whether each allows. There `ask` outranks `allow`, and here nobody is asked, so it denies.
PASTED_LISTS = {"allow": True, "deny": False, "ask": False}
_PASTED_OPTIONS = ("defaultMode", "additionalDirectories", "disableBypassPermissionsMode", "disableAutoMode")
_PASTED_PATHS = {"Read": "denied_reads"} | dict.fromkeys(
    ("Edit", "Write", "MultiEdit", "NotebookEdit"), "denied_writes"
)
_PASTED_RULE = re.compile(r"(?!(?i:bash)\b)([A-Z]\w*|mcp__[\w-]+)\((.*)\)", re.DOTALL)


def read_permissions(permissions: Node, notes: list[ConfigError], *, in_role: bool = False) -> dict[str, Any]:
    """What one `permissions:` key says, as fields of `Settings` or of `Role`. Warnings are added to `notes`."""
    entries: list[Entry] = []
    denied: dict[str, tuple[str, ...]] = {"denied_writes": (), "denied_reads": ()}  # the paths of pasted deny rules
    seen: dict[Pattern, tuple[Node, list[Entry]]] = {}
    for key, variants, is_key in _items(permissions, notes):
        deny = not any(entry.allowed for entry in variants)
        if deny and (pasted := _PASTED_RULE.fullmatch(key.value.strip())):
            if field := _PASTED_PATHS.get(pasted[1]):
                denied[field] += _pasted_paths(pasted[2])
                is_narrowed = any(entry.callers or entry.when or entry.expires_at for entry in variants)
                if is_narrowed or (in_role and field == "denied_reads"):
                    wider = "cannot be kept to some callers or times, so it binds them all"
                    notes.append(ConfigError(key, f"{shown(key.value)} {wider}. To bound one role, use its scope"))
            else:
                fix = "Bound callers with `read`, `write`, `network` and `secrets`"
                notes.append(ConfigError(key, f"{shown(key.value)} is for Claude Code, and denies nothing here. {fix}"))
            continue
        try:
            pattern = parse_pattern(key.value, deny=deny)
        except NeverMatches as flaw:
            error = ConfigError(key, f"{shown(key.value)} can never match: {flaw}")
            if not all(entry.allowed for entry in variants):
                raise error from None  # a warning would leave open what the owner meant to refuse
            if not key.value.startswith(_UPSTREAM_CHAINS):
                notes.append(error)
            continue
        if is_key:  # a list may repeat a pattern, but two keys that disagree are a mistake
            first, earlier = seen.setdefault(pattern, (key, variants))
            if [entry.allowed for entry in earlier] != [entry.allowed for entry in variants]:
                raise duplicate(key, first)
        if any(entry.input_only for entry in variants):
            reason = "expires with a session or turn, so it covers input() but no direct call"
            notes.append(ConfigError(key, f"{shown(key.value)} {reason}. Remove `expires` to cover both"))
        for caller in (caller for entry in variants for caller in entry.callers if len(caller.split()) > 1):
            notes.append(ConfigError(key, f"{shown(caller)} is not one name. Write a list such as [alice, bob]"))
        variants = [entry if entry.allowed else _binding_each_word(entry) for entry in variants]
        entries += variants
    return {"permissions": tuple(entries), **denied}


def _binding_each_word(entry: Entry) -> Entry:
    """The deny entry with each word of a caller such as `alice bob` added, since a list's dashes were forgotten."""
    words = (word.removeprefix("-") for caller in entry.callers if len(caller.split()) > 1 for word in caller.split())
    return replace(entry, callers=tuple(dict.fromkeys((*entry.callers, *filter(None, words)))))


def _items(permissions: Node, notes: list[ConfigError]) -> Iterator[tuple[Node, list[Entry], bool]]:
    """Each pattern, its entries, and whether it is a mapping's key and not a list's item."""
    for item in permissions.value if isinstance(permissions, SequenceNode) else [permissions]:
        if isinstance(item, ScalarNode) and item is not permissions:
            yield from _listed([item], allowed=True)
            continue
        for key, value in pairs(item, "`permissions`"):
            if key.value in PASTED_LISTS and _is_list_of_patterns(value):
                if key.value == "ask" and value.value:
                    notes.append(ConfigError(key, "no entry asks a human here, so those under `ask` are denied"))
                yield from _listed(value.value or [], allowed=PASTED_LISTS[key.value])
            elif key.value in _PASTED_OPTIONS:
                notes.append(ConfigError(key, f"{shown(key.value)} is for Claude Code, and is ignored. Remove it"))
            else:
                yield key, _variants(key, value), True


def _is_list_of_patterns(node: Node) -> bool:
    """Whether the value of `allow`, `deny` or `ask` lists patterns, and is not the entry of a tool with that name."""
    if not isinstance(node, SequenceNode):
        return is_null(node) and not node.value
    return all(isinstance(item, ScalarNode) and document.as_boolean(item) is None for item in node.value)


def _listed(items: list[Node], *, allowed: bool) -> Iterator[tuple[Node, list[Entry], bool]]:
    for item in items:
        if not is_null(item):
            yield item, [Entry(item.value.strip(), allowed, line=line_of(item))], False


def _pasted_paths(path: str) -> tuple[str, ...]:
    """The paths that a pasted rule names. In Claude Code `//etc` is absolute, and `/etc` is in the project.

    The owner may have meant `/etc` as absolute, so for that spelling both are named.
    """
    path = re.sub(r"(?<=[^*/])/(\*\*/)?\*\Z", "/**", path)  # all that a folder holds, and so the folder itself
    if path.startswith("//"):
        return (path[1:],)
    return (path, f".{path}") if path.startswith("/") else (path,)


def _variants(key: ScalarNode, value: Node) -> list[Entry]:
    """The entries under one key. A list holds several, such as one for each caller."""
    nodes = value.value if isinstance(value, SequenceNode) else [value]
    if not 0 < len(nodes) <= 1024:
        raise ConfigError(
            key, f"{shown(key.value)} needs from 1 to 1024 entries. Write true, false or {{allowed: true}}"
        )
    return [_read_entry(key, node) for node in nodes]


def _read_entry(key: ScalarNode, node: Node) -> Entry:
    pattern = key.value.strip()
    if not isinstance(node, MappingNode):
        return Entry(pattern, document.boolean(node, pattern[:80]), line=line_of(key))
    found = fields(node, "an entry", _FIELDS)
    if "allowed" not in found:
        raise ConfigError(key, f"{shown(pattern)} does not say whether it is allowed. Add `allowed: true` or `false`")
    if "when" in found and "match" in found:
        raise ConfigError(found["match"], "`match` is another name for `when`. Keep one of the two")
    allowed = document.boolean(found["allowed"], "allowed")
    when = found.get("when") or found.get("match")
    expiry = _expiry(found["expires"]) if "expires" in found else "never"
    return Entry(
        pattern,
        allowed,
        reason=document.text(found["reason"], "reason") if "reason" in found else "",
        when={name.value: document.text(glob, name.value) for name, glob in pairs(when, "`when`")} if when else {},
        callers=_callers(found["callers"]) if "callers" in found else (),
        expires_at=expiry if isinstance(expiry, float) else None,
        input_only=allowed and expiry in _INPUT_ONLY_EXPIRIES,
        line=line_of(key),
        **{name: document.boolean(found[name], name) for name in ("any_args", "sandbox", "tty") if name in found},
    )


def _callers(node: Node) -> tuple[str, ...]:
    callers = document.texts(node, "callers")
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
            return document.timestamp(found["at"], "at")
        node = found.get("type", node)
    kind = "never" if is_null(node) else document.text(node, "expires").lower()
    return kind if kind in ("never", *_INPUT_ONLY_EXPIRIES) else document.timestamp(node, "expires")
