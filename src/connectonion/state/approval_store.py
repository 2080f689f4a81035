"""Waiting requests, one file each in `.co/approvals/`.

The host holds a lock on each, so a file left by `kill -9` is known to be stale. An answer renames the file and a
withdrawal deletes it, so of two that race exactly one happens. The file is only for display: the host runs the call
that it holds in memory.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, get_args

from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.state import running

StoredVerdict = Literal["once", "always", "rejected"]
RequestRecord = dict[str, Any]

_ID = r"[0-9a-f]{8}"


def _folder(project: str) -> str:
    return os.path.join(project, ".co", "approvals")


def clear(project: str) -> None:
    shutil.rmtree(_folder(project), ignore_errors=True)


class PendingRequest:
    """A request that the host has put on disk, and keeps locked while it waits for an answer."""

    def __init__(self, project: str, request: Mapping[str, Any]) -> None:
        store.make_private_dir(_folder(project))
        self._stem = os.path.join(_folder(project), request["id"])
        self._fd = os.open(f"{self._stem}.draft", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            with open(self._fd, "w", closefd=False) as file:
                json.dump({"version": 1, **request}, file)
            os.rename(f"{self._stem}.draft", f"{self._stem}.json")
        except BaseException:
            self.withdraw()
            raise

    @property
    def is_open(self) -> bool:
        return os.path.exists(f"{self._stem}.json")

    def withdraw(self) -> StoredVerdict | None:
        """Remove the request, and return its answer if one came first."""
        for suffix in ("draft", "json"):
            with suppress(OSError):
                os.unlink(f"{self._stem}.{suffix}")
        found: StoredVerdict | None = None
        for verdict in get_args(StoredVerdict):
            with suppress(OSError):
                os.unlink(f"{self._stem}.{verdict}")
                found = verdict
        os.close(self._fd)
        return found


def waiting(project: str) -> list[RequestRecord]:
    """The requests that wait for an answer, oldest first."""
    try:
        names = os.listdir(_folder(project))
    except FileNotFoundError:
        return []
    requests = (_read(project, name.removesuffix(".json")) for name in names if name.endswith(".json"))
    return sorted(filter(None, requests), key=lambda request: request["time"])


def to_answer(project: str, request_id: str) -> RequestRecord:
    """A waiting request, if this process may answer it."""
    request = _read(project, request_id)
    if request is None:
        raise _gone(request_id)
    if running.started_by_a_host():
        raise UserError("a command that a host runs for a caller cannot answer requests. Answer in your own shell.")
    return request


def answer(project: str, request_id: str, verdict: StoredVerdict) -> RequestRecord:
    """Answer a waiting request, and return it. Raises UserError if it has gone."""
    request = to_answer(project, request_id)
    stem = os.path.join(_folder(project), request_id)
    try:
        os.rename(f"{stem}.json", f"{stem}.{verdict}")
    except FileNotFoundError:
        raise _gone(request_id) from None
    return request


def _gone(request_id: str) -> UserError:
    return UserError(f"no request {request_id[:80]!r} is waiting: it expired, or was withdrawn. See: co approvals")


def _read(project: str, request_id: str) -> RequestRecord | None:
    """A request, or None if it is missing or its host has died."""
    if not re.fullmatch(_ID, request_id):
        return None
    path = os.path.join(_folder(project), f"{request_id}.json")
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:  # its host is alive
        request = store.read_json(path)
        return request if "id" in request else None
    except FileNotFoundError:
        pass
    return None
