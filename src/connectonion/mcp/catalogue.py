"""The tools that this caller may run on a host, as MCP describes tools."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from connectonion.client.call import list_tools
from connectonion.client.connection import Connector
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.net.backoff import backoff
from connectonion.tools.builtin import BUILT_IN, describe_shell
from mcp import types

JOB_OUTPUT, JOB_KILL = "job_output", "job_kill"
DESCRIPTION_BYTES = 2000  # Claude Code cuts a description at 2 KB

_LISTING_SECONDS = 5  # some clients give a server only 10 s to start
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 1.3, 10.0
_ASKING = "Any other waits until the host's owner approves or rejects it, so prefer these."
_BACKGROUND = f"For long work: run it as a job, with no default timeout, and return its id for {JOB_OUTPUT}."

Listing = dict[str, Any]

# The annotations for each value of `effects` in a host's listing: what a tool or a command can change.
_HINTS = {
    "none": types.ToolAnnotations(read_only_hint=True, destructive_hint=False, open_world_hint=False),
    "scope": types.ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=False),
    "any": types.ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=True),
}
_EFFECTS = dict.fromkeys(("read", "read_file", "list_files", "glob", "grep", "search"), "none")
_EFFECTS |= dict.fromkeys(("write", "edit"), "scope")

_JOB_ID = {"type": "string", "description": "What `bash` returned with `background`."}
_WAIT = {"type": "number", "description": "Seconds to wait for the job to end. The default is 0."}
_JOB_TOOLS = [
    types.Tool(
        name=JOB_OUTPUT,
        description="Return what a background job has printed since you last asked, and whether it has ended.",
        input_schema={"type": "object", "properties": {"id": _JOB_ID, "wait": _WAIT}, "required": ["id"]},
        annotations=_HINTS["none"],
    ),
    types.Tool(
        name=JOB_KILL,
        description="End a background job and its processes.",
        input_schema={"type": "object", "properties": {"id": _JOB_ID}, "required": ["id"]},
        annotations=_HINTS["scope"],
    ),
]


class Catalogue:
    """Fetches a host's tools, and watches them for changes.

    Some clients list tools only once, at start. So while the host is down they get its last listing, which is kept in
    `~/.co/mcp`, or else the built-in tools. The host's gate judges each call all the same.
    """

    def __init__(self, connector: Connector, *, timeout: float, ask: bool, log: Callable[[str], None]) -> None:
        self._connector, self._timeout, self._ask, self._log = connector, timeout, ask, log
        self._is_down = False
        self._offered: list[types.Tool] | None = None  # None until the client has asked
        self._listing: Listing = {"tools": [{**tool.listing(), "built_in": True} for tool in BUILT_IN.values()]}
        self._tools = self._describe(self._listing)
        with suppress(UserError, KeyError):
            self._adopt(store.read_json(self._saved_path())["listing"])

    def host_has(self, name: str) -> bool:
        """Whether the host has a tool of this name, which then takes the place of the server's own."""
        return any(tool["name"] == name for tool in self._listing["tools"])

    async def offer(self) -> list[types.Tool]:
        """The tools for a client that asks. From now on it is told of changes."""
        await self._refresh()
        self._offered = self._tools
        return self._offered

    async def watch(self, announce: Callable[[], Awaitable[None]]) -> None:
        """Announce each change to the list. This also keeps the connection warm."""
        answered_at = time.monotonic()
        while True:
            await self._refresh()
            if self._offered not in (None, self._tools):
                self._offered = self._tools
                await announce()
            if not self._is_down:
                answered_at = time.monotonic()
            await asyncio.sleep(backoff(time.monotonic() - answered_at, _POLL_SECONDS, _SLOWEST_POLL_SECONDS))

    async def _refresh(self) -> None:
        try:
            listing = await asyncio.to_thread(list_tools, self._connector, _LISTING_SECONDS)
            if listing != self._listing:
                self._adopt(listing)
                with suppress(UserError):  # it only helps a later start
                    store.write_atomic(self._saved_path(), json.dumps({"version": 1, "listing": listing}).encode())
        except UserError as error:
            if not self._is_down:
                self._log(f"{error} (still trying; `co doctor` says more)")
            self._is_down = True
        else:
            if self._is_down:
                self._log("the host answers now")
            self._is_down = False

    def _saved_path(self) -> str:
        destination = self._connector.destination
        return os.path.join(store.user_dir(), "mcp", f"{destination.address}-{destination.keys['address']}.json")

    def _adopt(self, listing: Listing) -> None:
        try:
            self._tools, self._listing = self._describe(listing), listing
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError("the host's list of tools is malformed") from None

    def _describe(self, listing: Listing) -> list[types.Tool]:
        listed = {tool["name"]: tool for tool in listing["tools"]}
        tools = []
        if listed.pop(SHELL_TOOL, None) or self._ask:  # with --ask, an unlisted command can be approved
            tools.append(self._describe_bash(listing))
            tools += [tool for tool in _JOB_TOOLS if tool.name not in listed]
        for name, tool in listed.items():
            is_built_in = tool["built_in"]
            if not (is_built_in and name == "ask_user"):  # nobody would answer
                hints = _HINTS[_EFFECTS.get(name, "any") if is_built_in else "any"]
                description, schema = tool["description"], tool["parameters"]
                tools.append(types.Tool(name=name, description=description, input_schema=schema, annotations=hints))
        return tools

    def _describe_bash(self, listing: Listing) -> types.Tool:
        description = whole = describe_shell(listing, _ASKING if self._ask else "Any other is refused.")
        command = "The line to run."
        if len(whole.encode()) > DESCRIPTION_BYTES:  # a parameter's description is not cut
            note = " ... (the description of `command` goes on from here)"
            description = whole.encode()[: DESCRIPTION_BYTES - len(note)].decode(errors="ignore").rpartition(" ")[0]
            command = f"{command} The tool's description goes on:{whole[len(description) :]}"
            description += note
        limit = f"{self._timeout:g}" if self._timeout else "none"
        properties = {
            **BUILT_IN[SHELL_TOOL].parameters["properties"],
            "command": {"type": "string", "description": command},
            "stdin": {"type": "string", "description": "Text for the command's standard input."},
            "timeout": {"type": "number", "description": f"Seconds until it is ended; 0 for none. Default: {limit}."},
            "background": {"type": "boolean", "description": _BACKGROUND},
        }
        return types.Tool(
            name=SHELL_TOOL,
            description=description,
            input_schema={**BUILT_IN[SHELL_TOOL].parameters, "properties": properties},
            annotations=_HINTS.get("any" if self._ask else listing.get("effects", "any"), _HINTS["any"]),
        )
