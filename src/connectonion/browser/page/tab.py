"""A tab: the pages that one user drives, and what happens in them between commands."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from playwright.async_api import Dialog, Download, Error, Page, Response

from connectonion.browser.page.chromium import Chromium
from connectonion.browser.page.document import quoted
from connectonion.browser.page.fence import restrict_sockets
from connectonion.browser.page.journal import Journal
from connectonion.browser.page.window import Window
from connectonion.browser_grammar import url_policy as rules
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.state import store


class Tab:
    def __init__(self, chromium: Chromium) -> None:
        self.chromium = chromium
        self.windows: list[Window] = []
        self.current: Window | None = None  # until the first command
        self.journal = Journal()
        self.limits: UrlPolicy | None = None  # they outlast a remote caller's command, as the page's scripts do
        self.refusal: str | None = None  # why a navigation was stopped
        self.notes: deque[str] = deque(maxlen=20)  # for the next reply
        self.next_dialog: tuple[bool, str | None] | None = None  # whether to accept it, and with what text
        self.awaited_download: asyncio.Future[Download] | None = None
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def url(self) -> str:
        return self.current.url if self.current else "about:blank"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def take_notes(self) -> list[str]:
        notes = [f"note: {note}" for note in self.notes]
        self.notes.clear()
        return notes

    async def open_window(self) -> Window:
        """Shielded, so that a cancelled command leaves no page that belongs to nobody."""

        async def open_it() -> Window:
            self.current = await self._adopt(await self.chromium.new_page())
            return self.current

        return await asyncio.shield(open_it())

    async def replace_window(self) -> Window:
        old = self.current
        window = await self.open_window()
        if old:
            if old in self.windows:
                self.windows[self.windows.index(old)] = self.windows.pop()
            self.start_chore(self.chromium.close_page(old.page))
        return window

    async def set_limits(self, limits: UrlPolicy | None) -> None:
        if limits != self.limits:
            if limits is not None:
                self.notes.clear()  # they may quote a page that this caller may not read
            self.limits = limits
            for window in self.windows:
                self.start_chore(self._restrict(window))
            await self.finish_chores()

    async def close(self) -> None:
        self.current = None
        for window in list(self.windows):
            await self.chromium.close_page(window.page)
        await self.chromium.fence.release(self)

    def start_chore(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def finish_chores(self) -> None:
        if self._chores:
            await asyncio.wait(self._chores, timeout=5)

    def on_blocked(self, reason: str, frame_id: str, *, is_page: bool) -> None:
        if not is_page:
            self.note(f"a request was blocked: {reason}")
            return
        self.refusal = reason
        if all(window.frame_id != frame_id for window in self.windows):
            self.start_chore(self.chromium.fence.close_page(frame_id))

    async def _adopt(self, page: Page) -> Window:
        self.chromium.dialog_answers[page] = self._answer
        page.on("close", self._on_close)
        page.on("popup", self._on_popup)
        page.on("download", self._on_download)
        window = await Window.of(page)
        self.journal.follow(window)
        self.chromium.fence.watch(self, window.frame_id, window.devtools)
        page.on("response", self._check_server)
        page.on("framenavigated", lambda frame: self._check_arrival(window) if frame is page.main_frame else None)
        self.windows.append(window)
        if self.limits is not None:
            self.start_chore(self._restrict(window))
        await window.devtools.send("Page.enable")
        return window

    async def _restrict(self, window: Window) -> None:
        with suppress(Error):
            await restrict_sockets(window.devtools, self.limits)

    def _check_arrival(self, window: Window) -> None:
        """A page can reach some URLs with no request to stop, as by going back to a data: URL."""
        if self.limits and not window.url.startswith("chrome-error:") and (reason := self.limits.hides(window.url)):
            self._evict(window.page, reason)

    async def _check_server(self, response: Response) -> None:
        """A name can resolve to one address for the fence and to another for Chromium."""
        if self.limits is not None and response.request.is_navigation_request():
            with suppress(Error):
                server = await response.server_addr()
                if server and rules.is_link_local(server["ipAddress"]):
                    self._evict(response.frame.page, "a remote caller may not load a page from a link-local address")

    def _evict(self, page: Page, reason: str) -> None:
        self.refusal = reason
        self.start_chore(self.chromium.close_page(page))
        if self.current and self.current.page is page:
            self.current = None

    def _on_close(self, page: Page) -> None:
        self.chromium.dialog_answers.pop(page, None)
        self.windows = [window for window in self.windows if window.page is not page]

    async def _on_popup(self, page: Page) -> None:
        with suppress(Error):
            opener = await page.opener()
            window = await self._adopt(page)
            self._check_arrival(window)
            if window in self.windows and not self.refusal:
                index = self.windows.index(window)
                self.note(f"a popup opened at {page.url}. Drive it with: co browser switch_page {index}")
            for one in self.windows:
                if one.page is opener:
                    one.opening = max(0, one.opening - 1)

    def _answer(self, dialog: Dialog) -> str | None:
        accept, text = self.next_dialog or (dialog.type in ("alert", "beforeunload"), None)
        hint = "" if accept or self.next_dialog else ". To accept the next one: co browser dialog accept"
        self.next_dialog = None
        self.note(f"{'accepted' if accept else 'dismissed'} the {dialog.type} dialog {quoted(dialog.message)}{hint}")
        if not accept:
            return None
        return dialog.default_value if text is None else text

    async def _on_download(self, download: Download) -> None:
        for window in self.windows:
            window.opening, window.may_download = 0, False  # a link can open a popup just to download
        name = quoted(download.suggested_filename)
        with suppress(Error, OSError):
            if self.awaited_download and not self.awaited_download.done():
                self.awaited_download.set_result(download)
            elif self.limits is not None:
                self.note(f"the download of {name} was cancelled: a remote caller gets one only through `download`")
                await download.cancel()
                await download.delete()
            else:
                folder = os.path.join(store.user_dir(), "downloads")
                store.make_private_dir(folder)
                path = os.path.join(tempfile.mkdtemp(prefix="", dir=folder), file_name(download))
                self.note(f"a download of {name} started, to {path}")
                await download.save_as(path)


def file_name(download: Download) -> str:
    """The site chooses it, so it may be neither a path nor a hidden file."""
    return os.path.basename(download.suggested_filename).lstrip(".") or "download"
