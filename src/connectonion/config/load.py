"""host.yaml on disk: make it, read it whole, and follow it under a running host.

Half of the file can be valid YAML that lacks its deny entries, so a file that is being saved is never used.
"""

import fcntl
import json
import os
import shlex
import signal
import stat
import sys
import time
from contextlib import suppress

from connectonion.config.parse import parse_settings
from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.errors import UserError

TEMPLATE = """\
# This host's settings. The whitelist applies to the next call, with no restart.
version: 1

# Who gets in: open, careful or strict.
trust: careful
port: 8000
# relay_url: wss://relay.example.com
# model: claude-sonnet-5-6

# Paths that stay on the host, beyond .co/, .env, private keys and their like; and those that only look like secrets.
# secrets: [config/credentials.json]
# public: [certs/localhost.key]

# Variables that the commands of your own entries get from the host's environment.
# pass_env: [KUBECONFIG]

# Drop the shipped list of read-only commands, and keep only the entries below.
# defaults: false

# What callers with no role may write, through the file tools, `co cp` and sandboxed commands.
# write: [uploads]

# Roles of your own, beside reader, coder and operator. Give one with: co trust invite --role NAME
# roles: {support: {extends: reader, read: [., /var/log/app]}}

# What runs with no human in the loop. `co allow` and `co deny` edit this, and `co check` tries it.
permissions:
  # "Bash(git fetch)": {allowed: true, reason: exactly these words}
  # "Bash(kubectl get *)": {allowed: true, reason: these words and any more}
  # "extract_data": {allowed: true, reason: a Python tool}
  # "Bash(ps *)": {allowed: false, reason: switch a shipped entry off}
"""

MAX_BYTES = 16 << 20
_QUIET_SECONDS = 0.05  # how old a file must be, where the system cannot tell whether it is being written
_POLL_SECONDS = 0.005
# These two waits stall the host's loop, so they are short, and happen only just after the file has changed.
_SAVE_SECONDS = 0.1  # for a writer to close the file
_CUT_SECONDS = 0.3  # for the rest of a file that has lost its last lines


def init_project(folder: str) -> bool:
    """Write the template as host.yaml, unless there is one. Returns whether it did."""
    path = settings_path(folder)
    if os.path.realpath(os.path.dirname(path)) == os.path.realpath(store.user_dir()):
        raise UserError("~/.co is your own folder, so your home cannot be a project. Run this in another folder.")
    return not os.path.lexists(path) and store.write_atomic(path, TEMPLATE.encode(), 0o644, replace=False)


def check_not_lost(project: str, *, has_callers: bool = False) -> None:
    """Raises UserError if host.yaml has gone, or turned empty. The defaults would lift its restrictions."""
    path, copy = settings_path(project), last_good_path(project)
    data = read_whole(path, timeout=1)
    if data and _text(data).strip():
        return
    last_good = read_whole(copy, timeout=1)
    if data is None:
        lost, afresh = "has gone", "To start from the defaults on purpose, run: co init"
    elif last_good and _has_settings(_text(last_good)):
        lost, afresh = "has turned empty", "For the defaults, write `permissions:` in it."
    else:
        return
    if last_good is not None:
        raise UserError(f"{path} {lost}. Restore it with:\n  {shlex.join(['cp', copy, path])}\n{afresh}")
    if has_callers:
        restore = shlex.join(["git", "-C", project, "checkout", "--", ".co/host.yaml"])
        raise UserError(
            f"{path} {lost}, and this host has callers. Restore it from a backup, or with:\n  {restore}\n{afresh}"
        )


def settings_path(project: str) -> str:
    return os.path.join(project, ".co", "host.yaml")


def last_good_path(project: str) -> str:
    return os.path.join(project, ".co", "host.last-good.yaml")


