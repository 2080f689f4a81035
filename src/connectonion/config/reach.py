"""Read the keys that say what a sandbox reaches, and with what: `network`, `env`, `pass_env` and `credentials`."""

import re
from urllib.parse import urlsplit

from yaml import Node

from connectonion.config import document
from connectonion.config.document import ConfigError, fields, pairs, shown
from connectonion.config.settings import Credential, Network

_HOST_AND_PORT = re.compile(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:\d{1,5})?")
_VARIABLE = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_CREDENTIAL_KEYS = ("hosts", "from_env", "from_file", "header", "methods", "paths")
# These say where a request goes or where it ends, so the proxy writes them itself.
_NOT_FOR_CREDENTIALS = ("host", "connection", "content-length", "transfer-encoding", "proxy-authorization")
_LONGEST_VARIABLE = 128 << 10  # the kernel's limit for NAME=value


def network(node: Node, name: str) -> Network:
    if (switch := document.as_boolean(node)) is not None:
        return switch
    return _hosts(node, name) or False


def is_host(text: str) -> bool:
    """Whether text is a name, `*.domain` or an address, with a port from 1 to 65535 or with none."""
    try:
        return bool(_HOST_AND_PORT.fullmatch(text)) and urlsplit(f"//{text}").port != 0
    except ValueError:
        return False


def variable_names(node: Node, name: str) -> tuple[str, ...]:
    names = document.texts(node, name)
    if not all(map(_VARIABLE.fullmatch, names)):
        raise ConfigError(
            node, f"`{name}` takes only the names of variables. Write a list such as [KUBECONFIG, GH_TOKEN]"
        )
    return names


def env(node: Node, name: str) -> tuple[tuple[str, str], ...]:
    """Read a role's `env`. Each value is the text as it was typed, so that `010` and `no` stay text."""
    found = {}
    for key, value in pairs(node, f"`{name}`"):
        variable = _variable(key)
        found[variable] = document.text(value, variable) and document.typed(value)
        if (
            re.search("[\ud800-\udfff]", found[variable])
            or len(f"{variable}={found[variable]}".encode()) >= _LONGEST_VARIABLE
        ):
            raise document.wrong(value, variable, "text of less than 128 KiB")
    return tuple(found.items())


def credentials(node: Node, name: str) -> tuple[Credential, ...]:
    return tuple(_credential(key, value) for key, value in pairs(node, f"`{name}`"))


def _credential(key: Node, node: Node) -> Credential:
    name = _variable(key)
    found = fields(node, f"the credential `{name}`", _CREDENTIAL_KEYS)
    if "hosts" not in found or document.as_boolean(found["hosts"]) is not None or not _hosts(found["hosts"], "hosts"):
        raise ConfigError(
            key, f"the credential `{name}` needs the hosts that it is for. Add `hosts: [api.example.com]`"
        )
    if ("from_env" in found) == ("from_file" in found):
        raise ConfigError(key, f"the credential `{name}` needs one source. Write `from_env: NAME` or `from_file: PATH`")
    return Credential(
        name,
        _hosts(found["hosts"], "hosts"),
        _one(found, "from_env", _VARIABLE.pattern, "the name of one of the host's variables, with no `$`"),
        _one(found, "from_file", r"[^*?[$\n]*[^*?[$\n/]", "the path of one file, with no glob or variable"),
        _header(found),
        tuple(map(str.upper, _several(found, "methods", "[A-Za-z-]+", "a list such as [GET, HEAD]"))),
        _several(
            found, "paths", r"/((?![?#])[!-~])*(?<!,)", 'a list of paths from `/` with no query, such as ["/v1/me"]'
        ),
    )


def _header(found: dict[str, Node]) -> str:
    header = (
        _one(found, "header", "[A-Za-z0-9_-]+", "one header's name, such as X-Api-Key") or "authorization"
    ).lower()
    if header in _NOT_FOR_CREDENTIALS:
        raise document.wrong(found["header"], "header", "the header that carries the token, such as X-Api-Key")
    return header


def _one(found: dict[str, Node], key: str, form: str, expected: str) -> str | None:
    if key in found and not re.fullmatch(form, document.text(found[key], key)):
        # The text is not quoted: it may be the token itself, and callers are told why the file is broken.
        raise ConfigError(found[key], f"`{key}` takes {expected}")
    return document.text(found[key], key) if key in found else None


def _several(found: dict[str, Node], key: str, form: str, expected: str) -> tuple[str, ...]:
    """An optional list whose items match `form`. An empty one is an error, since it would permit everything."""
    items = document.texts(found[key], key) if key in found else ()
    if key in found and not items:
        raise ConfigError(found[key], f"`{key}` is empty. Remove it, or write {expected}")
    for item in items:
        if not re.fullmatch(form, item):
            raise ConfigError(found[key], f"`{key}` cannot hold {shown(item)}. Write {expected}")
    return items


def _variable(key: Node) -> str:
    name = document.typed(key)
    if not _VARIABLE.fullmatch(name):
        raise ConfigError(key, f"{shown(name)} cannot be a variable's name. Write pairs such as `CI: true`")
    if name == "HOME":
        raise ConfigError(key, "each caller has a `HOME` of its own, which a role cannot set. Remove it")
    return name


def _hosts(node: Node, name: str) -> tuple[str, ...]:
    hosts = tuple(host.lower() for host in document.texts(node, name))
    for host in hosts:
        if not is_host(host):
            raise ConfigError(node, f'{shown(host)} is not a host. Write a list such as [a.example, "*.b.example:443"]')
    return hosts
