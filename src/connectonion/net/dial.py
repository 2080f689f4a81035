"""Open a TCP or TLS connection to a URL, through the proxy that the environment names."""

import errno
import os
import select
import socket
import time
from contextlib import closing, suppress
from ipaddress import ip_address, ip_network
from itertools import chain, zip_longest
from typing import Any
from urllib.parse import unquote, urlsplit

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable
from connectonion.core.url import Url
from connectonion.protocol.websocket import USER_AGENT

_MAX_BODY = 1 << 20
_HEAD_START_SECONDS = 0.25  # of one address over the next, as RFC 8305 advises


class ProxyError(ConnectOnionError, OSError):
    """The proxy that the environment names is misspelt, out of reach, or refused the tunnel."""


def open_tcp(url: Url, timeout: float) -> socket.socket:
    """A connection that reaches the URL's port, before any TLS."""
    proxy = _proxy_for(url)
    sock = _tunnel(proxy, url, timeout) if proxy else _connect(url.host, url.port, timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def open_socket(url: Url, timeout: float) -> socket.socket:
    sock = open_tcp(url, timeout)
    if not url.tls:
        return sock
    import ssl

    with sock:  # wrapping takes the descriptor over, so this closes it only on failure
        return ssl.create_default_context().wrap_socket(sock, server_hostname=url.host)


def get_json(url: Url, timeout: float) -> dict[str, Any]:
    """The object that a GET returns, whatever the status. Raises OSError for anything else."""
    import http.client
    import json

    connection = http.client.HTTPConnection(url.host, url.port)
    connection.sock = open_socket(url, timeout)
    try:
        connection.request("GET", url.path or "/", headers={"Host": url.host_header, "User-Agent": USER_AGENT})
        with connection.getresponse() as response:
            answer = json.loads(response.read(_MAX_BODY))
    except (http.client.HTTPException, ValueError, RecursionError):
        answer = None
    finally:
        connection.close()
    if not isinstance(answer, dict):
        raise OSError(f"GET {url.path} did not return a JSON object")
    return answer


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return getattr(error, "strerror", None) or str(error)


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    """The first of a name's addresses to answer. A silent one holds up the next only briefly."""
    waiting, deadline = _addresses(host, port), time.monotonic() + timeout
    trying: dict[int, socket.socket] = {}
    poller, failure = select.poll(), OSError(f"{host} has no address")
    try:
        while waiting or trying:
            if waiting:
                try:
                    sock = _start_connecting(*waiting.pop(0))
                except OSError as error:
                    failure = error
                    continue
                trying[sock.fileno()] = sock
                poller.register(sock, select.POLLOUT)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for fd, _ in poller.poll(1000 * (min(left, _HEAD_START_SECONDS) if waiting else left)):
                poller.unregister(fd)
                sock = trying.pop(fd)
                if not (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    sock.settimeout(timeout)
                    return sock
                sock.close()
                failure = OSError(code, os.strerror(code))
        raise failure
    finally:
        for sock in trying.values():
            sock.close()


def _addresses(host: str, port: int) -> list[tuple[int, Any]]:
    """Each address with its family. IPv6 and IPv4 take turns, since a broken network fails for a whole family."""
    by_family: dict[int, list[tuple[int, Any]]] = {}
    # The name is passed as bytes, or the IDNA codec would be imported.
    for family, *_, address in socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM):
        by_family.setdefault(family, []).append((family, address))
    return list(filter(None, chain(*zip_longest(*by_family.values()))))


def _start_connecting(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family)
    sock.setblocking(False)
    if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


def _proxy_for(url: Url) -> str | None:
    if url.is_loopback or not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    proxies = getproxies_environment()
    exempt = [entry.strip().replace("*.", ".") for entry in proxies.get("no", "").replace(" ", ",").split(",")]
    if "*" in exempt or proxy_bypass_environment(url.authority, {"no": ",".join(exempt)}):
        return None
    if any(_is_in_network(url.host, entry) for entry in exempt):
        return None
    schemes = ("wss", "https", "all") if url.tls else ("ws", "http", "https", "all")
    return next((proxies[scheme] for scheme in schemes if scheme in proxies), None)


def _is_in_network(host: str, network: str) -> bool:
    """Whether the host is an IP address within a range such as 10.0.0.0/8, or equal to one such as fd00::1."""
    try:
        return ip_address(host) in ip_network(network.strip("[]"), strict=False)
    except ValueError:
        return False


def _tunnel(proxy: str, url: Url, timeout: float) -> socket.socket:
    import http.client
    from base64 import b64encode

    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        host, port = parts.hostname, parts.port or 80
        if parts.scheme != "http" or not host:
            raise ValueError
    except ValueError:
        raise ProxyError("the proxy variable must be http://HOST:PORT. Mend it, or add this host to NO_PROXY") from None
    headers = {"Host": url.authority, "User-Agent": USER_AGENT}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Proxy-Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    # Not set_tunnel(): before Python 3.12 it speaks HTTP/1.0, which some proxies refuse.
    try:
        with _connect(host, port, timeout) as sock, closing(http.client.HTTPConnection(host, port)) as connection:
            connection.sock = sock.dup()
            connection.request("CONNECT", url.authority, headers=headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ConnectionError(f"it answered {response.status} {response.reason[:80]!r}")
            return sock.dup()
    except (OSError, http.client.HTTPException) as error:
        raise ProxyError(f"the proxy {host}:{port} failed: {printable(describe(error)[:200])}") from None


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, which is too low for a process that holds hundreds of connections."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 17 if hard == resource.RLIM_INFINITY else min(hard, 1 << 17)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def keep_chunks_on_the_heap() -> None:
    """Tune the allocator for bulk data. Only a process that is ours may: `co`, a host or a relay.

    glibc maps each block over 128 KiB afresh and trims its heap eagerly, so a stream of large chunks spends most
    of its time in page faults. Freeing one larger block, never touched, raises both thresholds (see mallopt(3)).
    """
    bytes(8 << 20)
