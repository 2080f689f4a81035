"""The one answer to "is this a secret?". Every route asks it, so that all agree. Only contents can be secret.

Beside the secret files themselves it covers what a repository could give away: all of its folder while it holds any
version of a secret, and otherwise those of its files that hold a login. Only the shipped git entries, whose guards
leave such things out, may read those.
"""

import os
import shlex
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from connectonion.access.classifier import Classifier, SecretError, secret_error
from connectonion.access.finder import Found
from connectonion.access.git import Repository, repository_at, repository_in, repository_of
from connectonion.access.paths import Resolved, by_folder, nearest, outermost, prefixes, within
from connectonion.core.quick_work import may_take_long
from connectonion.core.text import printable

__all__ = ["GitSecrets", "SecretError", "Secrets", "secret_error"]

_CHECKED_EACH_TIME = 16  # with more repositories than this, the answer for each is kept for a while
_SECONDS_FOR_EACH = 0.002  # how long it is kept, times the number of repositories
_PATHS_NAMED = 5


class GitSecrets(NamedTuple):
    """What one repository could give away."""

    history: tuple[str, ...]  # the secrets of which it holds a version, relative to its top
    logins: Mapping[str, bytes]  # its files that hold a login, each with a cleaned copy


class _Repositories:
    """The repositories that the finder has come across, by the folder that holds each one's objects."""

    def __init__(self) -> None:
        self.found: Mapping[str, Found] = {}
        self.by_folder: dict[str, Repository] = {}
        self.names_in: Mapping[str, Collection[str]] = {}  # the last names of those folders, by the folder around them
        self.opened: dict[tuple[str, Found], Repository] = {}
        self.unfinished: list[str] = []  # each `.git` that was no repository yet
        self.answers: dict[Repository, tuple[float, GitSecrets]] = {}


