"""What the prose points to exists: pages, anchors, commands and their flags."""

import re

import pytest

from e2e.docs import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


@each_page
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", pages.prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in pages.anchors(target), link


def test_the_readme_leads_to_every_page():
    readme, *manual = pages.PAGES
    assert [page.name for page in manual if f"({page.relative_to(pages.ROOT)})" not in readme.read_text()] == []


@each_page
def test_commands_and_flags_are_promised_ones(page):
    surface = (pages.ROOT / "tests" / "promises" / "surface.txt").read_text()
    for verb, rest in re.findall(r"`co (?!browser)([a-z]+)([^`']*)", pages.prose(page)):
        for flag in ["needs", *re.findall(r"--[a-z-]+", rest)]:
            assert re.search(rf"^command co {verb}( \w+)? {flag}( |$)", surface, re.MULTILINE), f"co {verb}{rest}"
