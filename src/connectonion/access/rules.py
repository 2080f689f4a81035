"""The rules that make one path a secret: its name, what it holds, whether git tracks it, and the owner's lists."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import islice
from typing import Literal, NamedTuple

from connectonion.access import known, names
from connectonion.access.git import TrackedFiles
from connectonion.access.globs import PathList, expand_home, fold
from connectonion.access.mounts import MountTable
from connectonion.access.paths import by_folder, prefixes, scan_folder, within
from connectonion.core.quick_work import may_take_long

# "public" is the owner's word, which also lifts a secret folder around the path. "harmless" is an exception for one
# name. None means that no rule covers the path.
Verdict = Literal["secret", "public", "harmless"] | None
ReadFile = Callable[[], bytes]
NameTest = Callable[[str], object]

_PROCESS_MEMORY = re.compile(r"/proc/(?:[^/]+(?:/task/[^/]+)?/(?:environ|mem)|kcore|vmcore|kmsg|keys)\Z")
# The folders of the command's own descriptors. The host cannot look into them, and their links may lead anywhere.
_OWN_FOLDERS = re.compile(r"/proc/self(?:/task(?:/[^/]+)?)?(?:/fd|/map_files)?\Z")
_IN_HOME = frozenset(map(fold, known.IN_HOME))
_NAMES_IN_HOME = by_folder(_IN_HOME)
_is_suspect_step = lru_cache(1 << 10)(names.is_suspect)  # paths share most of their names

KEY_BYTES = 4 << 20  # how much of a file is searched for a private key
_QUICK_BYTES = 64 << 10
_MOST_ORIGINALS = 16  # for one path. No real one has so many, and one that a caller makes up would take seconds.
_KEY_AS_TEXT = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|BEGIN OpenVPN Static key|PuTTY-User-Key|AGE-SECRET-KEY-")
# A whole file that is a key with no label: one long token, or DER that starts with a version or a cipher's id.
_BARE_KEY = re.compile(
    rb"\s*[A-Za-z0-9+/=_-]{32,200}\s*\Z|\x30(\x82..|\x81.|.)(\x02\x01[\0\1]|\x30.\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05)",
    re.DOTALL,
)


class SecretSettings(NamedTuple):
    """What host.yaml and the roles in use say about a project's files. The lists have the form of `secrets:`."""

    secrets: tuple[str, ...] = ()
    public: tuple[str, ...] = ()
    denied_writes: tuple[str, ...] = ()  # of every role, so that one search finds them all
    writable: tuple[str, ...] = ()  # the real paths that some caller may write in place
    repository: str | None = None  # the top of the project's own working tree, which no caller can have made


