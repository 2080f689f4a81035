"""A draft whose record, or whose caller's repository, is damaged at random."""

import json
import random
import shutil

import pytest

from state.test_damaged_files_fuzz import damaged
from support.drafts import SCALE, Owned, contents

pytestmark = pytest.mark.fuzz


@pytest.fixture
def owner(tmp_path):
    owner = Owned(tmp_path / "project", {"a.txt": "a\n"})
    owner.agent = owner.coder()
    owner.agent.sh("echo mine >> a.txt; git commit -qam Mine; git tag v1; git pack-refs; git branch side")
    return owner


def test_a_damaged_record_gives_an_error_and_changes_no_file(owner):
    owner.checkpoint()
    rng, path = random.Random(1), owner.agent.files.parent / "draft.json"
    whole, before, refused = json.loads(path.read_text()), (contents(owner.path), contents(owner.agent.files)), 0
    for _ in range(25 * SCALE):
        record = damaged(rng, whole | {"checkpoints": dict(enumerate(whole["checkpoints"]))})
        if isinstance(checkpoints := record.get("checkpoints"), dict):  # so that one of them can be damaged too
            record["checkpoints"] = list(checkpoints.values())
        path.write_text(text := json.dumps(record))
        try:
            refused += "draft.json" in owner.draft(rng.choice(["diff", "log", "fetch"]), "agent", code=None).err
        except Exception as error:
            error.add_note(text)
            raise
        assert (contents(owner.path), contents(owner.agent.files)) == before, text
    assert refused > 10


def test_whatever_the_caller_does_to_its_repository_its_files_can_be_reviewed(owner, tmp_path):
    rng, repository = random.Random(2), owner.agent.files / ".git"
    whole = shutil.copytree(repository, tmp_path / "whole")
    files = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())
    for _ in range(4 * SCALE):
        shutil.rmtree(repository)
        shutil.copytree(whole, repository)
        names = [*rng.sample(files, 2), rng.choice(["HEAD", "packed-refs", "refs/heads/main", "refs/heads/side"])]
        for path in (repository / name for name in names):
            data = bytearray(path.read_bytes() if path.exists() else b"")
            at = rng.randint(0, len(data))
            data[at : at + rng.choice([1, 1000])] = rng.choice([b"", b"0", b"\0", b"\xff", b"\n", b"/../"])
            path.unlink(missing_ok=True)
            path.write_bytes(data)
        owner.checkpoint()
        owner.draft("fetch", "agent", code=None)
        assert owner.changed() == {"a.txt"}, names
    owner.sh('git fsck --no-dangling; test -z "$(git status --porcelain)"')
