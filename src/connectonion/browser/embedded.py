"""The browser without the daemon. It runs on a thread of this process, and any other thread may call it."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from playwright.async_api import Error

from connectonion.browser import protocol
from connectonion.browser.chromium import Chromium, has_display
from connectonion.browser.profile import Profile
from connectonion.browser.registry import MAX_CONVERSATIONS
from connectonion.browser.tab import Tab
from connectonion.browser.verbs import devtools
from connectonion.browser.verbs.context import VerbContext, VerbResult
from connectonion.browser.verbs.perform import perform
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.core.errors import UserError

T = TypeVar("T")


class EmbeddedBrowser:
    """A Chromium that runs from construction until `close`. A tab's key is its session, or None if shared."""

    def __init__(self, *, headless: bool, seed_state: str | None) -> None:
        logins = devtools.read_state(seed_state) if seed_state else None
        self._profile = Profile("program")
        self._tabs: dict[str | None, tuple[Tab, asyncio.Lock]] = {}
        self._commands: dict[asyncio.Task[Any], Tab] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="browser", daemon=True)
        self._thread.start()
        try:
            self._chromium = self._wait(self._start(headless or not has_display(os.environ), logins))
        except BaseException:
            self._stop()
            raise

    @property
    def has_ended(self) -> bool:
        return self._chromium.has_ended

    def run(self, key: str | None, command: BrowserCommand, url_policy: UrlPolicy | None) -> VerbResult:
        """Run a command on the key's tab."""
        return self._wait(self._run(key, command, url_policy, os.getcwd()))

    def close_tab(self, key: str | None) -> None:
        self._wait(self._close_tab(key))

    def close(self) -> None:
        try:
            self._wait(self._close())
        finally:
            self._stop()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._profile.release()

    async def _start(self, headless: bool, logins: dict[str, Any] | None) -> Chromium:
        chromium = await Chromium.start(self._profile, headless=headless, display=protocol.display())
        try:
            if logins:
                await devtools.seed(chromium.context, logins)
        except Error as error:
            await chromium.close()
            raise UserError(f"seed_state cannot be loaded: {error.message.splitlines()[0]}") from None
        return chromium

    async def _run(
        self, key: str | None, command: BrowserCommand, url_policy: UrlPolicy | None, cwd: str
    ) -> VerbResult:
        tab, queue = self._tabs.pop(key) if key in self._tabs else (Tab(self._chromium), asyncio.Lock())
        self._tabs[key] = (tab, queue)  # last in the dict, as the most recently used
        task = asyncio.current_task()
        assert task is not None
        self._commands[task] = tab
        try:
            await self._close_least_used()
            async with queue:
                ctx = VerbContext(
                    tab, cwd, url_policy, inline_images=True, at_terminal=url_policy is None and os.isatty(0)
                )
                return (await perform(ctx, command)).with_notes(tab.take_notes)
        except asyncio.CancelledError:
            raise UserError("the command was cancelled: its tab was closed") from None
        finally:
            del self._commands[task]

    async def _close_least_used(self) -> None:
        if len(self._tabs) > MAX_CONVERSATIONS:
            busy = self._commands.values()
            idle = [key for key, (tab, _) in self._tabs.items() if key is not None and tab not in busy]
            if idle:
                await self._close_tab(idle[0])

    async def _close_tab(self, key: str | None) -> None:
        if key in self._tabs:
            tab, _ = self._tabs.pop(key)
            for task in [task for task, its_tab in self._commands.items() if its_tab is tab]:
                task.cancel()
            await tab.close()

    async def _close(self) -> None:
        for task in self._commands:
            task.cancel()
        await self._chromium.close()
        rest = asyncio.all_tasks() - {asyncio.current_task()}
        for task in rest:
            task.cancel()
        await asyncio.gather(*rest, return_exceptions=True)
