"""`co-python`, which is also `co` where there is no C compiler: hand a verb to a sharing process, or run it here.

launcher.c is its twin, and sharing_server.py describes the exchange. Imports are most of its running time, so it uses
the C modules behind `signal` and `socket`: importing those two wrappers would add half again.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import gc
import os
import sys

from connectonion.cli.host_verbs import is_shared

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ANSWER_SECONDS = 3  # a new process first has to import the client
_NUDGE_SECONDS = 0.2


def main() -> int:
    gc.disable()  # until the imports are done: what they make lives for good, so collecting it only costs time
    words = sys.argv[1:]
    installation = os.path.dirname(os.path.realpath(sys.argv[0]))  # the folder that holds `co` and `co-python`
    if is_shared(words) and sys.path[0] == installation:
        del sys.path[0]  # this script's folder, which holds no module but would be searched for each one
    may_share = is_shared(words) and sys.platform == "linux" and os.environ.get("CO_SHARE") != "0"
    try:
        code = _share(installation, words) if may_share else None
    except KeyboardInterrupt:
        return 130
    if code is None:
        from connectonion.cli.main import run

        code = run()
        if words[:1] != ["call"]:
            return code
    os._exit(code)  # all output has been written, and Python's tidying up would take several milliseconds


def _share(installation: str, words: list[str]) -> int | None:
    """The verb's exit code, or None if no process took it, in which case nothing has run."""
    if "HOME" not in os.environ or None in (sys.stdin, sys.stdout, sys.stderr):
        return None
    folder = os.environ["HOME"] + "/.co/share"
    try:
        paths = [f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".sock")]
    except OSError:
        paths = []
    request = os.fsencode("\0".join([installation, *words]))
    taken = _hand_over(folder, paths, request)
    if taken is None and "--help" not in words:
        from connectonion.cli.sharing import start

        if path := start(folder, installation):
            taken = _hand_over(folder, [path], request)
    return None if taken is None else _wait_for_exit_code(*taken)


def _hand_over(folder: str, paths: list[str], request: bytes) -> tuple[socket.socket, bool] | None:
    """The connection to the first process that takes the verb and the streams, and whether it wants our signals."""
    try:
        with open(f"{folder}/lock", "r+b", buffering=0) as lock:
            if os.fstat(lock.fileno()).st_uid != os.geteuid():
                return None
            return next(filter(None, (_offer(path, request, lock.fileno()) for path in paths)), None)
    except OSError:
        return None


def _offer(path: str, request: bytes, lock: int) -> tuple[socket.socket, bool] | None:
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.settimeout(_NUDGE_SECONDS)
    try:
        control.connect(path)
        _send_with(control, request, [lock])
        if answer := _receive(control, lambda: False):
            _send_with(control, b"\0", [0, 1, 2])
            return control, answer == b"\1"
    except OSError:
        pass
    control.close()
    return None


def _receive(control: socket.socket, is_patient: "Callable[[], bool]") -> bytes:
    """The process's next byte, or none. It has `_ANSWER_SECONDS`, not counting the time for which `is_patient`.

    It is woken in case it has been stopped, since no timeout or signal of ours would hold meanwhile.
    """
    left: float = _ANSWER_SECONDS
    try:
        while left > 0:
            try:
                return control.recv(1)
            except TimeoutError:
                left -= 0 if is_patient() else _NUDGE_SECONDS
            pid = int.from_bytes(control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], sys.byteorder)
            if pid:
                _wake(pid)
    except OSError:
        pass
    return b""


def _wake(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGCONT)
    except OSError:
        return  # it is the process's starter, which has gone


def _obey(number: int) -> None:
    """Do what the signal does to a process that does not catch it."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _send_with(control: socket.socket, data: bytes, fds: list[int]) -> None:
    rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    control.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])


def _wait_for_exit_code(control: socket.socket, wants_signals: bool) -> int:
    caught = 0

    def on_signal(number: int, _frame: object) -> None:
        """Closing our half tells the process to end the remote command, just as our death would."""
        nonlocal caught
        caught = number
        signal.signal(number, signal.SIG_DFL)
        control.shutdown(socket.SHUT_WR)

    def pass_on(number: int, _frame: object) -> None:
        nonlocal caught
        caught = number if number in ending else caught
        try:
            control.send(bytes([number]))
        except OSError:
            return  # the process has gone, as the wait is about to find
        if number == signal.SIGTSTP:
            _obey(number)
            signal.signal(number, pass_on)
            pass_on(signal.SIGCONT, None)

    ending = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    for number in (*ending, signal.SIGWINCH, signal.SIGTSTP) if wants_signals else ending:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on if wants_signals else on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*ending, signal.SIGWINCH))
    code = _receive(control, lambda: wants_signals or not caught)
    if caught and wants_signals and not code:
        _obey(caught)  # it killed the verb
    if caught and not wants_signals:
        return 128 + caught
    if code:
        return code[0]
    print("co: the sharing process ended. The outcome is unknown: the call was not sent again", file=sys.stderr)
    return 255
