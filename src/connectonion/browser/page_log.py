"""What a tab's pages have logged and requested, for the `console` and `network` verbs."""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from playwright.async_api import ConsoleMessage, Error, Request, Response

from connectonion.browser.page import PageState

_KEPT = 500
_RECORDED = 10_000
_MESSAGE_CHARS = 10_000
_LEVELS = {"debug": "debug", "info": "info", "warning": "warning", "error": "error", "assert": "error"}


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
        self.messages: deque[ConsoleEntry] = deque(maxlen=_KEPT)
        self.exchanges: deque[Exchange] = deque(maxlen=_KEPT)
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
