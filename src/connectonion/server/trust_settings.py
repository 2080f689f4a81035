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


async def follow(host: HostState, options: HostOptions, say: Callable[[str], None]) -> None:
    """Give the host a new `Trust` whenever those settings change. One that cannot be applied is tried again."""
    applied, said = _terms(host.settings), ""
    started_open = host.trust.level == "open"
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        settings = host.dispatcher.refresh().settings
        if _terms(settings) == applied:
            continue
        try:
            trust = await asyncio.to_thread(options.make_trust, host.project, host.address, settings)
            if trust.level == "open" and not started_open:  # it may listen on every interface, or use a relay
                raise UserError("`open` takes effect only at a restart, which also narrows where the host listens")
        except UserError as error:
            if said != str(error):
                said = str(error)
                say(f"warning: the host still lets in whom it did before host.yaml changed: {printable(said)}")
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
