"""Make an invitation to a project's host, with the routes by which another machine can reach it."""

import os
import socket
from collections.abc import Sequence

from connectonion.config.settings import Settings
from connectonion.core.url import checked_url
from connectonion.protocol.invitation import Invitation
from connectonion.state import remotes
from connectonion.state.running import RunningHost
from connectonion.trust import manage

_NAME_CHARS = 64


def routes(host: RunningHost | None, settings: Settings, level: str) -> tuple[list[str], str | None]:
    """The URLs and the relay of the running host, else those that it will have."""
    if host:
        return host.endpoints or ([] if host.relay else [host.url]), host.relay
    if level == "open":
        bind, relay = settings.bind or "127.0.0.1", settings.relay_url
    else:
        bind, relay = settings.bind or "::", settings.relay_url or remotes.default_relay()
    names = [socket.gethostname(), "127.0.0.1"] if bind in ("0.0.0.0", "::") else [bind]
    return [f"ws://{f'[{name}]' if ':' in name else name}:{settings.port}" for name in names], relay


def invitation(
    project: str,
    address: str,
    settings: Settings,
    *,
    urls: Sequence[str],
    relay: str | None,
    name: str | None,
    seconds: float,
) -> Invitation:
    """Routes are checked first, so that a mistake in one leaves no invite open."""
    urls = tuple(map(checked_url, urls))
    relay = None if relay is None else checked_url(relay)
    code = manage.invite(project, name=name, seconds=seconds)
    return Invitation(address, code, urls, relay, (settings.name or os.path.basename(project))[:_NAME_CHARS])
