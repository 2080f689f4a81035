"""The verbs that send input: the mouse, forms, the keyboard and files."""

import asyncio
import mimetypes
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from math import copysign
from typing import Any

from playwright.async_api import Download, ElementHandle, Error, FilePayload

from connectonion.browser.document import Element, quoted
from connectonion.browser.page import Button
from connectonion.browser.tab import file_name
from connectonion.browser.verbs import inputs, targets
from connectonion.browser.verbs.context import VerbContext, VerbResult, as_json, done, polling, stamp, verb
from connectonion.browser.verbs.inputs import Action, act_on, act_on_match, clicking, filling
from connectonion.browser.verbs.reading import focused
from connectonion.browser.verbs.targets import Use
from connectonion.browser_grammar.parser import MODIFIERS
from connectonion.core.errors import UsageError, UserError

_OPTIONS = """element => {
    const options = (element.control ?? element).options;
    return options && [...options].map(option => [option.label, option.value, option.matches(':disabled')]);
}"""
_CHOSEN_INSTEAD = """(element, wanted) => {
    const chosen = [...(element.control ?? element).selectedOptions];
    const isKept = chosen.length === wanted.length && chosen.every(option => wanted.includes(option.index));
    return isKept || !element.isConnected ? null : chosen.map(option => option.label).join(', ');
}"""
_IS_OUT_OF_VIEW = """element => {
    const { left, top, right, bottom } = element.getBoundingClientRect();
    return left < 0 || top < 0 || right > innerWidth || bottom > innerHeight;
}"""
_DRAG_STEPS = 8  # pages that follow the mouse ignore a drag that arrives in one jump
_MORE_ROWS_SECONDS = 2
_PRINTED_BYTES = 256 << 20
_Point = tuple[float, float]
_CARET_TO_END = """element => {
    element.focus();
    if (element.isContentEditable) getSelection().selectAllChildren(element), getSelection().collapseToEnd();
    else element.select?.(), getSelection().modify('move', 'forward', 'documentboundary');
}"""
_KEY_NAMES = {
    **MODIFIERS,
    **{name.lower(): name for name in ("Enter", "Tab", "Escape", "Backspace", "Delete", "Space", "End")},
    **{name.lower(): name for name in ("Home", "PageUp", "PageDown")},
    **{prefix + way.lower(): f"Arrow{way}" for way in ("Up", "Down", "Left", "Right") for prefix in ("", "arrow")},
    "esc": "Escape",
    "return": "Enter",
    "del": "Delete",
}


async def _on_target(
    ctx: VerbContext, past: str, target: str, index: int | None, action: Action, use: Use = "click"
) -> VerbResult:
    return _acted_on(past, await act_on(ctx, target, index, action, use))


def _acted_on(past: str, element: Element) -> VerbResult:
    """`past` says what was done, as in "Clicked"."""
    return done(f"{past} {element}", role=element.role, name=element.name, ref=element.ref)


@verb
async def click(ctx: VerbContext, target: str, modifier: Sequence[str] = (), index: int | None = None) -> VerbResult:
    return await _click(ctx, "Clicked", "click", target, index, modifier)


