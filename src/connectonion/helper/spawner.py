"""The small process that starts every command.

It holds no key and an empty environment, so a command has nothing to take from its parent. Each kind of confinement
has a spawner that confined itself once, whose commands then cost no more than any other. When the host goes away,
even by `kill -9`, its socket closes and the spawner ends whatever still runs.

`start` runs a command on the host's descriptors. `run` uses pipes that the spawner made ahead and offered to the host:
a quick command's output then comes back with its exit code, and a slow one's pipes are handed over with STARTED.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum`
import errno
import fcntl
import os
import select
import termios
import time

from connectonion.helper import confine, proctree
from connectonion.helper.link import FAILED, STARTED, HostSocket, close_all, join_output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_POLL_SECONDS = 0.005  # between looks at processes that are ending, and before a running one is reported as started
_READ_BYTES = 1 << 16
_SIGNALS = tuple(_signal.valid_signals())  # told to reset them all, the C library need not ask about each one first


def main(confinement: str = "none", *settings: "Any") -> None:
    """Serve the host. Inside bubblewrap, first confine this process further, and print `ready` for the keeper."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # fill any closed standard stream, or a command's pipe could get its number
    os.close(spare)
    _reset_signals()
    if confinement == "view":
        confine.in_view_of_machine(*settings)
    elif confinement == "sandbox":
        confine.in_sandbox(*settings)
    os.write(1, b"ready\n")
    Spawner(in_sandbox=confinement == "sandbox").serve()


def _reset_signals() -> None:
    """Give commands the default for every signal. They would inherit a blocked or ignored one, but not a handler."""
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    for number in _SIGNALS:
        if number in (_signal.SIGCHLD, _signal.SIGINT) or _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, lambda *_: None)


