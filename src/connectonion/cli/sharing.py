"""Start a sharing process for callers like this one.

A process serves only launchers whose context is its own, so that a call behaves as if its launcher had made it. It is
forked before anything heavy is imported, so a first call pays for Python's start and for the imports only once.
"""

import _socket as socket  # see launcher.py
import binascii
import fcntl
import gc
import os
import sys

import connectonion
from connectonion.cli import sharing_forks
from connectonion.cli.procfs import environment_of, read_proc, stat_of

_TITLE = b"co: sharing connections"

# What can change a connection or a call: the starts of variables (and any *_proxy), and of lines in /proc/PID/status.
_VARIABLES = (b"HOME=", b"CO_", b"SSL_", b"OPENSSL_", b"PYTHON", b"LANG", b"LC_", b"LD_", b"RES_", b"LOCALDOMAIN=")
_STATUS = (b"Umask:", b"Uid:", b"Gid:", b"Groups:", b"CapEff:", b"NoNewPrivs:", b"Seccomp:")
_PATH_VARIABLES = ("HOME", "SSL_CERT_FILE", "SSL_CERT_DIR")  # a relative one would change its meaning in the process

_last_seen: tuple[bytes, list[bytes]] = b"", []


def start(folder: str, installation: str) -> str | None:
    """The socket of a process for callers like this one, which is started if need be. None if there can be none."""
    if "CO_KEY" in os.environ or not all(os.path.isabs(os.environ.get(name) or "/") for name in _PATH_VARIABLES):
        return None
    try:
        if os.stat(os.environ["HOME"]).st_uid != os.geteuid():  # as under sudo
            return None
        context = _context(os.getpid(), installation)
        path = f"{folder}/{binascii.crc32(context):08x}.sock"
        if listener := _claim(path):
            try:
                if os.fork() == 0:
                    _become_the_process(listener, path, context)
            finally:
                listener.close()
    except OSError:
        return None
    return path


def _context(pid: int, installation: str) -> bytes:
    """All that a process has inherited which could make its call differ, and the version of us that is installed."""
    variables = _variables_in(environment_of(pid))
    status = [line for line in read_proc(pid, "status").splitlines() if line.startswith(_STATUS)]
    namespaces = [os.readlink(f"/proc/{pid}/ns/{name}") for name in ("net", "mnt", "user")]
    package = os.stat(connectonion.__file__)
    version = installation, package.st_ino, package.st_mtime_ns
    # The limits hold the mark of a command that a host started. A cgroup may be killed as a whole.
    return ascii((version, variables, status, namespaces, read_proc(pid, "limits"), read_proc(pid, "cgroup"))).encode()


def _variables_in(environ: bytes) -> list[bytes]:
    """Those that matter. They are picked out again only for a new environment, and a script's calls all have one."""
    global _last_seen
    seen, found = _last_seen
    if environ != seen:
        found = sorted(one for one in environ.split(b"\0") if one.startswith(_VARIABLES) or b"_proxy=" in one.lower())
        _last_seen = environ, found
    return found


def _claim(path: str) -> socket.socket | None:
    """Listen on the path, unless another process does. The sockets of dead processes are removed."""
    folder = os.path.dirname(path)
    for private in (os.path.dirname(folder), folder):
        os.makedirs(private, 0o700, exist_ok=True)
    with open(os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for other in (f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".sock")):
            probe = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            try:
                probe.connect(other)
            except ConnectionRefusedError:
                os.unlink(other)
            finally:
                probe.close()
        if os.path.exists(path):
            return None
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen(socket.SOMAXCONN)
    return listener


def _become_the_process(listening: socket.socket, path: str, context: bytes) -> None:
    """Leave the starter's session, family, folder and streams, and serve. Never returns."""
    try:
        os.setsid()
        if os.fork() == 0:
            listening.listen(socket.SOMAXCONN)  # again, so that launchers are told this pid as their peer's
            listener = listening.fileno()
            os.chdir("/")
            os.closerange(0, listener)
            os.closerange(listener + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            for _ in ("stdin", "stdout", "stderr"):
                os.open(os.devnull, os.O_RDWR)
            _set_title()
            verb, *words = sys.argv[1:]
            is_plain_call = verb in ("call", "rsh") and not any(word.startswith("-") for word in words[:1])
            maker = sharing_forks.start(is_wanted_now=not is_plain_call)
            from connectonion.cli.sharing_server import SharingServer

            gc.freeze()
            gc.enable()
            SharingServer(
                listening.detach(), maker, path, lambda pid, installation: _context(pid, installation) == context
            ).run()
    finally:
        os._exit(0)


def _set_title() -> None:
    """Replace the starter's command line, which `ps` would otherwise go on showing to everyone."""
    start, end = map(int, stat_of(os.getpid())[45:47])
    try:
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), _TITLE[: end - start - 1].ljust(end - start, b"\0"), start)
    except OSError:
        return  # some kernels forbid it
