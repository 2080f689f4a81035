"""End the commands and terminals that are running when an edit takes away what allowed them."""

import asyncio
from collections.abc import Callable
from functools import partial

from connectonion.dispatch.gate_executor import GateExecutor
from connectonion.gate.check import check_line
from connectonion.gate.permit import LinePermit, Refusal
from connectonion.gate.policy import Policy
from connectonion.runner.line import LineRun
from connectonion.runner.processes import CutShort

_LOOK_SECONDS = 0.3
_WITHDRAWN = "the call was ended, because the host's owner took away what allowed it"


class RunningLines:
    """The lines that run now, each with its permit and the last policy that was found to allow it."""

    def __init__(self, checks: GateExecutor) -> None:
        self.lines: dict[LineRun, tuple[LinePermit, Policy]] = {}
        self._checks = checks

    async def watch(self, current: Callable[[], Policy]) -> None:
        """Check them again after each edit. It must stand for two looks, since a file in mid-save can seem empty."""
        seen = None
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            earlier, seen = seen, current() if self.lines else None
            if seen and seen is earlier:
                for line in [line for line, (_, policy) in self.lines.items() if policy is not seen]:
                    await self._review(line, seen)

    async def _review(self, line: LineRun, new: Policy) -> None:
        if line not in self.lines:
            return
        permit, old = self.lines[line]
        self.lines[line] = permit, new
        if await self._checks.run(
            permit.call, partial(_is_withdrawn, permit, old, new, has_terminal=line.has_terminal)
        ):
            line.cut_short(CutShort("blocked", _WITHDRAWN, "withdrawn"))


def _is_withdrawn(permit: LinePermit, old: Policy, new: Policy, *, has_terminal: bool) -> bool:
    call, approved = permit.call, any("approved" in launch.entries for launch in permit.launches)
    now = check_line(call, new, approved=approved)
    if isinstance(now, Refusal):
        # The line itself may have changed the files that it names, so a refusal alone does not show an edit's effect.
        has_lost_entries = not set(old.patterns(call.caller)) <= set(new.patterns(call.caller))
        return has_lost_entries or not isinstance(check_line(call, old, approved=approved), Refusal)
    return (has_terminal and not now.allows_terminal) or (_is_unconfined(permit) and not _is_unconfined(now))


def _is_unconfined(permit: LinePermit) -> bool:
    return any(launch.kind == "program" and launch.confinement == "none" for launch in permit.launches)
