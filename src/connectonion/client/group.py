"""`connect_group()`: one call on every host of a group."""

import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from connectonion.address import Keys
from connectonion.client.call import CallHandle, Delivery, events_of, events_of_async, refuse_running_loop
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.client.remote import Closable, CopyOptions, request_and_stdin
from connectonion.core.errors import UsageError
from connectonion.core.result import Chunk, ExecResult
from connectonion.core.store import StrPath
from connectonion.state import remotes

if TYPE_CHECKING:
    from connectonion.client.jobs import RemoteJob

PARALLEL = 64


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
        calls = self._calls(tool, timeout, tool_args, args)
        return results_by_name(calls, events_of(calls, self._parallel))

    async def call_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> dict[str, ExecResult]:
        """As `call`. Cancelling the task ends the remote processes."""
        calls = self._calls(tool, timeout, tool_args, args)
        return results_by_name(calls, [delivery async for delivery in events_of_async(calls, self._parallel)])

    def stream(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> Generator[tuple[str, Chunk | ExecResult], None, None]:
        """As `call`, but yields a host's name with each `Chunk` of its output as it comes, and last with its result.

        Closing the generator early ends the remote processes, and starts no more.
        """
        refuse_running_loop("stream")
        calls = self._calls(tool, timeout, tool_args, args, streamed=True)
        with closing(events_of(calls, self._parallel)) as events:
            for call, event in events:
                yield calls[call], event

    async def stream_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> AsyncGenerator[tuple[str, Chunk | ExecResult], None]:
        """As `stream`."""
        calls = self._calls(tool, timeout, tool_args, args, streamed=True)
        async with aclosing(events_of_async(calls, self._parallel)) as events:
            async for call, event in events:
                yield calls[call], event

    def start(
        self,
        tool: str,
        timeout: float | None = None,
        *,
        job_name: str | None = None,
        tool_args: Mapping[str, Any] | None = None,
        **args: Any,
    ) -> "dict[str, RemoteJob]":
        """Start a job of one id on every host, and return each by name. One that did not start is `refused`."""
        refuse_running_loop("start")
        calls = self._starts(tool, timeout, job_name, tool_args, args)
        return self._jobs(calls, events_of(calls, self._parallel))

    async def start_async(
        self,
        tool: str,
        timeout: float | None = None,
        *,
        job_name: str | None = None,
        tool_args: Mapping[str, Any] | None = None,
        **args: Any,
    ) -> "dict[str, RemoteJob]":
        """As `start`."""
        calls = self._starts(tool, timeout, job_name, tool_args, args)
        return self._jobs(calls, [delivery async for delivery in events_of_async(calls, self._parallel)])

    def get(
        self, path: StrPath, local: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> dict[str, ExecResult]:
        """Copy a file or a folder from every host into the folder `local/NAME`, which is made if need be."""
        import asyncio

        refuse_running_loop("get")
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # which leaves the thread's own loop alone
            return runner.run(self.get_async(path, local, timeout, **options))

    async def get_async(
        self, path: StrPath, local: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> dict[str, ExecResult]:
        """As `get`. Cancelling the task ends the copies."""
        import asyncio

        from connectonion.client.files import Download

        places = asyncio.Semaphore(self._parallel)

        async def fetch(name: str, connector: Connector) -> ExecResult:
            folder = os.path.abspath(os.path.join(os.path.expanduser(local), name))
            download = Download(connector, path, folder, timeout=timeout, **options)
            async with places:
                is_new = not os.path.lexists(folder)
                try:
                    os.makedirs(folder, exist_ok=True)
                    return await download.wait_async()
                except OSError as error:
                    return ExecResult(
                        None, "error", error=f"cannot write {folder}: {error.strerror}", error_kind="failed"
                    )
                finally:
                    with suppress(OSError):  # it stays if anything came
                        if is_new:
                            os.rmdir(folder)

        results = await asyncio.gather(*(fetch(*each) for each in self._connectors.items()))
        return dict(zip(self._connectors, results, strict=True))

    def put(
        self, local: StrPath, path: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> dict[str, ExecResult]:
        """Copy a file or a folder of any size to every host, and return each one's result by name."""
        from connectonion.client.files import Upload

        refuse_running_loop("put")
        return Upload(self._connectors, [local], path, timeout=timeout, **options).wait(self._parallel)

    async def put_async(
        self, local: StrPath, path: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> dict[str, ExecResult]:
        """As `put`. Cancelling the task ends the copies."""
        from connectonion.client.files import Upload

        return await Upload(self._connectors, [local], path, timeout=timeout, **options).wait_async(self._parallel)

    def close(self) -> None:
        """Hang up on every host, which ends the calls in flight. A later call connects again."""
        for connector in self._connectors.values():
            connector.close()

    def __repr__(self) -> str:
        return f"RemoteGroup({list(self._connectors)})"

    def _calls(
        self,
        tool: str,
        timeout: float | None,
        tool_args: Mapping[str, Any] | None,
        args: dict[str, Any],
        streamed: bool = False,
    ) -> dict[CallHandle, str]:
        request, stdin = request_and_stdin(tool, timeout, tool_args, args, ask=self._ask)
        if not isinstance(stdin, bytes | str | None):
            raise UsageError("a group's stdin must be bytes or text, since every host gets the whole of it")
        call_on = partial(CallHandle, request=request, stdin=stdin, streamed=streamed)
        return {call_on(connector): name for name, connector in self._connectors.items()}

    def _starts(
        self,
        tool: str,
        timeout: float | None,
        job_name: str | None,
        tool_args: Mapping[str, Any] | None,
        args: dict[str, Any],
    ) -> dict[CallHandle, str]:
        from connectonion.client import jobs

        request, _ = request_and_stdin(tool, timeout, tool_args, args, ask=self._ask)
        job_name = jobs.new_name() if job_name is None else job_name
        return {jobs.start_call(connector, request, job_name): name for name, connector in self._connectors.items()}

    def _jobs(self, calls: Mapping[Any, str], deliveries: Iterable[Delivery]) -> "dict[str, RemoteJob]":
        from connectonion.client.jobs import started_or_refused

        results = results_by_name(calls, deliveries)
        return {name: started_or_refused(self._connectors[name], call, results[name]) for call, name in calls.items()}


def connect_group(
    group: str | Iterable[str],
    *,
    parallel: int | None = None,
    keys: Keys | None = None,
    relay_url: str | None = None,
    allow_unsealed: bool = False,
    ask: bool = False,
) -> RemoteGroup:
    """The hosts saved with `co remote add --group`, or a list of names. Nothing is opened until the first call.

    A call runs on at most `parallel` hosts at a time (64 by default). The other arguments are those of `connect`.
    """
    connectors = connectors_for(group, keys=keys, relay_url=relay_url, allow_unsealed=allow_unsealed)
    remote = RemoteGroup(connectors, checked_parallel(parallel), ask)
    # A connection's thread would keep it open after the group is dropped. At exit that thread may hold its lock.
    for connector in connectors.values():
        weakref.finalize(remote, connector.close).atexit = False
    return remote


def connectors_for(
    group: str | Iterable[str],
    *,
    keys: Keys | None,
    relay_url: str | None,
    allow_unsealed: bool,
    make: Callable[[Destination], Connector] = Connector,
) -> dict[str, Connector]:
    """A transport for each host of a group, in the order of `remotes.group`. Nothing is opened yet."""
    members = remotes.group(group)
    usual_keys = keys or remotes.keys_for()  # read once, for all the hosts that have no key of their own
    destination = partial(Destination, relay_url=relay_url, allow_unsealed=allow_unsealed)
    return {
        member.name: make(destination(member.name, saved=member, keys=keys if member.key else usual_keys))
        for member in members
    }


def checked_parallel(parallel: int | None) -> int:
    if parallel is not None and not (isinstance(parallel, int) and parallel > 0):
        raise UsageError(f"parallel must be a whole number of hosts, 1 or more, and not {parallel!r}")
    return parallel or PARALLEL


def results_by_name(calls: Mapping[CallHandle, str], deliveries: Iterable[Delivery]) -> dict[str, ExecResult]:
    results = {call: event for call, event in deliveries if isinstance(event, ExecResult)}
    return {name: results[call] for call, name in calls.items()}
