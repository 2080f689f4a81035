"""Find and end every process of one call."""

import os
import time
from _signal import SIGCONT, SIGKILL, SIGTERM  # type: ignore[import-not-found]  # `signal` would load `enum`

TERM_SECONDS = 1.0
_KILL_SECONDS = 0.5  # a process stuck in the kernel is not waited for
_MOST_NAMED = 64  # the others are found through these, by their session or their parent

Table = dict[int, tuple[int, int, bytes]]  # pid -> parent, session, state


def live_processes() -> Table | None:
    """Every live process of the machine, or None on a system without /proc."""
    if not os.path.exists("/proc/self/stat"):
        return None
    table = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                state, parent, _, session = file.read(512).rpartition(b")")[2].split(None, 4)[:4]
        except (OSError, ValueError):
            continue
        if state != b"Z":
            table[int(name)] = int(parent), int(session), state
    return table


def is_busy(sessions: list[int]) -> bool:
    """Whether a process of these sessions runs, or waits for a processor or a disk."""
    return any(session in sessions and state in b"RD" for _, session, state in (live_processes() or {}).values())


def name_members(sessions: list[int], pipes: list[int]) -> str:
    """The processes that these commands have left, each as `pid:start`, which no later process can share."""
    members = sorted(Ending(sessions, pipes).members(live_processes() or {}))
    return " ".join(f"{pid}:{_start_of(pid)}" for pid in members[:_MOST_NAMED])


def has_other_children(known: set[int]) -> bool:
    """Whether this process may have adopted any. If not, its commands have left nothing, and no table need be read."""
    try:
        with open("/proc/thread-self/children", "rb") as children:
            return not known.issuperset(map(int, children.read().split()))
    except OSError:  # not every kernel lists them
        return True


def sessions_of(names: str) -> list[int]:
    """The sessions of those processes of `name_members` that are still running."""
    table = live_processes() or {}
    named = {int(pid): start for pid, _, start in (name.partition(":") for name in names.split()) if pid.isdecimal()}
    return [table[pid][1] for pid, start in named.items() if pid in table and start and _start_of(pid) == start]


def _start_of(pid: int) -> str:
    """When a process started: the ticks since boot, and that boot's id. Empty if it has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file, open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return (file.read().rpartition(b")")[2].split()[19] + b"-" + boot.read(8)).decode()
    except (OSError, IndexError):
        return ""


def is_read_awaited(pipe: int) -> bool:
    """Whether a process has the pipe with this inode as its stdin, and sleeps in a read of it."""
    for pid in live_processes() or ():
        try:
            if os.readlink(f"/proc/{pid}/fd/0") == f"pipe:[{pipe}]":
                with open(f"/proc/{pid}/wchan", "rb") as sleeping_in, open(f"/proc/{pid}/syscall", "rb") as call:
                    if b"pipe_read" in sleeping_in.read() and call.read().split()[1:2] == [b"0x0"]:
                        return True
        except OSError:
            continue
    return False


class Ending:
    """Ends one call's processes: SIGTERM, a short wait, and then SIGKILL.

    Each command leads a session. A child that has left that session is found through its parents.
    """

    def __init__(self, sessions: list[int], pipes: list[int]) -> None:
        self._sessions = set(sessions)
        self._pipes = {f"pipe:[{inode}]" for inode in pipes}
        self._warned: set[int] = set()
        self._kill_at = time.monotonic() + TERM_SECONDS

    def advance(self, table: Table | None) -> bool:
        """Signal what is left, and say whether it is over."""
        overdue = time.monotonic() - self._kill_at
        targets = {-session for session in self._sessions} if table is None else self.members(table)
        # The commands go first: a shell that saw its child end would otherwise go on, and never run its trap.
        ordered = sorted(targets, key=lambda target: (target not in self._sessions, target))
        left = [target for target in ordered if self._signal(target, kill=overdue >= 0)]
        return not left or overdue > _KILL_SECONDS

    def members(self, table: Table) -> set[int]:
        own = os.getpid()
        orphans = [pid for pid, (parent, session, _) in table.items() if parent == own or session == pid]
        members = set(filter(self._holds_our_pipe, orphans))
        while True:
            self._sessions.update(table[pid][1] for pid in members)
            found = {pid for pid, (up, session, _) in table.items() if session in self._sessions or up in members}
            if found <= members:
                return members
            members |= found

    def _holds_our_pipe(self, pid: int) -> bool:
        """Whether a process writes to the call's pipes. This finds one that left its session, or was never reported."""
        for fd in (1, 2):
            try:
                if os.readlink(f"/proc/{pid}/fd/{fd}") in self._pipes:
                    return True
            except OSError:
                continue
        return False

    def _signal(self, target: int, *, kill: bool) -> bool:
        try:
            if kill or target in self._warned:
                os.kill(target, SIGKILL if kill else 0)
            else:
                self._warned.add(target)
                os.kill(target, SIGTERM)
                os.kill(target, SIGCONT)
        except OSError:
            return False
        return True
