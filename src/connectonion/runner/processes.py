"""The processes of one call, which may be spread over several spawners."""

import asyncio
import os
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from connectonion.core.command import CommandResult
from connectonion.core.errors import CallError, ErrorKind
from connectonion.core.result import EndedBy
from connectonion.gate.permit import Launch
from connectonion.helper.channel import HelperChannel, OnStarted, SpawnerReply
from connectonion.helper.link import FAILED, LOST, split_output
from connectonion.runner.spawners import Spawners


class CutShort(CallError):
    """The host ended a line that had started."""

    def __init__(self, kind: ErrorKind, message: str, ended_by: EndedBy) -> None:
        super().__init__(kind, message)
        self.ended_by = ended_by


class Leftovers(NamedTuple):
    """The processes that ran on after their line had ended."""

    processes: str  # as `proctree.name_members` gives them
    spawners: list[HelperChannel]


class _Started(NamedTuple):
    request_ids: list[int]
    exited: list[int]  # the pids of ended commands, whose children may live on


class Processes:
    """Starts a call's commands, and remembers them so that they can be ended together."""

    def __init__(self, spawners: Spawners) -> None:
        self._spawners = spawners
        self._started: dict[HelperChannel, _Started] = {}
        self._holding: dict[HelperChannel, int] = {}  # the id of each `hold` request

    def start(
        self,
        spawner: HelperChannel,
        launch: Launch,
        env: Mapping[str, str],
        cwd: str,
        fds: Sequence[int],
        *,
        tty: bool,
        on_slow: OnStarted,
    ) -> Awaitable[CommandResult]:
        """Start a command now. Awaiting the result gives its exit code, or raises OSError if it could not start.

        `env` is added to the launch's own. With `tty`, the terminal among `fds` becomes the command's controlling one.
        `on_slow` is called if it has not ended within a few milliseconds. With no `fds` it writes to the pipes that
        the spawner offered: either `on_slow` gets those, or the result holds the output.
        """
        started = self._use(spawner)
        fields = launch.program, [*launch.argv], {**launch.env, **env}, cwd
        request = ("start", *fields, tty) if fds else ("run", *fields)
        request_id, reply = spawner.ask(*request, fds=fds, on_started=on_slow)
        started.request_ids.append(request_id)

        async def result() -> CommandResult:
            code, pid, output, _ = _checked(spawner, await reply)
            started.exited.append(pid)
            return CommandResult(code, *split_output(output))

        return result()

    async def open_terminal(self, spawner: HelperChannel) -> Sequence[int]:
        """The two ends of a new pseudo-terminal, made by the spawner so that its commands know it by name."""
        self._use(spawner)
        return _checked(spawner, await spawner.ask("terminal")[1]).fds

    async def are_busy(self) -> bool:
        """Whether something that the ended commands left behind is at work, and not asleep."""
        replies = [spawner.ask("busy", started.exited)[1] for spawner, started in self._started.items()]
        return any(reply.code > 0 for reply in await asyncio.gather(*replies))

    async def leftovers(self, pipes: list[int]) -> Leftovers:
        """What the ended commands have left running. `pipes` are the inodes of their output."""
        asked = {each: each.ask("leftovers", started.exited, pipes)[1] for each, started in self._started.items()}
        found = {spawner: answer.text for spawner, reply in asked.items() if (answer := await reply).code == 0}
        return Leftovers(" ".join(filter(None, found.values())), [spawner for spawner in found if found[spawner]])

    def hold(self, stdin: int) -> None:
        """Have the spawners hold stdin's writing end too, so that a command sees no end of file if the host dies."""
        for spawner in self._started.keys() - self._holding.keys():
            self._holding[spawner] = spawner.ask("hold", fds=[stdin])[0]

    def let_go(self) -> None:
        while self._holding:
            spawner, request_id = self._holding.popitem()
            spawner.ask("let_go", request_id)

    def discard(self, pipes: list[int]) -> None:
        """Have a spawner read these pipes to their end. A sandbox's own does so, and bears the cost."""
        sandboxed = (spawner for spawner in self._started if spawner.has_own_pids)
        spawner = next(sandboxed, None) if len(self._started) == 1 else None
        (spawner or self._spawners.plain()).ask("discard", fds=pipes)

    async def end(self, pipes: list[int]) -> None:
        """End the call's processes, and wait until they are gone. The spawners finish even if the wait is cancelled."""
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
        self.let_go()
        while self._started:
            self._started.popitem()[0].release()

    def _use(self, spawner: HelperChannel) -> _Started:
        if spawner not in self._started:
            spawner.hold()
            self._started[spawner] = _Started([], [])
        return self._started[spawner]


async def end_leftovers(leftovers: Leftovers, spawners: Spawners) -> None:
    """End these processes, and wait for that. Those outside a sandbox may have outlived their spawner, or a host."""
    if leftovers.processes:
        sandboxes = [spawner for spawner in leftovers.spawners if spawner.has_own_pids]
        for reply in [each.ask("end_leftovers", leftovers.processes)[1] for each in (*sandboxes, spawners.plain())]:
            await reply


def _checked(spawner: HelperChannel, reply: SpawnerReply) -> SpawnerReply:
    if reply.code == FAILED:
        raise OSError(reply.number, reply.text or os.strerror(reply.number))
    if reply.code == LOST:
        raise CutShort("failed", f"{spawner.why_closed}, so the outcome is unknown", "spawner_lost")
    return reply
