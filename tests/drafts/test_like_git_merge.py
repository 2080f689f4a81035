"""Random changes on both sides: `apply` and `update` must end as `git merge` does, in its files or in a conflict."""

import os
import random
import shutil
import subprocess

import pytest

from support.drafts import OWNER, SCALE, Owned, contents, numbered, sh

pytestmark = pytest.mark.fuzz
NAMES = ["a", "b", "c d", "é", "dir", "dir/a", "dir/b", "dir/in/a", "other/a", "other/new\nline"]


def change(rng, folder):
    def make_room(path):
        for above in reversed(path.relative_to(folder).parents):
            if (folder / above).is_symlink() or (folder / above).is_file():
                (folder / above).unlink()
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    files = sorted(name for name, each in contents(folder).items() if isinstance(each, tuple))
    kind = (
        rng.choice(["edit"] * 6 + ["add", "delete", "rename", "rename", "mode", "link", "binary"]) if files else "add"
    )
    old, new = folder / rng.choice(files or NAMES), folder / rng.choice(NAMES)
    if kind == "edit":
        lines = old.read_bytes().splitlines(keepends=True)
        at = rng.randrange(len(lines) + 1)
        lines[at : at + rng.randrange(2)] = [b"edit %d\n" % rng.randrange(3)] * rng.randrange(3)
        old.write_bytes(b"".join(lines))
    elif kind == "mode":
        old.chmod(old.stat().st_mode ^ 0o111)
    elif kind in ("delete", "rename"):
        data = old.read_bytes()
        old.unlink()
        if kind == "rename":
            make_room(new).write_bytes(data)
    elif kind == "link":
        make_room(new).symlink_to(f"nowhere{rng.randrange(2)}")
    else:
        make_room(new).write_bytes(b"\0" + rng.randbytes(9) if kind == "binary" else numbered(rng.random()).encode())


def merged_by_git(folder, base, ours, theirs):
    """The files after `git merge`, or None after a conflict."""
    folder.mkdir()
    commit = 'git --work-tree="{}" add -A; git commit -qm side --allow-empty'.format
    sh(folder, f"git init -q -b main; {commit(base)}; git branch theirs; {commit(ours)}", OWNER)
    sh(folder, f"git symbolic-ref HEAD refs/heads/theirs; {commit(theirs)}; git checkout -qf main", OWNER)
    done = subprocess.run(["git", "merge", "theirs"], cwd=folder, env=os.environ | OWNER, capture_output=True)
    assert done.returncode == 0 or b"CONFLICT" in done.stdout, done
    return None if done.returncode else contents(folder)


def test_apply_and_update_agree_with_git_merge(tmp_path):
    rng, endings = random.Random(28), set()
    owner = Owned(tmp_path / "app", {name: numbered(name, 30) for name in NAMES if name != "dir"})
    agent = owner.coder()
    for number in range(5 * SCALE):
        base = tmp_path / f"base{number}"
        shutil.copytree(owner.path, base, symlinks=True, ignore=shutil.ignore_patterns(".git", ".co"))
        for side in (owner.path, agent.files):
            for _ in range(rng.randint(1, 4)):
                change(rng, side)
        for side in (owner.path, agent.files):
            sh(side, "find . -mindepth 1 -name '.*' -prune -o -type d -empty -print0 | xargs -0r rmdir -p || true")
        expected = merged_by_git(tmp_path / f"merge{number}", base, owner.path, agent.files)
        ours, theirs = contents(owner.path), contents(agent.files)
        for verb in rng.sample(["apply", "update"], 2):
            owner.draft(verb, "agent", code=1 if expected is None else 0)
        endings.add(expected is None)
        if expected is None:
            assert (contents(owner.path), contents(agent.files)) == (ours, theirs), number
            owner.draft("discard", "agent", "--force")
            agent = owner.coder()
        else:
            assert contents(owner.path) == contents(agent.files) == expected, number
    assert endings == {True, False}
