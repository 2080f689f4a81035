"""The verbs that read a page."""

import platform
import sys
from typing import Any

from connectonion.browser.page import targets
from connectonion.browser.page.document import quoted
from connectonion.browser.page.turn import Outcome, Turn, as_json, verb

_TEXT = "element => element.innerText ?? element.textContent"


@verb
async def get_current_url(turn: Turn) -> Outcome:
    return Outcome(turn.window.url, {"url": turn.window.url})


@verb
async def get_text(turn: Turn, target: str | None = None, index: int | None = None) -> Outcome:
    if target is None:
        text = await page_text(turn)
    else:
        element = await targets.find(turn, target, index)
        text = (await element.document.ask("text", element.number)).strip()
    return Outcome(text, {"text": text})


async def page_text(turn: Turn) -> str:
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
