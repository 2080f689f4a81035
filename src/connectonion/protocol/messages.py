"""The messages that follow the handshake, as types. A frame is parsed here once; only a `TurnEvent` stays a mapping.

They are NamedTuples because importing `dataclasses` would slow a cold `co call` by a third.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from connectonion.core.errors import ERROR_KINDS, ErrorKind, ProtocolError
from connectonion.core.result import Outcome
from connectonion.protocol import frames
from connectonion.protocol.frames import Data, Frame, positive

MAX_WINDOW = 16 << 20
JOB = "job"  # the kind of call that starts, follows, lists or kills a named job
LISTING = "listing"  # the kind of call that asks what the caller may run
TERMINAL = "terminal"  # the kind of call that runs a command line under a pseudo-terminal
RESUME = "resume"  # the kind of call that starts such a line so that it outlasts a lost link, or attaches again
FORWARD = "forward"  # the kind of call that carries TCP connections
INSIDE_EXTENSION = "inside/1"  # a host without it would run the call on the project itself
STDIN_EXTENSION = "stdin/1"  # stdin that is offered, and stdin for a job

TerminalSize = tuple[int, int]  # rows and columns

_MAX_ID_LENGTH = 200
_MAX_ERROR_LENGTH = 64 << 10


class BadRequest(ProtocolError):
    """A request that names its call but makes no sense, so that call alone fails."""

    def __init__(self, message: str, exec_id: str) -> None:
        super().__init__(message)
        self.exec_id = exec_id


class Request(NamedTuple):
    """Opens a channel for one call: EXEC for a command line or a tool, LIST_TOOLS, or REQUEST for any other kind."""

    exec_id: str
    tool: str
    args: dict[str, Any]
    timeout: float | None = None
    window: int | None = None  # how much output may be on its way; None if the caller holds all of it
    stdin: bool = False
    ask: bool = False
    as_typed: dict[str, str] | None = None  # command-line text of arguments, for parameters that take text
    kind: str | None = None  # as `Call.kind`
    term: str | None = None  # for a terminal: the caller's TERM
    terminal_size: TerminalSize | None = None
    size: int = 0  # of the frame that it came in
    offered: bool = False  # its stdin is only on offer, so the caller wants to hear how much of it is read
    terminal_modes: dict[str, Any] | None = None  # the settings of the caller's terminal, by name
    inside: str | None = None  # for `--in`: the name or address of the caller in whose sandbox it runs

    @property
    def extension(self) -> str | None:
        """The extension that a host must have accepted to understand this request, beyond `stream/1`."""
        if self.inside:
            return INSIDE_EXTENSION
        if self.kind == JOB and self.stdin:
            return f"{RESUME}/1" if self.term else STDIN_EXTENSION
        return None if self.kind in (None, LISTING) else f"{self.kind}/1"

    def frame(self) -> Frame:
        if self.kind == LISTING:
            return {"type": "LIST_TOOLS", "exec_id": self.exec_id}
        frame: Frame = {"type": "REQUEST" if self.kind else "EXEC", "exec_id": self.exec_id, "tool": self.tool}
        frame["args"] = self.args
        for name, value in zip(self._fields[3:], self[3:], strict=True):
            if value and name != "size":
                frame[name] = value
        return frame


class Credit(NamedTuple):
    """The other end may send this many more bytes of a call's output or stdin."""

    exec_id: str
    size: int

    def frame(self) -> Frame:
        return {"type": "CREDIT", "exec_id": self.exec_id, "bytes": self.size}


class Taken(NamedTuple):
    """How much of its offered stdin the command has read, in all."""

    exec_id: str
    size: int

    def frame(self) -> Frame:
        return {"type": "TAKEN", "exec_id": self.exec_id, "bytes": self.size}


class Cancel(NamedTuple):
    """Asks the host to end a call's processes, and then answer."""

    exec_id: str

    def frame(self) -> Frame:
        return {"type": "CANCEL", "exec_id": self.exec_id}


class Resize(NamedTuple):
    """The caller's terminal has a new size."""

    exec_id: str
    terminal_size: TerminalSize

    def frame(self) -> Frame:
        return {"type": "RESIZE", "exec_id": self.exec_id, "terminal_size": self.terminal_size}


class Position(NamedTuple):
    """Where in a job's output the next chunk starts. With `is_end`, the result that follows is the job's own."""

    exec_id: str
    offset: int
    is_end: bool = False
    stdin: int | None = None  # in a channel's first: where its stdin should go on from, if the job takes it
    terminal: float | None = None  # there too, for a terminal: how many seconds it outlasts a lost link

    def frame(self) -> Frame:
        frame = {"type": "POSITION", "exec_id": self.exec_id, "offset": self.offset, "end": self.is_end}
        return frame | _present(stdin=self.stdin, terminal=self.terminal)


