"""A draft outlasts its caller's key, role and access, and the release that stored it."""

import json
import tarfile
from pathlib import Path

import pytest

from support.drafts import Owned

SAMPLE = Path(__file__).parents[1] / "promises/stored/0.3/draft.tar.gz"
NEW_KEY = "0x" + "7" * 64


@pytest.fixture
def owner(tmp_path):
    owner = Owned(tmp_path, {"a.txt": "a\n"})
    owner.agent = owner.coder()
    owner.agent.sh("echo mine >> a.txt")
    return owner


def test_it_follows_a_new_key_and_outlasts_removal_until_it_is_purged(owner, private_home):
    owner.co("trust", "replace", "agent", NEW_KEY)
    assert owner.listed()["agent"]["address"] == NEW_KEY and not owner.agent.files.exists()
    for words in (["add", "agent", "--role", "reader"], ["block", "agent"], ["remove", "agent"]):
        said = owner.co("trust", *words).err
        assert owner.changed() == {"a.txt"}
    assert "co trust remove --purge agent" in said and "kept     agent: draft\n" in owner.co("status").out
    owner.draft("apply", "agent")
    assert (owner.path / "a.txt").read_text() == "a\nmine\n"

    owner.co("trust", "remove", "--purge", "agent")
    assert json.loads(owner.co("status", "--json").out)["kept"] == [] and not [*private_home.glob(".co/kept/*/0x*")]


def test_a_new_caller_with_the_same_name_inherits_nothing(owner):
    owner.co("trust", "remove", "agent")
    owner.co("trust", "add", NEW_KEY, "--name", "agent", "--role", "coder")
    assert "agent has no draft" in owner.draft("diff", "agent", code=1).err
    assert "--purge" in owner.co("trust", "replace", owner.coder("other").address, owner.agent.address, code=1).err
    owner.co("trust", "remove", "--purge", "other")
    assert owner.changed(owner.agent.address) == {"a.txt"} and list(owner.listed()) == [None]
    assert "other" not in owner.co("trust", "list").out


def test_a_draft_of_a_newer_format_is_refused_and_left_alone(owner):
    record = owner.agent.files.parent / "draft.json"
    record.write_text(text := record.read_text().replace('"version": 1', '"version": 2'))
    assert "from a newer release" in owner.draft("apply", "agent", code=1).err and record.read_text() == text


def test_the_stored_sample_opens_whole(tmp_path, private_home):
    """It has an apply, a commit, a later edit and three checkpoints, and its caller was removed."""
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(tmp_path, filter="tar")
    (tmp_path / "user").rename(private_home / ".co")
    owner = Owned(tmp_path / "project", commit=False)
    assert [row["id"] for row in json.loads(owner.draft("log", "agent", "--json").out)] == ["3", "2", "1"]
    assert owner.changed() == {"new.txt"}
    owner.draft("fetch", "agent")
    owner.draft("revert", "agent")
    assert owner.sh("git show draft/agent:a.txt; cat a.txt").split() == ["a", "committed", "a"]
    owner.draft("restore", "agent", "2")
    assert owner.changed() == {"a.txt"}
