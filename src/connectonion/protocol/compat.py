"""Upstream's dialects, turned into our own messages, so that nothing above a connection asks which peer it has.

Upstream has no `stream/1`. Its commands are signed (1.9) or bare (1.3), a call's output comes whole inside its result,
and a socket serves one conversation. Its errors have no codes, so only here does a peer's wording decide anything.
It is imported only for such a peer, or for an error without a code.
"""

import re
from collections.abc import Callable

from connectonion.address import Keys
from connectonion.core.errors import ErrorKind
from connectonion.core.result import IMAGE_URL, SHELL_TOOL, Outcome
from connectonion.protocol import messages, signing
from connectonion.protocol.frames import IMAGE, STDERR, STDOUT, Data, Frame
from connectonion.protocol.messages import Connected, Error, Interrupt, Prompt, Reply, Request, Result, TurnEvent

_CODES = {
    r"^agent not connected": "HOST_OFFLINE",
    r"^limit:": "LIMIT",
    r"signature expired|timestamp|is stale": "CLOCK_SKEW",
    r"invalid invite": "INVALID_INVITE",
    r"^forbidden.*blocked": "CALLER_BLOCKED",
    r"^(unauthorized|forbidden|seal refused)": "UNAUTHORIZED",
}
_KINDS: dict[str, ErrorKind] = {"blocked": "blocked", "forbidden": "auth", "TimeoutExpired": "timeout"}
_FILE_TOOLS = ("read", "read_file", "glob", "grep", "search", "list_files")
_TOO_LARGE = (
    "limit: the call ran, but its output is larger than the one frame that this client can take. "
    "Ask for less (`| head -c 500000`), or call with connectonion-exec, which streams."
)


def code_of(text: str) -> str | None:
    """The code for an ERROR of upstream's, which comes without one."""
    return next((code for pattern, code in _CODES.items() if re.search(pattern, text, re.IGNORECASE)), None)


class UpstreamClient:
    """An upstream client, as a host sees it. `open_command` checks a frame's signature; None if it signs none."""

    def __init__(self, open_command: Callable[[Frame], Frame] | None, fits: Callable[[Frame], bool]) -> None:
        self._open_command, self._fits = open_command, fits
        self._output: dict[str, tuple[list[bytes], list[bytes]]] = {}  # stdout and stderr, by exec_id

    def inbound(self, frame: Frame, size: int) -> messages.ToHost:
        if self._open_command:
            frame, size = self._open_command(frame), size // 2  # a signed command says everything twice
        if frame["type"] in ("REQUEST", "LIST_TOOLS", "CREDIT", "RESIZE", "CANCEL"):
            raise messages.unknown_type(frame)
        message = messages.read_at_host(frame, size)
        if isinstance(message, Request):
            return Request(message.exec_id, message.tool, message.args, size=size)
        return message._replace(session_id=None) if isinstance(message, Prompt) else message

    def outbound(self, message: messages.ToClient) -> Frame | None:
        match message:
            case Data(stream, exec_id, data):
                stdout, stderr = self._output.setdefault(exec_id, ([], []))
                (stderr if stream == STDERR else stdout).append(data)
                return None
            case Result():
                return self._result(message)
            case Connected(session_id, status):
                return Connected(session_id, status).frame()
            case TurnEvent(fields):
                return {name: value for name, value in fields.items() if name != "input_id"}
        return message.frame()

    def _result(self, result: Result) -> Frame:
        streams = self._output.pop(result.exec_id, ())
        frame = result.frame() | {"result": "".join(b"".join(pieces).decode(errors="replace") for pieces in streams)}
        if not self._fits(frame):
            frame = result._replace(outcome=Outcome("limit", _TOO_LARGE, None, result.outcome.duration_ms)).frame()
        del frame["exit_code"], frame["error_kind"]
        return frame


class UpstreamHost:
    """An upstream host, as a client sees it. `input_id` is the turn that CONNECT asked to follow, if any."""

    def __init__(self, keys: Keys, host: str, input_id: str | None) -> None:
        self._keys, self._host = keys, host
        self._input_id = input_id  # of the running turn, since its events do not say
        self._approval_id: object = None  # of the request for approval that is open

    def outbound(self, message: messages.ToHost) -> Frame:
        """The signed frame. Raises ValueError for a request that upstream cannot serve."""
        assert not isinstance(message, Data)
        match message:
            case Request(stdin=True):
                raise ValueError("an upstream host cannot take stdin")
            case Request(kind=messages.LISTING):
                raise ValueError("an upstream host cannot list what is allowed")
            case Request(exec_id, tool, args):
                message = Request(exec_id, tool, args)
            case Prompt():
                self._input_id, message = message.input_id, message._replace(session_id=None)
            case Interrupt() if self._approval_id:  # while it waits for an approval, it hears nothing else
                message = Reply(self._approval_id, approved=False, mode="reject_hard")
        if isinstance(message, Reply):
            self._approval_id = None
        return signing.sign_command(self._keys, self._host, message.frame())

    def inbound(self, frame: Frame, requests: dict[str, Request]) -> list[messages.ToClient]:
        """`requests` are the calls that wait for a result, by exec_id."""
        message = messages.read_at_client(frame)
        match message:
            case Result(exec_id, outcome) if exec_id in requests:
                return _streamed(requests[exec_id], str(frame.get("result") or ""), outcome)
            case Error():
                return [self._attributed(message._replace(code=message.code or code_of(message.message)), requests)]
            case Connected() if message.status != "running":
                self._input_id = None
            case TurnEvent(fields):
                fields.pop("input_id", None)
                if fields["type"] in ("approval_needed", "tool_result", "OUTPUT"):
                    self._approval_id = fields.get("id") if fields["type"] == "approval_needed" else None
                if fields["type"] == "OUTPUT":
                    self._input_id = None
        return [message]

    def _attributed(self, error: Error, requests: dict[str, Request]) -> Error | Result:
        """Upstream's ERROR names no turn or call. It is taken for the running turn's, or else for the only call's."""
        if self._input_id and error.code != "HOST_OFFLINE":
            error = error._replace(input_id=self._input_id)
            if error.code != "STALE_ANSWER":
                self._input_id = self._approval_id = None
        elif len(requests) == 1:
            kind: ErrorKind = "auth" if error.message.startswith(("unauthorized", "forbidden")) else "failed"
            return Result(next(iter(requests)), Outcome(kind, error.message))
        return error


def _streamed(request: Request, text: str, outcome: Outcome) -> list[messages.ToClient]:
    """A result's text as output, and its outcome. Upstream reports a failed command as a success that says so."""
    is_line = request.tool == SHELL_TOOL
    is_browser = str(request.args.get("command")).lstrip().startswith("co browser")
    may_be_image = is_browser if is_line else request.tool not in _FILE_TOOLS
    stream = IMAGE if may_be_image and re.search(IMAGE_URL, text) else STDOUT
    if outcome.error is not None:
        outcome = outcome._replace(error_kind=_KINDS.get(outcome.error.partition(":")[0], "failed"))
    elif is_line and (failed := re.search(r"\nExit code: (-?\d{1,3})\Z", text[-20:])):
        code = int(failed[1]) if int(failed[1]) >= 0 else 128 - int(failed[1])
        outcome = Outcome("failed", f"exit code {code}", code, outcome.duration_ms)
    elif is_line:
        outcome = outcome._replace(exit_code=0)
    result = Result(request.exec_id, outcome)
    return [Data(stream, request.exec_id, text.encode(errors="replace")), result] if text else [result]
