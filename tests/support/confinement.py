"""Options for `Host` that take confinement away, as an older kernel or a container does, or change the host's user."""

import os
import shlex
import subprocess
import sys

import connectonion

_FAILING = """
import ctypes, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
assert not seccomp.seccomp_attr_set(rules, 2, 0x7FFF0000)  # let 32-bit programs run
for call in sys.argv[1].split(","):
    assert not seccomp.seccomp_rule_add(rules, 0x50026, seccomp.seccomp_syscall_resolve_name(call.encode()), 0)
assert not seccomp.seccomp_load(rules)
os.execvp(sys.argv[2], sys.argv[2:])
""".strip()


def without(*calls):
    """A wrapper under which these system calls fail with ENOSYS."""
    return [sys.executable, "-S", "-c", _FAILING, ",".join(calls)]


CONFINEMENTS = {
    "bubblewrap": [],
    "landlock": without("pivot_root"),
    "neither": without("pivot_root", "landlock_create_ruleset"),
}

# Root becomes `nobody`. In a mount namespace of its own, the private folders on the way to its arguments are opened.
_AS_NOBODY = """
import os, subprocess, sys
from pathlib import Path
owned = [os.getcwd(), os.environ["HOME"]]
needed = [Path(path).resolve() for path in (*owned, sys.base_prefix, *sys.argv[1].split(":"))]
for closed in sorted({folder for path in needed for folder in path.parents if not folder.stat().st_mode & 1}):
    old = os.open(closed, os.O_PATH)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", closed], check=True)
    for name in {path.relative_to(closed).parts[0] for path in needed if closed in path.parents}:
        (closed / name).mkdir()
        subprocess.run(["mount", "-c", "--rbind", f"/proc/{os.getpid()}/fd/{old}/{name}", closed / name], check=True)
subprocess.run(["chown", "-hR", "65534:65534", *owned], check=True)
os.chdir(owned[0])
os.execvp("setpriv", ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *sys.argv[2:]])
"""
if os.geteuid() == 0:
    _CODE = f"{sys.prefix}:{os.path.dirname(connectonion.__file__)}"
    USERS = {"root": [], "ordinary": ["unshare", "--mount", sys.executable, "-S", "-c", _AS_NOBODY, _CODE]}
else:
    USERS = {"root": ["unshare", "--map-root-user"], "ordinary": []}
OWN_MOUNTS = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


def mount_in(host, *arguments):
    """Run `mount` for a host that was started under OWN_MOUNTS."""
    user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    subprocess.run(["nsenter", "-t", str(host.process.pid), "--mount", *user, "mount", *arguments], check=True)


def with_mounts(*binds):
    """A wrapper that first mounts each (source, target) in a namespace of the host's own."""
    script = "".join(f"mount --bind {shlex.join(map(str, bind))} && " for bind in binds) + 'exec "$@"'
    return [*OWN_MOUNTS, "sh", "-c", script, "sh"]
