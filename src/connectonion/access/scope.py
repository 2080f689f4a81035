"""Scopes: what a caller may read, write and reach, and the paths that nobody may write."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from connectonion.access.credentials import gives_all_of
from connectonion.access.known import SYSTEM_FOLDERS
from connectonion.access.network import lists_all_of
from connectonion.access.paths import Resolved, UnknowableError, resolve, within
from connectonion.access.root import MACHINE, Root
from connectonion.access.secrets import Secrets
from connectonion.config.settings import Credential, Network

# The system's own files, which a `read` scope does not hide if every user of the machine may read them.
SYSTEM_PATHS = (
    *SYSTEM_FOLDERS,
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/loadavg", "/proc/uptime", "/proc/version"),
    *("/proc/stat", "/proc/vmstat", "/proc/diskstats", "/proc/swaps", "/proc/partitions", "/proc/mdstat"),
    *("/proc/pressure", "/proc/sys/fs", "/proc/sys/vm", "/proc/sys/net", "/proc/sys/kernel/pid_max", "/sys/fs/cgroup"),
    *("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"),
)
LONGEST_PATH = 4096
_COMMAND_LINE = re.compile(r"/proc/\d+(?:/task/\d+)?/cmdline\Z")
# What the kernel tells every user about a process or the network: limits and counters, and no text of the process's.
_PROCESS_REPORT = re.compile(
    r"/proc/(?:\d+|self)(?:/task/\d+)?/(?:limits|status|statm?|comm|cgroup|sched|schedstat|oom_score(?:_adj)?|mounts"
    r"|net/(?:dev|route|snmp|netstat|sockstat|tcp|udp)6?)"
)
_STDIN = ("/proc/self/fd/0", "/dev/fd/0")


class Protected(NamedTuple):
    """A real, existing file or folder that callers may not write, because it leads to code that runs as the owner."""

    path: str
    reason: str  # completes "PATH is read-only, because ..."


@dataclass(frozen=True, slots=True)
class Scope:
    """One caller's bounds, as real absolute paths. Callers with equal scopes see the same files.

    Where a `write` path and a protected path both hold a file, the longer one decides, and a tie is read-only.
    Secrets are hidden and each `.git` is read-only at any depth, so neither is listed in `protected`. With `draft`,
    a path in the project means the caller's own copy, where neither rule applies.
    """

    secrets: Secrets = field(compare=False)
    read: tuple[str, ...] | None = None  # includes `write`; None has no bound
    write: tuple[str, ...] = ()
    network: Network = False
    protected: tuple[Protected, ...] = ()  # only those inside a `write` path
    denied_writes: tuple[str, ...] = ()  # in the form of `secrets:`
    names_are_open: bool = False  # `read` bounds the contents of files, and not their names and sizes
    sandbox_read: tuple[str, ...] = ()  # where `read` is None: what a sandboxed command reads beside the project
    is_guest: bool = False
    draft: bool = False
    env: tuple[tuple[str, str], ...] = ()  # this and the next two are for sandboxed commands, as in a role
    pass_env: tuple[str, ...] = ()
    credentials: tuple[Credential, ...] = ()

    @property
    def project(self) -> str:
        return self.secrets.project

    @property
    def root(self) -> Root:
        """The machine's own root. `InsideView` gives a scope's paths their meaning in a view."""
        return MACHINE

    @property
    def in_place(self) -> tuple[str, ...]:
        """The `write` paths that are the machine's own files, and not a draft's."""
        return tuple(root for root in self.write if not self.is_in_draft(root))

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts that `network` or a credential lists."""
        listed = () if isinstance(self.network, bool) else self.network
        return (*listed, *(host for each in self.credentials for host in each.hosts)) if self.credentials else listed

    def keeps_reach_of(self, old: "Scope") -> bool:
        """Whether it has every host, variable and credential that an earlier scope had. A value may have changed."""
        has_hosts = self.network is True or (old.network is not True and lists_all_of(self.hosts, old.hosts))
        has_variables = {*dict(old.env), *old.pass_env} <= {*dict(self.env), *self.pass_env}
        return (
            has_hosts
            and has_variables
            and all(any(gives_all_of(new, each) for new in self.credentials) for each in old.credentials)
        )

    def is_in_draft(self, path: str) -> bool:
        return self.draft and within(path, self.project)

    def for_sandbox(self) -> "Scope":
        """The scope of a sandboxed command, which reads the project where `read` sets no bound."""
        if not self.lists_everything:
            return self
        read = tuple(dict.fromkeys([self.project, *self.sandbox_read, *self.write])) if self.read is None else self.read
        return replace(self, read=read, names_are_open=False)

    def reads_all_of(self, path: str) -> bool:
        """Whether a real path is in bounds with everything below it, which a system folder is not."""
        return self.read is None or _innermost(path, self.read) is not None

    def why_unreadable(self, path: str) -> str | None:
        """Why a real path's contents are out of bounds, or None. It does not check for secrets."""
        if self.is_guest and path.endswith("/cmdline") and _COMMAND_LINE.search(path):
            return "is another program's command line, which may hold a password. Use ps"
        if self.reads_all_of(path) or self._is_system(path):
            return None
        return f"is outside what this caller may read ({', '.join(self.read or ()) or 'nothing'})"

    def why_unlisted(self, path: str) -> str | None:
        """Why a real path's size, or a folder's names, are out of bounds, or None."""
        return None if self.names_are_open else self.why_unreadable(path)

    @property
    def lists_everything(self) -> bool:
        return self.names_are_open or self.read is None

    def why_unwritable(self, path: str, *, is_public: bool = False) -> str | None:
        """Why a real path, which need not exist, may not be written, or None. `is_public` skips the secret check."""
        root = _innermost(path, self.write)
        if root is None:
            return f"is outside what this caller may write ({', '.join(self.write) or 'nothing'})"
        if self._is_denied(path):
            return "is read-only, because an `Edit` or `Write` rule in host.yaml denies it"
        if self.is_in_draft(path):
            return None
        if ".co" in path.split("/") or (not is_public and self.secrets.covers(path)):
            return "is a secret or a host's own file, which no caller may write"
        if ".git" in path[len(root) :].lower().split("/"):
            return "is git's own, and read-only unless `write` names that .git"
        for held in self.protected:
            if within(path, held.path) and within(held.path, root):
                return f"is read-only, because {held.reason}"
        return None

    def can_change(self, path: str, cwd: str = "/") -> bool:
        """Whether a caller with this scope could change what a path leads to: the file, or a link on the way."""
        try:
            real, links, _ = resolve(path, cwd)
        except UnknowableError:  # through /proc, where a sandbox's private /tmp can be reached
            return True
        return any(map(self._is_writable_in_sandbox, (real, *links)))

    def _is_writable_in_sandbox(self, path: str) -> bool:
        """Whether a sandboxed command could write a path. No name stops it: it can make a new `.git` or `.env`."""
        root = _innermost(path, self.write)
        held = [*(held.path for held in self.protected), os.path.join(self.project, ".co")]
        if root is None or self.is_in_draft(path):
            return False
        return not any(within(path, each) and within(each, root) for each in held)

    def _is_denied(self, path: str) -> bool:
        return bool(self.denied_writes) and self.secrets.path_list(self.denied_writes).covers(path)

    def _is_system(self, path: str) -> bool:
        """Whether a path is one of the system's own files, which every user of the machine may read."""
        if path in _STDIN or (path.startswith("/proc/") and _PROCESS_REPORT.fullmatch(path)):
            return True
        root = _innermost(path, SYSTEM_PATHS)
        if root is None or any(within(path, own) and within(own, root) for own in (self.project, self.secrets.home)):
            return False  # a container's project is often /usr/src/app
        while within(path, root):
            if os.path.exists(path) and not os.stat(path).st_mode & stat.S_IROTH:
                return False
            path = os.path.dirname(path)
        return True


