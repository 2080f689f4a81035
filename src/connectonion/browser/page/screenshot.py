"""A picture of the page, saved for a local caller and given back to any other."""

import base64

from connectonion.browser.page import targets
from connectonion.browser.page.turn import Outcome, Turn, done, stamp, verb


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
