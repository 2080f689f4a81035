"""The verbs that send input: the mouse, forms, the keyboard and files."""

import asyncio
import os
import re
from contextlib import suppress
from typing import Any

from playwright.async_api import ElementHandle, Error

from connectonion.browser.page import Element, quoted
from connectonion.browser.tab import file_name
from connectonion.browser.verbs import targets
from connectonion.browser.verbs.context import VerbContext, VerbResult, as_json, done, polling, stamp, verb
from connectonion.browser.verbs.reading import focused
from connectonion.browser.verbs.targets import Action, act_on, act_on_match, clicking, filling, uncovered
from connectonion.core.errors import UsageError, UserError

_OPTIONS = """element => {
    const options = (element.control ?? element).options;
    return options && [...options].map(option => [option.label, option.value, option.matches(':disabled')]);
}"""
_CARET_TO_END = """element => {
    element.focus();
    if (element.isContentEditable) getSelection().selectAllChildren(element), getSelection().collapseToEnd();
    else element.select?.(), getSelection().modify('move', 'forward', 'documentboundary');
}"""


async def _on_target(ctx: VerbContext, past: str, target: str, index: int | None, action: Action) -> VerbResult:
    element = await act_on(ctx, target, index, action)
    return done(f"{past} {element}", role=element.role, name=element.name, ref=element.ref)


