"""Bash's `echo`, which differs from the program of that name."""

import os
from collections.abc import Sequence

from connectonion.shell.escapes import decode_echoed


def echo(args: Sequence[str]) -> bytes:
    start = 0
    while start < len(args) and _is_option(args[start]):
        start += 1
    options = "".join(args[:start])
    end = b"" if "n" in options else b"\n"
    text = os.fsencode(" ".join(args[start:]))
    if options.rfind("e") <= options.rfind("E"):
        return text + end
    text, stopped = decode_echoed(text)
    return text if stopped else text + end


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and not word[1:].strip("neE")
