"""The verbs that point, fill and scroll."""

import asyncio
from typing import Any

from playwright.async_api import ElementHandle

from connectonion.browser.page import targets
from connectonion.browser.page.acting import Action, act_on, act_on_match, clicking, filling, uncovered
from connectonion.browser.page.document import Element, quoted
from connectonion.browser.page.turn import Outcome, Turn, done, polling, verb
from connectonion.core.errors import UserError

_OPTIONS = """element => {
    const options = (element.control ?? element).options;
    return options && [...options].map(option => [option.label, option.value, option.matches(':disabled')]);
}"""
_CARET_TO_END = """element => {
    element.focus();
    if (element.isContentEditable) getSelection().selectAllChildren(element), getSelection().collapseToEnd();
    else element.select?.(), getSelection().modify('move', 'forward', 'documentboundary');
}"""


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
    return await _on_target(turn, "Filled", target, index, filling(turn, text))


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
            await uncovered(turn, handle, left)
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
    await act_on_match(turn, match, label, filling(turn, text))
    return done(f"Filled {label}")


@verb
async def type_text_by_selector(turn: Turn, selector: str, text: str, index: int = 0) -> Outcome:
    async def append(handle: ElementHandle, left: float) -> None:
        await handle.wait_for_element_state("visible", timeout=left)
        await handle.wait_for_element_state("editable", timeout=left)
        await uncovered(turn, handle, left)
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
