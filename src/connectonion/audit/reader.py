"""Read the log's records in order, across rotations, while a host goes on writing."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from connectonion.audit import files
from connectonion.core.errors import UserError

Record = dict[str, Any]

_DECISION = f'\n{{"version":{files.VERSION},"kind":"decision",'.encode()
_BLOCK_BYTES = 1 << 18
_LINE_BYTES = 16 << 20  # far above any record, so only damage is longer


class LogReader:
    """Holds its files open, so that a rotation takes none away from under it."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._files: deque[BinaryIO] = deque()
        self._last_archive = 0
        self.damaged_lines = 0
        self._discover()

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def skip_to_last(self, calls: int) -> None:
        """Move on to a place that at least this many calls follow, without parsing what comes before."""
        for index in reversed(range(len(self._files))):
            file = self._files[index]
            for start in reversed(range(0, os.fstat(file.fileno()).st_size, _BLOCK_BYTES)):
                block = os.pread(file.fileno(), _BLOCK_BYTES, start)
                calls -= block.count(_DECISION)
                if calls < 0:  # one to spare, as the last may be torn
                    file.seek(start and start + block.index(b"\n") + 1)
                    for _ in range(index):
                        self._files.popleft().close()
                    return

    def read(self) -> Iterator[Record]:
        """What was written since the last `read`."""
        self._discover()
        while self._files:
            is_last = len(self._files) == 1
            for line in _lines(self._files[0], growing=is_last):
                if record := self._parse(line):
                    yield record
            if is_last:
                return
            self._files.popleft().close()

    def _discover(self) -> None:
        current = _open(files.current_path(self._project))  # first, or a rotation just now would hide a file
        for number in files.archive_numbers(self._project):
            if number > self._last_archive and (archive := _open(files.archive_path(self._project, number))):
                self._last_archive = number
                was_current = current is not None and os.path.sameopenfile(archive.fileno(), current.fileno())
                self._queue(archive)
                if was_current:
                    break
        if current:
            self._queue(current)

    def _queue(self, file: BinaryIO) -> None:
        if any(os.path.sameopenfile(file.fileno(), held.fileno()) for held in self._files):
            file.close()
        else:
            self._files.append(file)

    def _parse(self, line: bytes) -> Record | None:
        record: Any = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        match record:
            case {"version": int(version)} if version > files.VERSION:
                raise UserError(f"the audit log has format {version}, from a newer release. Upgrade connectonion-exec.")
            case (
                {"kind": "decision", "id": str(), "time": str(), "caller": str(), "tool": str(), "args": dict()}
                | {"kind": "outcome", "id": str()}
                | {"kind": "event", "time": str(), "caller": str(), "event": str(), "args": dict()}
            ):
                return dict(record)
        self.damaged_lines += 1
        return None


def _open(path: str) -> BinaryIO | None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"the audit log {path} is not a file. Move it away.")
    try:
        return open(path, "rb")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read the audit log {path}: {error.strerror}") from None


def _lines(file: BinaryIO, *, growing: bool) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size < file.tell():  # emptied in place
        file.seek(0)
    while line := file.readline(_LINE_BYTES):
        if growing and not line.endswith(b"\n") and len(line) < _LINE_BYTES:
            file.seek(-len(line), os.SEEK_CUR)  # its end may be on the way
            return
        yield line
