"""Find the element that a TARGET or a SELECTOR names, or say why there is none."""

import re
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Literal

from playwright.async_api import ElementHandle, Error, FloatRect, Frame, Locator

from connectonion.browser.document import Element, quoted
from connectonion.browser.verbs.context import VerbContext, polling
from connectonion.core.errors import UsageError, UserError

REF = re.compile(r"@?((?:f\d+)?e\d+)")
_LISTED = 10
_LETTER = r"[\w\u00c0-\u052f]"  # of the scripts that put spaces between words; JavaScript's \w is only ASCII
_NOUNS = {"fill": "field", "check": "checkbox"}

Use = Literal["read", "click", "fill", "select", "check", "upload"]  # words name only what suits the use


async def find(
    ctx: VerbContext, target: str, index: int | None = None, use: Use = "read", seconds: float | None = None
) -> Element:
    """Wait for the one element, or for the one at `index`.

    An action takes a match on part of a name only when the time is up, since the exact one may be about to appear.
    """
    if ref := REF.fullmatch(target.strip()):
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
    if ref := REF.fullmatch(target.strip()):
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


async def handle_of(ctx: VerbContext, target: str, index: int | None = None, use: Use = "read") -> ElementHandle:
    element = await find(ctx, target, index, use)
    if handle := await element.document.handle(element.number):
        return handle
    raise await no_match(ctx, target)


async def box_of(handle: ElementHandle) -> FloatRect:
    if box := await handle.bounding_box():
        return box
    raise UserError("the element is not drawn, so it has no box. See what is with: co browser snapshot")
