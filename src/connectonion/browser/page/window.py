"""One page of a tab (its first, a popup or a `newtab`), with its documents and the state of its navigations."""

import asyncio
from contextlib import suppress
from typing import Any

from playwright.async_api import CDPSession, ElementHandle, Error, Frame, Page, Request, Response

from connectonion.browser.page.document import Document

_FRAME_SECONDS = 3  # a frame that is hung, or has not begun to load, must not hide the rest of the page
_START_SECONDS = 1  # a page can ask for a navigation that never starts, as for a mailto: link
_PROBE_SECONDS = 2
_BY_THE_USER = ("anchorClick", "formSubmissionGet", "formSubmissionPost")


class Window:
    def __init__(self, page: Page, devtools: CDPSession, frame_id: str) -> None:
        self.page = page
        self.devtools = devtools
        self.frame_id = frame_id
        self.crashed = False
        self.opening = 0  # popups that it has asked for and that have not appeared yet
        self.may_download = False  # a navigation brought no page, and Chromium is yet to say why
        self.response: Response | None = None  # to its latest navigation
        self._unreachable: str | None = None
        self._documents: dict[Frame, Document] = {}
        self._holders: dict[Frame, ElementHandle] = {}  # each subframe's element
        self._navigating: dict[str, str] = {}  # frame id -> "requested", "started" or "committed"
        page.on("crash", self._on_crash)
        page.on("response", self._on_response)
        page.on("framedetached", self._on_detached)
        devtools.on("Page.windowOpen", self._on_window_open)
        devtools.on("Page.frameRequestedNavigation", self._on_requested)
        devtools.on("Page.frameStartedNavigating", self._on_started)
        devtools.on("Page.frameNavigated", self._on_committed)
        devtools.on("Page.domContentEventFired", self._on_dom_ready)
        devtools.on("Page.frameStoppedLoading", self._on_stopped)
        devtools.on("Page.frameDetached", self._on_stopped)
        devtools.on("Page.navigatedWithinDocument", self._on_same_document)

    @classmethod
    async def of(cls, page: Page) -> "Window":
        devtools = await page.context.new_cdp_session(page)
        target = await devtools.send("Target.getTargetInfo")
        return cls(page, devtools, target["targetInfo"]["targetId"])

    @property
    def url(self) -> str:
        """For Chromium's error page, the URL that failed."""
        return self._unreachable if self._unreachable and self.page.url.startswith("chrome-error:") else self.page.url

    @property
    def dead(self) -> bool:
        return self.crashed or self.page.is_closed()

    @property
    def documents(self) -> list[Document]:
        return list(self._documents.values())

    def is_own_page(self, request: Request) -> bool:
        return request.is_navigation_request() and request.frame is self.page.main_frame

    async def ask(self, frame: Frame, question: str, *args: object) -> tuple[Document, Any]:
        """Ask the frame's current document, even if one replaces another meanwhile."""
        while True:
            document = self._documents.get(frame)
            try:
                if document is None:
                    document = self._documents[frame] = await Document.of(frame)
                return document, await document.ask(question, *args)
            except Error as error:
                is_replaced = not await document.is_alive() if document else "context" in error.message.lower()
                if self.dead or frame.is_detached() or not is_replaced:
                    raise
                self._documents.pop(frame, None)

    async def ask_subframe(self, frame: Frame, question: str, *args: object) -> tuple[Document, Any] | None:
        if frame.url and not frame.url.startswith("chrome-error:"):
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(_FRAME_SECONDS):
                    return await self.ask(frame, question, *args) if await self._is_shown(frame) else None
        return None

    async def _is_shown(self, frame: Frame) -> bool:
        """A document cannot tell that the frame around it is hidden."""
        if frame.parent_frame is None:
            return True
        if frame not in self._holders:
            self._holders[frame] = await frame.frame_element()
        _, is_visible = await self.ask(frame.parent_frame, "isVisible", self._holders[frame])
        return bool(is_visible) and await self._is_shown(frame.parent_frame)

    async def ask_all(self, question: str, *args: object) -> list[tuple[Document, Any]]:
        first = await self.ask(self.page.main_frame, question, *args)
        subframes = [frame for frame in self.page.frames if frame.parent_frame]
        others = await asyncio.gather(*(self.ask_subframe(frame, question, *args) for frame in subframes))
        return [first, *filter(None, others)]

    def forget_navigations(self) -> None:
        self._navigating.clear()
        self.opening, self.may_download = 0, False

    async def settle(self) -> None:
        """Wait for the DOM of the navigations begun since `forget_navigations`."""
        await self._answers("Page.enable")  # answered after the events that the input caused, unless the page hung
        give_up = asyncio.get_running_loop().time() + _START_SECONDS
        while self._navigating and not self.dead:
            if set(self._navigating.values()) == {"requested"} and asyncio.get_running_loop().time() > give_up:
                return
            await asyncio.sleep(0.005)

    async def stop_loading(self) -> None:
        """A navigation that waits for its server would hold up every later question to the page."""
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
        try:
            await asyncio.wait_for(self.devtools.send(method, params), _PROBE_SECONDS)
        except TimeoutError:
            return False
        except Error:
            return not self.dead
        return True

    def _on_crash(self, _: Page) -> None:
        self.crashed = True

    def _on_detached(self, frame: Frame) -> None:
        self._documents.pop(frame, None)
        self._holders.pop(frame, None)

    def _on_response(self, response: Response) -> None:
        if self.is_own_page(response.request):
            self.response = response

    def _on_window_open(self, _: dict[str, Any]) -> None:
        self.opening += 1

    def _on_requested(self, event: dict[str, Any]) -> None:
        self.may_download |= event["disposition"] == "download"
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
