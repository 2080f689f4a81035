"""Send input to an element once it is ready, or say what is in the way."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from playwright.async_api import ElementHandle, Error, Frame, Locator
from playwright.async_api import TimeoutError as ActionTimeout

from connectonion.browser.document import Document, Element, quoted
from connectonion.browser.verbs.context import VerbContext, polling
from connectonion.browser.verbs.targets import REF, Use, find
from connectonion.browser.verbs.values import is_same_value
from connectonion.core.errors import UserError
from connectonion.core.text import shortened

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
        number: '12.5', range: '12', color: '#ff8800',
    }[type];
    if (!example || (!text.trim() && !/range|color/.test(type))) return null;
    if (type === 'color') return /^#[0-9a-f]{6}$/i.test(text.trim()) ? null : example;
    const model = Object.assign(document.createElement('input'), { type: type === 'range' ? 'number' : type });
    return Object.assign(model, { value: text.trim() }).value ? null : example;
}"""


class _Outcome(NamedTuple):
    """What became of guarded input."""

    fate: str | None  # in the words of `startGuard` in pointer.js
    held: dict[str, str] | None = None  # as from `heldBy` in fields.js


async def act_on(ctx: VerbContext, target: str, index: int | None, action: Action, use: Use = "click") -> Element:
    """Find the target and act on it. If the page replaces the element meanwhile, it is looked for again."""
    async for left in polling(ctx.find_seconds):
        started = time.monotonic()
        element = await find(ctx, target, index, use, left)
        handle = await element.document.handle(element.number)
        if handle and await attempt(ctx, handle, str(element), action, left - (time.monotonic() - started)):
            return element
    raise UserError(f"the page keeps replacing {quoted(target)}. Try again after: co browser wait_for_idle")


async def act_on_match(ctx: VerbContext, match: Locator, label: str, action: Action) -> None:
    async for left in polling(ctx.find_seconds):
        for handle in await match.element_handles():
            if await attempt(ctx, handle, label, action, left):
                return
    raise UserError(f"the page keeps replacing {label}")


async def attempt(ctx: VerbContext, handle: ElementHandle, label: str, action: Action, seconds: float) -> bool:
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


def clicking(ctx: VerbContext, event: str = "click", **options: Any) -> Action:
    """`options` are those of Playwright's `click`, and `event` is the last that they cause in the page."""

    async def click_it(handle: ElementHandle, left: float) -> None:
        frame = await _frame_of(ctx, handle)
        document, spot = await ctx.state.ask(frame, "spotOnLabel", handle)
        position = None
        if spot and (label := await document.handle(spot["number"])):
            handle, position = label, spot["position"]
        async for seconds in polling(left / 1000):
            document, is_guarded = await ctx.state.ask(frame, "guardClick", handle, event)
            outcome = asyncio.create_task(_outcome(document))
            try:
                timeout = max(seconds, _LEAST_SECONDS) * 1000
                await handle.click(position=position, timeout=timeout, no_wait_after=True, **options)
            except Error:
                await _end_guard(document)
                raise
            if not is_guarded or (await _await_outcome(document, outcome)).fate != "missed":
                return
        raise UserError("the element was not clicked: it moves away whenever the mouse is over it")

    return click_it


async def click_at_once(ctx: VerbContext, target: str, index: int | None, event: str, **options: Any) -> Element | None:
    """`options` are those of `PageState.click`, and `event` is the last that they cause in the page."""
    state = ctx.state
    if state.mouse_is_down:  # Playwright may be in the middle of a drag
        return None
    clicked = await _act_at_once(
        ctx, target, lambda ready: state.click(**ready["point"], **options), "prepareClick", index, event
    )
    return clicked[0] if clicked else None


async def fill_at_once(
    ctx: VerbContext, target: str, index: int | None, text: str, allow_changed: bool
) -> Element | None:
    direct = ctx.state.direct
    filled = await _act_at_once(ctx, target, lambda _: direct.send("Input.insertText", text=text), "prepareFill", index)
    if filled is None:
        return None
    _check_value(ctx, text, filled[1].held, allow_changed)
    return filled[0]


async def _act_at_once(
    ctx: VerbContext, target: str, send: Callable[[Any], Awaitable[None]], prepare: str, *details: object
) -> tuple[Element, _Outcome] | None:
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
        result = await _await_outcome(document, outcome)
        state.input_is_handled = result.fate == "handled"
        return None if result.fate in ("missed", "unseen") else (Element.of(document, ready), result)


async def _outcome(document: Document) -> _Outcome:
    try:
        answer = json.loads(await document.call("outcome"))
    except Error:
        return _Outcome("arrived")  # the input took the page elsewhere
    return _Outcome(answer.get("fate"), answer.get("held"))


async def _await_outcome(document: Document, outcome: asyncio.Task[_Outcome]) -> _Outcome:
    """The outcome of input that has been sent. Raises if only part of a click reached its element."""
    if not outcome.done():
        await asyncio.wait([outcome], timeout=_ARRIVAL_SECONDS)
    if not outcome.done() or outcome.result().fate in ("missed", "slipped"):
        await _end_guard(document)
    if (await outcome).fate == "slipped":
        raise UserError(
            "the element was pressed, but then moved or was replaced, so the rest of the click was held back. "
            "See what the page did with `co browser snapshot` before you try again."
        )
    return outcome.result()


async def _end_guard(document: Document) -> None:
    with suppress(Error):
        await document.call("endGuard")


async def ask_about(ctx: VerbContext, handle: ElementHandle, question: str, *args: object) -> tuple[Document, Any]:
    """Ask the element's document one of the `answers` in document.js, which takes the element and then `args`."""
    return await ctx.state.ask(await _frame_of(ctx, handle), question, handle, *args)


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


def filling(ctx: VerbContext, text: str, allow_changed: bool) -> Action:
    async def fill_it(handle: ElementHandle, left: float) -> None:
        uncovered = wait_until_uncovered(ctx, handle, left)
        _, example, (document, field) = await asyncio.gather(
            uncovered, handle.evaluate(_FORMAT_WANTED, text), ask_about(ctx, handle, "field")
        )
        if example:
            raise UserError(f"the field was left as it was: it takes a value such as {example}")
        if field["type"] == "range":
            await handle.wait_for_element_state("enabled", timeout=left)
            await ctx.page.keyboard.press(await document.ask("stepShortOf", field["number"], text.strip()))
        else:
            await handle.focus()  # first, or a page that rewrites the value on focus would undo the selecting of it
            await handle.fill(text.lower() if field["type"] == "color" else text, timeout=left)
        await check_field(ctx, document, field["number"], text, allow_changed)

    return fill_it


async def check_field(ctx: VerbContext, document: Document, number: int, wanted: str, allow_changed: bool) -> None:
    with suppress(Error):  # the input took the page elsewhere
        _check_value(ctx, wanted, json.loads(await document.call("heldSoon", number)), allow_changed)


def _check_value(ctx: VerbContext, wanted: str, held: dict[str, str] | None, allow_changed: bool) -> None:
    """Raise if the page has left the field with another value. A password must be exact, and is never shown."""
    if held is None or held["value"] == wanted:
        return
    if held["type"] == "password":
        problem = "the page changed the password as it was typed"
    elif is_same_value(wanted, held["value"]):
        return
    else:
        problem = f"the page changed the text, and the field holds {quoted(shortened(held['value'], 200))}"
    if not allow_changed:
        raise UserError(f"{problem}. To accept that, add --allow-changed.")
    ctx.tab.note(problem)
