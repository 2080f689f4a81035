"""Follow the settings of host.yaml that say who gets in, so that an owner who narrows them need not restart."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress

from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.server.options import HostOptions
from connectonion.server.state import HostState
from connectonion.state import running

_POLL_SECONDS = 0.25
_STILL_CLOSED = (
    "the host still lets in whom it did before host.yaml changed: "
    "`open` takes effect only at a restart, which also narrows where the host listens"
)


async def follow(host: HostState, options: HostOptions, say: Callable[[str], None]) -> None:
    """Give the host a new `Trust` whenever those settings change. One that cannot be applied is tried again."""
    applied, said = _terms(host.settings), ""
    started_open = host.trust.level == "open"

    def warn_once(problem: str) -> None:
        nonlocal said
        if said != problem:
            said = problem
            say(f"warning: {printable(problem)}")

    while True:
        await asyncio.sleep(_POLL_SECONDS)
        settings = host.dispatcher.refresh().settings
        if _terms(settings) == applied:
            host.trust.is_outdated, said = False, ""
            continue
        try:
            trust = await asyncio.to_thread(options.make_trust, host.project, host.address, settings)
        except UserError as error:
            host.trust.is_outdated = True  # the edit may have been meant to shut somebody out
            warn_once(f"only the owner and admins get in, until host.yaml's new terms can be applied: {error}")
            continue
        if trust.level == "open" and not started_open:  # it may listen on every interface, or use a relay
            host.trust.is_outdated = False
            warn_once(_STILL_CLOSED)
            continue
        for warning in trust.warnings:
            if warning not in host.trust.warnings:
                say(f"warning: {printable(warning)}")
        host.trust, applied, said = trust, _terms(settings), ""
        with suppress(UserError):  # only `co status` would be out of date
            path = running.record_path(host.address)
            store.write_atomic(path, json.dumps(store.read_json(path) | {"trust": trust.level}).encode())


def _terms(settings: Settings) -> object:
    return settings.trust, settings.whitelist, settings.blacklist, settings.payment
