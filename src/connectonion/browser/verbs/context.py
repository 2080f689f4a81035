"""What a verb's handler is given, and what it gives back."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from playwright.async_api import Page, Response

from connectonion.browser.page import PageState
from connectonion.browser.result import VerbResult as VerbResult
from connectonion.browser.tab import Tab
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.core import store
from connectonion.core.errors import UserError

FIND_SECONDS = 5
LOAD_SECONDS = 30
_POPUP_SECONDS = 5
_DOWNLOAD_SECONDS = 0.5


def done(message: str, **details: object) -> VerbResult:
    """The result of an action. `details` appear only under --json."""
    return VerbResult(message, {"ok": True, "message": message, **details}, is_action=True)


def as_json(value: object) -> VerbResult:
    return VerbResult(json.dumps(value, ensure_ascii=False), value)


Handler = Callable[..., Awaitable[VerbResult]]
H = TypeVar("H", bound=Handler)
HANDLERS: dict[str, Handler] = {}


def verb(handler: H) -> H:
    """Register the handler of the verb of this name: `network_clear` is `network clear`."""
    HANDLERS[handler.__name__.rstrip("_")] = handler
    return handler


class VerbContext(NamedTuple):
    """The tab that a verb runs on, and its caller's folder, URL policy and timeout."""

    tab: Tab
    cwd: str
    url_policy: UrlPolicy | None = None  # None for a local caller
    timeout: float | None = None
    inline_images: bool = False  # a screenshot is given back, and saved only if it has a PATH
    at_terminal: bool = False

    @property
    def state(self) -> PageState:
        state = self.tab.current
        if state is None or state.dead:
            raise self.page_died()
        return state

    def page_died(self) -> UserError:
        fate = "crashed" if self.tab.current and self.tab.current.crashed else "was closed"
        others = ", or see `co browser list_pages`" if any(not one.dead for one in self.tab.pages) else ""
        return UserError(f"this tab's page {fate}. Load another with `co browser go_to URL`{others}.")

    @property
    def page(self) -> Page:
        return self.state.page

    @property
    def find_seconds(self) -> float:
        return FIND_SECONDS if self.timeout is None else self.timeout

    @property
    def load_seconds(self) -> float:
        return LOAD_SECONDS if self.timeout is None else self.timeout

    def may_see(self, url: str) -> bool:
        return self.url_policy is None or not self.url_policy.hides(url)

    def path(self, given: str) -> str:
        return os.path.normpath(os.path.join(self.cwd, os.path.expanduser(given)))

    def existing_file(self, given: str) -> str:
        path = self.path(given)
        if not os.path.isfile(path):
            raise UserError(f"{path} is not a file")
        return path

    def destination(self, given: str | None, default: str) -> str:
        """Where to save. A folder gets the default's name."""
        path = self.path(given or default)
        if given and (os.path.isdir(path) or given.endswith("/")):
            path = os.path.join(path, os.path.basename(default))
        if os.path.exists(path) and not os.path.isfile(path):
            raise UserError(f"cannot write {path}: it is not a regular file")
        return path

    async def save(self, given: str | None, default: str, data: bytes, mode: int = 0o600) -> str:
        path = self.destination(given, default)
        await asyncio.to_thread(store.write_atomic, path, data, mode)
        return path

    @asynccontextmanager
    async def acting(self, *, is_script: bool = False) -> AsyncIterator[None]:
        """After the input that the block sends, wait for its navigation or popup, and note where the page went.

        It fails if the page asked a question that nobody answered, or could not load. A script judges that for itself.
        """
        state, before, showed_error = self.state, self.state.url, self.state.shows_error_page
        state.forget_navigations()
        self.tab.unanswered = None
        yield
        try:
            async with asyncio.timeout(max(self.load_seconds, 0.5)):
                await state.settle(has_all_events=state.input_is_handled)
        except TimeoutError:
            await state.stop_loading()
            raise UserError(
                f"the input was sent, but the page timed out after {self.load_seconds:g} s. Try a longer --timeout."
            ) from None
        if state.opening or state.may_download:
            async for _ in polling(min(self.load_seconds, _POPUP_SECONDS if state.opening else _DOWNLOAD_SECONDS)):
                if not (state.opening or state.may_download) or self.tab.refusal or state.dead:
                    break
        if state.dead:
            self.tab.note("the page closed")
        elif state.url != before and self.may_see(state.url):
            self.tab.note(f"the page is now at {state.url}")
        if is_script:
            return
        if kind := self.tab.unanswered:
            raise UserError(
                f"the page's {kind} dialog was dismissed. First give the answer, with `co browser dialog accept` "
                "or `co browser dialog dismiss`, and then do this again."
            )
        if response := state.response or state.frame_response:
            self.check_status(response)
        if state.shows_error_page and not showed_error and not (response and response.status >= 400):
            raise UserError("the input was sent, but the page that it leads to did not load. See: co browser reload")

    def check_status(self, response: Response) -> None:
        """Raise for a server's failure. A 4xx is only noted, since it is often the answer, as for a wrong password."""
        answer = f"the server answered HTTP {response.status} {response.status_text}".strip()
        if response.status >= 500:
            raise UserError(f"{answer}. Read its page with: co browser get_text")
        if response.status >= 400:
            self.tab.note(answer)


async def polling(seconds: float) -> AsyncIterator[float]:
    """Yield the time left: at once, then often, and a last time when it is up."""
    give_up = time.monotonic() + seconds
    pause = 0.01
    while (left := give_up - time.monotonic()) > 0:
        yield left
        await asyncio.sleep(min(pause, left))
        pause = min(pause * 2, 0.1)
    yield 0


def stamp() -> str:
    """A part for a file name, which sorts by time and is not used twice."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
