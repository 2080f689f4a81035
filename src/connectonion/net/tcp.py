"""Connect to a host's port, at whichever of its addresses answers first."""

import socket
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from connectonion.core.errors import ConnectOnionError
from connectonion.net.race import Race

_HEAD_START_SECONDS = 0.25  # of one address over the next, as RFC 8305 advises


class ProxyError(ConnectOnionError, OSError):
    """The proxy that the environment names is misspelt, out of reach, or refused the tunnel."""


def connect(host: str, port: int, timeout: float) -> socket.socket:
    """Raises OSError. Each address gets the whole timeout."""
    return connect_to_any(addresses(host, port), timeout)


def connect_to_any(found: list[tuple[int, Any]], timeout: float) -> socket.socket:
    """As `connect`, to some of what `addresses` gave."""
    attempts = [partial(_connect_to, *address, timeout) for address in found]
    if len(attempts) == 1:
        return attempts[0]()
    race = Race[socket.socket](socket.socket.close)
    if sock := race.run(([attempt] for attempt in attempts), _HEAD_START_SECONDS):
        return sock
    raise race.failures[-1]


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return getattr(error, "strerror", None) or str(error)


def addresses(host: str, port: int) -> list[tuple[int, Any]]:
    """Each address with its family. IPv6 and IPv4 take turns, since a broken network fails for a whole family."""
    by_family: dict[int, list[tuple[int, Any]]] = {}
    # The name is passed as bytes, or the IDNA codec would be imported.
    for family, *_, address in socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM):
        by_family.setdefault(family, []).append((family, address))
    return list(filter(None, chain(*zip_longest(*by_family.values()))))


def _connect_to(family: int, address: Any, timeout: float) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.settimeout(timeout)
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock
