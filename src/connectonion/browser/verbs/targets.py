"""Find the element that a TARGET or a SELECTOR names, and send it input once it is ready, or say why not."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, Literal

from playwright.async_api import ElementHandle, Error, FloatRect, Frame, Locator
from playwright.async_api import TimeoutError as ActionTimeout

from connectonion.browser.page import Element, quoted
from connectonion.browser.verbs.context import VerbContext, polling
from connectonion.core.errors import UsageError, UserError

_REF = re.compile(r"@?((?:f\d+)?e\d+)")
_LISTED = 10
_LETTER = r"[\w\u00c0-\u052f]"  # of the scripts that put spaces between words; JavaScript's \w is only ASCII
_NOUNS = {"fill": "field", "check": "checkbox"}

Use = Literal["read", "click", "fill", "select", "check", "upload"]  # words name only what suits the use
Action = Callable[[ElementHandle, float], Awaitable[object]]  # given the element, and the milliseconds left
# Does an action on an element that is ready now, or returns False. It spares the large script that Playwright loads
# into each document for its own actions, and the frames for which that watches an element.
Shortcut = Callable[[Element], Awaitable[bool]]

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


async def find(
    ctx: VerbContext, target: str, index: int | None = None, use: Use = "read", seconds: float | None = None
) -> Element:
    """Wait for the one element, or for the one at `index`.

    An action takes a match on part of a name only when the time is up, since the exact one may be about to appear.
    """
    if ref := _REF.fullmatch(target.strip()):
        element, _ = await _by_ref(ctx, ref[1])
        if element is None:
            raise UserError(f"@{ref[1]} is gone, or is not in this tab. For fresh refs run: co browser snapshot")
        return element
    found: list[Element] = []
    async for left in polling(ctx.find_seconds if seconds is None else seconds):
        found, is_partial = await visible_matches(ctx, target, use)
        if is_partial and use != "read" and left:
            continue
        if index is None and len(found) > 1:
            raise UserError(
                f"{len(found)} elements match {quoted(target)}, so nothing was done. "
                f"Name one by its ref, or add --index N (from 0):{await _listing(found)}"
            )
        if len(found) > (index or 0):
            if is_partial and use != "read":
                ctx.tab.note(f"nothing is named just {quoted(target)}. The whole name would be found with no wait.")
            return found[index or 0]
    if found:
        raise UserError(f"--index {index} is past the last match of {quoted(target)}:{await _listing(found)}")
    raise await no_match(ctx, target, use)


async def visible_matches(ctx: VerbContext, target: str, use: Use) -> tuple[list[Element], bool]:
    """The elements, in any frame, that the strictest way of matching finds, and whether it matched only a part."""
    if ref := _REF.fullmatch(target.strip()):
        element, visible = await _by_ref(ctx, ref[1])
        return [element] if element and visible else [], False
    answers = await ctx.state.ask_all("locate", target, use)
    if answers[0][1].get("invalid"):
        raise UsageError(f"{quoted(target.removeprefix('css='))} is not a CSS selector")
    first = min((answer["step"] for _, answer in answers if answer), default=None)
    best = [(document, answer) for document, answer in answers if answer and answer["step"] == first]
    found = [Element.of(document, described) for document, answer in best for described in answer["matches"]]
    return found, any(answer["partial"] for _, answer in best)


async def no_match(ctx: VerbContext, target: str, use: Use = "read") -> UserError:
    answers = await ctx.state.ask_all("controls")
    named = [Element.of(document, one) for document, controls in answers for one in controls[:1000] if one["name"]]
    wanted = target.lower()[:200]
    named.sort(key=lambda element: -SequenceMatcher(None, wanted, element.name.lower()).ratio())
    noun = _NOUNS.get(use, "element")
    nearest = "".join(f"\n  @{element.ref} {element}" for element in named[:5])
    return UserError(
        f"no visible {noun} matches {quoted(target)}. See what there is with: co browser snapshot -i"
        + (f"\nThe nearest names:{nearest}" if nearest else "")
    )


async def _by_ref(ctx: VerbContext, ref: str) -> tuple[Element | None, bool]:
    for document in ctx.state.documents:
        if ref in document.numbers:
            with suppress(Error):
                if described := await document.ask("describe", document.numbers[ref]):
                    return Element.of(document, described), described["visible"]
    return None, False


async def _listing(found: list[Element]) -> str:
    lines = []
    for element in found[:_LISTED]:
        nearby = await element.document.ask("nearby", element.number)
        lines.append(f"\n  @{element.ref} {element}" + (f" near {quoted(nearby)}" if nearby else ""))
    return "".join(lines) + (f"\n  and {len(found) - _LISTED} more" if len(found) > _LISTED else "")


def matching(frame: Frame, selector: str) -> Locator:
    return frame.locator(f"css={selector.removeprefix('css=')}")


def frames_like(ctx: VerbContext, url_part: str | None, name: str | None) -> list[Frame]:
    """Subframes come first, since the page's own URL often holds the same words."""
    main, *subframes = ctx.page.frames
    if not url_part and not name:
        return [main]
    return [frame for frame in (*subframes, main) if (url_part or "") in frame.url and name in (None, "", frame.name)]


