"""`connect()` and the remote that it returns."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from connectonion.address import Keys
from connectonion.client.call import CallHandle, new_request, refuse_running_loop
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.core.result import SHELL_TOOL, Chunk, ExecResult
from connectonion.core.store import StrPath
from connectonion.protocol.messages import Request

if TYPE_CHECKING:
    from connectonion.client.conversation import Conversation, Response
    from connectonion.client.handlers import Handlers
    from connectonion.client.jobs import RemoteJob
    from connectonion.client.stdin import Stdin

_Callback = Callable[..., object] | None


class CopyOptions(TypedDict, total=False):
    """The keywords of every `put` and `get`. Both are off by default."""

    allow_skipped: bool
    follow_links: bool


class Closable(ABC):
    """Gives `with` and `async with` to whatever has a `close()` that does not block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class RemoteAgent(Closable):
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
        self._conversation: Conversation | None = None
        self._lock = threading.Lock()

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
        return self._call(tool, timeout, tool_args, args).wait()

    async def call_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> ExecResult:
        """As `call`. Cancelling the task ends the remote processes."""
        return await self._call(tool, timeout, tool_args, args).wait_async()

    def stream(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> Generator[Chunk | ExecResult, None, None]:
        """As `call`, but yields each `Chunk` of output as it is made, and last the result, which holds no output.

        Closing the generator early ends the remote processes.
        """
        refuse_running_loop("stream")
        yield from self._call(tool, timeout, tool_args, args, streamed=True).events()

    async def stream_async(
        self, tool: str, timeout: float | None = 60.0, *, tool_args: Mapping[str, Any] | None = None, **args: Any
    ) -> AsyncGenerator[Chunk | ExecResult, None]:
        """As `stream`."""
        async with aclosing(self._call(tool, timeout, tool_args, args, streamed=True).events_async()) as events:
            async for event in events:
                yield event

    def start(
        self,
        tool: str,
        timeout: float | None = None,
        *,
        job_name: str | None = None,
        tool_args: Mapping[str, Any] | None = None,
        **args: Any,
    ) -> "RemoteJob":
        """Start a call as a job, which runs on when this caller goes. It returns once the host has accepted or refused.

        A job with a `job_name` runs exactly once: asking again gives the first run. Raises UsageError if that name was
        used for another call.
        """
        from connectonion.client import jobs

        refuse_running_loop("start")
        request, _ = request_and_stdin(tool, timeout, tool_args, args, ask=self._ask)
        call = jobs.start_call(self._connector, request, job_name)
        return jobs.started(self._connector, call, call.wait())

    async def start_async(
        self,
        tool: str,
        timeout: float | None = None,
        *,
        job_name: str | None = None,
        tool_args: Mapping[str, Any] | None = None,
        **args: Any,
    ) -> "RemoteJob":
        """As `start`."""
        from connectonion.client import jobs

        request, _ = request_and_stdin(tool, timeout, tool_args, args, ask=self._ask)
        call = jobs.start_call(self._connector, request, job_name)
        return jobs.started(self._connector, call, await call.wait_async())

    def job(self, job_id: str) -> "RemoteJob":
        """The job with this id or name. The host is not asked until the job is waited for."""
        from connectonion.client.jobs import RemoteJob

        return RemoteJob(self._connector, job_id)

    def jobs(self) -> "list[RemoteJob]":
        """This caller's jobs, oldest first; for an admin, everyone's. Raises UserError if the host cannot be asked."""
        from connectonion.client import jobs

        refuse_running_loop("jobs")
        return jobs.listed(self._connector, jobs.list_call(self._connector).wait())

    async def jobs_async(self) -> "list[RemoteJob]":
        """As `jobs`."""
        from connectonion.client import jobs

        return jobs.listed(self._connector, await jobs.list_call(self._connector).wait_async())

    def put(
        self, local: StrPath, path: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> ExecResult:
        """Copy a file or a folder to the host, as `co cp -r` does. A failure is an error result.

        The result's `text` says how much was copied, and its `stderr` what was left out, such as secrets. That
        is a failure too, unless `allow_skipped` is set. `follow_links` copies what each link leads to, as `-L` does.
        """
        from connectonion.client.files import Upload

        refuse_running_loop("put")
        return Upload({"": self._connector}, [local], path, timeout=timeout, **options).wait()[""]

    async def put_async(
        self, local: StrPath, path: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> ExecResult:
        """As `put`. Cancelling the task ends the copy, and leaves no part of a file."""
        from connectonion.client.files import Upload

        return (await Upload({"": self._connector}, [local], path, timeout=timeout, **options).wait_async())[""]

    def get(
        self, path: StrPath, local: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> ExecResult:
        """As `put`, from the host."""
        from connectonion.client.files import Download

        refuse_running_loop("get")
        return Download(self._connector, path, local, timeout=timeout, **options).wait()

    async def get_async(
        self, path: StrPath, local: StrPath, timeout: float | None = None, **options: Unpack[CopyOptions]
    ) -> ExecResult:
        """As `put_async`, from the host."""
        from connectonion.client.files import Download

        return await Download(self._connector, path, local, timeout=timeout, **options).wait_async()

    @contextmanager
    def forward(self, port: int, host: str = "localhost", *, local_port: int = 0) -> Iterator[int]:
        """For the length of a `with`, give a port on this machine's loopback that leads to `host` and `port` there.

        Raises UserError if that is not permitted or `local_port` is in use, and ConnectError if the host is away.
        """
        from connectonion.client.forward import forwarding
        from connectonion.client.forward_spec import local_spec

        refuse_running_loop("forward")
        with forwarding(self._connector, local_spec(port, host, local_port)) as local:
            yield local

    @asynccontextmanager
    async def forward_async(self, port: int, host: str = "localhost", *, local_port: int = 0) -> AsyncIterator[int]:
        """As `forward`, for `async with`."""
        from connectonion.client.forward import forwarding_async
        from connectonion.client.forward_spec import local_spec

        async with forwarding_async(self._connector, local_spec(port, host, local_port)) as local:
            yield local

    def input(
        self,
        prompt: str,
        timeout: float | None = 60.0,
        on_onboard: _Callback = None,
        images: Sequence[str] | None = None,
        files: Sequence[Mapping[str, str]] | None = None,
        *,
        on_approval: _Callback = None,
        on_ask: _Callback = None,
    ) -> "Response":
        """Hand a task to the host's LLM, which remembers the earlier ones. A stranger is onboarded first.

        Raises ConnectError, TurnError, TurnTimeoutError, or ApprovalPendingError if nobody can be asked to approve.
        """
        refuse_running_loop("input")
        return self._get_conversation().input(
            prompt, _handlers(timeout, on_onboard, on_approval, on_ask), images, files
        )

    async def input_async(
        self,
        prompt: str,
        timeout: float | None = 60.0,
        on_onboard: _Callback = None,
        images: Sequence[str] | None = None,
        files: Sequence[Mapping[str, str]] | None = None,
        *,
        on_approval: _Callback = None,
        on_ask: _Callback = None,
    ) -> "Response":
        """As `input`. The callbacks may be async. Cancelling the task stops the turn."""
        handlers = _handlers(timeout, on_onboard, on_approval, on_ask)
        return await handlers.off_loop(lambda: self._get_conversation().input(prompt, handlers, images, files))

    def respond_to_approval(
        self,
        approved: bool = True,
        scope: str = "once",
        timeout: float | None = 60.0,
        *,
        on_approval: _Callback = None,
        on_ask: _Callback = None,
    ) -> "Response":
        """Answer what raised ApprovalPendingError, and go on as `input` would. `scope`: once, session or always."""
        refuse_running_loop("respond_to_approval")
        return self._get_conversation().respond(approved, scope, _handlers(timeout, None, on_approval, on_ask))

    async def respond_to_approval_async(
        self,
        approved: bool = True,
        scope: str = "once",
        timeout: float | None = 60.0,
        *,
        on_approval: _Callback = None,
        on_ask: _Callback = None,
    ) -> "Response":
        """As `respond_to_approval`."""
        handlers = _handlers(timeout, None, on_approval, on_ask)
        return await handlers.off_loop(lambda: self._get_conversation().respond(approved, scope, handlers))

    def stop(self, timeout: float | None = 30.0) -> bool:
        """End the running turn and its commands. False if there is none, or the host did not confirm it."""
        refuse_running_loop("stop")
        return self._get_conversation().stop(_handlers(timeout))

    async def stop_async(self, timeout: float | None = 30.0) -> bool:
        """As `stop`."""
        handlers = _handlers(timeout)
        return await handlers.off_loop(lambda: self._get_conversation().stop(handlers))

    def reset(self) -> None:
        """Start a new conversation. Direct calls are not disturbed."""
        self._get_conversation().resume(None)

    @property
    def status(self) -> str:
        """`idle`, `working`, or `waiting` for an answer or an approval."""
        return self._get_conversation().status

    @property
    def current_session(self) -> dict[str, Any] | None:
        """Names the conversation. Assign it to a remote with the same identity to carry on there."""
        return self._get_conversation().state.session

    @current_session.setter
    def current_session(self, session: dict[str, Any] | None) -> None:
        self._get_conversation().resume(session)

    @property
    def ui(self) -> list[dict[str, Any]]:
        """The conversation so far, for display: prompts, tool calls, requests and answers."""
        return self._get_conversation().state.ui

    def close(self) -> None:
        """Hang up, which ends the calls in flight. A later call connects again."""
        self._connector.close()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if hasattr(self, "_connector") and not finalizing():  # at exit its thread may be frozen, holding the lock
            self.close()

    def __repr__(self) -> str:
        return f"RemoteAgent({self.address!r})"

    def _get_conversation(self) -> "Conversation":
        from connectonion.client.conversation import Conversation

        with self._lock:
            self._conversation = self._conversation or Conversation(self._connector)
            return self._conversation

    def _call(
        self,
        tool: str,
        timeout: float | None,
        tool_args: Mapping[str, Any] | None,
        args: dict[str, Any],
        streamed: bool = False,
    ) -> CallHandle:
        request, stdin = request_and_stdin(tool, timeout, tool_args, args, ask=self._ask)
        return CallHandle(self._connector, request, stdin=stdin, streamed=streamed)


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


def request_and_stdin(
    tool: str, timeout: float | None, tool_args: Mapping[str, Any] | None, args: dict[str, Any], *, ask: bool
) -> "tuple[Request, Stdin | None]":
    """Read the arguments of `call`. Only a command line has stdin: for a tool, `stdin=` is its own parameter."""
    stdin = args.pop("stdin", None) if tool == SHELL_TOOL else None
    args = {**tool_args, **args} if tool_args else args
    return new_request(tool, args, timeout, stdin=stdin is not None, ask=ask), stdin


def _handlers(timeout: float | None, *callbacks: Any) -> "Handlers":
    from connectonion.client.handlers import Handlers

    return Handlers(timeout, *callbacks)
