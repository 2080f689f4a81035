"""Read git's settings far enough to switch off the programs that they name, and to hide the passwords in them."""

import itertools
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from connectonion.gate.guards.base import Unsafe
from connectonion.gate.secrets.rules import entries, prefixes

_SYSTEM_FILES = ("/etc/gitconfig", "/usr/local/etc/gitconfig", "/opt/homebrew/etc/gitconfig")
_MAX_FILES = 1_000
_SECTION = re.compile(r'\s*\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\s*\]')
_ASSIGNMENT = re.compile(r'\s*([\w-]+)\s*=\s*((?:"(?:[^"\\]|\\.)*"|[^"#;])*)')
# A password, or a token in place of the user's name.
_LOGIN_IN_URL = re.compile(r"(?<=://)(?:[^/@\s:]*:[^/@\s]+|[\w-]{20,})@")

_ALWAYS = {
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "log.showSignature": "false",
    **{f"gpg.{kind}program": "false" for kind in ("", "openpgp.", "x509.", "ssh.")},
}
# These would print an override as the user's own setting. All that they can start is the index's monitor.
_PRINTS_SETTINGS = {"config": [], "rev-parse": ["-c", "core.fsmonitor="]}
# What takes the place of a driver's settings, by the section and the key that name a program.
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_DRIVERS = {
    ("filter", "clean"): _NO_FILTER,
    ("filter", "smudge"): _NO_FILTER,
    ("filter", "process"): _NO_FILTER,
    ("diff", "textconv"): {"textconv": "cat", "cachetextconv": "false"},
    ("merge", "driver"): {"driver": "false"},
}


class Setting(NamedTuple):
    section: str
    subsection: str
    key: str
    value: str

    @property
    def name(self) -> str:
        return ".".join(filter(None, self[:3]))

    @property
    def holds_login(self) -> bool:
        if self.key == "extraheader" or (self.section == "credential" and "password=" in self.value):
            return True
        return bool(_LOGIN_IN_URL.search(f"{self.subsection} {self.value}"))


def work_tree(real_cwd: str) -> str | None:
    return next((folder or "/" for folder in (*prefixes(real_cwd), "") if os.path.exists(f"{folder}/.git")), None)


def git_folder(top: str) -> str:
    """A linked working tree or a submodule has a file that says where it is."""
    own = f"{top}/.git"
    return own if os.path.isdir(own) else os.path.join(top, _text(own).removeprefix("gitdir:").strip())


def read_settings(real_cwd: str, home: str) -> list[Setting]:
    """Every setting that might apply: conditions on includes are taken as met, and submodules count too."""
    pending = [*_SYSTEM_FILES, f"{home}/.gitconfig", f"{home}/.config/git/config", *_repository_files(real_cwd)]
    settings: list[Setting] = []
    for count, path in enumerate(pending):
        if count > _MAX_FILES:
            raise Unsafe("git's settings are spread over too many files to check")
        for setting in _read(path):
            settings.append(setting)
            if setting.section in ("include", "includeif") and setting.key == "path":
                included = os.path.join(os.path.dirname(path), re.sub("^~(?=/)", lambda _: home, setting.value))
                if (included := os.path.normpath(included)) not in pending:
                    pending.append(included)
    return settings


def overrides(settings: list[Setting], command: str) -> list[str]:
    """`-c` options under which git starts no program that a setting names. They reach submodules too."""
    if command in _PRINTS_SETTINGS:
        return _PRINTS_SETTINGS[command]
    changed = dict(_ALWAYS)
    for section, driver, key, value in settings:
        if driver and (replacements := _DRIVERS.get((section, key))):
            if "=" in driver:
                raise Unsafe("git's settings name a driver that cannot be switched off")
            changed.update({f"{section}.{driver}.{name}": text for name, text in replacements.items()})
        elif (section, key, value) == ("diff", "submodule", "diff"):
            changed["diff.submodule"] = "log"
    return [word for name, value in changed.items() for word in ("-c", f"{name}={value}")]


def masking_logins(settings: list[Setting]) -> dict[str, str]:
    """Variables under which git prints a remote's URL with `***` for its login. An argv would show in `ps`."""
    urls = sorted({s.value for s in settings if s.section == "remote" and _LOGIN_IN_URL.search(s.value)})
    env = {"GIT_CONFIG_COUNT": str(len(urls))} if urls else {}
    for number, url in enumerate(urls):
        env[f"GIT_CONFIG_KEY_{number}"] = f"url.{_LOGIN_IN_URL.sub('***@', url)}.insteadOf"
        env[f"GIT_CONFIG_VALUE_{number}"] = url
    return env


def _repository_files(real_cwd: str) -> Iterator[str]:
    top = work_tree(real_cwd)
    for folder in prefixes(real_cwd):  # a bare repository, or the inside of .git
        if folder == top:
            break
        if os.path.isfile(f"{folder}/HEAD"):
            yield f"{folder}/config"
    if top is None:
        return
    own = git_folder(top)
    common = os.path.join(own, _text(f"{own}/commondir").strip())
    yield from (f"{common}/config", f"{own}/config.worktree")
    yield from itertools.islice(_submodule_files(f"{own}/modules"), _MAX_FILES)
    for setting in _read(f"{top}/.gitmodules"):  # a submodule may keep its own .git folder
        if setting.key == "path":
            yield f"{top}/{setting.value}/.git/config"


def _submodule_files(folder: str) -> Iterator[str]:
    for entry in entries(folder):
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


def _read(path: str) -> tuple[Setting, ...]:
    return _parse(_text(path))


@lru_cache(maxsize=64)
def _parse(text: str) -> tuple[Setting, ...]:
    settings = []
    section = subsection = ""
    for line in text.removeprefix("\ufeff").split("\n"):
        while header := _SECTION.match(line):
            section, _, old_style = header[1].lower().partition(".")
            subsection = re.sub(r"\\(.)", r"\1", header[2] or old_style)
            line = line[header.end() :]
        if assignment := _ASSIGNMENT.match(line):
            settings.append(Setting(section, subsection, assignment[1].lower(), assignment[2].strip().replace('"', "")))
    return tuple(settings)
