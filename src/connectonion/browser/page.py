"""One page of a tab: its documents and their elements, its navigations, and what it logged and requested."""

import asyncio
import itertools
import json
import os
import time
from collections import deque
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

from playwright.async_api import (
    CDPSession,
    ConsoleMessage,
    ElementHandle,
    Error,
    Frame,
    JSHandle,
    Page,
    Request,
    Response,
)

_SCRIPT = "LISTENER_EVENT => {{\n{}\n{}\n{}\n}}".format(
    *(files(__package__).joinpath(name).read_text("utf-8") for name in ("aria.js", "pointer.js", "document.js"))
)
_LISTENER_EVENT = os.urandom(8).hex()
# An element that listens on behalf of the controls inside it is left out, as is a framework's root, which hears all.
_MARK_LISTENERS = f"""for (const element of document.querySelectorAll('body :not(a[href], button, input)')) {{
    const heard = Object.keys(getEventListeners(element));
    const isPressed = heard.some(type => /^(click|dblclick|mousedown|pointerdown|dragstart)$/.test(type));
    const isOwn = isPressed && !element.querySelector('a[href], button, input, select, textarea, [role]');
    if (heard.length < 20 && (isOwn || heard.includes('drop'))) element.dispatchEvent(new Event('{_LISTENER_EVENT}'));
}}"""
_ref_numbers = itertools.count(1)  # one series for all tabs, so that no tab can mistake another's ref for its own
_FRAME_SECONDS = 3  # a frame that is hung, or has not begun to load, must not hide the rest of the page
_START_SECONDS = 1  # a page can ask for a navigation that never starts, as for a mailto: link
_PROBE_SECONDS = 2
NEW_PAGE = ("newTab", "newWindow")
_BY_THE_USER = ("anchorClick", "formSubmissionGet", "formSubmissionPost")
KEPT = 500
_RECORDED = 10_000
_MESSAGE_CHARS = 10_000
_LEVELS = {"debug": "debug", "info": "info", "warning": "warning", "error": "error", "assert": "error"}


class Document:
    """One document of one frame, read through document.js, and the refs that name its elements.

    Playwright's `aria_snapshot(mode="ai")` would not do: it prints passwords, gives an element a new ref when its name
    changes, and takes about three times as long on a table of 500 rows.
    """

    def __init__(self, frame: Frame, script: JSHandle) -> None:
        self.frame = frame
        self._script = script
        self._refs: dict[int, str] = {}
        self.numbers: dict[str, int] = {}

    @classmethod
    async def of(cls, frame: Frame) -> "Document":
        return cls(frame, await frame.evaluate_handle(_SCRIPT, _LISTENER_EVENT))

    async def ask(self, question: str, *args: object) -> Any:
        """Call one of the `answers` in document.js. Raises Playwright's `Error` once the document is gone."""
        answer = await self._script.evaluate("(script, [name, args]) => script.ask(name, args)", [question, [*args]])
        return json.loads(answer)

    async def click_landed(self) -> bool:
        """Whether the click that `aim` prepared reached its element. False also once another question is asked."""
        try:
            return bool(await self._script.evaluate("script => script.landed()"))
        except Error:
            return True  # the click took the page elsewhere

    async def is_alive(self) -> bool:
        try:
            await self._script.evaluate("() => 0")
        except Error:
            return False
        return True

    async def handle(self, number: int) -> ElementHandle | None:
        return (await self._script.evaluate_handle("(script, n) => script.elementAt(n)", number)).as_element()

    async def frame_in(self, number: int) -> Frame | None:
        handle = await self.handle(number)
        return await handle.content_frame() if handle else None

    def ref(self, number: int) -> str:
        if number not in self._refs:
            self._refs[number] = f"e{next(_ref_numbers)}"
            self.numbers[self._refs[number]] = number
        return self._refs[number]


class Element(NamedTuple):
    """An element of a document, with the role and name that messages call it by."""

    document: Document
    number: int
    role: str
    name: str

    @classmethod
    def of(cls, document: Document, described: dict[str, Any]) -> "Element":
        return cls(document, described["number"], described["role"], described["name"])

    @property
    def ref(self) -> str:
        return self.document.ref(self.number)

    def __str__(self) -> str:
        return f"{self.role} {quoted(self.name)}" if self.name else self.role


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


async def page_id_of(devtools: CDPSession) -> str:
    return str((await devtools.send("Target.getTargetInfo"))["targetInfo"]["targetId"])


