"""Find the lines of a text that match, and print them as grep does.

The engine is RE2. Its time grows only in step with the text, whatever the pattern, and other threads run while it
works. Python's own engine can take for ever, and stops every thread meanwhile.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from connectonion.core.errors import UserError
from connectonion.core.text import printable

# A step is one byte of text against one instruction of a pattern. At worst, RE2 takes about 10^8 a second.
_STEPS_IN_A_BATCH = 10**9
_STEPS_IN_A_LINE = 10**10
_BATCH_BYTES = 1 << 20
_PATTERN_CHARS = 1 << 16
_MOST_CLASSES, _FEW_CLASSES = 100, 8
_SMALL_PROGRAM_BYTES = 512 << 10
_LARGE_PATTERNS = threading.Lock()

# A class in brackets, a quoted run, or an escape.
_TOKEN = re.compile(r"\[\^?+\]?+(?:\[:\^?\w+:\]|\\.|[^\]])*+\]?|\\Q.*?(?:\\E|\Z)|\\.", re.DOTALL)
_MEMBER = re.compile(r"\[:\w+:\]|\\.", re.DOTALL)
# RE2 keeps these to ASCII, where grep, rg and Python take any script.
_MEMBERS = {r"\w": r"\pL\pM\pN_", r"\d": r"\p{Nd}", r"\s": r"\s\v\pZ", "[:alpha:]": r"\pL", "[:alnum:]": r"\pL\pN"}
_MEMBERS |= {"[:upper:]": r"\p{Lu}", "[:lower:]": r"\p{Ll}"}
_ESCAPES = {escape: f"[{members}]" for escape, members in _MEMBERS.items() if escape.startswith("\\")}
_ESCAPES |= {escape.upper(): f"[^{members[1:]}" for escape, members in _ESCAPES.items()}
_ESCAPES |= {r"\A": "^", r"\z": "$", r"\Z": "$"}  # each line is a text of its own
_WORD_EDGE_BY_NON_ASCII = re.compile(r"\\b[(?:]{0,8}[^\0-\x7f]|[^\0-\x7f]\){0,8}\\b")
_NOT_A_LETTER = re.compile(r"(?!\w)[\0-\x7f]")
_BARE_CLASS = re.compile(r"\[:[a-z]+:\]")
_PIECE = re.compile(rf"{_TOKEN.pattern}|\{{[\d,]*+\}}|.")
_LITERAL = re.compile(r"\\\W|[^\\.^$|()\[\]{}*+?]")
_HARD_TO_READ = re.compile(r"\(\?[^:P<]|\\[\dxpPQ]")  # flags, and escapes that take in the characters after them


Block = tuple[str, int, bytes]  # a file's path, the number of the block's first line, and whole lines
Hits = dict[int, list[int]]  # for each block of a batch that has any, the indexes of its matching lines


class Pattern:
    """A regular expression, or plain text. Several threads may use it at once. Raises UserError."""

    def __init__(self, text: str, *, is_plain: bool = False, ignore_case: bool = False) -> None:
        if len(text) > _PATTERN_CHARS:
            raise UserError(f"A pattern may have {_PATTERN_CHARS} characters. Search for a part of it.")
        if not is_plain and _WORD_EDGE_BY_NON_ASCII.search(text):
            raise UserError(r"`\b` knows only ASCII letters, so it would miss this word. Write (^|\W) or (\W|$).")
        if "\n" in text or (not is_plain and r"\n" in _TOKEN.findall(text)):
            raise UserError("A search matches within one line, so a line break never matches. Search for one line.")
        source = (
            _NOT_A_LETTER.sub(lambda found: rf"\x{ord(found[0]):02x}", text)
            if is_plain
            else _TOKEN.sub(_for_any_script, text)
        )
        self._regex = _compile(f"(?m{'i' if ignore_case else ''}){source}".encode(errors="replace"))
        self.required = b"" if ignore_case else _required_text(text, is_plain=is_plain).encode()  # in every match
        self.batch_bytes: int = min(_BATCH_BYTES, _STEPS_IN_A_BATCH // self._regex.programsize)
        self.line_bytes: int = _STEPS_IN_A_LINE // self._regex.programsize

    def hits(self, batch: Sequence[Block]) -> Hits:
        """The matching lines of some blocks. They are searched as one text, since most hold no match."""
        texts = [_as_searched(data) if self.required in data else b"" for _, _, data in batch]
        whole, hits = b"".join(texts), Hits()
        index = block_start = line = counted = position = 0
        while position < len(whole) and (found := self._regex.search(whole, position, len(whole) - 1)):
            start = found.start()
            while start >= block_start + len(texts[index]):
                block_start += len(texts[index])
                index, line, counted = index + 1, 0, block_start
            line += whole.count(b"\n", counted, start)
            hits.setdefault(index, []).append(line)
            counted, position = start, whole.index(b"\n", start) + 1
        return hits


def _required_text(pattern: str, *, is_plain: bool) -> str:
    """A text that every match holds, or "" if none is plain to see. Looking for it is much quicker than matching."""
    if not pattern.isprintable() or "\ufffd" in pattern:  # a file's own bytes may differ from what is searched
        return ""
    if is_plain:
        return pattern
    if _HARD_TO_READ.search(pattern):
        return ""
    runs, depth = [""], 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return ""
        if piece[0] in "*+?{":  # it repeats the last character, perhaps no times
            runs[-1] = runs[-1][:-1]
        if not depth and _LITERAL.fullmatch(piece):
            runs[-1] += piece[-1]
        else:
            runs.append("")
    return max(runs, key=len)


def _as_searched(data: bytes) -> bytes:
    """The same lines as valid UTF-8, each ending in a bare newline."""
    if not data.isascii():
        data = data.decode("utf-8-sig", "replace").encode()
    if not data.endswith(b"\n"):
        data += b"\n"
    return data.replace(b"\r\n", b"\n") if 13 in data else data


def _for_any_script(token: re.Match[str]) -> str:
    if _BARE_CLASS.fullmatch(token[0]):
        raise UserError(f"`{token[0]}` is a class only inside brackets. Write [{token[0]}].")
    if token[0].startswith("["):
        return _MEMBER.sub(lambda member: _MEMBERS.get(member[0], member[0]), token[0])
    return _ESCAPES.get(token[0], token[0])


def _compile(source: bytes) -> Any:
    """The compiled pattern. Compiling stops other threads, so large patterns take turns, with a pause after each."""
    classes = source.lower().count(b"\\p")
    if classes > 3 * _MOST_CLASSES:
        raise UserError(rf"A pattern may have {_MOST_CLASSES} classes such as \w. Write [a-z0-9_], or a count: \w{{9}}")
    if classes <= 3 * _FEW_CLASSES and len(source) <= 4096:
        with suppress(UserError):
            _program(source, _SMALL_PROGRAM_BYTES)  # a quick trial, with too little room to search well
            return _program(source)
    with _LARGE_PATTERNS:
        started = time.thread_time()
        try:
            return _program(source)
        finally:
            time.sleep(3 * (time.thread_time() - started))


def _program(source: bytes, most_bytes: int = 8 << 20) -> Any:
    import re2  # type: ignore[import-untyped]  # here, so that a host which searches nothing never loads it

    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture, options.max_mem = False, True, True, most_bytes
    try:
        return re2.compile(source, options)
    except re2.error as error:
        raise UserError(
            f"The pattern is not a regular expression that RE2 takes: {printable(os.fsdecode(error.args[0])[:200])}. "
            "It has no lookaround and no backreferences. For plain text, use search."
        ) from None
    finally:
        re2.purge()  # its cache would keep each pattern's memory


class Printer:
    """Prints matching lines, with `context` lines around each. It needs every block of a file, in order."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._before: deque[tuple[int, bytes]] = deque(maxlen=context)
        self._after = 0  # how many more lines the last match shows
        self._next: tuple[str, int] | None = None  # the line that would follow the last one shown with no gap

    def batch(self, blocks: Sequence[Block], hits: Hits) -> Iterator[bytes]:
        for index in range(len(blocks)) if self._context else hits:
            path, first, data = blocks[index]
            if first == 1:
                self._before.clear()
                self._after = 0
            yield b"".join(self._lines(path, first, data, hits.get(index, []))).decode(errors="replace").encode()

    def _lines(self, path: str, first: int, data: bytes, hits: list[int]) -> Iterator[bytes]:
        data, name = data.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\n"), path.encode(errors="replace")
        if not hits and not self._after:  # only its last lines can be needed, before a match in the next block
            last = data.rsplit(b"\n", self._context)[-self._context :]
            self._before.extend(enumerate(last, first + data.count(b"\n") + 1 - len(last)))
            return
        lines, wanted = data.split(b"\n"), set(hits)
        for index in range(len(lines)) if self._context else hits:
            number, line = first + index, lines[index]
            if index in wanted:
                if self._context and self._next not in (None, (path, number - len(self._before))):
                    yield b"--\n"
                yield from (b"%s-%d-%s\n" % (name, *earlier) for earlier in self._before)
                yield b"%s:%d:%s\n" % (name, number, line)
                self._before.clear()
                self._after, self._next = self._context, (path, number + 1)
            elif self._after:
                yield b"%s-%d-%s\n" % (name, number, line)
                self._after, self._next = self._after - 1, (path, number + 1)
            else:
                self._before.append((number, line))
