"""Read the log, across rotations and while a host goes on writing, and join its records into one row for each call."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from connectonion.audit import layout
from connectonion.core.errors import UserError

Record = dict[str, Any]

_DECISION = f'\n{{"version":{layout.VERSION},"kind":"decision",'.encode()
_BLOCK_BYTES = 1 << 18
_LINE_BYTES = 16 << 20  # far above any record, so only damage is longer
_OUTCOME = ("exit_code", "error_kind", "duration_ms", "ended_by")
_KEYS = ("time", "caller", "name", "tool", "args", "decision", "entry", "reason", *_OUTCOME)
_MORE_KEYS = ("exec_id", "via", "id", "truncated", "call_kind", "source", "in")
_WINDOW = 256  # rows held back for an earlier call that still runs
_MOST_UNFINISHED = 20_000


class LogReader:
    """Reads records in order. It holds its files open, so that a rotation takes none away from under it."""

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
                    file.seek(start + block.index(b"\n") + 1 if start else 0)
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
        """Open the log's files that are not open yet, oldest first."""
        current = _open(layout.current_path(self._project))  # opened first, so that a rotation hides no file
        for number in layout.archive_numbers(self._project):
            if number > self._last_archive and (archive := _open(layout.archive_path(self._project, number))):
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
            case {"version": int(version)} if version > layout.VERSION:
                raise UserError(f"the audit log has format {version}, from a newer release. Upgrade connectonion-exec.")
            case (
                {"kind": "decision", "id": str(), "time": str(), "caller": str(), "tool": str(), "args": dict()}
                | {"kind": "outcome", "id": str()}
                | {"kind": "event", "time": str(), "caller": str(), "event": str(), "args": dict()}
            ):
                return dict(record)
        self.damaged_lines += 1
        return None


class _Row:
    """Not a dataclass, whose import would slow `co log` by a tenth."""

    __slots__ = ("fields", "finished", "queued", "shown")

    def __init__(self, fields: Record, finished: bool) -> None:
        self.fields, self.finished, self.queued, self.shown = fields, finished, True, False


class Joiner:
    """Joins each decision to its outcome, in memory that does not grow with the log.

    Rows come in the order of their decisions, but a call that outlasts many later ones comes where it ended.
    """

    def __init__(self, *, events: bool) -> None:
        self._events = events
        self._queue: deque[_Row] = deque()
        self._unfinished: dict[str, _Row] = {}
        self._host_run = ""  # a call's id begins with this, which changes each time that the host starts

    def rows(self, records: Iterable[Record], *, unfinished: bool) -> Iterator[Record]:
        """The rows that these records complete.

        With `unfinished`, calls that have not ended come too, and come again from a later `rows` once they do.
        """
        for record in records:
            self._take(record)
            while self._queue and (self._queue[0].finished or len(self._queue) > _WINDOW):
                yield from self._advance(unfinished=False)
        if unfinished:
            self._requeue([row for row in self._unfinished.values() if not row.shown], at_front=True)
        while self._queue:
            yield from self._advance(unfinished=unfinished)

    def _take(self, record: Record) -> None:
        if record["kind"] == "decision":
            self._start(record)
        elif record["kind"] == "event":
            if self._events:
                self._queue.append(_Row({**_fields(record), "event": record["event"]}, finished=True))
        elif row := self._unfinished.pop(record["id"], None):
            row.fields = {**row.fields, **{key: record.get(key) for key in _OUTCOME}}
            row.finished = True
            self._requeue([row])

    def _start(self, record: Record) -> None:
        host_run = record["id"].partition("-")[0]
        if host_run != self._host_run or len(self._unfinished) >= _MOST_UNFINISHED:
            self._host_run = host_run
            self._give_up()
        row = _Row(_fields(record), finished=record.get("decision") != "allowed")
        self._queue.append(row)
        if not row.finished:
            self._unfinished[record["id"]] = row

    def _give_up(self) -> None:
        """Stop waiting for outcomes. The calls of a host that crashed will have none."""
        abandoned = [row for row in self._unfinished.values() if not row.shown]
        for row in abandoned:
            row.finished = True
        self._requeue(abandoned, at_front=True)
        self._unfinished.clear()

    def _requeue(self, rows: list[_Row], *, at_front: bool = False) -> None:
        add = self._queue.appendleft if at_front else self._queue.append
        for row in reversed(rows):
            if not row.queued:
                row.queued = True
                add(row)

    def _advance(self, *, unfinished: bool) -> Iterator[Record]:
        row = self._queue.popleft()
        row.queued = False
        if row.finished or unfinished:
            row.shown = True
            yield row.fields


def _fields(record: Record) -> Record:
    return {key: record.get(key) for key in _KEYS + _MORE_KEYS} | {"masked": bool(record.get("masked"))}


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
