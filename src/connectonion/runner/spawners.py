"""The host's two spawners, plain and confined, each replaced when it dies or goes out of date."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import connectonion
from connectonion.core.errors import CallError
from connectonion.gate.secrets import Secrets
from connectonion.runner.channel import SpawnerChannel
from connectonion.runner.sandbox import Grant, ReadablePaths
from connectonion.state import running, store

_BOOT = "import sys; sys.path.append(sys.argv[1]); from connectonion.runner.spawner import Spawner; Spawner(0).serve()"
_REVIEW_SECONDS = 1


class Spawners:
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
