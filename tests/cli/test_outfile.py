"""The file that `--out` writes."""

import os
import subprocess

import pytest

from support.hosts import CO


@pytest.mark.parametrize("name", ["n" * 255, "漢" * 85], ids=["ASCII", "three bytes a character"])
def test_the_longest_name_that_a_file_can_have_works(box, tmp_path, name):
    done = box.call("echo hi", options=["--out", name], cwd=tmp_path)
    assert (done.returncode, {path.name: path.read_text() for path in tmp_path.iterdir()}) == (0, {name: "hi\n"})


@pytest.mark.parametrize(("name", "fd"), [("/dev/stdout", 1), ("/dev/stderr", 2), ("/dev/fd/3", 3), ("link", 1)])
def test_a_file_that_the_shell_opened_is_added_to_and_not_replaced(box, tmp_path, name, fd):
    (tmp_path / "link").symlink_to("/dev/stdout")
    script = f'{{ echo before >&{fd}; "$0" call --out {name} "$1" echo hi; echo after >&{fd}; }} {fd}> log'
    subprocess.run(["bash", "-ec", script, CO, box.address], cwd=tmp_path, env=box.env, check=True)
    assert (tmp_path / "log").read_text() == "before\nhi\nafter\n"


@pytest.mark.parametrize(("name", "code", "why"), [("kept", 2, "Permission denied"), ("/dev/full", 1, "No space left")])
def test_a_target_that_cannot_be_written_is_named(box, tmp_path, name, code, why):
    (tmp_path / "kept").touch(0o444)
    without_roots_rights = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*without_roots_rights, CO, "call", "--out", name, box.address, "echo hi"]
    done = subprocess.run(command, cwd=tmp_path, env=box.env, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "kept").read_text()) == (code, "")
    assert done.stderr.startswith(f"co: cannot write {name}: {why}")
