"""The verbs that load pages, choose among them, and wait."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from fnmatch import fnmatchcase

from playwright.async_api import Error, Response
from playwright.async_api import TimeoutError as LoadTimeout

from connectonion.browser.document import quoted
from connectonion.browser.page import PageState
from connectonion.browser.verbs import targets
from connectonion.browser.verbs.context import FIND_SECONDS, VerbContext, VerbResult, done, polling, verb
from connectonion.browser.verbs.reading import page_text
from connectonion.browser_grammar.url_policy import HIDDEN, BrowserRefusal, canonical_host
from connectonion.browser_grammar.urls import host_of
from connectonion.core.errors import UserError

# The server did answer, with an error that has no body or that asks for a password, and Chromium shows its own page.
_HTTP_ERRORS = ("ERR_HTTP_RESPONSE_CODE_FAILURE", "ERR_INVALID_AUTH_CREDENTIALS")
_IDLE_SECONDS = 0.5


@verb
async def go_to(ctx: VerbContext, url: str) -> VerbResult:
    await _check_url(ctx, url)
    state = ctx.tab.current
    if state is None or state.dead or not await state.revive():
        await ctx.tab.replace_page()
    return await _load(ctx, ctx.page.goto, url)


@verb
async def newtab(ctx: VerbContext, url: str | None = None) -> VerbResult:
    if url:
        await _check_url(ctx, url)
    state = await ctx.tab.open_page()
    ctx.tab.note(f"this is page {ctx.tab.pages.index(state)} of the tab; `co browser list_pages` lists them")
    return await _load(ctx, ctx.page.goto, url) if url else done("Opened a new page", url=state.url)


@verb
async def go_back(ctx: VerbContext) -> VerbResult:
    await _check_history(ctx, -1, "earlier")
    return await _load(ctx, ctx.page.go_back)


@verb
async def go_forward(ctx: VerbContext) -> VerbResult:
    await _check_history(ctx, 1, "later")
    return await _load(ctx, ctx.page.go_forward)


@verb
async def reload(ctx: VerbContext) -> VerbResult:
    await ctx.state.revive()
    return await _load(ctx, ctx.page.reload)


@verb
async def list_pages(ctx: VerbContext) -> VerbResult:
    pages = [
        {
            "index": index,
            "url": state.url if ctx.may_see(state.url) else HIDDEN,
            "active": state is ctx.tab.current,
        }
        for index, state in enumerate(ctx.tab.pages)
    ]
    lines = [f"{one['index']}\t{one['url']}" + ("\t(active)" if one["active"] else "") for one in pages]
    return VerbResult("\n".join(lines), pages)


@verb
async def switch_page(ctx: VerbContext, index: int) -> VerbResult:
    async for _ in polling(min(ctx.find_seconds, 2)):  # a popup may be on its way
        if index < len(ctx.tab.pages):
            state = ctx.tab.pages[index]
            if ctx.url_policy and (reason := ctx.url_policy.hides(state.url)):
                raise BrowserRefusal(reason)
            ctx.tab.current = state
            await state.page.bring_to_front()
            with suppress(LoadTimeout):
                await state.page.wait_for_load_state("domcontentloaded", timeout=max(ctx.load_seconds * 1000, 1))
            return done(f"Switched to page {index}: {state.url}", url=state.url)
    raise UserError(f"this tab has no page {index}. See them with: co browser list_pages")


@verb
async def close_page(ctx: VerbContext, index: int | None = None) -> VerbResult:
    tab = ctx.tab
    if index is not None and index >= len(tab.pages):
        raise UserError(f"this tab has no page {index}. See them with: co browser list_pages")
    state = ctx.state if index is None else tab.pages[index]
    if ctx.url_policy and (reason := ctx.url_policy.hides(state.url)):
        raise BrowserRefusal(reason)
    if tab.pages == [state]:
        await tab.open_page()  # a tab always has a page
    await tab.chromium.close_page(state.page)
    tab.leave_closed_page()
    return done(f"Closed the page at {state.url}", url=state.url)


async def _check_url(ctx: VerbContext, url: str) -> None:
    if ctx.url_policy and (reason := await ctx.tab.chromium.request_filter.objection(ctx.url_policy, url)):
        raise BrowserRefusal(reason)


async def _check_history(ctx: VerbContext, step: int, direction: str) -> None:
    history = await ctx.state.direct.send("Page.getNavigationHistory")
    position = history["currentIndex"] + step
    if not 0 <= position < len(history["entries"]):
        raise UserError(f"the history has no {direction} page. Load one with: co browser go_to URL")
    if ctx.url_policy and (reason := ctx.url_policy.hides(history["entries"][position]["url"])):
        raise BrowserRefusal(reason)


async def _load(ctx: VerbContext, navigate: Callable[..., Awaitable[Response | None]], *url: str) -> VerbResult:
    state = ctx.state
    what = url[0] if url else "the page"
    state.response = None
    try:
        await navigate(*url, wait_until="domcontentloaded", timeout=max(ctx.load_seconds * 1000, 1))
    except LoadTimeout:
        await state.stop_loading()
        raise UserError(f"timed out after {ctx.load_seconds:g} s loading {what}. Try a longer --timeout.") from None
    except Error as error:
        if not any(words in error.message for words in ("interrupted by another navigation", *_HTTP_ERRORS)):
            with suppress(TimeoutError):
                await asyncio.wait_for(state.settle(), 2)  # or the error page would interrupt the next load
            raise _load_failure(ctx, what, error) from None
    with suppress(TimeoutError):
        async with asyncio.timeout(ctx.load_seconds):
            await state.settle()  # a script may have redirected the page at once
    state.next_dialog = None
    ctx.tab.in_background(_load_script_soon(state))
    response = state.response
    if state.shows_error_page and not (response and response.status >= 400):
        raise UserError(f"{what} led to {state.url}, which did not load. Check the address, and try again.")
    if response:
        ctx.check_status(response)
    return done(f"Navigated to {state.url}", url=state.url, status=response.status if response else None)


async def _load_script_soon(state: PageState) -> None:
    """Load document.js ahead of the next command."""
    await asyncio.sleep(0.01)  # let the reply go first
    await state.main_document()


def _load_failure(ctx: VerbContext, what: str, error: Error) -> Exception:
    if "Download is starting" in error.message:
        return UserError(f"{what} is a download, not a page")
    code = re.search(r"net::\w+", error.message)
    if code and code[0] == "net::ERR_UNSAFE_REDIRECT" and ctx.url_policy:
        return BrowserRefusal(
            f"a remote caller may load only http and https pages, and {what} redirects to another kind",
        )
    proxy = ctx.tab.chromium.guest_proxy
    if code and "SOCKS" in code[0] and proxy and (failure := proxy.failures.get(canonical_host(host_of(ctx.tab.url)))):
        return failure
    return UserError(f"cannot load {what}: {code[0]}. Check the address, and try again.") if code else error


@verb
async def wait(ctx: VerbContext, seconds: float) -> VerbResult:
    await asyncio.sleep(seconds)
    return done(f"Waited {seconds:g} s")


async def _wait_until(ctx: VerbContext, holds: Callable[[], Awaitable[object]], what: str, gone: bool) -> VerbResult:
    async for _ in polling(ctx.load_seconds):
        if bool(await holds()) != gone:
            return done(f"{'Gone' if gone else 'Found'}: {what}")
        if ctx.tab.refusal:
            break
    raise UserError(
        f"timed out after {ctx.load_seconds:g} s waiting for {what}{' to go' if gone else ''}; the page is at "
        f"{ctx.state.url}. See what it shows with: co browser snapshot"
    )


@verb
async def wait_for_element(ctx: VerbContext, target: str, gone: bool = False) -> VerbResult:
    accept_part_at = time.monotonic() + min(ctx.load_seconds, FIND_SECONDS)

    async def is_shown() -> bool:
        found, is_partial = await targets.visible_matches(ctx, target, "read")
        return bool(found) and (gone or not is_partial or time.monotonic() >= accept_part_at)

    return await _wait_until(ctx, is_shown, f"element {quoted(target)}", gone)


@verb
async def wait_for_text(ctx: VerbContext, text: str, gone: bool = False) -> VerbResult:
    async def is_shown() -> bool:
        return " ".join(text.lower().split()) in " ".join((await page_text(ctx)).lower().split())

    return await _wait_until(ctx, is_shown, f"text {quoted(text)}", gone)


@verb
async def wait_for_url(ctx: VerbContext, glob: str, gone: bool = False) -> VerbResult:
    async def matches() -> bool:
        return fnmatchcase(ctx.state.url, re.sub(r"[?\[]", r"[\g<0>]", glob))  # in a URL, only * is a wildcard

    return await _wait_until(ctx, matches, f"URL {quoted(glob)}", gone)


@verb
async def wait_for_idle(ctx: VerbContext) -> VerbResult:
    started = asyncio.get_running_loop().time()
    async for _ in polling(ctx.load_seconds):
        if min(ctx.tab.log.quiet_seconds(), asyncio.get_running_loop().time() - started) >= _IDLE_SECONDS:
            return done("The network is idle")
    raise UserError(f"timed out after {ctx.load_seconds:g} s: requests go on. See: co browser network requests")


@verb
async def wait_for_manual_login(ctx: VerbContext, site: str = "the site") -> VerbResult:
    """Only checks that a person could sign in. The client, which has the terminal, waits."""
    if ctx.tab.chromium.headless:
        raise UserError("the browser is headless, so nobody can sign in by hand. Use `cookies load`, or a display.")
    if not ctx.at_terminal:
        raise UserError("wait_for_manual_login needs a terminal, to wait for Enter. Run it by itself in one.")
    await ctx.page.bring_to_front()
    return done(f"Sign in to {site} in the browser's window, then press Enter here.")
