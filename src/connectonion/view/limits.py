"""Bound a sandbox's processes and memory: by a control group where one can be made, and by a watchdog."""

import ctypes
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from connectonion.helper.confine import libc
from connectonion.view.layout import Spec

_TICK_SECONDS, _AWAKE_SECONDS = 0.1, 60
_HOST_GROUP = "/co-host"
_PIDFD_SEND_SIGNAL = 424  # the same number on every architecture but Alpha
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def kernel_counts_processes() -> bool:
    """Whether RLIMIT_NPROC counts a sandbox's own processes. It once counted all of a user's."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (5, 14)


def _own_group() -> str:
    """The folder of the control group that counts this process."""
    with open("/proc/self/cgroup") as file:
        own = {kind: path.strip() for _, kind, path in (line.split(":", 2) for line in file)}
    return f"/sys/fs/cgroup/pids{own['pids']}" if "pids" in own else f"/sys/fs/cgroup{own.get('', '')}"


def enter_delegated_group() -> None:
    """Prepare the control group that systemd gave this host, so that `process_group` works under cgroup v2.

    There, a group passes a controller on only while it holds no process itself. So the host moves one group down.
    """
    unit = _own_group()
    with suppress(OSError), open(f"{unit}/cgroup.subtree_control", "r+") as controllers:
        os.makedirs(unit + _HOST_GROUP, exist_ok=True)
        _write(f"{unit}{_HOST_GROUP}/cgroup.procs", os.getpid())
        controllers.write("+pids")


@contextmanager
def process_group(limit: int) -> Iterator[str | None]:
    """A new control group for a sandbox, if one can be made. Root needs it, as RLIMIT_NPROC spares root."""
    parent = _own_group().removesuffix(_HOST_GROUP)
    group, is_ready = f"{parent}/co-sandbox-{os.urandom(6).hex()}", False
    with suppress(OSError):
        if os.path.exists(f"{parent}/cgroup.procs"):
            os.mkdir(group)
            _write(f"{group}/pids.max", limit)
            is_ready = True
    try:
        yield group if is_ready else None
    finally:
        with suppress(OSError):
            os.rmdir(group)


def join(group: str, pid: int) -> None:
    with suppress(OSError):  # the watchdog counts processes too
        _write(f"{group}/cgroup.procs", pid)


def _write(path: str, number: int) -> None:
    with open(path, "w") as file:
        file.write(str(number))


class _Process(NamedTuple):
    resident_bytes: int
    threads: int
    folder: str


class Watchdog:
    """Kills a sandbox's processes when together they pass a limit. `proc` is the sandbox's own /proc.

    It has a thread to itself, so that no amount of other work for the keeper can hold it up.
    """

    def __init__(self, proc: str, spec: Spec) -> None:
        self._proc, self._spec = proc, spec
        self._awake = threading.Event()
        self._sleep_at = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def wake(self) -> None:
        """Watch for a minute at least. The host asks for this before commands, since nothing else starts a process."""
        self._sleep_at = time.monotonic() + _AWAKE_SECONDS
        self._awake.set()

    def _watch(self) -> None:
        try:
            while self._awake.wait():
                self._awake.clear()
                while self._enforce() or time.monotonic() < self._sleep_at:
                    time.sleep(_TICK_SECONDS)
        finally:
            _kill(f"{self._proc}/1")

    def _enforce(self) -> bool:
        """Kill what is over a limit, and return whether anything runs besides the spawner."""
        pids = [name for name in os.listdir(self._proc) if name.isdigit() and name != "1"]
        processes = [process for pid in pids if (process := _read(f"{self._proc}/{pid}"))]
        if sum(process.threads for process in processes) > self._spec.processes:
            _kill(f"{self._proc}/1")  # all at once, as they can multiply faster than they are killed
        if sum(process.resident_bytes for process in processes) > self._spec.memory_bytes:
            shares = sorted((_proportional_bytes(process), process.folder) for process in processes)
            while sum(size for size, _ in shares) > self._spec.memory_bytes:
                _kill(shares.pop()[1])
        return bool(pids)


def _read(folder: str) -> _Process | None:
    try:
        with open(f"{folder}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
        return _Process(int(fields[21]) * _PAGE_BYTES, int(fields[17]), folder)
    except (OSError, IndexError):
        return None


def _proportional_bytes(process: _Process) -> int:
    """A process's memory, with each page that it shares divided among its users. It is slow to ask for."""
    with suppress(OSError), open(f"{process.folder}/smaps_rollup") as file:
        return sum(int(line.split()[1]) << 10 for line in file if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
    return process.resident_bytes


def _kill(folder: str) -> None:
    with suppress(OSError):
        process = os.open(folder, os.O_DIRECTORY)
        try:
            kill(process)
        finally:
            os.close(process)


def kill(process: int) -> None:
    """Kill the process whose folder in /proc is open. Some builds of Python lack `signal.pidfd_send_signal`."""
    libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, process, signal.SIGKILL, 0, 0)))
