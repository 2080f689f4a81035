"""Reach a URL through the HTTP proxy that the environment names."""

import http.client
import socket
from base64 import b64encode
from contextlib import closing
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from connectonion.core.text import printable
from connectonion.core.url import Url
from connectonion.net.tcp import ProxyError, connect, describe
from connectonion.protocol.websocket import USER_AGENT


def proxy_for(url: Url) -> str | None:
    """The proxy to use for a URL, or None if it is exempt or no variable names one for its scheme."""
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


def read_proxy(proxy: str) -> tuple[str, int, dict[str, str]]:
    """The host and port in a proxy variable, and the header for any login in it. Raises ProxyError."""
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        host, port = parts.hostname, parts.port or 80
        if parts.scheme != "http" or not host:
            raise ValueError
    except ValueError:
        raise ProxyError("the proxy variable must be http://HOST:PORT. Mend it, or add this host to NO_PROXY") from None
    headers = {}
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Proxy-Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    return host, port, headers


def tunnel(proxy: str, url: Url, timeout: float) -> socket.socket:
    host, port, login = read_proxy(proxy)
    headers = {"Host": url.authority, "User-Agent": USER_AGENT, **login}
    # Not set_tunnel(): before Python 3.12 it speaks HTTP/1.0, which some proxies refuse.
    try:
        with connect(host, port, timeout) as sock, closing(http.client.HTTPConnection(host, port)) as connection:
            connection.sock = sock.dup()
            connection.request("CONNECT", url.authority, headers=headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ConnectionError(f"it answered {response.status} {response.reason[:80]!r}")
            return sock.dup()
    except (OSError, http.client.HTTPException) as error:
        raise ProxyError(f"the proxy {host}:{port} failed: {printable(describe(error)[:200])}") from None
