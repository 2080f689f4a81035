"""One page of a tab: the documents of its frames, and the navigations under way."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from playwright.async_api import CDPSession, ElementHandle, Error, Frame, Mouse, Page, Request, Response

from connectonion.browser.devtools_pipe import DevToolsPipe, DirectSession
from connectonion.browser.document import Document, MainDocument

_FRAME_SECONDS = 3  # a frame that is hung, or has not begun to load, must not hide the rest of the page
_START_SECONDS = 1  # a page can ask for a navigation that never starts, as for a mailto: link
_PROBE_SECONDS = 2
NEW_PAGE = ("newTab", "newWindow")
_BY_THE_USER = ("anchorClick", "formSubmissionGet", "formSubmissionPost")
_BITS = {"left": 1, "right": 2, "middle": 4}  # as in a MouseEvent's `buttons`

Button = Literal["left", "right", "middle"]


async def _page_id_of(devtools: CDPSession) -> str:
    return str((await devtools.send("Target.getTargetInfo"))["targetInfo"]["targetId"])


async def target_id_of(page: Page) -> str | None:
    """The id of a page that has no `PageState` yet. None if it has closed."""
    try:
        devtools = await page.context.new_cdp_session(page)
        page_id = await _page_id_of(devtools)
        await devtools.detach()
    except Error:
        return None
    return page_id


class PageState:
    """A Playwright page (a tab's first, a popup or a `newtab`), with its documents and the navigations under way."""

    def __init__(self, page: Page, devtools: CDPSession, direct: DirectSession, frame_id: str) -> None:
        self.page, self.main_frame = page, page.main_frame
        self.devtools, self.direct = devtools, direct  # one session: events come by the first, commands go by either
        self.frame_id = frame_id
        self.crashed = False
        self.opening = 0  # popups that it has asked for and that have not appeared yet
        self.may_download = False  # a navigation brought no page, and Chromium is yet to say why
        self.response: Response | None = None  # to its latest navigation
        self.frame_response: Response | None = None  # to the latest link or form in one of its frames
        self.opener: PageState | None = None
        self.next_dialog: tuple[bool, str | None] | None = None  # whether to accept it, and with what text
        self.mouse_is_down = False
        self._clicked_at: tuple[float, float] | None = None  # where the mouse is, if Playwright does not know
        self.input_is_handled = False  # the page has said so, which means that the input's events have all arrived
        self.downloaded_bytes = 0  # of its latest download
        self._unreachable: str | None = None  # the URL that failed, while Chromium shows its error page
        self._documents: dict[Frame, Document] = {}
        self._holders: dict[Frame, ElementHandle] = {}  # each subframe's <iframe>
        self._navigating: dict[str, str] = {}  # frame id -> "requested", "started" or "committed"
        page.on("crash", self._on_crash)
        page.on("close", lambda _: direct.end())
        page.on("response", self._on_response)
        page.on("framedetached", self._on_detached)
        devtools.on("Page.downloadProgress", self._on_download_progress)
        devtools.on("Page.windowOpen", self._on_window_open)
        devtools.on("Page.frameRequestedNavigation", self._on_requested)
        devtools.on("Page.frameStartedNavigating", self._on_started)
        devtools.on("Page.frameNavigated", self._on_committed)
        devtools.on("Page.domContentEventFired", self._on_dom_ready)
        devtools.on("Page.frameStoppedLoading", self._on_stopped)
        devtools.on("Page.frameDetached", self._on_stopped)
        devtools.on("Page.navigatedWithinDocument", self._on_same_document)

    @classmethod
    async def of(cls, page: Page, pipe: DevToolsPipe) -> "PageState":
        devtools = await page.context.new_cdp_session(page)
        return cls(page, devtools, await pipe.direct(devtools), await _page_id_of(devtools))

    @property
    def url(self) -> str:
        """The page's URL or, on Chromium's error page, the one that failed."""
        return self._unreachable if self._unreachable and self.shows_error_page else self.page.url

    @property
    def shows_error_page(self) -> bool:
        return self.page.url.startswith("chrome-error:")

    @property
    def dead(self) -> bool:
        return self.direct.has_ended or self.page.is_closed()

    @property
    def documents(self) -> list[Document]:
        return list(self._documents.values())

    def is_own_page(self, request: Request) -> bool:
        """Whether the request is for this page's main document."""
        return request.is_navigation_request() and request.frame is self.main_frame

    async def ask(self, frame: Frame, question: str, *args: object) -> tuple[Document, Any]:
        """Ask the frame's current document, even if one replaces another meanwhile."""
        while True:
            document = self._documents.get(frame)
            try:
                if document is None:
                    document = await self._load(frame)
                return document, await document.ask(question, *args)
            except Error as error:
                if document:
                    is_replaced = not await document.is_alive()
                else:
                    is_replaced = any(word in error.message.lower() for word in ("context", "navigated"))
                if self.dead or frame.is_detached() or not is_replaced:
                    raise
                self._documents.pop(frame, None)

    async def _load(self, frame: Frame) -> Document:
        document = Document(frame) if frame.parent_frame else MainDocument(frame, self.direct)
        await document.load()
        return self._documents.setdefault(frame, document)

    async def ask_subframe(self, frame: Frame, question: str, *args: object) -> tuple[Document, Any] | None:
        """As `ask`, but None for a frame that is hidden, hung or not loaded."""
        if frame.url and not frame.url.startswith("chrome-error:"):
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(_FRAME_SECONDS):
                    return await self.ask(frame, question, *args) if await self._is_shown(frame) else None
        return None

    async def _is_shown(self, frame: Frame) -> bool:
        """Whether the frame and those around it are visible, which its own document cannot tell."""
        if frame.parent_frame is None:
            return True
        if frame not in self._holders:
            self._holders[frame] = await frame.frame_element()
        _, is_visible = await self.ask(frame.parent_frame, "isVisible", self._holders[frame])
        return bool(is_visible) and await self._is_shown(frame.parent_frame)

    async def ask_all(self, question: str, *args: object) -> list[tuple[Document, Any]]:
        first = await self.ask(self.main_frame, question, *args)
        if not (subframes := self.page.frames[1:]):
            return [first]
        others = await asyncio.gather(*(self.ask_subframe(frame, question, *args) for frame in subframes))
        return [first, *filter(None, others)]

    async def main_document(self) -> MainDocument | None:
        """The main frame's document, with its script loaded. None while one document replaces another."""
        if self.main_frame not in self._documents:
            with suppress(Error):
                await (await self._load(self.main_frame)).call("warmUp")
        document = self._documents.get(self.main_frame)
        return document if isinstance(document, MainDocument) else None

    async def click(self, x: float, y: float, button: Button = "left", click_count: int = 1) -> None:
        """Send the events of Playwright's `mouse.click`, straight to Chromium."""
        send = partial(self.direct.send, "Input.dispatchMouseEvent", x=x, y=y)
        events = [send(type="mouseMoved")]
        for count in range(1, click_count + 1):
            events.append(send(type="mousePressed", button=button, clickCount=count, buttons=_BITS[button], force=0.5))
            events.append(send(type="mouseReleased", button=button, clickCount=count, buttons=0))
        self._clicked_at = x, y
        await asyncio.gather(*events)

    async def mouse(self) -> Mouse:
        """Playwright's mouse, once it is where `click` left the real one. Call this before anything that moves it."""
        if point := self._clicked_at:
            self._clicked_at = None
            await self.page.mouse.move(*point)
        return self.page.mouse

    def forget_navigations(self) -> None:
        self._navigating.clear()
        self.response = self.frame_response = None
        self.opening, self.may_download, self.input_is_handled = 0, False, False

    async def settle(self, *, has_all_events: bool = False) -> None:
        """Wait for the DOM of the navigations begun since `forget_navigations`."""
        if not has_all_events:
            await self._answers("Page.enable")  # answered after the events that came before, unless the page hung
        give_up = asyncio.get_running_loop().time() + _START_SECONDS
        while self._navigating and not self.dead:
            if set(self._navigating.values()) == {"requested"} and asyncio.get_running_loop().time() > give_up:
                return
            await asyncio.sleep(0.005)

    async def stop_loading(self) -> None:
        """Stop a navigation that waits for its server, which would hold up every later question to the page."""
        if self._navigating.get(self.frame_id) == "started":
            await self._answers("Page.stopLoading")

    async def revive(self) -> bool:
        """End a script that never returns. False if the page still does not answer."""
        await self.stop_loading()
        if await self._answers("Runtime.evaluate", expression="0"):
            return True
        await self._answers("Runtime.terminateExecution")
        return await self._answers("Runtime.evaluate", expression="0")

    async def _answers(self, method: str, **params: object) -> bool:
        """Send a DevTools command, and say whether the page answered in time."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self.direct.send(method, **params)
        except TimeoutError:
            return False
        except Error:
            return not self.dead
        return True

    def _on_crash(self, _: Page) -> None:
        self.crashed = True
        self.direct.end()

    def _on_detached(self, frame: Frame) -> None:
        self._documents.pop(frame, None)
        self._holders.pop(frame, None)

    def _on_response(self, response: Response) -> None:
        if self.is_own_page(response.request):
            self.response = response
            self.next_dialog = None  # the answer was meant for the page that is going
        elif response.request.is_navigation_request() and self._navigating and self.frame_id not in self._navigating:
            self.frame_response = response

    def _on_download_progress(self, event: dict[str, Any]) -> None:
        self.downloaded_bytes = max(event["receivedBytes"], event["totalBytes"])

    def _on_window_open(self, _: dict[str, Any]) -> None:
        self.opening += 1

    def _on_requested(self, event: dict[str, Any]) -> None:
        self.may_download |= event["disposition"] == "download"
        if event["disposition"] in NEW_PAGE:
            self.opening += 1
        matters = event["frameId"] == self.frame_id or event["reason"] in _BY_THE_USER
        if matters and event["disposition"] == "currentTab":
            self._navigating.setdefault(event["frameId"], "requested")

    def _on_started(self, event: dict[str, Any]) -> None:
        matters = event["frameId"] == self.frame_id or event["frameId"] in self._navigating
        if matters and "samedocument" not in event["navigationType"].lower():
            self._navigating[event["frameId"]] = "started"

    def _on_committed(self, event: dict[str, Any]) -> None:
        if event["frame"]["id"] == self.frame_id:
            self._unreachable = event["frame"].get("unreachableUrl")
            self._navigating = {self.frame_id: "committed"}
            self._documents.pop(self.main_frame, None)
            self.next_dialog = None

    def _on_dom_ready(self, _: dict[str, Any]) -> None:
        self._end(self.frame_id, "committed")

    def _on_stopped(self, event: dict[str, Any]) -> None:
        self.may_download |= event["frameId"] == self.frame_id and self._navigating.get(self.frame_id) == "started"
        self._end(event["frameId"], "started", "committed")

    def _on_same_document(self, event: dict[str, Any]) -> None:
        self._end(event["frameId"], "requested")

    def _end(self, frame_id: str, *states: str) -> None:
        if self._navigating.get(frame_id) in states:
            del self._navigating[frame_id]
