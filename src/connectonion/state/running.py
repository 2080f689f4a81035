"""The hosts that run for this user on this machine, one record each in `~/.co/hosts/`.

A host holds a lock for as long as it lives, so a record left by `kill -9` is known to be stale.
"""

import fcntl
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from connectonion import address as addresses
from connectonion.core import store
from connectonion.core.errors import UserError

_LOOK_SECONDS = 0.2  # `_is_locked` holds a lock for an instant, which must not stop a host from starting
_RLIMIT_LOCKS = 10  # Linux keeps this limit for each process, and has not applied it since 2.4


class RunningHost(NamedTuple):
    """What a running host tells this user's other programs about itself."""

    pid: int
    url: str  # for this machine
    endpoints: list[str]  # for other machines
    relay: str | None
    trust: str
    sandbox: str
    name: str | None = None
    sandbox_limits: Sequence[str] = ()  # the names of those that are enforced
    sandbox_problem: str | None = None  # why sandboxed entries are refused, and the fix
    support: Sequence[Any] = ()  # the fields of the `Support` that its probe found
    tools: list[str] | None = None  # the owner's own
    code: Sequence[Sequence[str]] = ()  # each path that it runs code from, with the reason why no caller may write it


def _path(address: str, suffix: str) -> str:
    return os.path.join(store.user_dir(), "hosts", address + suffix)


def sandbox_ports_path(project: str) -> str:
    """The socket at which a project's host connects a guest's browser to that guest's sandbox."""
    from hashlib import sha256  # here, since a cold `co call` loads this module

    return _path(sha256(os.fsencode(os.path.realpath(project))).hexdigest()[:32], ".sock")


def record_path(address: str) -> str:
    return _path(address, ".json")


def serving(project: str) -> RunningHost | None:
    """The host that runs with this project's key."""
    keys = addresses.load(os.path.join(project, ".co"))
    return find(keys["address"]) if keys else None


def find(address: str) -> RunningHost | None:
    if not _is_locked(_path(address, ".lock")):
        return None
    try:
        record = store.read_json(record_path(address))
        return RunningHost(**{field: record[field] for field in RunningHost._fields if field in record})
    except (UserError, TypeError):
        return None


@contextmanager
def claimed(project: str, address: str) -> Iterator[None]:
    """Be the project's only host. This lock is in the project, so it also stops a host under another HOME."""
    _refuse_second(address)
    with open(_claim_path(project), "ab") as lock:
        if not store.try_lock(lock.fileno(), _LOOK_SECONDS):
            raise UserError("this project's host already runs, under another user or HOME. Stop it first.")
        yield


def is_claimed(project: str) -> bool:
    return _is_locked(_claim_path(project))


def _claim_path(project: str) -> str:
    return os.path.join(project, ".co", ".host.lock")


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _refuse_second(address: str) -> None:
    if other := find(address):
        raise UserError(f"this project's host already runs (pid {other.pid}, {other.url}). Stop it first.")


@contextmanager
def registered(address: str, host: RunningHost) -> Iterator[None]:
    store.make_private_dir(os.path.dirname(_path(address, ".lock")))
    with open(_path(address, ".lock"), "wb") as lock:
        if not store.try_lock(lock.fileno(), _LOOK_SECONDS):
            _refuse_second(address)
            raise UserError("this project's host is already starting. Stop it first.")
        store.write_atomic(record_path(address), json.dumps({"version": 1, **host._asdict()}).encode())
        try:
            yield
        finally:
            with suppress(OSError):
                os.unlink(record_path(address))


def mark_as_started_by_a_host(pid: int) -> None:
    """Mark a process, and all that it will start, for `started_by_a_host`."""
    import resource

    if sys.platform == "linux":
        resource.prlimit(pid, _RLIMIT_LOCKS, (0, 0))


def started_by_a_host() -> bool:
    """Whether this process descends from a command that a host ran, and so acts for a caller. False but on Linux.

    The mark is a hard limit of zero. Every child inherits it, whatever becomes of its parent, session or environment,
    and only root can raise it.
    """
    import resource

    return sys.platform == "linux" and resource.getrlimit(_RLIMIT_LOCKS)[1] == 0
