"""Turn the bytes of host.yaml into Settings, or say which line is wrong and how to mend it."""

import dataclasses
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_args

import yaml
from yaml import MappingNode, Node, ScalarNode

from connectonion.config import document, reach
from connectonion.config.document import (
    ConfigError,
    compose,
    decode,
    fields,
    is_null,
    nearest,
    pairs,
    shown,
)
from connectonion.config.entries import read_permissions
from connectonion.config.settings import (
    DEFAULT_READ,
    SHIPPED_ROLES,
    BrowserSettings,
    Limits,
    Payment,
    Role,
    Settings,
    TrustLevel,
)
from connectonion.core.calls import RESERVED_ROLES
from connectonion.core.errors import UserError
from connectonion.core.text import parse_quantity

_VERSION = 1
_UPSTREAM_RELAY = re.compile(r"(?i)\w+://oo\.openonion\.ai(:443)?(/.*)?")
# Upstream's settings for features that do not exist here.
_IGNORED = frozenset(
    {"entrypoint", "workers", "result_ttl", "reload", "rem", "summary", "examples", "directory", "env"}
    | {"max_file_size", "max_files_per_request"}
)
_SCOPE_KEYS = ("read", "write", "network", "forward", "listen")
_ONLY_IN_ROLES = ("extends", "draft", "env", "credentials")
_ROLE_KEYS = ("permissions", "defaults", *_SCOPE_KEYS, "pass_env", *_ONLY_IN_ROLES)


@lru_cache(2)  # an edit reads the old file and the new one several times each
def parse_settings(data: bytes, path: str) -> Settings:
    """Raises UserError, which names `path`, the line and the fix."""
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
    # `version` is read first, so that a newer format is reported as that and not as an unknown key.
    for key, node in sorted(pairs(root, "the file"), key=lambda pair: pair[0].value != "version"):
        name: str = key.value
        if name == "version":
            if document.whole_number(node, name) > _VERSION:
                raise ConfigError(node, f"format {node.value} is from a newer release. Upgrade connectonion-exec")
        elif name == "permissions":
            found |= read_permissions(node, notes)
        elif name == "roles":
            found[name] = _roles(node, notes)
        elif name in ("read", "write") and document.as_boolean(node):  # a tool's entry that lost its indent
            notes.append(ConfigError(key, f"`{name}` takes paths, so this is ignored. For the project, write [.]"))
        elif name == "relay_url" and _UPSTREAM_RELAY.fullmatch(document.text(node, name)):
            notes.append(ConfigError(node, "upstream's default public relay is ignored. Name a relay with --relay"))
        elif name == "listen":  # upstream's `listen` is a mapping, which is ignored
            try:
                found[name] = _ports(node, name)
            except ConfigError as error:
                notes += [] if isinstance(node, MappingNode) else [error]
        elif name in _READERS:
            if not is_null(node) or name in ("defaults", "read"):  # left empty, these must not give their wide default
                found[_FIELD_NAMES.get(name, name)] = _READERS[name](node, name)
            if name in ("secrets", "public"):
                lists = list(document.run_together(node))
                notes += map(_several_paths_in_one, lists)
                if name == "secrets" and lists:  # hide each path that the owner may have meant
                    found[name] += tuple(path for item in lists for path in _paths_that_ran_together(item.value))
                if name == "secrets" and not is_null(node):
                    found[name] = tuple(dict.fromkeys((*found[name], *map(_as_plainly_typed, found[name]))))
        elif name not in _IGNORED or (name == "env" and isinstance(node, MappingNode)):  # upstream's names a file
            notes.append(_unknown(key, node))
    return found


def _several_paths_in_one(item: ScalarNode) -> ConfigError:
    return ConfigError(item, f"{shown(item.value)} is not one path. To name several, write a list: [a.key, b.key]")


def _paths_that_ran_together(text: str) -> list[str]:
    """The paths that one item may stand for: split at commas, and at the spaces into which YAML folds lines."""
    pieces = [*text.split(","), *text.replace(",", " ").split()]
    return [path for piece in dict.fromkeys(pieces) if (path := piece.strip().removeprefix("-").strip())]


def _as_plainly_typed(path: str) -> str:
    """A path without the curly quotes of a word processor, and with slashes for Windows' backslashes."""
    return path.strip("\u201c\u201d\u2018\u2019").replace("\\", "/").rstrip() or path


