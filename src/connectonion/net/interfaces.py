"""The URLs at which a listening socket can be reached. No outside service is asked."""

import fcntl
import socket
import sys

from connectonion.net.dial import Url

_GET_INTERFACE_ADDRESS = 0x8915 if sys.platform == "linux" else 0xC0206921


def urls_of(listener: socket.socket) -> list[str]:
    """Other machines' routes come first, and this machine's own is last."""
    ip, port = listener.getsockname()[:2]
    ips = [*_interface_addresses(), "127.0.0.1"] if ip in ("0.0.0.0", "::") else [ip]
    if ip == "::" and listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        ips = ["::1"]
    return [str(Url(False, ip, port, "")) for ip in ips]


def _interface_addresses() -> list[str]:
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(64, b"\0"))
            except OSError:
                continue  # it has no IPv4 address
            found.append(socket.inet_ntoa(answer[20:24]))
    return [ip for ip in found if not ip.startswith(("127.", "169.254."))]
