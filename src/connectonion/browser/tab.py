"""A tab: the pages that one user drives, and what happens in them between commands."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from playwright.async_api import BrowserContext, Dialog, Download, Error, Page, Response

from connectonion.browser.chromium import Chromium
from connectonion.browser.document import quoted
from connectonion.browser.page import PageState
from connectonion.browser.page_log import PageLog
from connectonion.browser.request_filter import restrict_sockets
from connectonion.browser_grammar import url_policy as rules
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.core import store


class Tab:
    """The pages that one user drives, and their popups, dialogs and downloads."""

    def __init__(self, chromium: Chromium, *, isolated: bool = False) -> None:
        self.chromium = chromium
        self.pages: list[PageState] = []
        self.current: PageState | None = None  # until the first command
        self.log = PageLog()
        self.url_policy: UrlPolicy | None = None  # outlasts a remote command, as the page's scripts do
        self.refusal: str | None = None  # why a navigation was stopped
        self.unanswered: str | None = None  # a dialog that was dismissed since no answer had been given for it
        self.notes: deque[str] = deque(maxlen=20)  # for the next reply
        self.awaited_download: asyncio.Future[Download] | None = None
        self._isolated = isolated
        self._own_context: BrowserContext | None = None  # an isolated tab's cookies and storage
        self._background: set[asyncio.Task[None]] = set()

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

    async def open_page(self) -> PageState:
        """Open a page and drive it. Shielded, so that a cancelled command leaves no page that belongs to nobody."""

        async def open_it() -> PageState:
            if self._isolated and self._own_context is None:
                self._own_context = await self.chromium.new_context()
            self.current = await self._adopt(await (self._own_context or self.chromium).new_page())
            return self.current

        return await asyncio.shield(open_it())

    async def replace_page(self) -> PageState:
        old = self.current
        state = await self.open_page()
        if old:
            if old in self.pages:
                self.pages[self.pages.index(old)] = self.pages.pop()
            self.in_background(self.chromium.close_page(old.page))
        return state

    def leave_closed_page(self) -> bool:
        """If the current page has closed, go back to its opener, or else to the newest page. Says whether it did."""
        if self.current is None or not self.current.page.is_closed() or not self.pages:
            return False
        self.current = self.current.opener if self.current.opener in self.pages else self.pages[-1]
        self.note("the page that this tab drove has closed, so it is back on an earlier one")
        return True

    async def set_url_policy(self, url_policy: UrlPolicy | None) -> None:
        if url_policy != self.url_policy:
            if url_policy is not None:
                self.notes.clear()  # they may quote a page that this caller may not read
            self.url_policy = url_policy
            for state in self.pages:
                self.in_background(self._restrict(state))
            await self.finish_background()

    async def close(self) -> None:
        self.current = None
        for state in list(self.pages):
            await self.chromium.close_page(state.page)
        await self.chromium.request_filter.release(self)
        if self._own_context:
            with suppress(Error):
                await self._own_context.close()

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def finish_background(self) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=5)

    def on_blocked(self, reason: str, frame_id: str, *, is_page: bool) -> None:
        if not is_page:
            self.note(f"a request was blocked: {reason}")
            return
        self.refusal = reason
        if all(state.frame_id != frame_id for state in self.pages):
            self.in_background(self.chromium.request_filter.close_page(frame_id))

    async def _adopt(self, page: Page) -> PageState:
        """Make the page one of this tab's, under its URL policy."""
        self.chromium.dialog_answers[page] = self._answer_dialog
        page.on("close", self._on_close)
        page.on("download", self._on_download)
        state = await PageState.of(page, self.chromium.pipe)
        page.on("popup", lambda popup: self.on_popup(popup, state.frame_id))
        self.log.follow(state)
        self.chromium.request_filter.watch(self, state.frame_id, state.devtools)
        page.on("response", self._check_server)
        page.on("framenavigated", lambda frame: self._check_arrival(state) if frame is page.main_frame else None)
        self.pages.append(state)
        if self.url_policy is not None:
            self.in_background(self._restrict(state))
        await state.devtools.send("Page.enable")
        return state

    async def _restrict(self, state: PageState) -> None:
        if self.chromium.request_filter.guards_sockets:
            with suppress(Error):
                await restrict_sockets(state.devtools, self.url_policy)

    def _check_arrival(self, state: PageState) -> None:
        """Close a page that reached a forbidden URL with no request, as by going back to a data: URL."""
        if self.url_policy is None or state.url.startswith("chrome-error:"):
            return
        if reason := self.url_policy.hides(state.url):
            self._evict(state.page, reason)

    async def _check_server(self, response: Response) -> None:
        """Close a page that came from a link-local address: its name may have changed since the filter's lookup."""
        if self.url_policy is not None and response.request.is_navigation_request():
            with suppress(Error):
                server = await response.server_addr()
                if server and rules.is_link_local(server["ipAddress"]):
                    self._evict(response.frame.page, "a remote caller may not load a page from a link-local address")

    def _evict(self, page: Page, reason: str) -> None:
        self.refusal = reason
        self.in_background(self.chromium.close_page(page))
        if self.current and self.current.page is page:
            self.current = None

    def _on_close(self, page: Page) -> None:
        self.chromium.dialog_answers.pop(page, None)
        self.pages = [state for state in self.pages if state.page is not page]

    async def on_popup(self, page: Page, opener_id: str) -> None:
        with suppress(Error):
            state = await self._adopt(page)
            self._check_arrival(state)
            if state in self.pages and not self.refusal:
                index = self.pages.index(state)
                self.note(f"a popup opened at {page.url}. Drive it with: co browser switch_page {index}")
            for one in self.pages:
                if one.frame_id == opener_id:
                    state.opener = one
                    one.opening = max(0, one.opening - 1)
            if self.chromium.headless and self.current:
                await self.current.page.bring_to_front()  # behind the popup it would get few frames

    def _answer_dialog(self, dialog: Dialog) -> str | None:
        """The text to accept the dialog with, or None to dismiss it."""
        chosen = None
        for state in self.pages:
            if state.page is dialog.page:
                chosen, state.next_dialog = state.next_dialog, None
        accept, text = chosen or (dialog.type in ("alert", "beforeunload"), None)
        hint = "" if accept or chosen else ". To accept the next one: co browser dialog accept"
        if hint:
            self.unanswered = dialog.type
        self.note(f"{'accepted' if accept else 'dismissed'} the {dialog.type} dialog {quoted(dialog.message)}{hint}")
        if not accept:
            return None
        return dialog.default_value if text is None else text

    async def _on_download(self, download: Download) -> None:
        for state in self.pages:
            state.opening, state.may_download = 0, False  # a link can open a popup just to download
        name = quoted(download.suggested_filename)
        with suppress(Error, OSError):
            if self.awaited_download and not self.awaited_download.done():
                self.awaited_download.set_result(download)
            elif self.url_policy is not None:
                self.note(f"the download of {name} was cancelled: a remote caller gets one only through `download`")
                await download.cancel()
                await download.delete()
            else:
                folder = os.path.join(store.user_dir(), "downloads")
                store.make_private_dir(folder)
                path = os.path.join(tempfile.mkdtemp(prefix="", dir=folder), file_name(download))
                self.note(f"a download of {name} started, to {path}")
                if failure := await download.failure():
                    self.note(f"the download of {name} failed ({failure}), so there is no {path}")
                else:
                    await download.save_as(path)


def file_name(download: Download) -> str:
    """The name that the site suggests, made neither a path nor a hidden file."""
    return os.path.basename(download.suggested_filename).lstrip(".") or "download"