class Spawner:
    """Serves the host's requests until its socket closes."""

    def __init__(self, *, in_sandbox: bool = False) -> None:
        self._host = HostSocket()
        self._in_sandbox = in_sandbox
        self._children: dict[int, int] = {}  # pid -> the id of the request that started it
        self._endings: dict[int, proctree.Ending] = {}  # by request id
        self._unreported: dict[int, float] = {}  # pid -> when to tell the host of it
        self._held: dict[int, int] = {}  # the writing ends of commands' stdin, by request id
        self._offered: list[int] = []  # for the next `run`: the reading ends of two pipes, and its three streams
        self._sources: dict[int, list[int]] = {}  # pid -> the reading ends of its pipes, until the host has them
        self._forks: set[int] = set()  # the pids of the spawners that this one made
        self._next_scan = 0.0
        self._child_exited, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._poller = select.poll()
        self._poller.register(0, select.POLLIN)
        self._poller.register(self._child_exited, select.POLLIN)
        confine.adopt_orphans()

    def serve(self) -> None:
        try:
            while True:
                if not self._offered:
                    self._offer_pipes()
                for fd, _ in self._poller.poll(_POLL_SECONDS * 1000 if self._endings or self._unreported else None):
                    if fd == 0:
                        self._handle(*self._host.request())
                    elif fd == self._child_exited:
                        self._reap()
                    else:
                        self._discard(fd)
                if self._unreported:
                    self._report_slow()
                if self._endings and time.monotonic() >= self._next_scan:
                    self._advance_endings()
        except (EOFError, ConnectionError):
            self._end_everything()

    def _handle(self, request: "Any", fds: list[int]) -> None:
        try:
            match request:
                case ("start", request_id, program, argv, env, cwd, takes_terminal):
                    if self._in_sandbox:
                        _reopen_files(fds)
                    self._follow(start(program, argv, env, cwd, fds, takes_terminal=takes_terminal), request_id)
                case ("run", request_id, program, argv, env, cwd):
                    fds, self._offered = self._offered, []
                    self._follow(pid := start(program, argv, env, cwd, fds[2:], takes_terminal=False), request_id)
                    self._sources[pid], fds = fds[:2], fds[2:]
                case ("end", request_id, running, exited, orphaned, pipes):
                    sessions = [pid for pid, child in self._children.items() if child in running]
                    self._endings[request_id] = proctree.Ending(sessions + _gone(exited) + orphaned, pipes)
                case ("leftovers", request_id, exited, pipes):
                    has_orphans = proctree.has_other_children(self._children.keys() | self._forks)
                    self._host.reply(
                        request_id, text=proctree.name_members(_gone(exited), pipes) if has_orphans else ""
                    )
                case ("end_leftovers", request_id, names):
                    self._endings[request_id] = proctree.Ending(proctree.sessions_of(names), [])
                case ("hold", request_id):
                    self._held[request_id] = fds.pop() if fds else -1
                    self._host.reply(request_id)
                case ("let_go", request_id, held):
                    os.close(self._held.pop(held))
                    self._host.reply(request_id)
                case ("busy", request_id, sessions):
                    self._host.reply(request_id, proctree.is_busy(sessions))
                case ("discard", request_id):
                    while fds:
                        self._poller.register(fds.pop(), select.POLLIN)
                    self._host.reply(request_id)
                case ("terminal", request_id):
                    fds += os.openpty()
                    self._host.reply(request_id, fds=fds)
                case ("fork", request_id, *rules):
                    if (pid := os.fork()) == 0:
                        _serve_read_only(fds[0], rules)
                    self._forks.add(pid)
                    self._host.reply(request_id)
        except ConnectionError:
            raise
        except OSError as error:
            self._host.reply(request[1], FAILED, error.errno or errno.EINVAL, error.strerror or "")
        except ValueError:
            self._host.reply(request[1], FAILED, errno.EINVAL, os.strerror(errno.EINVAL))
        finally:
            close_all(fds)

    def _follow(self, pid: int, request_id: int) -> None:
        self._children[pid] = request_id
        self._unreported[pid] = time.monotonic() + _POLL_SECONDS

    def _offer_pipes(self) -> None:
        """Get ready for a `run`. The host hears the pipes' inodes, by which it finds the command if we are killed."""
        fds: list[int] = []
        try:
            fds += os.pipe()
            fds += os.pipe()
            fds.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            close_all(fds)
            return
        stdout_source, stdout, stderr_source, stderr, stdin = fds
        self._offered = [stdout_source, stderr_source, stdin, stdout, stderr]
        self._host.offer = os.fstat(stdout).st_ino, os.fstat(stderr).st_ino

    def _discard(self, fd: int) -> None:
        """Read what a background child prints after its call, which would otherwise end it with SIGPIPE."""
        try:
            if not os.read(fd, _READ_BYTES):
                self._poller.unregister(fd)
                os.close(fd)
        except BlockingIOError:
            pass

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
                self._report_exit(pid, os.waitstatus_to_exitcode(status))
            self._forks.discard(pid)

    def _report_exit(self, pid: int, code: int) -> None:
        output = _whole_output(self._sources[pid]) if pid in self._sources else b""
        if output is None:
            self._report_start(pid)
        self._unreported.pop(pid, None)
        self._host.reply(self._children.pop(pid), code if code >= 0 else 128 - code, pid, output or b"")
        close_all(self._sources.pop(pid, ()))

    def _report_slow(self) -> None:
        """Tell the host of each command that has not ended at once. For a quick one, that saves a message.

        The host then starts to read its output, and knows the pid to end if this process is killed.
        """
        now = time.monotonic()
        for pid in [pid for pid, due in self._unreported.items() if due <= now]:
            self._report_start(pid)

    def _report_start(self, pid: int) -> None:
        del self._unreported[pid]
        sources = self._sources.pop(pid, ())
        self._host.reply(self._children[pid], STARTED, pid, fds=sources)
        close_all(sources)

    def _advance_endings(self) -> None:
        table = proctree.live_processes()
        for request_id, ending in list(self._endings.items()):
            if ending.advance(table):
                del self._endings[request_id]
                self._host.reply(request_id)
        self._next_scan = time.monotonic() + _POLL_SECONDS

    def _end_everything(self) -> None:
        endings = [proctree.Ending(list(self._children), []), *self._endings.values()]
        while self._children or self._endings:
            table = proctree.live_processes()
            endings = [ending for ending in endings if not ending.advance(table)]
            if not endings:
                return
            time.sleep(2 * _POLL_SECONDS)


