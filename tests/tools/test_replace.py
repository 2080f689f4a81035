"""What a file keeps when `write`, `edit` or a copy gives it new contents."""

import os
import struct
import subprocess
import sys

import pytest

from connectonion.tools import files
from connectonion.tools.receiver import Receiver
from connectonion.tools.sender import Sender, Source
from support.file_tools import Tools
from support.trees import contents, plant

ACL = "system.posix_acl_access"
# user::rw- user:4242:rw- group::r-- mask::rw- other::---, as the kernel stores it
RULES = struct.pack("<I" + "HHi" * 5, 2, 1, 6, -1, 2, 6, 4242, 4, 4, -1, 16, 6, -1, 32, 0, -1)


def by_copy(root, path):
    plant(root, {"source": "new"})
    stream = Sender([Source(Tools(root).scope, "source")], recursive=False).stream()
    Receiver(Tools(root).scope, path, ["source"], recursive=False).receive(stream)
    (root / "source").unlink()


WAYS = {
    "write": lambda root, path: Tools(root).write(path, "new"),
    "edit": lambda root, path: Tools(root).edit(path, "the old", "new"),
    "copy": by_copy,
}


@pytest.mark.parametrize("way", WAYS)
def test_attributes_are_kept_and_none_is_gained(tmp_path, way):
    plant(tmp_path, {"shared": "the old", "plain": "the old"})
    attributes = {ACL: RULES, "user.origin": b"\0here"}
    for name, value in attributes.items():
        os.setxattr(tmp_path / "shared", name, value)
    os.setxattr(tmp_path, "system.posix_acl_default", RULES)
    for name, expected in (("shared", attributes), ("plain", {})):
        path, before = tmp_path / name, (tmp_path / name).stat()
        WAYS[way](tmp_path, name)
        assert {key: os.getxattr(path, key) for key in attributes if key in os.listxattr(path)} == expected
        assert (path.read_text(), path.stat().st_mode) == ("new", before.st_mode)
        assert path.stat().st_ino != before.st_ino  # replaced in one step


@pytest.mark.parametrize("way", WAYS)
def test_a_second_hard_link_gets_the_new_contents(tmp_path, way):
    os.link(plant(tmp_path, {"one": "the old"}) / "one", tmp_path / "two")
    (tmp_path / "one").chmod(0o6755)
    WAYS[way](tmp_path, "one")
    assert not (tmp_path / "two").stat().st_mode & 0o7000
    assert contents(tmp_path) == {"one": "new", "two": "new"}
    assert (tmp_path / "one").samefile(tmp_path / "two")


@pytest.mark.parametrize("name", ["env.py", "env.local.ts", "env.d.ts", "notes.tfstat"])
def test_the_temporary_file_is_no_secret_and_a_stopped_write_changes_nothing(tmp_path, name):
    os.link(plant(tmp_path, {name: "old"}) / name, tmp_path / "two")
    scope = Tools(tmp_path).scope
    writing = files.write(scope, name, "new")
    next(writing)
    [temporary] = set(os.listdir(tmp_path)) - {name, "two"}
    assert not scope.secrets.covers(str(tmp_path / temporary))
    writing.close()
    assert contents(tmp_path) == {name: "old", "two": "old"}


CONFINED = """
import os, sys
from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.tools import files
scope = Scope(Secrets(os.getcwd(), "/nowhere"), None, (os.getcwd(),))
for path in ("locked/f", "read-only/f", "mounted"):
    list(files.edit(scope, path, "old", "a longer one"))
open("small/f", "w").write("old")
os.link("small/f", "small/g")
try:
    list(files.write(scope, "small/f", "x" * 700_000))
except OSError as error:
    print(error.strerror, open("small/g").read(), sorted(os.listdir("small")))
"""


def test_a_file_that_cannot_be_renamed_over_is_written_in_place_unless_the_disk_is_full(tmp_path):
    plant(tmp_path, {"locked/f": "old", "read-only/f": "old", "mounted": "old", "small": None})
    (tmp_path / "locked").chmod(0o555)
    wrapper = ["bwrap", "--dev-bind", "/", "/", "--cap-drop", "ALL", "--size", "1048576", "--tmpfs", tmp_path / "small"]
    for option, path in (("--ro-bind", "read-only"), ("--bind", "read-only/f"), ("--bind", "mounted")):
        wrapper += [option, tmp_path / path, tmp_path / path]
    said = subprocess.check_output([*wrapper, sys.executable, "-c", CONFINED], cwd=tmp_path, text=True)
    (tmp_path / "locked").chmod(0o755)
    assert said == "No space left on device old ['f', 'g']\n"
    assert contents(tmp_path) == dict.fromkeys(["locked/f", "read-only/f", "mounted"], "a longer one") | {"small": None}