def no_frame(ctx: VerbContext) -> UserError:
    frames = "".join(f"\n  name={quoted(frame.name)} {frame.url}" for frame in ctx.page.frames[:_LISTED])
    return UserError(f"no frame fits --frame-url-contains and --frame-name. The page has:{frames}")


async def select(
    ctx: VerbContext,
    selector: str,
    index: int = 0,
    text: str | None = None,
    frame_url_contains: str | None = None,
    frame_name: str | None = None,
) -> tuple[Locator, str]:
    """Wait for the match at `index`. Also gives `element 1/2 matching selector: SEL`."""
    count, frames = 0, []
    async for _ in polling(ctx.find_seconds):
        count, frames = 0, frames_like(ctx, frame_url_contains, frame_name)
        chosen = None
        for frame in frames:
            matches = await _with_text(frame, selector, text)
            here = await matches.count()
            if count <= index < count + here:
                chosen = matches.nth(index - count)
            count += here
        if chosen:
            return chosen, f"element {index + 1}/{count} matching selector: {selector}"
    if not frames:
        raise no_frame(ctx)
    if count:
        raise UserError(f"INDEX {index} is past the last of {count} (from 0) matching selector: {selector}")
    having = f" with the text {quoted(text)}" if text else ""
    raise UserError(f"no element{having} matches selector: {selector}\nSee what there is with: co browser snapshot")


async def _with_text(frame: Frame, selector: str, text: str | None) -> Locator:
    """The matches whose whole text it is, or else those that contain it as whole words."""
    matches = matching(frame, selector)
    if not text:
        return matches
    words = r"\s+".join(map(re.escape, text.split()))
    whole = matches.filter(has_text=re.compile(rf"^\s*{words}\s*$", re.I))
    if await whole.count():
        return whole
    part = re.compile(rf"(?<!{_LETTER}){words}(?!{_LETTER})", re.I)
    return matches.filter(has_text=part).or_(matches.filter(has=frame.get_by_text(part)))


async def act_on(
    ctx: VerbContext,
    target: str,
    index: int | None,
    action: Action,
    use: Use = "click",
    shortcut: Shortcut | None = None,
) -> Element:
    """Find the target and act on it. If the page replaces the element meanwhile, it is looked for again."""
    async for left in polling(ctx.find_seconds):
        started = time.monotonic()
        element = await find(ctx, target, index, use, left)
        if shortcut:
            async with ctx.acting():
                if await shortcut(element):
                    return element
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
    state = ctx.state
    async with ctx.acting():
        try:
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
        label = spot and await document.handle(spot["number"])
        await (label or handle).click(position=spot and spot["position"], timeout=left, no_wait_after=True, **options)

    return click_it


async def click_at_once(ctx: VerbContext, element: Element, **options: Any) -> bool:
    """The page's guard (see pointer.js) stops a click that would land elsewhere. It cannot see into frames."""
    document = element.document
    point = await _ask_if_there(element, "aim") if len(ctx.page.frames) == 1 else None
    if point is None:
        return False
    landed = asyncio.create_task(document.click_landed())
    await ctx.page.mouse.click(point["x"], point["y"], **options)
    await asyncio.wait([landed], timeout=0.5)
    if not landed.done():  # Chromium drops input until a page's first paint
        await document.ask("describe", None)
    return await landed


async def fill_at_once(ctx: VerbContext, element: Element, text: str) -> bool:
    if not text or not await _ask_if_there(element, "selectForTyping"):
        return False
    await ctx.page.keyboard.insert_text(text)
    return True


async def _ask_if_there(element: Element, question: str) -> Any:
    with suppress(Error):
        return await element.document.ask(question, element.number)
    return None


async def _frame_of(ctx: VerbContext, handle: ElementHandle) -> Frame:
    return (await handle.owner_frame() if len(ctx.page.frames) > 1 else None) or ctx.page.main_frame


async def handle_of(ctx: VerbContext, target: str, index: int | None = None, use: Use = "read") -> ElementHandle:
    element = await find(ctx, target, index, use)
    if handle := await element.document.handle(element.number):
        return handle
    raise await no_match(ctx, target)


async def box_of(handle: ElementHandle) -> FloatRect:
    if box := await handle.bounding_box():
        return box
    raise UserError("the element is not drawn, so it has no box. See what is with: co browser snapshot")


async def uncovered(ctx: VerbContext, handle: ElementHandle, left: float) -> None:
    frame = await _frame_of(ctx, handle)
    async for _ in polling(left / 1000):
        _, cover = await ctx.state.ask(frame, "cover", handle)
        if cover is None:
            return
    raise UserError(f"timed out waiting for the element: {_covered_by(cover)}")


def filling(ctx: VerbContext, text: str) -> Action:
    async def fill_it(handle: ElementHandle, left: float) -> None:
        _, example = await asyncio.gather(uncovered(ctx, handle, left), handle.evaluate(_FORMAT_WANTED, text))
        if example:
            raise UserError(f"the field was left as it was: it takes a value such as {example}")
        await handle.fill(text, timeout=left)

    return fill_it
