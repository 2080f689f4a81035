"""Send input to an element once it is ready, or name what is in the way."""

import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from playwright.async_api import ElementHandle, Error, Locator
from playwright.async_api import TimeoutError as ActionTimeout

from connectonion.browser.page import targets
from connectonion.browser.page.document import Element, quoted
from connectonion.browser.page.turn import Turn, polling
from connectonion.core.errors import UserError

Action = Callable[[ElementHandle, float], Awaitable[object]]  # given the element, and the milliseconds left

_LEAST_SECONDS = 1  # to see that an element is still takes a few frames, however short the timeout
_OBSTACLES = {
    "element is not enabled": "it is disabled",
    "element is not editable": "it is read-only",
    "element is not visible": "it is not visible",
    "element is not stable": "it keeps moving",
    "element is outside of the viewport": "it is outside the viewport",
}
# Such a field drops a value that it cannot read, and Playwright's `fill` does not say so.
_FORMAT_WANTED = """(element, text) => {
    const { type } = element.control ?? element;
    const example = {
        date: '2030-12-31', 'datetime-local': '2030-12-31T23:59', month: '2030-12', week: '2030-W52', time: '23:59',
        number: '12.5',
    }[type];
    if (!example || !text.trim()) return null;
    return Object.assign(document.createElement('input'), { type, value: text.trim() }).value ? null : example;
}"""


async def act_on(turn: Turn, target: str, index: int | None, action: Action) -> Element:
    """A page that draws itself anew replaces the element, so it is looked for again until the time is up."""
    async for left in polling(turn.find_seconds):
        started = time.monotonic()
        element = await targets.find(turn, target, index, left)
        handle = await element.document.handle(element.number)
        if handle and await _attempt(turn, handle, str(element), action, left - (time.monotonic() - started)):
            return element
    raise UserError(f"the page keeps replacing {quoted(target)}. Try again after: co browser wait_for_idle")


async def act_on_match(turn: Turn, match: Locator, label: str, action: Action) -> None:
    async for left in polling(turn.find_seconds):
        for handle in await match.element_handles():
            if await _attempt(turn, handle, label, action, left):
                return
    raise UserError(f"the page keeps replacing {label}")


async def _attempt(turn: Turn, handle: ElementHandle, label: str, action: Action, seconds: float) -> bool:
    window = turn.window
    async with turn.acting():
        try:
            await action(handle, max(seconds, _LEAST_SECONDS) * 1000)
        except ActionTimeout as error:
            raise UserError(f"timed out waiting for {label}: {_obstacle(error.message)}") from None
        except Error as error:
            if "not attached" in error.message:
                return False
            if "Element is not an <input>" in error.message:
                raise UserError(f"{label} is not a field. See the fields with: co browser snapshot -i") from None
            if not window.page.is_closed():  # else the input worked, and closed its popup
                raise
        finally:
            turn.tab.start_chore(_dispose(handle))
    return True


async def _dispose(handle: ElementHandle) -> None:
    with suppress(Error):
        await handle.dispose()


def _obstacle(call_log: str) -> str:
    """Only known lines are taken from Playwright's log, which also holds the typed text."""
    for line in reversed(call_log.splitlines()):
        if cover := re.search(r"- (<.*?)(?: from <.*)? intercepts pointer events$", line):
            return _covered_by(re.sub(r' value="[^"]*"', "", cover[1]))
        for words, obstacle in _OBSTACLES.items():
            if line.endswith(words):
                return obstacle
    return "the page did not respond"


def _covered_by(cover: str) -> str:
    return f"it is covered by {cover}. Close that first; `co browser snapshot -i` shows how."


def clicking(**options: Any) -> Action:
    return lambda handle, left: handle.click(timeout=left, no_wait_after=True, **options)


async def uncovered(turn: Turn, handle: ElementHandle, left: float) -> None:
    frame = await handle.owner_frame() or turn.page.main_frame
    async for _ in polling(left / 1000):
        _, cover = await turn.window.ask(frame, "cover", handle)
        if cover is None:
            return
    raise UserError(f"timed out waiting for the field: {_covered_by(cover)}")


def filling(turn: Turn, text: str) -> Action:
    async def fill_it(handle: ElementHandle, left: float) -> None:
        await uncovered(turn, handle, left)
        if example := await handle.evaluate(_FORMAT_WANTED, text):
            raise UserError(f"the field was left as it was: it takes a value such as {example}")
        await handle.fill(text, timeout=left)

    return fill_it
