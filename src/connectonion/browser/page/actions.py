"""The verbs that send input."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from playwright.async_api import ElementHandle, Error, Locator
from playwright.async_api import TimeoutError as ActionTimeout

from connectonion.browser.page import targets
from connectonion.browser.page.document import Element, quoted
from connectonion.browser.page.reading import focused
from connectonion.browser.page.turn import Outcome, Turn, done, polling, verb
from connectonion.errors import UsageError, UserError

Action = Callable[[ElementHandle, float], Awaitable[object]]  # given the element, and the milliseconds left

_LEAST_SECONDS = 1  # to see that an element is still takes a few frames, however short the timeout
_OBSTACLES = {
    "element is not enabled": "it is disabled",
    "element is not editable": "it is read-only",
    "element is not visible": "it is not visible",
    "element is not stable": "it keeps moving",
    "element is outside of the viewport": "it is outside the viewport",
}
_MODIFIERS = ("Control", "Meta", "Alt", "Shift")
_KEY_NAMES = {
    **{name.lower(): name for name in (*_MODIFIERS, "Enter", "Tab", "Escape", "Backspace", "Delete", "Space", "End")},
    **{name.lower(): name for name in ("Home", "PageUp", "PageDown", "ControlOrMeta")},
    **{prefix + way.lower(): f"Arrow{way}" for way in ("Up", "Down", "Left", "Right") for prefix in ("", "arrow")},
    "ctrl": "Control",
    "cmd": "Meta",
    "esc": "Escape",
    "return": "Enter",
    "del": "Delete",
}
_OPTIONS = """element => {
    const options = (element.control ?? element).options;
    return options && [...options].map(option => [option.label, option.value, option.matches(':disabled')]);
}"""
_CARET_TO_END = """element => {
    element.focus();
    if (element.isContentEditable) getSelection().selectAllChildren(element), getSelection().collapseToEnd();
    else element.select?.(), getSelection().modify('move', 'forward', 'documentboundary');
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


async def _uncovered(turn: Turn, handle: ElementHandle, left: float) -> None:
    frame = await handle.owner_frame() or turn.page.main_frame
    async for _ in polling(left / 1000):
        _, cover = await turn.window.ask(frame, "cover", handle)
        if cover is None:
            return
    raise UserError(f"timed out waiting for the field: {_covered_by(cover)}")


def _filling(turn: Turn, text: str) -> Action:
    async def fill_it(handle: ElementHandle, left: float) -> None:
        await _uncovered(turn, handle, left)
        await handle.fill(text, timeout=left)

    return fill_it


async def _on_target(turn: Turn, past: str, target: str, index: int | None, action: Action) -> Outcome:
    element = await act_on(turn, target, index, action)
    return done(f"{past} {element}", role=element.role, name=element.name, ref=element.ref)


@verb
async def click(turn: Turn, target: str, index: int | None = None) -> Outcome:
    return await _on_target(turn, "Clicked", target, index, clicking())


@verb
async def double_click(turn: Turn, target: str, index: int | None = None) -> Outcome:
    return await _on_target(turn, "Double-clicked", target, index, clicking(click_count=2))


@verb
async def right_click(turn: Turn, target: str, index: int | None = None) -> Outcome:
    return await _on_target(turn, "Right-clicked", target, index, clicking(button="right"))


@verb
async def hover(turn: Turn, target: str, index: int | None = None) -> Outcome:
    return await _on_target(turn, "Hovered over", target, index, lambda handle, left: handle.hover(timeout=left))


@verb
async def mouse_click(turn: Turn, x: float, y: float) -> Outcome:
    document, hit = await turn.window.ask(turn.page.main_frame, "at", x, y)
    if hit is None:
        raise UserError(f"({x:g}, {y:g}) is outside the viewport. Scroll, or use: co browser set_viewport W H")
    async with turn.acting():
        await turn.page.mouse.click(x, y)
    return done(f"Clicked {Element.of(document, hit)} at ({x:g}, {y:g})")


@verb
async def fill(turn: Turn, target: str, text: str, index: int | None = None) -> Outcome:
    return await _on_target(turn, "Filled", target, index, _filling(turn, text))


@verb
async def check_checkbox(turn: Turn, target: str, checked: bool = True, index: int | None = None) -> Outcome:
    past = "Checked" if checked else "Unchecked"
    return await _on_target(turn, past, target, index, lambda box, left: box.set_checked(checked, timeout=left))


@verb
async def select_option(turn: Turn, target: str, option: str, index: int | None = None) -> Outcome:
    async def choose(handle: ElementHandle, left: float) -> None:
        if await handle.evaluate(_OPTIONS) is None:  # a list that the page draws itself
            await clicking()(handle, left)
            await act_on(turn, f"{option} option", None, clicking())
        else:
            await _uncovered(turn, handle, left)
            await handle.select_option(index=await _option_index(handle, option, left), timeout=left)

    return await _on_target(turn, f"Selected {quoted(option)} in", target, index, choose)


async def _option_index(select: ElementHandle, wanted: str, left: float) -> int:
    async for _ in polling(left / 1000):
        options = await select.evaluate(_OPTIONS)
        exact = [i for i, (label, value, _) in enumerate(options) if wanted in (label, value)]
        loose = [i for i, (label, _, _) in enumerate(options) if label.lower().split() == wanted.lower().split()]
        for position in exact + loose:
            if options[position][2]:
                raise UserError(f"the option {quoted(wanted)} is disabled")
            return position
    raise UserError(f"no option is {quoted(wanted)}. There are: {', '.join(quoted(one[0]) for one in options[:30])}")


@verb
async def keyboard_type(turn: Turn, text: str) -> Outcome:
    async with turn.acting():
        await turn.page.keyboard.type(text)
    return done(f"Typed {len(text)} character{'s' * (len(text) != 1)}")


@verb
async def keyboard_press(turn: Turn, key: str, allow_non_editable: bool = False) -> Outcome:
    *held, last = [_KEY_NAMES.get(part.lower(), part) for part in re.split(r"(?<=[^+])\+", key)]
    selects_all = last in ("a", "A", "KeyA") and any(name.startswith(("Control", "Meta")) for name in held)
    destroys = selects_all or last in ("Backspace", "Delete")
    if destroys and not allow_non_editable and not (await focused(turn))["is_editable"]:
        raise UserError(f"{key} was not pressed: no field has the focus. Click one, or add --allow-non-editable.")
    page = turn.page
    async with turn.acting():
        try:
            await page.keyboard.press("+".join([*held, last]))
        except Error as error:
            if "Unknown key" not in error.message:
                raise
            for name in _MODIFIERS:
                await page.keyboard.up(name)
            raise UsageError(f"{quoted(key)} is not a key such as Enter, ArrowDown or Control+a") from None
    return done(f"Pressed {key}" if held or len(last) > 1 else "Pressed a key")


@verb
async def scroll(
    turn: Turn, times: int = 5, target: str | None = None, up: bool = False, index: int | None = None
) -> Outcome:
    element = await targets.find(turn, target, index) if target else None
    frame, number = (element.document.frame, element.number) if element else (turn.page.main_frame, None)
    _, position = await turn.window.ask(frame, "scroll", number, 0)
    for _ in range(times):
        before = position["y"]
        async for _ in polling(0.3):  # at its end, a page may be loading more
            _, position = await turn.window.ask(frame, "scroll", number, -1 if up else 1)
            if position["y"] != before or up:
                break
        if position["y"] == before:
            break
        await asyncio.sleep(0.03)  # the page hears of each scroll with its next frame
    return done(f"Scrolled to {position['y']} of {position['max_y']} px", **position)


@verb
async def set_viewport(turn: Turn, width: int, height: int) -> Outcome:
    await turn.page.set_viewport_size({"width": width, "height": height})
    return done(f"Viewport set to {width}x{height}", width=width, height=height)


@verb
async def click_element_by_selector(turn: Turn, selector: str, **which: Any) -> Outcome:
    match, label = await targets.select(turn, selector, **which)
    await act_on_match(turn, match, label, clicking())
    return done(f"Clicked {label}")


@verb
async def fill_text_by_selector(turn: Turn, selector: str, text: str, index: int = 0) -> Outcome:
    match, label = await targets.select(turn, selector, index)
    await act_on_match(turn, match, label, _filling(turn, text))
    return done(f"Filled {label}")


@verb
async def type_text_by_selector(turn: Turn, selector: str, text: str, index: int = 0) -> Outcome:
    async def append(handle: ElementHandle, left: float) -> None:
        await handle.wait_for_element_state("visible", timeout=left)
        await handle.wait_for_element_state("editable", timeout=left)
        await _uncovered(turn, handle, left)
        await handle.evaluate(_CARET_TO_END)
        await turn.page.keyboard.type(text)

    match, label = await targets.select(turn, selector, index)
    await act_on_match(turn, match, label, append)
    return done(f"Typed text into {label}")


@verb
async def dialog_accept(turn: Turn, text: str | None = None) -> Outcome:
    turn.tab.next_dialog = (True, text)
    return done("The next dialog will be accepted")


@verb
async def dialog_dismiss(turn: Turn) -> Outcome:
    turn.tab.next_dialog = (False, None)
    return done("The next dialog will be dismissed")
