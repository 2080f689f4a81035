"""Start the daemon, and end one that does not answer.

A daemon holds the lock beside its socket for as long as it lives. Whoever takes that lock may clear what is stale,
listen, and hand the socket and the lock to a new daemon; the rest connect at once and wait for it to greet them.
"""

import fcntl
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

from connectonion.browser import protocol
from connectonion.browser.profile import Profile
from connectonion.core import store
from connectonion.core.errors import UserError, missing_extra

_PATH_SETTINGS = ("CO_BROWSER_PROFILE_DIR", "CO_BROWSER_PATH")
_SECRET_ENDINGS = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_LOG_BYTES = 5 << 20


def start(path: str) -> None:
    """Start a daemon unless one holds the lock, as one that is starting or ending does."""
    if find_spec("playwright") is None:
        raise missing_extra("browser", "co browser")
    store.make_private_dir(os.path.dirname(path))
    with open(_open_lock(path), "rb") as lock:
        if not _take(lock.fileno()):
            return
        os.ftruncate(lock.fileno(), 0)
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode) and os.path.getsize(path) and "CO_BROWSER_SOCK" in os.environ:
                raise UserError(f"{path} is a file, not a socket. Set CO_BROWSER_SOCK to another path.")
            os.unlink(path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            os.chmod(path, 0o600)  # before anyone can connect
            listener.listen(1024)
            _spawn(listener.fileno(), lock.fileno())


def stop(path: str, *signals: signal.Signals) -> bool:
    """Send each signal in turn until the daemon is gone. False if it is not."""
    for number in signals:
        pid = _holder(path)
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        if wait_until_gone(path, 3):
            return True
    return False


def stop_if_in_this_cgroup() -> None:
    """End the daemon cleanly if this systemd service started it. One that the user started runs on."""
    path = protocol.socket_path()
    with open(f"/proc/{_holder(path)}/cgroup") as theirs, open("/proc/self/cgroup") as ours:
        # In a unit with `Delegate=`, the host and this process are each in a group below the unit's.
        if len({re.sub(r"(?m)/(co-host|\.control)$", "", file.read()) for file in (theirs, ours)}) == 1:
            stop(path, signal.SIGTERM, signal.SIGTERM)


def end_orphan() -> None:
    """Wait for the Chromium of a killed daemon to end, and kill it if it does not."""
    with suppress(UserError):
        profile = Profile("daemon")
        profile.end_chromium(grace_seconds=3)
        profile.release()


def wait_until_gone(path: str, seconds: float) -> bool:
    give_up = time.monotonic() + seconds
    while _holder(path) is not None:
        if time.monotonic() > give_up:
            return False
        time.sleep(0.02)
    return True


def _holder(path: str) -> int | None:
    """The pid of the daemon that lives, or 0 if it has not written that yet."""
    with open(_open_lock(path), "rb") as lock:
        return None if _take(lock.fileno()) else int(lock.read().strip() or 0)


def _open_lock(path: str) -> int:
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(lock).st_uid != os.getuid():
        os.close(lock)
        raise UserError(f"{path}.lock is another user's. Set CO_BROWSER_SOCK to a path in a private folder.")
    return lock


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _spawn(listener: int, lock: int) -> None:
    """Start the daemon through a shell that exits at once, so that it outlives the caller and its process group."""
    env = {name: value for name, value in os.environ.items() if not name.endswith(_SECRET_ENDINGS)}
    for name in _PATH_SETTINGS:
        if env.get(name) and (name != "CO_BROWSER_PATH" or "/" in env[name]):
            env[name] = os.path.abspath(os.path.expanduser(env[name]))
    log_path = protocol.log_path()
    store.make_private_dir(os.path.dirname(log_path))
    with open(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        if log.tell() > _LOG_BYTES:
            log.truncate(0)
        daemon = [sys.executable, "-P", "-m", "connectonion.browser.daemon", str(listener), str(lock)]
        shell = subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *daemon],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env=env,
            pass_fds=(listener, lock),
            start_new_session=True,
            check=True,
        )
    os.pwrite(lock, shell.stdout, 0)
