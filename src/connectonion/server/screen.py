"""A terminal's latest output, kept in memory for a caller who comes back. It is never written to disk."""

import asyncio
import re
from collections.abc import Callable, Iterator

from connectonion.core.terminal import ScreenModes
from connectonion.protocol.frames import STDOUT
from connectonion.protocol.messages import Request
from connectonion.runner.terminal import Terminal

_KEPT_BYTES = 1 << 20  # more than a caller's window and `_AWAY_BYTES` together
_AHEAD_BYTES = 8 << 10  # how far the command may be ahead of its caller: all of this is still shown after a Ctrl-C
_AWAY_BYTES = 512 << 10  # and ahead of one whose link is down
_PIECE_BYTES = _RECENT_BYTES = 32 << 10
# What asks a terminal for an answer, which would arrive as keys: its kind, the cursor, a mode, a size or a colour.
_QUESTION = re.compile(
    rb"\x1b(?:\[(?:[>=]?0?c|\??\d+n|>0?q|\?u|\??\d+\$p|(?:1[3-9]|2[01])t)|\][\w;]*\?(?:\a|\x1b\\)|P[+$]q[^\x1b]*\x1b\\)"
)


class Screen:
    """The `Output` of a command under a terminal. It holds the command up rather than drop what its caller lacks."""

    def __init__(self, request: Request, on_write: Callable[[], None]) -> None:
        self.terminal = Terminal(request.term or "", *request.terminal_size or (0, 0), request.terminal_modes)
        self.modes = ScreenModes()
        self.start = 0  # the offset of the oldest byte that is kept
        self._data = bytearray()
        self._on_write = on_write
        self._sent = 0
        self._may_be_ahead = float("inf")
        self._has_room = asyncio.Event()

    @property
    def size(self) -> int:
        return self.start + len(self._data)

    @property
    def ready(self) -> bool:
        return self.size - self._sent < self._may_be_ahead

    async def wait_ready(self) -> None:
        while not self.ready:
            self._has_room.clear()
            await self._has_room.wait()

    def write(self, stream: int, data: bytes) -> None:
        self.modes.watch(data)
        self._data += data
        if (excess := len(self._data) - _KEPT_BYTES) > 0:
            del self._data[:excess]
            self.start += excess
        self._on_write()

    def note_sent(self, offset: int) -> None:
        """Keep pace with a caller who has been sent the output up to here."""
        self._sent, self._may_be_ahead = offset, _AHEAD_BYTES
        self._has_room.set()

    def run_ahead(self, limit: float = _AWAY_BYTES) -> None:
        """Let the command go on this far without its caller."""
        self._may_be_ahead = limit
        self._has_room.set()

    def recent(self) -> bytes:
        """What to show a caller who attaches midway: the modes that are on, and the last lines."""
        tail = bytes(self._data[-_RECENT_BYTES:])
        if len(tail) < self.size:
            tail = tail[tail.find(b"\n") + 1 :]
        return self.modes.switches() + _QUESTION.sub(b"", tail)

    def reader(self, offset: int) -> "_Reader":
        return _Reader(self, offset)

    def piece_at(self, offset: int) -> bytes:
        return bytes(self._data[offset - self.start : offset - self.start + _PIECE_BYTES])


class _Reader:
    def __init__(self, screen: Screen, offset: int) -> None:
        self._screen, self._offset = screen, offset

    def pieces(self) -> Iterator[tuple[int, int, bytes]]:
        while piece := self._screen.piece_at(start := max(self._offset, self._screen.start)):
            self._offset = start + len(piece)
            yield start, STDOUT, piece
