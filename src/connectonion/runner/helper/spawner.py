"""The small process that starts every command.

It holds no key and an empty environment, so a sandboxed command has nothing to take from its parent. A fork of it
that has confined itself starts the sandboxed commands, which then cost no more than any other. When the host goes
away, even by `kill -9`, its socket closes and the spawner ends whatever still runs.

A request is a marshalled tuple behind a four-byte length; a reply is three numbers. Imports are few, to keep its
memory small.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import marshal
import os
import select
import struct
import time

from connectonion.runner.helper import landlock, proctree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_SECONDS = 0.01
_RESET_SIGNALS = (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT, _signal.SIGQUIT, _signal.SIGHUP, _signal.SIGTERM)
_CLOSE_ON_EXEC = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
_FD_SPACE = _socket.CMSG_SPACE(3 * 4)


class Spawner:
    """Serves the requests that come on one socket, until it closes."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._host = _socket.socket(fileno=fd)
        self._host.setblocking(True)
        self._children: dict[int, int] = {}  # pid -> request_id
        self._endings: dict[int, proctree.Ending] = {}  # by request_id
        self._next_scan = 0.0
        self._child_exited, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        _signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        landlock.adopt_orphans()

    def serve(self) -> None:
        poller = select.poll()
        poller.register(self._host, select.POLLIN)
        poller.register(self._child_exited, select.POLLIN)
        try:
            while True:
                for fd, _ in poller.poll(_POLL_SECONDS * 1000 if self._endings else None):
                    if fd == self._child_exited:
                        self._reap()
                    else:
                        self._handle(*self._receive())
                if self._endings and time.monotonic() >= self._next_scan:
                    self._advance_endings()
        except (EOFError, ConnectionError):
            self._end_everything()

    def _receive(self) -> tuple["Any", list[int]]:
        head, control, _, _ = self._host.recvmsg(4, _FD_SPACE, _CLOSE_ON_EXEC)
        fds = [fd for _, _, data in control for (fd,) in struct.iter_unpack("i", data)]
        for fd in () if _CLOSE_ON_EXEC else fds:
            os.set_inheritable(fd, False)
        size = int.from_bytes(head + self._read(4 - len(head)))
        return marshal.loads(self._read(size)), fds

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = self._host.recv(size - len(data))
            if not piece:
                raise EOFError
            data += piece
        return data

    def _reply(self, request_id: int, code: int, detail: int = 0) -> None:
        self._host.sendall(struct.pack("qii", request_id, code, detail))

    def _handle(self, request: "Any", fds: list[int]) -> None:
        match request:
            case ("start", request_id, program, argv, env, cwd):
                try:
                    self._children[_start(program, argv, env, cwd, fds)] = request_id
                except OSError as error:
                    self._reply(request_id, -1, error.errno or errno.EINVAL)
                except ValueError:
                    self._reply(request_id, -1, errno.EINVAL)
            case ("end", request_id, running, leftover, pipes):
                sessions = [pid for pid, child in self._children.items() if child in running]
                # A leader that was reaped and is back has been reused for a stranger.
                sessions += [pid for pid in leftover if not _exists(pid)]
                self._endings[request_id] = proctree.Ending(sessions, pipes)
            case ("version", request_id):
                self._reply(request_id, landlock.version())
            case ("confine", readable, writable) if os.fork() == 0:
                self._become_confined(fds[0], readable, writable)
        for fd in fds:
            os.close(fd)

    def _become_confined(self, fd: int, readable: list[str], writable: list[str]) -> None:
        try:
            confined = Spawner(fd)
            self._host.close()
            os.close(self._child_exited)
            os.close(self._wakeup)
            landlock.confine(readable, writable)  # a failure closes the socket, so nothing runs unconfined
            confined.serve()
        finally:
            os._exit(0)

    def _reap(self) -> None:
        os.read(self._child_exited, 4096)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid in self._children:
                code = os.waitstatus_to_exitcode(status)
                self._reply(self._children.pop(pid), code if code >= 0 else 128 - code, pid)

    def _advance_endings(self) -> None:
        table = proctree.live_processes()
        for request_id, ending in list(self._endings.items()):
            if ending.advance(table):
                del self._endings[request_id]
                self._reply(request_id, 0)
        self._next_scan = time.monotonic() + _POLL_SECONDS / 2

    def _end_everything(self) -> None:
        endings = [proctree.Ending(list(self._children), []), *self._endings.values()]
        while self._children or self._endings:
            table = proctree.live_processes()
            endings = [ending for ending in endings if not ending.advance(table)]
            if not endings:
                return
            time.sleep(_POLL_SECONDS)


def _start(program: str, argv: list[str], env: dict[str, str], cwd: str, fds: list[int]) -> int:
    if len(fds) != 3:
        raise OSError(errno.EMFILE, "descriptors were lost on the way")
    os.chdir(cwd)
    try:
        return _spawn(program, argv, env, fds)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return _start("/bin/sh", ["sh", program, *argv[1:]], env, cwd, fds)  # a script with no #! line, as in bash
    finally:
        os.chdir("/")


def _spawn(program: str, argv: list[str], env: dict[str, str], fds: list[int]) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
    try:
        # A session of its own has no terminal to prompt on, and marks all that the command starts.
        return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_RESET_SIGNALS)
    except NotImplementedError:
        return _spawn_portably(program, argv, env, fds)


def _spawn_portably(program: str, argv: list[str], env: dict[str, str], fds: list[int]) -> int:
    """For a Python that was built against an old C library, as conda's are: its `posix_spawn` has no `setsid`."""
    import subprocess

    for number in _RESET_SIGNALS:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, lambda *_: None)  # exec resets a handler, but would keep a signal ignored
    child = subprocess.Popen(argv, 0, program, fds[0], fds[1], fds[2], env=env, close_fds=False, start_new_session=True)
    child.returncode = 0  # or it would be reaped behind our back
    return child.pid


def _exists(pid: int) -> bool:
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True
