"""A call's stdin at the caller's end: the bytes between whoever writes them and the connection that sends them."""

from collections import deque
from collections.abc import Callable

# Offered stdin stays in the caller's own pipe until the command has read it, for this many bytes. After that the
# command is plainly a reader, and the rest is sent ahead of it.
OFFERED_BYTES = 32 << 10


class OutgoingStdin:
    """One thread writes and one connection at a time sends, with no lock: each counter has one side that changes it.

    With `resumes` it keeps what was sent until the host confirms it, so that the next connection can go on from there.
    """

    def __init__(self, *, resumes: bool = False) -> None:
        self.resumes = resumes
        self.written = self.sent = 0
        self.taken = 0  # how much of it the command has read, as far as the host has said
        self.was_accepted = False  # a job has said where it should go on from
        self.has_ended = False  # its end of file has been written
        self.is_closed = False  # the call is over, or has no use for more
        self.refusal: str | None = None  # why the call cannot take stdin, so that any data is a usage error
        self.on_change: Callable[[], None] = lambda: None  # some has left, some was read, or it was closed
        self.on_close: list[Callable[[], object]] = []
        self._unsent: deque[bytes] = deque()  # in pieces, so that a whole chunk leaves without being copied
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = 0

    @property
    def unsent_bytes(self) -> int:
        return self.written - self.sent

    def write(self, data: bytes) -> None:
        """Queue a piece. Empty data is the end of file."""
        if data:
            self._unsent.append(bytes(data))
            self.written += len(data)
        else:
            self.has_ended = True

    def take(self, size: int) -> bytes:
        """The next bytes to send, so that many small pieces leave as one."""
        data = b"".join(_pop(self._unsent, size))
        self.sent += size
        if self.resumes:
            self._unconfirmed.append(data)
        self.on_change()
        return data

    def confirm(self, size: int) -> None:
        """Forget this many more of the bytes that were sent."""
        self._confirmed += sum(map(len, _pop(self._unconfirmed, size)))

    def rewind(self, position: int) -> None:
        """Send again from here, which is how much the host has."""
        self.confirm(position - self._confirmed)
        while self._unconfirmed:
            self._unsent.appendleft(self._unconfirmed.pop())
        self.sent, self.was_accepted = self._confirmed, True

    def note_taken(self, size: int) -> None:
        self.taken = max(self.taken, min(size, self.written))
        self.on_change()

    def close(self) -> None:
        self.is_closed = True
        self.on_change()
        while self.on_close:
            self.on_close.pop()()


def _pop(pieces: deque[bytes], size: int) -> list[bytes]:
    """Take up to `size` bytes off the front."""
    popped = []
    while size > 0 and pieces:
        piece = pieces.popleft()
        if len(piece) > size:
            pieces.appendleft(piece[size:])
            piece = piece[:size]
        popped.append(piece)
        size -= len(piece)
    return popped
