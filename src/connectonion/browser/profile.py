"""A profile folder, which one process uses at a time: the daemon, or a program with a `BrowserAutomation`."""

import fcntl
import json
import os
import signal
import time
from contextlib import suppress
from typing import Any

from connectonion.core import store
from connectonion.core.errors import UserError

LOCK = "co.lock"
CLOSE_REQUEST = "co.close"  # a file that asks the daemon to close this profile's Chromium
_FIXES = {
    "daemon": "the `co browser` daemon (pid {pid}). End it with: co browser close",
    "program": "a program's BrowserAutomation (pid {pid}). Call its close(), or end it with: kill {pid}",
}
_NO_PRELOADING = 2  # Chromium's prefetches and preconnects pass no interception


class Profile:
    """The folder that keeps the logins. It is locked from construction until `release`."""

    def __init__(self, holder: str, guest_folder: str | None = None) -> None:
        given = guest_folder or os.environ.get("CO_BROWSER_PROFILE_DIR")
        self.folder = os.path.abspath(given or os.path.join(store.user_dir(), "browser_profile"))
        self._holder = holder
        store.read_json(self._cookie_file)  # logins that cannot be read would be overwritten at the end
        try:
            store.make_private_dir(self.folder)
            os.chmod(self.folder, 0o700)
            self._lock = os.open(os.path.join(self.folder, LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise UserError(f"cannot use {self.folder} as the browser profile: {error.strerror}") from None
        last = self._read_holder()
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            fix = _FIXES.get(last.get("holder", ""), _FIXES["program"]).format(pid=last.get("pid", "unknown"))
            raise UserError(
                f"the browser profile {self.folder} is in use by {fix} (or set CO_BROWSER_PROFILE_DIR to another)"
            ) from None
        self.record_chromium(last.get("chromium"))
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, CLOSE_REQUEST))

    @property
    def is_asked_to_close(self) -> bool:
        return os.path.exists(os.path.join(self.folder, CLOSE_REQUEST))

    def record_chromium(self, pid: int | None) -> None:
        self.chromium_pid = pid
        self._was_seen = self._chromium_runs()  # never without /proc, or when Chromium has its own pids
        record = {"version": 1, "holder": self._holder, "pid": os.getpid(), "chromium": pid}
        os.pwrite(self._lock, json.dumps(record).encode().ljust(200), 0)  # in place: the lock is on this very file

    def end_chromium(self, grace_seconds: float) -> None:
        """Give the last Chromium time to save its logins and go, then kill it."""
        give_up = time.monotonic() + grace_seconds
        while self._chromium_runs() and time.monotonic() < give_up:
            time.sleep(0.02)
        if self.chromium_pid and self._chromium_runs():
            with suppress(OSError):
                os.killpg(os.getpgid(self.chromium_pid), signal.SIGKILL)
        self.record_chromium(None)

    def chromium_is_gone(self) -> bool:
        """Whether the process has ended. Playwright does not report that if its own driver died."""
        return self._was_seen and not self._chromium_runs()

    def prepare(self) -> None:
        self.end_chromium(grace_seconds=5)
        path = os.path.join(self.folder, "Default", "Preferences")
        preferences: dict[str, Any] = {}
        with suppress(OSError, ValueError), open(path, "rb") as file:
            preferences = json.load(file)
        if preferences.setdefault("net", {}).get("network_prediction_options") != _NO_PRELOADING:
            preferences["net"]["network_prediction_options"] = _NO_PRELOADING
            store.write_atomic(path, json.dumps(preferences).encode())

    def keep_session_cookies(self, cookies: list[Any]) -> None:
        """Save the cookies that have no expiry. Chromium drops them when it ends, and many logins use them."""
        store.write_atomic(self._cookie_file, json.dumps({"version": 1, "cookies": cookies}).encode())

    def take_session_cookies(self) -> list[Any]:
        """Read and delete the saved cookies. If they stayed, a crash would bring back a login that has ended."""
        with suppress(UserError, OSError):
            cookies: list[Any] = store.read_json(self._cookie_file).get("cookies", [])
            os.unlink(self._cookie_file)
            return cookies
        return []

    def release(self) -> None:
        os.close(self._lock)

    @property
    def _cookie_file(self) -> str:
        return os.path.join(self.folder, "co-session-cookies.json")

    def _read_holder(self) -> dict[str, Any]:
        try:
            return dict(json.loads(os.pread(self._lock, 4096, 0)))
        except (ValueError, TypeError):
            return {}

    def _chromium_runs(self) -> bool:
        """Whether the pid is our Chromium, judged by its command line, since the pid may have been reused."""
        try:
            with open(f"/proc/{self.chromium_pid}/cmdline", "rb") as file:
                return os.fsencode(f"--user-data-dir={self.folder}") in file.read()
        except OSError:
            return False
