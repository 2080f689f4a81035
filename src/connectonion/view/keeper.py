"""The process that builds one sandbox and then looks after it from outside: its masks and its limits.

No command inside can see or signal it. If it fails or is killed, the sandbox ends with it.
"""

import json
import os
import select
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

from connectonion.helper import link
from connectonion.helper.link import FAILED, HostSocket
from connectonion.view import limits
from connectonion.view.layout import STAGE, WALL_SCRATCH, Layout, Spec
from connectonion.view.masks import Masks
from connectonion.view.mounts import MountView

_POLL_FOLDERS_SECONDS = 1
_POLL_TIMEOUT_MILLISECONDS = 500


def main() -> None:
    """Build a sandbox on the host's `build` request, reply with its variables, and then serve it."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # it ends when the host's socket closes, and must then tidy up
    host = HostSocket()
    (_, request_id, fields), fds = host.request()
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        try:
            keeper = Keeper(host, Layout(Spec(*fields)), fds[0], cleanup)
        except Exception as error:
            host.reply(request_id, FAILED, text=str(error) or repr(error))
            raise
        host.reply(request_id, text=json.dumps(keeper.env))
        keeper.serve()


class Keeper:
    """One running sandbox or wall. `cleanup` ends it."""

    def __init__(self, host: HostSocket, layout: Layout, spawner_socket: int, cleanup: ExitStack) -> None:
        spec = layout.spec
        self._host, self.env = host, layout.env
        group = cleanup.enter_context(limits.process_group(spec.processes)) if spec.isolated else None
        bubblewrap, pid = _start_bubblewrap(layout, spawner_socket)
        cleanup.callback(bubblewrap.wait)
        self._spawner = os.pidfd_open(pid)
        # Killing a sandbox's first process ends all the rest. The wall's spawner is spared when the host has gone
        # (EOFError), since it then ends its own commands and exits.
        cleanup.push(lambda reason, *_: self._kill() if spec.isolated or reason is not EOFError else None)
        if group:
            limits.join(group, pid)
        view = MountView(pid, layout)
        self._masks = Masks(layout, view)
        self._masks.prepare_for_command(poll_all=True)
        self._polled_at = time.monotonic()
        self._watchdog = limits.Watchdog(view.inside("/proc"), spec) if spec.isolated else None

    def serve(self) -> None:
        """Answer the host and follow changes to files, until the spawner inside has ended."""
        poller = select.poll()
        for fd in (0, self._spawner, self._masks.watch.fd):
            if fd >= 0:
                poller.register(fd, select.POLLIN)
        while True:
            ready = dict(poller.poll(_POLL_TIMEOUT_MILLISECONDS if self._masks.watch.polled else None))
            if self._spawner in ready:
                return
            if 0 in ready:
                self._answer()
            else:
                self._masks.update(poll_all=self._is_time_to_poll())

    def _answer(self) -> None:
        match self._host.request()[0]:
            case ("prepare", request_id):
                self._masks.prepare_for_command(poll_all=self._is_time_to_poll())
                self._host.reply(request_id)
                if self._watchdog:
                    self._watchdog.wake()
            case ("socket", request_id):
                with socket.socket() as made:  # it belongs to the sandbox's network, wherever it is used
                    self._host.reply(request_id, fds=[made.fileno()])

    def _is_time_to_poll(self) -> bool:
        if is_time := time.monotonic() >= self._polled_at + _POLL_FOLDERS_SECONDS:
            self._polled_at = time.monotonic()
        return is_time

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._spawner, signal.SIGKILL)


def _start_bubblewrap(layout: Layout, spawner_socket: int) -> tuple["subprocess.Popen[bytes]", int]:
    """Returns bubblewrap, and the pid of the spawner inside once that has confined itself."""
    spec = layout.spec
    if spec.isolated:
        processes = spec.processes if limits.kernel_counts_processes() else None
        settings: tuple[object, ...] = ("sandbox", spec.landlock, processes, spec.memory_bytes)
    else:
        settings = ("wall", spec.landlock, [WALL_SCRATCH, os.devnull])
    spawner = link.command(spec.python, "helper.spawner", f"*{settings!a}", layout.package_root)
    info, tell = os.pipe()
    options = ["--die-with-parent", "--cap-drop", "ALL", *layout.arguments, "--dir", STAGE, "--info-fd", str(tell)]
    process = subprocess.Popen(
        [spec.bubblewrap, *options, *spawner],
        stdin=spawner_socket,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[tell],
    )
    os.close(tell)
    os.close(spawner_socket)
    said = b"bubblewrap ended without a word"
    for line in process.stdout or ():
        if line == b"ready\n":
            with open(info, "rb", buffering=0) as file:
                return process, json.loads(file.read(4096))["child-pid"]
        said = line
    raise OSError(said.decode(errors="replace").strip())
