"""Find the repository that git will use, and the settings that name programs, which must be switched off."""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator

from connectonion.access.git import Repository, repository_at, repository_in
from connectonion.access.git_layout import top_of
from connectonion.access.git_objects import object_folders
from connectonion.access.git_settings import Setting, SettingsError, included_file, parse_settings, read_text
from connectonion.access.paths import prefixes, scan_folder
from connectonion.core import modules
from connectonion.gate.guards.request import Unsafe

_SYSTEM_FILES = ("/etc/gitconfig", "/usr/local/etc/gitconfig", "/opt/homebrew/etc/gitconfig")
_MAX_FILES = 1_000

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
_LFS_STAND_IN = shlex.join(modules.command_anywhere("helper.lfs_filter"))
_DRIVERS = {
    ("filter", "clean"): _NO_FILTER,
    ("filter", "smudge"): _NO_FILTER,
    ("filter", "process"): _NO_FILTER,
    ("diff", "textconv"): {"textconv": "cat", "cachetextconv": "false"},
    ("merge", "driver"): {"driver": "false"},
    ("hook", "command"): {"enabled": "false"},
}


def work_tree(real_cwd: str) -> str | None:
    """The top of the working tree that a real folder is in, or None."""
    return next((folder or "/" for folder in (*prefixes(real_cwd), "") if _has_repository(folder)), None)


def _has_repository(folder: str) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.lexists(f"{folder}/.git/HEAD")


def git_folder(top: str) -> str:
    """A working tree's git folder. In a linked working tree or a submodule, `.git` is a file that names it."""
    own = f"{top}/.git"
    return own if os.path.isdir(own) else os.path.join(top, read_text(own).removeprefix("gitdir:").strip())


def owners_files(home: str, executable: str | None) -> list[str]:
    """The files of settings that apply in every repository. A git that is not the system's has its own `etc`."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(executable or "/usr/bin/git")))
    config_home = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [*_SYSTEM_FILES, f"{prefix}/etc/gitconfig", f"{home}/.gitconfig", f"{config_home}/git/config"]


def read_settings(real_cwd: str, home: str, executable: str | None, *, submodules: bool = True) -> list[Setting]:
    """Every setting that might apply, with the conditions on includes taken as met. Raises Unsafe."""
    settings: list[Setting] = []
    try:
        pending = [*owners_files(home, executable), *_repository_files(real_cwd, submodules)]
        for count, path in enumerate(pending):
            if count > _MAX_FILES:
                raise Unsafe("git's settings are spread over too many files to check")
            for setting in parse_settings(read_text(path), path):
                settings.append(setting)
                if (included := included_file(setting, home)) and included not in pending:
                    pending.append(included)
    except SettingsError as error:
        raise Unsafe(str(error)) from None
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
    if "filter.lfs.process" in changed:
        changed["filter.lfs.process"] = _LFS_STAND_IN
    return [word for name, value in changed.items() for word in ("-c", f"{name}={value}")]


def find_repository(real_cwd: str) -> Repository | None:
    """The repository that git uses in a real folder: a bare one or a git folder around it, or its working tree's.

    It is the nearest that git might accept. `ceiling` keeps git from going on to another.
    """
    top = work_tree(real_cwd)
    for folder in _bare_folders(real_cwd, top):
        if repository := repository_in(folder, top_of(folder, folder.removesuffix("/.git"))):
            return repository
    if top is not None and os.path.lexists(f"{top}/HEAD") and repository_in(top, top):
        raise Unsafe("this folder is both a working tree and a bare repository, so git could use either")
    return None if top is None else repository_at(top)


def ceiling(real_cwd: str) -> str | None:
    """The folder at which git must stop looking for a repository. It would pass over a broken one to an outer one."""
    top = work_tree(real_cwd)
    nearest = next((folder for folder in _bare_folders(real_cwd, top) if repository_in(folder, folder)), top)
    above = nearest and os.path.dirname(nearest)
    if above and os.pathsep in above and work_tree(above):
        raise Unsafe("git cannot be held to a repository inside another when its path has a `:` in it")
    return above


def _bare_folders(real_cwd: str, top: str | None) -> list[str]:
    """The folders on the way up to the top that git may take for a repository: a bare one, or the inside of .git."""
    below_top = itertools.takewhile(lambda folder: folder != top, prefixes(real_cwd))
    return [folder for folder in below_top if os.path.lexists(f"{folder}/HEAD")]


def _common_folder(own: str) -> str:
    """Where the history and the settings are, which linked working trees share."""
    return os.path.join(own, read_text(f"{own}/commondir").strip())


def history_folders(real_cwd: str, is_callers: Callable[[str], bool]) -> Iterator[str]:
    """The real folders from which git could show history here.

    A linked working tree's repository is left out if it links back, unless `is_callers` says that the caller could
    have made that link.
    """
    top = work_tree(real_cwd)
    folders = _bare_folders(real_cwd, top)
    if top is not None:
        own = os.path.realpath(git_folder(top))
        back = os.path.realpath(os.path.join(own, read_text(f"{own}/gitdir").strip()))
        if back != os.path.join(top, ".git") or is_callers(own):
            folders.append(own)
    for folder in folders:
        yield from (os.path.realpath(folder), *object_folders(_common_folder(folder)))


def _repository_files(real_cwd: str, submodules: bool) -> Iterator[str]:
    top = work_tree(real_cwd)
    for folder in _bare_folders(real_cwd, top):
        yield from (f"{_common_folder(folder)}/config", f"{folder}/config.worktree")
    if top is None:
        return
    own = git_folder(top)
    yield from (f"{_common_folder(own)}/config", f"{own}/config.worktree")
    if not submodules:
        return
    yield from itertools.islice(_submodule_files(f"{own}/modules"), _MAX_FILES)
    modules = re.sub(
        r"(?m)^[<|=>]{7}.*", "", read_text(f"{top}/.gitmodules")
    )  # git gets by with a merge's conflicts in it
    for setting in parse_settings(modules, ".gitmodules"):  # a submodule may keep its own .git folder
        if setting.key == "path":
            yield f"{top}/{setting.value}/.git/config"


def _submodule_files(folder: str) -> Iterator[str]:
    for entry in scan_folder(folder):
        if os.path.isfile(f"{entry.path}/config"):
            yield f"{entry.path}/config"
            yield from _submodule_files(f"{entry.path}/modules")
        elif entry.is_dir(follow_symlinks=False):
            yield from _submodule_files(entry.path)
