"""Have the kernel bound a sandbox's processes and inotify watches. `watchdog.py` enforces the other limits."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from connectonion.helper.confine import at_most

_HOST_GROUP = "/co-host"


def kernel_is_at_least(*release: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= release


def kernel_counts_processes() -> bool:
    """Whether RLIMIT_NPROC counts a sandbox's own processes. Before Linux 5.14 it counts all of a user's."""
    return kernel_is_at_least(5, 14)


def _own_group() -> str:
    """The folder of the control group that counts this process."""
    with open("/proc/self/cgroup") as file:
        own = {kind: path.strip() for _, kind, path in (line.split(":", 2) for line in file)}
    return f"/sys/fs/cgroup/pids{own['pids']}" if "pids" in own else f"/sys/fs/cgroup{own.get('', '')}"


def enter_delegated_group() -> None:
    """Prepare the control group that systemd gave this host, so that `process_group` works under cgroup v2.

    There, a group passes a controller on only while it holds no process itself. So the host moves one group down.
    """
    unit = _own_group()
    with suppress(OSError), open(f"{unit}/cgroup.subtree_control", "r+") as controllers:
        os.makedirs(unit + _HOST_GROUP, exist_ok=True)
        _write(f"{unit}{_HOST_GROUP}/cgroup.procs", os.getpid())
        controllers.write("+pids")


@contextmanager
def process_group(limit: int) -> Iterator[str | None]:
    """A new control group for a sandbox, if one can be made. Root needs it, as RLIMIT_NPROC spares root."""
    parent = _own_group().removesuffix(_HOST_GROUP)
    group, is_ready = f"{parent}/co-sandbox-{os.urandom(6).hex()}", False
    with suppress(OSError):
        if os.path.exists(f"{parent}/cgroup.procs"):
            os.mkdir(group)
            _write(f"{group}/pids.max", limit)
            is_ready = True
    try:
        yield group if is_ready else None
    finally:
        with suppress(OSError):
            os.rmdir(group)


def join(group: str, pid: int) -> None:
    with suppress(OSError):  # the watchdog counts processes too
        _write(f"{group}/cgroup.procs", pid)


def raise_processes(spawner: int, group: str | None, limit: int) -> None:
    if group:
        _write(f"{group}/pids.max", limit)
    if kernel_counts_processes():
        resource.prlimit(spawner, resource.RLIMIT_NPROC, at_most(resource.RLIMIT_NPROC, limit))


def share_inotify(sandboxes: int) -> None:
    """Bound what this user namespace takes of its user's inotify quota: a quarter, and half between several."""
    for kind in ("watches", "instances"):
        with suppress(OSError), open(f"/proc/sys/fs/inotify/max_user_{kind}") as quota:
            _write(f"/proc/sys/user/max_inotify_{kind}", max(int(quota.read()) // max(4, 2 * sandboxes), 4))


def _write(path: str, number: int) -> None:
    with open(path, "w") as file:
        file.write(str(number))
