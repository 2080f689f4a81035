"""What the daemon does with a request: the verbs about tabs and the browser itself, and turns for the rest."""

import asyncio
import json
import logging
import os
import re
import time
from typing import Any

from connectonion import __version__
from connectonion.browser import client
from connectonion.browser.board import Board, Slot, User
from connectonion.browser.page.chromium import Chromium, find_program, has_display, sandbox_state
from connectonion.browser.page.perform import LONGEST_SECONDS, perform
from connectonion.browser.page.profile import Profile
from connectonion.browser.page.tab import Tab
from connectonion.browser.page.turn import Outcome, Turn, done
from connectonion.browser.protocol import Reply
from connectonion.browser_grammar.parser import BrowserCommand, convert, parse
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.browser_grammar.verbs import usage
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.text import printable

log = logging.getLogger(__name__)
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Job:
    """One request, and its output so far."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.command = parse(request["args"], request.get("stdin"))
        self.display: dict[str, str] = request["display"]
        self.stdout: list[str] = []
        self.stderr: list[str] = []
        self.has_image = False
        self.arrived = time.monotonic()

    def user(self, step: BrowserCommand) -> User:
        if remote := self.request.get("remote"):
            return User(remote["caller"], UrlPolicy.of(remote["sites"]), remote["is_owner"])
        who = self.command.who or step.who or self.request.get("who")
        return User(str(convert("who", who)) if who else None)

    def add(self, step: BrowserCommand, outcome: Outcome) -> None:
        text = json.dumps(outcome.data) if step.json or self.command.json else outcome.text
        if text:
            self.stdout.append(text if outcome.is_image else _defused(text))
        self.has_image |= outcome.is_image and text is outcome.text

    def reply(self, error: UserError | None = None) -> Reply:
        errors = [*self.stderr, *([f"co: {error}"] if error else [])]
        stdout, stderr = ("".join(f"{line}\n" for line in lines) for lines in (self.stdout, map(_defused, errors)))
        code = error.exit_code if error else 0
        refusal = _defused(str(error)) if code == BLOCKED else None
        return Reply(code, stdout.encode(errors="replace"), stderr.encode(errors="replace"), self.has_image, refusal)


def _defused(text: str) -> str:
    """A page's text must not drive the terminal that shows it."""
    return _TERMINAL_CONTROLS.sub(lambda control: printable(control[0]), text)


