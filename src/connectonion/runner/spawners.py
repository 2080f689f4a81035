"""The spawner for each kind of confinement. The plain one starts all the others, and each is replaced when it dies."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from string import Template
from typing import NamedTuple

from connectonion.access.paths import lstat
from connectonion.access.root import MACHINE, Root
from connectonion.access.secrets import SecretError, Secrets
from connectonion.config.settings import Settings
from connectonion.core import modules
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError, UserError
from connectonion.gate.permit import Launch
from connectonion.gate.policy import Policy
from connectonion.helper import link
from connectonion.helper.channel import HelperChannel, SpawnerReply
from connectonion.proxy.handle import NetworkLog
from connectonion.runner.landlock import ReadablePaths
from connectonion.state import running
from connectonion.view.handle import View
from connectonion.view.pool import DraftOf, HomeOf, Views

_REVIEW_SECONDS = 1


class SpawnTarget(NamedTuple):
    """Where a command starts."""

    spawner: HelperChannel
    env: Mapping[str, str] = {}  # added to the command's own
    grants: ReadablePaths | None = None  # if Landlock decides what it reads
    root: Root = MACHINE  # through which the host opens a file for it


class Spawners:
    """All the spawners of one host.

    `scratch`, a folder in the project's `.co/`, is the only one that shipped commands may write. The other
    arguments are for `Views`.
    """

    def __init__(self, scratch: str, network_log: NetworkLog, draft_of: DraftOf, home_of: HomeOf) -> None:
        self._scratch = scratch
        self._scratch_inode: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._plain: HelperChannel | None = None
        self._greeting: asyncio.Future[SpawnerReply] | None = None  # the plain spawner's first reply
        self._no_write: HelperChannel | None = None
        self._landlocked: SpawnTarget | None = None
        self._granting = asyncio.Lock()
        self._review: asyncio.TimerHandle | None = None
        self.views = Views(self.plain, scratch, network_log, draft_of, home_of)

    async def start(self, policy: Policy) -> None:
        """Raises UserError if commands cannot be started at all."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        _, asked = self.plain().ask("discard")
        self.views.support, self.views.search_path = policy.support, policy.environment.minimal["PATH"]
        if (await asked).code:
            self.close()
            raise UserError(f"the process that starts commands ended at once. Check that {sys.executable} runs.")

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
                    modules.command(sys.executable, "helper.spawner"),
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    env=link.environment(),
                    start_new_session=True,  # Ctrl-C at the host's terminal must drain the calls, not cut them off
                )
            running.mark_as_started_by_a_host(self._process.pid)
            self._greeting = channel.ask("discard")[1]
        return self._plain

    async def target_for(self, launch: Launch, caller: Caller, settings: Settings) -> SpawnTarget:
        """The spawner with the confinement that the gate chose. Raises CallError rather than confine less."""
        if launch.confinement == "none":
            return SpawnTarget(self.plain())
        if launch.confinement == "sandbox":
            view = await self.views.sandbox(caller, launch.scope, settings)
            variables = await _sandbox_variables(view, launch, self.views.search_path)
            return SpawnTarget(view.spawner, variables, root=view.root)
        self._keep_scratch()
        if launch.confinement == "view":
            view = await self.views.machine(launch.scope)
            return SpawnTarget(view.spawner, view.env, root=view.root)
        if launch.confinement == "landlock":
            return await self._without_secrets(launch.scope.secrets)
        if self._no_write is None or self._no_write.closed:
            self._no_write = self._fork_read_only(None)
        return SpawnTarget(self._no_write, {"TMPDIR": self._scratch})

    def close(self) -> None:
        self.views.close()
        self._retire_landlocked()
        for channel in (self._no_write, self._plain):
            if channel:
                channel.close()
        self._stop_process()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _without_secrets(self, secrets: Secrets) -> SpawnTarget:
        """A spawner that Landlock keeps from the secrets."""
        async with self._granting:
            target = self._landlocked
            if target is None or target.spawner.closed or not (target.grants and target.grants.are_current(secrets)):
                self._retire_landlocked()
                try:
                    grants = await asyncio.to_thread(ReadablePaths, secrets)
                except SecretError as error:
                    raise CallError("blocked", f"blocked: the host could not hide its secrets: {error}") from None
                spawner = self._fork_read_only([*grants.inodes])
                target = self._landlocked = SpawnTarget(spawner, {"TMPDIR": self._scratch}, grants)
                self._review_later(grants, secrets)
            return target

    def _review_later(self, grants: ReadablePaths, secrets: Secrets) -> None:
        """Retire the spawner once its grants are outdated.

        A rule holds its file, so a deleted one would keep its space.
        """

        def review() -> None:
            if grants.are_current(secrets):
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
            rules = (self.views.support.landlock, readable, [self._scratch, os.devnull])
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


async def _sandbox_variables(view: View, launch: Launch, host_path: str) -> dict[str, str]:
    """The view's variables, but for those that the role sets itself, and then the proxy's. Raises CallError."""
    assert view.way_out
    role_env = dict(launch.scope.env)
    from_role = {*role_env, *launch.scope.pass_env} - {"HOME"}
    kept = {name: value for name, value in view.env.items() if name not in from_role or name not in launch.env}
    if "PATH" in role_env and role_env["PATH"] == launch.env["PATH"]:
        kept["PATH"] = _expanded_path(role_env["PATH"], host_path, view.env["HOME"])
    return kept | await view.way_out.variables(launch.env)


def _expanded_path(typed: str, host_path: str, home: str) -> str:
    """A role's PATH with `~`, `$HOME` and `$PATH` filled in. Taken as text, `~/bin:$PATH` would find no program."""
    return Template(re.sub("(^|:)~(?=/)", r"\1$HOME", typed)).safe_substitute(HOME=home, PATH=host_path)
