"""Send input to an element once it is ready, or say what is in the way."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from playwright.async_api import ElementHandle, Error, Frame, Locator
from playwright.async_api import TimeoutError as ActionTimeout

from connectonion.browser.document import Document, Element, quoted
from connectonion.browser.verbs.context import VerbContext, polling
from connectonion.browser.verbs.targets import REF, Use, find
from connectonion.core.errors import UserError

Action = Callable[[ElementHandle, float], Awaitable[object]]  # given the element, and the milliseconds left

_ARRIVAL_SECONDS = 0.5  # Chromium drops input until a page's first paint, and does not say so
_LEAST_SECONDS = 1  # to see that an element is still takes a few frames, however short the timeout
_OBSTACLES = {
    "element is not enabled": "it is disabled",
    "element is not editable": "it is read-only",
    "element is not visible": "it is not visible",
    "element is not stable": "it keeps moving",
    "element is outside of the viewport": "it is outside the viewport",
}
# An example of what a date or number field takes, if it would drop this text. Playwright's `fill` would not say so.
_FORMAT_WANTED = """(element, text) => {
    const { type } = element.control ?? element;
    const example = {
        date: '2030-12-31', 'datetime-local': '2030-12-31T23:59', month: '2030-12', week: '2030-W52', time: '23:59',
        number: '12.5',
    }[type];
    if (!example || !text.trim()) return null;
    return Object.assign(document.createElement('input'), { type, value: text.trim() }).value ? null : example;
}"""


async def act_on(ctx: VerbContext, target: str, index: int | None, action: Action, use: Use = "click") -> Element:
    """Find the target and act on it. If the page replaces the element meanwhile, it is looked for again."""
    async for left in polling(ctx.find_seconds):
        started = time.monotonic()
        element = await find(ctx, target, index, use, left)
        handle = await element.document.handle(element.number)
        if handle and await _attempt(ctx, handle, str(element), action, left - (time.monotonic() - started)):
            return element
    raise UserError(f"the page keeps replacing {quoted(target)}. Try again after: co browser wait_for_idle")


async def act_on_match(ctx: VerbContext, match: Locator, label: str, action: Action) -> None:
    async for left in polling(ctx.find_seconds):
        for handle in await match.element_handles():
            if await _attempt(ctx, handle, label, action, left):
                return
    raise UserError(f"the page keeps replacing {label}")


async def _attempt(ctx: VerbContext, handle: ElementHandle, label: str, action: Action, seconds: float) -> bool:
    """Run the action. False if the element left the page first."""
    state = ctx.state
    async with ctx.acting():
        try:
            await state.mouse()
            await action(handle, max(seconds, _LEAST_SECONDS) * 1000)
        except ActionTimeout as error:
            raise UserError(f"timed out waiting for {label}: {_obstacle(error.message)}") from None
        except Error as error:
            if "not attached" in error.message:
                return False
            if "Element is not an <input>" in error.message:
                raise UserError(f"{label} is not a field. See the fields with: co browser snapshot -i") from None
            if not state.page.is_closed():  # else the input worked, and closed its popup
                raise
        finally:
            ctx.tab.in_background(_dispose(handle))
    return True


async def _dispose(handle: ElementHandle) -> None:
    with suppress(Error):
        await handle.dispose()


def _obstacle(call_log: str) -> str:
    """Why an action timed out, from known lines of Playwright's log only: the rest can hold typed text."""
    for line in reversed(call_log.splitlines()):
        if cover := re.search(r"- (<.*?)(?: from <.*)? intercepts pointer events$", line):
            return _covered_by(re.sub(r' value="[^"]*"', "", cover[1]))
        for words, obstacle in _OBSTACLES.items():
            if line.endswith(words):
                return obstacle
    return "the page did not respond"


def _covered_by(cover: str) -> str:
    return f"it is covered by {cover}. Close that first; `co browser snapshot -i` shows how."