class Service:
    def __init__(self) -> None:
        self.board = Board()
        self.chromium: Chromium | None = None
        self.closing = asyncio.Event()
        self.profile: Profile | None = None
        self.in_use = False  # until then, the daemon ends with its last client
        self._launch: asyncio.Task[Chromium] | None = None

    async def answer(self, request: dict[str, Any]) -> Reply:
        try:
            job = Job(request)
        except UserError as error:
            return Reply.of_error(error)
        try:
            await self._run(job)
        except UserError as error:
            return job.reply(error)
        return job.reply()

    async def close(self) -> None:
        if self._launch:
            await asyncio.wait([self._launch], timeout=3)
        if self.chromium:
            await self.chromium.close()
        if self.profile:
            self.profile.release()

    async def _run(self, job: Job) -> None:
        command = job.command
        if not any(step.verb.on_tab for step in command.steps):
            await self._run_steps(job, None)
            return
        slot = self.board.find(command.tab or "main")
        with slot.used_by(job.user(command.steps[0]), command):
            seconds = LONGEST_SECONDS if command.timeout is None else max(command.timeout, 1)
            try:
                await asyncio.wait_for(slot.queue.acquire(), seconds)
            except TimeoutError:
                raise UserError(
                    f"timed out after {seconds:g} s behind earlier commands on tab {slot.name!r}. "
                    "Use another tab: co browser tab open"
                ) from None
            try:
                await self._run_steps(job, slot)
            finally:
                slot.queue.release()

    async def _run_steps(self, job: Job, slot: Slot | None) -> None:
        for number, step in enumerate(job.command.steps, 1):
            try:
                work = self._on_page(job, step, slot) if slot and step.verb.on_tab else self._on_board(job, step)
                job.add(step, await work)
            except UserError as error:
                place = "" if step is job.command else f"step {number} ({step.verb.name}): "
                signature = f"\n{usage(step.verb.name)}" if isinstance(error, UsageError) else ""
                raise UserError(f"{place}{error}{signature}", error.exit_code) from None

    async def _on_page(self, job: Job, step: BrowserCommand, slot: Slot) -> Outcome:
        chromium = await self._browser(job, step)
        self.board.find(slot.name)  # an earlier step may have closed it
        slot.tab = slot.tab or Tab(chromium)
        request, limits = job.request, job.user(step).limits
        at_terminal = request.get("at_terminal", False) and step is job.command
        turn = Turn(slot.tab, request["cwd"], limits, job.command.timeout, "inline_images" in request, at_terminal)
        try:
            return await perform(turn, step, time.monotonic() - job.arrived if step is job.command else 0)
        finally:
            if limits is None or slot.tab.limits is not None:  # else they are about a page that it may not read
                job.stderr += slot.tab.take_notes()

    async def _on_board(self, job: Job, step: BrowserCommand) -> Outcome:
        user, name, args = job.user(step), step.verb.name, step.args
        tab = args.get("name") or job.command.tab
        if name == "tab open":
            self._prepare()
            opened = self.board.open(tab, user, args.get("purpose"), args.get("needs", 0)).name
            self.in_use = True
            return Outcome(opened, {"tab": opened})
        if name == "tab close" or (name == "close" and tab not in (None, "main")):
            return await self._close_tab(tab or "main", user)
        if name == "close":
            for slot in self.board.slots.values() if user.limits is not None else ():
                slot.check_free_for(user)
            self.closing.set()
            return done(client.CLOSED)
        if name == "open_browser":
            return done(f"Browser open ({_mode(await self._browser(job, step))})")
        if name == "help":
            return done(client.show_help(step))
        rows = [slot.row(user) for slot in self.board.slots.values()]
        return Outcome(_table(rows), rows) if name == "tab ls" else self._status(rows)

    async def _close_tab(self, name: str, user: User) -> Outcome:
        slot = self.board.remove(name, user)
        for task in slot.active.keys() - {asyncio.current_task()}:
            task.cancel()
        if slot.tab:
            await asyncio.shield(slot.tab.close())
        return done(f"Closed tab {name}")

    def _status(self, rows: list[dict[str, Any]]) -> Outcome:
        facts = {
            "mode": _mode(self.chromium) if self.chromium else "no page yet",
            "pid": os.getpid(),
            "sandbox": sandbox_state(),
            "version": __version__,
        }
        lines = "".join(f"{name}: {value}\n" for name, value in facts.items())
        chromium_pid = self.profile.chromium_pid if self.profile and self.chromium else None
        data = {"running": True, **facts, "chromium_pid": chromium_pid, "tabs": rows}
        return Outcome(f"Browser: running\n{lines}\n{_table(rows)}", data)

    def _prepare(self) -> Profile:
        find_program()
        self.profile = self.profile or Profile("daemon")
        return self.profile

    async def _browser(self, job: Job, step: BrowserCommand) -> Chromium:
        """The first page decides whether there is a window."""
        asked = job.command.headless
        headless = bool(asked or step.headless) or not has_display(job.display)
        if self._launch is None:
            self._launch = asyncio.create_task(self._start(self._prepare(), headless, job.display))
        chromium = self.chromium or await asyncio.shield(self._launch)
        differs = asked != chromium.headless if asked is not None else headless != chromium.headless and not headless
        if differs and (asked is not None or step.verb.starts):
            job.stderr.append(f"note: the browser runs {_mode(chromium)}. To change that, first run: co browser close")
        return chromium

    async def _start(self, profile: Profile, headless: bool, display: dict[str, str]) -> Chromium:
        try:
            self.chromium = await Chromium.start(profile, headless=headless, display=display)
        except UserError as error:
            log.error("%s\n%s", error, error.__cause__ or "")
            self._launch = None
            raise
        log.info("Chromium runs %s, pid %s", _mode(self.chromium), profile.chromium_pid)
        self.in_use = True
        self.chromium.context.on("close", lambda _: self.closing.set())
        return self.chromium


def _mode(chromium: Chromium) -> str:
    return "headless" if chromium.headless else "headed"


def _table(rows: list[dict[str, Any]]) -> str:
    columns = ("tab", "url", "who", "purpose", "last_line", "last_at")
    lines = [[name.upper() for name in columns], *([printable(row[name] or "-") for name in columns] for row in rows)]
    return "\n".join("\t".join(line) for line in lines)
