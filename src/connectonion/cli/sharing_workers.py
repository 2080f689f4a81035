"""The sharing process's workers (sharing_worker.py): lending them, and tying each to its launcher.

A verb owns its process: its folder, signals and terminal. So each runs in a worker, one at a time, and workers are used
again, which saves a fork and leaves no process between a verb and its socket. sharing_forks.py makes them.

A local verb, such as `co check`, gets a new worker each time, so that nothing which it learnt about the files or the
machine can go stale. The forking process imports that verb's module once, for all of them.
"""

import _signal as signal  # type: ignore[import-not-found]  # see launcher.py
import marshal
import os
import re
import select
import socket
import threading
from contextlib import suppress

from connectonion.cli.host_verbs import LOCAL_VERBS, is_on
from connectonion.cli.procfs import read_proc, standing_of

_SPARE_WORKERS = 4
_LOOK_MS = 200  # how soon a worker follows a launcher that was stopped by a signal which it cannot catch
_MAX_ENVIRONMENT_BYTES = 120 << 10
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_OWN_PATHS = r"/dev/(fd|std|tty)|/proc/(thread-)?self"  # each process means something else by these


def can_run(words: list[str], pid: int, environ: bytes) -> bool:
    """Whether a worker would do just what this launcher's own process would, and could reach no file that it cannot."""
    own, launcher = standing_of(os.getpid()), standing_of(pid)
    has_pager = (is_on(words) or words[0] == "draft") and "diff" in words and launcher.terminal
    if has_pager or len(environ) > _MAX_ENVIRONMENT_BYTES or re.search(_OWN_PATHS, " ".join(words)):
        return False
    if launcher.priority != own.priority or (launcher.is_in_background and _holds(pid, launcher.terminal)):
        return False
    return os.path.samestat(os.stat("/"), os.stat(f"/proc/{pid}/root")) and _label(pid) == _label(os.getpid())


def _holds(pid: int, terminal: int) -> bool:
    return any(os.stat(f"/proc/{pid}/fd/{fd}").st_rdev == terminal for fd in range(3))


def _label(pid: int) -> bytes:
    """What AppArmor or SELinux confines a process as."""
    with suppress(OSError):
        return read_proc(pid, "attr/current")
    return b""


class Workers:
    """Any thread may use it. `maker` is what `sharing_forks.start` gave."""

    def __init__(self, maker: int) -> None:
        self._lock = threading.Lock()
        self._idle: list[Lent] = []
        self._maker = socket.socket(fileno=maker)

    def take(self, verb: str) -> "Lent":
        """The worker that was used last, whose connections are the likeliest to be wanted. Raises OSError."""
        with self._lock:
            while self._idle and verb not in LOCAL_VERBS:
                if (worker := self._idle.pop()).is_alive:
                    return worker
                worker.close()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(self._maker, [verb.encode() if verb in LOCAL_VERBS else b"\0"], [theirs.fileno()])
        if not (pid := int.from_bytes(ours.recv(4))):
            raise ConnectionError("no worker could start")
        return Lent(ours, pid)

    def give_back(self, worker: "Lent") -> None:
        with self._lock:
            if worker.is_reusable:
                self._idle.append(worker)
                if len(self._idle) <= _SPARE_WORKERS:
                    return
                worker = self._idle.pop(0)
        worker.close()


class Lent:
    """A worker, from the sharing process's side."""

    def __init__(self, link: socket.socket, pid: int) -> None:
        self._link, self._pid = link, pid
        self.is_reusable = True

    @property
    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self._link, select.POLLIN)
        return not poller.poll(0)

    def run(self, words: list[str], pid: int, environ: bytes, fds: list[int], control: socket.socket) -> bytes:
        """The verb's exit code as a byte, or none if the worker died. It empties `fds`.

        Meanwhile the worker gets the launcher's signals, stops when it stops, and dies when it dies.
        """
        self.is_reusable = was_interrupted = False
        socket.send_fds(self._link, [marshal.dumps((pid, environ, words))], fds)
        while fds:
            os.close(fds.pop())
        poller = select.poll()
        poller.register(self._link, select.POLLIN)
        poller.register(control, select.POLLIN)
        while self._link.fileno() not in (ready := dict(poller.poll(_LOOK_MS))):
            number = _next_signal(control, pid, has_spoken=bool(ready))
            if number in _ENDING_SIGNALS and standing_of(self._pid).ignored_signals >> (number - 1) & 1:
                continue  # the verb ignores it, so the worker stays reusable. ssh sends SIGHUP whenever it exits.
            was_interrupted |= number not in (signal.SIGSTOP, signal.SIGCONT, signal.SIGWINCH)
            os.kill(self._pid, number)
            if number == signal.SIGKILL:
                return b""
        reply = self._link.recv(2)
        self.is_reusable = reply[1:] == b"\1" and not was_interrupted and words[0] not in LOCAL_VERBS
        return reply[:1]

    def close(self) -> None:
        """Return once it has gone, and with it the ports and streams that it held."""
        with self._link, suppress(OSError):
            if self.is_alive:
                os.kill(self._pid, signal.SIGKILL)
            while self._link.recv(2):
                pass


def _next_signal(control: socket.socket, pid: int, *, has_spoken: bool) -> int:
    """The signal that makes a worker do as its launcher does."""
    try:
        number = ord(control.recv(1)) if has_spoken else None
        is_stopped = standing_of(pid).is_stopped if number is None else number == signal.SIGTSTP
    except (OSError, TypeError):  # it has gone
        return int(signal.SIGKILL)
    return int(signal.SIGSTOP if is_stopped else number or signal.SIGCONT)
