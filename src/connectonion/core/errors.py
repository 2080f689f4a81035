"""The exception tree, the codes that errors carry on the wire, and the exit codes that scripts depend on.

    ConnectOnionError
    ├── UserError                a cause and its fix, which `co` prints as one line
    │   └── UsageError           also a ValueError
    ├── ConnectError             also a ConnectionError
    ├── TurnError                also a ConnectionError
    ├── TurnTimeoutError         also a TimeoutError
    ├── ApprovalPendingError     also a RuntimeError
    ├── CallError                inside a host; its caller sees an error result
    └── ProtocolError            inside a connection; its peer sees an ERROR frame

Packages add private leaves. Code decides by an error's class or `code`, never by its words.
"""

# `typing` is slow to import, and every `co` command loads this module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    ErrorKind = Literal["failed", "blocked", "timeout", "auth", "onboarding", "transport", "limit"]
else:
    ErrorKind = str

FAILED = 1
USAGE = 2
TIMED_OUT = 124
BLOCKED = 126
NOT_FOUND = 127
INTERRUPTED = 130
CLOSED_PIPE = 141  # what a shell reports for SIGPIPE
UNREACHABLE = 255

# Why a call failed: `ExecResult.error_kind`.
ERROR_KINDS: tuple[ErrorKind, ...] = ("failed", "blocked", "timeout", "auth", "onboarding", "transport", "limit")

# Why a connection or a turn failed: `code`, on an exception and in an ERROR frame. Each has an `error_kind`.
CODES: dict[str | None, ErrorKind] = {
    "UNAUTHORIZED": "auth",  # a signature, a seal or a payment did not hold
    "CLOCK_SKEW": "auth",  # the two machines' clocks are too far apart
    "WRONG_HOST": "auth",  # the other end does not hold the address's key
    "UNSEALED": "auth",  # one end cannot encrypt, and the other insists
    "NO_KEY": "auth",  # the caller's own key cannot be read
    "NOT_TRUSTED": "auth",  # the host does not know this caller
    "INVALID_INVITE": "auth",
    "ACCESS_EXPIRED": "auth",
    "CALLER_BLOCKED": "auth",
    "REVOKED": "auth",  # the caller lost its access while it was connected
    "ONBOARDING": "onboarding",  # the host wants an invite or a payment first
    "LIMIT": "limit",
    "NOT_FORWARDED": "blocked",  # the host named by `--via` does not let this caller reach that port
    "CLOSED": "transport",  # the caller itself hung up
    "BAD_CERTIFICATE": "transport",  # TLS could not verify the server
    "NO_ROUTE": "transport",  # no way to the host is known
    "HOST_OFFLINE": "transport",  # the relay has no link to that host
    "BAD_FRAME": "transport",  # the other end could not use what it was sent
    "HOST_FAILED": "transport",  # a fault in the host itself, which its log describes
    "TURN_LOST": "failed",  # the host no longer has the turn that the caller came back for
    "RUNTIME_INPUT_REJECTED": "failed",  # upstream's word for a prompt that came while a turn was running
    "STALE_ANSWER": "failed",  # and for an answer to a question that is no longer open
}


class ConnectOnionError(Exception):
    """The root of every exception that this package defines."""

    code: str | None = None
    exit_code = FAILED

    def __init__(self, message: str = "", code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class UserError(ConnectOnionError):
    """Names a cause and its fix. `co` prints it as one line, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class UsageError(UserError, ValueError):
    """An argument that can never work."""

    def __init__(self, message: str) -> None:
        super().__init__(message, USAGE)


class ConnectError(ConnectOnionError, ConnectionError):
    """The host could not be reached, did not let this caller in, or was lost. With no `code`, the network failed."""

    exit_code = UNREACHABLE

    @property
    def kind(self) -> ErrorKind:
        """The `error_kind` of a call that fails for this reason."""
        return CODES.get(self.code, "transport")


class TurnError(ConnectOnionError, ConnectionError):
    """The host was reached, and said why its model gives no answer. With no `code`, the model itself failed."""


class TurnTimeoutError(ConnectOnionError, TimeoutError):
    """`input()` ran out of time. The turn may still be running on the host."""

    exit_code = TIMED_OUT


class ApprovalPendingError(ConnectOnionError, RuntimeError):
    """The turn waits for an approval, and no `on_approval` was given. `event` is the request."""

    def __init__(self, event: "dict[str, Any]") -> None:
        super().__init__(
            f"the host waits for approval to run {event.get('tool')!r} with {event.get('arguments')!r}. "
            "Answer with remote.respond_to_approval(True or False), or pass on_approval= to input()."
        )
        self.event = event

    def __reduce__(self) -> "tuple[Any, ...]":
        return type(self), (self.event,)  # pickle would pass the message in the event's place


class CallError(ConnectOnionError):
    """Ends a call with an error result of this `kind`."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class ProtocolError(ConnectOnionError):
    """The peer sent something that the protocol does not allow."""


def missing_extra(extra: str, purpose: str) -> UserError:
    return UserError(f"{purpose} needs the extra connectonion-exec[{extra}]. Install it with: {_install_line(extra)}")


def _install_line(extra: str) -> str:
    """Names the extra's packages and not ours, which came from a clone or a URL: no index can be trusted to hold it."""
    import shlex
    import sys
    from importlib import metadata, util

    try:
        declared = [line.partition(";") for line in metadata.requires("connectonion-exec") or ()]
    except metadata.PackageNotFoundError:  # run straight from a clone
        declared = []
    packages = [package.strip() for package, _, marker in declared if extra in shlex.split(marker)] or [f".[{extra}]"]
    if util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])  # uv's venvs have no pip
