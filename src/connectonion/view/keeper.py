"""The process that builds one view and then looks after it from outside: it places mounts, and enforces the limits.

No command inside can see or signal it. If it fails or is killed, the view ends with it.
"""

import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from connectonion.core import modules
from connectonion.helper.link import FAILED, HostSocket
from connectonion.view import limits, watchdog
from connectonion.view.layout import SCRATCH, STAGE, MachineLayout, SandboxLayout, Spec
from connectonion.view.mounts import Mounts, join_all_but_mounts
from connectonion.view.sandbox_tree import MachineFiles, SandboxTree

# The host's steps, each with the method that carries it out.
_STEPS: dict[str, Any] = {
    "mask": Mounts.mask,
    "mask_socket": Mounts.mask_socket,
    "replace": Mounts.replace,
    "unmask": Mounts.unmask,
    "read_only": Mounts.make_read_only,
    "pin": Mounts.pin,
    "publish": Mounts.publish,
}


def main() -> None:
    """Build a view on the host's `build` request, reply with what it shows and its root, and then serve it."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # it ends when the host's socket closes, and must then tidy up
    host = HostSocket()
    (_, request_id, fields), fds = host.request()
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        try:
            keeper = Keeper(Spec(*fields), fds[0], cleanup)
        except Exception as error:
            host.reply(request_id, FAILED, text=str(error) or repr(error))
            raise
        keeper.describe(host, request_id)
        keeper.serve(host)


class Keeper:
    """One running view. `cleanup` ends it."""

    def __init__(self, spec: Spec, spawner_socket: int, cleanup: ExitStack) -> None:
        sandbox = SandboxLayout(spec) if spec.is_sandbox else None
        layout = sandbox or MachineLayout(spec)
        self.shown, is_root = layout.shown, os.geteuid() == 0
        group = cleanup.enter_context(limits.process_group(spec.processes)) if sandbox else None
        bubblewrap, pid = _start_bubblewrap(spec, layout, spawner_socket)
        cleanup.callback(bubblewrap.wait)
        self._spawner = os.open(f"/proc/{pid}", os.O_DIRECTORY)  # unlike its pid, this never names another process
        self._ended = bubblewrap.stdout
        # Killing a sandbox's first process ends all the rest. The other view's spawner is spared when the host has
        # gone (EOFError), since it then ends its own commands and exits.
        cleanup.push(lambda reason, *_: watchdog.kill(self._spawner) if sandbox or reason is not EOFError else None)
        if group:
            limits.join(group, pid)
        join_all_but_mounts(pid)
        machine = MachineFiles() if sandbox else None
        self.mounts = Mounts(
            pid, closes_to_root=is_root and not sandbox, has_own_network=bool(sandbox) and not spec.shares_network
        )
        self._tree = self._watchdog = None
        if sandbox and machine:
            self._tree = SandboxTree(self.mounts, machine, sandbox)
            self._watchdog = watchdog.Watchdog(self.mounts.inside("/proc"), spec)
        self._pid, self._group = pid, group

    def describe(self, host: HostSocket, request_id: int) -> None:
        host.reply(request_id, text=json.dumps([self.shown, self.mounts.mask_device]), fds=[self.mounts.root])

    def widen(self, spec: Spec) -> None:
        """Raise a running sandbox's limits, and get its new mounts ready. They show once the host has masked them."""
        assert self._tree and self._watchdog
        self.shown = self._tree.prepare(SandboxLayout(spec))
        self._watchdog.spec = spec
        limits.raise_processes(self._pid, self._group, spec.processes)

    def serve(self, host: HostSocket) -> None:
        """Answer the host, until the spawner inside has ended."""
        assert self._ended
        poller = select.poll()
        poller.register(0, select.POLLIN)
        poller.register(self._ended, select.POLLHUP)  # bubblewrap and the spawner hold the other end
        while [fd for fd, _ in poller.poll()] == [0]:
            match host.request()[0]:
                case ("steps", request_id, steps, wants_masked):
                    try:
                        self.take(steps)
                    except OSError as error:
                        host.reply(request_id, FAILED, text=str(error))
                        raise
                    host.reply(request_id, text=json.dumps(self.mounts.masked() if wants_masked else []))
                case (("widen" | "reveal") as verb, request_id, fields) if self._tree:
                    try:
                        self.widen(Spec(*fields)) if verb == "widen" else self._tree.reveal()
                    except OSError as error:
                        host.reply(request_id, FAILED, text=str(error))
                        raise
                    self.describe(host, request_id)
                case ("wake", request_id, sandboxes) if self._watchdog:
                    self._watchdog.wake()
                    limits.share_inotify(sandboxes)
                    host.reply(request_id)
                case ("why_ended", request_id) if self._watchdog:  # the reply waits until the watchdog ends the sandbox
                    self._watchdog.tell = partial(host.reply, request_id, 0, 0)
                case ("socket", request_id, family):
                    try:
                        made = socket.socket(family)  # it belongs to the sandbox's network, wherever it is used
                    except OSError as error:
                        host.reply(request_id, FAILED, error.errno or 0)
                        continue
                    with made:
                        host.reply(request_id, fds=[made.fileno()])

    def take(self, steps: Iterable[Sequence[Any]]) -> None:
        """Carry out steps, each a name from `_STEPS`, a path and any further argument. Raises OSError."""
        for name, path, *more in steps:
            try:
                for _ in self.mounts.each_copy(path):
                    _STEPS[name](self.mounts, path, *more)
            except OSError as error:
                raise OSError(f"{path} could not be protected ({name}: {error.strerror})") from None


def _start_bubblewrap(
    spec: Spec, layout: MachineLayout | SandboxLayout, spawner_socket: int
) -> tuple["subprocess.Popen[bytes]", int]:
    """Start bubblewrap. Returns its process and the pid of the spawner inside, once that has confined itself."""
    if spec.is_sandbox:
        processes = spec.processes if limits.kernel_counts_processes() else None
        settings: tuple[object, ...] = ("sandbox", spec.landlock, processes)
    else:
        settings = ("view", spec.landlock, [SCRATCH, os.devnull])
    spawner = modules.command(spec.python, "helper.spawner", f"*{settings!a}", layout.package_root)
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
