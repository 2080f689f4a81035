"""The host's spawners, one for each kind of confinement, each replaced when it dies or goes out of date.

none       the plain spawner, which starts all the others
no_write   a fork of it under Landlock, for shipped commands that show no file's contents
wall       a read-only view with the secrets masked; without bubblewrap, a fork that Landlock keeps from them
sandbox    the caller's own sandbox, and never anything less
"""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from connectonion.access.paths import lstat
from connectonion.access.scope import SYSTEM_PATHS, Scope
from connectonion.access.secrets import Secrets
from connectonion.access.watch import FolderWatch
from connectonion.config.settings import Settings
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import CallError, UserError
from connectonion.core.result import BLOCKED_PREFIX
from connectonion.gate.permit import Launch
from connectonion.helper import link
from connectonion.helper.channel import HelperChannel, SpawnerReply
from connectonion.runner.landlock import ReadablePaths
from connectonion.state import running
from connectonion.view.handle import Sandbox, SandboxError, helper_environment
from connectonion.view.layout import Spec
from connectonion.view.support import Support, landlock_sample, try_bubblewrap

_MAX_SANDBOXES = 64
_REVIEW_SECONDS = 1


class SpawnTarget(NamedTuple):
    """Where a command starts."""

    spawner: HelperChannel
    env: Mapping[str, str] = {}  # added to the command's own
    grants: ReadablePaths | None = None  # if Landlock decides what it reads


class _Kept(NamedTuple):
    sandbox: Sandbox
    caller: Caller
    scope: Scope


