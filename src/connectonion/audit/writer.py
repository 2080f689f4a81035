"""Append to the log: one `stat` and one `write` a record, which survives `kill -9` without an `fsync`."""

import errno
import itertools
import json
import os
import stat
import threading
import time
from contextlib import suppress
from functools import lru_cache

from connectonion.audit import files
from connectonion.audit.bounds import bounded
from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from connectonion.state import store

_LABEL_CHARS = 1024
# Escapes all but printable ASCII, so no text can end its line or reach a terminal as a control character.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AuditLog:
    def __init__(self, project: str, *, file_bytes: int = 32 << 20, archives: int = 9) -> None:
        self._project = project
        self._path = files.current_path(project)
        self._file_bytes = file_bytes
        self._archives = archives
        self._run = os.urandom(4).hex()  # lets a reader see that the calls of an earlier host will never end
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._fd = -1
        self._opened: tuple[int, ...] = ()
        self._known_size = 0  # at which the file is known to end with a whole line
        try:
            self._open()
        except OSError as error:
            raise self._unwritable(error) from None

    def decision(self, call: Call, *, allowed: bool, entry: str | None = None, reason: str | None = None) -> str:
        """Record a verdict and return its id. If this raises `UserError`, the call must not run."""
        call_id = f"{self._run}-{next(self._numbers)}"
        args, truncated = bounded(call.args)
        record = {
            "version": files.VERSION,
            "kind": "decision",
            "id": call_id,
            "time": _now(),
            "caller": call.caller.address,
            "name": call.caller.name,
            "tool": call.tool[:_LABEL_CHARS],
            "args": args,
            "truncated": truncated or max(len(call.tool), len(call.exec_id)) > _LABEL_CHARS,
            "decision": "allowed" if allowed else "blocked",
            "entry": entry and entry[:_LABEL_CHARS],
            "reason": reason and reason[:_LABEL_CHARS],
            "exec_id": call.exec_id[:_LABEL_CHARS],
            "via": call.via,
        }
        self._append(_encode(record))
        return call_id

    def outcome(self, id: str, *, exit_code: int | None, error_kind: str | None, duration_ms: int) -> None:
        """Record how a call ended. It has run already, so a failure is left for the next decision to meet."""
        # Spelt out, because no field is a caller's text and the encoder would cost more than the write.
        code, kind = "null" if exit_code is None else exit_code, f'"{error_kind}"' if error_kind else "null"
        fields = f'"id":"{id}","exit_code":{code},"error_kind":{kind},"duration_ms":{duration_ms}'
        with suppress(UserError):
            self._append(f'{{"version":{files.VERSION},"kind":"outcome",{fields}}}')

    def event(self, kind: str, caller: str, /, **fields: object) -> None:
        """Record something other than a call, such as an onboarding. Never raises."""
        with suppress(UserError):
            self._append(_event(kind, caller, fields))

    def close(self) -> None:
        with self._lock:
            self._release()

    def _append(self, line: str) -> None:
        with self._lock:
            try:
                self._prepare()
                self._write(line)
            except OSError as error:
                raise self._unwritable(error) from None

    def _prepare(self) -> None:
        """An open file takes writes even after it was deleted or made read-only, so look at the path each time."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            status = None
        before, size_before = self._opened, self._known_size
        if status is None or _identity(status) != before:
            status = self._open()
        if before and (before[:2] != self._opened[:2] or status.st_size < size_before):
            self._mend_tail(status.st_size)
            self._write(_event("log_replaced", "", {}))
            return
        if status.st_size >= self._file_bytes:
            status = self._rotate()
        if status.st_size != self._known_size:
            self._mend_tail(status.st_size)

    def _open(self) -> os.stat_result:
        ignore = os.path.join(os.path.dirname(self._path), ".gitignore")
        if not os.path.exists(ignore):
            store.write_atomic(ignore, b"*\n", replace=False)
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or not status.st_mode & stat.S_IWUSR:  # root could write it regardless
            os.close(fd)
            raise OSError(errno.EACCES, "it is not a writable file")
        self._release()
        self._fd, self._opened, self._known_size = fd, _identity(status), 0
        return status

    def _release(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._opened = -1, ()

    def _rotate(self) -> os.stat_result:
        numbers = files.archive_numbers(self._project)
        numbers.append(max(numbers, default=0) + 1)
        os.rename(self._path, files.archive_path(self._project, numbers[-1]))
        self._release()
        for number in numbers[: -self._archives]:
            with suppress(OSError):
                os.unlink(files.archive_path(self._project, number))
        return self._open()

    def _mend_tail(self, size: int) -> None:
        """End a line that a crash or a full disk tore, or it would take the next record with it."""
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            size += os.write(self._fd, b"\n")
        self._known_size = size

    def _write(self, line: str) -> None:
        data = f"{line}\n".encode()
        if os.write(self._fd, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._known_size += len(data)

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"cannot write the audit log {self._path}: {error.strerror}. No call runs until it is mended.")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_dev, status.st_ino, status.st_mode, status.st_uid)


def _event(kind: str, caller: str, fields: dict[str, object]) -> str:
    args, truncated = bounded(fields)
    head = {"version": files.VERSION, "kind": "event", "time": _now(), "event": kind}
    return _encode({**head, "caller": caller[:_LABEL_CHARS], "args": args, "truncated": truncated})


def _now() -> str:
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_utc(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _utc(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
