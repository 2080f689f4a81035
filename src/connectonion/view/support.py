"""What this machine can confine, found by trying it, and how to mend what it cannot."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from connectonion.helper.confine import SECCOMP_LIBRARY
from connectonion.view.layout import ISOLATION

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
_LANDLOCK_GAPS = {3: "truncation", 4: "TCP"}  # by the ABI that closed each


class Support(NamedTuple):
    """Which kinds of confinement work on this machine."""

    landlock: int = 0  # the ABI; 0 for none
    bubblewrap: str | None = None  # its path, if it works
    problem: str | None = None  # why it does not, and the fix

    def status(self, mode: str) -> dict[str, Any]:
        """The fields of `co status`."""
        enforced = ["sandbox_processes", "sandbox_memory_bytes", "sandbox_tmp_bytes"] if self.bubblewrap else []
        return {"sandbox": self.describe(mode), "sandbox_limits": enforced, "sandbox_problem": self.problem}

    def describe(self, mode: str) -> str:
        """What stands behind the shipped entries, under host.yaml's `sandbox` setting."""
        gaps = " or ".join(gap for abi, gap in _LANDLOCK_GAPS.items() if self.landlock < abi)
        if mode == "off":
            return "off (set in host.yaml)"
        if self.bubblewrap:
            return "bubblewrap and landlock" if self.landlock else "bubblewrap (this system has no Landlock)"
        if not self.landlock:
            return "unavailable (this system has no Landlock), so the guards stand alone"
        return f"landlock (files only: this kernel cannot stop {gaps})" if gaps else "landlock"

    def unmet_requirement(self, mode: str) -> str | None:
        """Why a host with this `sandbox` setting must not start, or None."""
        if mode == "required" and not (self.landlock or self.bubblewrap):
            return f"host.yaml has `sandbox: required`, but this system has no Landlock, and {self.problem}"
        return None


def landlock_sample(project: str) -> str:
    """A file on the project's file system, with which to try Landlock."""
    settings = os.path.join(project, ".co", "host.yaml")
    return os.path.realpath(settings if os.path.isfile(settings) else sys.executable)


def try_bubblewrap() -> Support:
    """Confine a real process with it. The result says nothing of Landlock."""
    if sys.platform != "linux":
        return Support(problem="the sandbox needs Linux. Run the host in a Linux virtual machine")
    program = shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    if program is None:
        return Support(
            problem="bubblewrap is not installed. Install it (sudo apt install bubblewrap) and restart the host"
        )
    try:
        ctypes.CDLL(SECCOMP_LIBRARY)
    except OSError:
        return Support(
            problem="libseccomp is not installed. Install it (sudo apt install libseccomp2) and restart the host"
        )
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    command = [program, *ISOLATION, "--unshare-net", "--as-pid-1", *mounts, "/bin/sh", "-c", "echo $$"]
    try:
        tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Support(problem=f"{program} does not run ({error}). Install bubblewrap again")
    if tried.stdout == b"1\n":
        return Support(bubblewrap=program)
    said = tried.stderr.decode(errors="replace").strip().partition("\n")[0]
    return Support(problem=f"bubblewrap cannot make a sandbox here ({said}). {_fix()}")


def _fix() -> str:
    for name, forbidding, fix in _SETTINGS:
        with suppress(OSError), open(f"/proc/sys/{name}") as setting:
            if setting.read().strip() == forbidding:
                return fix
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return _CONTAINER_FIX
    return "Let the host's user make user namespaces and mount /proc; a systemd unit or a container may forbid them"
