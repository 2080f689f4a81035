"""Running git on a draft's own repository. Its settings and hooks are the caller's, so this happens in a sandbox."""

import os
import shutil
import subprocess
from typing import IO

from connectonion.access.scope import SYSTEM_PATHS
from connectonion.core.text import printable
from connectonion.drafts.git import GitError, git_program, scratch_file
from connectonion.view.layout import ISOLATION

_SECONDS = 120
_ERROR_BYTES = 300


def run_in_sandbox(
    folder: str, script: str, stdin: str, stdout: IO[bytes] | int = subprocess.DEVNULL, most_bytes: int = 1 << 30
) -> None:
    """Run a shell script that sees a draft's files and the system's programs, and nothing else. Raises GitError."""
    bubblewrap = shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    if bubblewrap is None:
        raise GitError("a draft's commits are read in a sandbox. Install bubblewrap: sudo apt install bubblewrap")
    programs = os.path.dirname(os.path.realpath(git_program()))
    shown = [path for path in SYSTEM_PATHS if path.split("/")[1] not in ("proc", "dev", "etc", "private")]
    shown += [programs, *(f"{os.path.dirname(programs)}/{part}" for part in ("lib", "libexec"))]
    argv = [bubblewrap, *ISOLATION, "--unshare-net", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    argv += [word for path in shown for word in ("--ro-bind-try", path, path)]
    argv += ["--dev", "/dev", "--bind", folder, "/draft", "--chdir", "/draft", "--remount-ro", "/"]
    argv += ["/bin/sh", "-c", f"ulimit -f {most_bytes // 512}; {script}"]
    environment = {"PATH": f"{programs}:/usr/bin:/bin", "GIT_DIR": ".git", "GIT_NO_REPLACE_OBJECTS": "1", "LC_ALL": "C"}
    with scratch_file() as errors:
        try:
            given = os.fsencode(stdin)
            done = subprocess.run(argv, input=given, stdout=stdout, stderr=errors, env=environment, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise GitError(f"git had not finished in the draft after {_SECONDS} s") from None
        if done.returncode:
            errors.seek(0)
            raise GitError(f"git failed in the draft: {printable(os.fsdecode(errors.read(_ERROR_BYTES)).strip())}")
