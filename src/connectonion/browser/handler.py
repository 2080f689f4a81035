"""Run requests on one of the daemon's browsers: the owner's, or a guest's."""

import asyncio
import base64
import json
import logging
import os
import re
import time
from contextlib import nullcontext
from typing import Any

from connectonion import __version__
from connectonion.browser import client, protocol
from connectonion.browser.chromium import Chromium, chosen_proxy, has_display, sandbox_state
from connectonion.browser.guest_proxy import GuestProxy
from connectonion.browser.installed import find_program
from connectonion.browser.profile import Profile
from connectonion.browser.registry import MAX_CONVERSATIONS, TabEntry, TabRegistry, TabUser
from connectonion.browser.tab import Tab
from connectonion.browser.verbs.context import VerbContext, VerbResult, done
from connectonion.browser.verbs.perform import LONGEST_SECONDS, perform
from connectonion.browser_grammar.callers import RemoteCaller
from connectonion.browser_grammar.parser import BrowserCommand, convert, show_help
from connectonion.browser_grammar.verbs import usage
from connectonion.core.command import CommandResult
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.text import printable

log = logging.getLogger(__name__)
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class DaemonRequest:
    """One request, and its output so far."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.command = protocol.decode_command(fields["command"])
        self.caller = RemoteCaller.from_json(fields["remote"]) if "remote" in fields else None
        self.guest = self.caller if self.caller and self.caller.profile else None  # if it has its own browser
        self.as_tool: bool = fields.get("as_tool", False)  # from a `BrowserAutomation`, which wants the whole result
        if self.caller and self.command.verb.name == "download" and not (self.command.json or self.as_tool):
            self.command.args.setdefault("path", "-")  # the file, since a path on the host is of no use from afar
        self.display: dict[str, str] = fields["display"]
        self.stdout: list[bytes] = []
        self.stderr: list[str] = []
        self.has_image = False
        self.arrived = time.monotonic()

    def user(self, step: BrowserCommand) -> TabUser:
        if self.caller:
            return TabUser(self.caller.address, self.caller.url_policy, self.caller.is_owner)
        who = self.command.who or step.who or self.fields.get("who")
        return TabUser(str(convert("who", who)) if who else None)

    def add(self, step: BrowserCommand, result: VerbResult) -> None:
        if self.as_tool:
            self.stdout.append(json.dumps(result._asdict(), default=_base64).encode())
        elif step.json or self.command.json:
            self.stdout.append(f"{json.dumps(result.data, default=_base64)}\n".encode())
        elif result.file is not None:
            self.stdout.append(result.file)
        elif result.text:
            text = result.text if result.is_image else _escaped(result.text)
            self.stdout.append(f"{text}\n".encode(errors="replace"))
            self.has_image |= result.is_image

    def reply(self, error: UserError | None = None) -> CommandResult:
        errors = [*self.stderr, *([f"co: {error}"] if error else [])]
        stderr = "".join(f"{_escaped(line)}\n" for line in errors)
        code = error.exit_code if error else 0
        refusal = _escaped(str(error)) if code == BLOCKED else None
        return CommandResult(code, b"".join(self.stdout), stderr.encode(errors="replace"), self.has_image, refusal)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _escaped(text: str) -> str:
    """Spell out control characters, so that a page's text cannot drive the terminal that shows it."""
    return _TERMINAL_CONTROLS.sub(lambda control: printable(control[0]), text)