def save_last_good(project: str, data: bytes) -> None:
    """Keep a copy of a valid file, from which `co policy apply` can repair a broken one."""
    path = last_good_path(project)
    with suppress(UserError):  # a read-only or full disk must not stop a host
        if os.path.isdir(os.path.dirname(path)) and read_whole(path, timeout=1) != data:
            store.write_atomic(path, data, 0o644)


def load_settings(project: str) -> Settings:
    path = settings_path(project)
    if not (data := read_whole(path, timeout=1)):
        check_not_lost(project)
    return parse_settings(data or b"", path)


class Unreadable(UserError):
    """The file cannot be read just now. Never cached, since the cause may pass without the file changing."""


def read_whole(path: str, *, timeout: float = 0, quiet: float = 0) -> bytes | None:
    """The bytes, once nobody is writing them and they are `quiet` seconds old. None if there is no such file."""
    deadline = time.monotonic() + timeout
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
            raise Unreadable(f"{path} is still being written. Finish saving it, then try again.")
        time.sleep(_POLL_SECONDS)


def _read_if_whole(path: str, quiet: float) -> bytes | None:
    """The bytes, or None if the file is being written or is newer than `quiet` seconds."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        before = os.fstat(file.fileno())
        if not stat.S_ISREG(before.st_mode) or before.st_size > MAX_BYTES:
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
    """Take or release a lease, and return whether this system has leases for the file.

    Linux grants a read lease only while no process has the file open for writing. Raises BlockingIOError if one has.
    """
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


class LiveSettings:
    """The settings of a running host. An edit applies to the next call, and a half-written file is never used."""

    def __init__(self, project: str) -> None:
        self._project, self._path = project, settings_path(project)
        self._data = read_whole(self._path, timeout=1)
        self._settings = parse_settings(self._data or b"", self._path)
        if self._data:
            save_last_good(project, self._data)
        self._timeout = _SAVE_SECONDS
        self._watched = store.Watched([self._path], self._reload)

    def get(self) -> Settings:
        """The same object until the file's content changes. Raises UserError while it is broken."""
        settings = self._watched.get()
        if isinstance(settings, str):
            raise UserError(settings)
        return settings

    def _reload(self) -> Settings | str:
        """The settings, or what is wrong with them: returned and not raised, so that a broken file is parsed once."""
        timeout, self._timeout = self._timeout, 0  # a writer that never finishes is waited for only once
        try:
            data = read_whole(self._path, timeout=timeout)
            if data and self._is_cut(data):
                # Wait, to learn whether the last lines were deleted or are yet to be written.
                data = read_whole(self._path, timeout=_CUT_SECONDS + timeout, quiet=_CUT_SECONDS)
            self._timeout = _SAVE_SECONDS
            if data != self._data:
                self._check_whole(data)
                self._settings, self._data = parse_settings(data or b"", self._path), data
                save_last_good(self._project, data or b"")
        except Unreadable:
            raise
        except UserError as error:
            return str(error)
        return self._settings

    def _is_cut(self, data: bytes) -> bool:
        """Whether this is the previous file without its end."""
        return self._data is not None and self._data != data and self._data.startswith(data)

    def _check_whole(self, data: bytes | None) -> None:
        """Raises UserError for a file that has vanished, turned empty or been cut in the middle of a line."""
        if data is None:
            raise UserError(f"{self._path} has vanished. Put it back, or make a new one with `co init`.")
        text, before = _text(data), _text(self._data or b"")
        if not text.strip() and before.strip():
            raise UserError(f"{self._path} has turned empty. Save it again; for the defaults, write `permissions:`.")
        if not self._is_cut(data) or not text.strip():
            return
        lost_text = before[len(text) :].partition("\n")[0].partition(" #")[0].strip()
        if (lost_text and not text.endswith("\n")) or (_has_settings(before) and not _has_settings(text)):
            line = text.count("\n") + 1
            raise UserError(
                f"{self._path}, line {line}: the file stops short, as if half-written. "
                "Save it again; if it is whole, add a line with a comment at its end."
            )


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _has_settings(text: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in text.split("\n"))
