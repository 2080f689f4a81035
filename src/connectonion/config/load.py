"""Read `.co/host.yaml` into Settings, or say which line is wrong and how to mend it."""

import dataclasses
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from yaml import MappingNode, Node

from connectonion.config import values
from connectonion.config.document import ConfigError, compose, decode, fields, is_null, nearest, pairs, shown
from connectonion.config.entries import read_entries
from connectonion.config.settings import Limits, Payment, ScopeSettings, Settings
from connectonion.config.snapshot import read_whole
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


def settings_path(project: str) -> str:
    return os.path.join(project, ".co", "host.yaml")


def load_settings(project: str) -> Settings:
    path = settings_path(project)
    return parse_settings(read_whole(path, patience=1) or b"", path)


def parse_settings(data: bytes, path: str) -> Settings:
    notes: list[ConfigError] = []
    try:
        root = compose(decode(data))
        found = _read_root(root, notes) if root else {}
    except ConfigError as mistake:
        raise UserError(describe(mistake, path)) from None
    return Settings(**found, warnings=tuple(describe(note, path) for note in notes))


def describe(mistake: ConfigError, path: str) -> str:
    return f"{path}, line {mistake.line}: {mistake}" + ("" if str(mistake).endswith("?") else ".")


def _read_root(root: MappingNode, notes: list[ConfigError]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, node in sorted(pairs(root, "the file"), key=lambda pair: pair[0].value != "version"):
        name: str = key.value
        if name == "version":
            if values.whole_number(node, name) > _VERSION:
                raise ConfigError(node, f"format {node.value} is from a newer release. Upgrade connectonion-exec")
        elif name == "permissions":
            found[name] = read_entries(node, notes)
        elif name == "relay_url" and _UPSTREAM_RELAY.fullmatch(values.text(node, name)):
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
    is_entry = re.search(r"(?i)^bash\b|[ (]", name) or "allowed" in inner or values.as_boolean(value) is False
    if is_entry or name in ("allow", "allowed", "deny", "callers", "expires", "when"):
        raise ConfigError(key, f"there is no setting {shown(name)}. Remove it, or indent it under `permissions:`")
    return ConfigError(key, f"there is no setting {shown(name)}, so it is ignored. Remove it")


def _optional_text(node: Node, name: str) -> str | None:
    return values.text(node, name) or None


def _trust(node: Node, name: str) -> str:
    trust = values.text(node, name)
    if trust.lower() in _LEVELS:
        return trust.lower()
    if not re.search(r"[/\n]|\.\w", trust):
        raise values.wrong(node, name, "open, careful, strict, or the path of a policy file")
    return trust


def _sandbox(node: Node, name: str) -> str:
    mode = "off" if values.as_boolean(node) is False else values.text(node, name).lower()
    if mode not in ("auto", "required", "off"):
        raise values.wrong(node, name, "auto, required or off")
    return mode


def _variable_names(node: Node, name: str) -> tuple[str, ...]:
    names = values.texts(node, name)
    if not all(re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", variable) for variable in names):
        raise ConfigError(
            node, f"`{name}` takes only the names of variables. Write a list such as [KUBECONFIG, GH_TOKEN]"
        )
    return names


def _network(node: Node, name: str) -> bool | tuple[str, ...]:
    if (switch := values.as_boolean(node)) is not None:
        return switch
    hosts = tuple(host.lower() for host in values.texts(node, name))
    for host in hosts:
        if not re.fullmatch(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:\d{1,5})?", host):
            raise ConfigError(node, f'{shown(host)} is not a host. Write a list such as [a.example, "*.b.example:443"]')
    return hosts or False


def _limits(node: Node, name: str) -> Limits:
    readers = {"bytes": values.size, "seconds": values.seconds}
    limits: dict[str, Any] = {
        limit: readers.get(limit.rpartition("_")[2], values.whole_number)(value, limit)
        for limit, value in fields(node, f"`{name}`", [field.name for field in dataclasses.fields(Limits)]).items()
    }
    return Limits(**limits)


def _browser_sites(node: Node, name: str) -> tuple[str, ...] | None:
    sites = fields(node, f"`{name}`", ["sites"]).get("sites")
    return None if sites is None else values.texts(sites, "sites")


def _payment(node: Node, name: str) -> Payment | None:
    payment = fields(node, f"`{name}`", ["payment"]).get("payment")
    if payment is None or is_null(payment):
        return None
    is_mapping = isinstance(payment, MappingNode)
    found = fields(payment, "`payment`", ("amount", "currency", "link")) if is_mapping else {}
    price, expected = found.get("amount", payment), "an amount above zero, such as 10 or 2.50"
    amount = parse_quantity(values.typed(price), {"": 1})
    if not amount:
        raise values.wrong(price, "payment", expected)
    currency = values.text(found["currency"], "currency").lower() if "currency" in found else "usd"
    if not re.fullmatch("[a-z]{3}", currency):
        raise values.wrong(found["currency"], "currency", "a three-letter code such as usd")
    return Payment(
        Decimal(str(amount).removesuffix(".0")),
        currency,
        _optional_text(found["link"], "link") if "link" in found else None,
    )


_READERS: dict[str, Callable[[Node, str], object]] = {
    "name": _optional_text,
    "port": lambda node, name: values.whole_number(node, name, 0, 65535),
    "bind": _optional_text,
    "trust": _trust,
    "relay_url": _optional_text,
    "allow_unsealed": values.boolean,
    "origins": values.texts,
    "whitelist": _optional_text,
    "blacklist": _optional_text,
    "onboard": _payment,
    "model": _optional_text,
    "defaults": values.boolean,
    "read": values.texts,
    "write": values.texts,
    "network": _network,
    "secrets": values.texts,
    "pass_env": _variable_names,
    "sandbox": _sandbox,
    "browser": _browser_sites,
    "limits": _limits,
}
_FIELD_NAMES = {"onboard": "payment", "browser": "browser_sites"}
