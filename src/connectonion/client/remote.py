"""`connect()` and the remote that it returns."""

import os
import sys
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, Self

from connectonion.address import Keys
from connectonion.client import waiting
from connectonion.client.connector import Connector
from connectonion.client.discovery import Destination
from connectonion.client.pending import Chunk
from connectonion.errors import UsageError
from connectonion.result import ExecResult
from connectonion.wire.frames import Exec


class RemoteAgent:
    """A host, as its caller sees it. Threads and tasks may share one; it connects on first use."""

    def __init__(
        self,
        agent_address: str,
        *,
        keys: Keys | None = None,
        relay_url: str | None = None,
        url: str | None = None,
        allow_unsealed: bool = False,
        ask: bool = False,
    ) -> None:
        urls = [url] if url else []
        destination = Destination(
            agent_address, keys=keys, urls=urls, relay_url=relay_url, allow_unsealed=allow_unsealed
        )
        self._connector = Connector(destination)
        self._ask = ask

    @property
    def address(self) -> str:
        return self._connector.destination.address

    def call(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> ExecResult:
        """Run one tool and return its raw result. A failure of any kind is an error result, never an exception.

        `tool_args` holds arguments that cannot be keywords here, such as a tool's own `timeout`.
        For `bash`, `stdin=` takes bytes, text, a file or an iterable of bytes.
        """
        refuse_running_loop("call")
        [result] = waiting.events(self._connector, *self._request(tool, timeout, tool_args, args), streamed=False)
        assert isinstance(result, ExecResult)
        return result

    async def call_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> ExecResult:
        """As `call`. Cancelling the task ends the remote processes."""
        request = self._request(tool, timeout, tool_args, args)
        [result] = [event async for event in waiting.events_async(self._connector, *request, streamed=False)]
        assert isinstance(result, ExecResult)
        return result

    def stream(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> Generator[Chunk | ExecResult, None, None]:
        """As `call`, but yields each `Chunk` of output as it is made, and last the result, which holds no output.

        Closing the generator early ends the remote processes.
        """
        refuse_running_loop("stream")
        yield from waiting.events(self._connector, *self._request(tool, timeout, tool_args, args), streamed=True)

    async def stream_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> AsyncGenerator[Chunk | ExecResult, None]:
        """As `stream`."""
        events = waiting.events_async(self._connector, *self._request(tool, timeout, tool_args, args), streamed=True)
        try:
            async for event in events:
                yield event
        finally:
            await events.aclose()

    def close(self) -> None:
        """Hang up, which ends the calls in flight. A later call connects again."""
        self._connector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if hasattr(self, "_connector") and not finalizing():  # at exit its thread may be frozen, holding the lock
            self.close()

    def __repr__(self) -> str:
        return f"RemoteAgent({self.address!r})"

    def _request(
        self, tool: str, timeout: float | None, tool_args: Mapping[str, Any] | None, args: dict[str, Any]
    ) -> tuple[Exec, waiting.Stdin | None]:
        stdin = args.pop("stdin", None) if tool == "bash" else None
        args = {**tool_args, **args} if tool_args else args
        return new_request(tool, args, timeout, stdin=stdin is not None, ask=self._ask), stdin


def connect(
    address: str,
    *,
    keys: Keys | None = None,
    relay_url: str | None = None,
    url: str | None = None,
    allow_unsealed: bool = False,
    ask: bool = False,
) -> RemoteAgent:
    """A remote for an address, or for a name saved with `co remote add`. Nothing is opened until the first call.

    With `ask=True`, a call that the whitelist does not cover waits for the host's owner to approve it.
    """
    return RemoteAgent(address, keys=keys, relay_url=relay_url, url=url, allow_unsealed=allow_unsealed, ask=ask)


def new_request(
    tool: str,
    args: dict[str, Any],
    timeout: float | None,
    *,
    stdin: bool = False,
    ask: bool = False,
    as_typed: dict[str, str] | None = None,
) -> Exec:
    if not tool or not isinstance(tool, str):
        raise UsageError(f"the tool must be a name, such as 'bash', and not {tool!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds, or None or 0 for no limit, and not {timeout!r}")
    return Exec(os.urandom(8).hex(), tool, args, min(timeout, 1e9) if timeout else None, None, stdin, ask, as_typed)


def refuse_running_loop(method: str) -> None:
    asyncio = sys.modules.get("asyncio")  # not loaded means no loop, and loading it would slow every script
    if asyncio and getattr(asyncio, "_get_running_loop", type(None))():
        raise RuntimeError(f"{method}() would block the running event loop. Use {method}_async() here.")
