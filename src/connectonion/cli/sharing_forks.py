"""The process that forks the workers. It never has a thread, since a fork copies the locks that other threads hold.

It is forked before the sharing process imports the client, while a fork is still cheap. A later fork would make a first
call 5% slower. So this module imports next to nothing.
"""

import _signal as signal  # type: ignore[import-not-found]  # see launcher.py
import _socket
import gc
import os

from connectonion.cli.host_verbs import LOCAL_VERBS
from connectonion.cli.procfs import read_proc

_VERB_BYTES = 32


def start(*, is_wanted_now: bool) -> int:
    """Start that process, and return the descriptor on which to ask it for workers.

    A request is a verb, with the socket that the new worker is to use. If the process could not start, requests fail,
    and each launcher runs its verb itself. With `is_wanted_now` it imports the client at once, in parallel with the
    sharing process, and not at the first request.
    """
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        if not _may_be_in_a_sandbox() and os.fork() == 0:
            _make_workers(theirs.detach(), is_wanted_now)
    except OSError:
        pass
    theirs.close()
    return ours.detach()


def _may_be_in_a_sandbox() -> bool:
    """Whether this process has the flag that Landlock needs.

    If so it makes no workers. Two launchers may then have different rules, which cannot be read, and a worker could
    open a file that its launcher cannot.
    """
    return b"NoNewPrivs:\t1" in read_proc(os.getpid(), "status")


def _make_workers(requests_fd: int, is_wanted_now: bool) -> None:
    """Fork a worker for each socket that is sent, and end them all when the sharing process has gone. Never returns."""
    try:
        os.setpgid(0, 0)
        os.closerange(3, requests_fd)
        os.closerange(requests_fd + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        requests = _socket.socket(fileno=requests_fd)
        if not is_wanted_now and not requests.recv(1, _socket.MSG_PEEK):
            return
        import socket

        from connectonion.cli.main import parser_of
        from connectonion.cli.sharing_worker import Worker

        while (request := socket.recv_fds(requests, _VERB_BYTES, 1))[1]:  # type: ignore[arg-type]
            if (verb := request[0].decode()) in LOCAL_VERBS:
                parser_of(verb)  # imports the verb's module here, so that every later worker has it already
            gc.freeze()
            gc.enable()
            with socket.socket(fileno=request[1][0]) as link:
                if os.fork() == 0:
                    requests.close()
                    link.set_inheritable(False)
                    Worker(link).run()
                    return
            if verb in LOCAL_VERBS:  # only now, so that the first worker need not wait for it
                from connectonion.cli.preload import preload

                preload(verb)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)  # which lets a verb put its terminal and its files right
        os.killpg(0, signal.SIGCONT)
    finally:
        os._exit(0)