class SecretRules:
    """Judges one real path at a time. It follows no link and knows no hard link: the finder adds those."""

    def __init__(self, project: str, home: str, settings: SecretSettings, mounts: MountTable) -> None:
        self.project, self.home, self.mounts = project, home, mounts
        # `/config/prod.yml` is how .gitignore names a file of the project, so it hides that too if there is no /config.
        anchored = [f".{item}" for item in settings.secrets if item.startswith("/") and not _top_exists(item)]
        self.listed = PathList((*settings.secrets, *anchored), project, home, mounts, bare_names_spread=True)
        self.public = PathList(settings.public, project, home, mounts)
        self.denied_writes = PathList(settings.denied_writes, project, home, mounts)
        self.tracked = TrackedFiles(_may_be_excepted, settings.writable, settings.repository)
        self.own_folder = os.path.realpath(f"{project}/{known.OWN_FOLDER}")
        self.public_settings = frozenset(f"{self.own_folder}/{name}" for name in known.PUBLIC_SETTINGS)
        homes = {home, *_other_homes()}
        self.homes = frozenset(homes.union(*map(mounts.aliases, homes)))
        self._in_homes = tuple(f"{fold(home)}/" for home in self.homes)
        self.places = [f"{project}/{known.OWN_FOLDER}", *known.SYSTEM]  # secret by their paths
        if profile := os.environ.get("CO_BROWSER_PROFILE_DIR"):
            self.places.append(os.path.abspath(expand_home(profile, home)))
        if os.path.isabs(config := os.environ.get("XDG_CONFIG_HOME", "")):
            self.places += [config + path.removeprefix(".config") for path in known.IN_HOME if within(path, ".config")]

    def judge(self, path: str, read: ReadFile | None = None) -> Verdict:
        """The verdict on an absolute path with no link in it.

        With `read`, the path stands for a file that is not on the disk, and `read` gives that file's first bytes.
        """
        if path in self.public_settings:
            return "public"
        if self.is_beyond_public(path):
            return "secret"
        if self.public and self.public.covers_by_path(path):
            return "public"
        if self.listed and self._is_backup_of_listed(path):
            return "secret"
        verdict: Verdict = None
        is_plain = not self.public.names and not any(map(_is_suspect_step, path.split("/")))
        for step in () if is_plain else reversed(list(prefixes(path))):  # from the root down
            if self.public.names and self.public.covers_by_name(step) and verdict != "secret":
                return "harmless"
            if verdict != "secret":
                verdict = self._by_name(step, path[len(step) + 1 :], read)
        if any(not _IN_HOME.isdisjoint(prefixes(each)) for each in self._from_homes(path)):
            verdict = "secret"
        elif verdict == "secret" and self._is_test_data(path):
            return "harmless"
        if verdict == "secret" and self.public and self.public.leads_to(path) and os.path.isdir(path):
            return "public"  # the folder is open, and each thing in it is judged by itself
        return verdict

    def is_beyond_public(self, path: str) -> bool:
        """Whether a path is a secret that `public:` cannot lift."""
        if f"/{known.OWN_FOLDER}/" in f"{fold(path)}/" or within(path, self.own_folder) or self.listed.covers(path):
            return True
        return "/proc/" in path and bool(_PROCESS_MEMORY.search(path) or _OWN_FOLDERS.match(path))

    def suspects_in(self, folder: str) -> NameTest:
        """A quick test of the names in a folder that no rule covers. It passes every name that a rule might cover."""
        tests = [self.denied_writes.suspects_in(folder)] if self.denied_writes else []
        if self.listed:
            is_listed = self.listed.suspects_in(folder)
            tests.append(lambda name: is_listed(name) or any(map(is_listed, names.originals(name))))
        if in_home := {name for each in self._from_homes(folder) for name in _NAMES_IN_HOME.get(each, ())}:
            tests.append(lambda name: fold(name) in in_home)
        return reduce(_either, [names.is_suspect, *tests])

    def _is_backup_of_listed(self, path: str) -> bool:
        """Whether a path is, or is in, a backup of something on the owner's list."""
        steps = (step.rpartition("/") for step in prefixes(path) if not within(self.project, step))
        originals = (f"{folder}/{each}" for folder, _, name in steps for each in names.originals(name))
        return any(map(self.listed.covers, islice(originals, _MOST_ORIGINALS)))

    def _by_name(self, path: str, below: str, read: ReadFile | None) -> Verdict:
        """The verdict of the shipped lists on a path's last name. `below` is the rest of the path that is judged."""
        folder, _, name = path.rpartition("/")
        if not names.is_suspect(name) or within(self.project, path):
            return None
        is_file = not below and (bool(read) or not os.path.isdir(path))
        if is_file and names.is_harmless_name(name):
            return "harmless"
        if is_file and names.is_secret_unless_tracked(name):
            return "harmless" if self.tracked.path_in_repository(path) else "secret"
        if names.is_secret_name(name):
            is_virtualenv = name.startswith(".env") and not is_file and _is_virtualenv(path, below, read)
            return None if is_virtualenv else "secret"
        if not is_file or (name == "go.env" and os.path.isdir(f"{folder}/pkg/tool")):  # the Go toolchain's defaults
            return None
        if names.is_secret_file_name(name) or known.IN_FOLDER.get(name) == os.path.basename(folder):
            return "secret"
        return (
            "secret" if names.is_key_name(name) and (is_private_key(read()) if read else _holds_a_key(path)) else None
        )

    def _from_homes(self, path: str) -> list[str]:
        """A path relative to each home folder that holds it, and folded."""
        if not (folded := f"{fold(path)}/").startswith(self._in_homes):
            return []
        return [folded[len(home) : -1] for home in self._in_homes if folded.startswith(home)]

    def _is_test_data(self, path: str) -> bool:
        if known.TEST_FOLDERS.isdisjoint(path.split("/")):
            return False
        relative = self.tracked.path_in_repository(path)
        return relative is not None and not known.TEST_FOLDERS.isdisjoint(relative.split("/")[:-1])


def _is_virtualenv(folder: str, below: str, read: ReadFile | None) -> bool:
    """Whether a folder is a Python environment, or one that is being made, which a mask would break.

    Until it has its mark, only its usual parts count as such, and only those on the disk: git may hold other files.
    """
    if any(os.path.exists(f"{folder}/{mark}") for mark in known.ENVIRONMENT_MARKS):
        return True
    if read or not os.path.lexists(f"{folder}/{below}"):
        return False
    with suppress(OSError), os.scandir(folder) as entries:
        return all(entry.name in known.ENVIRONMENT_PARTS for entry in entries)
    return False


def _either(first: NameTest, second: NameTest) -> NameTest:
    return lambda name: first(name) or second(name)


def _may_be_excepted(path: str) -> bool:
    """Whether it matters that git tracks a file. The path is relative to its working tree."""
    parts = path.split("/")
    return names.is_suspect(parts[-1]) or (
        not known.TEST_FOLDERS.isdisjoint(parts) and any(map(names.is_suspect, parts))
    )


def is_private_key(data: bytes) -> bool:
    """Whether these bytes, from the start of a file, hold a private key."""
    return bool(_BARE_KEY.match(data) or _KEY_AS_TEXT.search(data.replace(b"\0", b"")))  # Windows saves UTF-16


def _holds_a_key(path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return False
    if status.st_size > _QUICK_BYTES:
        may_take_long()
    try:
        with open(os.open(path, os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return is_private_key(file.read(min(status.st_size, KEY_BYTES)) or b"")
    except OSError:
        return True  # what cannot be checked stays hidden


def _other_homes() -> set[str]:
    """Every user's home folder, by the local files alone: asking a directory service can take minutes."""
    homes = {"/root"}
    for folder in ("/home", "/Users"):
        homes.update(entry.path for entry in scan_folder(folder))
    with suppress(OSError), open("/etc/passwd", errors="replace") as accounts:
        homes.update(fields[5] for line in accounts if len(fields := line.split(":")) == 7)
    return {os.path.realpath(home) for home in homes if home.startswith("/") and home != "/" and os.path.isdir(home)}


def _top_exists(path: str) -> bool:
    return os.path.lexists("/" + path.split("/")[1])
