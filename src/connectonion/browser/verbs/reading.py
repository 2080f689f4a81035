"""The verbs that read a page: as text, as an accessibility tree, or as a picture."""

import base64
import os
import platform
import re
import sys
from typing import Any, NamedTuple

from playwright.async_api import Locator

from connectonion.browser.document import Document, quoted
from connectonion.browser.verbs import targets
from connectonion.browser.verbs.context import VerbContext, VerbResult, as_json, done, stamp, verb
from connectonion.core import store
from connectonion.core.errors import UserError


@verb
async def get_current_url(ctx: VerbContext) -> VerbResult:
    return VerbResult(ctx.state.url, {"url": ctx.state.url})


@verb
async def get_text(ctx: VerbContext, target: str | None = None, index: int | None = None) -> VerbResult:
    if target is None:
        text = await page_text(ctx)
    else:
        element = await targets.find(ctx, target, index)
        text = (await element.document.ask("text", element.number)).strip()
    return VerbResult(text, {"text": text})


async def page_text(ctx: VerbContext) -> str:
    return "\n\n".join(text.strip() for _, text in await ctx.state.ask_all("text", None) if text.strip())


@verb
async def get_links_from_page(ctx: VerbContext, filter: str = "") -> VerbResult:
    found = (link for _, links in await ctx.state.ask_all("links") for link in links if isinstance(link, str))
    links = list(dict.fromkeys(link for link in found if filter in link and not link.startswith("javascript:")))
    return VerbResult("\n".join(links), links)


@verb
async def get_element_text_by_selector(ctx: VerbContext, selector: str, index: int = 0) -> VerbResult:
    match, _ = await targets.select(ctx, selector, index)
    text = "".join(await _texts_of(ctx, match))
    return VerbResult(text, {"text": text})


@verb
async def extract_data(ctx: VerbContext, selector: str) -> VerbResult:
    await targets.select(ctx, selector)
    texts = await _texts_of(ctx, targets.matching(ctx.page.main_frame, selector))
    return VerbResult("\n".join(" ".join(text.split()) for text in texts), texts)


async def _texts_of(ctx: VerbContext, matches: Locator) -> list[str]:
    found = await ctx.page.main_frame.evaluate_handle("() => []")
    await matches.evaluate_all("(all, found) => all.forEach(one => found.push(one))", found)
    _, texts = await ctx.state.ask(ctx.page.main_frame, "texts", found)
    await found.dispose()
    return [text.strip() for text in texts]


