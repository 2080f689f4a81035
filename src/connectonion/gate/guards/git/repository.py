"""Read a repository's settings and index without running git.

The settings say which programs to switch off and which passwords to hide. The index says which files are staged.
"""

import itertools
import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from connectonion.access.paths import prefixes, scan_folder
from connectonion.core.text import printable
from connectonion.gate.guards.request import Unsafe

_SYSTEM_FILES = ("/etc/gitconfig", "/usr/local/etc/gitconfig", "/opt/homebrew/etc/gitconfig")
_MAX_FILES = 1_000
_MAX_INDEX_BYTES = 256 << 20
# One piece of a config file (see git-config): blanks or a comment, a section's header, or a key with its value.
_PIECE = re.compile(
    r"""[ \t\r\n]+ | [#;][^\n]*
    | \[ (?P<section>[A-Za-z0-9.-]*) (?: [ \t\r]+ "(?P<subsection>(?:[^"\\\n]|\\[^\n])*+)" )? \]
    | (?P<key>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = [ \t\r]* (?P<value>(?: [^"\\\n#;] | \\. | "(?:[^"\\\n]|\\.)*+" )*+) | (?=\n) )""",
    re.VERBOSE | re.DOTALL,
)
_IN_VALUE = re.compile(r'\\(.)|"|(?<![ \t\r])[ \t\r]++\Z', re.DOTALL)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
# A password, or a token in place of the user's name.
_LOGIN_IN_URL = re.compile(r"(?<=://)(?:[^/@\s:]*:[^/@\s]+|[\w-]{20,})@")

_ALWAYS = {
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "log.showSignature": "false",
    "grep.fallbackToNoIndex": "false",
    **{f"gpg.{kind}program": "false" for kind in ("", "openpgp.", "x509.", "ssh.")},
}
# These commands would print an override as if it were the user's own setting, so they get only those that they need.
_PRINTS_SETTINGS = {"config": [], "rev-parse": ["-c", "core.fsmonitor="]}
# What takes the place of a driver's settings, by the section and the key that name a program.
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_DRIVERS = {
    ("filter", "clean"): _NO_FILTER,
    ("filter", "smudge"): _NO_FILTER,
    ("filter", "process"): _NO_FILTER,
    ("diff", "textconv"): {"textconv": "cat", "cachetextconv": "false"},
    ("merge", "driver"): {"driver": "false"},
    ("hook", "command"): {"enabled": "false"},
}


class Setting(NamedTuple):
    """One assignment in a git config file."""

    section: str
    subsection: str | None
    key: str
    value: str
    origin: str  # the file that it is in

    @property
    def name(self) -> str:
        return ".".join(part for part in self[:3] if part is not None)

    @property
    def holds_login(self) -> bool:
        if self.key == "extraheader" or (self.section == "credential" and "password=" in self.value):
            return True
        return bool(_LOGIN_IN_URL.search(f"{self.subsection} {self.value}"))


def work_tree(real_cwd: str) -> str | None:
    """The top of the working tree that a real folder is in, or None."""
    return next((folder or "/" for folder in (*prefixes(real_cwd), "") if _has_repository(folder)), None)


def _has_repository(folder: str) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.lexists(f"{folder}/.git/HEAD")


def git_folder(top: str) -> str:
    """A working tree's git folder. In a linked working tree or a submodule, `.git` is a file that names it."""
    own = f"{top}/.git"
    return own if os.path.isdir(own) else os.path.join(top, _text(own).removeprefix("gitdir:").strip())


def owners_files(home: str, executable: str | None) -> list[str]:
    """The files of settings that apply in every repository. A git that is not the system's has its own `etc`."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(executable or "/usr/bin/git")))
    config_home = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [*_SYSTEM_FILES, f"{prefix}/etc/gitconfig", f"{home}/.gitconfig", f"{config_home}/git/config"]


def read_settings(real_cwd: str, home: str, executable: str | None) -> list[Setting]:
    """Every setting that might apply: conditions on includes are taken as met, and submodules count too."""
    pending = [*owners_files(home, executable), *_repository_files(real_cwd)]
    settings: list[Setting] = []
    for count, path in enumerate(pending):
        if count > _MAX_FILES:
            raise Unsafe("git's settings are spread over too many files to check")
        for setting in _parse_settings(_text(path), path):
            settings.append(setting)
            if setting.section in ("include", "includeif") and setting.key == "path":
                named = os.path.expanduser(re.sub("^~(?=/)", lambda _: home, setting.value))
                folder, name = os.path.split(os.path.join(os.path.dirname(path), named))
                if (included := os.path.join(os.path.realpath(folder), name)) not in pending:
                    pending.append(included)
    return settings


def overrides(settings: list[Setting], command: str) -> list[str]:
    """`-c` options under which git starts no program that a setting names. They reach submodules too."""
    if command in _PRINTS_SETTINGS:
        return _PRINTS_SETTINGS[command]
    changed = dict(_ALWAYS)
    for section, driver, key, value, _ in settings:
        if driver is not None and (replacements := _DRIVERS.get((section, key))):
            if "=" in driver:
                raise Unsafe("git's settings name a driver that cannot be switched off")
            changed.update({f"{section}.{driver}.{name}": text for name, text in replacements.items()})
        elif (section, key, value) == ("diff", "submodule", "diff"):
            changed["diff.submodule"] = "log"
    return [word for name, value in changed.items() for word in ("-c", f"{name}={value}")]


def masking_logins(settings: list[Setting]) -> dict[str, str]:
    """Variables under which git prints `***` for the login in a remote's URL. Options would show it in `ps`."""
    urls = sorted({s.value for s in settings if s.section == "remote" and _LOGIN_IN_URL.search(s.value)})
    env = {"GIT_CONFIG_COUNT": str(len(urls))} if urls else {}
    for number, url in enumerate(urls):
        env[f"GIT_CONFIG_KEY_{number}"] = f"url.{_LOGIN_IN_URL.sub('***@', url)}.insteadOf"
        env[f"GIT_CONFIG_VALUE_{number}"] = url
    return env


