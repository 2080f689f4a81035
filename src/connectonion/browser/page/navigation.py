"""The verbs that load pages and choose among them."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from playwright.async_api import Error, Response
from playwright.async_api import TimeoutError as LoadTimeout

from connectonion.browser.page.turn import Outcome, Turn, done, polling, verb
from connectonion.browser_grammar.url_policy import HIDDEN, BrowserRefusal
from connectonion.core.errors import UserError

# The server did answer, with an error that has no body or that asks for a password, and Chromium shows its own page.
_HTTP_ERRORS = ("ERR_HTTP_RESPONSE_CODE_FAILURE", "ERR_INVALID_AUTH_CREDENTIALS")


@verb
async def go_to(turn: Turn, url: str) -> Outcome:
    await _check(turn, url)
    window = turn.tab.current
    if window is None or window.dead or not await window.revive():
        await turn.tab.replace_window()
    return await _load(turn, turn.page.goto, url)


@verb
async def newtab(turn: Turn, url: str | None = None) -> Outcome:
    if url:
        await _check(turn, url)
    window = await turn.tab.open_window()
    turn.tab.note(f"this is page {turn.tab.windows.index(window)} of the tab; `co browser list_pages` lists them")
    return await _load(turn, turn.page.goto, url) if url else done("Opened a new page", url=window.url)


@verb
async def go_back(turn: Turn) -> Outcome:
    await _check_history(turn, -1, "earlier")
    return await _load(turn, turn.page.go_back)


@verb
async def go_forward(turn: Turn) -> Outcome:
    await _check_history(turn, 1, "later")
    return await _load(turn, turn.page.go_forward)


@verb
async def reload(turn: Turn) -> Outcome:
    await turn.window.revive()
    return await _load(turn, turn.page.reload)


@verb
async def list_pages(turn: Turn) -> Outcome:
    pages = [
        {
            "index": index,
            "url": window.url if turn.may_see(window.url) else HIDDEN,
            "active": window is turn.tab.current,
        }
        for index, window in enumerate(turn.tab.windows)
    ]
    return Outcome(
        "\n".join(f"{one['index']}\t{one['url']}" + "\t(active)" * bool(one["active"]) for one in pages), pages
    )


@verb
async def switch_page(turn: Turn, index: int) -> Outcome:
    async for _ in polling(min(turn.find_seconds, 2)):  # a popup may be on its way
        if index < len(turn.tab.windows):
            window = turn.tab.windows[index]
            if turn.limits and (reason := turn.limits.hides(window.url)):
                raise BrowserRefusal(reason)
            turn.tab.current = window
            await window.page.bring_to_front()
            with suppress(LoadTimeout):
                await window.page.wait_for_load_state("domcontentloaded", timeout=max(turn.load_seconds * 1000, 1))
            return done(f"Switched to page {index}: {window.url}", url=window.url)
    raise UserError(f"this tab has no page {index}. See them with: co browser list_pages")


async def _check(turn: Turn, url: str) -> None:
    if turn.limits and (reason := await turn.tab.chromium.fence.objection(turn.limits, url)):
        raise BrowserRefusal(reason)


async def _check_history(turn: Turn, step: int, direction: str) -> None:
    history = await turn.window.devtools.send("Page.getNavigationHistory")
    position = history["currentIndex"] + step
    if not 0 <= position < len(history["entries"]):
        raise UserError(f"the history has no {direction} page. Load one with: co browser go_to URL")
    if turn.limits and (reason := turn.limits.hides(history["entries"][position]["url"])):
        raise BrowserRefusal(reason)


async def _load(turn: Turn, navigate: Callable[..., Awaitable[Response | None]], *url: str) -> Outcome:
    window = turn.window
    what = url[0] if url else "the page"
    window.response = None
    try:
        await navigate(*url, wait_until="domcontentloaded", timeout=max(turn.load_seconds * 1000, 1))
    except LoadTimeout:
        await window.stop_loading()
        raise UserError(f"timed out after {turn.load_seconds:g} s loading {what}. Try a longer --timeout.") from None
    except Error as error:
        if not any(words in error.message for words in ("interrupted by another navigation", *_HTTP_ERRORS)):
            with suppress(TimeoutError):
                await asyncio.wait_for(window.settle(), 2)  # or the error page would interrupt the next load
            raise _load_failure(turn, what, error) from None
    with suppress(TimeoutError):
        await asyncio.wait_for(window.settle(), turn.load_seconds)  # a script may have sent it on at once
    response = window.response
    if response and response.status >= 400:
        turn.tab.note(f"the server answered HTTP {response.status} {response.status_text}".strip())
    return done(f"Navigated to {window.url}", url=window.url, status=response.status if response else None)


def _load_failure(turn: Turn, what: str, error: Error) -> Exception:
    if "Download is starting" in error.message:
        return UserError(f"{what} is a download, not a page")
    code = re.search(r"net::\w+", error.message)
    if code and code[0] == "net::ERR_UNSAFE_REDIRECT" and turn.limits:
        return BrowserRefusal(
            f"a remote caller may load only http and https pages, and {what} redirects to another kind",
        )
    return UserError(f"cannot load {what}: {code[0]}. Check the address, and try again.") if code else error
