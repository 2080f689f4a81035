"""The verbs that read a page, or wait for something in it."""

import asyncio
import base64
import platform
import re
import sys
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase
from typing import Any

from connectonion.browser.page import targets
from connectonion.browser.page.document import quoted
from connectonion.browser.page.turn import Outcome, Turn, as_json, done, polling, stamp, verb
from connectonion.errors import UserError

_IDLE_SECONDS = 0.5
_TEXT = "element => element.innerText ?? element.textContent"


@verb
async def get_current_url(turn: Turn) -> Outcome:
    return Outcome(turn.window.url, {"url": turn.window.url})


@verb
async def get_text(turn: Turn, target: str | None = None, index: int | None = None) -> Outcome:
    if target is None:
        text = await _page_text(turn)
    else:
        element = await targets.find(turn, target, index)
        text = (await element.document.ask("text", element.number)).strip()
    return Outcome(text, {"text": text})


async def _page_text(turn: Turn) -> str:
    return "\n\n".join(text.strip() for _, text in await turn.window.ask_all("text", None) if text.strip())


@verb
async def get_links_from_page(turn: Turn, filter: str = "") -> Outcome:
    found = (link for _, links in await turn.window.ask_all("links") for link in links if isinstance(link, str))
    links = list(dict.fromkeys(link for link in found if filter in link and not link.startswith("javascript:")))
    return Outcome("\n".join(links), links)


@verb
async def get_element_text_by_selector(turn: Turn, selector: str, index: int = 0) -> Outcome:
    match, _ = await targets.select(turn, selector, index)
    text = (await match.evaluate(_TEXT)).strip()
    return Outcome(text, {"text": text})


@verb
async def extract_data(turn: Turn, selector: str) -> Outcome:
    await targets.select(turn, selector)
    texts = await targets.matching(turn.page.main_frame, selector).evaluate_all(f"all => all.map({_TEXT})")
    return Outcome("\n".join(" ".join(text.split()) for text in texts), [text.strip() for text in texts])


@verb
async def count_elements_by_selector(turn: Turn, selector: str) -> Outcome:
    count = await targets.matching(turn.page.main_frame, selector).count()
    return Outcome(f"{count} elements match selector: {selector}", {"count": count, "selector": selector})


async def focused(turn: Turn) -> dict[str, Any]:
    document, element = await turn.window.ask(turn.page.main_frame, "focused")
    while element["role"] == "iframe" and (frame := await document.frame_in(element["number"])):
        document, element = await turn.window.ask(frame, "focused")
    return {key: element[key] for key in ("tag", "id", "role", "name", "is_editable", "value_preview")}


@verb
async def get_focused_element(turn: Turn) -> Outcome:
    return as_json(await focused(turn))


@verb
async def find_element_by_description(turn: Turn, target: str, index: int | None = None) -> Outcome:
    element = await targets.find(turn, target, index)
    selector = await element.document.ask("selector", element.number)
    frame = element.document.frame
    if frame.parent_frame:
        turn.tab.note(f"it is in a frame, so add: --frame-url-contains {quoted(frame.url)}")
    return Outcome(selector, {"selector": selector, "ref": element.ref})


@verb
async def get_system_info(turn: Turn) -> Outcome:
    system, key = ("macOS", "Meta") if sys.platform == "darwin" else (platform.system(), "Control")
    return Outcome(f"OS: {system}. Shortcuts use {key}, as in {key}+a.", {"os": system, "modifier": key})


@verb
async def take_screenshot(
    turn: Turn, path: str | None = None, full_page: bool = False, element: str | None = None, index: int | None = None
) -> Outcome:
    encoded = await _capture(turn, full_page, element, index)
    if turn.limits is None and (path or not turn.inline_images):
        saved = await turn.save(path, f".tmp/screenshots/{stamp()}.png", base64.b64decode(encoded), 0o644)
        if not turn.inline_images:
            return done(f"Screenshot saved to: {saved}", path=saved)
    elif path:
        turn.tab.note("a remote screenshot writes no file. Save it with: co call --out FILE ADDRESS ...")
    url = f"data:image/png;base64,{encoded}"
    return Outcome(url, {"image": url}, is_image=True)


async def _capture(turn: Turn, full_page: bool, target: str | None, index: int | None) -> str:
    if target:
        element = await targets.find(turn, target, index)
        handle = await element.document.handle(element.number)
        if handle is None:
            raise await targets.no_match(turn, target)
        return base64.b64encode(await handle.screenshot(timeout=max(turn.find_seconds, 1) * 1000)).decode()
    if full_page:
        return base64.b64encode(await turn.page.screenshot(full_page=True, timeout=0)).decode()
    shot = await turn.window.devtools.send("Page.captureScreenshot", {"optimizeForSpeed": True})  # twice as fast
    return str(shot["data"])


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
        return " ".join(text.lower().split()) in " ".join((await _page_text(turn)).lower().split())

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
