"""The direct calls of one session: each EXEC is a task of its own, and ends in one EXEC_RESULT."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from connectonion.core.calls import Call, Caller
from connectonion.core.errors import CallError, ProtocolError
from connectonion.core.output import HeldOutput
from connectonion.core.result import Outcome
from connectonion.protocol import frames
from connectonion.protocol.frames import IMAGE, STDERR, STDOUT, Chunk, Exec, Frame
from connectonion.server.streams import StreamedInput, StreamedOutput

if TYPE_CHECKING:
    from connectonion.server.session import Session

_log = logging.getLogger("connectonion")
_FEW_CALLS = 4  # with more in flight, results wait a turn of the loop for company
_CANCELLED = Outcome("failed", "cancelled")
_TOO_LARGE = Outcome(
    "limit",
    "limit: the call ran, but its output is larger than the one frame that this client can take. "
    "Ask for less (`| head -c 500000`), or call with connectonion-exec, which streams.",
)


@dataclass(slots=True)
class _Exchange:
    request: Exec
    output: StreamedOutput | HeldOutput
    stdin: StreamedInput | None = None
    task: asyncio.Task[None] | None = None
    if_cancelled: Outcome | None = None


class Exchanges:
    def __init__(self, session: "Session") -> None:
        self._session, self._host = session, session.host
        self._open: dict[str, _Exchange] = {}

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [exchange.task for exchange in self._open.values() if exchange.task]

    def receive(self, frame: Frame, size: int) -> bool:
        """False for a frame that is not about direct calls."""
        kind = frame["type"]
        if kind == "EXEC" or (kind == "LIST_TOOLS" and self._session.channel.extended):
            self._begin(frame, size)
        elif kind in ("CREDIT", "CANCEL") and self._session.channel.extended:
            exchange = self._open.get(frames.exec_id_of(frame))
            if exchange and kind == "CANCEL":
                self._cancel(exchange, _CANCELLED)
            elif exchange and isinstance(exchange.output, StreamedOutput):
                exchange.output.grant(frames.positive(frame.get("bytes")) or 0)
        else:
            return False
        return True

    def feed(self, chunk: Chunk) -> None:
        exchange = self._open.get(chunk.exec_id)
        if exchange and exchange.stdin and chunk.stream == frames.STDIN:
            try:
                exchange.stdin.feed(chunk.data)
            except ProtocolError as error:
                self._cancel(exchange, Outcome("limit", f"limit: {error}"))

    def cancel_all(self, outcome: Outcome = _CANCELLED) -> None:
        for exchange in list(self._open.values()):
            self._cancel(exchange, outcome)

    def _cancel(self, exchange: _Exchange, outcome: Outcome) -> None:
        if exchange.task and exchange.if_cancelled is None:
            exchange.if_cancelled = outcome
            # Not at once: a task that is cancelled before its first step would never answer.
            asyncio.get_running_loop().call_soon(exchange.task.cancel)

    def _begin(self, frame: Frame, size: int) -> None:
        session = self._session
        exec_id = frames.exec_id_of(frame)
        if exec_id in self._open:
            raise ProtocolError(f"exec_id {exec_id!r} is still running on this connection")
        caller = session.still_admitted()
        if caller is None:
            return
        try:
            request = self._read_request(frame)
        except CallError as error:
            session.send(self._result_frame(exec_id, None, Outcome(error.kind, str(error))))
            return
        if session.channel.extended:
            output = StreamedOutput(session, exec_id, request.window)
            exchange = _Exchange(request, output, StreamedInput(session, exec_id) if request.stdin else None)
        else:
            exchange = _Exchange(request, HeldOutput(self._host.dispatcher.refresh().settings.limits.output_bytes))
        self._open[exec_id] = exchange
        work = self._execute(exchange, caller, size) if request.tool else self._list_tools(exchange, caller)
        exchange.task = asyncio.create_task(self._answer(exchange, work))

    def _read_request(self, frame: Frame) -> Exec:
        if self._host.stopping:
            raise CallError("transport", "the host is stopping, so the call did not run")
        if frame["type"] == "LIST_TOOLS":
            return Exec(frame["exec_id"], "", {})
        try:
            return Exec.from_frame(frame, extended=self._session.channel.extended)
        except ProtocolError as error:
            raise CallError("failed", str(error)) from None

    async def _execute(self, exchange: _Exchange, caller: Caller, size: int) -> Outcome:
        request, dispatcher = exchange.request, self._host.dispatcher
        args = request.args
        if request.as_typed and (tool := dispatcher.tools.get(request.tool)):
            args = args | {name: text for name, text in request.as_typed.items() if tool.takes_text(name, text)}
        call = Call(request.tool, args, caller, request.exec_id)
        output, stdin = exchange.output, exchange.stdin
        approve = self._host.approvals.for_direct_call(output, has_stdin=request.stdin) if request.ask else None
        return await dispatcher.execute(
            call, output, stdin=stdin, timeout=request.timeout, approve=approve, request_bytes=size
        )

    async def _list_tools(self, exchange: _Exchange, caller: Caller) -> Outcome:
        return await self._host.dispatcher.execute(Call("", {}, caller, kind="listing"), exchange.output)

    async def _answer(self, exchange: _Exchange, work: Coroutine[Any, Any, Outcome]) -> None:
        try:
            outcome = await work
        except asyncio.CancelledError:
            outcome = exchange.if_cancelled or _CANCELLED
        except CallError as error:
            outcome = Outcome(error.kind, str(error))
        except Exception as error:
            _log.exception("a call failed inside the host")
            outcome = Outcome("failed", f"the host failed ({type(error).__name__}); its log says why")
        exec_id, tool = exchange.request.exec_id, exchange.request.tool
        del self._open[exec_id]
        frame = self._result_frame(exec_id, tool, outcome)
        if isinstance(exchange.output, HeldOutput):
            frame["result"] = exchange.output.text(STDOUT, IMAGE) + exchange.output.text(STDERR)
            if not self._session.fits(frame):
                frame = self._result_frame(exec_id, tool, _TOO_LARGE._replace(duration_ms=outcome.duration_ms))
        self._session.send(frame)
        if len(self._open) < _FEW_CALLS:
            self._session.flush()

    def _result_frame(self, exec_id: str, tool: str | None, outcome: Outcome) -> Frame:
        frame: Frame = {"type": "EXEC_RESULT", "exec_id": exec_id, "status": "success"}
        if tool:
            frame["tool"] = tool[:200]
        if outcome.error_kind:
            frame |= {"status": "error", "error": _bounded(outcome.error or "")}
        if outcome.duration_ms is not None:
            frame["duration_ms"] = outcome.duration_ms
        if self._session.channel.extended:
            frame |= {"exit_code": outcome.exit_code, "error_kind": outcome.error_kind}
        return frame


def _bounded(message: str, limit: int = 64 << 10) -> str:
    return message if len(message) <= limit else f"{message[:limit]}... ({len(message)} characters)"