class RequestHandler:
    """One browser. It starts Chromium, answers the verbs that manage tabs, and queues the rest on their tab."""

    def __init__(self, guest: RemoteCaller | None) -> None:
        self.guest = guest
        self.commands: set[asyncio.Task[Any]] = set()
        self.last_use = time.monotonic()
        self._guest_proxy = guest and GuestProxy(guest.url_policy, chosen_proxy(), guest.address)
        self._conversations: list[str] = []  # the tabs that were opened for them, the longest unused first
        self.registry = TabRegistry()
        self.chromium: Chromium | None = None
        self.closing = asyncio.Event()
        self.profile: Profile | None = None
        self.in_use = False  # a tab or Chromium has been opened. Until then a failure closes it.
        self._launch: asyncio.Task[Chromium] | None = None

    async def answer(self, request: DaemonRequest) -> CommandResult:
        """Run a request in the current task. Cancelling that gives a reply too."""
        command = asyncio.current_task()
        assert command is not None
        self.commands.add(command)
        if self._guest_proxy and request.guest:
            self._guest_proxy.set_url_policy(request.guest.url_policy)
        try:
            await self._run(request)
        except UserError as error:
            return request.reply(error)
        except asyncio.CancelledError:
            what = "the browser" if self.closing.is_set() else "its tab"
            return CommandResult.of_error(UserError(f"the command was cancelled: {what} was closed"))
        finally:
            self.commands.discard(command)
            self.last_use = time.monotonic()
            if not self.in_use and not self.commands:
                self.closing.set()  # it failed to start, and the next try may have better settings
        return request.reply()

    def reason_to_end(self, idle_seconds: float) -> str | None:
        if self.chromium and self.chromium.has_ended:
            return "Chromium ended"
        if self.profile and self.profile.is_asked_to_close:
            return "the host's owner closed it"
        if self.commands or any(entry.holder for entry in self.registry.entries.values()):
            self.last_use = time.monotonic()
        has_window = self.chromium and not self.chromium.headless
        is_idle = idle_seconds and not has_window and time.monotonic() - self.last_use > idle_seconds
        return "it was idle" if is_idle else None

    async def close(self) -> None:
        self.closing.set()
        for command in self.commands:
            command.cancel()
        if self._launch and (await asyncio.wait([self._launch], timeout=3))[1] and (launch := self._launch):
            launch.cancel()
            await asyncio.wait([launch], timeout=3)
        if self.chromium:
            await self.chromium.close()
        if self._guest_proxy:
            self._guest_proxy.close()
        if self.profile:
            self.profile.release()

    async def _run(self, request: DaemonRequest) -> None:
        command = request.command
        if not any(step.verb.on_tab for step in command.steps):
            await self._run_steps(request, None)
            return
        if request.as_tool and command.tab:
            await self._open_conversation(command.tab, request.user(command))
        entry = self.registry.find(command.tab or "main")
        with entry.used_by(request.user(command.steps[0]), command):
            await _take_turn(entry, LONGEST_SECONDS if command.timeout is None else max(command.timeout, 1))
            try:
                await self._run_steps(request, entry)
            finally:
                entry.queue.release()

    async def _open_conversation(self, name: str, user: TabUser) -> None:
        """Give a conversation its tab, and close the one that has been unused longest if there are too many."""
        self.registry.open(name, user, None, 0, isolated=False)
        entries = self.registry.entries
        self._conversations = [*(other for other in self._conversations if other != name and other in entries), name]
        oldest = self._conversations[0]
        if len(self._conversations) > MAX_CONVERSATIONS and not entries[oldest].active:
            await self._close_tab(oldest, user)

    async def _run_steps(self, request: DaemonRequest, entry: TabEntry | None) -> None:
        for number, step in enumerate(request.command.steps, 1):
            try:
                if entry and step.verb.on_tab:
                    request.add(step, await self._on_page(request, step, entry))
                else:
                    request.add(step, await self._manage(request, step))
            except UserError as error:
                place = "" if step is request.command else f"step {number} ({step.verb.name}): "
                signature = f"\n{usage(step.verb.name)}" if isinstance(error, UsageError) else ""
                raise UserError(f"{place}{error}{signature}", error.exit_code) from None

    async def _on_page(self, request: DaemonRequest, step: BrowserCommand, entry: TabEntry) -> VerbResult:
        chromium = await self._browser(request, step)
        self.registry.find(entry.name)  # an earlier step may have closed it
        entry.tab = entry.tab or Tab(chromium, isolated=entry.isolated)
        fields, url_policy = request.fields, request.user(step).url_policy
        at_terminal = fields.get("at_terminal", False) and step is request.command
        inline_images = fields.get("inline_images", request.as_tool)
        ctx = VerbContext(entry.tab, fields["cwd"], url_policy, request.command.timeout, inline_images, at_terminal)
        try:
            result = await perform(ctx, step, time.monotonic() - request.arrived if step is request.command else 0)
            return result.with_notes(entry.tab.take_notes) if request.as_tool else result
        finally:
            # A tab that is still under no policy has notes about a page that a remote caller may not read.
            if not request.as_tool and (url_policy is None or entry.tab.url_policy is not None):
                request.stderr += entry.tab.take_notes()

    async def _manage(self, request: DaemonRequest, step: BrowserCommand) -> VerbResult:
        user, name, args = request.user(step), step.verb.name, step.args
        tab = args.get("name") or request.command.tab
        if name == "tab open":
            self._lock_profile()
            entry = self.registry.open(tab, user, args.get("purpose"), args.get("needs", 0), bool(args.get("isolated")))
            self.in_use = True
            return VerbResult(entry.name, {"tab": entry.name})
        if name == "tab close" or (name == "close" and tab not in (None, "main")):
            return await self._close_tab(tab or "main", user)
        if name == "close":
            if user.url_policy is not None:  # a local `close` always works
                for entry in self.registry.entries.values():
                    entry.check_free_for(user)
            self.closing.set()
            return done(client.CLOSED)
        if name == "open_browser":
            return done(f"Browser open ({_mode(await self._browser(request, step))})")
        if name == "help":
            return done(show_help(step))
        rows = [entry.row(user) for entry in self.registry.entries.values()]
        return VerbResult(_table(rows), rows) if name == "tab ls" else self._status(rows)

    async def _close_tab(self, name: str, user: TabUser) -> VerbResult:
        entry = self.registry.remove(name, user)
        for task in entry.active.keys() - {asyncio.current_task()}:
            task.cancel()
        if entry.tab:
            await asyncio.shield(entry.tab.close())
        return done(f"Closed tab {name}")

    def _status(self, rows: list[dict[str, Any]]) -> VerbResult:
        facts = {
            "mode": _mode(self.chromium) if self.chromium else "no page yet",
            "pid": os.getpid(),
            "sandbox": sandbox_state(),
            "version": __version__,
        }
        lines = "".join(f"{name}: {value}\n" for name, value in facts.items())
        chromium_pid = self.profile.chromium_pid if self.profile and self.chromium else None
        data = {"running": True, **facts, "chromium_pid": chromium_pid, "tabs": rows}
        return VerbResult(f"Browser: running\n{lines}\n{_table(rows)}", data)

    def _lock_profile(self) -> Profile:
        """Lock the profile. Raises if that fails, or if no Chromium is installed."""
        find_program()
        self.profile = self.profile or Profile("daemon", self.guest.profile if self.guest else None)
        return self.profile

    async def _browser(self, request: DaemonRequest, step: BrowserCommand) -> Chromium:
        """The running Chromium, started if need be. The first request decides whether it has a window.

        A guest's never has one, through which it would share the owner's screen and clipboard.
        """
        asked = request.command.headless
        headless = bool(self.guest or asked or step.headless) or not has_display(request.display)
        if self._launch is None:
            self._launch = asyncio.create_task(self._start(self._lock_profile(), headless, request.display))
        chromium = self.chromium or await asyncio.shield(self._launch)
        if asked is None:
            differs = step.verb.starts and chromium.headless and not headless
        else:
            differs = asked != chromium.headless
        if differs and not self.guest:
            request.stderr.append(
                f"note: the browser runs {_mode(chromium)}. To change that, first run: co browser close"
            )
        return chromium

    async def _start(self, profile: Profile, headless: bool, display: dict[str, str]) -> Chromium:
        try:
            self.chromium = await Chromium.start(
                profile, headless=headless, display=display, guest_proxy=self._guest_proxy
            )
        except UserError as error:
            log.error("%s\n%s", error, error.__cause__ or "")
            self._launch = None
            if self._guest_proxy:
                self._guest_proxy.close()
            raise
        log.info("Chromium runs %s, pid %s", _mode(self.chromium), profile.chromium_pid)
        self.in_use = True
        self.chromium.context.on("close", lambda _: self.closing.set())
        return self.chromium


async def _take_turn(entry: TabEntry, seconds: float) -> None:
    """Acquire the tab's queue. A command that is alone on its tab has no wait to time."""
    try:
        async with asyncio.timeout(seconds) if len(entry.active) > 1 else nullcontext():
            await entry.queue.acquire()
    except TimeoutError:
        raise UserError(
            f"timed out after {seconds:g} s behind earlier commands on tab {entry.name!r}. "
            "Use another tab: co browser tab open"
        ) from None


def _mode(chromium: Chromium) -> str:
    return "headless" if chromium.headless else "headed"


def _table(rows: list[dict[str, Any]]) -> str:
    columns = ("tab", "url", "who", "purpose", "last_line", "last_at")
    lines = [[name.upper() for name in columns], *([printable(row[name] or "-") for name in columns] for row in rows)]
    return "\n".join("\t".join(line) for line in lines)
