"""Turn a caller's scope and the host's settings into what a keeper is asked to build."""

import os
import re
import shlex
import sys
from contextlib import suppress
from typing import Protocol

from connectonion.access.git import repository_at
from connectonion.access.git_layout import top_of
from connectonion.access.git_settings import SettingsError, parse_settings, read_text
from connectonion.access.globs import expand_home
from connectonion.access.paths import real_path
from connectonion.access.scope import SYSTEM_PATHS, Scope
from connectonion.config.settings import Limits
from connectonion.core import modules
from connectonion.gate.confinement import Support
from connectonion.view.layout import Spec
from connectonion.view.probe import PYTHON
from connectonion.view.toolchains import locating_variables


class DraftPlace(Protocol):
    """Where a caller's draft is."""

    @property
    def folder(self) -> str: ...

    @property
    def read_only(self) -> tuple[str, ...]:
        """The project's own paths that show in it."""

    @property
    def writable(self) -> tuple[str, ...]:
        """The paths in it that the caller may write, if that is not the whole."""

    def is_current(self) -> bool:
        """False once the draft has been discarded."""


def sandbox_spec(
    scope: Scope, limits: Limits, support: Support, search_path: str, draft: DraftPlace | None, home: str | None
) -> Spec:
    """What the keeper needs to build a sandbox for a scope. This also makes the `write` folders that are missing."""
    _make_missing_folders(scope)
    # The sandbox's first process must be the host's Python, and not the caller's copy of it.
    own_python = [prefix] if scope.is_in_draft(prefix := os.path.realpath(sys.base_prefix)) else []
    in_draft = [os.path.join(scope.project, path) for path in draft.writable] if draft else []
    return Spec(
        str(support.bubblewrap),
        PYTHON,
        support.landlock,
        project=scope.project,
        home=scope.secrets.home,
        read=(*(scope.read or ()), *(() if draft else _repository_elsewhere(scope))),
        write=tuple(dict.fromkeys((*scope.write, *in_draft))),
        protected=tuple(held.path for held in scope.protected),
        system=SYSTEM_PATHS,
        search_path=search_path,
        variables=tuple(locating_variables(os.environ).items()),
        shares_network=scope.network is True,
        processes=limits.sandbox_processes,
        memory_bytes=limits.sandbox_memory_bytes,
        tmp_bytes=limits.sandbox_tmp_bytes,
        disk_free_bytes=limits.disk_free_bytes,
        kept_home=home,
        ignored_by_git=b"" if draft else _owners_ignore_rules(scope),
        git_settings="" if draft else _read_only_lfs(scope),
        draft=draft.folder if draft else None,
        beside_draft=(*draft.read_only, *own_python) if draft else (),
    )


def _repository_elsewhere(scope: Scope) -> list[str]:
    """git's folder, if the project is a linked worktree or a submodule.

    A caller may have written the `.git` file that names it, so that folder must name the project in turn.
    """
    project = scope.project
    repository = repository_at(project) if scope.reads_all_of(project) else None
    if repository is None or scope.reads_all_of(common := repository.common_dir):
        return []
    if os.path.dirname(folder := repository.git_dir) == f"{common}/worktrees":
        named = os.path.dirname(os.path.realpath(os.path.join(folder, read_text(f"{folder}/gitdir").strip())))
    else:
        named = top_of(folder, "") if folder == common else ""
    return [common] if named == project else []


def _read_only_lfs(scope: Scope) -> str:
    """If the project uses Git LFS, the setting that makes it work in a read-only `.git`, for GIT_CONFIG_PARAMETERS."""
    repository = repository_at(scope.project)
    if repository is None or not os.path.isdir(f"{repository.common_dir}/lfs"):
        return ""
    command = shlex.join(modules.command_anywhere("helper.lfs_filter", "may_run_lfs=True"))
    return "'filter.lfs.process={}'".format(command.replace("'", "'\\''"))


def _owners_ignore_rules(scope: Scope) -> bytes:
    home = scope.secrets.home
    folder = f"{os.environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git"
    path = f"{folder}/ignore"
    for file in (f"{folder}/config", f"{home}/.gitconfig"):
        with suppress(SettingsError):
            named = [each.value for each in parse_settings(read_text(file), file) if each.name == "core.excludesfile"]
            path = os.path.join(scope.project, os.path.expanduser(named[-1])) if named else path
    if not os.path.isfile(path) or scope.can_change(path) or scope.secrets.covers(path):
        return b""
    return os.fsencode(read_text(path))


def make_denied_folders(scope: Scope) -> None:
    """Make each missing folder that a rule such as `Edit(deploy/**)` denies. Only what exists can be made read-only."""
    for rule in scope.denied_writes:
        folder = re.fullmatch(r"([^*?\[{]+)/(?:\*\*)?", rule)
        path = folder and real_path(os.path.join(scope.project, expand_home(folder[1], scope.secrets.home)))
        if path and not os.path.lexists(path) and scope.can_change(path):
            with suppress(OSError):
                os.makedirs(path)


def _make_missing_folders(scope: Scope) -> None:
    """Make the missing `write` folders, so that they can be mounted. A path with an extension counts as a file."""
    for path in scope.in_place:
        is_folder = not os.path.splitext(path)[1] and not path.startswith("/dev/")
        if (
            is_folder
            and not os.path.lexists(path)
            and os.path.realpath(path) == path
            and not scope.why_unwritable(path)
        ):
            with suppress(OSError):
                os.makedirs(path)
