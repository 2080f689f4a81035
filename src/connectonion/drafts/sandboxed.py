"""Running git on a draft's own repository. Its settings and hooks are the caller's, so this happens in a sandbox."""

import os
import shutil
import subprocess
from typing import IO

from connectonion.access.scope import SYSTEM_PATHS
from connectonion.core.text import printable
from connectonion.drafts.git import GitError, git_program, scratch_file
from connectonion.view.layout import SandboxLayout, Spec

_SECONDS = 120
_ERROR_BYTES = 300
_MEMORY_KIB = 4 << 20
# The commands that are run have no use for the caller's hooks or remotes, which could hold the draft's lock for long.
_SETTINGS = {"GIT_CONFIG_PARAMETERS": "'core.hooksPath=/dev/null' 'core.fsmonitor=false'", "GIT_ALLOW_PROTOCOL": ""}


def run_in_sandbox(
    folder: str, script: str, stdin: str, stdout: IO[bytes] | int = subprocess.DEVNULL, most_bytes: int = 1 << 30
) -> None:
    """Run a shell script that sees a draft's files and the system's programs, and nothing else. Raises GitError."""
    bubblewrap = shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    if bubblewrap is None:
        raise GitError("a draft's commits are read in a sandbox. Install bubblewrap: sudo apt install bubblewrap")
    programs = os.path.dirname(git_program())
    # No keeper masks the secrets here, so of /etc it gets only the list of libraries.
    system = (*(path for path in SYSTEM_PATHS if not path.endswith("/etc")), "/etc/ld.so.cache")
    spec = Spec(bubblewrap, "/bin/sh", 0, project=folder, home=os.path.expanduser("~"), write=(folder,))
    layout = SandboxLayout(spec._replace(system=system, search_path=programs))
    hidden = ["--tmpfs", home] if layout.shows(home := os.path.realpath(spec.home)) else []
    argv = [bubblewrap, *layout.arguments, *hidden, "--bind", folder, folder]
    argv += ["--die-with-parent", "--new-session", "--cap-drop", "ALL", "--chdir", folder, "--remount-ro", "/"]
    argv += ["/bin/sh", "-c", f"ulimit -f {most_bytes // 512}; ulimit -d {_MEMORY_KIB}; {script}"]
    environment = {"PATH": f"{programs}:/usr/bin:/bin", "GIT_DIR": ".git", "GIT_NO_REPLACE_OBJECTS": "1", "LC_ALL": "C"}
    environment |= _SETTINGS
    with scratch_file() as errors:
        try:
            given = os.fsencode(stdin)
            done = subprocess.run(argv, input=given, stdout=stdout, stderr=errors, env=environment, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise GitError(f"git had not finished in the draft after {_SECONDS} s") from None
        if done.returncode:
            errors.seek(0)
            raise GitError(f"git failed in the draft: {printable(os.fsdecode(errors.read(_ERROR_BYTES)).strip())}")
