"""`--via`: reach a host through a forward of another's, which carries only the two ends' ciphertext."""

import socket
from collections.abc import Callable
from concurrent.futures import wait

from connectonion.client.call import Transport
from connectonion.client.tunnel import in_background, open_connection
from connectonion.core.errors import ConnectError, UserError
from connectonion.core.url import Url


class Middle:
    """The host in between. `hang_up` is called whenever the last socket that it carries has ended."""

    def __init__(self, name: str, transport: Transport, hang_up: Callable[[], None]) -> None:
        self._name, self._transport, self._hang_up = name, transport, hang_up
        self._sockets = 0

    def open_tcp(self, url: Url, timeout: float) -> socket.socket:
        """As `net.dial.open_tcp`, from there. Raises ConnectError."""
        opening = in_background(self._open(url))
        # Twice the time, since the middle host has to be reached first.
        if not wait([opening], 2 * timeout).done and opening.cancel():
            raise ConnectError(f"via {self._name}: no answer in time")
        try:
            sock = opening.result()
        except (UserError, ConnectError) as error:
            raise ConnectError(f"via {self._name}: {error}", error.code) from None
        sock.settimeout(timeout)
        return sock

    async def _open(self, url: Url) -> socket.socket:
        self._sockets += 1
        return await open_connection(self._transport, url.host, url.port, self._on_end)

    def _on_end(self) -> None:
        self._sockets -= 1
        if not self._sockets:
            self._hang_up()
