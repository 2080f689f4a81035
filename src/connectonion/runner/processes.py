"""The processes of one call."""

import asyncio
import os
from collections.abc import Awaitable

from connectonion.core.errors import CallError
from connectonion.gate.permit import Launch
from connectonion.gate.secrets import Secrets
from connectonion.runner.channel import NOT_STARTED, SPAWNER_LOST, Reply, SpawnerChannel
from connectonion.runner.spawners import Spawners


class Processes:
    def __init__(self, spawners: Spawners, secrets: Secrets, sandbox: str) -> None:
        self._spawners, self._secrets, self._sandbox = spawners, secrets, sandbox
        # For each spawner: the tickets given out, and the pids of ended commands, whose children may live on.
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
        tickets, ended = self._started[spawner]
        ticket, reply = spawner.ask("start", launch.program, list(launch.argv), env, cwd, fds=fds)
        tickets.append(ticket)
        return _exit_code(reply, ended)

    async def end(self, pipes: list[int]) -> None:
        """Returns once all are gone. The spawners finish the job even if this wait is cancelled."""
        replies = [spawner.ask("end", tickets, ended, pipes)[1] for spawner, (tickets, ended) in self._started.items()]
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