class PageState:
    """A Playwright page (a tab's first, a popup or a `newtab`), with its documents and the navigations under way."""

    def __init__(self, page: Page, devtools: CDPSession, frame_id: str) -> None:
        self.page = page
        self.devtools = devtools
        self.frame_id = frame_id
        self.crashed = False
        self.opening = 0  # popups that it has asked for and that have not appeared yet
        self.may_download = False  # a navigation brought no page, and Chromium is yet to say why
        self.response: Response | None = None  # to its latest navigation
        self.opener: PageState | None = None
        self.next_dialog: tuple[bool, str | None] | None = None  # whether to accept it, and with what text
        self.mouse_is_down = False
        self.downloaded_bytes = 0  # of its latest download
        self._unreachable: str | None = None
        self._documents: dict[Frame, Document] = {}
        self._holders: dict[Frame, ElementHandle] = {}  # each subframe's element
        self._navigating: dict[str, str] = {}  # frame id -> "requested", "started" or "committed"
        page.on("crash", self._on_crash)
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
    async def of(cls, page: Page) -> "PageState":
        devtools = await page.context.new_cdp_session(page)
        return cls(page, devtools, await page_id_of(devtools))

    @property
    def url(self) -> str:
        """The page's URL or, on Chromium's error page, the one that failed."""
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
                    document = self._documents.setdefault(frame, await Document.of(frame))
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
        """Whether the frame and those around it are visible, which its own document cannot tell."""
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

    async def prepare(self) -> None:
        """Load document.js into the main document, ahead of the first question."""
        if self.page.main_frame not in self._documents:
            with suppress(Error):
                await self.ask(self.page.main_frame, "describe", None)

    async def mark_listeners(self) -> None:
        """Tell the main document which of its elements listen for the mouse."""
        await self.prepare()
        await self._answers("Runtime.evaluate", expression=_MARK_LISTENERS, includeCommandLineAPI=True)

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
            self.next_dialog = None  # the answer was meant for the page that is going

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
            self._documents.pop(self.page.main_frame, None)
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


class ConsoleEntry(NamedTuple):
    """A console message or an uncaught error."""

    level: str
    text: str
    page_url: str


class Exchange:
    """A request that a page made, and its response."""

    def __init__(self, number: int, request: Request, page_url: str) -> None:
        self.number = number
        self.request = request
        self.page_url = page_url
        self.started = time.time()
        self.seconds: float | None = None  # until it ends
        self.response: Response | None = None
        self._body: bytes | None = None
        self._size: int | None = None
        self._headers: tuple[dict[str, str], dict[str, str]] | None = None

    @property
    def status(self) -> str:
        if self.response:
            return str(self.response.status)
        return "pending" if self.seconds is None else "failed"

    async def body(self) -> bytes | None:
        """The response's body, if it can still be had. Chromium keeps it only until its page navigates."""
        if self._body is None and self.response and self.seconds is not None:
            with suppress(Error, TimeoutError):
                self._body = await asyncio.wait_for(self.response.body(), 5)
        return self._body

    async def headers(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those sent and those received. The full sets, with the cookies, last only as long as their page."""
        if self._headers is None and self.response:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(2):
                    self._headers = await self.request.all_headers(), await self.response.all_headers()
        return self._headers or (self.request.headers, self.response.headers if self.response else {})

    async def size(self) -> int | None:
        if self._size is None and self.response and self.seconds is not None:
            with suppress(Error, TimeoutError):
                self._size = max(0, (await asyncio.wait_for(self.request.sizes(), 2))["responseBodySize"])
        return self._size


class PageLog:
    """What a tab's pages have logged and requested lately."""

    def __init__(self) -> None:
        self.messages: deque[ConsoleEntry] = deque(maxlen=KEPT)
        self.exchanges: deque[Exchange] = deque(maxlen=KEPT)
        self.recording: deque[Exchange] | None = None
        self._numbers = itertools.count(1)
        self._open: dict[Request, tuple[Exchange, PageState]] = {}
        self._last_activity = time.monotonic()

    def follow(self, state: PageState) -> None:
        def on_console(message: ConsoleMessage) -> None:
            self._log(_LEVELS.get(message.type, "log"), message.text, state)

        def on_error(error: Error) -> None:
            self._log("error", f"Uncaught {error.name or 'exception'}: {error.message}", state)

        def on_request(request: Request) -> None:
            self._on_request(request, state)

        state.page.on("console", on_console)
        state.page.on("pageerror", on_error)
        state.page.on("request", on_request)
        state.page.on("response", self._on_response)
        state.page.on("requestfinished", self._on_end)
        state.page.on("requestfailed", self._on_end)
        state.page.on("close", lambda _: self._drop(state))

    def record(self) -> None:
        self.recording = deque(maxlen=_RECORDED)

    def quiet_seconds(self) -> float:
        if any(request.resource_type != "eventsource" for request in self._open):  # a stream never ends
            return 0
        return time.monotonic() - self._last_activity

    def _log(self, level: str, text: str, state: PageState) -> None:
        self.messages.append(ConsoleEntry(level, text[:_MESSAGE_CHARS], state.url))

    def _on_request(self, request: Request, state: PageState) -> None:
        exchange = Exchange(next(self._numbers), request, request.url if state.is_own_page(request) else state.url)
        self.exchanges.append(exchange)
        if self.recording is not None:
            self.recording.append(exchange)
        self._open[request] = (exchange, state)

    def _on_response(self, response: Response) -> None:
        request = response.request
        if request in self._open:
            exchange, state = self._open[request]
            exchange.response = response
            if state.is_own_page(request):
                self._drop(state, but=request)  # nothing reports the end of what the old page was loading

    async def _on_end(self, request: Request) -> None:
        if request in self._open:
            exchange, _ = self._open.pop(request)
            exchange.seconds = time.time() - exchange.started
            self._last_activity = time.monotonic()
            if self.recording is not None:
                await asyncio.gather(exchange.body(), exchange.headers())

    def _drop(self, state: PageState, but: Request | None = None) -> None:
        for request, (exchange, source) in list(self._open.items()):
            if source is state and request is not but:
                exchange.seconds = time.time() - exchange.started
                del self._open[request]
