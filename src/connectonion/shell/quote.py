"""Write arguments so that a shell reads them back unchanged, and a terminal shows them safely."""

import os
import shlex
from collections.abc import Iterable


def quote(word: str) -> str:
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
