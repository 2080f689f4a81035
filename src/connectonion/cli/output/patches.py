"""Showing a patch on a terminal: coloured, paged, and with nothing in it that the terminal would obey."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Self

from connectonion.cli.output.sinks import Streams, write_fully
from connectonion.core.text import printable_lines

_IN_A_HUNK = {"+": "32", "-": "31", "@": "36", " ": "", "\\": ""}
_BOLD, _WARNING = "1", "1;33"


class PatchStreams(Streams):
    """Holds the patch that a remote host prints, and shows it at the end of the block, before what the host said."""

    def __init__(self) -> None:
        self._held = {1: bytearray(), 2: bytearray()}

    def write(self, fd: int, data: bytes) -> None:
        self._held[fd] += data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        show_patch(bytes(self._held[1]))
        super().write(2, bytes(self._held[2]))


def show_patch(patch: bytes) -> None:
    """Write a patch to stdout. A pipe gets its very bytes."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(patch)
        return
    is_plain = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
    shown = "".join(
        f"\x1b[{colour}m{line}\x1b[m\n" if colour and not is_plain else f"{line}\n" for line, colour in _lines(patch)
    ).encode(sys.stdout.encoding, "backslashreplace")
    pager = os.environ.get("PAGER", "less" if shutil.which("less") else "")
    if shown and pager:
        interrupt = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the pager's
        try:
            if subprocess.run(pager, shell=True, input=shown, env={"LESS": "FRX", **os.environ}).returncode != 127:
                return
        finally:
            signal.signal(signal.SIGINT, interrupt)
    write_fully(1, shown)


def _lines(patch: bytes) -> Iterator[tuple[str, str]]:
    """Each line to show, with its colour. The data of a binary file is left out."""
    part = "marks"
    for line in printable_lines(patch.decode(errors="backslashreplace")).split("\n")[:-1]:
        if line.startswith("diff --git "):
            part = "header"
        elif line.startswith("@@ ") and part == "header":
            part = "hunk"
        elif line == "GIT binary patch" and part == "header":
            part = "binary"
            yield "(binary data)", ""
        if line.startswith("# "):
            yield line, _WARNING
        elif part != "binary":
            yield line, _IN_A_HUNK.get(line[:1], "") if part == "hunk" else _BOLD
