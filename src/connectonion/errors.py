"""Errors that a user can mend, and the exit codes that scripts depend on."""

FAILED = 1
USAGE = 2
TIMED_OUT = 124
BLOCKED = 126
NOT_FOUND = 127
INTERRUPTED = 130
CLOSED_PIPE = 141  # what a shell reports for SIGPIPE
UNREACHABLE = 255


class UserError(Exception):
    """Names a cause and its fix. `co` prints it as one line, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class UsageError(UserError, ValueError):
    """An argument that can never work."""

    def __init__(self, message: str) -> None:
        super().__init__(message, USAGE)


def missing_extra(extra: str, purpose: str) -> UserError:
    return UserError(f"{purpose} needs the '{extra}' extra. Install it with: pip install 'connectonion-exec[{extra}]'")
