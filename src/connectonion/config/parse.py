"""Turn the bytes of host.yaml into Settings, or say which line is wrong and how to mend it."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from connectonion.config import document
from connectonion.config.document import (
    ConfigError,
    compose,
    decode,
    duplicate,
    fields,
    is_null,
    line_of,
    nearest,
    pairs,
    shown,
)
from connectonion.config.pattern import NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry, Limits, Payment, ScopeSettings, Settings
from connectonion.core.errors import UserError
from connectonion.core.text import parse_quantity

_VERSION = 1
_LEVELS = ("open", "careful", "strict")
_UPSTREAM_RELAY = re.compile(r"(?i)\w+://oo\.openonion\.ai(:443)?(/.*)?")
# Upstream's settings for features that do not exist here.
_IGNORED = frozenset(
    {"entrypoint", "workers", "result_ttl", "reload", "rem", "listen", "summary", "examples", "directory", "env"}
    | {"max_file_size", "max_files_per_request"}
)
# `source` is only a label, and `match` is what upstream's own template calls `when`.
_FIELDS = ("allowed", "reason", "source", "any_args", "when", "match", "callers", "expires", "sandbox", "tty")
_WITH_THE_CONVERSATION = ("session_end", "turn_end")
# Upstream's `co init` writes three whole chains. They match nothing there either, and the owner did not write them.
_UPSTREAM_CHAINS = ("Bash(pwd && ls -F)", 'Bash(uname -a; lscpu | grep "Model name";', "Bash(sw_vers; sysctl -n ")


def parse_settings(data: bytes, path: str) -> Settings:
    notes: list[ConfigError] = []
    try:
        root = compose(decode(data))
        found = _read_root(root, notes) if root else {}
    except ConfigError as error:
        raise UserError(_describe(error, path)) from None
    return Settings(**found, warnings=tuple(_describe(note, path) for note in notes))


def _describe(error: ConfigError, path: str) -> str:
    return f"{path}, line {error.line}: {error}" + ("" if str(error).endswith("?") else ".")


def _read_root(root: MappingNode, notes: list[ConfigError]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, node in sorted(pairs(root, "the file"), key=lambda pair: pair[0].value != "version"):
        name: str = key.value
        if name == "version":
            if document.whole_number(node, name) > _VERSION:
                raise ConfigError(node, f"format {node.value} is from a newer release. Upgrade connectonion-exec")
        elif name == "permissions":
            found[name] = _read_entries(node, notes)
        elif name == "relay_url" and _UPSTREAM_RELAY.fullmatch(document.text(node, name)):
            notes.append(ConfigError(node, "upstream's default public relay is ignored. Name a relay with --relay"))
        elif name in _READERS:
            if not is_null(node) or name == "defaults":
                found[_FIELD_NAMES.get(name, name)] = _READERS[name](node, name)
        elif name not in _IGNORED:
            notes.append(_unknown(key, node))
    scope = {name: found.pop(name) for name in ("read", "write", "network") if name in found}
    return found | {"scope": ScopeSettings(**scope)}


def _unknown(key: Node, value: Node) -> ConfigError:
    """A note about a key that some other tool may have put there. Raises if it looks like a rule gone astray."""
    name = key.value
    if guess := nearest(name, [*_READERS, "permissions", "version"], cutoff=0.75):
        raise ConfigError(key, f"there is no setting {shown(name)}. Did you mean `{guess}`?")
    inner = [inner_key.value for inner_key, _ in value.value] if isinstance(value, MappingNode) else []
    is_entry = re.search(r"(?i)^bash\b|[ (]", name) or "allowed" in inner or document.as_boolean(value) is False
    if is_entry or name in ("allow", "allowed", "deny", "callers", "expires", "when"):
        raise ConfigError(key, f"there is no setting {shown(name)}. Remove it, or indent it under `permissions:`")
    return ConfigError(key, f"there is no setting {shown(name)}, so it is ignored. Remove it")


def _optional_text(node: Node, name: str) -> str | None:
    return document.text(node, name) or None


def _trust(node: Node, name: str) -> str:
    trust = document.text(node, name)
    if trust.lower() in _LEVELS:
        return trust.lower()
    if not re.search(r"[/\n]|\.\w", trust):
        raise document.wrong(node, name, "open, careful, strict, or the path of a policy file")
    return trust


def _sandbox(node: Node, name: str) -> str:
    mode = "off" if document.as_boolean(node) is False else document.text(node, name).lower()
    if mode not in ("auto", "required", "off"):
        raise document.wrong(node, name, "auto, required or off")
    return mode


def _variable_names(node: Node, name: str) -> tuple[str, ...]:
    names = document.texts(node, name)
    if not all(re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", variable) for variable in names):
        raise ConfigError(
            node, f"`{name}` takes only the names of variables. Write a list such as [KUBECONFIG, GH_TOKEN]"
        )
    return names


def _network(node: Node, name: str) -> bool | tuple[str, ...]:
    if (switch := document.as_boolean(node)) is not None:
        return switch
    hosts = tuple(host.lower() for host in document.texts(node, name))
    for host in hosts:
        if not re.fullmatch(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:\d{1,5})?", host):
            raise ConfigError(node, f'{shown(host)} is not a host. Write a list such as [a.example, "*.b.example:443"]')
    return hosts or False


def _limits(node: Node, name: str) -> Limits:
    readers = {"bytes": document.size, "seconds": document.seconds}
    limits: dict[str, Any] = {
        limit: readers.get(limit.rpartition("_")[2], document.whole_number)(value, limit)
        for limit, value in fields(node, f"`{name}`", [field.name for field in dataclasses.fields(Limits)]).items()
    }
    return Limits(**limits)


def _browser_sites(node: Node, name: str) -> tuple[str, ...] | None:
    sites = fields(node, f"`{name}`", ["sites"]).get("sites")
    return None if sites is None else document.texts(sites, "sites")


def _payment(node: Node, name: str) -> Payment | None:
    payment = fields(node, f"`{name}`", ["payment"]).get("payment")
    if payment is None or is_null(payment):
        return None
    is_mapping = isinstance(payment, MappingNode)
    found = fields(payment, "`payment`", ("amount", "currency", "link")) if is_mapping else {}
    price, expected = found.get("amount", payment), "an amount above zero, such as 10 or 2.50"
    amount = parse_quantity(document.typed(price), {"": 1})
    if not amount:
        raise document.wrong(price, "payment", expected)
    currency = document.text(found["currency"], "currency").lower() if "currency" in found else "usd"
    if not re.fullmatch("[a-z]{3}", currency):
        raise document.wrong(found["currency"], "currency", "a three-letter code such as usd")
    return Payment(
        Decimal(str(amount).removesuffix(".0")),
        currency,
        _optional_text(found["link"], "link") if "link" in found else None,
    )


_READERS: dict[str, Callable[[Node, str], object]] = {
    "name": _optional_text,
    "port": lambda node, name: document.whole_number(node, name, 0, 65535),
    "bind": _optional_text,
    "trust": _trust,
    "relay_url": _optional_text,
    "allow_unsealed": document.boolean,
    "origins": document.texts,
    "whitelist": _optional_text,
    "blacklist": _optional_text,
    "onboard": _payment,
    "model": _optional_text,
    "defaults": document.boolean,
    "read": document.texts,
    "write": document.texts,
    "network": _network,
    "secrets": document.texts,
    "pass_env": _variable_names,
    "sandbox": _sandbox,
    "browser": _browser_sites,
    "limits": _limits,
}
_FIELD_NAMES = {"onboard": "payment", "browser": "browser_sites"}


def _items(permissions: Node) -> Iterator[tuple[ScalarNode, Node | None]]:
    """Each pattern and its value, which a pattern in a plain list lacks."""
    if not isinstance(permissions, SequenceNode):
        yield from pairs(permissions, "`permissions`")
        return
    for item in permissions.value:
        if not isinstance(item, ScalarNode):
            yield from pairs(item, "an item of `permissions`")
        elif not is_null(item):
            yield item, None


def _read_entries(permissions: Node, notes: list[ConfigError]) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    seen: dict[Pattern, Node] = {}
    for key, value in _items(permissions):
        variants = _variants(key, value)
        try:
            pattern = parse_pattern(key.value)
        except NeverMatches as flaw:
            error = ConfigError(key, f"{shown(key.value)} can never match: {flaw}")
            if not all(entry.allowed for entry in variants):
                raise error from None  # the owner believes that something is refused
            if not key.value.startswith(_UPSTREAM_CHAINS):
                notes.append(error)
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
        any_args="any_args" in found and document.boolean(found["any_args"], "any_args"),
        when={name.value: document.text(glob, name.value) for name, glob in pairs(when, "`when`")} if when else {},
        callers=_callers(found["callers"]) if "callers" in found else (),
        expires_at=expiry if isinstance(expiry, float) else None,
        input_only=allowed and expiry in _WITH_THE_CONVERSATION,
        line=line_of(key),
        sandbox="sandbox" in found and document.boolean(found["sandbox"], "sandbox"),
        tty="tty" in found and document.boolean(found["tty"], "tty"),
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
    return kind if kind in ("never", *_WITH_THE_CONVERSATION) else document.timestamp(node, "expires")
