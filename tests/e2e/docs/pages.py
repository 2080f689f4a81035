"""The manual's pages, and the fenced blocks in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- not run: (.+) -->\n)?```(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
_PROMPT = re.compile(r"^(\w*)\$ +(.*)\n", re.MULTILINE)


class Block(NamedTuple):
    excuse: str  # why it is not run
    language: str
    text: str


class Step(NamedTuple):
    machine: str
    command: str
    shown: str = ""
    exit_code: int = 0


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def transcript(text):
    """The steps of a console block. A step fails if the page then shows its `echo $?`, or if it shows a refusal."""
    before, *parts = _PROMPT.split(text)
    assert not before
    steps = []
    for machine, command, shown in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if command == "echo $?":
            steps[-1] = steps[-1]._replace(exit_code=int(shown))
        else:
            exit_code = 126 if shown.startswith("blocked:") else 255 if "FAILED" in shown else 0
            steps.append(Step(machine, command, shown, exit_code))
    return steps


def machines(script):
    """Where a script runs, which its first line may say: `# On web1 and web2`."""
    found = re.match(r"# On (\w+(?: and \w+)*)", script)
    return found[1].split(" and ") if found else [""]


def co_commands(text):
    """The arguments of each `co` that starts a line."""
    for line in re.findall(r"^(?:\w*\$ +)?co (.*)", text.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield words[: words.index("|")] if "|" in words else words


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
