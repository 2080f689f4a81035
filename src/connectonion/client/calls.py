"""The calls on one connection, by `exec_id`: when each may be sent, and what becomes of it."""

import threading
import time
from collections.abc import Callable

from connectonion.client.pending import PendingCall
from connectonion.client.route import NoConnection, Route
from connectonion.core.errors import ErrorKind, ProtocolError
from connectonion.protocol import frames
from connectonion.protocol.frames import CHUNK_BYTES, MAX_WINDOW, STDIN, Chunk, Frame

_EARLY_CALLS, _EARLY_BYTES = 32, 4 << 10  # what may go before CONNECTED, well inside a host's limits for strangers
_MIN_WINDOW = 4 << 20
_TARGET_BYTES_PER_SECOND = 200e6
_OVERSHOOT = 4 << 20  # a host finishes its chunk and empties its pipes, whatever the window says
_UNKNOWN = "The outcome is unknown: the host may have run the call, so it was not sent again"


class CallTable:
    def __init__(self, lock: "threading.RLock", send: Callable[[bytes], None]) -> None:
        self._lock, self._send = lock, send
        self._encode: Callable[[Frame], bytes] = frames.encode
        self._calls: dict[str, PendingCall] = {}
        self._window = 0  # stays 0 for a host that does not stream
        self._early_calls = 0
        self._is_admitted = self._has_ended = False
        self._request_bytes: float | None = None

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def start(self, route: Route, encode: Callable[[Frame], bytes], *, early: bool) -> None:
        if route.channel.extended:
            # Enough to fill the link, and no more: whatever is on its way delays the small calls behind it.
            self._window = min(MAX_WINDOW, max(_MIN_WINDOW, int(route.round_trip * _TARGET_BYTES_PER_SECOND)))
        self._encode, self._early_calls = encode, _EARLY_CALLS if early else 0
        self._send_waiting()

    def admitted(self, request_bytes: float | None) -> None:
        with self._lock:
            self._is_admitted, self._request_bytes = True, request_bytes
            self._send_waiting()

    def submit(self, call: PendingCall) -> bool:
        """False if the connection has ended, in which case the call has not gone anywhere."""
        with self._lock:
            if self._has_ended:
                return False
            self._calls[call.request.exec_id] = call
            self._send_call(call)
            return True

    def receive(self, frame: Frame | Chunk) -> None:
        with self._lock:
            call = self._calls.get(frame.exec_id if isinstance(frame, Chunk) else str(frame.get("exec_id")))
            if call is None:
                return
            if isinstance(frame, Chunk):
                if call.streamed:
                    call.unacknowledged += len(frame.data)
                    if call.unacknowledged > call.window + _OVERSHOOT:
                        raise ProtocolError("the host sent output past its window")
                call.output(frame.stream, frame.data)
            elif frame["type"] == "CREDIT":
                call.grant_stdin(int(frames.positive(frame.get("bytes")) or 0))
            else:
                self._calls.pop(call.request.exec_id).conclude(frame)

    def receive_error(self, text: str) -> None:
        """An upstream host refuses a call with an ERROR that names none, which is clear only if there is just one."""
        with self._lock:
            if not self._window and len(self._calls) == 1:
                kind: ErrorKind = "auth" if text.startswith(("unauthorized", "forbidden")) else "failed"
                self._calls.popitem()[1].finish(kind, text)

    def acknowledge(self, call: PendingCall, size: int) -> None:
        """The caller has taken this much output, so the host may send as much again."""
        with self._lock:
            call.unacknowledged -= size
            if not call.finished:
                self._send(frames.encode({"type": "CREDIT", "exec_id": call.request.exec_id, "bytes": size}))

    def send_stdin(self, call: PendingCall, data: bytes) -> bool:
        """Blocks while the command is behind. Empty data is the end of file. False once the call is over."""
        assert call.stdin_ready
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            piece = data[start : start + CHUNK_BYTES]
            while True:
                with self._lock:
                    if call.finished:
                        return False
                    if call.sent and self._is_admitted and call.stdin_credit >= len(piece):
                        call.stdin_credit -= len(piece)
                        self._send(frames.encode(Chunk(STDIN, call.request.exec_id, piece)))
                        break
                    call.stdin_ready.clear()
                call.stdin_ready.wait()
        return True

    def cancel(self, call: PendingCall, why: tuple[ErrorKind, str] = ("failed", "cancelled")) -> None:
        """A host that streams ends the processes and then answers. With any other, we just stop waiting."""
        with self._lock:
            if call.finished:
                return
            call.override = call.override or why
            if call.window:
                self._send(frames.encode({"type": "CANCEL", "exec_id": call.request.exec_id}))
            else:
                self._drop(call, *why)

    def give_up(self, call: PendingCall) -> bool:
        """Its patience has run out. True if the host owed an answer by now."""
        with self._lock:
            if call.finished or call.patience() or call.overslept():
                return False
            late = f"exec timed out after {call.request.timeout:g}s"
            if not call.sent:
                self._drop(call, "transport", f"{late}: the host could not be reached in that time, and nothing ran")
                return False
            self.cancel(call, ("timeout", f"{late}. This host cannot be told to stop, so it may still be running"))
            if call.finished:
                return False
            self._drop(call, "timeout", f"{late}, and the host has not confirmed that it ended the call")
            return True

    def fail_all(self, failure: NoConnection) -> None:
        self._has_ended = True
        for call in list(self._calls.values()):
            in_doubt = call.sent and failure.kind == "transport"
            self._drop(call, failure.kind, f"{failure}. {_UNKNOWN}" if in_doubt else str(failure))

    def _drop(self, call: PendingCall, kind: ErrorKind, message: str) -> None:
        self._calls.pop(call.request.exec_id, None)
        call.finish(kind, message)

    def _send_waiting(self) -> None:
        for call in list(self._calls.values()):
            if not call.sent:
                self._send_call(call)
            call.grant_stdin(0)

    def _send_call(self, call: PendingCall) -> None:
        if not self._is_admitted and not self._early_calls:
            return
        try:
            plain = self._encode(self._frame_for(call))
        except (TypeError, ValueError, RecursionError) as error:
            self._drop(call, "failed", f"the call was not sent: {error}")
            return
        if not self._is_admitted:
            self._early_calls = self._early_calls - 1 if len(plain) <= _EARLY_BYTES else 0
            if len(plain) > _EARLY_BYTES:
                return
        if self._request_bytes and len(plain) > self._request_bytes:
            self._drop(call, "limit", frames.too_large(len(plain), int(self._request_bytes)))
            return
        call.sent, call.window = True, self._window
        self._send(plain)

    def _frame_for(self, call: PendingCall) -> Frame:
        request = call.request
        if not self._window:
            if request.stdin or not request.tool:
                raise ValueError(f"an upstream host cannot {'take stdin' if request.stdin else 'list what is allowed'}")
            return request.to_frame(extended=False)
        if not request.tool:
            return {"type": "LIST_TOOLS", "exec_id": request.exec_id}
        frame = request.to_frame(extended=True)
        if call.deadline and call.deadline - time.monotonic() < (request.timeout or 0) - 0.25:
            frame["timeout"] = max(0.001, round(call.deadline - time.monotonic(), 3))  # connecting took part of it
        if call.streamed:
            frame["window"] = self._window
        return frame
