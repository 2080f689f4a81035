"""Watch a sandbox's processes, memory and disk, and kill what passes a limit that the kernel does not enforce."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from connectonion.core.disk import floor_bytes
from connectonion.helper.confine import libc
from connectonion.view.layout import Spec

_TICK_SECONDS, _AWAKE_SECONDS = 0.1, 60
_FILLING_TICK_SECONDS = 0.02
_MOST_BYTES_PAST_FLOOR = 16 << 20  # enough to clean up with
_PIDFD_SEND_SIGNAL = 424  # the same number on every architecture but Alpha
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def count_threads(proc: str) -> int:
    """The number of threads in a sandbox, given its own /proc. Each counts against the limit on processes."""
    return sum(process.threads for process in _processes(proc))


class _Process(NamedTuple):
    resident_bytes: int
    threads: int
    folder: str


class Watchdog:
    """Kills a sandbox's processes when together they pass a limit. `proc` is the sandbox's own /proc.

    It has a thread to itself, so that no amount of other work for the keeper can hold it up.
    """

    def __init__(self, proc: str, spec: Spec) -> None:
        self._proc, self.spec = proc, spec
        self.tell: Callable[[str], None] = lambda _: None  # hears why the sandbox is being ended
        self._disks = _Disks(proc)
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
                self._disks = _Disks(self._proc)  # start afresh: the sandbox ran nothing while this slept
                while self._enforce() or time.monotonic() < self._sleep_at:
                    time.sleep(_FILLING_TICK_SECONDS if self._disks.are_filling else _TICK_SECONDS)
        finally:
            _kill(f"{self._proc}/1")

    def _enforce(self) -> bool:
        """Kill what is over a limit, and return whether anything runs besides the spawner."""
        spec, processes = self.spec, _processes(self._proc)
        if sum(process.threads for process in processes) > spec.processes:
            # All at once, as they can multiply faster than they are killed.
            self._end(f"it passed its limit of {spec.processes} processes and threads (limits: sandbox_processes)")
        if self._disks.is_to_blame(spec, processes):
            self._end("it went on filling the host's disk (limits: disk_free_bytes). Delete some of its files")
        if sum(process.resident_bytes for process in processes) > spec.memory_bytes:
            shares = sorted((_proportional_bytes(process), process.folder) for process in processes)
            while sum(size for size, _ in shares) > spec.memory_bytes:
                _kill(shares.pop()[1])
        return bool(processes)

    def _end(self, reason: str) -> None:
        tell, self.tell = self.tell, lambda _: None
        tell(reason)
        _kill(f"{self._proc}/1")


class _Disks:
    """Tells whether a sandbox goes on filling a disk that has less free than `disk_free_bytes`, its floor.

    The kernel does not say who used a disk's space. So a drop in free space counts against a sandbox only up to the
    number of bytes that it wrote meanwhile.
    """

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._spec: Spec | None = None
        self._folders: dict[int, str] = {}  # one on each disk that it can write
        self._free: dict[str, int] = {}
        self._written: dict[str, int] | None = None  # by process; counted only near the floor
        self._reaped: list[bytes] = []
        self._blamed = 0
        self.are_filling = False

    def is_to_blame(self, spec: Spec, processes: list[_Process]) -> bool:
        fallen, allowed, is_near, is_low, self.are_filling = 0, _MOST_BYTES_PAST_FLOOR, False, False, False
        for folder in self._writable(spec):
            with suppress(OSError):
                disk, floor = os.statvfs(folder), floor_bytes(folder, spec.disk_free_bytes)
                free = disk.f_bavail * disk.f_frsize
                before, self._free[folder] = self._free.get(folder, free), free
                if disk.f_blocks and free < 2 * floor + 4 * max(before - free, 0):
                    is_near, self.are_filling = True, self.are_filling or free < before
                if disk.f_blocks and free < floor:
                    is_low, fallen, allowed = True, max(fallen, min(before, floor) - free), min(allowed, floor // 4)
        written = self._newly_written(processes) if is_near else None
        if not is_near:
            self._written = None
        self._blamed = self._blamed + (fallen if written is None else min(fallen, written)) if is_low else 0
        return self._blamed > allowed

    def _writable(self, spec: Spec) -> list[str]:
        if spec is not self._spec:
            self._spec = spec
            for path in filter(None, (spec.kept_home, spec.draft, *spec.write)):
                with suppress(OSError):
                    self._folders[os.stat(path).st_dev] = path
        return list(self._folders.values())

    def _newly_written(self, processes: list[_Process]) -> int | None:
        """What its processes wrote since the last look. None if a command has ended, and taken its count with it."""
        before, self._written = self._written, {process.folder: _written_bytes(process) for process in processes}
        # The page faults of the spawner's ended children, which rise when a command ends.
        reaped, self._reaped = self._reaped, _fields(f"{self._proc}/1")[8:9]
        if before is None:
            return 0
        return (
            sum(max(size - before.get(f, 0), 0) for f, size in self._written.items())
            if reaped == self._reaped
            else None
        )


def _written_bytes(process: _Process) -> int:
    with suppress(OSError), open(f"{process.folder}/io") as file:
        return max(int(line.split()[1]) for line in file if line.startswith(("wchar:", "write_bytes:")))
    return time.monotonic_ns()  # its count cannot be read, so assume that it writes 1 GB a second


def _processes(proc: str) -> list[_Process]:
    """A sandbox's processes, without the spawner."""
    return [each for pid in os.listdir(proc) if pid.isdigit() and pid != "1" and (each := _read(f"{proc}/{pid}"))]


def _fields(folder: str) -> list[bytes]:
    """The fields of a process's `stat` file that follow its name. Empty once the process has gone."""
    with suppress(OSError), open(f"{folder}/stat", "rb", buffering=0) as file:
        return file.read(1024).rpartition(b")")[2].split()
    return []


def _read(folder: str) -> _Process | None:
    fields = _fields(folder)
    return _Process(int(fields[21]) * _PAGE_BYTES, int(fields[17]), folder) if fields[21:] else None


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
