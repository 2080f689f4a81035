"""Find and replace a piece of text in a file that is read in blocks.

A model writes `\\n` whatever the file's line ends are. So `\\n` stands for LF or CRLF, and the new text gets the line
ends of the lines that it replaces. If the old text holds a CR, both are taken exactly.
"""

import re
from collections.abc import Iterable, Iterator

MOST_COUNTED = 100
_LINE_END = re.compile(rb"\r?\n")


class Edit:
    """One replacement. Its two generators each take the whole file, and leave in `count` the matches that they saw."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self._old, self._new, self._is_exact = old, new, b"\r" in old
        self.count = 0

    def counting(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Count the places where the text starts, overlapping ones too. It yields only to show that it is at work."""
        self.count, rest = 0, b""
        for block in _with_whole_line_ends(blocks):
            text, start = rest + self._plain(block), -1
            while (start := text.find(self._old, start + 1)) >= 0:
                self.count += 1
                if self.count >= MOST_COUNTED:
                    return
            rest = text[max(0, len(text) - len(self._old) + 1) :]
            yield b""

    def replacing(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """The file's new contents, in pieces."""
        self.count, rest, earlier_end = 0, b"", b"\n"
        for block in _with_whole_line_ends(blocks):
            raw, at = rest + block, 0
            *before_matches, after = self._plain(raw).split(self._old)
            for before in before_matches:
                start = self._advance(raw, at, len(before))
                end = self._advance(raw, start, len(self._old))
                yield raw[at:start] + self._in_place_of(raw, start, end, earlier_end)
                at = end
                self.count += 1
            done = self._advance(raw, at, max(0, len(after) - len(self._old) + 1))  # the rest could start a match
            yield raw[at:done]
            rest, earlier_end = raw[done:], _end_at(raw, raw.rfind(b"\n")) or earlier_end
        yield rest

    def _plain(self, raw: bytes) -> bytes:
        return raw if self._is_exact else raw.replace(b"\r\n", b"\n")

    def _advance(self, raw: bytes, start: int, size: int) -> int:
        """The position in the file's own bytes that lies `size` plain bytes after `start`."""
        end = start + size
        while not self._is_exact and (further := start + size + raw.count(b"\r\n", start, end + 1)) > end:
            end = further
        return end

    def _in_place_of(self, raw: bytes, start: int, end: int, earlier_end: bytes) -> bytes:
        """The new text, with the line ends of what it replaces, or else of the line that it is on."""
        if self._is_exact or b"\n" not in self._new or b"\r" in self._new:
            return self._new
        lines, ends = self._new.split(b"\n"), _LINE_END.findall(raw, start, end)
        if len(ends) != len(lines) - 1:
            nearest = _end_at(raw, raw.find(b"\n", end)) or _end_at(raw, raw.rfind(b"\n")) or earlier_end
            ends = [max((b"\r\n", b"\n"), key=ends.count) if ends else nearest] * (len(lines) - 1)
        return b"".join(map(bytes.__add__, lines, [*ends, b""]))


def _end_at(raw: bytes, newline: int) -> bytes | None:
    """The line end whose LF is at this position. None for -1."""
    if newline < 0:
        return None
    return b"\r\n" if raw.endswith(b"\r", 0, newline) else b"\n"


def _with_whole_line_ends(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in blocks that never part a CR from its LF."""
    held = b""
    for block in blocks:
        block, held = held + block, b"\r" if block.endswith(b"\r") else b""
        yield block.removesuffix(held)
    yield held
