"""The tools that this caller may run on a host, as MCP describes tools."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from connectonion.client.call import list_tools
from connectonion.client.connection import Connector
from connectonion.core.calls import SHELL_TOOL
from connectonion.core.errors import UserError
from connectonion.tools import builtin
from mcp import types

_LISTING_SECONDS = 8  # some clients give a server only 10 s to start
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 1.0, 10.0
_SYNTAX = (
    "No shell reads the line. Quotes, |, &&, ||, ;, globs, ~, $VAR, `< FILE`, 2>&1 and cd work; `> FILE`, $(...), "
    "loops and & do not. Calls share no state. Every command of a line must match one of these patterns, where * "
    "stands for any further arguments. The host's default patterns cover only a program's read-only uses."
)
_ASKING = "Any other command waits until the host's owner approves or rejects it, so prefer the listed ones."


class Catalogue:
    """Fetches a host's tools, and watches them for changes."""

    def __init__(self, connector: Connector, *, ask: bool, log: Callable[[str], None]) -> None:
        self._connector, self._ask, self._log = connector, ask, log
        self._was_asked = False
        self._offered: list[types.Tool] | None = None  # None if the client was given an error

    async def offer(self) -> list[types.Tool]:
        """The host's list as it is now. Raises UserError."""
        try:
            self._offered = await self._fetch()
        except UserError:
            self._offered = None
            raise
        finally:
            self._was_asked = True
        return self._offered

    async def watch(self, announce: Callable[[], Awaitable[None]]) -> None:
        """Announce each change to the list, and the return of a host that was down. Keeps the connection warm."""
        pause, is_down = _POLL_SECONDS, False
        while True:
            try:
                tools = await self._fetch()
            except UserError as error:
                if not is_down:
                    self._log(f"{error} (still trying; `co doctor` says more)")
                pause, is_down = min(pause * 1.5, _SLOWEST_POLL_SECONDS), True
            else:
                if is_down:
                    self._log("the host answers now")
                pause, is_down = _POLL_SECONDS, False
                if self._was_asked and tools != self._offered:
                    self._offered = tools
                    await announce()
            await asyncio.sleep(pause)

    async def _fetch(self) -> list[types.Tool]:
        listing = await asyncio.to_thread(list_tools, self._connector, _LISTING_SECONDS)
        try:
            tools = {tool["name"]: tool for tool in listing["tools"]}
            if self._ask and SHELL_TOOL not in tools:  # with nothing listed, a command can still be asked for
                tools[SHELL_TOOL] = builtin.BUILT_IN[SHELL_TOOL].listing()
            return [self._describe(tool, listing["patterns"]) for tool in tools.values()]
        except (KeyError, TypeError, ValueError):
            raise UserError("the host's list of tools is malformed") from None

    def _describe(self, tool: dict[str, Any], patterns: list[str]) -> types.Tool:
        description = self._describe_bash(patterns) if tool["name"] == SHELL_TOOL else tool["description"]
        return types.Tool(name=tool["name"], description=description, input_schema=tool["parameters"])

    def _describe_bash(self, patterns: list[str]) -> str:
        opening = "Run a command line on the remote host, in its project folder."
        if patterns == ["*"]:
            return f"{opening} Any bash command is permitted. Calls share no state."
        asking = [_ASKING] if self._ask else []
        return "\n".join([opening, *asking, _SYNTAX, *(patterns or ["(none)"])])
