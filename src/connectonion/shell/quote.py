"""Quoting and backslash escapes: write words so that a shell reads them back, and decode `$'...'` and `echo -e`."""

import os
import re
import shlex
from collections.abc import Iterable


def quote(word: str) -> str:
    """The word as a shell would read it back. Control characters are escaped, so a terminal shows it safely."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escape, word)) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def _escape(char: str) -> str:
    if char.isprintable():
        return "\\" + char if char in "\\'" else char
    if "\ud800" <= char < "\udc80" or "\udcff" < char <= "\udfff":  # JSON can carry these, but they stand for no byte
        return f"\\u{ord(char):04x}"
    return {"\n": r"\n", "\t": r"\t"}.get(char) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


_LETTERS = dict(zip(b"abeEfnrtv\\'\"?", b"\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_NUMBERS = rb"x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}"
_IN_QUOTES = re.compile(rb"""\\([abeEfnrtv\\'"?]|[0-7]{1,3}|c\\\\|c.|x\{[0-9a-fA-F]*\}?|%s)""" % _NUMBERS, re.DOTALL)
_IN_ECHO = re.compile(rb"\\([abceEfnrtv\\]|0[0-7]{0,3}|%s)" % _NUMBERS)


def decode_quoted(body: bytes) -> bytes:
    """The inside of `$'...'`. It ends at a NUL, as the C string that bash keeps it in does."""
    return _IN_QUOTES.sub(lambda escape: _decode(escape[1]), body).partition(b"\0")[0]


def decode_echoed(text: bytes) -> tuple[bytes, bool]:
    """An argument of `echo -e`, and whether a `\\c` in it ended all output."""
    pieces = _IN_ECHO.split(text)
    output = [pieces[0]]
    for escape, plain in zip(pieces[1::2], pieces[2::2], strict=True):
        if escape == b"c":
            return b"".join(output), True
        output += _decode(escape), plain
    return b"".join(output), False


def _decode(escape: bytes) -> bytes:
    letter, rest = escape[:1], escape[1:]
    if letter.isdigit():
        return bytes([int(escape, 8) & 0xFF])
    if letter == b"x":
        return bytes([int(rest.strip(b"{}")[-2:] or b"0", 16)])
    if letter in b"uU":
        return _utf8(int(rest, 16))
    if letter == b"c":
        return b"\x7f" if rest == b"?" else bytes([rest[0] & 0x1F])
    return bytes([_LETTERS[letter[0]]])


def _utf8(code: int) -> bytes:
    """A number as UTF-8. Bash encodes up to 31 bits, while Python's codec stops at the end of Unicode."""
    if code < 0x110000:
        return chr(code).encode(errors="surrogatepass")
    if code >> 31:
        return b""
    size = (code.bit_length() + 3) // 5
    lead, *tail = (code >> shift & 0x3F for shift in range(6 * size - 6, -1, -6))
    return bytes([0xFF00 >> size & 0xFF | lead, *(0x80 | bits for bits in tail)])