def _roles(node: Node, notes: list[ConfigError]) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    parents: dict[str, Node] = {}
    for key, value in pairs(node, "`roles`"):
        if problem := role_name_problem(key.value):
            raise ConfigError(key, problem)
        found: dict[str, Any] = {}
        for name, setting in fields(value, f"the role `{key.value}`", _ROLE_KEYS).items():
            if name == "permissions":
                found |= read_permissions(setting, notes, in_role=True)
            elif name == "draft":
                found[name] = document.boolean(setting, name)
            elif name == "extends":
                found[name], parents[key.value] = document.text(setting, name), setting
            else:
                found[name] = _ROLE_READERS[name](setting, name)
        roles[key.value] = Role(**found)
    for name, where in parents.items():
        _check_extends(name, where, roles)
    return roles


def role_name_problem(name: str) -> str | None:
    """Why a role cannot have this name, or None."""
    if name.lower() in (*RESERVED_ROLES, "blocked"):
        return f"`{name}` is reserved, and cannot be a role of yours. Choose another name"
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        return f"{shown(name)} cannot be a role's name. Use up to 64 letters, digits and dashes"
    return None


def _check_extends(name: str, where: Node, roles: dict[str, Role]) -> None:
    known = dict.fromkeys((*SHIPPED_ROLES, *roles))
    if name in SHIPPED_ROLES:
        raise ConfigError(where, f"`{name}` is a shipped role, and this adds to it. For `extends`, use a new name")
    if roles[name].extends not in known:
        raise document.wrong(where, "extends", f"one of: {', '.join(known)}")
    chain = [name]
    while parent := roles.get(chain[-1], Role()).extends:
        if parent in chain:
            raise ConfigError(where, f"roles extend each other in a circle ({', '.join(chain)}). Remove one `extends`")
        chain.append(parent)


def _unknown(key: Node, value: Node) -> ConfigError:
    """A warning about a key that is no setting. Raises if it looks like a misspelt setting or a misplaced entry."""
    name = key.value
    if name in _ONLY_IN_ROLES:
        return ConfigError(key, f"`{name}` is a role's key, and is ignored here. Move it under `roles: {{coder: ...}}`")
    guess = nearest(name, [*_READERS, "permissions", "roles", "version"], cutoff=0.75)
    is_label = guess in (*_SCOPE_KEYS, "roles", "public") and isinstance(value, ScalarNode) and name.lower() != guess
    if guess and not is_label:  # `readme: text` is no misspelt `read`
        raise ConfigError(key, f"there is no setting {shown(name)}. Did you mean `{guess}`?")
    inner = [inner_key.value for inner_key, _ in value.value] if isinstance(value, MappingNode) else []
    is_entry = re.search(r"(?i)^bash\b|[ (]", name) or "allowed" in inner or document.as_boolean(value) is False
    if is_entry or name in ("allow", "allowed", "deny", "callers", "expires", "when"):
        raise ConfigError(key, f"there is no setting {shown(name)}. Remove it, or indent it under `permissions:`")
    return ConfigError(key, f"there is no setting {shown(name)}, so it is ignored. Remove it")


def _optional_text(node: Node, name: str) -> str | None:
    return document.text(node, name) or None


def _trust(node: Node, name: str) -> str:
    if isinstance(node, MappingNode):  # the rules of a policy file, written in place
        return f"---\n{yaml.serialize(node)}---\n"
    trust = document.text(node, name)
    if trust.lower() in get_args(TrustLevel):
        return trust.lower()
    if not re.search(r"[/\n]|\.\w", trust):
        raise document.wrong(node, name, "open, careful, strict, or the path of a policy file")
    return trust


def _sandbox(node: Node, name: str) -> str:
    mode = "off" if document.as_boolean(node) is False else document.text(node, name).lower()
    if mode not in ("auto", "required", "off"):
        raise document.wrong(node, name, "auto, required or off")
    return mode


def _paths(node: Node, name: str) -> tuple[str, ...]:
    switch = document.as_boolean(node)
    if switch:
        raise document.wrong(node, name, "a list of paths, such as [.] for the project")
    paths = () if switch is False else document.texts(node, name)
    for path in paths:
        if (name, path) != ("read", DEFAULT_READ) and (problem := path_problem(path)):
            raise ConfigError(node, problem)
    return paths


