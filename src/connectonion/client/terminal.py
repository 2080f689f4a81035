"""A command line under a remote pseudo-terminal, for `co shell`, `co call -t` and `ssh -t`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from connectonion.client.call import CallHandle
from connectonion.client.connection import Connector, SocketDriver
from connectonion.client.jobs import new_name
from connectonion.client.resuming import ResumingCall
from connectonion.protocol.messages import RESUME, TERMINAL, Request, TerminalSize

if TYPE_CHECKING:
    from connectonion.client.stdin import Stdin

# The login files are read first. /etc/profile may reset PATH, so the one that `co call` has is then put back in front.
LOGIN_SHELL = r"""bash -c 'exec bash -lc "PATH=\$0:\$PATH exec bash" "$PATH"'"""

_WINDOW = 128 << 10  # of output on its way, all of which is still shown after a Ctrl-C


def on_terminal(request: Request, term: str | None, size: TerminalSize, settings: dict[str, int]) -> Request:
    return request._replace(
        kind=TERMINAL, stdin=True, window=_WINDOW, term=term or "dumb", terminal_size=size, terminal_modes=settings
    )


def terminal_call(
    connector: Connector, driver: SocketDriver, request: Request, keys: "Callable[[bool], Stdin]"
) -> CallHandle:
    """A call that outlasts a lost link, if the host that `driver` reached can do that. `keys` is told which it is."""
    if driver.route and f"{RESUME}/1" in driver.route.connection.agreement.accepted:
        about = {"id": new_name(), "follow": True}
        return ResumingCall(connector, RESUME, about, request, starts=True, stdin=keys(True))
    return CallHandle(connector, request, stdin=keys(False), streamed=True)
