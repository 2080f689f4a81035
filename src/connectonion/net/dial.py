"""Reach a URL: directly or through a proxy, with TLS if it asks for that."""

import os
import socket
from collections.abc import Callable
from typing import Any

from connectonion.core.url import Url
from connectonion.net.tcp import connect
from connectonion.protocol.websocket import USER_AGENT

OpenTcp = Callable[[Url, float], socket.socket]

_MAX_BODY = 1 << 20


def open_tcp(url: Url, timeout: float) -> socket.socket:
    """A connection that reaches the URL's port, before any TLS."""
    proxy = None
    if not url.is_loopback and any(name.lower().endswith("_proxy") for name in os.environ):
        from connectonion.net.tunnel import proxy_for, tunnel  # here, since it is slow to import

        proxy = proxy_for(url)
    sock = tunnel(proxy, url, timeout) if proxy else connect(url.host, url.port, timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def open_socket(url: Url, timeout: float, dial: OpenTcp = open_tcp) -> socket.socket:
    sock = dial(url, timeout)
    if not url.tls:
        return sock
    import ssl

    with sock:  # wrapping takes the descriptor over, so this closes it only on failure
        return ssl.create_default_context().wrap_socket(sock, server_hostname=url.host)


def get_json(url: Url, timeout: float, dial: OpenTcp = open_tcp) -> dict[str, Any]:
    """The object that a GET returns, whatever the status. Raises OSError for anything else."""
    import http.client
    import json

    connection = http.client.HTTPConnection(url.host, url.port)
    connection.sock = open_socket(url, timeout, dial)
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
