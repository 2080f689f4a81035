"""The parts of a repository: what its index lists, its working trees and its submodules."""

import os
from contextlib import suppress

from connectonion.access.git import Repository, run_git
from connectonion.access.git_settings import SettingsError, parse_settings, read_text
from connectonion.access.paths import real_path, scan_folder
from connectonion.access.stamps import Stamps, kept
from connectonion.core.quick_work import may_take_long


class Index:
    """The files and the submodules that one working tree's index lists."""

    def __init__(self, repository: Repository) -> None:
        self.stamps = Stamps()
        self.versions: dict[str, tuple[str, ...]] = {}  # a link has a path here, but no contents
        self.submodules: list[str] = []
        self._folders: dict[str, bool] = {}
        if not self.stamps.add(f"{repository.git_dir}/index"):
            return
        may_take_long()
        for line in os.fsdecode(run_git(repository, "ls-files", "--stage", "-z")).split("\0")[:-1]:
            details, _, path = line.partition("\t")
            mode, name, _ = details.split()
            if mode == "160000":
                self.submodules.append(path)
            else:
                self.versions[path] = self.versions.get(path, ()) + (name,) * mode.startswith("100")

    def has_files_in(self, folder: str) -> bool:
        if folder not in self._folders:
            may_take_long()
            self._folders[folder] = any(path.startswith(f"{folder}/") for path in self.versions)
        return self._folders[folder]


index_of = kept(Index)  # the same object for as long as the file is unchanged; raises GitError


class Layout:
    """The other git folders inside one: those of its working trees, and of its submodules at any depth."""

    def __init__(self, repository: Repository) -> None:
        self.stamps = Stamps()
        self.trees = [repository]  # this one first
        self.modules: list[Repository] = []  # checked out or not
        common = repository.common_dir
        if repository.git_dir != common:
            self.trees.append(Repository(self._top(common, common.removesuffix("/.git")), common, common))
        for folder in self._folders(f"{common}/worktrees"):
            if folder != repository.git_dir:
                self.stamps.add(f"{folder}/gitdir")
                link = os.path.join(folder, read_text(f"{folder}/gitdir").strip())
                self.trees.append(Repository(os.path.dirname(real_path(link)), folder, common))
        pending = [(f"{tree.git_dir}/modules", tree.top) for tree in self.trees]
        for parent, top in pending:
            for folder in self._folders(parent):
                usual_top = f"{top}/{os.path.basename(folder)}"
                if self.stamps.add(f"{folder}/HEAD"):
                    self.modules.append(module := Repository(self._top(folder, usual_top), folder, folder))
                    pending.append((f"{folder}/modules", module.top))
                else:  # a submodule's name may hold slashes
                    pending.append((folder, usual_top))

    def _folders(self, parent: str) -> list[str]:
        if not self.stamps.add(parent):
            return []
        may_take_long()
        return [entry.path for entry in scan_folder(parent) if entry.is_dir(follow_symlinks=False)]

    def _top(self, git_dir: str, usual: str) -> str:
        self.stamps.add(f"{git_dir}/config")
        return top_of(git_dir, usual)


layout_of = kept(Layout)


def top_of(git_dir: str, usual: str) -> str:
    """The working tree that a git folder's settings name, as a submodule's do, or else the usual one."""
    with suppress(SettingsError):
        for setting in parse_settings(read_text(f"{git_dir}/config"), git_dir):
            if setting.name == "core.worktree":
                return real_path(os.path.join(git_dir, setting.value))
    return usual
