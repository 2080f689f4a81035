"""The sharing process: it runs verbs for the launchers, on connections that stay open.

A plain `co call` or `co rsh` runs on a thread here, so that any number share one connection. All else runs in a worker
(sharing_workers.py). The process listens on a SOCK_SEQPACKET socket in ~/.co/share, where a launcher asks each in turn:

    launcher  its installation's folder and the words after `co`, joined by NULs, with ~/.co/share/lock open
    process   one byte if it will run the verb, which is 1 if it wants the launcher's signals; otherwise it hangs up
    launcher  one byte, with its stdin, stdout and stderr. Until then nothing runs, so the launcher may give up.
    launcher  each signal that it gets, as one byte, if they are wanted
    process   the exit code, as one byte

A launcher that hangs up or dies cancels its call. sharing.py starts the process, and says which launchers are its own.
"""

import _signal as signal  # type: ignore[import-not-found]  # see launcher.py
import fcntl
import os
import select
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from connectonion.cli.commands.call import DEFAULTS, call_one, host_and_request, parse_call
from connectonion.cli.host_verbs import is_shared
from connectonion.cli.output.sinks import LAST_WORDS_SECONDS, Streams, write_fully
from connectonion.cli.procfs import environment_of, standing_of
from connectonion.cli.reach import destination_for
from connectonion.cli.sharing_workers import Workers, can_run
from connectonion.cli.stdin import is_null
from connectonion.client.call import Driver
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.client.pool import IDLE_SECONDS, ConnectionPool, watched_destination
from connectonion.core.errors import CLOSED_PIPE, FAILED, ConnectOnionError
from connectonion.core.result import CANCELLED
from connectonion.core.tuning import keep_chunks_on_the_heap, raise_descriptor_limit
from connectonion.protocol.channel import RESULT_SECONDS, ClientChannel
from connectonion.protocol.frames import CHUNK_BYTES
from connectonion.protocol.messages import Request

if TYPE_CHECKING:
    from argparse import Namespace

_TICK_SECONDS = 0.5
_SPARE_THREADS = 3
_MAX_REQUEST_BYTES = 64 << 10

# A call with any other option runs in a worker.
_SHARED_OPTIONS = {"timeout", "json", "stdin", "no_stdin", "tool", "ask", "url", "relay", "allow_unsealed"}

_Plan = tuple[Destination, Hashable, Request, "Namespace"]  # the second is the destination's fingerprint


def _plan(words: list[str], pid: int) -> _Plan | None:
    """What the call needs. None if it belongs in a worker, as one does that has a mistake to report."""
    try:
        if words[0] == "rsh":
            from connectonion.cli.commands.rsh import parse_rsh  # here, since it loads argparse

            args = parse_rsh(words[1:])
        elif words[0] == "call":
            args = parse_call(words[1:])
        else:
            return None
        if any(getattr(args, name) != value for name, value in DEFAULTS.items() if name not in _SHARED_OPTIONS):
            return None
        if args.stdin and stat.S_ISCHR((stdin := os.stat(f"/proc/{pid}/fd/0")).st_mode) and not is_null(stdin):
            return None  # job control decides who may read a terminal, and it knows nothing of us
        host, request = host_and_request(args)
        watched = watched_destination(destination_for, host, args.url, args.relay, args.allow_unsealed)
        destination, fingerprint = watched.get()
        return destination, fingerprint, request, args
    except (ConnectOnionError, SystemExit):  # SystemExit: --help
        return None