@verb
async def get_box(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    box: dict[str, Any] = dict(await targets.box_of(await targets.handle_of(ctx, target, index)))
    return as_json({name: round(value, 1) if value % 1 else int(value) for name, value in box.items()})


@verb
async def get_attribute(ctx: VerbContext, target: str, name: str, index: int | None = None) -> VerbResult:
    element = await targets.find(ctx, target, index)
    value = await element.document.ask("attribute", element.number, name)
    if value is None:
        raise UserError(f"{element} has no attribute {quoted(name)}")
    return VerbResult(value, {"name": name, "value": value})


@verb
async def count_elements_by_selector(ctx: VerbContext, selector: str) -> VerbResult:
    count = await targets.matching(ctx.page.main_frame, selector).count()
    return VerbResult(f"{count} elements match selector: {selector}", {"count": count, "selector": selector})


async def focused(ctx: VerbContext) -> dict[str, Any]:
    document, element = await ctx.state.ask(ctx.page.main_frame, "focused")
    while element["role"] == "iframe" and (frame := await document.frame_in(element["number"])):
        document, element = await ctx.state.ask(frame, "focused")
    return {key: element[key] for key in ("tag", "id", "role", "name", "is_editable", "value_preview")}


@verb
async def get_focused_element(ctx: VerbContext) -> VerbResult:
    return as_json(await focused(ctx))


@verb
async def find_element_by_description(ctx: VerbContext, target: str, index: int | None = None) -> VerbResult:
    element = await targets.find(ctx, target, index)
    selector = await element.document.ask("selector", element.number)
    frame = element.document.frame
    if frame.parent_frame:
        ctx.tab.note(f"it is in a frame, so add: --frame-url-contains {quoted(frame.url)}")
    return VerbResult(selector, {"selector": selector, "ref": element.ref})


@verb
async def get_system_info(ctx: VerbContext) -> VerbResult:
    system, key = ("macOS", "Meta") if sys.platform == "darwin" else (platform.system(), "Control")
    return VerbResult(f"OS: {system}. Shortcuts use {key}, as in {key}+a.", {"os": system, "modifier": key})


class SnapshotLine(NamedTuple):
    """One line of a snapshot."""

    depth: int
    text: str
    is_control: bool
    hint: str = ""  # follows the text in a list of controls, where the lines below it are left out


@verb
async def snapshot(
    ctx: VerbContext,
    target: str | None = None,
    interactive: bool = False,
    find: str | None = None,
    max_chars: int = 20000,
    index: int | None = None,
) -> VerbResult:
    element = await targets.find(ctx, target, index) if target else None
    frame, number = (element.document.frame, element.number) if element else (ctx.page.main_frame, None)
    lines = await _lines(ctx, *await ctx.state.ask(frame, "snapshot", number), depth=0)
    if interactive:
        lines = [line._replace(depth=0, text=line.text + line.hint) for line in lines if line.is_control]
    if find:
        lines = _with_ancestors(lines, " ".join(find.lower().split()))
        if not lines:
            raise UserError(f"nothing in the snapshot contains {quoted(find)}. See all of it with: co browser snapshot")
    text = "\n".join(f"{'  ' * line.depth}- {line.text}" for line in lines)
    is_cut = 0 < max_chars < len(text)
    if is_cut:
        kept = text[: max_chars + 1].rpartition("\n")[0] or text[:max_chars]
        notice = f"cut at {len(kept)} of {len(text)} characters; narrow it with -i or --find, or use --max-chars 0"
        ctx.tab.note(f"the snapshot was {notice}")
        text = f"{kept}\n[{notice}]"
    return VerbResult(text, {"url": ctx.state.url, "snapshot": text, "truncated": is_cut})


@verb
async def save_page_context(ctx: VerbContext, name: str = "page") -> VerbResult:
    label = re.sub(r"[^\w-]+", "_", name)[:80]
    folder = os.path.join(store.user_dir(), "browser_context", f"{stamp()}-{label}")
    tree = await snapshot(ctx, max_chars=0)
    await ctx.save(None, f"{folder}/page.html", (await ctx.page.content()).encode(errors="replace"))
    await ctx.save(None, f"{folder}/snapshot.txt", tree.text.encode(errors="replace"))
    return VerbResult(folder, {"path": folder})


async def _lines(ctx: VerbContext, document: Document, rows: list[dict[str, Any]], depth: int) -> list[SnapshotLine]:
    lines = []
    for row in _fold_texts(rows):
        here = depth + row["depth"]
        hint = f": {row['hint']}" if row.get("hint") and not row["text"] else ""
        lines.append(SnapshotLine(here, _render(document, row), row.get("control", False) and not row["behind"], hint))
        if row.get("url"):
            lines.append(SnapshotLine(here + 1, f"/url: {' '.join(row['url'].split())}", False))
        frame = await document.frame_in(row["number"]) if row["role"] == "iframe" else None
        if frame and (inside := await ctx.state.ask_subframe(frame, "snapshot", None)):
            inner = await _lines(ctx, *inside, depth=here + 1)
            lines += [line._replace(is_control=False) for line in inner] if row["behind"] else inner
    return lines


def _fold_texts(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An element whose only child is text takes it onto its own line."""
    folded: list[dict[str, Any]] = []
    for row, following in zip(rows, [*rows[1:], {"depth": -1}], strict=False):
        is_first_child = folded and folded[-1]["depth"] < row["depth"] and not folded[-1]["text"]
        if row["role"] == "text" and is_first_child and following["depth"] < row["depth"]:
            folded[-1]["text"] = row["text"]
        else:
            folded.append(row)
    return folded


def _render(document: Document, row: dict[str, Any]) -> str:
    words = [row["role"], *([quoted(row["name"])] if row.get("name") else [])]
    words += [f"[{state}]" for state in row.get("states", ())]
    if "number" in row:
        words.append(f"[ref={document.ref(row['number'])}]")
    return " ".join(words) + (f": {row['text']}" if row["text"] else "")


def _with_ancestors(lines: list[SnapshotLine], wanted: str) -> list[SnapshotLine]:
    kept: list[SnapshotLine] = []
    unlisted: list[SnapshotLine] = []  # the ancestors of the current line that no match has brought in yet
    for line in lines:
        unlisted = [*(above for above in unlisted if above.depth < line.depth), line]
        if wanted in re.sub(r" \[ref=\w+\]", "", line.text).lower():
            kept += unlisted
            unlisted = []
    return kept


@verb
async def take_screenshot(
    ctx: VerbContext,
    path: str | None = None,
    full_page: bool = False,
    element: str | None = None,
    index: int | None = None,
) -> VerbResult:
    encoded = await _capture(ctx, full_page, element, index)
    if ctx.url_policy is None and (path or not ctx.inline_images):
        saved = await ctx.save(path, f".tmp/screenshots/{stamp()}.png", base64.b64decode(encoded), 0o644)
        if not ctx.inline_images:
            return done(f"Screenshot saved to: {saved}", path=saved)
    elif path:
        ctx.tab.note("a remote screenshot writes no file. Save it with: co call --out FILE ADDRESS ...")
    url = f"data:image/png;base64,{encoded}"
    return VerbResult(url, {"image": url}, is_image=True)


async def _capture(ctx: VerbContext, full_page: bool, target: str | None, index: int | None) -> str:
    if target:
        handle = await targets.handle_of(ctx, target, index)
        box = await targets.box_of(handle)
        if not (box["width"] and box["height"]):
            raise UserError("the element has no size of its own. Name one inside it, or leave out --element")
        return base64.b64encode(await handle.screenshot(timeout=max(ctx.find_seconds, 1) * 1000)).decode()
    if full_page:
        return base64.b64encode(await ctx.page.screenshot(full_page=True, timeout=0)).decode()
    shot = await ctx.state.direct.send("Page.captureScreenshot", optimizeForSpeed=True)  # twice as fast
    return str(shot["data"])
