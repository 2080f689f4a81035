"""Terminals that are not jobs: each outlasts a lost link, and ends when its caller leaves or does not come back.

A caller reaches one by calls of the kind `resume`, whose `tool` is `start` or `attach`. The terminal's own call passes
the dispatcher like any other.
"""

import asyncio
from collections.abc import Awaitable

from connectonion.core.result import Outcome
from connectonion.dispatch.kinds import Execution, Kind, PlainPermit
from connectonion.gate.permit import Refusal
from connectonion.protocol.messages import TERMINAL, count
from connectonion.server.calls import Attachment, execute, inner_request
from connectonion.server.resuming import ResumableCall
from connectonion.server.screen import Screen
from connectonion.server.state import HostState

_ENDED_PER_CALLER = 32  # kept for a caller whose link was down at the end
_GONE = Outcome("transport", "the host no longer has this terminal: it restarted, or the link was down for too long")


class OpenTerminal(ResumableCall):
    """A command under a terminal, for the caller who started it alone."""

    def work(self) -> Awaitable[Outcome]:
        assert self.screen
        self.is_accepted = True
        self.wake_followers()
        options = {"stdin": self.stdin, "terminal": self.screen.terminal}
        return execute(self.host, self.request, self.caller, self.screen, notes=self.screen, **options)

    def abandon(self, screen: Screen, why: Outcome) -> None:
        self.stop(_GONE._replace(ended_by="link_lost") if why.error_kind == "transport" else why)


class ResumeKind(Kind[PlainPermit]):
    """Starting a terminal, and attaching to it again."""

    is_counted = False  # the terminal's own call is logged, and takes the slot
    needs_policy = False

    def __init__(self, host: HostState) -> None:
        self._host = host
        self._terminals: dict[str, dict[str, OpenTerminal]] = {}  # by caller and id, oldest first

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit | Refusal:
        if execution.call.tool not in ("start", "attach") or execution.stdin is None:
            return Refusal(f"this host cannot {execution.call.tool[:80]!r} a terminal in that way", "failed")
        return PlainPermit("resume")

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        call, attachment = execution.call, execution.output
        assert isinstance(attachment, Attachment)
        name = str(call.args.get("id"))[:128]
        terminal = self._terminals.get(call.caller.address, {}).get(name)
        if terminal is None and call.tool == "start":
            terminal = self._start(name, execution, attachment)
        if terminal is None or terminal.screen is None:
            attachment.seek(count(call.args.get("offset")), is_end=True)
            return _GONE
        return await terminal.attach(terminal.screen, attachment, call.args)

    def _start(self, name: str, execution: Execution, attachment: Attachment) -> OpenTerminal:
        address, request = execution.call.caller.address, inner_request(attachment.channel.request)
        terminal = OpenTerminal(self._host, request._replace(kind=TERMINAL), execution, (OpenTerminal, address, name))
        self._terminals.setdefault(address, {})[name] = terminal
        self._host.jobs.start(terminal)
        self._host.jobs.running[terminal].add_done_callback(lambda _: self._keep_for_a_while(address, name))
        return terminal

    def _keep_for_a_while(self, address: str, name: str) -> None:
        seconds = self._host.settings.limits.terminal_reconnect_seconds
        asyncio.get_running_loop().call_later(seconds, self._forget, address, name)
        ended = [other for other, terminal in self._terminals.get(address, {}).items() if terminal.is_finished]
        for other in ended[:-_ENDED_PER_CALLER]:
            self._forget(address, other)

    def _forget(self, address: str, name: str) -> None:
        terminals = self._terminals.get(address, {})
        if name in terminals and terminals[name].is_finished:
            del terminals[name]
        if not terminals:
            self._terminals.pop(address, None)
