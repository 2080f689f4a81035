"""Where a running call writes its output and reads its stdin: what the runner and the tools see of a caller."""

from collections.abc import Callable
from typing import Protocol

from connectonion.core.errors import CallError

_PIECE_BYTES = 512 << 10  # as a chunk on the wire


class Output(Protocol):
    """Takes a call's output, and says when its reader is behind."""

    @property
    def ready(self) -> bool:
        """False while the reader is behind, and the producer should wait."""

    async def wait_ready(self) -> None: ...

    def write(self, stream: int, data: bytes) -> None:
        """Never waits. Raises CallError past a limit."""


class InputReader(Protocol):
    """The pipe from which a command reads a call's stdin."""

    written: int

    @property
    def taken(self) -> int:
        """How much of what was written the command has read."""

    async def is_awaited(self) -> bool:
        """Whether a command has read all that came, or waits for the first of it."""


class Input(Protocol):
    """A call's stdin."""

    @property
    def is_live(self) -> bool:
        """Whether the caller sends it as it goes, and so may wait for an answer before it sends more, as git does."""

    async def read(self) -> bytes:
        """The caller's next piece of stdin; empty at its end."""

    def watch(self, report: Callable[[int], None] | None) -> None:
        """Report how many unread bytes it holds, now and whenever more come. None stops the reports."""

    def flows_into(self, reader: InputReader) -> None:
        """Note where the pieces go, so that the caller can be told how much was read."""


class HeldOutput:
    """Keeps all the output, for a reader that takes it in one piece."""

    ready = True

    def __init__(self, limit: int) -> None:
        self._limit = self._room = limit
        self._pieces: list[tuple[int, bytes]] = []

    async def wait_ready(self) -> None:
        pass

    def write(self, stream: int, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise too_much_output(self._limit)
        self._pieces.append((stream, data))

    def text(self, *streams: int) -> str:
        return b"".join(data for stream, data in self._pieces if stream in streams).decode(errors="replace")


def too_much_output(limit: int) -> CallError:
    return CallError(
        "limit",
        f"limit: the output is over {limit} bytes (output_bytes), so the call was ended. "
        "Stream it with `co call` or remote.stream(), which have no limit.",
    )


async def write_paced(output: Output, stream: int, data: bytes) -> None:
    """Write a large result piece by piece, waiting whenever the reader is behind."""
    for start in range(0, len(data), _PIECE_BYTES):
        if not output.ready:
            await output.wait_ready()
        output.write(stream, data[start : start + _PIECE_BYTES])
