"""Find out what this machine can confine by trying it, and say how to mend what it cannot."""

import ctypes
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from typing import TYPE_CHECKING

from connectonion.core import modules
from connectonion.helper import link
from connectonion.helper.confine import SECCOMP_LIBRARY, working_landlock

if TYPE_CHECKING:
    from connectonion.gate.confinement import Support

# The interpreter itself, since a venv's link to it may not show inside a sandbox.
PYTHON = modules.base_python()
_PROBE_SECONDS = 30
# A kernel setting, the value with which it forbids user namespaces, and the fix.
_SETTINGS = (
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "Load Ubuntu's profile for it: sudo apt install apparmor-profiles && sudo ln -s "
        "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && sudo systemctl reload apparmor",
    ),
    ("kernel/unprivileged_userns_clone", "0", "Allow user namespaces: sudo sysctl kernel.unprivileged_userns_clone=1"),
    ("user/max_user_namespaces", "0", "Allow user namespaces: sudo sysctl user.max_user_namespaces=10000"),
)
_CONTAINER_FIX = (
    "Start the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined"
)


@cache
def probe(project: str) -> "Support":
    """Which kinds of confinement work for a project. It is tried once, in a process of its own."""
    from connectonion.gate.confinement import Support  # that process has no use for the gate

    if sys.platform != "linux":
        return Support(problem="the sandbox needs Linux. Run the host in a Linux virtual machine")
    settings = os.path.join(project, ".co", "host.yaml")
    sample = os.path.realpath(settings if os.path.isfile(settings) else sys.executable)  # on the project's file system
    program = shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    command = modules.command(sys.executable, "view.probe", f"*{(sample, program, PYTHON)!a}")
    try:
        tried = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=link.environment(), timeout=_PROBE_SECONDS
        )
        landlock, problem = json.loads(tried.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Support(problem=f"the process that tries the sandbox failed ({error}). Check that {sys.executable} runs")
    return Support(landlock, None if problem else program, problem)


def main(sample: str, bubblewrap: str | None, python: str) -> None:
    """Print the Landlock ABI that works for the file `sample`, and why a sandbox does not, if so."""
    landlock = working_landlock(sample)
    print(json.dumps([landlock, _try_sandbox(bubblewrap, python, landlock)]), flush=True)


def _try_sandbox(bubblewrap: str | None, python: str, landlock: int) -> str | None:
    """Build a real sandbox as its keeper would, and mask a file in it."""
    if bubblewrap is None:
        return "bubblewrap is not installed. Install it (sudo apt install bubblewrap) and restart the host"
    try:
        ctypes.CDLL(SECCOMP_LIBRARY)
    except OSError:
        return "libseccomp is not installed. Install it (sudo apt install libseccomp2) and restart the host"
    from connectonion.access.known import SYSTEM_FOLDERS
    from connectonion.view.keeper import Keeper
    from connectonion.view.layout import Spec

    spec = Spec(bubblewrap, python, landlock, project="/project", home="/home/probe", system=SYSTEM_FOLDERS)
    spec = spec._replace(search_path=os.defpath, processes=16, memory_bytes=1 << 30, tmp_bytes=1 << 20)
    ours, theirs = socket.socketpair()
    try:
        with ours, ExitStack() as cleanup:
            Keeper(spec, theirs.detach(), cleanup).take([("mask", "/etc/passwd")])
    except OSError as error:
        return f"bubblewrap cannot make a sandbox here ({error}). {_fix(bubblewrap)}"
    return None


def _fix(bubblewrap: str) -> str:
    if os.stat(bubblewrap).st_mode & stat.S_ISUID:
        return f"Its masks need user namespaces, so take the setuid bit off: sudo chmod u-s {bubblewrap}"
    for name, forbidding, fix in _SETTINGS:
        with suppress(OSError), open(f"/proc/sys/{name}") as setting:
            if setting.read().strip() == forbidding:
                return fix
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return _CONTAINER_FIX
    return "Let the host's user make user namespaces and mount /proc; a systemd unit or a container may forbid them"
