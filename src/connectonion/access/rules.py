"""Tell a secret by its name and its path alone: the shipped list and the owner's."""

import copy
import fnmatch
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from connectonion.access import known
from connectonion.access.mounts import MountTable
from connectonion.access.paths import prefixes, scan_folder, within

_WILDCARD = re.compile(r"[*?\[]")
_PROCESS_MEMORY = re.compile(r"/proc/(?:[^/]+(?:/task/[^/]+)?/(?:environ|mem)|kcore|vmcore|kmsg|keys)\Z")
# The command's own folders cannot be looked into from the host, and they hold links to everywhere.
_OWN_FOLDERS = re.compile(r"/proc/self(?:/task(?:/[^/]+)?)?(?:/fd|/map_files)?\Z")
_IGNORES_CASE = sys.platform == "darwin"


def fold(path: str) -> str:
    """The spelling under which paths are compared: macOS opens `.ENV` as `.env`."""
    return path.lower() if _IGNORES_CASE else path


_IN_HOME = frozenset(map(fold, known.IN_HOME))
NAMES_IN_HOME = frozenset(map(os.path.basename, _IN_HOME))


class PathGlob:
    """A glob over the names below a folder, in which `**` stands for any number of folders.

    It is matched one name at a time, so no pattern can make it backtrack.
    """

    def __init__(self, pattern: str) -> None:
        parts = pattern.split("/")
        fixed = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
        self.folder = "/".join(parts[:fixed]) or ("/" if pattern.startswith("/") else "")
        self.parts = [part for part in parts[fixed:] if part]
        self.start = self._skipping({0})

    def below(self, folder: str) -> "PathGlob":
        """The same glob below another folder."""
        moved = copy.copy(self)
        moved.folder = folder
        return moved

    def step(self, states: frozenset[int], name: str) -> frozenset[int]:
        """The positions in the pattern after one more name; none if nothing below can match."""
        following = set()
        for position in states - {len(self.parts)}:
            part = self.parts[position]
            if fnmatch.fnmatchcase(fold(name), fold(part)):
                following.add(position if part == "**" else position + 1)
        return self._skipping(following)

    def done(self, states: frozenset[int]) -> bool:
        return len(self.parts) in states

    def _skipping(self, states: set[int]) -> frozenset[int]:
        """These positions, and those after each `**` among them, which may stand for no folder at all."""
        for n, part in enumerate(self.parts):
            if part == "**" and n in states:
                states.add(n + 1)
        return frozenset(states)

    def states_at(self, path: str) -> frozenset[int]:
        """The positions on reaching an absolute path, or the first folder above it that matches."""
        if not within(fold(path), fold(self.folder)):
            return frozenset()
        states = self.start
        for name in filter(None, path[len(self.folder) :].split("/")):
            states = self.step(states, name)
            if self.done(states):
                break
        return states

    def covers(self, path: str) -> bool:
        return self.done(self.states_at(path))


class SecretRules:
    """The names, paths and globs that make a file a secret. `extra` is the owner's `secrets:` list."""

    def __init__(self, project: str, home: str, extra: Sequence[str], mounts: MountTable) -> None:
        self.mounts = mounts
        self.names = list(known.NAMES)  # globs for a name in any folder
        self.paths = [f"{project}/.co", f"{project}/.env", *known.SYSTEM]
        self._project = project
        self.globs: list[PathGlob] = []
        homes = {home, *_other_homes()}
        self.homes = frozenset(homes.union(*map(mounts.aliases, homes)))
        self._folded_homes = frozenset(map(fold, self.homes))
        if profile := os.environ.get("CO_BROWSER_PROFILE_DIR"):
            self.paths.append(os.path.abspath(_expand_home(profile, home)))
        if os.path.isabs(config := os.environ.get("XDG_CONFIG_HOME", "")):
            self.paths += [config + path.removeprefix(".config") for path in known.IN_HOME if within(path, ".config")]
        for entry in filter(None, (entry.strip() for entry in extra)):
            self._add(entry, project, home)
        self._name = re.compile("|".join(fnmatch.translate(fold(name)) for name in self.names)).match

    def _add(self, entry: str, project: str, home: str) -> None:
        """Add one item of `secrets:`, as a path and, if it has a wildcard, also as a name or a glob."""
        entry = _expand_home(entry, home).rstrip("/") or "/"
        self.paths.append(os.path.normpath(os.path.join(project, entry)))  # a real name may hold `[`
        if not _WILDCARD.search(entry):
            return
        name = entry.removeprefix("**/").removesuffix("/**")
        if "/" not in name and entry != f"{name}/**":  # `*.pem`, `**/*.pem` or `**/vault/**`
            self.names.append(name)
            return
        glob = PathGlob(entry)
        glob.folder = os.path.realpath(os.path.join(project, glob.folder))
        if glob.done(glob.start):  # `vault/**`
            self.paths.append(glob.folder)
        else:
            self.globs += [glob.below(folder) for folder in (glob.folder, *self.mounts.aliases(glob.folder))]

    def is_secret_name(self, folder: str, name: str) -> bool:
        if not self._name(fold(name)):
            return False
        if within(self._project, f"{folder}/{name}"):  # `*secret*` does not mean a project kept in `secret-plans`
            return name == ".co"
        return name != ".env" or not os.path.isfile(f"{folder}/.env/pyvenv.cfg")  # a virtualenv by that name

    def match(self, path: str) -> bool:
        """Whether an absolute path with no link in it is a secret, or lies inside one."""
        for prefix in prefixes(path):
            folder, _, name = prefix.rpartition("/")
            if self.is_secret_name(folder, name):
                return True
            if fold(folder) in self._folded_homes and not _IN_HOME.isdisjoint(prefixes(fold(path[len(folder) + 1 :]))):
                return True
        if _PROCESS_MEMORY.search(path) or _OWN_FOLDERS.match(path):
            return True
        return any(glob.covers(path) for glob in self.globs)


def _expand_home(path: str, home: str) -> str:
    for spelling in ("~", "$HOME", "${HOME}"):
        if path == spelling or path.startswith(spelling + "/"):
            return home + path[len(spelling) :]
    return os.path.expanduser(path)


def _other_homes() -> set[str]:
    """Every user's home folder, by the local files alone: asking a directory service can take minutes."""
    homes = {"/root"}
    for folder in ("/home", "/Users"):
        homes.update(entry.path for entry in scan_folder(folder))
    with suppress(OSError), open("/etc/passwd", errors="replace") as accounts:
        homes.update(fields[5] for line in accounts if len(fields := line.split(":")) == 7)
    return {os.path.realpath(home) for home in homes if home.startswith("/") and home != "/" and os.path.isdir(home)}
