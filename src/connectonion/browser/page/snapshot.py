"""The accessibility tree, as text."""

import os
import re
from typing import Any, NamedTuple

from connectonion.browser.page import targets
from connectonion.browser.page.document import Document, quoted
from connectonion.browser.page.turn import Outcome, Turn, stamp, verb
from connectonion.core.errors import UserError
from connectonion.state import store


class Line(NamedTuple):
    depth: int
    text: str
    is_control: bool


@verb
async def snapshot(
    turn: Turn,
    target: str | None = None,
    interactive: bool = False,
    find: str | None = None,
    max_chars: int = 20000,
    index: int | None = None,
) -> Outcome:
    element = await targets.find(turn, target, index) if target else None
    frame, number = (element.document.frame, element.number) if element else (turn.page.main_frame, None)
    lines = await _lines(turn, *await turn.window.ask(frame, "snapshot", number), depth=0)
    if interactive:
        lines = [line._replace(depth=0) for line in lines if line.is_control]
    if find:
        lines = _with_ancestors(lines, " ".join(find.lower().split()))
        if not lines:
            raise UserError(f"nothing in the snapshot contains {quoted(find)}. See all of it with: co browser snapshot")
    text = "\n".join(f"{'  ' * line.depth}- {line.text}" for line in lines)
    is_cut = 0 < max_chars < len(text)
    if is_cut:
        kept = text[: max_chars + 1].rpartition("\n")[0] or text[:max_chars]
        notice = f"cut at {len(kept)} of {len(text)} characters; narrow it with -i or --find, or use --max-chars 0"
        turn.tab.note(f"the snapshot was {notice}")
        text = f"{kept}\n[{notice}]"
    return Outcome(text, {"url": turn.window.url, "snapshot": text, "truncated": is_cut})


@verb
async def save_page_context(turn: Turn, name: str = "page") -> Outcome:
    label = re.sub(r"[^\w-]+", "_", name)[:80]
    folder = os.path.join(store.user_dir(), "browser_context", f"{stamp()}-{label}")
    tree = await snapshot(turn, max_chars=0)
    await turn.save(None, f"{folder}/page.html", (await turn.page.content()).encode(errors="replace"))
    await turn.save(None, f"{folder}/snapshot.txt", tree.text.encode(errors="replace"))
    return Outcome(folder, {"path": folder})


async def _lines(turn: Turn, document: Document, rows: list[dict[str, Any]], depth: int) -> list[Line]:
    lines = []
    for row in _fold_texts(rows):
        here = depth + row["depth"]
        lines.append(Line(here, _render(document, row), row.get("control", False)))
        if row.get("url"):
            lines.append(Line(here + 1, f"/url: {' '.join(row['url'].split())}", False))
        frame = await document.frame_in(row["number"]) if row["role"] == "iframe" else None
        if frame and (inside := await turn.window.ask_subframe(frame, "snapshot", None)):
            lines += await _lines(turn, *inside, depth=here + 1)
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


def _with_ancestors(lines: list[Line], wanted: str) -> list[Line]:
    kept: list[Line] = []
    unlisted: list[Line] = []  # the ancestors of the current line that no match has brought in yet
    for line in lines:
        unlisted = [*(above for above in unlisted if above.depth < line.depth), line]
        if wanted in re.sub(r" \[ref=\w+\]", "", line.text).lower():
            kept += unlisted
            unlisted = []
    return kept