class Spawners:
    """All the spawners of one host.

    `scratch`, a folder in the project's `.co/`, is the only one that shipped commands may write. `log_refusal` records
    a connection that a sandbox's proxy refused.
    """

    def __init__(self, scratch: str, log_refusal: Callable[[Call, str], None] = lambda *_: None) -> None:
        self._scratch, self._log_refusal = scratch, log_refusal
        self._scratch_inode: int | None = None
        self._python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        self._process: subprocess.Popen[bytes] | None = None
        self._plain: HelperChannel | None = None
        self._greeting: asyncio.Future[SpawnerReply] | None = None  # the plain spawner's first reply
        self._no_write: HelperChannel | None = None
        self._landlocked: SpawnTarget | None = None
        self._granting = asyncio.Lock()
        self._grants_watch: FolderWatch | None = None
        self._review: asyncio.TimerHandle | None = None
        self._walls: dict[tuple[str, ...], Sandbox] = {}  # by the folders that are searched for secrets
        self._sandboxes: dict[str, _Kept] = {}  # by the caller's address, the most recently used last
        self.support = Support()

    async def start(self) -> None:
        """Find out which walls work. Raises UserError if commands cannot be started at all."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        _, asked = self.plain().ask("landlock", landlock_sample(os.path.dirname(os.path.dirname(self._scratch))))
        support = try_bubblewrap()
        if (landlock := (await asked).code) < 0:
            self.close()
            raise UserError(f"the process that starts commands ended at once. Check that {sys.executable} runs.")
        self.support = support._replace(landlock=landlock)

    def can_start_commands(self) -> bool:
        """False if the last attempt to start the plain spawner failed. Asking also makes a new attempt."""
        greeting = self._greeting
        try:
            self.plain()
        except OSError:
            return False
        return greeting is not None and not (greeting.done() and greeting.result().code)

    def plain(self) -> HelperChannel:
        if self._plain is None or self._plain.closed:
            self._stop_process()
            self._greeting = None
            channel = self._plain = HelperChannel()
            with channel.far_end as far_end:  # closed on a failure too, which closes the channel
                self._process = subprocess.Popen(
                    link.command(sys.executable, "helper.spawner"),
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    env=helper_environment(),
                    start_new_session=True,  # Ctrl-C at the host's terminal must drain the calls, not cut them off
                )
            running.mark_as_started_by_a_host(self._process.pid)
            self._greeting = channel.ask("discard")[1]
        return self._plain

    async def target_for(self, launch: Launch, caller: Caller, settings: Settings) -> SpawnTarget:
        """Raises CallError if the command cannot be confined as it must be."""
        if launch.confinement == "sandbox":
            return await self._sandbox(launch, caller, settings)
        if launch.confinement == "none" or settings.sandbox == "off":
            return SpawnTarget(self.plain())
        is_required, support = settings.sandbox == "required", self.support
        self._keep_scratch()
        if support.bubblewrap and (launch.confinement == "wall" or (is_required and not support.landlock)):
            with suppress(SandboxError):
                return await self._wall(launch.scope)
        if support.landlock and launch.confinement == "wall":
            return await self._landlock_wall(launch.scope.secrets)
        if support.landlock:
            if self._no_write is None or self._no_write.closed:
                self._no_write = self._fork_read_only(None)
            return SpawnTarget(self._no_write, {"TMPDIR": self._scratch})
        if is_required:
            raise CallError("failed", support.unmet_requirement("required") or "the `sandbox: required` wall failed")
        return SpawnTarget(self.plain())

    def why_no_sandbox(self) -> str:
        """The refusal of a sandboxed command, where bubblewrap does not work."""
        return f"{BLOCKED_PREFIX} This runs only in a sandbox, and {self.support.problem}."

    def review(self, scope_of: Callable[[Caller], Scope | None]) -> None:
        """End each sandbox whose caller's scope has changed. `scope_of` gives None for one who has lost access."""
        for address, kept in list(self._sandboxes.items()):
            scope = scope_of(kept.caller)
            if scope is None or scope.for_sandbox() != kept.scope:
                self._end_sandbox(address, "its caller's access has changed")

    def close(self) -> None:
        for address in list(self._sandboxes):
            self._end_sandbox(address, "the host stopped")
        for wall in self._walls.values():
            wall.close()
        self._retire_landlocked()
        for channel in (self._no_write, self._plain):
            if channel:
                channel.close()
        self._stop_process()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _sandbox(self, launch: Launch, caller: Caller, settings: Settings) -> SpawnTarget:
        scope, limits = launch.scope, settings.limits
        if not self.support.bubblewrap:
            raise CallError("blocked", self.why_no_sandbox())
        spec = self._spec(scope, scope.write, isolated=True)._replace(
            protected=tuple(held.path for held in scope.protected),
            system=SYSTEM_PATHS,
            search_path=launch.env["PATH"],
            shares_network=scope.network is True,
            processes=limits.sandbox_processes,
            memory_bytes=limits.sandbox_memory_bytes,
            tmp_bytes=limits.sandbox_tmp_bytes,
        )
        hosts = () if isinstance(scope.network, bool) else scope.network
        kept = self._sandboxes.get(caller.address)
        if kept and not kept.sandbox.spawner.closed and kept.sandbox.is_current(spec, hosts):
            sandbox = self._sandboxes.pop(caller.address).sandbox
        else:
            self._make_room(caller)
            _make_missing_folders(scope)

            def log_refusal(target: str, reason: str) -> None:
                self._log_refusal(Call("network", {"host": target}, caller), reason)

            sandbox = Sandbox(self.plain(), spec, hosts, log_refusal)
        self._sandboxes[caller.address] = _Kept(sandbox, caller, scope)
        try:
            await sandbox.prepare()
        except SandboxError as error:
            raise CallError("blocked", f"{BLOCKED_PREFIX} The sandbox could not be built: {error}") from None
        return SpawnTarget(sandbox.spawner, sandbox.env)

    def _make_room(self, caller: Caller) -> None:
        self._end_sandbox(caller.address, "its caller's scope has changed")
        if len(self._sandboxes) >= _MAX_SANDBOXES:
            idle = next((address for address, kept in self._sandboxes.items() if not kept.sandbox.spawner.users), None)
            if idle is None:
                raise CallError("limit", f"limit: {_MAX_SANDBOXES} other callers are using a sandbox. Try again later.")
            self._end_sandbox(idle, "it made room for another caller's")

    def _end_sandbox(self, address: str, reason: str) -> None:
        if kept := self._sandboxes.pop(address, None):
            kept.sandbox.spawner.why_closed = f"the sandbox was ended, because {reason}"
            kept.sandbox.close()

    async def _wall(self, scope: Scope) -> SpawnTarget:
        """Raises SandboxError. One that could not be built is not tried again until something changes."""
        spec = self._spec(scope, (self._scratch,), isolated=False)
        wall = self._walls.get(spec.read)
        if wall is None or not wall.is_current(spec) or (wall.spawner.closed and not wall.problem):
            if wall:
                wall.spawner.retire()
            wall = self._walls[spec.read] = Sandbox(self.plain(), spec)
        wall.spawner.hold()  # or another call could retire it while this one waits
        try:
            await wall.prepare()
        finally:
            asyncio.get_running_loop().call_soon(wall.spawner.release)
        return SpawnTarget(wall.spawner, wall.env)

    def _spec(self, scope: Scope, write: tuple[str, ...], *, isolated: bool) -> Spec:
        read = (scope.project,) if scope.read is None else scope.read
        programs = (self.support.bubblewrap or "", self._python, self.support.landlock)
        return Spec(isolated, *programs, scope.project, scope.secrets.home, scope.secrets.extra, read, write)

    async def _landlock_wall(self, secrets: Secrets) -> SpawnTarget:
        async with self._granting:
            place = self._landlocked
            if place is None or place.spawner.closed or not (place.grants and place.grants.is_current(secrets)):
                self._retire_landlocked()
                watch, self._grants_watch = self._grants_watch or FolderWatch(), None  # a cancelled thread keeps it
                grants = await asyncio.to_thread(ReadablePaths, secrets, watch)
                self._grants_watch = watch
                place = self._landlocked = SpawnTarget(
                    self._fork_read_only([*grants.inodes]), {"TMPDIR": self._scratch}, grants
                )
                self._review_later(grants, secrets)
            return place

    def _review_later(self, grants: ReadablePaths, secrets: Secrets) -> None:
        """A Landlock rule pins its file, so one that is deleted would keep its disk space until the next command."""

        def review() -> None:
            if grants.is_current(secrets):
                self._review_later(grants, secrets)
            else:
                self._retire_landlocked()

        self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, review)

    def _retire_landlocked(self) -> None:
        if self._review:
            self._review.cancel()
        if self._landlocked:
            self._landlocked.spawner.retire()
            self._landlocked = None

    def _fork_read_only(self, readable: list[str] | None) -> HelperChannel:
        channel = HelperChannel()
        with channel.far_end as far_end:
            rules = (self.support.landlock, readable, [self._scratch, os.devnull])
            self.plain().ask("fork", *rules, fds=[far_end.fileno()])
        return channel

    def _keep_scratch(self) -> None:
        """Make the scratch folder again if it is gone. Landlock's rules follow the old one, so they are made anew."""
        status = lstat(self._scratch)
        if status is None:
            os.mkdir(self._scratch, 0o700)
            status = os.lstat(self._scratch)
        elif status.st_ino == self._scratch_inode:
            return
        self._scratch_inode = status.st_ino
        self._retire_landlocked()
        if self._no_write:
            self._no_write.retire()
            self._no_write = None

    def _stop_process(self) -> None:
        if self._process:
            try:
                self._process.wait(3)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


def _make_missing_folders(scope: Scope) -> None:
    """Only what exists can be mounted. A `write` path with an extension is taken for a file, and left to the owner."""
    for path in scope.write:
        is_folder = not os.path.splitext(path)[1] and not path.startswith("/dev/")
        if is_folder and os.path.realpath(path) == path and not scope.why_unwritable(path):
            with suppress(OSError):
                os.makedirs(path)
