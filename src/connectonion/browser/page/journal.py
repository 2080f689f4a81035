"""What a tab's pages have logged and requested."""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from playwright.async_api import ConsoleMessage, Error, Request, Response

from connectonion.browser.page.window import Window

KEPT = 500
_RECORDED = 10_000
_MESSAGE_CHARS = 10_000
_LEVELS = {"debug": "debug", "info": "info", "warning": "warning", "error": "error", "assert": "error"}


class Message(NamedTuple):
    level: str
    text: str
    page_url: str


class Exchange:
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
        """Chromium keeps a body only until its page navigates."""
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


class Journal:
    def __init__(self) -> None:
        self.messages: deque[Message] = deque(maxlen=KEPT)
        self.exchanges: deque[Exchange] = deque(maxlen=KEPT)
        self.recording: deque[Exchange] | None = None
        self._numbers = itertools.count(1)
        self._open: dict[Request, tuple[Exchange, Window]] = {}
        self._last_activity = time.monotonic()

    def follow(self, window: Window) -> None:
        def on_console(message: ConsoleMessage) -> None:
            self._log(_LEVELS.get(message.type, "log"), message.text, window)

        def on_error(error: Error) -> None:
            self._log("error", f"Uncaught {error.name or 'exception'}: {error.message}", window)

        def on_request(request: Request) -> None:
            self._on_request(request, window)

        window.page.on("console", on_console)
        window.page.on("pageerror", on_error)
        window.page.on("request", on_request)
        window.page.on("response", self._on_response)
        window.page.on("requestfinished", self._on_end)
        window.page.on("requestfailed", self._on_end)
        window.page.on("close", lambda _: self._drop(window))

    def record(self) -> None:
        self.recording = deque(maxlen=_RECORDED)

    def quiet_seconds(self) -> float:
        if any(request.resource_type != "eventsource" for request in self._open):  # a stream never ends
            return 0
        return time.monotonic() - self._last_activity

    def _log(self, level: str, text: str, window: Window) -> None:
        self.messages.append(Message(level, text[:_MESSAGE_CHARS], window.url))

    def _on_request(self, request: Request, window: Window) -> None:
        exchange = Exchange(next(self._numbers), request, request.url if window.is_own_page(request) else window.url)
        self.exchanges.append(exchange)
        if self.recording is not None:
            self.recording.append(exchange)
        self._open[request] = (exchange, window)

    def _on_response(self, response: Response) -> None:
        request = response.request
        if request in self._open:
            exchange, window = self._open[request]
            exchange.response = response
            if window.is_own_page(request):
                self._drop(window, but=request)  # nothing reports the end of what the old page was loading

    async def _on_end(self, request: Request) -> None:
        if request in self._open:
            exchange, _ = self._open.pop(request)
            exchange.seconds = time.time() - exchange.started
            self._last_activity = time.monotonic()
            if self.recording is not None:
                await asyncio.gather(exchange.body(), exchange.headers())

    def _drop(self, window: Window, but: Request | None = None) -> None:
        for request, (exchange, source) in list(self._open.items()):
            if source is window and request is not but:
                exchange.seconds = time.time() - exchange.started
                del self._open[request]
