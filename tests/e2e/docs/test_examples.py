"""Every example of the manual runs, in its page's order, and prints what the page shows."""

import re
import subprocess
import sys

import pytest

from e2e.docs import pages, scenes
from e2e.docs.reader import Reader, on_loopback, parse

WITH_BLOCKS = [page for page in pages.PAGES if pages.blocks(page)]


@pytest.mark.parametrize("page", WITH_BLOCKS, ids=lambda page: page.name)
def test_a_page_can_be_followed(page, tmp_path):
    with Reader(tmp_path) as reader:
        if any(block.language in ("console", "sh", "python") for block in pages.blocks(page)):
            scenes.SCENES.get(page.stem, scenes.plain)(reader)
        for block in pages.blocks(page):
            if block.excuse:
                for words in pages.co_commands(block.text):
                    parse(words)
            else:
                reader.follow(block)


def test_few_blocks_are_excused():
    assert sum(bool(block.excuse) for page in pages.PAGES for block in pages.blocks(page)) <= 5


@pytest.mark.parametrize(
    ("language", "text"),
    [("console", "$ co call box echo pear\napple\n"), ("sh", "co call box rm x\ntrue\n"), ("python", "connect\n")],
)
def test_a_wrong_example_fails(language, text, tmp_path):
    with Reader(tmp_path) as reader:
        reader.start_box()
        with pytest.raises(AssertionError):
            reader.follow(pages.Block("", language, text))


def test_no_example_leaves_loopback():
    for relay in ("co relay", "co relay --port 8800"):
        assert on_loopback(relay) == "co relay --bind 127.0.0.1 --port 0"
    for text in ("co relay --bind ::", "co call --url ws://10.0.0.5:8000 box ls", "co browser go_to example.com"):
        with pytest.raises(AssertionError):
            on_loopback(text)


def test_the_demo():
    shown = subprocess.check_output([sys.executable, pages.ROOT / "examples" / "demo.py"], text=True, timeout=100)
    assert "2 pear" in shown
    assert "blocked: command not in the permission whitelist." in shown
    assert "\nthe test passes\n" in shown
    assert "cat: .env: No such file or directory" in shown
    assert re.search(r"(?s)\n    return max.*\n\+    return sum.*\nchanged total.py\n.*\n    return sum", shown)
    assert "made-up-for-the-demo" not in shown
