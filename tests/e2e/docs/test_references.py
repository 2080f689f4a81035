"""What the prose points to exists: pages, anchors, commands and their flags."""

import argparse
import re

import pytest

from connectonion.cli.main import parser_of
from connectonion.core.about import VERBS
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


def flags_of(parser):
    """The flags of a command and of its subcommands."""
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from flags_of(subparser)


@each_page
def test_commands_and_flags_exist(page):
    for verb, rest in re.findall(r"`co (?!browser)([a-z][a-z-]*)([^`']*)", pages.prose(page)):
        assert verb in VERBS, f"co {verb}{rest}"
        assert {*re.findall(r"--[a-z-]+", rest)} <= {*flags_of(parser_of(verb))}, f"co {verb}{rest}"
