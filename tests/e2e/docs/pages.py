"""The manual's pages, and the fenced blocks in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- not run: (.+) -->\n)?```(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
_PROMPT = re.compile(r"^(\w*)\$ +(.*)\n", re.MULTILINE)


class Block(NamedTuple):
    excuse: str  # why it is not run
    language: str
    text: str


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def transcript(text):
    """Each prompt of a console block: the machine, the command, and the output that is shown."""
    before, *parts = _PROMPT.split(text)
    assert not before
    return list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))


def co_commands(text):
    """The arguments of each `co` that starts a line."""
    for line in re.findall(r"^(?:\w*\$ +)?co (.*)", text.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield words[: words.index("|")] if "|" in words else words


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
