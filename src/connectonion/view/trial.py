"""Try Landlock and a real sandbox, and say how to mend what fails. It needs a process of its own: see `probe.py`."""

import ctypes
import json
import os
import socket
import stat
from contextlib import ExitStack, suppress

from connectonion.access.known import SYSTEM_FOLDERS
from connectonion.helper.confine import SECCOMP_LIBRARY, working_landlock
from connectonion.view.keeper import Keeper
from connectonion.view.layout import Spec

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


def main(sample: str, bubblewrap: str | None, python: str) -> None:
    """Print the Landlock ABI that works for the file `sample`, and why a sandbox does not, if so."""
    landlock = working_landlock(sample)
    os.write(1, json.dumps([landlock, _try_sandbox(bubblewrap, python, landlock)]).encode())


def _try_sandbox(bubblewrap: str | None, python: str, landlock: int) -> str | None:
    """Build a real sandbox as its keeper would, and mask a file in it."""
    if bubblewrap is None:
        return "bubblewrap is not installed. Install it (sudo apt install bubblewrap) and restart the host"
    try:
        ctypes.CDLL(SECCOMP_LIBRARY)
    except OSError:
        return "libseccomp is not installed. Install it (sudo apt install libseccomp2) and restart the host"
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