class Secrets(Classifier):
    """The secrets of one project and one home folder."""

    def hides(self, resolved: Resolved) -> bool:
        """Whether a path leads to a secret. For one of git's own files it raises SecretError, to give the reason."""
        if super().hides(resolved):
            return True
        if repository := self._repository_holding(path := resolved.path):
            history, logins = self.in_git(repository)
            if history:
                raise SecretError(f"`{printable(path)}` is part of a repository that holds a secret. Use git itself")
            if path in logins:
                raise SecretError(f"`{printable(path)}` holds a login, and secrets stay on the host. Use git itself")
        return False

    def below(self, folder: str, *, with_every_git: bool = False) -> set[str]:
        """The outermost secrets that exist in a real, public folder. Raises SecretError.

        A link is among them if it is a secret itself, but not if it only leads to one. Outside the trees, this walks.
        `with_every_git` counts each `.git` folder as one, which spares the search of its history.
        """
        found = self.found_in(folder)
        repositories = [
            r for path, item in found.items() if item.kind == "repository" and (r := self._open(path, item))
        ]
        stores = (r.common_dir for r in repositories if with_every_git and within(r.common_dir, folder))
        whole = {path for path in stores if "/.git/" in f"{path[len(folder) :]}/"}
        repositories += filter(None, [self._repository_holding(folder)])
        in_git = {*whole, *self.git_paths((r for r in repositories if r.common_dir not in whole), [folder])}
        return outermost(self.files_below(folder, found) | {path for path in in_git if within(path, folder)})

    def suspect_names_in(self, folder: str) -> Callable[[str], object]:
        by_name = super().suspect_names_in(folder)
        if self._repository_holding(folder):
            return lambda _: True
        stores = self._repositories.names_in.get(folder.rstrip("/"))
        return (lambda name: by_name(name) or name in stores) if stores else by_name

    def in_git(self, repository: Repository) -> GitSecrets:
        from connectonion.access import history  # a copy of a few plain files has no use for it

        known, now = self._repositories, time.monotonic()
        expires, answer = known.answers.get(repository, (0.0, None))
        if answer is None or now >= expires:
            paths = history.secrets_in_history(self, repository)
            if paths == history.UNREADABLE and answer and not answer.history:  # it held no secret a moment ago
                history.wait_while_deleted(repository)
                paths = history.secrets_in_history(self, repository)
            answer = GitSecrets(paths, history.files_with_logins(repository))
            count = len(known.by_folder)
            is_kept = count > _CHECKED_EACH_TIME and not within(self.project, repository.top)
            known.answers[repository] = (now + count * _SECONDS_FOR_EACH if is_kept else 0, answer)
        return answer

    def git_paths(self, repositories: Iterable[Repository], roots: Iterable[str]) -> dict[str, bytes | None]:
        """The secrets in those of these repositories that overlap `roots`. A file with a login has its cleaned copy."""
        paths: dict[str, bytes | None] = {}
        stored = {repository.common_dir: repository for repository in repositories}
        if len(stored) > _CHECKED_EACH_TIME:
            may_take_long()
        for folder, repository in stored.items():
            if any(within(folder, root) or within(root, folder) for root in roots):
                history, logins = self.in_git(repository)
                paths |= {folder: None} if history else logins
        return paths

    def repositories(self) -> Mapping[str, Repository]:
        """The repositories that have been found, by the folder that holds each one's objects."""
        known, found = self._repositories, self.finder.found
        if found is not known.found or any(self._open(path, found[path]) for path in known.unfinished):
            items = [(path, item) for path, item in found.items() if item.kind == "repository"]
            if len(items) > _CHECKED_EACH_TIME:
                may_take_long()
            opened = {key: self._open(*key) for key in items}
            known.opened = {key: repository for key, repository in opened.items() if repository}
            known.by_folder = {r.common_dir: r for r in sorted(known.opened.values(), key=_is_main)}
            known.names_in = by_folder(known.by_folder)
            known.found, known.unfinished = found, [path for (path, _), each in opened.items() if each is None]
        return known.by_folder

    def why_no_history(self) -> str | None:
        """Why a sandbox gets none of the project's git history, with the fix. None if it gets it."""
        repository = repository_of(os.path.realpath(self.project))
        paths = self.in_git(repository).history if repository else ()
        if repository is None or not paths:
            return None
        if paths == (".git",):
            return "a sandbox gets no git history, since the repository could not be searched for secrets"
        named = [os.path.relpath(f"{repository.top}/{path}", self.project) for path in paths]
        shown = ", ".join(named[:_PATHS_NAMED]) + (
            f" and {len(named) - _PATHS_NAMED} more" if named[_PATHS_NAMED:] else ""
        )
        why = f"a sandbox gets no git history, since the repository holds a version of a secret: {shown}"
        if any(self.finder.rules.is_beyond_public(f"{repository.top}/{path}") for path in paths):
            return printable(why)
        return printable(f"{why}. If that is harmless: co allow --public {shlex.join(named[: 10 * _PATHS_NAMED])}")

    @cached_property
    def _repositories(self) -> _Repositories:
        return _Repositories()

    def _open(self, path: str, item: Found) -> Repository | None:
        return self._repositories.opened.get((path, item)) or _repository_named(path)

    def _repository_holding(self, path: str) -> Repository | None:
        """The repository in whose own folder a real path lies. One in another's folder counts as the outer one."""
        folders = self.repositories()
        if ".git" not in path and not nearest(path, folders):
            return None
        for folder in reversed(list(prefixes(path))):
            is_named_so = folder.endswith(".git") and os.path.isdir(folder)
            if repository := folders.get(folder) or (_repository_named(folder) if is_named_so else None):
                return repository
        return None


def _repository_named(path: str) -> Repository | None:
    """The repository of a `.git`, or a bare one."""
    return repository_at(os.path.dirname(path)) if path.endswith("/.git") else repository_in(path, path)


def _is_main(repository: Repository) -> bool:
    return repository.git_dir == repository.common_dir
