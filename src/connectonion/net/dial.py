"""Open a TCP or TLS connection to a URL, through the proxy that the environment names."""

import os
import resource
import socket
from contextlib import closing, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable
from connectonion.core.url import Url

_MAX_BODY = 1 << 20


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
        connection.request("GET", url.path or "/")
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
    name: Any = host.encode()  # as text it would load the IDNA codec
    return socket.create_connection((name, port), timeout)


def _proxy_for(url: Url) -> str | None:
    if url.is_loopback or not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    proxies = getproxies_environment()
    if proxy_bypass_environment(url.authority, proxies):
        return None
    schemes = ("wss", "https", "all") if url.tls else ("ws", "http", "https", "all")
    return next((proxies[scheme] for scheme in schemes if scheme in proxies), None)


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
    headers = {"Host": url.authority}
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
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 17 if hard == resource.RLIM_INFINITY else min(hard, 1 << 17)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def keep_chunks_on_the_heap() -> None:
    """Tune this process's allocator for bulk data.

    glibc maps each block over 128 KiB afresh and trims its heap eagerly, so a stream of large chunks spends most
    of its time in page faults. Freeing one larger block, never touched, raises both thresholds (see mallopt(3)).
    """
    bytes(8 << 20)
