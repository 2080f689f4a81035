"""Find the element that a TARGET or a SELECTOR names, or say what was found instead."""

import re
from contextlib import suppress
from difflib import SequenceMatcher

from playwright.async_api import Error, Frame, Locator

from connectonion.browser.page.document import Element, quoted
from connectonion.browser.page.turn import Turn, polling
from connectonion.core.errors import UsageError, UserError

_REF = re.compile(r"@?((?:f\d+)?e\d+)")
_LISTED = 10


async def find(turn: Turn, target: str, index: int | None = None, seconds: float | None = None) -> Element:
    """Wait for the one element, or for the one at `index`."""
    if ref := _REF.fullmatch(target.strip()):
        element, _ = await _by_ref(turn, ref[1])
        if element is None:
            raise UserError(f"@{ref[1]} is gone, or is not in this tab. For fresh refs run: co browser snapshot")
        return element
    found: list[Element] = []
    async for _ in polling(turn.find_seconds if seconds is None else seconds):
        found = await visible_matches(turn, target)
        if index is None and len(found) > 1:
            raise UserError(
                f"{len(found)} elements match {quoted(target)}, so nothing was done. "
                f"Name one by its ref, or add --index N (from 0):{await _listing(found)}"
            )
        if len(found) > (index or 0):
            return found[index or 0]
    if found:
        raise UserError(f"--index {index} is past the last match of {quoted(target)}:{await _listing(found)}")
    raise await no_match(turn, target)


async def visible_matches(turn: Turn, target: str) -> list[Element]:
    """Those of the first step that has any, in whichever frames."""
    if ref := _REF.fullmatch(target.strip()):
        element, visible = await _by_ref(turn, ref[1])
        return [element] if element and visible else []
    answers = await turn.window.ask_all("locate", target)
    if answers[0][1].get("invalid"):
        raise UsageError(f"{quoted(target.removeprefix('css='))} is not a CSS selector")
    first = min((answer["step"] for _, answer in answers if answer), default=None)
    return [
        Element.of(document, described)
        for document, answer in answers
        if answer and answer["step"] == first
        for described in answer["matches"]
    ]


async def no_match(turn: Turn, target: str) -> UserError:
    answers = await turn.window.ask_all("controls")
    named = [Element.of(document, one) for document, controls in answers for one in controls[:1000] if one["name"]]
    wanted = target.lower()[:200]
    named.sort(key=lambda element: -SequenceMatcher(None, wanted, element.name.lower()).ratio())
    nearest = "".join(f"\n  @{element.ref} {element}" for element in named[:5])
    return UserError(
        f"no visible element matches {quoted(target)}. See what there is with: co browser snapshot -i"
        + (f"\nThe nearest names:{nearest}" if nearest else "")
    )


async def _by_ref(turn: Turn, ref: str) -> tuple[Element | None, bool]:
    for document in turn.window.documents:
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


def frames_like(turn: Turn, url_part: str | None, name: str | None) -> list[Frame]:
    """Subframes come first, since the page's own URL often holds the same words."""
    main, *subframes = turn.page.frames
    if not url_part and not name:
        return [main]
    return [frame for frame in (*subframes, main) if (url_part or "") in frame.url and name in (None, "", frame.name)]


def no_frame(turn: Turn) -> UserError:
    frames = "".join(f"\n  name={quoted(frame.name)} {frame.url}" for frame in turn.page.frames[:_LISTED])
    return UserError(f"no frame fits --frame-url-contains and --frame-name. The page has:{frames}")


async def select(
    turn: Turn,
    selector: str,
    index: int = 0,
    text: str | None = None,
    frame_url_contains: str | None = None,
    frame_name: str | None = None,
) -> tuple[Locator, str]:
    """Wait for the match at `index`. Also gives `element 1/2 matching selector: SEL`."""
    count, frames = 0, []
    async for _ in polling(turn.find_seconds):
        count, frames = 0, frames_like(turn, frame_url_contains, frame_name)
        chosen = None
        for frame in frames:
            matches = await _with_text(matching(frame, selector), text)
            here = await matches.count()
            if count <= index < count + here:
                chosen = matches.nth(index - count)
            count += here
        if chosen:
            return chosen, f"element {index + 1}/{count} matching selector: {selector}"
    if not frames:
        raise no_frame(turn)
    if count:
        raise UserError(f"INDEX {index} is past the last of {count} (from 0) matching selector: {selector}")
    having = f" with the text {quoted(text)}" if text else ""
    raise UserError(f"no element{having} matches selector: {selector}\nSee what there is with: co browser snapshot")


async def _with_text(matches: Locator, text: str | None) -> Locator:
    """The matches whose whole text it is, or else those that contain it."""
    if not text:
        return matches
    whole = matches.filter(has_text=re.compile(r"^\s*" + r"\s+".join(map(re.escape, text.split())) + r"\s*$", re.I))
    return whole if await whole.count() else matches.filter(has_text=text)
