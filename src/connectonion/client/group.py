"""`connect_group()` and the group that it returns."""

import weakref
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from connectonion.address import Keys
from connectonion.client import waiting
from connectonion.client.closable import Closable
from connectonion.client.connector import Connector
from connectonion.client.fanout import checked_parallel, connectors_for, fan_out, not_started
from connectonion.client.remote import new_request, refuse_running_loop
from connectonion.core.errors import UsageError
from connectonion.core.result import ExecResult
from connectonion.protocol.frames import Exec


class RemoteGroup(Closable):
    """Several hosts, with one warm connection to each. Made by `connect_group`. Threads and tasks may share one."""

    def __init__(self, connectors: Mapping[str, Connector], parallel: int, ask: bool) -> None:
        self._connectors, self._parallel, self._ask = connectors, parallel, ask

    @property
    def addresses(self) -> dict[str, str]:
        """Each host's address, by name."""
        return {name: connector.destination.address for name, connector in self._connectors.items()}

    def call(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> dict[str, ExecResult]:
        """Run one tool on every host, and return each one's result by name. No host's failure raises.

        `timeout` is for each host, from when it starts. For `bash`, `stdin=` takes bytes or text.
        """
        refuse_running_loop("call")
        request, stdin = self._request(tool, timeout, tool_args, args)
        with closing(fan_out(self._connectors, request, stdin, parallel=self._parallel, streamed=False)) as events:
            results = {name: event for name, event in events if isinstance(event, ExecResult)}
        return {name: results[name] for name in self._connectors}

    async def call_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> dict[str, ExecResult]:
        """As `call`. Cancelling the task ends the remote processes."""
        import asyncio

        request, stdin = self._request(tool, timeout, tool_args, args)
        slots = asyncio.Semaphore(self._parallel)

        async def call_one(connector: Connector) -> ExecResult:
            async with slots:
                try:
                    [result] = [each async for each in waiting.events_async(connector, request, stdin, streamed=False)]
                except OSError as error:
                    return ExecResult(None, "error", error=not_started(error), error_kind="transport")
            assert isinstance(result, ExecResult)
            return result

        results = await asyncio.gather(*map(call_one, self._connectors.values()))
        return dict(zip(self._connectors, results, strict=True))

    def close(self) -> None:
        """Hang up on every host, which ends the calls in flight. A later call connects again."""
        for connector in self._connectors.values():
            connector.close()

    def __repr__(self) -> str:
        return f"RemoteGroup({list(self._connectors)})"

    def _request(
        self, tool: str, timeout: float | None, tool_args: Mapping[str, Any] | None, args: dict[str, Any]
    ) -> tuple[Exec, bytes | None]:
        stdin = args.pop("stdin", None) if tool == "bash" else None
        if not isinstance(stdin, bytes | str | None):
            raise UsageError("a group's stdin must be bytes or text, since every host gets the whole of it")
        request = new_request(tool, {**(tool_args or {}), **args}, timeout, stdin=stdin is not None, ask=self._ask)
        return request, stdin.encode() if isinstance(stdin, str) else stdin


def connect_group(
    group: str,
    *,
    parallel: int | None = None,
    keys: Keys | None = None,
    relay_url: str | None = None,
    allow_unsealed: bool = False,
    ask: bool = False,
) -> RemoteGroup:
    """The hosts saved with `co remote add --group`. Nothing is opened until the first call.

    A call runs on at most `parallel` hosts at a time (64 by default). The other arguments are those of `connect`.
    """
    connectors = connectors_for(group, keys=keys, relay_url=relay_url, allow_unsealed=allow_unsealed)
    remote = RemoteGroup(connectors, checked_parallel(parallel), ask)
    # A connection's thread would keep it open after the group is dropped. At exit that thread may hold its lock.
    for connector in connectors.values():
        weakref.finalize(remote, connector.close).atexit = False
    return remote
