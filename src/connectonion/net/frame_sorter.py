"""Take our own messages out of a WebSocket's stream before the `websockets` library sees it.

Ours are whole binary frames with no mask, or a mask of zeros. The library would copy each three times, which is a sixth
of an upload's cost. It still gets every other frame, and so judges all that is odd: text, fragments, pings, real masks,
and anything over the limit.
"""

from collections.abc import Callable, Iterator

_WHOLE_BINARY, _FINAL, _MASKED, _CONTROL = 0x82, 0x80, 0x80, 0x08
_LENGTH_ENDS = {126: 4, 127: 10}  # these two short lengths say where the real one ends


class FrameSorter:
    """Follows one direction of a connection, from a frame's start. `expects_mask` is true on a server."""

    def __init__(self, limit: Callable[[], int | None], *, expects_mask: bool) -> None:
        self._limit, self._mask = limit, bytes(4) if expects_mask else b""
        self._head = b""  # the start of a header whose rest has not come
        self._left = 0  # how many bytes of the current frame are still to come
        self._message: bytearray | None = None  # the current frame's payload so far, if it is ours
        self._is_in_fragments = False

    def sort(self, data: bytes) -> Iterator[bytearray | bytes]:
        """In order: each whole message of ours as a bytearray, and all that is for the library as bytes."""
        rest, self._head = memoryview(self._head + data), b""
        while rest:
            if not self._left:
                if (start := self._begin_frame(rest)) is None:
                    self._head = bytes(rest)
                    return
                rest = rest[start:]
            piece, rest = rest[: self._left], rest[self._left :]
            self._left -= len(piece)
            if self._message is None:
                yield bytes(piece)
                continue
            self._message += piece
            if not self._left:
                message, self._message = self._message, None
                yield message

    def _begin_frame(self, data: memoryview) -> int | None:
        """Read a header, and say how many bytes to pass over. None if it is not whole yet."""
        if len(data) < 2:
            return None
        first, size = data[0], data[1] & ~_MASKED
        mask_start = _LENGTH_ENDS.get(size, 2)
        end = mask_start + 4 if data[1] & _MASKED else mask_start
        if len(data) < end:
            return None
        if size in _LENGTH_ENDS:
            size = int.from_bytes(data[2:mask_start])
        is_plain = first == _WHOLE_BINARY and data[mask_start:end] == self._mask and not self._is_in_fragments
        if is_plain and size <= (self._limit() or 0):
            self._message, self._left = bytearray(), size
            return end
        if not first & _CONTROL:
            self._is_in_fragments = not first & _FINAL
        self._left = end + size
        return 0
