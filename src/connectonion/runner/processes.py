"""The processes of one call, which may be spread over several spawners."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from connectonion.core.errors import CallError
from connectonion.gate.permit import Launch
from connectonion.helper.channel import HelperChannel, SpawnerReply
from connectonion.helper.link import FAILED, LOST
from connectonion.runner.spawners import Spawners


class _Started(NamedTuple):
    request_ids: list[int]
    exited: list[int]  # the pids of ended commands, whose children may live on


class Processes:
    """Starts a call's commands, and remembers them so that they can be ended together."""

    def __init__(self, spawners: Spawners) -> None:
        self._spawners = spawners
        self._started: dict[HelperChannel, _Started] = {}

    def start(
        self,
        spawner: HelperChannel,
        launch: Launch,
        env: Mapping[str, str],
        cwd: str,
        fds: list[int],
        *,
        tty: bool,
        on_slow: Callable[[], None],
    ) -> Awaitable[int]:
        """Starts at once. Awaiting gives the exit code, or raises OSError if the program could not start.

        `env` is added to the launch's own. With `tty`, the terminal among `fds` becomes the command's controlling one.
        `on_slow` is called if it has not ended within a few milliseconds.
        """
        started = self._use(spawner)
        fields = launch.program, [*launch.argv], {**launch.env, **env}, cwd, tty
        request_id, reply = spawner.ask("start", *fields, fds=fds, on_started=on_slow)
        started.request_ids.append(request_id)

        async def exit_code() -> int:
            code, pid, *_ = _checked(spawner, await reply)
            started.exited.append(pid)
            return code

        return exit_code()

    async def open_terminal(self, spawner: HelperChannel) -> Sequence[int]:
        """The two ends of a new pseudo-terminal, made by the spawner so that its commands know it by name."""
        self._use(spawner)
        return _checked(spawner, await spawner.ask("terminal")[1]).fds

    async def are_busy(self) -> bool:
        """Whether something that the ended commands left behind is at work, and not asleep."""
        replies = [spawner.ask("busy", started.exited)[1] for spawner, started in self._started.items()]
        return any(reply.code > 0 for reply in await asyncio.gather(*replies))

    def discard(self, pipes: list[int]) -> None:
        """Have a spawner read these pipes to their end. A sandbox's own does so, and bears the cost."""
        sandboxed = (spawner for spawner in self._started if spawner.has_own_pids)
        spawner = next(sandboxed, None) if len(self._started) == 1 else None
        (spawner or self._spawners.plain()).ask("discard", fds=pipes)

    async def end(self, pipes: list[int]) -> None:
        """Returns once all are gone. The spawners finish the job even if this wait is cancelled."""
        replies = []
        for spawner, (request_ids, exited) in self._started.items():
            if not spawner.closed:
                replies.append(spawner.ask("end", request_ids, exited, [], pipes)[1])
            elif not spawner.has_own_pids:  # it was killed, and its commands run on without a parent
                orphaned = [spawner.running[n] for n in request_ids if n in spawner.running]
                with suppress(OSError):
                    replies.append(self._spawners.plain().ask("end", [], exited, orphaned, pipes)[1])
        for reply in replies:
            await reply

    def release(self) -> None:
        while self._started:
            self._started.popitem()[0].release()

    def _use(self, spawner: HelperChannel) -> _Started:
        if spawner not in self._started:
            spawner.hold()
            self._started[spawner] = _Started([], [])
        return self._started[spawner]


def _checked(spawner: HelperChannel, reply: SpawnerReply) -> SpawnerReply:
    if reply.code == FAILED:
        raise OSError(reply.number, reply.text or os.strerror(reply.number))
    if reply.code == LOST:
        raise CallError("failed", f"{spawner.why_closed}, so the outcome is unknown")
    return reply
