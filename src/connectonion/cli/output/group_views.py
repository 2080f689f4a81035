"""How a group call shows its output: prefixed lines, folded blocks, a JSON object or a file for each host."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from connectonion.cli.output.group_console import Console
from connectonion.cli.output.outfile import OutFile, save_images
from connectonion.cli.output.sinks import write_fully
from connectonion.core.errors import USAGE, UserError
from connectonion.core.result import Chunk, ExecResult, as_json
from connectonion.core.text import printable_lines

LONGEST_LINE = 1 << 20
_SPOOL_IN_MEMORY = 256 << 10
_UNREACHED = b"not reached, so nothing ran. `co doctor` on the same hosts says why.\n"
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class HostFiles:
    """The files that a group call saves: each host's images, and with `--out DIR` its stdout."""

    def __init__(self, folder: str | None, names: Sequence[str]) -> None:
        """Try every path now, so that one that cannot be written stops the call from running."""
        self.folder = folder
        self._open: dict[str, OutFile] = {}
        self._image_text: defaultdict[str, bytearray] = defaultdict(bytearray)
        if folder is None:
            return
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot use {folder!r} as a folder: {error.strerror}. Nothing was run.", USAGE) from None
        for name in names:
            OutFile(os.path.join(folder, name)).discard()

    def write(self, name: str, data: bytes) -> None:
        if name not in self._open:
            # The group's own bar has the terminal's last line.
            self._open[name] = OutFile(os.path.join(self.folder or "", name), progress=False)
        self._open[name].write(data)

    def hold_image(self, name: str, data: bytes) -> None:
        self._image_text[name] += data

    def finish(self, name: str, result: ExecResult) -> bytes:
        """Close a host's file and save its images. Returns the text around the images, with each one's path."""
        image_text = self._image_text.pop(name, None)
        if self.folder and not image_text:
            self.write(name, b"")  # a host with no output has its file too
        if file := self._open.get(name):
            file.finish(succeeded=result.ok)
            self._open.pop(name).discard()
        is_whole = result.ok or result.exit_code is not None
        return self._save_images(name, bytes(image_text)) if image_text and is_whole else b""

    def discard(self) -> None:
        for file in self._open.values():
            file.discard()

    def _save_images(self, name: str, text: bytes) -> bytes:
        stem = os.path.join(self.folder, name) if self.folder else f"screenshot-{name}"
        # No name holds a +, so the second image of `web` cannot take the file of `web-2`.
        paths = (f"{stem}.png" if number == 1 else f"{stem}+{number}.png" for number in itertools.count(1))
        return save_images(text, paths, replace=bool(self.folder)).removesuffix(b"\n") + b"\n"


class View:
    """A way to show a group's output. It saves images, and with `--out` stdout. A subclass prints the rest."""

    def __init__(self, console: Console, addresses: dict[str, str], folder: str | None) -> None:
        self._console, self._addresses = console, addresses
        self._files = HostFiles(folder, list(addresses))
        self._unreached: set[str] = set()

    def write(self, name: str, chunk: Chunk) -> None:
        if chunk.image:
            self._files.hold_image(name, chunk.data)
        elif chunk.stream == "stdout" and self._files.folder:
            self._files.write(name, chunk.data)
        else:
            self._show(name, _DESCRIPTORS[chunk.stream], chunk.data)

    def finish(self, name: str, result: ExecResult, *, was_sent: bool) -> None:
        if not was_sent and result.error_kind in ("transport", "timeout"):
            self._unreached.add(name)
        with self._console.aside():
            paths = self._files.finish(name, result)
        self._show_images(name, paths)
        self._conclude(name, result)

    def close(self) -> None:
        self._files.discard()

    def _show(self, name: str, fd: int, data: bytes) -> None:
        raise NotImplementedError

    def _show_images(self, name: str, paths: bytes) -> None:
        if paths:
            self._show(name, 1, paths)

    def _conclude(self, name: str, result: ExecResult) -> None:
        raise NotImplementedError


class Prefixer:
    """Cuts a stream into whole lines, and puts a host's name before each. A line over `LONGEST_LINE` is split."""

    def __init__(self, name: str) -> None:
        self._prefix, self._partial = f"{name}: ".encode(), bytearray()

    def feed(self, data: bytes) -> bytes:
        self._partial += data
        lines = []
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
        while len(self._partial) > LONGEST_LINE:
            ends = range(LONGEST_LINE, LONGEST_LINE - 4, -1)
            end = next((at for at in ends if self._partial[at] & 0xC0 != 0x80), LONGEST_LINE)  # between characters
            lines.append(self._partial[:end])
            del self._partial[:end]
        return self._prefix + (b"\n" + self._prefix).join(lines) + b"\n" if lines else b""

    def flush(self) -> bytes:
        return self.feed(b"\n") if self._partial else b""