def clicking(ctx: VerbContext, **options: Any) -> Action:
    """`options` are those of Playwright's `click`."""

    async def click_it(handle: ElementHandle, left: float) -> None:
        document, spot = await ctx.state.ask(await _frame_of(ctx, handle), "spotOnLabel", handle)
        position = None
        if spot and (label := await document.handle(spot["number"])):
            handle, position = label, spot["position"]
        await handle.click(position=position, timeout=left, no_wait_after=True, **options)

    return click_it


async def click_at_once(ctx: VerbContext, target: str, index: int | None, event: str, **options: Any) -> Element | None:
    """`options` are those of `PageState.click`, and `event` is the last that they cause in the page."""
    state = ctx.state
    if state.mouse_is_down:  # Playwright may be in the middle of a drag
        return None
    return await _act_at_once(
        ctx, target, lambda ready: state.click(**ready["point"], **options), "prepareClick", index, event
    )


async def fill_at_once(ctx: VerbContext, target: str, index: int | None, text: str) -> Element | None:
    direct = ctx.state.direct
    return await _act_at_once(ctx, target, lambda _: direct.send("Input.insertText", text=text), "prepareFill", index)


async def _act_at_once(
    ctx: VerbContext, target: str, send: Callable[[Any], Awaitable[None]], prepare: str, *details: object
) -> Element | None:
    """Send input to the target if it is ready right now. None means that the page got no input, so `act_on` may try.

    `prepare` names one of the `answers` in document.js, which takes `details`, and whose answer `send` is given.
    This takes two round trips. Playwright's actions first load a large script, and watch the element for some frames.
    A guard in the page (see pointer.js) swallows input that would reach another element. It cannot see into frames.
    """
    state = ctx.state
    document = await state.main_document()
    if document is None or len(state.page.frames) > 1:
        return None
    ref = REF.fullmatch(target.strip())
    wanted = document.numbers.get(ref[1]) if ref else target
    if wanted is None:
        return None
    async with ctx.acting():
        # Both calls go out now, in this order, so that the second delays no input.
        preparing = asyncio.create_task(document.ask(prepare, wanted, *details))
        outcome = asyncio.create_task(_outcome(document))
        try:
            ready = await preparing
        except Error:  # another document has taken its place
            return None
        if ready is None:
            return None
        try:
            await send(ready)
        except Error:
            if not state.page.is_closed():  # else the input worked, and closed its popup
                raise
        if not outcome.done():
            await asyncio.wait([outcome], timeout=_ARRIVAL_SECONDS)
        if not outcome.done():
            with suppress(Error):
                await document.call("endGuard")
        fate = await outcome
        state.input_is_handled = fate == "handled"
        return None if fate == "missed" else Element.of(document, ready)


async def _outcome(document: Document) -> str:
    """What became of the guarded input, in the words of `startGuard` in pointer.js."""
    try:
        return str(await document.call("outcome"))
    except Error:
        return "arrived"  # the input took the page elsewhere


async def _frame_of(ctx: VerbContext, handle: ElementHandle) -> Frame:
    return (await handle.owner_frame() if len(ctx.page.frames) > 1 else None) or ctx.page.main_frame


async def wait_until_uncovered(ctx: VerbContext, handle: ElementHandle, left: float) -> None:
    """`left` is in milliseconds, as it is for an `Action`."""
    frame = await _frame_of(ctx, handle)
    async for _ in polling(left / 1000):
        _, cover = await ctx.state.ask(frame, "cover", handle)
        if cover is None:
            return
    raise UserError(f"timed out waiting for the element: {_covered_by(cover)}")


def filling(ctx: VerbContext, text: str) -> Action:
    async def fill_it(handle: ElementHandle, left: float) -> None:
        uncovered = wait_until_uncovered(ctx, handle, left)
        _, example = await asyncio.gather(uncovered, handle.evaluate(_FORMAT_WANTED, text))
        if example:
            raise UserError(f"the field was left as it was: it takes a value such as {example}")
        await handle.focus()  # first, or a page that rewrites the value on focus would undo Playwright's selecting it
        await handle.fill(text, timeout=left)

    return fill_it
