"""Decide whether a sandbox may reach a target, and connect to it: directly, or through the host's own proxy."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from connectonion.access.credentials import is_narrowed
from connectonion.access.network import is_address, is_listed, is_local, means_this_machine, why_not_resolved_to
from connectonion.config.settings import Credential, Network
from connectonion.core.url import Url
from connectonion.net import tcp, tunnel
from connectonion.proxy.wire import Headers, RefusedError, Target

_CONNECT_SECONDS = 30


class UnlistedError(RefusedError):
    """The target is not listed, so the owner may wish to approve it."""


class Rules(NamedTuple):
    """What one sandbox may reach."""

    network: Network = False
    credentials: tuple[Credential, ...] = ()

    def credentials_for(self, target: Target) -> list[Credential]:
        return [each for each in self.credentials if is_listed(*target, each.hosts)]

    def permits_all_at(self, target: Target) -> bool:
        """Whether anything may be sent there. If not, a credential may still permit some methods and paths."""
        is_in_network = self.network is True or is_listed(*target, self.network or ())
        return is_in_network or not all(map(is_narrowed, self.credentials_for(target)))

    def permits(self, target: Target) -> bool:
        return self.permits_all_at(target) or bool(self.credentials_for(target))


class Route(NamedTuple):
    """An open connection. If it ends at the host's own proxy, `proxy_headers` go with each request."""

    sock: socket.socket
    proxy_headers: Headers | None = None
    is_inside: bool = False  # it leads to the sandbox's own server


def connect(target: Target, rules: Rules, socket_inside: Callable[[], socket.socket], *, is_tunnel: bool) -> Route:
    """Connect to a target, or raise RefusedError. A local address that is not listed leads to the sandbox itself."""
    try:
        route = _connect_outside(target, rules, is_tunnel)
    except RefusedError:
        if means_this_machine(target.host):
            with suppress(OSError), socket_inside() as inside:
                inside.settimeout(_CONNECT_SECONDS)
                is_numbered = is_address(target.host) and target.host.startswith("127.")
                inside.connect((target.host if is_numbered else "127.0.0.1", target.port))
                return Route(inside.dup(), is_inside=True)
        raise
    except OSError as error:
        raise RefusedError(f"the host could not connect to {target}: {tcp.describe(error)}", 502) from None
    route.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    route.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return route


def _connect_outside(target: Target, rules: Rules, is_tunnel: bool) -> Route:
    host, port = target
    if not rules.permits(target):
        # Approving `localhost` would achieve nothing, since it resolves to a local address.
        refusal = RefusedError if means_this_machine(host) and not is_address(host) else UnlistedError
        raise refusal(f"{target} is not in this caller's `network` list in host.yaml")
    url = Url(is_tunnel, host, port, "")
    # The host's proxy looks the name up itself, since behind one this machine often cannot.
    if not means_this_machine(host) and (proxy := tunnel.proxy_for(url)):
        if is_tunnel:
            return Route(tunnel.tunnel(proxy, url, _CONNECT_SECONDS))
        proxy_host, proxy_port, login = tunnel.read_proxy(proxy)
        headers = [(name.encode(), value.encode()) for name, value in login.items()]
        return Route(tcp.connect(proxy_host, proxy_port, _CONNECT_SECONDS), headers)
    found = tcp.addresses(host, port)
    permitted = [each for each in found if not is_local(each[1][0]) or rules.permits(Target(each[1][0], port))]
    if not permitted:
        raise RefusedError(str(why_not_resolved_to(host, (address[0] for _, address in found))))
    return Route(tcp.connect_to_any(permitted, _CONNECT_SECONDS))
