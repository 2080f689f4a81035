"""Drafts on a disk that really fills. The scenario runs as a script, in a mount namespace with two small tmpfs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from connectonion.core.errors import UserError
from support.drafts import Owned, contents

_ON_SMALL_DISKS = (
    'for d in app home; do mount -t tmpfs -o size=$3 tmpfs "$1/$d"; set -- "$1" "$2" 40m; done; exec $2 $0 $1'
)


def test_full_disks(tmp_path):
    for name in ("app", "home"):
        (tmp_path / name).mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", _ON_SMALL_DISKS, __file__, tmp_path]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "tests"), "HOME": f"{tmp_path}/home"}
    subprocess.run([*command, sys.executable, "4m"], env=environment, check=True, timeout=120)


def scenario(folder):
    owner = Owned(folder / "app", {"a": "a\n", "b": "b\n", ".gitignore": "filler\n"})
    agent, before = owner.coder(), contents(owner.path)
    agent.sh("echo x >> a; rm b; mkdir new; head -c 2M /dev/urandom > new/big; echo z > z")
    owner.sh("head -c 3M /dev/zero > filler")
    assert (
        "cannot write new/big: No space left on device. Nothing was changed"
        in owner.draft("apply", "agent", code=1).err
    )
    (owner.path / "filler").unlink()
    assert contents(owner.path) == before and not (owner.path / "new").exists()

    owner.sh("cat /dev/zero > ~/filler || truncate -s -1M ~/filler")
    agent.sh("echo y >> a")
    assert "disk_free_bytes" in owner.draft("apply", "agent", code=1).err and contents(owner.path) == before
    with pytest.raises(UserError, match="disk_free_bytes"):
        owner.coder("second")
    owner.sh("rm ~/filler")
    owner.draft("apply", "agent")
    assert contents(owner.path) == contents(agent.files) == contents(owner.coder("second").files)


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
