"""Which URLs a remote caller may load. Only the rules are here; the browser holds running pages to them."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import NamedTuple
from urllib.parse import unquote

from connectonion.browser_grammar.parser import BrowserCommand, parse
from connectonion.browser_grammar.urls import UnknownScheme, host_of, port_of, scheme_of
from connectonion.core.errors import BLOCKED, UserError

HIDDEN = "(not shown to a remote caller)"
# The last is not link-local by name, but is where AWS serves the same credentials over IPv6.
_LINK_LOCAL = tuple(map(ip_network, ("169.254.0.0/16", "fe80::/10", "fd00:ec2::/32")))
LINK_LOCAL_PATTERNS = ("169.254.*", "[fe8*]", "[fe9*]", "[fea*]", "[feb*]", "[fd00:ec2:*]", "[::ffff:a9fe:*]")
_NOT_PUBLIC = tuple(map(ip_network, ("fec0::/10", "64:ff9b:1::/48", "168.63.129.16/32")))  # the last is Azure's own
_WRAPS_IPV4 = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "64:ff9b::/96")))


class BrowserRefusal(UserError):
    """The browser does not do this for a remote caller."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, BLOCKED)


class UrlPolicy(NamedTuple):
    """The URLs that are open to one remote caller. `sites` of None means every site."""

    sites: tuple[str, ...] | None = None
    local: tuple[str, ...] = ()  # more sites, which shut out no others
    public_only: bool = False  # a loopback or private address must be named in one of the two
    sandbox: str | None = None  # if `localhost` is the guest's own sandbox: where to ask its host for a connection

    def objection(self, url: str, addresses: Sequence[str] = ()) -> str | None:
        """Why the URL may not be loaded, if it may not. `addresses` are its host's, if they have been looked up."""
        scheme = scheme_of(url)
        if scheme not in ("http", "https"):
            return f"a remote caller may load only http and https pages, not {scheme}: ones"
        port = port_of(url)
        number = int(port) if port.isdecimal() else 443 if scheme == "https" else 80
        return self.objection_to_host(canonical_host(host_of(url)), number, addresses)

    def objection_to_host(self, host: str, port: int, addresses: Sequence[str]) -> str | None:
        return None if self.is_in_sandbox(host, port) else self.objection_outside_sandbox(host, port, addresses)

    def is_in_sandbox(self, host: str, port: int) -> bool:
        """Whether this is a port of the guest's own sandbox. A port that the owner lists is the host's."""
        own = fixed_addresses(host)
        is_loopback = bool(own) and set(own) <= {"127.0.0.1", "::1"}
        return bool(self.sandbox) and is_loopback and not any(self.names(name, port) for name in (host, *own))

    def objection_outside_sandbox(self, host: str, port: int, addresses: Sequence[str]) -> str | None:
        if is_link_local(host):
            return f"a remote caller may not load {host}, a link-local address"
        if any(map(is_link_local, addresses)):
            return f"a remote caller may not load {host}, which resolves to a link-local address"
        if self.sites is not None and not self.names(host, port):
            return f"{host} is not among the sites that the host's owner lists under `browser: sites:` in host.yaml"
        addresses = addresses or fixed_addresses(host)
        if addresses and not any(self.may_dial(host, port, address) for address in addresses):
            site = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            return (
                f"{host} is a loopback or private address, which a guest reaches only if the host's owner lists it "
                f'in host.yaml: browser: {{local: ["{site}"]}}'
            )
        return None

    def may_dial(self, host: str, port: int, address: str) -> bool:
        """Whether this one of a permitted host's addresses may be connected to."""
        return not (self.public_only and is_private(address)) or self.names(host, port) or self.names(address, port)

    def names(self, host: str, port: int) -> bool:
        return any(_is_on(site, host, port) for site in self.listed)

    @property
    def listed(self) -> tuple[str, ...]:
        return (*(self.sites or ()), *self.local)

    def hides(self, url: str) -> str | None:
        """Why a page that is already at the URL may not be read, if it may not."""
        return None if url.partition("#")[0] in ("", "about:blank") else _objection_to_page(self, url)


_objection_to_page = lru_cache(32)(UrlPolicy.objection)  # a page's URL is checked before and after every verb


def parse_remote(args: Sequence[str], stdin: bytes | None, url_policy: UrlPolicy) -> BrowserCommand:
    """As `parse`, but raises `BrowserRefusal` for a URL that a remote caller may not load."""
    try:
        command = parse(args, stdin)
    except UnknownScheme:
        raise BrowserRefusal("a remote caller may load only http and https pages") from None
    for step in command.steps:
        if "url" in step.args and (objection := url_policy.objection(step.args["url"])):
            raise BrowserRefusal(objection)
    return command


@lru_cache(256)
def canonical_host(host: str) -> str:
    """One spelling for each host: a browser decodes escapes, folds wide characters and reads `0x7f.1` as an address."""
    host = unicodedata.normalize("NFKC", unquote(host)).lower().replace("\u3002", ".")
    with suppress(UnicodeError):
        host = host.encode("idna").decode()
    host = host.removesuffix(".")
    return str(_address(host) or host)


@lru_cache(256)
def is_link_local(host: str) -> bool:
    """For an address in any spelling. A name has to be resolved first."""
    address = _unwrapped(host)
    return address is not None and any(address in network for network in _LINK_LOCAL)


@lru_cache(256)
def is_private(address: str) -> bool:
    """Whether it is anything but an address on the public internet."""
    ip = _unwrapped(address)
    return ip is None or not ip.is_global or ip.is_multicast or any(ip in network for network in _NOT_PUBLIC)


def fixed_addresses(host: str) -> list[str]:
    """The addresses of a canonical host about which a browser asks no resolver. Empty for any other."""
    if f".{host}".endswith(".localhost"):
        return ["127.0.0.1", "::1"]
    return [host] if _address(host) else []


def _unwrapped(host: str) -> IPv4Address | IPv6Address | None:
    """The address, or the IPv4 address that it stands for."""
    address = _address(host)
    if address and any(address in network for network in _WRAPS_IPV4):
        return IPv4Address(address.packed[-4:])
    return getattr(address, "sixtofour", None) or address


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        if ":" in host:
            return IPv6Address(host.strip("[]").partition("%")[0])
        *leading, last = map(_number, host.split("."))
        if len(leading) > 3 or last >= 256 ** (4 - len(leading)):
            return None
        return IPv4Address(bytes(leading) + last.to_bytes(4 - len(leading)))
    except ValueError:
        return None


def _number(part: str) -> int:
    if not re.fullmatch("0x[0-9a-f]*|[0-9]+", part):
        raise ValueError(part)
    if part.startswith("0x"):
        return int(part[2:] or "0", 16)
    return int(part, 8 if part.startswith("0") else 10)


@lru_cache(256)
def site_parts(site: str) -> tuple[bool, str, str]:
    """An entry of `sites` as: whether it means the subdomains (`*.example.com`), its host, and its port if any."""
    authority = site.strip().lower().rpartition("://")[2].partition("/")[0]
    if authority.count(":") > 1 and not authority.startswith("["):
        authority = f"[{authority}]"
    host = host_of(f"http://{authority}")
    return host.startswith("*."), canonical_host(host.removeprefix("*.")), authority.removeprefix(host).lstrip(":")


def _is_on(site: str, host: str, port: int) -> bool:
    subdomains, listed, listed_port = site_parts(site)
    if listed_port and listed_port != str(port):
        return False
    return host.endswith(f".{listed}") and not _address(host) if subdomains else host == listed
