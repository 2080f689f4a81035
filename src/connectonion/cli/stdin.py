"""What `co call` does with its own stdin."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from connectonion.cli.output.sinks import Streams
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL
from connectonion.protocol.channel import unusable_stdin
from connectonion.protocol.messages import Request

if TYPE_CHECKING:
    from argparse import Namespace

    from connectonion.client.stdin import Stdin

_WRITER_SECONDS = 0.3  # for the left side of a pipeline to start, where a call cannot take what comes later
_DETACHED = "a detached job cannot take it (--job NAME can)"
_UNSEEN = "a call with --ask cannot take it, since the owner would not see it"


@contextmanager
def with_stdin(
    request: Request, args: "Namespace", streams: Streams, *, for_group: bool = False
) -> Iterator[tuple[Request, "Stdin | None"]]:
    """The request with its stdin, if it has one. On leaving, a pipe or a file still holds what was not read."""
    if request.tool != SHELL_TOOL or args.no_stdin:
        yield request, None
    elif args.stdin:
        if args.detach:
            raise UsageError(f"-i forwards stdin, but {_DETACHED}")
        if is_null(os.fstat(streams.stdin_fd)):  # it is empty, so the end of file can be sent with the request
            yield request._replace(stdin=True), b""
        else:
            yield request._replace(stdin=True), _whole(streams) if for_group else iter(streams.read, b"")
    elif (mode := _mode_if_offered(streams.stdin_fd)) is None:
        yield request, None
    else:
        from connectonion.client.offer import OfferedStdin

        try:
            offer = OfferedStdin(streams.stdin_fd, mode, for_group=for_group)
        except OSError as error:
            raise UsageError(f"stdin cannot be read: {error.strerror}. Use -n for an empty one.") from None
        offer.refusal = _DETACHED if args.detach else _UNSEEN if args.ask else None
        if offer.refusal and offer.has_data(_WRITER_SECONDS):
            raise UsageError(unusable_stdin(offer.refusal))
        try:
            yield request if offer.refusal else request._replace(stdin=True, offered=True), offer
        finally:
            if offer.close():
                streams.note("co: stdin was used up, though the command never read it. Use -n to leave it alone.")


def is_null(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev


def _mode_if_offered(fd: int) -> int | None:
    """The descriptor's type, or None for a terminal, for /dev/null, and for what is open only for writing."""
    status = os.fstat(fd)
    if is_null(status) or (stat.S_ISCHR(status.st_mode) and os.isatty(fd)):
        return None
    return None if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY else status.st_mode


def _whole(streams: Streams) -> bytes:
    """Read stdin to its end, since a group's hosts start at different times and each must get all of it."""
    from connectonion.client.offer import GROUP_BYTES

    data = bytearray()
    for piece in iter(streams.read, b""):
        data += piece
        if len(data) > GROUP_BYTES:
            raise UsageError(f"a group takes up to {GROUP_BYTES >> 20} MiB of stdin, so nothing ran. Use `co cp`.")
    return bytes(data)
