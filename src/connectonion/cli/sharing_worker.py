"""A worker: a process that runs one verb after another for the launchers, and keeps its connections in between.

For the length of a verb it takes its launcher's streams, folder and environment, and runs the same `main` as a process
of its own would. sharing_workers.py lends it out, over a SOCK_SEQPACKET socket:

    worker   its pid, once
    process  a launcher's pid, environment and words, with its folder, stdin, stdout and stderr
    worker   the exit code, and whether it can take another verb, as two bytes
"""

import gc
import io
import marshal
import os
import select
import signal
import socket
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress

from connectonion.cli import main, reach, starter
from connectonion.cli.procfs import standing_of
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.client.pool import BorrowedConnector, ConnectionPool, watched_destination
from connectonion.core.errors import FAILED, UserError

_MAX_ORDER_BYTES = 192 << 10
_TICK_SECONDS = 0.5
_JOIN_SECONDS = 0.01
_PAUSE_SECONDS = 0.05
_CONNECTION_THREADS = ("co-connection", "co-dial", "co-forward")  # these outlast a verb, and never touch its streams
_DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD)


class Worker:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._pool = link, ConnectionPool()
        self._null = os.open(os.devnull, os.O_RDWR)
        self._environ: bytes | None = None
        self._lender = _Lender(self._pool)

    def run(self) -> None:
        """Until the sharing process lets go of it, or a verb has left something behind."""
        reach.dialler = self._lender
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGWINCH])  # as `hold_resizes`, before any thread starts
        self._link.send(os.getpid().to_bytes(4))
        waiting = select.poll()
        waiting.register(self._link, select.POLLIN)
        is_clean = True
        while is_clean:
            _reset_signals()
            while not waiting.poll(_TICK_SECONDS * 1000):
                gc.collect()
                self._pool.maintain()
            order, fds, _, _ = socket.recv_fds(self._link, _MAX_ORDER_BYTES, 4)
            if len(fds) != 4:
                return
            pid, environ, words = marshal.loads(order)
            self._take_over(fds, environ)
            starter.current = launcher = _Launcher(pid)
            code = _run(words)
            is_clean = self._let_go(launcher)
            self._link.send(bytes([code & 0xFF, is_clean]))
            os.chdir("/")  # or the launcher's disk could not be unmounted
            self._pool.maintain()
            gc.collect()  # now, or the next verb's `gc.freeze` would keep this one's garbage for good

    def _take_over(self, fds: list[int], environ: bytes) -> None:
        os.fchdir(fds[0])
        for number, fd in enumerate(fds[1:]):
            os.dup2(fd, number)
        for fd in fds:
            os.close(fd)
        if environ != self._environ:
            self._environ = environ
            _set_environment(environ)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Stdin(0, closefd=False)), sys.stdin.encoding, sys.stdin.errors)
        sys.stdout = _writer(1, sys.stdout, by_line=os.isatty(1) or bool(os.environ.get("PYTHONUNBUFFERED")))
        sys.stderr = _writer(2, sys.stderr, by_line=True)

    def _let_go(self, launcher: "_Launcher") -> bool:
        """Do what a process's exit would. False if a thread of the verb runs on, which only an exit can end."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.close()
        launcher.release()
        self._lender.take_back()
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and thread.name not in _CONNECTION_THREADS:
                thread.join(_JOIN_SECONDS)
                if thread.is_alive():
                    return False
        launcher.close()
        for fd in range(3):
            os.dup2(self._null, fd)
        return True


class _Lender(reach.Dialler):
    """Gives a verb transports whose connections are the pool's."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._lent: list[Connector] = []

    def for_host(self, address: str, args: Namespace, inside: str | None) -> Connector:
        watched = watched_destination(reach.destination_for, address, args.url, args.relay, args.allow_unsealed)
        try:
            destination, key = watched.get()
            self._lent.append(BorrowedConnector(self._pool, destination, inside, key))
        except UserError:  # which is then reported as it always is
            self._lent.append(super().for_host(address, args, inside))
        return self._lent[-1]

    def for_destination(self, destination: Destination) -> Connector:
        self._lent.append(BorrowedConnector(self._pool, destination, None, None))
        return self._lent[-1]

    def take_back(self) -> None:
        while self._lent:
            self._lent.pop().close()


class _Launcher(starter.Starter):
    """The launcher whose verb runs. A worker is outside its session, so the terminal's job control is applied here."""

    def __init__(self, pid: int) -> None:
        self._pid, self._released = pid, os.eventfd(0)
        self._terminal = os.fstat(0).st_rdev if os.isatty(0) else None

    def wait_to_read(self) -> None:
        poller = select.poll()
        poller.register(0, select.POLLIN)
        poller.register(self._released, select.POLLIN)
        while self._released not in dict(poller.poll()):
            if self._has_turn(signal.SIGTTIN):
                return
        raise ConnectionError("the caller has gone")  # not an end of file, which would pass a part off as the whole

    def wait_to_set_modes(self) -> None:
        while not self._has_turn(signal.SIGTTOU):
            pass

    def release(self) -> None:
        os.eventfd_write(self._released, 1)

    def close(self) -> None:
        os.close(self._released)

    def _has_turn(self, stop: int) -> bool:
        """Whether the launcher could use its terminal now. If not, its job is stopped as the kernel would stop it."""
        if self._terminal is None:
            return True
        now = standing_of(self._pid)
        if not now.is_stopped:
            if not now.is_in_background or now.terminal != self._terminal:
                return True
            os.killpg(now.group, stop)
        time.sleep(_PAUSE_SECONDS)
        return False


class _Stdin(io.FileIO):
    """The file under `sys.stdin`, which reads only when the launcher could."""

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        starter.current.wait_to_read()
        return super().readinto(buffer)

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size)


def _run(words: list[str]) -> int:
    """The verb's exit code, by the rules of Python's own exit."""
    sys.argv[1:] = words
    try:
        return main.run()
    except SystemExit as leaving:
        return int(leaving.code or 0)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return FAILED


def _reset_signals() -> None:
    """As a new Python has them. A signal that the launcher ignores is never passed on."""
    for number in _DEFAULT_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _set_environment(environ: bytes) -> None:
    wanted = dict(each.split(b"=", 1) for each in reversed(environ.split(b"\0")) if each.find(b"=") > 0)
    for name in os.environb.keys() - wanted.keys():
        del os.environb[name]
    os.environb.update(wanted.items() - os.environb.items())
    time.tzset()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]


def _writer(fd: int, like: object, *, by_line: bool) -> io.TextIOWrapper:
    assert isinstance(like, io.TextIOWrapper)
    raw = io.FileIO(fd, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), like.encoding, like.errors, line_buffering=by_line)
