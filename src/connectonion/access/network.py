"""The rules for destinations: which hosts a list permits, and which addresses lead back into this machine."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

LOOPBACK = ("127.0.0.1", "::1")
_CLOUD_METADATA = ("fd00:ec2::254", "100.100.100.200", "168.63.129.16")  # those that are not link-local


def is_listed(host: str, port: int | None, listed: Iterable[str]) -> bool:
    """Whether a list such as `network` permits this host and port. With no port: whether it permits every port."""
    host = canonical(host)
    for name, listed_port in map(host_and_port, listed):
        is_below = name.startswith("*.") and host.endswith(name[1:]) and not is_address(host)
        if (host == name or is_below) and listed_port in (None, port):
            return True
    return False


def lists_all_of(listed: Iterable[str], others: Iterable[str]) -> bool:
    """Whether one list permits everything that another does."""
    listed = tuple(listed)
    return all(is_listed(*host_and_port(entry), listed) for entry in others)


def host_and_port(entry: str) -> tuple[str, int | None]:
    """Reads `host`, `host:port` or `[address]:port`. Raises ValueError for a bad port."""
    if is_address(entry):
        return canonical(entry), None
    url = urlsplit(f"//{entry}")
    return canonical(url.hostname or ""), url.port


def authority(host: str, port: int) -> str:
    """`host:port`, as a list or a URL spells it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def canonical(host: str) -> str:
    """One spelling for each host: lower case, with no final dot, and an address in its short form."""
    return str(ipaddress.ip_address(host)) if is_address(host) else host.lower().removesuffix(".")


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_host(text: str) -> bool:
    """Whether text has the form of a host's name or of an address."""
    return bool(re.fullmatch(r"[\w.:%-]{1,253}", text, re.ASCII)) and (not {":", "%"} & set(text) or is_address(text))


def is_localhost(host: str) -> bool:
    """Whether a host is `localhost` or one of its two addresses, in any spelling."""
    return bool(own := own_addresses(host)) and set(own) <= set(LOOPBACK)


def is_local(address: str) -> bool:
    """Whether an address is this machine's loopback, or link-local, as a cloud's metadata service is."""
    ip = _parsed(address)
    return ip.is_loopback or ip.is_link_local or ip.is_unspecified or str(ip) in _CLOUD_METADATA


def means_this_machine(host: str) -> bool:
    """Whether a name or an address is one by which a program calls its own machine, such as localhost or 0.0.0.0."""
    if is_address(host):
        return _parsed(host).is_loopback or _parsed(host).is_unspecified
    return f".{canonical(host)}".endswith(".localhost")


@lru_cache(256)  # each forwarded connection asks, and parsing an address is slow
def own_addresses(host: str) -> tuple[str, ...]:
    """The addresses of a host that `means_this_machine`, for which no resolver is asked. Empty for any other."""
    if host == "localhost":
        return LOOPBACK
    if not means_this_machine(host):
        return ()
    return (canonical(host),) if is_address(host) else LOOPBACK


def why_not_resolved_to(host: str, addresses: Iterable[str]) -> str | None:
    """Why a listed name may not be dialled at the addresses that it resolved to, or None.

    Whoever controls a name's DNS could otherwise point it at this machine. Dial these very addresses afterwards,
    since a second look-up may give others.
    """
    if not is_address(host) and (local := next(filter(is_local, addresses), None)):
        return f"{host} resolves to {local}, which is local. To allow that, list the address itself"
    return None


def _parsed(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(address)
    return getattr(ip, "ipv4_mapped", None) or ip
