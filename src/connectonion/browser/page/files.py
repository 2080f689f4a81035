"""The verbs that move files in and out of a page."""

import asyncio
import os
from contextlib import suppress
from typing import Any

from playwright.async_api import ElementHandle, Error

from connectonion.browser.page import targets
from connectonion.browser.page.acting import act_on, act_on_match, clicking
from connectonion.browser.page.tab import file_name
from connectonion.browser.page.turn import Outcome, Turn, as_json, polling, stamp, verb
from connectonion.core.errors import UserError


@verb
async def upload_file_by_selector(turn: Turn, selector: str, file: str, **which: Any) -> Outcome:
    path = turn.existing_file(file)
    match, label = await targets.select(turn, selector, **which)
    await act_on_match(turn, match, label, lambda handle, left: handle.set_input_files(path, timeout=left))
    return as_json({"ok": True, "file": path, "selector": selector})


@verb
async def upload_file_after_click_by_selector(turn: Turn, selector: str, file: str, **which: Any) -> Outcome:
    async def click_and_choose(handle: ElementHandle, left: float) -> None:
        async with turn.page.expect_file_chooser(timeout=0) as chooser:
            await clicking()(handle, left)
            async for _ in polling(left / 1000):
                if chooser.is_done():
                    break
            else:
                raise UserError(f"clicking {label} opened no file chooser. For an input, use upload_file_by_selector.")
        await (await chooser.value).set_files(path)

    path = turn.existing_file(file)
    match, label = await targets.select(turn, selector, **which)
    await act_on_match(turn, match, label, click_and_choose)
    return as_json({"ok": True, "file": path, "selector": selector})


@verb
async def download(turn: Turn, target: str, path: str | None = None, index: int | None = None) -> Outcome:
    started = turn.tab.awaited_download = asyncio.get_running_loop().create_future()
    try:
        element = await act_on(turn, target, index, clicking())
        async for _ in polling(turn.load_seconds):
            if started.done() or turn.tab.refusal:
                break
    finally:
        turn.tab.awaited_download = None
    if not started.done():
        raise UserError(f"clicking {element} started no download within {turn.load_seconds:g} s")
    transfer = started.result()
    destination = turn.destination(path, file_name(transfer))
    if os.path.exists(destination) and (path is None or destination != turn.path(path)):  # a site replaces no file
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
    return Outcome(destination, {"path": destination})
