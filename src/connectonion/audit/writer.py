"""Append to the log. A record costs one `stat` and one `write`, and survives `kill -9` without an `fsync`.

`audit.jsonl` is the file being written. `audit.N.jsonl` are full ones, and the highest N is the newest.
"""

import errno
import itertools
import json
import math
import os
import re
import stat
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from connectonion.state import store

VERSION = 1

# How much of a call is kept, so that any record can be read back.
_COMMAND_CHARS = 128 << 10
_OTHER_CHARS = 128 << 10  # shared by the other arguments
_LABEL_CHARS = 1024
_ARGUMENTS = 256
_DEPTH = 16
_ITEM_COST = 16  # charged for each value, so that a million empty strings count too

# Escapes all but printable ASCII, so no text can end its line or reach a terminal as a control character.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AuditLog:
    """A project's log, which any thread may write to. It rotates at `file_bytes`, and keeps `archives` full files."""

    def __init__(self, project: str, *, file_bytes: int = 32 << 20, archives: int = 9) -> None:
        self._project = project
        self._path = current_path(project)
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
            "version": VERSION,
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
        """Record how a call ended. Never raises: the call has run, and the next decision will report the fault."""
        # Formatted by hand, because no field is a caller's text and the encoder would cost more than the write.
        code, kind = "null" if exit_code is None else exit_code, f'"{error_kind}"' if error_kind else "null"
        fields = f'"id":"{id}","exit_code":{code},"error_kind":{kind},"duration_ms":{duration_ms}'
        with suppress(UserError):
            self._append(f'{{"version":{VERSION},"kind":"outcome",{fields}}}')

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
        """Reopen or rotate the file if need be. An open file takes writes even after it was deleted, so `stat` it."""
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
        numbers = archive_numbers(self._project)
        numbers.append(max(numbers, default=0) + 1)
        os.rename(self._path, archive_path(self._project, numbers[-1]))
        self._release()
        for number in numbers[: -self._archives]:
            with suppress(OSError):
                os.unlink(archive_path(self._project, number))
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


def current_path(project: str) -> str:
    return os.path.join(project, ".co", "audit", "audit.jsonl")


def archive_path(project: str, number: int) -> str:
    return os.path.join(project, ".co", "audit", f"audit.{number}.jsonl")


def archive_numbers(project: str) -> list[int]:
    try:
        names = os.listdir(os.path.dirname(current_path(project)))
    except FileNotFoundError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"audit\.([1-9][0-9]*)\.jsonl", name)))


def bounded(args: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether any was cut. Each has its own allowance, so padding one cannot hide another."""
    kept: dict[str, Any] = {}
    cut = len(args) > _ARGUMENTS
    share = _OTHER_CHARS // (min(len(args), _ARGUMENTS) or 1)
    names = list(itertools.islice(args, _ARGUMENTS))
    if cut and "command" in args:
        names.append("command")
    for name in names:
        value, room = args[name], _COMMAND_CHARS if name == "command" else share
        if type(value) is str and len(value) <= room and len(name) <= share:
            kept[name] = value
        else:
            allowance = _Allowance(room)
            kept[name[:share]] = allowance.copy(value, _DEPTH)
            cut = cut or allowance.exceeded or len(name) > share
    return kept, cut


class _Allowance:
    """Copies a value as plain JSON, until it has used up its room in characters."""

    def __init__(self, room: int) -> None:
        self._room = room
        self.exceeded = False

    def copy(self, value: object, depth: int) -> object:
        self._room -= _ITEM_COST
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int):
            self._room -= value.bit_length() // 3
            return value if value.bit_length() <= 1024 else self._cut()
        if not isinstance(value, Mapping | list | tuple):
            return self._text(str(value))
        if not depth:
            return self._cut()
        if isinstance(value, Mapping):
            members = {}
            for key, member in value.items():
                if self._spent():
                    break
                members[self._text(str(key))] = self.copy(member, depth - 1)
            return members
        items = []
        for item in value:
            if self._spent():
                break
            items.append(self.copy(item, depth - 1))
        return items

    def _text(self, text: str) -> str:
        room = max(self._room, 0)
        self._room -= len(text)
        return text if len(text) <= room else text[:room] + self._cut()

    def _spent(self) -> bool:
        if self._room <= 0:
            self.exceeded = True
        return self._room <= 0

    def _cut(self) -> str:
        self.exceeded = True
        return "..."


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_dev, status.st_ino, status.st_mode, status.st_uid)


def _event(kind: str, caller: str, fields: dict[str, object]) -> str:
    args, truncated = bounded(fields)
    head = {"version": VERSION, "kind": "event", "time": _now(), "event": kind}
    return _encode({**head, "caller": caller[:_LABEL_CHARS], "args": args, "truncated": truncated})


def _now() -> str:
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_utc(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _utc(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
