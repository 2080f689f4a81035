"""A program written against a release keeps working: the surface may grow, and nothing in it may go or change."""

import os
from pathlib import Path

import pytest

from promises import declared, observed

SNAPSHOT = Path(__file__).with_name("surface.txt")


def test_everything_that_was_promised_is_still_there(start_host):
    promised = set(SNAPSHOT.read_text().splitlines())
    present = {*declared.facts(), *observed.facts(start_host(yaml=observed.YAML, script=observed.SCRIPT))}
    if os.environ.get("ADD_PROMISES"):
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised | present)))
    assert promised
    assert sorted(promised - present) == []


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda tool, timeout=60, ask=False, *, url=None: None, True),
        (lambda tool: None, False),
        (lambda name, timeout=60: None, False),
        (lambda tool, timeout=30: None, False),
        (lambda tool, ask=False, timeout=60: None, False),
        (lambda tool, *, timeout=60: None, False),
        (lambda tool, timeout=60, *, url: None, False),
    ],
)
def test_the_snapshot_tells_growth_from_change(later, is_kept):
    promised = set(declared.of_object("call", lambda tool, timeout=60: None))
    assert (promised <= set(declared.of_object("call", later))) == is_kept