class SharingServer:
    """Serves launchers until it has been idle or its socket has gone.

    Each launcher has a thread to itself: the one that accepted it. Spare threads wait for the next ones, since
    starting a thread would be a good part of a quick call.
    """

    def __init__(self, listener: int, maker: int, path: str, has_our_context: Callable[[int, str], bool]) -> None:
        self._workers = Workers(maker)
        self._listener, self._path, self._has_our_context = socket.socket(fileno=listener), path, has_our_context
        self._socket_file = os.stat(path)
        self._pool, self._hang_ups = ConnectionPool(), _HangUps()
        self._lock = threading.Lock()
        self._threads = self._serving = 0  # how many threads there are, and how many of them have a launcher
        self._used_at = time.monotonic()

    def run(self) -> None:
        signal.signal(signal.SIGUSR1, lambda *_: None)  # it only interrupts a blocked write
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        raise_descriptor_limit()
        keep_chunks_on_the_heap()
        with self._lock:
            self._add_thread()
        while self._owns_path() and (self._serving or time.monotonic() - self._used_at < IDLE_SECONDS):
            self._hang_ups.wait(_TICK_SECONDS)
            self._pool.maintain()
        if self._owns_path():
            os.unlink(self._path)
        self._listener.shutdown(socket.SHUT_RDWR)
        while self._threads:
            self._hang_ups.wait(0.01)

    def _owns_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), self._socket_file)
        except OSError:
            return False

    def _add_thread(self) -> None:
        with suppress(RuntimeError):  # out of threads, so the next launcher waits, and then goes directly
            threading.Thread(target=self._work).start()
            self._threads += 1

    def _work(self) -> None:
        """Accept and serve one launcher after another, until enough other threads are spare."""
        try:
            while self._threads - self._serving <= _SPARE_THREADS and (control := self._accept()):
                with self._lock:
                    self._serving += 1
                    if self._serving == self._threads:
                        self._add_thread()
                try:
                    self._serve(control)
                finally:
                    with self._lock:
                        self._serving -= 1
        finally:
            with self._lock:
                self._threads -= 1
                if self._serving == self._threads and self._owns_path():  # all the spare ones left at once
                    self._add_thread()

    def _accept(self) -> socket.socket | None:
        """The next launcher, or None once the server has stopped listening."""
        while True:
            try:
                return self._listener.accept()[0]
            except OSError:
                if not self._owns_path():
                    return None
                time.sleep(_TICK_SECONDS)  # out of descriptors

    def _serve(self, control: socket.socket) -> None:
        with control, suppress(OSError):
            pid, uid, _ = struct.unpack("iII", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            words = self._request_of(control, pid) if uid == os.geteuid() else None
            if not words or not is_shared(words):
                return
            if not (plan := _plan(words, pid)):
                self._serve_by_worker(control, pid, words)
                return
            folder = os.readlink(f"/proc/{pid}/cwd")
            control.send(b"\0")
            with _Launcher(control, pid, folder, socket.recv_fds(control, 1, 3)[1], self._hang_ups) as launcher:
                if launcher.has_streams:
                    launcher.finish(self._call(launcher, plan))
                    self._used_at = time.monotonic()

    def _serve_by_worker(self, control: socket.socket, pid: int, words: list[str]) -> None:
        if not can_run(words, pid, environ := environment_of(pid)):
            return
        worker, code, fds = self._workers.take(words[0]), b"", []
        try:
            fds.append(os.open(f"/proc/{pid}/cwd", os.O_PATH))
            control.send(b"\1")
            fds += socket.recv_fds(control, 1, 3)[1]
            if len(fds) == 4:
                code = worker.run(words, pid, environ, fds, control)
        finally:
            while fds:
                os.close(fds.pop())
            self._workers.give_back(worker)  # first, so that a script's next verb finds it
        self._used_at = time.monotonic()
        control.send(code)

    def _request_of(self, control: socket.socket, pid: int) -> list[str] | None:
        """The words of a launcher that this process may serve.

        Landlock does not stop a sandboxed program from connecting. So the launcher must show that it can open a file
        in ~/.co for writing, which is to say that it could use the keys there by itself.
        """
        request, fds, flags, _ = socket.recv_fds(control, _MAX_REQUEST_BYTES, 1)
        for lock in fds:
            with open(lock, "rb", buffering=0):
                is_the_lock = os.path.samestat(os.fstat(lock), os.stat(f"{os.path.dirname(self._path)}/lock"))
                is_writable = fcntl.fcntl(lock, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
            installation, *words = os.fsdecode(request).split("\0")
            is_whole = not flags & socket.MSG_TRUNC
            if is_the_lock and is_writable and is_whole and self._has_our_context(pid, installation):
                self._used_at = time.monotonic()
                return words
        return None

    def _call(self, launcher: "_Launcher", plan: _Plan) -> int:
        destination, fingerprint, request, args = plan
        try:
            with self._pool.shared(destination, fingerprint) as connector:
                return call_one(_WatchedTransport(connector, launcher), request, args, launcher)
        except BrokenPipeError:
            return CLOSED_PIPE
        except (ConnectOnionError, OSError) as error:
            launcher.note(f"co: {error}")
            return error.exit_code if isinstance(error, ConnectOnionError) else FAILED


class _WatchedTransport:
    """A shared connection, as the transport of one launcher's call."""

    def __init__(self, connector: Connector, launcher: "_Launcher") -> None:
        self._connector, self._launcher = connector, launcher

    def open(self, channel: ClientChannel) -> Driver:
        driver = self._connector.open(channel)
        self._launcher.watch(channel, driver)  # only now, while the host is at work
        return driver


class _HangUps:
    """Watches the descriptors of all launchers from one thread, so that a call needs no watcher of its own."""

    def __init__(self) -> None:
        self._epoll, self._lock = select.epoll(), threading.RLock()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, events: dict[int, int], callback: Callable[[], None]) -> None:
        """Call `callback` for as long as one of the descriptors is ready, and has not been forgotten."""
        with self._lock:
            for fd, mask in events.items():
                self._epoll.register(fd, mask)
                self._callbacks[fd] = callback

    def forget(self, events: dict[int, int]) -> None:
        """Once this has returned, no callback for them runs on another thread."""
        with self._lock:
            for fd in events:
                if self._callbacks.pop(fd, None):
                    self._epoll.unregister(fd)

    def wait(self, seconds: float) -> None:
        for fd, _ in self._epoll.poll(seconds):
            with self._lock:
                if callback := self._callbacks.get(fd):
                    callback()


class _Launcher(Streams):
    """A waiting `co call`: its streams, and the socket on which it hears its exit code."""

    def __init__(self, control: socket.socket, pid: int, folder: str, fds: list[int], hang_ups: _HangUps) -> None:
        self._control, self._pid, self.folder, self._fds = control, pid, folder, fds
        self._hang_ups = hang_ups
        self._watched = {control.fileno(): select.POLLIN}
        self.has_streams = len(fds) == 3
        self.stdin_fd = fds[0] if fds else -1
        self._thread = threading.get_ident()
        self._watcher: threading.Thread | None = None
        self._reading = threading.Lock()
        self._is_released = self._stdout_closed = False
        self._finished = threading.Event()

    def __enter__(self) -> "_Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_ups.forget(self._watched)
        self._is_released = True
        self._finished.set()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # which wakes the watcher, and the reader of stdin
        if self._watcher:
            self._watcher.join()
        with self._reading:
            for fd in self._fds:
                os.close(fd)

    def read(self) -> bytes:
        with self._reading:
            while not self._is_released:
                if self._control.fileno() in _poll(
                    {self._fds[0]: select.POLLIN, self._control.fileno(): select.POLLIN}
                ):
                    break
                with suppress(BlockingIOError):
                    return os.read(self._fds[0], CHUNK_BYTES)
        raise ConnectionError("the caller has gone")  # not an end of file, which would pass a part off as the whole

    def write(self, fd: int, data: bytes) -> None:
        while os.isatty(self._fds[fd]) and self._is_stopped():  # after Ctrl-Z the terminal is the shell's
            time.sleep(0.1)
        write_fully(self._fds[fd], data)

    def watch(self, channel: ClientChannel, driver: Driver) -> None:
        """Cancel the call if the launcher hangs up, or if the reader of its stdout does."""
        if stat.S_ISFIFO(os.fstat(self._fds[1]).st_mode):
            self._watched[self._fds[1]] = 0
        self._hang_ups.watch(self._watched, partial(self._start_watcher, channel, driver))

    def finish(self, code: int) -> None:
        self._hang_ups.forget(self._watched)
        self._release()
        self._control.send(bytes([CLOSED_PIPE if self._stdout_closed else code & 0xFF]))

    def _start_watcher(self, channel: ClientChannel, driver: Driver) -> None:
        self._hang_ups.forget(self._watched)
        watcher = threading.Thread(target=self._end_call, args=(channel, driver))
        try:
            watcher.start()
            self._watcher = watcher
        except RuntimeError:  # out of threads
            driver.run(channel.cancel)

    def _end_call(self, channel: ClientChannel, driver: Driver) -> None:
        """Cancel the call after a hang-up. If only stdout has closed, a command gets a moment to end by itself."""
        control = {self._control.fileno(): select.POLLIN}
        _poll(self._watched)  # again, since the event may have been for a closed descriptor whose number was reused
        self._stdout_closed = not _poll(control, LAST_WORDS_SECONDS)
        if self._finished.is_set():
            return
        self._release()
        driver.run(channel.cancel)
        signal.pthread_kill(self._thread, signal.SIGUSR1)  # a write that was blocked starts again, into /dev/null
        if not self._finished.wait(RESULT_SECONDS):
            driver.run(partial(channel.finish, CANCELLED))

    def _release(self) -> None:
        """Replace the streams with /dev/null. They are not closed yet, since another thread may be about to use one."""
        self._is_released = True
        null = os.open(os.devnull, os.O_WRONLY)
        for fd in self._fds:
            os.dup2(null, fd)
        os.close(null)

    def _is_stopped(self) -> bool:
        with suppress(OSError):
            return standing_of(self._pid).is_stopped
        return False


def _poll(events: dict[int, int], seconds: float | None = None) -> list[int]:
    """The descriptors that are ready."""
    poller = select.poll()
    for fd, mask in events.items():
        poller.register(fd, mask)
    return [fd for fd, _ in poller.poll(seconds and seconds * 1000)]