def _bare_folders(real_cwd: str, top: str | None) -> list[str]:
    """The folders on the way up to the top that git may take for a repository: a bare one, or the inside of .git."""
    below_top = itertools.takewhile(lambda folder: folder != top, prefixes(real_cwd))
    return [folder for folder in below_top if os.path.lexists(f"{folder}/HEAD")]


def _common_folder(own: str) -> str:
    """Where the history and the settings are, which linked working trees share."""
    return os.path.join(own, _text(f"{own}/commondir").strip())


def history_folders(real_cwd: str, is_callers: Callable[[str], bool]) -> Iterator[str]:
    """The real folders from which git could show history here.

    A linked working tree's repository is left out if it links back, unless `is_callers` says that the caller could
    have made that link.
    """
    top = work_tree(real_cwd)
    folders = _bare_folders(real_cwd, top)
    if top is not None:
        own = os.path.realpath(git_folder(top))
        back = os.path.realpath(os.path.join(own, _text(f"{own}/gitdir").strip()))
        if back != os.path.join(top, ".git") or is_callers(own):
            folders.append(own)
    stores = [os.path.join(_common_folder(folder), "objects") for folder in folders]
    for store in itertools.islice(stores, _MAX_FILES):
        stores += (os.path.join(store, line) for line in _text(f"{store}/info/alternates").splitlines() if line)
    yield from map(os.path.realpath, folders + stores)


def _repository_files(real_cwd: str) -> Iterator[str]:
    top = work_tree(real_cwd)
    for folder in _bare_folders(real_cwd, top):
        yield from (f"{_common_folder(folder)}/config", f"{folder}/config.worktree")
    if top is None:
        return
    own = git_folder(top)
    yield from (f"{_common_folder(own)}/config", f"{own}/config.worktree")
    yield from itertools.islice(_submodule_files(f"{own}/modules"), _MAX_FILES)
    modules = re.sub(r"(?m)^[<|=>]{7}.*", "", _text(f"{top}/.gitmodules"))  # git gets by with a merge's conflicts in it
    for setting in _parse_settings(modules, ".gitmodules"):  # a submodule may keep its own .git folder
        if setting.key == "path":
            yield f"{top}/{setting.value}/.git/config"


def _submodule_files(folder: str) -> Iterator[str]:
    for entry in scan_folder(folder):
        if os.path.isfile(f"{entry.path}/config"):
            yield f"{entry.path}/config"
            yield from _submodule_files(f"{entry.path}/modules")
        elif entry.is_dir(follow_symlinks=False):
            yield from _submodule_files(entry.path)


def _text(path: str) -> str:
    if not (os.access(path, os.R_OK) and os.path.isfile(path)):
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


@lru_cache(maxsize=64)
def _parse_settings(text: str, origin: str) -> tuple[Setting, ...]:
    """The settings in one file. Raises Unsafe for a file that git would not read either, or might read otherwise."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n"
    settings, header, position = [], "", 0
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None or "\0" in piece[0]:
            line = text.count("\n", 0, position) + 1
            raise Unsafe(f"line {line} of git's settings in `{printable(origin)}` cannot be understood")
        position = piece.end()
        if piece["section"] is not None:
            header = piece["section"].lower()
            if piece["subsection"] is not None:
                header += "." + re.sub(r"\\(.)", r"\1", piece["subsection"])
        elif piece["key"]:
            section, dot, subsection = header.partition(".")
            value = _IN_VALUE.sub(lambda part: _ESCAPES.get(part[1], part[1] or ""), piece["value"] or "")
            settings.append(Setting(section, subsection if dot else None, piece["key"].lower(), value, origin))
    return tuple(settings)


INDEX_ERRORS = (OSError, ValueError, IndexError, struct.error)
_HEADER = struct.Struct(">4sII")
_STAT_BYTES = 40
_HAS_MORE_FLAGS = 0x40


def index_entries(git_folder: str, id_bytes: int) -> Iterator[tuple[str, bytes]]:
    """Each path in the index (see gitformat-index) with its object id.

    Raises one of INDEX_ERRORS if the index is damaged, or is split or sparse and so does not list every file.
    """
    if any(entry.name.startswith("sharedindex.") for entry in scan_folder(git_folder)):
        raise ValueError("a split index")
    with open(f"{git_folder}/index", "rb") as file:
        data = file.read(min(os.fstat(file.fileno()).st_size, _MAX_INDEX_BYTES))  # past that, it reads as damaged
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    position, path = _HEADER.size, b""
    for _ in range(count):
        flags = position + _STAT_BYTES + id_bytes
        start = flags + (4 if data[flags] & _HAS_MORE_FLAGS else 2)
        shared = b""
        if version == 4:  # a path is given as a change to the one before
            dropped, start = _varint(data, start)
            shared = path[: len(path) - dropped]
        end = data.index(0, start)
        path = shared + data[start:end]
        position = end + 1 if version == 4 else position + (end - position + 8) // 8 * 8
        if path.endswith(b"/"):
            raise ValueError("a sparse index")
        yield os.fsdecode(path), data[flags - id_bytes : flags]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = data[position] & 0x7F
    while data[position] & 0x80:
        position += 1
        value = (value + 1) << 7 | data[position] & 0x7F
    return value, position + 1
