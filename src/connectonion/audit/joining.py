"""Make one row of a call's decision and its outcome, in memory that does not grow with the log."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from connectonion.audit.reader import Record

_OUTCOME = ("exit_code", "error_kind", "duration_ms")
_KEYS = ("time", "caller", "name", "tool", "args", "decision", "entry", "reason", *_OUTCOME)
_MORE_KEYS = ("exec_id", "via", "id", "truncated")
_WINDOW = 256  # rows held back for an earlier call that still runs
_MOST_UNFINISHED = 20_000


@dataclass(slots=True)
class _Row:
    fields: Record
    finished: bool
    queued: bool = True
    shown: bool = False


class Joiner:
    """Rows come in the order of their decisions, but a call that outlasts many later ones comes where it ended."""

    def __init__(self, *, events: bool) -> None:
        self._events = events
        self._queue: deque[_Row] = deque()
        self._unfinished: dict[str, _Row] = {}
        self._run = ""

    def rows(self, records: Iterable[Record], *, unfinished: bool) -> Iterator[Record]:
        """With `unfinished`, calls that have not ended come too, and come again from a later `rows` once they do."""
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
        run = record["id"].partition("-")[0]
        if run != self._run or len(self._unfinished) >= _MOST_UNFINISHED:
            self._run = run
            self._give_up()
        row = _Row(_fields(record), finished=record.get("decision") != "allowed")
        self._queue.append(row)
        if not row.finished:
            self._unfinished[record["id"]] = row

    def _give_up(self) -> None:
        """The calls of a host that crashed have no outcome to wait for."""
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
    return {key: record.get(key) for key in _KEYS + _MORE_KEYS}
