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
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from connectonion.core import store
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.core.text import utc_time_ms

VERSION = 1

# How much of a call is kept, so that any record can be read back.
_ARGUMENT_CHARS = 128 << 10  # for the command, and as much again for the other arguments together
_LABEL_CHARS = 1024
_ARGUMENTS = 256
_DEPTH = 16
_ITEM_COST = 16  # charged for each value, so that a million empty strings count too

# What one caller's refusals may add to the log. Past half of the burst, each is cut down to `_SHORT_CHARS`.
_REFUSAL_BURST_BYTES = 8 << 20
_REFUSAL_BYTES_A_SECOND = 16
_SHORT_CHARS = 200

# Escapes all but printable ASCII, so no text can end its line or reach a terminal as a control character.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AuditLog:
    """A project's log, which any thread may write to. It rotates at `file_bytes`, and keeps `archives` full files."""

    def __init__(self, project: str, *, file_bytes: float = 32 << 20, archives: int = 9) -> None:
        self._project = project
        self._path = current_path(project)
        self._file_bytes = file_bytes
        self._archives = archives
        self._run = os.urandom(4).hex()  # lets a reader see that the calls of an earlier host will never end
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._budgets: defaultdict[str, _RefusalBudget] = defaultdict(_RefusalBudget)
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
        if allowed:
            self._append(_decision(call_id, call, "allowed", entry, reason, _ARGUMENT_CHARS))
            return call_id
        who = "" if call.caller.is_stranger else call.caller.address  # new keys are free, so strangers count as one
        budget = self._budgets[who]
        if chars := budget.chars():
            self._report_omitted(who, budget)
            self._append(budget.charge(_decision(call_id, call, "blocked", entry, reason, chars)))
        else:
            budget.omitted += 1
            if budget.omitted == 1:
                self._append(budget.charge(_event("refusals_limited", who, {})))
        return call_id

    def outcome(
        self, id: str, *, exit_code: int | None, error_kind: str | None, duration_ms: int, ended_by: str | None = None
    ) -> None:
        """Record how a call ended. Never raises: the call has run, and the next decision will report the fault."""
        # Formatted by hand, because no field is a caller's text and the encoder would cost more than the write.
        code, kind = "null" if exit_code is None else exit_code, f'"{error_kind}"' if error_kind else "null"
        fields = f'"id":"{id}","exit_code":{code},"error_kind":{kind},"duration_ms":{duration_ms}'
        if ended_by:
            fields += f',"ended_by":"{ended_by}"'
        try:
            self._append(f'{{"version":{VERSION},"kind":"outcome",{fields}}}')
        except UserError:
            return

    def event(self, kind: str, caller: Caller | str, /, **fields: object) -> None:
        """Record something other than a call, such as an onboarding. Never raises.

        One that carries a call's `args`, as a request for approval does, is cut down like that caller's refusals.
        """
        with suppress(UserError):
            if "args" in fields:
                budget = self._budgets[caller if isinstance(caller, str) else caller.address]
                self._append(budget.charge(_event(kind, caller, fields, budget.chars() or _SHORT_CHARS)))
            else:
                self._append(_event(kind, caller, fields))

    def close(self) -> None:
        with suppress(UserError):
            for who, budget in self._budgets.items():
                self._report_omitted(who, budget)
        with self._lock:
            self._release()

    def _report_omitted(self, who: str, budget: "_RefusalBudget") -> None:
        if count := budget.omitted:
            budget.omitted = 0
            self._append(budget.charge(_event("refusals_omitted", who, {"count": count})))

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
        make_folder(self._project)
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


class _RefusalBudget:
    """A token bucket of the bytes that one caller's refusals may take, so that they push no other record out."""

    def __init__(self) -> None:
        self.omitted = 0  # refusals that were only counted, since the last one that was written
        self._bytes: float = _REFUSAL_BURST_BYTES
        self._filled_at = time.monotonic()

    def chars(self) -> int:
        """How much of the next refused call's arguments to keep. 0 means that it is only counted."""
        now = time.monotonic()
        self._bytes = min(self._bytes + (now - self._filled_at) * _REFUSAL_BYTES_A_SECOND, _REFUSAL_BURST_BYTES)
        self._filled_at = now
        if self._bytes > _REFUSAL_BURST_BYTES / 2:
            return _ARGUMENT_CHARS
        return _SHORT_CHARS if self._bytes > 0 else 0

    def charge(self, line: str) -> str:
        self._bytes -= len(line)
        return line


def make_folder(project: str) -> None:
    """Make the log's folder, but never `.co/` or the project: those were moved or deleted on purpose."""
    folder = os.path.dirname(current_path(project))
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if not os.path.exists(ignore := os.path.join(folder, ".gitignore")):
        store.write_atomic(ignore, b"*\n", replace=False)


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


def bounded(args: Mapping[str, Any], chars: int = _ARGUMENT_CHARS) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether any was cut. Each has its own allowance, so padding one cannot hide another."""
    kept: dict[str, Any] = {}
    cut = len(args) > _ARGUMENTS
    share = chars // (min(len(args), _ARGUMENTS) or 1)
    names = list(itertools.islice(args, _ARGUMENTS))
    if cut and "command" in args:
        names.append("command")
    for name in names:
        value, room = args[name], chars if name == "command" else share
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


def _decision(call_id: str, call: Call, decision: str, entry: str | None, reason: str | None, chars: int) -> str:
    (args, truncated), label = bounded(call.args, chars), min(chars, _LABEL_CHARS)
    record = {
        "version": VERSION,
        "kind": "decision",
        "id": call_id,
        "time": utc_time_ms(time.time_ns()),
        "caller": call.caller.address,
        "name": call.caller.name,
        "tool": call.tool[:label],
        "args": args,
        "truncated": truncated or max(len(call.tool), len(call.exec_id)) > label,
        "decision": decision,
        "entry": entry and entry[:label],
        "reason": reason and reason[:label],
        "exec_id": call.exec_id[:label],
        "via": call.via,
    }
    if call.kind:
        record["call_kind"] = call.kind
    return _encode(record)


def _event(kind: str, caller: Caller | str, fields: dict[str, object], chars: int = _ARGUMENT_CHARS) -> str:
    args, truncated = bounded(fields, chars)
    address, name = (caller[:_LABEL_CHARS], None) if isinstance(caller, str) else (caller.address, caller.name)
    head = {"version": VERSION, "kind": "event", "time": utc_time_ms(time.time_ns()), "event": kind}
    return _encode({**head, "caller": address, "name": name, "args": args, "truncated": truncated})
