"""Start and end a call's processes, through the spawner that confines them as the gate asked."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Awaitable
from contextlib import suppress

import connectonion
from connectonion.core.errors import CallError
from connectonion.gate.permit import Launch
from connectonion.gate.secrets import Secrets
from connectonion.runner.channel import NOT_STARTED, SPAWNER_LOST, Reply, SpawnerChannel
from connectonion.runner.sandbox.grants import Grant, ReadablePaths
from connectonion.state import running, store

_BOOT = "import sys; sys.path.append(sys.argv[1]); import connectonion.runner.helper.spawner as s; s.Spawner(0).serve()"
_REVIEW_SECONDS = 1


class Spawners:
    """The host's spawners, each replaced when it dies or goes out of date."""

    def __init__(self, scratch: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._plain: SpawnerChannel | None = None
        self._confined: SpawnerChannel | None = None
        self._review: asyncio.TimerHandle | None = None
        self._readable: ReadablePaths | None = None
        self._granted: frozenset[Grant] = frozenset()
        self.scratch = scratch  # the one folder that a sandboxed command may write
        self.landlock = 0

    async def start(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        store.make_private_dir(self.scratch)
        _, version = self.plain().ask("version")
        self.landlock = max(0, (await version).code)

    def plain(self) -> SpawnerChannel:
        if self._plain is None or self._plain.closed:
            self._stop_process()
            self._plain = SpawnerChannel()
            package_root = os.path.dirname(os.path.dirname(connectonion.__file__))
            with self._plain.far_end as far_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, package_root],
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                    start_new_session=True,  # Ctrl-C at the host's terminal must drain the calls, not cut them off
                )
            running.mark_as_started_by_a_host(self._process.pid)
        return self._plain

    def confined(self, secrets: Secrets, mode: str) -> SpawnerChannel:
        """For a shipped read-only command. It is the plain spawner where there is no sandbox and none is required."""
        if mode == "required" and not self.landlock:
            raise CallError("failed", "host.yaml has `sandbox: required`, but this system has no Landlock")
        if mode == "off" or not self.landlock:
            return self.plain()
        if self._readable is None or self._readable.secrets is not secrets:
            self._readable = ReadablePaths(secrets)
        grants = self._readable.current()
        if self._confined is None or self._confined.closed or (grants is not self._granted and grants != self._granted):
            if self._confined:
                self._confined.retire()
            self._confined = SpawnerChannel()
            readable = [path for path, _ in grants]
            with self._confined.far_end as far_end:
                self.plain().tell(("confine", readable, [self.scratch, os.devnull]), [far_end.fileno()])
            self._review_later(self._confined)
        self._granted = grants
        return self._confined

    def close(self) -> None:
        if self._review:
            self._review.cancel()
        for channel in (self._confined, self._plain):
            if channel:
                channel.close()
        self._stop_process()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _review_later(self, confined: SpawnerChannel) -> None:
        """A Landlock rule pins its file, so one that is deleted would keep its disk space until the next command."""

        def review() -> None:
            with suppress(OSError):
                if self._readable and self._readable.current() == self._granted:
                    self._review_later(confined)
                    return
            confined.retire()
            self._confined = None

        if self._review:
            self._review.cancel()
        self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, review)

    def _stop_process(self) -> None:
        if self._process:
            try:
                self._process.wait(3)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


class Processes:
    """The processes of one call, so that they can be ended together."""

    def __init__(self, spawners: Spawners, secrets: Secrets, sandbox: str) -> None:
        self._spawners, self._secrets, self._sandbox = spawners, secrets, sandbox
        # For each spawner: the ids of its requests, and the pids of ended commands, whose children may live on.
        self._started: dict[SpawnerChannel, tuple[list[int], list[int]]] = {}

    def start(self, launch: Launch, cwd: str, fds: list[int]) -> Awaitable[int]:
        """Starts at once. Awaiting gives the exit code, or raises OSError if the program could not start."""
        env = dict(launch.env)
        if launch.confinement == "sandbox":
            raise CallError("blocked", "this host cannot build a sandbox, so its sandboxed entries do not run")
        if launch.confinement == "wall":
            spawner = self._spawners.confined(self._secrets, self._sandbox)
            env["TMPDIR"] = self._spawners.scratch
        else:
            spawner = self._spawners.plain()
        if spawner not in self._started:
            spawner.hold()
            self._started[spawner] = [], []
        ids, ended = self._started[spawner]
        request_id, reply = spawner.ask("start", launch.program, list(launch.argv), env, cwd, fds=fds)
        ids.append(request_id)
        return _exit_code(reply, ended)

    async def end(self, pipes: list[int]) -> None:
        """Returns once all are gone. The spawners finish the job even if this wait is cancelled."""
        replies = [spawner.ask("end", ids, ended, pipes)[1] for spawner, (ids, ended) in self._started.items()]
        for reply in replies:
            await reply

    def release(self) -> None:
        while self._started:
            self._started.popitem()[0].release()


async def _exit_code(reply: asyncio.Future[Reply], ended: list[int]) -> int:
    code, detail = await reply
    if code == NOT_STARTED:
        raise OSError(detail, os.strerror(detail))
    if code == SPAWNER_LOST:
        raise CallError("failed", "the host lost the process that starts its commands, so the outcome is unknown")
    ended.append(detail)
    return code