@verb
async def double_click(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _click(ctx, "Double-clicked", "dblclick", target, index, click_count=2)


@verb
async def right_click(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _click(ctx, "Right-clicked", "auxclick", target, index, button="right")


async def _click(
    ctx: VerbContext, past: str, event: str, target: str, index: int | None, keys: Sequence[str] = (), **options: Any
) -> VerbResult:
    if not keys and (element := await inputs.click_at_once(ctx, target, index, event, **options)):
        return _acted_on(past, element)
    return await _on_target(ctx, past, target, index, clicking(ctx, event, modifiers=list(keys) or None, **options))


@verb
async def hover(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    return await _on_target(ctx, "Hovered over", target, index, lambda handle, left: handle.hover(timeout=left))


@verb
async def mouse_click(ctx: VerbContext, x: float, y: float) -> VerbResult:
    element = await _element_at(ctx, x, y)
    async with ctx.acting():
        await (await ctx.state.mouse()).click(x, y)
    return done(f"Clicked {element} at ({x:g}, {y:g})")


@verb
async def mouse_move(ctx: VerbContext, x: float, y: float) -> VerbResult:
    element = await _element_at(ctx, x, y)
    await (await ctx.state.mouse()).move(x, y, steps=_DRAG_STEPS if ctx.state.mouse_is_down else 1)
    return done(f"Moved the mouse to ({x:g}, {y:g}), over {element}")


@verb
async def mouse_down(ctx: VerbContext, button: Button = "left") -> VerbResult:
    ctx.state.mouse_is_down = True
    async with ctx.acting():
        await (await ctx.state.mouse()).down(button=button)
    return done(f"Pressed the {button} button")


@verb
async def mouse_up(ctx: VerbContext, button: Button = "left") -> VerbResult:
    ctx.state.mouse_is_down = False
    async with ctx.acting():
        await (await ctx.state.mouse()).up(button=button)
    return done(f"Released the {button} button")


@verb
async def drag(ctx: VerbContext, **ends: str) -> VerbResult:
    """Playwright turns these mouse events into native drag events where the page uses those."""
    mouse, milliseconds = await ctx.state.mouse(), max(ctx.find_seconds, 1) * 1000
    destination = await _as_point(ctx, ends["to"]) or await targets.handle_of(ctx, ends["to"], use="click")
    if isinstance(destination, ElementHandle):
        await inputs.wait_until_uncovered(ctx, destination, milliseconds)
    start = await _as_point(ctx, ends["from"]) or await _hover_over(ctx, ends["from"])
    async with ctx.acting():
        await mouse.move(*start)
        await mouse.down()
        try:
            if isinstance(destination, ElementHandle) and await destination.evaluate(_IS_OUT_OF_VIEW):
                await mouse.move(start[0], start[1] + 10, steps=2)  # take hold before the page scrolls
                await destination.scroll_into_view_if_needed(timeout=milliseconds)
            if isinstance(destination, ElementHandle):
                end = await _middle_of(destination)
                # Overshoot a little, because a sortable list makes room only once an item's middle is passed.
                beyond = (end[0] + copysign(2, end[0] - start[0]), end[1] + copysign(2, end[1] - start[1]))
            else:
                end = beyond = destination
            await mouse.move(*beyond, steps=_DRAG_STEPS)
            await mouse.move(*end)  # a page hears `dragover`, and so allows a drop, only on a further move
        except BaseException:
            await mouse.move(*start)  # put it back
            raise
        finally:
            await mouse.up()
    return done(f"Dragged {quoted(ends['from'])} to {quoted(ends['to'])}", start=start, end=end)


async def _as_point(ctx: VerbContext, text: str) -> _Point | None:
    """The point in the viewport, if the text is X,Y."""
    if not re.fullmatch(r"(\s*-?\d+(\.\d+)?\s*),(\s*-?\d+(\.\d+)?\s*)", text):
        return None
    x, y = map(float, text.split(","))
    await _element_at(ctx, x, y)
    return x, y


async def _hover_over(ctx: VerbContext, target: str) -> _Point:
    points = []

    async def hover_it(handle: ElementHandle, left: float) -> None:
        await handle.hover(timeout=left)
        points.append(await _middle_of(handle))

    await act_on(ctx, target, None, hover_it)
    return points[-1]


async def _middle_of(handle: ElementHandle) -> _Point:
    box = await targets.box_of(handle)
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def _element_at(ctx: VerbContext, x: float, y: float) -> Element:
    document, hit = await ctx.state.ask(ctx.page.main_frame, "at", x, y)
    if hit is None:
        raise UserError(f"({x:g}, {y:g}) is outside the viewport. Scroll, or use: co browser set_viewport W H")
    return Element.of(document, hit)


@verb
async def fill(
    ctx: VerbContext, target: str, text: str, index: int | None = None, allow_changed: bool = False
) -> VerbResult:
    if text and (element := await inputs.fill_at_once(ctx, target, index, text, allow_changed)):
        return _acted_on("Filled", element)
    return await _on_target(ctx, "Filled", target, index, filling(ctx, text, allow_changed), "fill")


@verb
async def check_checkbox(ctx: VerbContext, target: str, checked: bool = True, index: int | None = None) -> VerbResult:
    async def toggle(box: ElementHandle, left: float) -> None:
        if await box.is_checked() == checked:
            return
        await clicking(ctx)(box, left)
        async for _ in polling(1):
            try:
                if await box.is_checked() == checked:
                    return
            except Error:  # the page drew it afresh, or took it away, as a list does with what is done
                if index is not None or len(found := await _redrawn(ctx, target)) != 1:
                    return
                box = found[0]
        raise UserError(
            f"{quoted(target)} was clicked, but did not change. A radio button clears when another is chosen."
        )

    return await _on_target(ctx, "Checked" if checked else "Unchecked", target, index, toggle, "check")


async def _redrawn(ctx: VerbContext, target: str) -> list[ElementHandle]:
    """The checkboxes that the target names now."""
    with suppress(Error):
        found, is_partial = await targets.visible_matches(ctx, target, "check")
        if not is_partial:
            return [handle for one in found[:2] if (handle := await one.document.handle(one.number))]
    return []


@verb
async def select_option(
    ctx: VerbContext, target: str, option: str, more: Sequence[str] = (), index: int | None = None
) -> VerbResult:
    wanted = [option, *more]

    async def choose(handle: ElementHandle, left: float) -> None:
        if await handle.evaluate(_OPTIONS) is None:  # a list that the page draws itself
            for one in wanted:
                await _choose_drawn(ctx, handle, one, left)
            return
        if more and not await handle.evaluate("element => (element.control ?? element).multiple"):
            raise UserError(f"{quoted(target)} takes one option, not {len(wanted)}")
        await inputs.wait_until_uncovered(ctx, handle, left)
        positions = {await _option_index(handle, one, left) for one in wanted}
        await handle.select_option(index=list(positions), timeout=left)
        with suppress(Error):  # the choice took the page elsewhere
            if (instead := await handle.evaluate(_CHOSEN_INSTEAD, list(positions))) is not None:
                raise UserError(f"the page changed the choice, and {quoted(target)} holds {quoted(instead)}")

    return await _on_target(ctx, f"Selected {', '.join(map(quoted, wanted))} in", target, index, choose, "select")


async def _choose_drawn(ctx: VerbContext, control: ElementHandle, wanted: str, left: float) -> None:
    """Open a list that the page draws itself, and click one of its own options, never one of another list."""
    _, is_open = await inputs.ask_about(ctx, control, "beginChoosing")
    if not is_open and await control.get_attribute("role") != "listbox":
        await clicking(ctx)(control, left)
    async for seconds in polling(left / 1000):
        document, options = await inputs.ask_about(ctx, control, "options", wanted)
        fitting = [option for option in options if option["fits"]]
        if len(fitting) > 1:
            raise UserError(
                f"{len(fitting)} options are {quoted(wanted)}. Click one by its ref from: co browser snapshot"
            )
        if fitting and fitting[0]["is_chosen"]:
            return
        handle = await document.handle(fitting[0]["number"]) if fitting else None
        if handle and await inputs.attempt(ctx, handle, f"the option {quoted(wanted)}", clicking(ctx), seconds):
            return
    raise _no_option(wanted, [option["name"] for option in options])


def _no_option(wanted: str, names: list[str]) -> UserError:
    return UserError(f"no option is {quoted(wanted)}. There are: {', '.join(map(quoted, names[:30])) or 'none'}")


async def _option_index(select: ElementHandle, wanted: str, left: float) -> int:
    async for _ in polling(left / 1000):
        options = await select.evaluate(_OPTIONS)
        # Labels come before values, since one option's value may be another's label.
        exact = [i for column in (0, 1) for i, option in enumerate(options) if option[column] == wanted]
        loose = [i for i, (label, _, _) in enumerate(options) if label.lower().split() == wanted.lower().split()]
        for position in exact + loose:
            if options[position][2]:
                raise UserError(f"the option {quoted(wanted)} is disabled")
            return position
    raise _no_option(wanted, [label for label, _, _ in options])


@verb
async def scroll(
    ctx: VerbContext, times: int = 5, target: str | None = None, up: bool = False, index: int | None = None
) -> VerbResult:
    element = await targets.find(ctx, target, index) if target else None
    frame, number = (element.document.frame, element.number) if element else (ctx.page.main_frame, None)
    _, position = await ctx.state.ask(frame, "scroll", number, 0)
    screen, moved_at = position.pop("screen"), time.monotonic()
    left = times * screen
    while left > 0:
        before = position["y"]
        _, position = await ctx.state.ask(frame, "scroll", number, min(left, screen) * (-1 if up else 1))
        del position["screen"]
        left -= abs(position["y"] - before)
        if position["y"] != before:
            moved_at = time.monotonic()
        else:  # the end, unless the page is fetching more
            patience = ctx.find_seconds if ctx.tab.log.quiet_seconds() < 0.5 else _MORE_ROWS_SECONDS
            if up or time.monotonic() - moved_at > min(patience, ctx.find_seconds):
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
    await act_on_match(ctx, match, label, clicking(ctx))
    return done(f"Clicked {label}")


@verb
async def fill_text_by_selector(
    ctx: VerbContext, selector: str, text: str, index: int = 0, allow_changed: bool = False
) -> VerbResult:
    match, label = await targets.select(ctx, selector, index)
    await act_on_match(ctx, match, label, filling(ctx, text, allow_changed))
    return done(f"Filled {label}")


@verb
async def type_text_by_selector(
    ctx: VerbContext, selector: str, text: str, index: int = 0, allow_changed: bool = False
) -> VerbResult:
    async def append(handle: ElementHandle, left: float) -> None:
        await handle.wait_for_element_state("visible", timeout=left)
        await handle.wait_for_element_state("editable", timeout=left)
        await inputs.wait_until_uncovered(ctx, handle, left)
        await handle.evaluate(_CARET_TO_END)
        document, field = await inputs.ask_about(ctx, handle, "field")
        await ctx.page.keyboard.type(text)
        if not re.search("[\r\n\t]", text):  # which are keys, and may send the text or leave the field
            await inputs.check_field(ctx, document, field["number"], field["value"] + text, allow_changed)

    match, label = await targets.select(ctx, selector, index)
    await act_on_match(ctx, match, label, append)
    return done(f"Typed text into {label}")


@verb
async def dialog_accept(ctx: VerbContext, text: str | None = None) -> VerbResult:
    ctx.state.next_dialog = (True, text)
    return done("The next dialog will be accepted")


@verb
async def dialog_dismiss(ctx: VerbContext) -> VerbResult:
    ctx.state.next_dialog = (False, None)
    return done("The next dialog will be dismissed")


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
            for name in set(MODIFIERS.values()):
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
    path = ctx.existing_file(file)
    match, label = await targets.select(ctx, selector, **which)
    await act_on_match(ctx, match, label, _choosing(ctx, label, path))
    return as_json({"ok": True, "file": path, "selector": selector})


@verb
async def upload(ctx: VerbContext, target: str, name: str, content: bytes, index: int | None = None) -> VerbResult:
    if "/" in name:
        raise UsageError(f"--name is a file's name, with no folder, such as {quoted(os.path.basename(name))}")
    file = FilePayload(name=name, mimeType=mimetypes.guess_type(name)[0] or "application/octet-stream", buffer=content)

    async def give(handle: ElementHandle, left: float) -> None:
        document, number = await inputs.ask_about(ctx, handle, "fileInput")
        if number is not None and (field := await document.handle(number)):
            await field.set_input_files(file, timeout=0)
        else:
            await _choosing(ctx, quoted(target), file)(handle, left)

    return await _on_target(ctx, f"Gave {quoted(name)} ({len(content)} bytes) to", target, index, give, "upload")


def _choosing(ctx: VerbContext, label: str, file: str | FilePayload) -> Action:
    async def click_and_choose(handle: ElementHandle, left: float) -> None:
        async with ctx.page.expect_file_chooser(timeout=0) as chooser:
            await clicking(ctx)(handle, left)
            async for _ in polling(left / 1000):
                if chooser.is_done():
                    break
            else:
                raise UserError(f"clicking {label} opened no file chooser. Name the file input itself.")
        await (await chooser.value).set_files(file, timeout=0)

    return click_and_choose


@verb
async def download(ctx: VerbContext, target: str, path: str | None = None, index: int | None = None) -> VerbResult:
    started = ctx.tab.awaited_download = asyncio.get_running_loop().create_future()
    for state in ctx.tab.pages:
        state.downloaded_bytes = 0
    try:
        element = await act_on(ctx, target, index, clicking(ctx))
        async for _ in polling(ctx.load_seconds):
            if started.done() or ctx.tab.refusal:
                break
    finally:
        ctx.tab.awaited_download = None
    if not started.done():
        raise UserError(f"clicking {element} started no download within {ctx.load_seconds:g} s")
    transfer = started.result()
    try:
        return await (_print_download(ctx, transfer) if path == "-" else _save_download(ctx, transfer, path))
    finally:
        with suppress(Error):
            await transfer.cancel()
            await transfer.delete()


async def _print_download(ctx: VerbContext, transfer: Download) -> VerbResult:
    too_large = UserError(
        f"the download is over the {_PRINTED_BYTES >> 20} MiB that can be printed. Save it to a PATH."
    )
    ended = asyncio.create_task(transfer.failure())
    while not (await asyncio.wait([ended], timeout=0.1))[0]:
        if any(state.downloaded_bytes > _PRINTED_BYTES for state in ctx.tab.pages):
            raise too_large
    if failure := ended.result():
        raise UserError(f"the download failed ({failure}). Try it again.")
    path = await transfer.path()
    if path.stat().st_size > _PRINTED_BYTES:
        raise too_large
    content = await asyncio.to_thread(path.read_bytes)
    return VerbResult("", {"name": file_name(transfer), "base64": content}, file=content)


async def _save_download(ctx: VerbContext, transfer: Download, path: str | None) -> VerbResult:
    destination = ctx.destination(path, file_name(transfer))
    if os.path.exists(destination) and (path is None or destination != ctx.path(path)):  # the site chose the name
        stem, suffix = os.path.splitext(destination)
        destination = f"{stem}-{stamp()}{suffix}"
    partial = f"{destination}.{stamp()}.part"
    try:
        await transfer.save_as(partial)
        os.replace(partial, destination)
    finally:
        with suppress(OSError):
            os.unlink(partial)
    return VerbResult(destination, {"path": destination})