def real_paths(paths: Iterable[str], project: str) -> dict[str, Resolved]:
    """Where each path of a `read` or `write` key leads."""
    found = {}
    for path in paths:
        with suppress(UnknowableError):  # it goes through some process's /proc folder
            found[path] = resolve(os.path.expanduser(path), project)
    return found


def host_code(search_path: Iterable[str]) -> tuple[Protected, ...]:
    """Where this process finds the code that it runs: its script, its imports and the programs on its PATH."""
    imports = "the host imports from {}. Start it with `python -P`, or with a `co` from outside the project's venv"
    found: list[Protected] = []
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        found += _protect(script, "{} is the host's own script")
    for folder in (*sys.path, sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__))):
        found += _protect(folder, imports)
    for folder in search_path:
        # A venv's programs run whatever its site-packages hold.
        is_venv = os.path.isfile(os.path.join(folder, os.pardir, "pyvenv.cfg"))
        found += _protect(os.path.dirname(folder.rstrip("/")) if is_venv else folder, "{} is on the host's PATH")
    return tuple(dict.fromkeys(found))


def _protect(path: str, reason: str) -> Iterator[Protected]:
    """The paths to make read-only, so that a caller cannot replace or redirect this one.

    A mount can hold neither a link nor a missing file in place, so the folder around one is protected instead.
    """
    path = os.path.abspath(path)
    real, links, _ = resolve(path, "/")
    while not os.path.exists(real):
        real = os.path.dirname(real)
    for held in (real, *map(os.path.dirname, links)):
        yield Protected(held, reason.format(path))


def _innermost(path: str, roots: Iterable[str]) -> str | None:
    found = None
    for root in roots:  # a plain loop, since a copy asks for each file
        if within(path, root) and len(root) > len(found or ""):
            found = root
    return found