@verb
async def click(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Clicked", target, index, clicking())


@verb
async def double_click(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Double-clicked", target, index, clicking(click_count=2))


@verb
async def right_click(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Right-clicked", target, index, clicking(button="right"))


@verb
async def hover(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Hovered over", target, index, lambda handle, left: handle.hover(timeout=left))


@verb
async def mouse_click(ctx: VerbContext, x: float, y: float) -> VerbResult:
    document, hit = await ctx.state.ask(ctx.page.main_frame, "at", x, y)
    if hit is None:
        raise UserError(f"({x:g}, {y:g}) is outside the viewport. Scroll, or use: co browser set_viewport W H")
    async with ctx.acting():
        await ctx.page.mouse.click(x, y)
    return done(f"Clicked {Element.of(document, hit)} at ({x:g}, {y:g})")


@verb
async def fill(ctx: VerbContext, target: str, text: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Filled", target, index, filling(ctx, text))


@verb
async def check_checkbox(ctx: VerbContext, target: str, checked: bool = True, index: int | None = None) -> VerbResult:
    past = "Checked" if checked else "Unchecked"
    return await _on_target(ctx, past, target, index, lambda box, left: box.set_checked(checked, timeout=left))


@verb
async def select_option(ctx: VerbContext, target: str, option: str, index: int | None = None) -> VerbResult:
    async def choose(handle: ElementHandle, left: float) -> None:
        if await handle.evaluate(_OPTIONS) is None:  # a list that the page draws itself
            await clicking()(handle, left)
            await act_on(ctx, f"{option} option", None, clicking())
        else:
            await uncovered(ctx, handle, left)
            await handle.select_option(index=await _option_index(handle, option, left), timeout=left)

    return await _on_target(ctx, f"Selected {quoted(option)} in", target, index, choose)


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
    ctx: VerbContext, times: int = 5, target: str | None = None, up: bool = False, index: int | None = None
) -> VerbResult:
    element = await targets.find(ctx, target, index) if target else None
    frame, number = (element.document.frame, element.number) if element else (ctx.page.main_frame, None)
    _, position = await ctx.state.ask(frame, "scroll", number, 0)
    for _ in range(times):
        before = position["y"]
        async for _ in polling(0.3):  # at its end, a page may be loading more
            _, position = await ctx.state.ask(frame, "scroll", number, -1 if up else 1)
            if position["y"] != before or up:
                break
        if position["y"] == before:
            break
        await asyncio.sleep(0.03)  # the page hears of each scroll with its next frame
    return done(f"Scrolled to {position['y']} of {position['max_y']} px", **position)


@verb
async def set_viewport(ctx: VerbContext, width: int, height: int) -> VerbResult:
    await ctx.page.set_viewport_size({"width": width, "height": height})
    return done(f"Viewport set to {width}x{height}", width=width, height=height)


@verb
async def click_element_by_selector(ctx: VerbContext, selector: str, **which: Any) -> VerbResult:
    match, label = await targets.select(ctx, selector, **which)
    await act_on_match(ctx, match, label, clicking())
    return done(f"Clicked {label}")


@verb
async def fill_text_by_selector(ctx: VerbContext, selector: str, text: str, index: int = 0) -> VerbResult:
    match, label = await targets.select(ctx, selector, index)
    await act_on_match(ctx, match, label, filling(ctx, text))
    return done(f"Filled {label}")


@verb
async def type_text_by_selector(ctx: VerbContext, selector: str, text: str, index: int = 0) -> VerbResult:
    async def append(handle: ElementHandle, left: float) -> None:
        await handle.wait_for_element_state("visible", timeout=left)
        await handle.wait_for_element_state("editable", timeout=left)
        await uncovered(ctx, handle, left)
        await handle.evaluate(_CARET_TO_END)
        await ctx.page.keyboard.type(text)

    match, label = await targets.select(ctx, selector, index)
    await act_on_match(ctx, match, label, append)
    return done(f"Typed text into {label}")


@verb
async def dialog_accept(ctx: VerbContext, text: str | None = None) -> VerbResult:
    ctx.tab.next_dialog = (True, text)
    return done("The next dialog will be accepted")


@verb
async def dialog_dismiss(ctx: VerbContext) -> VerbResult:
    ctx.tab.next_dialog = (False, None)
    return done("The next dialog will be dismissed")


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


@verb
async def keyboard_type(ctx: VerbContext, text: str) -> VerbResult:
    async with ctx.acting():
        await ctx.page.keyboard.type(text)
    return done("Typed 1 character" if len(text) == 1 else f"Typed {len(text)} characters")


@verb
async def keyboard_press(ctx: VerbContext, key: str, allow_non_editable: bool = False) -> VerbResult:
    *held, last = [_KEY_NAMES.get(part.lower(), part) for part in re.split(r"(?<=[^+])\+", key)]
    selects_all = last in ("a", "A", "KeyA") and any(name.startswith(("Control", "Meta")) for name in held)
    destroys = selects_all or last in ("Backspace", "Delete")
    if destroys and not allow_non_editable and not (await focused(ctx))["is_editable"]:
        raise UserError(f"{key} was not pressed: no field has the focus. Click one, or add --allow-non-editable.")
    page = ctx.page
    async with ctx.acting():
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
async def upload_file_by_selector(ctx: VerbContext, selector: str, file: str, **which: Any) -> VerbResult:
    path = ctx.existing_file(file)
    match, label = await targets.select(ctx, selector, **which)
    await act_on_match(ctx, match, label, lambda handle, left: handle.set_input_files(path, timeout=left))
    return as_json({"ok": True, "file": path, "selector": selector})


@verb
async def upload_file_after_click_by_selector(ctx: VerbContext, selector: str, file: str, **which: Any) -> VerbResult:
    async def click_and_choose(handle: ElementHandle, left: float) -> None:
        async with ctx.page.expect_file_chooser(timeout=0) as chooser:
            await clicking()(handle, left)
            async for _ in polling(left / 1000):
                if chooser.is_done():
                    break
            else:
                raise UserError(f"clicking {label} opened no file chooser. For an input, use upload_file_by_selector.")
        await (await chooser.value).set_files(path)

    path = ctx.existing_file(file)
    match, label = await targets.select(ctx, selector, **which)
    await act_on_match(ctx, match, label, click_and_choose)
    return as_json({"ok": True, "file": path, "selector": selector})


@verb
async def download(ctx: VerbContext, target: str, path: str | None = None, index: int | None = None) -> VerbResult:
    started = ctx.tab.awaited_download = asyncio.get_running_loop().create_future()
    try:
        element = await act_on(ctx, target, index, clicking())
        async for _ in polling(ctx.load_seconds):
            if started.done() or ctx.tab.refusal:
                break
    finally:
        ctx.tab.awaited_download = None
    if not started.done():
        raise UserError(f"clicking {element} started no download within {ctx.load_seconds:g} s")
    transfer = started.result()
    destination = ctx.destination(path, file_name(transfer))
    if os.path.exists(destination) and (path is None or destination != ctx.path(path)):  # a site replaces no file
        stem, suffix = os.path.splitext(destination)
        destination = f"{stem}-{stamp()}{suffix}"
    draft = f"{destination}.{stamp()}.part"
    try:
        await transfer.save_as(draft)
        os.replace(draft, destination)
    finally:
        with suppress(OSError):
            os.unlink(draft)
        with suppress(Error):
            await transfer.cancel()
            await transfer.delete()
    return VerbResult(destination, {"path": destination})