class LineView(View):
    """Prints each line as it comes, behind its host's name."""

    def __init__(self, console: Console, addresses: dict[str, str], folder: str | None) -> None:
        super().__init__(console, addresses, folder)
        self._prefixers = {(name, fd): Prefixer(name) for name in addresses for fd in (1, 2)}

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            for name in self._addresses:
                self._flush(name)

    def _show(self, name: str, fd: int, data: bytes) -> None:
        self._console.write(fd, self._prefixers[name, fd].feed(data))

    def _conclude(self, name: str, result: ExecResult) -> None:
        self._flush(name)
        if not result.ok:
            self._show(name, 2, _error_line(result))

    def _flush(self, name: str) -> None:
        for fd in (1, 2):
            self._console.write(fd, self._prefixers[name, fd].flush())


class JsonView(View):
    """Prints one JSON object for each host, as it finishes."""

    def __init__(self, console: Console, addresses: dict[str, str], folder: str | None) -> None:
        super().__init__(console, addresses, folder)
        self._held: defaultdict[tuple[str, int], bytearray] = defaultdict(bytearray)

    def write(self, name: str, chunk: Chunk) -> None:
        """An image stays in the object as a data URL, and is saved only with `--out`, as for one host."""
        if chunk.image:
            self._show(name, 1, chunk.data)
        if self._files.folder or not chunk.image:
            super().write(name, chunk)

    def _show(self, name: str, fd: int, data: bytes) -> None:
        self._held[name, fd] += data

    def _show_images(self, name: str, paths: bytes) -> None:
        pass

    def _conclude(self, name: str, result: ExecResult) -> None:
        result.stdout, result.stderr = (bytes(self._held.pop((name, fd), b"")) for fd in (1, 2))
        fields = {"name": name, "address": self._addresses[name], **as_json(result)}
        self._console.write(1, json.dumps(fields).encode() + b"\n")


class _Spool:
    """One stream of one host, which moves to disk when it grows."""

    def __init__(self) -> None:
        from hashlib import sha256
        from tempfile import SpooledTemporaryFile

        self.hash = sha256()
        self.file: SpooledTemporaryFile[bytes] = SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.file.write(data)

    def replay(self, fd: int) -> None:
        self.file.seek(0)
        last = b"\n"
        while piece := self.file.read(_SPOOL_IN_MEMORY):
            write_fully(fd, piece)
            last = piece[-1:]
        write_fully(fd, b"" if last == b"\n" else b"\n")


class _Fold(NamedTuple):
    """Hosts with the same output, and one copy of it."""

    names: list[str]
    stdout: _Spool
    stderr: _Spool
    error_line: bytes


class FoldedView(View):
    """Prints at the end, once for all the hosts that have the same stdout, stderr and ending."""

    def __init__(self, console: Console, addresses: dict[str, str], folder: str | None) -> None:
        super().__init__(console, addresses, folder)
        self._spools: defaultdict[tuple[str, int], _Spool] = defaultdict(_Spool)
        self._folds: dict[tuple[bytes, bytes, bytes], _Fold] = {}

    def close(self) -> None:
        """Print the hosts that finished, even after Ctrl-C. The smallest folds go last, to stay in view."""
        super().close()
        with self._console.aside():
            for fold in sorted(self._folds.values(), key=lambda fold: (-len(fold.names), min(fold.names))):
                _print_fold(fold)

    def _show(self, name: str, fd: int, data: bytes) -> None:
        self._spools[name, fd].write(data)

    def _conclude(self, name: str, result: ExecResult) -> None:
        stdout, stderr = (self._spools.pop((name, fd), _Spool()) for fd in (1, 2))
        own = _Fold([], stdout, stderr, b"" if result.ok else _error_line(result))
        # The error of a host that was not reached quotes its own name and URL, so no two would be the same.
        key = (stdout.hash.digest(), stderr.hash.digest(), _UNREACHED if name in self._unreached else own.error_line)
        fold = self._folds.setdefault(key, own)
        fold.names.append(name)
        if fold is not own:
            self._folds[key] = fold._replace(error_line=key[2])
            stdout.file.close()
            stderr.file.close()


def _print_fold(fold: _Fold) -> None:
    heading = f"--- {', '.join(sorted(fold.names))} ({len(fold.names)}) ---\n".encode()
    has_stderr = bool(fold.stderr.file.tell() or fold.error_line)
    with fold.stdout.file, fold.stderr.file:
        write_fully(1, heading)
        fold.stdout.replay(1)
        if has_stderr and not os.path.sameopenfile(1, 2):
            write_fully(2, heading)
        fold.stderr.replay(2)
        write_fully(2, fold.error_line)


def _error_line(result: ExecResult) -> bytes:
    """The line about a failed call. A command that ran gets only its exit code, since its error repeats its stderr."""
    text = printable_lines(str(result.error)) if result.exit_code is None else f"exit code {result.exit_code}"
    return f"{text}\n".encode()
