"""The tools that this caller may run on a host, as MCP describes tools."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import mcp.types as types

from connectonion.client.call import list_tools
from connectonion.client.connection import Connector
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.mcp import LISTING_SECONDS
from connectonion.mcp.terminal import COLUMNS, ROWS
from connectonion.net.backoff import backoff
from connectonion.tools.shell_description import describe_shell

JOB_OUTPUT, JOB_INPUT, JOB_KILL, JOB_LIST = "job_output", "job_input", "job_kill", "job_list"
DESCRIPTION_BYTES = 2000  # Claude Code cuts a description at 2 KB

_FIRST_WAIT_SECONDS = 0.2  # before a saved list is used instead: Codex gives a server 1 s in all
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 1.3, 10.0
_ASKING = "Any other waits until the host's owner approves or rejects it, so prefer these."
_BACKGROUND = f"For long work: run it as a job, with no default timeout, and return its id for {JOB_OUTPUT}."
_TTY = (
    f"For a REPL, a prompt or a full-screen program: run the job under a terminal of {COLUMNS} by {ROWS}. "
    f"{JOB_OUTPUT} then gives its screen, and {JOB_INPUT} types into it."
)
_ALWAYS_LOAD = {"anthropic/alwaysLoad": True}  # or Claude Code hides the description until its model searches for it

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
_WAIT = {
    "type": "number",
    "description": "Seconds to wait for the job to end or, under a terminal, to print more and pause.",
}
_TYPING = {
    "text": {
        "type": "string",
        "description": "The keys. A newline is Enter, and none is added. Ctrl-C is \\u0003, Ctrl-D \\u0004, "
        "Esc \\u001b, and the arrows \\u001b[A to \\u001b[D.",
    },
    "wait": {"type": "number", "description": "The most seconds to wait for it to print more and pause. Default: 3."},
}
_JOB_TOOLS = [
    types.Tool(
        name=JOB_OUTPUT,
        description="Return what a background job has printed since you last asked, and whether it has ended. "
        "Under a terminal, that is its screen as text, below any lines that have scrolled off.",
        input_schema={"type": "object", "properties": {"id": _JOB_ID, "wait": _WAIT}, "required": ["id"]},
        annotations=_HINTS["none"],
    ),
    types.Tool(
        name=JOB_KILL,
        description="End a background job and its processes.",
        input_schema={"type": "object", "properties": {"id": _JOB_ID}, "required": ["id"]},
        annotations=_HINTS["scope"],
    ),
    types.Tool(
        name=JOB_INPUT,
        description="Type into a job that `bash` started with `tty`, and return its screen.",
        input_schema={"type": "object", "properties": {"id": _JOB_ID, **_TYPING}, "required": ["id", "text"]},
    ),
    types.Tool(
        name=JOB_LIST,
        description="List your jobs, those of earlier sessions too: id, state, start and command.",
        input_schema={"type": "object", "properties": {}},
        annotations=_HINTS["none"],
    ),
]


class Catalogue:
    """Fetches a host's tools, and watches them for changes.

    Some clients list tools only once, at start. So while the host is down they get its last listing, which is kept in
    `~/.co/mcp`, or else the built-in tools. The host's gate judges each call all the same.
    """

    def __init__(
        self, connector: Connector, first: Future[Listing], *, timeout: float, ask: bool, log: Callable[[str], None]
    ) -> None:
        self._connector, self._first, self._timeout, self._ask, self._log = connector, first, timeout, ask, log
        self._is_down = False
        self._has_tried = asyncio.Event()
        self._offered: list[types.Tool] | None = None  # None until the client has asked
        self._listing: Listing = {}  # empty until there is one
        self._tools: list[types.Tool] = []
        with suppress(UserError, KeyError):
            self._adopt(store.read_json(self._saved_path())["listing"])

    def host_has(self, name: str) -> bool:
        """Whether the host has a tool of this name, which then takes the place of the server's own."""
        return any(tool["name"] == name for tool in self._listing.get("tools", ()))

    async def offer(self) -> list[types.Tool]:
        """The tools for a client that asks. From now on it is told of changes."""
        is_starting = self._offered is None and self._listing
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_WAIT_SECONDS if is_starting else None):
                if not self._has_tried.is_set():
                    await self._has_tried.wait()
                elif not self._is_down:
                    await self._refresh(self._fetch())
        self._offered = self._tools
        return self._offered

    async def watch(self, announce: Callable[[], Awaitable[None]]) -> None:
        """Announce each change to the list. This also keeps the connection warm."""
        answered_at = time.monotonic()
        await self._refresh(asyncio.wrap_future(self._first))
        if not self._listing:
            self._adopt({"tools": _built_in_tools()})
        self._has_tried.set()
        while True:
            if self._offered not in (None, self._tools):
                self._offered = self._tools
                await announce()
            if not self._is_down:
                answered_at = time.monotonic()
            await asyncio.sleep(backoff(time.monotonic() - answered_at, _POLL_SECONDS, _SLOWEST_POLL_SECONDS))
            await self._refresh(self._fetch())

    def _fetch(self) -> Awaitable[Listing]:
        return asyncio.to_thread(list_tools, self._connector, LISTING_SECONDS)

    async def _refresh(self, answer: Awaitable[Listing]) -> None:
        try:
            listing = await answer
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
        if (shell := listed.pop(SHELL_TOOL, None)) or self._ask:  # with --ask, an unlisted command can be approved
            shell = shell or next(tool for tool in _built_in_tools() if tool["name"] == SHELL_TOOL)
            tools.append(bash := self._describe_bash(listing, shell["parameters"]))
            for tool in _JOB_TOOLS:
                if tool.name not in listed:  # typing can do whatever a command can
                    tools.append(tool.model_copy(update={"annotations": tool.annotations or bash.annotations}))
        for name, tool in listed.items():
            is_built_in = tool["built_in"]
            if not (is_built_in and name == "ask_user"):  # nobody would answer
                hints = _HINTS[_EFFECTS.get(name, "any") if is_built_in else "any"]
                description, schema = tool["description"], tool["parameters"]
                tools.append(types.Tool(name=name, description=description, input_schema=schema, annotations=hints))
        return tools

    def _describe_bash(self, listing: Listing, schema: dict[str, Any]) -> types.Tool:
        description = whole = describe_shell(listing, _ASKING if self._ask else "Any other is refused.")
        command = "The line to run."
        if len(whole.encode()) > DESCRIPTION_BYTES:  # a parameter's description is not cut
            note = " ... (the description of `command` goes on from here)"
            description = whole.encode()[: DESCRIPTION_BYTES - len(note)].decode(errors="ignore").rpartition(" ")[0]
            command = f"{command} The tool's description goes on:{whole[len(description) :]}"
            description += note
        limit = f"{self._timeout:g}" if self._timeout else "none"
        timeout = f"Seconds until it is ended; 0 for none. Default: {limit}. Whole thousands count as milliseconds."
        properties = {
            **schema["properties"],
            "command": {"type": "string", "description": command},
            "stdin": {"type": "string", "description": "Text for the command's standard input."},
            "timeout": {"type": "number", "description": timeout},
            "background": {"type": "boolean", "description": _BACKGROUND},
            "tty": {"type": "boolean", "description": _TTY},
        }
        return types.Tool(
            name=SHELL_TOOL,
            description=description,
            input_schema={**schema, "properties": properties},
            annotations=_HINTS.get("any" if self._ask else listing.get("effects", "any"), _HINTS["any"]),
            _meta=_ALWAYS_LOAD,
        )


def _built_in_tools() -> list[dict[str, Any]]:
    from connectonion.tools.builtin import BUILT_IN  # slow to load, and a host that answers lists them itself

    return [{**tool.listing(), "built_in": True} for tool in BUILT_IN.values()]