def _whole_output(sources: list[int]) -> bytes | None:
    """What an ended command wrote, as `link.join_output` gives it. None if a child of it may yet write more."""
    poller = select.poll()
    for fd in sources:
        poller.register(fd, select.POLLIN)
    events = dict(poller.poll(0))
    if not all(events.get(fd, 0) & select.POLLHUP for fd in sources):
        return None
    stdout, stderr = (_read_rest(fd) if events[fd] & select.POLLIN else b"" for fd in sources)
    return join_output(stdout, stderr)


def _read_rest(fd: int) -> bytes:
    data = os.read(fd, _READ_BYTES)
    return data + _read_rest(fd) if len(data) == _READ_BYTES else data


def _serve_read_only(socket: int, rules: "list[Any]") -> None:
    """Become a spawner under Landlock. A failure closes the socket, so nothing runs unconfined."""
    try:
        os.dup2(socket, 0)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        spawner = Spawner()
        confine.read_only(*rules)
        spawner.serve()
    finally:
        os._exit(0)


def _reopen_files(fds: list[int]) -> None:
    """Open the files among a command's streams again, from inside the sandbox.

    The host's descriptor leads to the host's mount, through which /dev/stdin could be opened for writing.
    """
    for fd in fds:
        path = os.readlink(f"/proc/self/fd/{fd}")
        if path.startswith("/") and not os.isatty(fd):
            try:
                inside = os.open(path, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE | os.O_NONBLOCK | os.O_NOCTTY)
            except OSError as error:
                raise OSError(errno.EACCES, f"{path}: {error.strerror}") from None
            os.set_blocking(inside, True)
            os.dup2(inside, fd, inheritable=False)
            os.close(inside)


def start(program: str, argv: list[str], env: dict[str, str], cwd: str, fds: list[int], *, takes_terminal: bool) -> int:
    """Start a program in a session of its own, which marks all that it starts in turn. Returns its pid."""
    if len(fds) != 3:
        raise OSError(errno.EMFILE, "descriptors were lost on the way")
    try:
        os.chdir(cwd)
    except OSError as error:
        raise OSError(errno.EACCES, f"cannot start in {cwd}: {error.strerror}") from None
    try:
        return _spawn(program, argv, env, fds, takes_terminal)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which bash would run itself
            shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
            return _spawn(shell, [shell, program, *argv[1:]], env, fds, takes_terminal)
        if error.errno == errno.ENOENT and os.path.isfile(program):
            raise OSError(errno.ENOENT, _missing_interpreter(program)) from None
        raise
    finally:
        os.chdir("/")


def _missing_interpreter(program: str) -> str:
    with open(program, "rb") as file:
        line = os.fsdecode(file.readline(256))
    if not line.startswith("#!"):
        return "cannot execute: its loader is missing, so it was built for another system"
    if line.endswith("\r\n"):
        return "bad interpreter: the script has Windows (CRLF) line ends. Convert them with dos2unix"
    return f"bad interpreter: {line[2:].strip()}: No such file or directory"


def _spawn(program: str, argv: list[str], env: dict[str, str], fds: list[int], takes_terminal: bool) -> int:
    if not takes_terminal:
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
        try:
            return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_SIGNALS)
        except NotImplementedError:
            pass  # this Python was built against an old C library, as conda's are
    import subprocess

    def take_terminal() -> None:
        if (terminal := next(filter(os.isatty, (0, 1, 2)), None)) is not None:
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

    before = take_terminal if takes_terminal else None
    try:
        child = subprocess.Popen(argv, 0, program, fds[0], fds[1], fds[2], before, env=env, start_new_session=True)
    except subprocess.SubprocessError:
        raise OSError(errno.EBUSY, "another process holds the terminal") from None
    child.returncode = 0  # or `subprocess` would reap it, and the spawner would miss its exit
    return child.pid


def _gone(leaders: list[int]) -> list[int]:
    """Those of these ended commands whose pid no other process has taken since."""
    return [pid for pid in leaders if not _exists(pid)]


def _exists(pid: int) -> bool:
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    return True
