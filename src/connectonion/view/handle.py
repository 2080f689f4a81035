"""The host's side of one running sandbox: its keeper, the spawner inside, and its proxy."""

import asyncio
import errno
import json
import os
import socket
import sys
from collections.abc import Callable, Sequence

from connectonion.access.mounts import current_mounts
from connectonion.access.paths import lstat, within
from connectonion.core.errors import ConnectOnionError
from connectonion.helper import link
from connectonion.helper.channel import HelperChannel, SpawnerReply
from connectonion.proxy.server import Proxy
from connectonion.view.layout import Spec

_PASSED_ON = ("LD_LIBRARY_PATH", "CO_BROWSER_PROFILE_DIR", "XDG_CONFIG_HOME")  # for Python, and to find secrets


class SandboxError(ConnectOnionError):
    """Why a sandbox could not be built."""


def helper_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


class Sandbox:
    """A caller's sandbox, or the wall behind the shipped entries. `parent` is the spawner that starts its keeper."""

    def __init__(
        self,
        parent: HelperChannel,
        spec: Spec,
        listed_hosts: Sequence[str] = (),
        log_refusal: Callable[[str, str], None] = lambda *_: None,
    ) -> None:
        self.spec, self._listed_hosts = spec, listed_hosts
        self._mount_table, self._mounts, self._inodes = current_mounts(), self._mounts_in_view(), self._root_inodes()
        self._keeper, self.spawner = HelperChannel(), HelperChannel(has_own_pids=spec.isolated)
        self._keeper.on_close = self.spawner.on_close = self.close
        if spec.isolated:
            self.spawner.why_closed = "the sandbox was ended, as it is when it passes a limit"
        self._proxy = Proxy(listed_hosts, self._new_socket, log_refusal) if listed_hosts else None
        self._built = asyncio.create_task(self._build(parent))
        self.env: dict[str, str] = {}  # added to each command's environment
        self.problem: str | None = None

    def is_current(self, spec: Spec, listed_hosts: Sequence[str] = ()) -> bool:
        """Whether it still serves. A mount follows its folder, so one that is replaced or mounted on outdates it."""
        if (table := current_mounts()) is not self._mount_table and self._mounts_in_view() == self._mounts:
            self._mount_table = table
        wanted = (spec, listed_hosts, table, self._root_inodes())
        return wanted == (self.spec, self._listed_hosts, self._mount_table, self._inodes)

    async def prepare(self) -> None:
        """Returns once every secret that exists now is masked. Raises SandboxError."""
        if not self._built.done():
            await asyncio.shield(self._built)
        if self.problem or (await self._keeper.ask("prepare")[1]).code:
            raise SandboxError(self.problem or self.spawner.why_closed)

    def close(self) -> None:
        """End it, with all that runs in it."""
        if self._proxy:
            self._proxy.close()
        self.spawner.close()
        self._keeper.close()

    async def _build(self, parent: HelperChannel) -> None:
        if self._keeper.closed:
            return
        argv = link.command(sys.executable, "view.keeper")
        try:
            with self._keeper.far_end as stdin, open(os.devnull, "wb") as null:
                streams = [stdin.fileno(), null.fileno(), null.fileno()]
                parent.ask("start", argv[0], argv, helper_environment(), "/", False, fds=streams)
            # Held open until the reply, so that a failure is heard from the keeper and not as a closed socket.
            with self.spawner.far_end as inner:
                reply = await self._keeper.ask("build", tuple(self.spec), fds=[inner.fileno()])[1]
            if reply.code:
                raise OSError(reply.text or "the process that builds it ended")
            self.env = json.loads(reply.text) | (await self._proxy.start() if self._proxy else {})
        except OSError as error:
            self.problem = str(error)
            if not self.spec.isolated and not parent.closed:
                print(f"warning: shipped entries run without bubblewrap's wall: {error}", file=sys.stderr)
            self.close()

    async def _new_socket(self) -> socket.socket:
        reply: SpawnerReply = await self._keeper.ask("socket")[1]
        if not reply.fds:
            raise OSError(errno.ENETDOWN, "the sandbox has ended")
        made = socket.socket(fileno=reply.fds[0])
        made.setblocking(False)
        return made

    def _root_inodes(self) -> list[int | None]:
        return [status and status.st_ino for status in map(lstat, {*self.spec.read, *self.spec.write})]

    def _mounts_in_view(self) -> list[object]:
        roots = self.spec.read if self.spec.isolated else ("/",)
        mounts = current_mounts().by_point.values()
        return [mount for mount in mounts if any(within(mount.point, root) for root in roots)]
