"""Look up the names that one browser's pages ask for."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from connectonion.browser_grammar.url_policy import fixed_addresses

_KEPT_SECONDS = 10
_THREADS = 8


class Resolver:
    """It has threads of its own, so that names that are slow to resolve hold up no other caller's browser."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "resolver")
        self._kept: dict[str, tuple[float, list[str]]] = {}

    async def addresses(self, host: str) -> list[str]:
        """Those of a canonical host. Empty if it has none."""
        if fixed := fixed_addresses(host):
            return fixed
        now = time.monotonic()
        if host not in self._kept or self._kept[host][0] < now:
            if not (found := await asyncio.get_running_loop().run_in_executor(self._threads, _look_up, host)):
                return []
            self._kept = {name: entry for name, entry in self._kept.items() if entry[0] >= now}
            self._kept[host] = (now + _KEPT_SECONDS, found)
        return self._kept[host][1]


def _look_up(host: str) -> list[str]:
    try:
        return [str(one[4][0]) for one in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, ValueError):
        return []
