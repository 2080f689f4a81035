"""Options for `Host` that take a wall away, as an older kernel or a container does, or change the host's user."""

import os
import sys

_FAILING = """
import ctypes, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
for call in sys.argv[1].split(","):
    assert not seccomp.seccomp_rule_add(rules, 0x50026, seccomp.seccomp_syscall_resolve_name(call.encode()), 0)
assert not seccomp.seccomp_load(rules)
os.execvp(sys.argv[2], sys.argv[2:])
""".strip()


def without(*calls):
    """A wrapper under which these system calls fail with ENOSYS."""
    return [sys.executable, "-S", "-c", _FAILING, ",".join(calls)]


WALLS = {
    "bubblewrap": [],
    "landlock": without("pivot_root"),
    "neither": without("pivot_root", "landlock_create_ruleset"),
}
_MAPPED = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
USERS = {"root": [], "ordinary": _MAPPED} if os.geteuid() == 0 else {"root": ["unshare", "-r"], "ordinary": []}
