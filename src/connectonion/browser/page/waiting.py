"""The verbs that wait."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase

from connectonion.browser.page import targets
from connectonion.browser.page.document import quoted
from connectonion.browser.page.reading import page_text
from connectonion.browser.page.turn import Outcome, Turn, done, polling, verb
from connectonion.core.errors import UserError

_IDLE_SECONDS = 0.5


@verb
async def wait(turn: Turn, seconds: float) -> Outcome:
    await asyncio.sleep(seconds)
    return done(f"Waited {seconds:g} s")


async def _wait_until(turn: Turn, holds: Callable[[], Awaitable[object]], what: str, gone: bool) -> Outcome:
    async for _ in polling(turn.load_seconds):
        if bool(await holds()) != gone:
            return done(f"{'Gone' if gone else 'Found'}: {what}")
        if turn.tab.refusal:
            break
    raise UserError(
        f"timed out after {turn.load_seconds:g} s waiting for {what}{' to go' * gone}; the page is at "
        f"{turn.window.url}. See what it shows with: co browser snapshot"
    )


@verb
async def wait_for_element(turn: Turn, target: str, gone: bool = False) -> Outcome:
    return await _wait_until(turn, lambda: targets.visible_matches(turn, target), f"element {quoted(target)}", gone)


@verb
async def wait_for_text(turn: Turn, text: str, gone: bool = False) -> Outcome:
    async def is_shown() -> bool:
        return " ".join(text.lower().split()) in " ".join((await page_text(turn)).lower().split())

    return await _wait_until(turn, is_shown, f"text {quoted(text)}", gone)


@verb
async def wait_for_url(turn: Turn, glob: str, gone: bool = False) -> Outcome:
    async def matches() -> bool:
        return fnmatchcase(turn.window.url, re.sub(r"[?\[]", r"[\g<0>]", glob))  # in a URL, only * is a wildcard

    return await _wait_until(turn, matches, f"URL {quoted(glob)}", gone)


@verb
async def wait_for_idle(turn: Turn) -> Outcome:
    started = asyncio.get_running_loop().time()
    async for _ in polling(turn.load_seconds):
        if min(turn.tab.journal.quiet_seconds(), asyncio.get_running_loop().time() - started) >= _IDLE_SECONDS:
            return done("The network is idle")
    raise UserError(f"timed out after {turn.load_seconds:g} s: requests go on. See: co browser network requests")


@verb
async def wait_for_manual_login(turn: Turn, site: str = "the site") -> Outcome:
    """Only checks that a person could sign in. The client, which has the terminal, waits."""
    if turn.tab.chromium.headless:
        raise UserError("the browser is headless, so nobody can sign in by hand. Use `cookies load`, or a display.")
    if not turn.at_terminal:
        raise UserError("wait_for_manual_login needs a terminal, to wait for Enter. Run it by itself in one.")
    await turn.page.bring_to_front()
    return done(f"Sign in to {site} in the browser's window, then press Enter here.")
