"""Read a file that another program may be saving. Half of host.yaml can be valid, and lack its deny entries."""

import fcntl
import os
import signal
import stat
import sys
import time

from connectonion.core.errors import UserError

_MAX_BYTES = 16 << 20
_QUIET_SECONDS = 0.05
_POLL_SECONDS = 0.005


class Unreadable(UserError):
    """May pass with no mark on the file's times, as when the host was out of descriptors."""


class BeingWritten(Unreadable):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is still being written. Finish saving it, then try again.")


def read_whole(path: str, *, patience: float = 0, quiet: float = 0) -> bytes | None:
    """The bytes, once nobody is writing them and they are `quiet` seconds old. None if there is no such file."""
    deadline = time.monotonic() + patience
    while True:
        try:
            data = _read_if_whole(path, quiet)
        except FileNotFoundError:
            if os.path.islink(path):
                raise UserError(f"{path} is a link to nothing. Restore its target, or remove the link.") from None
            return None
        except OSError as error:
            raise Unreadable(f"cannot read {path}: {error.strerror}") from None
        if data is not None:
            return data
        if time.monotonic() >= deadline:
            raise BeingWritten(path)
        time.sleep(_POLL_SECONDS)


def _read_if_whole(path: str, quiet: float) -> bytes | None:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        before = os.fstat(file.fileno())
        if not stat.S_ISREG(before.st_mode) or before.st_size > _MAX_BYTES:
            raise UserError(f"{path} is not a regular file of under 16 MiB. Replace it with one.")
        try:
            leased = _set_lease(file.fileno(), fcntl.F_RDLCK)
        except BlockingIOError:
            return None
        data = file.read()
        if leased:
            _set_lease(file.fileno(), fcntl.F_UNLCK)  # closing is not enough, if another thread has just forked
        else:
            quiet = max(quiet, _QUIET_SECONDS)
        after = os.fstat(file.fileno())
    is_steady = after.st_ctime_ns == before.st_ctime_ns
    return data if is_steady and abs(time.time() - after.st_ctime) >= quiet else None


def _set_lease(fd: int, lease: int) -> bool:
    """Linux grants a read lease only while no process has the file open for writing. False where it cannot tell."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a writer's arrival would send SIGIO, which kills
        fcntl.fcntl(fd, fcntl.F_SETLEASE, lease)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
