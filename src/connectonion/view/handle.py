"""The host's side of one running view: its keeper, the spawner inside, its masks and its proxy."""

import asyncio
import errno
import json
import os
import socket
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from connectonion.access.mounts import current_mounts
from connectonion.access.paths import lstat, scan_folder, within
from connectonion.access.root import MACHINE, Root
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, Secrets
from connectonion.core import modules
from connectonion.core.errors import ConnectOnionError
from connectonion.helper import link
from connectonion.helper.channel import HelperChannel, SpawnerReply
from connectonion.proxy.handle import WayOut
from connectonion.view.layout import Shown, Spec
from connectonion.view.masks import Masks, Step
from connectonion.view.slow import off_loop_if_slow
from connectonion.view.watchdog import count_threads

_SETTLING_ROUNDS = 100
_UNSETTLED = "secrets are being moved faster than they can be masked. Try again"
_NEAR_THE_LIMIT = 0.9  # less than 1, since some processes have ended by the time that the host counts
_WAKE_SECONDS = 20  # well within the time for which the keeper watches its limits after being woken


class ViewError(ConnectOnionError):
    """Why a view could not be built, or has ended."""


class View:
    """A caller's sandbox, or with no `scope` the view of the whole machine. `parent` starts its keeper."""

    def __init__(self, parent: HelperChannel, spec: Spec, scope: Scope | None = None) -> None:
        self.spec, self.scope, self.shares_network = spec, scope, spec.shares_network
        # Grows as the scope is widened, since no mount is removed.
        self._read = {*spec.read} if spec.is_sandbox else {"/"}
        self._mount_table, self._mounts, self._inodes = current_mounts(), self._mounts_in_view(), self._root_inodes()
        self._keeper, self.spawner = HelperChannel(), HelperChannel(has_own_pids=spec.is_sandbox)
        self._keeper.on_close = self.spawner.on_close = self.close
        self._why_ended: asyncio.Future[SpawnerReply] | None = None
        if spec.is_sandbox:
            self.spawner.why_closed = "the sandbox was ended"
        self.way_out: WayOut | None = None  # a sandbox's proxy
        self._built = asyncio.create_task(self._build(parent))
        self._masks: Masks | None = None
        self._updating: asyncio.Task[object] | None = None
        self._turn = asyncio.Lock()  # first come, first served, so that a stream of changes keeps no call waiting
        self._trees: tuple[str, ...] = ()
        self._wake_at = 0.0
        self._problem: str | None = None
        self.env: dict[str, str] = {}  # added to each command's environment
        self.root = MACHINE

    @property
    def is_in_use(self) -> bool:
        """Whether a command runs in it, or in a sandbox whether one has left a process behind."""
        is_changing = not self._built.done() or bool(self._updating and not self._updating.done())
        return bool(self.spawner.users) or (self.spec.is_sandbox and (is_changing or self._has_processes))

    @property
    def _has_processes(self) -> bool:
        return sum(entry.name.isdigit() for entry in scan_folder(self._proc)) > 1

    @property
    def _proc(self) -> str:
        return f"/proc/self/fd/{self.root.fd}/proc"

    def is_current(self) -> bool:
        """Whether the view can still be used.

        It cannot once a path of its scope was replaced or had a disk mounted in it, since it would show the old files.
        """
        if (table := current_mounts()) is not self._mount_table and self._mounts_in_view() == self._mounts:
            self._mount_table = table
        is_same = table is self._mount_table and all(not n or _inode(path) == n for path, n in self._inodes.items())
        return is_same and not self.spawner.closed

    def lacks_a_new_path(self) -> bool:
        """Whether a path of its scope has been made since it was built."""
        return any(not inode and lstat(path) for path, inode in self._inodes.items())

    def why_no_process(self) -> str | None:
        """What to tell a caller whose command has failed, if its sandbox is at the limit on processes."""
        if self.root.fd is None or count_threads(self._proc) < self.spec.processes * _NEAR_THE_LIMIT - 2:
            return None
        return (
            f"the sandbox is at its limit of {self.spec.processes} processes and threads (limits: sandbox_processes). "
            "To end them all, run this as a command of its own: co sandbox restart"
        )

    async def widen(self, spec: Spec, scope: Scope) -> None:
        """Apply a scope and limits that take nothing away, without ending any process. If that fails, the view ends."""
        await asyncio.shield(self._built)
        async with self._turn:
            await self._last_change()
            if not self.spawner.closed:
                self._updating = asyncio.create_task(self._widen(spec, scope))
                await asyncio.shield(self._updating)

    async def _last_change(self) -> None:
        """Wait for a change whose call was cancelled."""
        if self._updating and not self._updating.done():
            await asyncio.shield(self._updating)

    async def _widen(self, spec: Spec, scope: Scope) -> None:
        spec = spec._replace(shares_network=self.spec.shares_network)  # no process can be moved to another network
        is_same = spec == self.spec and not self.lacks_a_new_path()
        is_same = is_same and bool(self.scope and self.scope.denied_writes == scope.denied_writes)
        self.spec, self.scope = spec, scope
        if is_same and self._masks:
            self._masks.scope = scope
            return
        self._read.update(spec.read)
        self._mounts = self._mounts_in_view()
        self._inodes = self._root_inodes() | {path: inode for path, inode in self._inodes.items() if inode}
        try:
            masks = self._take_description(await self._keeper.ask("widen", tuple(spec))[1])
            if not await self._take_steps(masks, scope.secrets, between_commands=True):
                raise OSError(_UNSETTLED)
            os.close(_checked(await self._keeper.ask("reveal", ())[1]).fds[0])
        except OSError as error:
            self._fail(str(error))

    async def prepare(self, secrets: Secrets, trees: Sequence[str] = (), sandboxes: int = 1) -> None:
        """Returns once every secret that exists now is masked. Raises ViewError.

        A sandbox searches its own scope. For the view of the machine, `trees` are those of the caller's.
        `sandboxes` is how many share the user's inotify watches.
        """
        if not self._built.done():
            await asyncio.shield(self._built)
        self._trees += tuple(tree for tree in trees if tree not in self._trees)
        is_settled = await self.update(secrets, between_commands=True)
        if self.spec.is_sandbox and time.monotonic() > self._wake_at:
            self._wake_at = time.monotonic() + _WAKE_SECONDS
            self._keeper.ask("wake", sandboxes)
        if self.spawner.closed:
            raise ViewError(self._problem or self.spawner.why_closed)
        if not is_settled:
            raise ViewError(_UNSETTLED)

    async def update(self, secrets: Secrets, *, between_commands: bool) -> bool:
        """Mask the secrets that have appeared. Returns False if some kept moving. If a mask fails, the view ends."""
        async with self._turn:
            await self._last_change()
            if (
                not self._masks
                or self.spawner.closed
                or self._masks.are_current(secrets, self._trees, between_commands)
            ):
                return True
            # In a task of its own, so that a call which is cancelled leaves no step planned and not taken.
            self._updating = task = asyncio.create_task(self._take_steps(self._masks, secrets, between_commands))
            return await asyncio.shield(task)

    async def after_command(self, secrets: Secrets) -> None:
        """Let the caller keep the repositories that its command made, so that it can commit to them or remove them."""
        await self.update(secrets, between_commands=False)
        async with self._turn:
            await self._last_change()
            if self._masks:
                self._masks.leave_new_repositories_writable()

    def close(self) -> None:
        """End it, with all that runs in it."""
        if self.way_out:
            self.way_out.close()
        self._keeper.take_replies()
        if self._why_ended and self._why_ended.done() and (reason := self._why_ended.result().text):
            self.spawner.why_closed = f"the sandbox was ended, because {reason}"
        self.spawner.close()
        self._keeper.close()

    async def new_socket(self, family: int = socket.AF_INET) -> socket.socket:
        """A TCP socket on the sandbox's own network."""
        reply: SpawnerReply = await self._keeper.ask("socket", int(family))[1]
        if reply.number:
            raise OSError(reply.number, os.strerror(reply.number))
        if not reply.fds:
            raise OSError(errno.ENETDOWN, "the sandbox has ended")
        made = socket.socket(fileno=reply.fds[0])
        made.setblocking(False)
        return made

    def holds_socket(self, inode: int) -> bool:
        """Whether one of the sandbox's processes has this socket open."""
        processes = (entry.path for entry in scan_folder(self._proc) if entry.name.isdigit())
        for descriptor in (each for process in processes for each in scan_folder(f"{process}/fd")):
            with suppress(OSError):
                if os.readlink(descriptor.path) == f"socket:[{inode}]":
                    return True
        return False

    async def publish(self, files: Mapping[str, bytes]) -> None:
        """Put files where a sandbox can read but not change them. Raises OSError."""
        reply = await self._keeper.ask("steps", [("publish", *file) for file in files.items()], False)[1]
        if reply.code:
            raise OSError(reply.text or self.spawner.why_closed)

    async def _take_steps(self, masks: Masks, secrets: Secrets, between_commands: bool) -> bool:
        """Have the keeper place masks, and return whether every secret that existed at the start now has one.

        One may move while its mask is on the way, so each round checks the one before. It does not wait for new
        secrets to stop appearing: an install can bring them for minutes.
        """
        plan = partial(masks.next_steps, secrets, self._trees, between_commands=between_commands)
        try:
            for attempt in range(_SETTLING_ROUNDS):
                steps = await off_loop_if_slow(plan)
                if not steps and not masks.has_strays:
                    return True
                wants_masked, masks.has_strays = masks.has_strays, False
                if masked := await self._ask(steps, wants_masked):
                    await self._ask(await asyncio.to_thread(masks.unmasking, masked, secrets), False)
                if attempt and not masks.may_have_missed:
                    return True
        except (ViewError, SecretError, OSError) as error:
            self._fail(str(error))
        return False

    async def _ask(self, steps: list[Step], wants_masked: bool) -> list[str]:
        reply = await self._keeper.ask("steps", steps, wants_masked)[1]
        if reply.code:
            raise ViewError(reply.text or self.spawner.why_closed)
        masked: list[str] = json.loads(reply.text)
        return masked

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        if not self.spawner.closed:
            self.spawner.why_closed = f"the command was ended, because {problem}"
        self.close()

    async def _build(self, parent: HelperChannel) -> None:
        if self._keeper.closed:
            return
        argv = modules.command(sys.executable, "view.keeper")
        try:
            with self._keeper.far_end as stdin, open(os.devnull, "wb") as null:
                streams = [stdin.fileno(), null.fileno(), null.fileno()]
                parent.ask("start", argv[0], argv, link.environment(), "/", False, fds=streams)
            # Keep this end open until the reply, so that a failure arrives with the keeper's reason for it.
            with self.spawner.far_end as inner:
                reply = await self._keeper.ask("build", tuple(self.spec), fds=[inner.fileno()])[1]
            self._take_description(reply)
            if self.spec.is_sandbox:
                self._why_ended = self._keeper.ask("why_ended")[1]
        except OSError as error:
            self._fail(str(error))

    def _take_description(self, reply: SpawnerReply) -> Masks:
        """Learn from the keeper's reply what the view shows. Raises OSError."""
        fields, mask_device = json.loads(_checked(reply).text)
        shown = Shown(*fields)
        self.root = Root(reply.fds[0], shown.mounts, shown.env.get("HOME"), mask_device)
        weakref.finalize(self.root, os.close, reply.fds[0])  # a file tool's thread may outlast the view
        self.env = dict(shown.env)
        self._masks = Masks(self.root, shown.scope, self.scope)
        return self._masks

    def _root_inodes(self) -> dict[str, int | None]:
        spec = self.spec
        paths = (*spec.read, *spec.write, *filter(None, (spec.scratch, spec.draft, spec.kept_home)))
        real = (path for path in paths if not (self.scope and self.scope.is_in_draft(path)))
        return {path: _inode(path) for path in (*real, *spec.beside_draft)}

    def _mounts_in_view(self) -> list[object]:
        mounts = current_mounts().by_point.values()
        return [mount for mount in mounts if any(within(mount.point, root) for root in self._read)]


def _inode(path: str) -> int | None:
    return status.st_ino if (status := lstat(path)) else None


def _checked(reply: SpawnerReply) -> SpawnerReply:
    if reply.code or not reply.fds:
        raise OSError(reply.text or "the process that builds it ended")
    return reply