def path_problem(path: str) -> str | None:
    """Why text under `read` or `write` would not mean what its author thinks."""
    if re.search(r"[*?]|, |\$[\w{]", path):
        return f"{shown(path)} is not one plain path. List files and folders, with no glob or variable: [src, ~/logs]"
    return None


def _ports(node: Node, name: str) -> tuple[str, ...]:
    entries = () if document.as_boolean(node) is False else document.texts(node, name)
    for entry in entries:
        if problem := port_problem(entry, name):
            raise ConfigError(node, problem)
    return tuple(entry.lower() for entry in entries)


def port_problem(entry: str, name: str) -> str | None:
    """Why text cannot stand under `forward` or `listen`, or None."""
    host, colon, port = entry.lower().rpartition(":")
    is_port = re.fullmatch("[1-9][0-9]{0,4}", port) and int(port) <= 65535
    if name == "listen":
        return None if is_port and not colon else f"{shown(entry)} is not a port. List ports such as [7000, 7001]"
    if is_port and host.isdigit():  # docker's LOCAL:REMOTE, whose first half would be taken for an address
        return f"{shown(entry)} names two ports. List only the one that is reached, as in [{port}]"
    if is_port and (not colon or reach.is_host(f"{host}:{port}")):
        return None
    return f'{shown(entry)} is neither a port nor HOST:PORT. List some such as [5432, "db.internal:5432"]'


def _limits(node: Node, name: str) -> Limits:
    """Read `limits`. The end of a limit's name says whether it is a size or a time, and any other is a count."""
    readers = {"bytes": document.size, "seconds": document.seconds}
    limits: dict[str, Any] = {}
    for limit, value in fields(node, f"`{name}`", [field.name for field in dataclasses.fields(Limits)]).items():
        read = readers.get(limit.removesuffix("_per_day").rpartition("_")[2], document.whole_number)
        is_off = limit == "terminal_reconnect_seconds" and document.typed(value) in ("0", "0s")
        limits[limit] = 0 if is_off else read(value, limit)
    return Limits(**limits)


def _browser(node: Node, name: str) -> BrowserSettings:
    found = fields(node, f"`{name}`", ["sites", "local", "shared"])
    return BrowserSettings(
        document.texts(found["sites"], "sites") if "sites" in found else None,
        _local_sites(found["local"]) if "local" in found else (),
        _shared_with(found["shared"]) if "shared" in found else (),
    )


def _local_sites(node: Node) -> tuple[str, ...] | bool:
    if (switch := document.as_boolean(node)) is not None:
        return switch
    sites = tuple(re.sub("^https?://|/$", "", site.lower()) for site in document.texts(node, "local"))
    for site in sites:
        if not reach.is_host(site) or site.isdecimal():
            raise ConfigError(node, f'{shown(site)} is not a host. Write a list such as ["localhost:3000", 10.0.0.5]')
    return sites


def _shared_with(node: Node) -> tuple[str, ...]:
    if document.as_boolean(node) is not None or any(document.run_together(node)):
        raise document.wrong(node, "shared", "a list of callers and roles, such as [alice, coder]")
    return tuple(who.lower() if who.startswith(("0x", "0X")) else who for who in document.texts(node, "shared"))


def _whole_arguments(node: Node, name: str) -> bool:
    switch = fields(node, f"`{name}`", ["whole_arguments"]).get("whole_arguments")
    return switch is not None and document.boolean(switch, "whole_arguments")


def _payment(node: Node, name: str) -> Payment | None:
    from decimal import Decimal  # few hosts take payment

    payment = fields(node, f"`{name}`", ["payment"]).get("payment")
    if payment is None or is_null(payment):
        return None
    is_mapping = isinstance(payment, MappingNode)
    found = fields(payment, "`payment`", ("amount", "currency", "link")) if is_mapping else {}
    price = found.get("amount", payment)
    amount = parse_quantity(document.typed(price), {"": 1})
    if not amount:
        raise document.wrong(price, "payment", "an amount above zero, such as 10 or 2.50")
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
    "read": _paths,
    "write": _paths,
    "network": reach.network,
    "forward": _ports,
    "listen": _ports,
    "secrets": document.texts,
    "public": document.texts,
    "pass_env": reach.variable_names,
    "sandbox": _sandbox,
    "browser": _browser,
    "limits": _limits,
    "audit": _whole_arguments,
}
_ROLE_READERS = {**_READERS, "env": reach.env, "credentials": reach.credentials}
_FIELD_NAMES = {"audit": "log_whole_arguments", "onboard": "payment"}