class Result(NamedTuple):
    """Closes a call's channel."""

    exec_id: str
    outcome: Outcome
    tool: str = ""

    def frame(self) -> Frame:
        kind, error, code, duration, _ = self.outcome
        frame: Frame = {"type": "EXEC_RESULT", "exec_id": self.exec_id, "status": "error" if kind else "success"}
        if self.tool:
            frame["tool"] = self.tool[:200]
        if kind:
            frame["error"] = _bounded(error or "")
        if duration is not None:
            frame["duration_ms"] = duration
        return frame | {"exit_code": code, "error_kind": kind}


class Error(NamedTuple):
    """A refusal of the connection, of a frame, or (with `input_id`) of a prompt."""

    message: str
    code: str | None = None
    input_id: str | None = None

    def frame(self) -> Frame:
        return frames.error(self.message, self.code) | _present(input_id=self.input_id)


class Connected(NamedTuple):
    """The host lets the caller in."""

    session_id: str
    status: str  # of that conversation: new, connected, or running
    request_bytes: float | None = None
    keepalive: float | None = None

    def frame(self) -> Frame:
        return {"type": "CONNECTED", **_present(**self._asdict())}


class Prompt(NamedTuple):
    """A prompt for the host's model, which starts a turn or answers its question."""

    input_id: str
    prompt: object
    images: object = None
    files: object = None
    session_id: str | None = None  # None: the conversation that CONNECTED named
    size: int = 0  # of the frame that it came in

    def frame(self) -> Frame:
        options = _present(images=self.images or None, files=self.files or None, session_id=self.session_id)
        return {"type": "INPUT", "input_id": self.input_id, "prompt": self.prompt, **options}


class Reply(NamedTuple):
    """The caller's answer to a turn's question, or with `approved`, to its request for approval."""

    request_id: object
    text: str = ""  # the answer, or why it was not approved
    approved: bool | None = None
    scope: str = "once"
    mode: str = "reject_soft"  # `reject_hard` also ends the turn

    def frame(self) -> Frame:
        if self.approved is None:
            return {"type": "ASK_USER_RESPONSE", "request_id": self.request_id, "answer": self.text}
        frame = {"type": "APPROVAL_RESPONSE", "request_id": self.request_id, "approved": self.approved}
        return frame | {"scope": self.scope} | ({} if self.approved else {"mode": self.mode, "feedback": self.text})


class Interrupt:
    """Asks the host to stop the running turn."""

    def frame(self) -> Frame:
        return {"type": "INTERRUPT"}


class TurnEvent(NamedTuple):
    """A turn's progress, question or OUTPUT. It stays a mapping, because callers' own callbacks are handed it."""

    fields: Frame

    def frame(self) -> Frame:
        return self.fields


ToHost = Request | Data | Credit | Resize | Cancel | Prompt | Reply | Interrupt
ToClientChannel = Data | Credit | Taken | Position | Result
ToClient = Connected | ToClientChannel | Error | TurnEvent


def read_at_host(frame: Frame, size: int) -> ToHost:
    """The message in a caller's frame of `size` bytes. Raises ProtocolError."""
    if frame["type"] not in _AT_HOST:
        raise unknown_type(frame)
    return _AT_HOST[frame["type"]](frame, size)


def read_at_client(frame: Frame) -> ToClient:
    """The message in a host's frame. A type that is not ours to know is passed on as a turn's event."""
    match frame["type"]:
        case "EXEC_RESULT":
            return Result(str(frame.get("exec_id")), _outcome(frame))
        case "CREDIT":
            return Credit(str(frame.get("exec_id")), count(frame.get("bytes")))
        case "TAKEN":
            return Taken(str(frame.get("exec_id")), count(frame.get("bytes")))
        case "POSITION":
            stdin = count(frame["stdin"]) if "stdin" in frame else None
            terminal = (positive(frame["terminal"]) or 0) if "terminal" in frame else None
            offset, is_end = count(frame.get("offset")), frame.get("end") is True
            return Position(str(frame.get("exec_id")), offset, is_end, stdin, terminal)
        case "ERROR":
            return Error(frames.error_text(frame), _text(frame.get("code")), _text(frame.get("input_id")))
        case "CONNECTED":
            limits = positive(frame.get("request_bytes")), positive(frame.get("keepalive"))
            return Connected(str(frame.get("session_id")), str(frame.get("status")), *limits)
    return TurnEvent(frame)


def unknown_type(frame: Frame) -> ProtocolError:
    return ProtocolError(f"unknown message type: {frame['type'][:80]!r}")


