"""Other systems' versions of the guarded programs, as folders to put first on PATH."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

_NEWEST = Path(__file__).parents[2] / ".tools" / "bin"


def newest(_folder=None):
    """coreutils 9.11, git 2.56 and ripgrep 15, which `make setup` installs."""
    if not _NEWEST.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba, and then `make setup`")
    return _NEWEST


def busybox(folder):
    """Alpine's programs."""
    folder.mkdir()
    program = shutil.which("busybox")
    for name in subprocess.check_output([program, "--list"], text=True).split():
        (folder / name).symlink_to(program)
    return folder


def posix(folder):
    """GNU's programs, made to stop at their first operand as BSD's do."""
    folder.mkdir()
    for name in ("cat", "head", "tail", "nl", "cut", "wc", "sort", "uniq", "grep", "sed", "diff", "file", "md5sum"):
        (folder / name).write_text(f'#!/bin/sh\nPOSIXLY_CORRECT=1 exec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


TOOLSETS = {"busybox": busybox, "newest": newest, "posix": posix}
