"""Keep a project's keys, callers and logs out of git, and out of the way of `git clean` and `git stash`."""

import os
from contextlib import suppress

from connectonion.core import store

# It ignores itself, or `git clean -fd` would delete it, and a second one all that it had protected.
_GITIGNORE = b"# Keys, callers and logs stay on this machine.\n*\n!host.yaml\n"
_EXPOSED_GITIGNORE = _GITIGNORE.replace(b"*\n", b"*\n!.gitignore\n")


def keep_out_of_git(project: str) -> None:
    """Write `.co/.gitignore` if it is missing, or if it is ours and `git clean` would delete it."""
    path = os.path.join(project, ".co", ".gitignore")
    if not os.path.lexists(path) or _would_be_cleaned(path):
        store.write_atomic(path, _GITIGNORE, 0o644)


def _would_be_cleaned(path: str) -> bool:
    """Whether it is ours in the form that does not ignore itself, and git does not track it."""
    with suppress(OSError), open(path, "rb") as file:
        if file.read(1024) == _EXPOSED_GITIGNORE:
            import subprocess  # few projects get this far

            folder, name = os.path.split(path)
            command = ["git", "-c", "core.fsmonitor=false", "ls-files", "--", name]
            return not subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return False