def count(value: object) -> int:
    """A field as a whole number, which is 0 if it is missing or makes no sense."""
    return int(positive(value) or 0)


def as_id(value: object) -> str | None:
    """The id of a conversation or a turn, if this can be one: up to 128 visible ASCII characters."""
    is_id = isinstance(value, str) and 0 < len(value) <= 128 and value.isascii() and value.isprintable()
    return str(value) if is_id and " " not in str(value) else None


def answer_text(answer: object) -> str:
    """The answer to a turn's question as text. It may be missing, or be a list of the chosen options."""
    if isinstance(answer, list | tuple):
        return ", ".join(map(str, answer))
    return "" if answer is None else str(answer)


def job_name_problem(name: object) -> str | None:
    """Why this cannot name a job, if it cannot."""
    if isinstance(name, str) and name.strip() and len(name) <= 128 and name.isprintable():
        return None
    return f"a job's name is one line of 1 to 128 characters, and {str(name)[:130]!r} is not"


def read_request(frame: Frame, size: int) -> Request:
    exec_id, tool, args = _exec_id(frame), frame.get("tool"), frame.get("args")
    if not tool or not isinstance(tool, str):
        raise BadRequest("tool required", exec_id)
    if args is not None and not isinstance(args, dict):
        raise BadRequest("args must be an object", exec_id)
    window, as_typed = positive(frame.get("window")), frame.get("as_typed")
    return Request(
        exec_id,
        tool,
        args or {},
        positive(frame.get("timeout")),
        min(int(window) or 1, MAX_WINDOW) if window else None,
        frame.get("stdin") is True,
        frame.get("ask") is True,
        as_typed if isinstance(as_typed, dict) else None,
        str(frame.get("kind")) if frame["type"] == "REQUEST" else None,
        _text(frame.get("term")),
        _terminal_size(frame) if "terminal_size" in frame else None,
        size,
        frame.get("offered") is True,
        modes if isinstance(modes := frame.get("terminal_modes"), dict) else None,
        None if frame.get("inside") is None else str(frame["inside"]) or " ",
    )


def _input(frame: Frame, size: int) -> Prompt:
    content = frame.get("prompt"), frame.get("images"), frame.get("files")
    return Prompt(as_id(frame.get("input_id")) or "", *content, as_id(frame.get("session_id")), size)


def _approval(frame: Frame, _: int) -> Reply:
    scope, mode = str(frame.get("scope")), str(frame.get("mode") or "reject_hard")
    return Reply(frame.get("request_id"), str(frame.get("feedback") or ""), frame.get("approved") is True, scope, mode)


_AT_HOST: dict[str, Callable[[Frame, int], ToHost]] = {
    "EXEC": read_request,
    "REQUEST": read_request,
    "LIST_TOOLS": lambda frame, _: Request(_exec_id(frame), "", {}, kind=LISTING),
    "CREDIT": lambda frame, _: Credit(_exec_id(frame), count(frame.get("bytes"))),
    "RESIZE": lambda frame, _: Resize(_exec_id(frame), _terminal_size(frame)),
    "CANCEL": lambda frame, _: Cancel(_exec_id(frame)),
    "INPUT": _input,
    "INTERRUPT": lambda *_: Interrupt(),
    "ASK_USER_RESPONSE": lambda frame, _: Reply(frame.get("request_id"), answer_text(frame.get("answer"))),
    "APPROVAL_RESPONSE": _approval,
}


def _outcome(frame: Frame) -> Outcome:
    code, duration = frame.get("exit_code"), count(frame.get("duration_ms"))
    code = code if isinstance(code, int) else None
    if frame.get("status") == "success":
        return Outcome(None, None, code, duration)
    kind: ErrorKind = frame["error_kind"] if frame.get("error_kind") in ERROR_KINDS else "failed"
    return Outcome(kind, str(frame.get("error") or "the call failed"), code, duration)


def _exec_id(frame: Frame) -> str:
    exec_id = frame.get("exec_id")
    if not isinstance(exec_id, str) or not exec_id.isascii() or len(exec_id) > _MAX_ID_LENGTH:
        raise ProtocolError(f"exec_id must be ASCII text of at most {_MAX_ID_LENGTH} characters")
    return exec_id


def _terminal_size(frame: Frame) -> TerminalSize:
    """Zero, as in the kernel, stands for a size that is not known."""
    match frame.get("terminal_size"):
        case [int(rows), int(columns)]:
            return rows, columns
    return 0, 0


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _present(**fields: object) -> Frame:
    return {name: value for name, value in fields.items() if value is not None}


def _bounded(error: str) -> str:
    return error if len(error) <= _MAX_ERROR_LENGTH else f"{error[:_MAX_ERROR_LENGTH]}... ({len(error)} characters)"
