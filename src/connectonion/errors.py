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
