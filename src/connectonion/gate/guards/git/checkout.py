"""The repository in which a git command would run, the secrets that it holds, and the objects that the words name."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from connectonion.access.git import GitError, Repository, repository_at, run_git
from connectonion.access.git_layout import index_of, layout_of
from connectonion.access.git_settings import Setting
from connectonion.access.history import Held, has_a_path, held_anywhere, held_in_index
from connectonion.access.paths import UnknowableError, resolve, within
from connectonion.access.secrets import SecretError, secret_error
from connectonion.core.text import printable
from connectonion.gate.guards.git.repository import find_repository, history_folders, read_settings, work_tree
from connectonion.gate.guards.request import GuardRequest, OutOfScope, Unsafe, unsafe

_IS_A_COMMIT = re.compile(r"HEAD|@|[^:{*?\[]*[~^][0-9]*")
_MAY_BE_AN_ID = re.compile(r"[0-9a-fA-F]{4}")
_IN_A_TREE = re.compile(r"(?::(?:[0-3]:)?(?![/(])|(?:[^:{]|\{[^}]*+\})++:)(.+)", re.DOTALL)  # `:PATH` or `REV:PATH`
_PARENTS = re.compile(r"\^(?:[!@]|-[0-9]*)\Z")
# The settings by which git reads `@{upstream}` and a short id, and tells that a file has changed. None names a program.
_FOR_QUESTIONS = re.compile(
    r"branch\..*\.(?:remote|pushremote|merge)|remote\.(?:.*\.(?:fetch|push)|pushdefault)|push\.default"
    r"|core\.(?:disambiguate|autocrlf|filemode|symlinks)"
)


class GitObject(NamedTuple):
    id: str
    kind: str  # "commit", "tree" or "blob": a tag counts as what it leads to


def real_folder(request: GuardRequest, name: str) -> str:
    """Where a folder for git to run in is. Unlike any other program, git may enter a repository that holds a secret."""
    try:
        real, links, _ = resolve(name, request.cwd)
    except UnknowableError:
        raise secret_error(name) from None
    if any(map(request.secrets.is_secret_file, (real, *(link for link in links if not within(link, "/proc"))))):
        raise secret_error(name)
    return real


def real_cwd(request: GuardRequest) -> str:
    request.require_in_scope(".", real := real_folder(request, "."))
    return real


def at_top(request: GuardRequest) -> GuardRequest:
    """The request in the folder that git moves to."""
    cwd = real_cwd(request)
    return request._replace(cwd=work_tree(cwd) or cwd)


class Checkout:
    """The repository of one git command. It starts git only for what its cached lists of secrets cannot answer."""

    def __init__(self, request: GuardRequest) -> None:
        self.request = request
        self.cwd = real_cwd(request)
        self._objects: dict[str, GitObject | None] = {}
        self._held: Held | GitError | None = None
        self.bound = self._readable_part()  # from the top, the one folder whose contents the caller may see, if any

    def _readable_part(self) -> str | None:
        """The folder to which git's output must be kept, or None if the caller may see all. Raises OutOfScope.

        git shows the whole working tree and history from any folder, so both must be in scope. But where the project is
        a folder of a larger repository, a guest with no role gets that folder.
        """
        scope = self.request.scope
        if scope.read is None:
            return None
        folders = (work_tree(self.cwd) or self.cwd, *history_folders(self.cwd, scope.reads_all_of))
        outside = next((folder for folder in folders if not scope.reads_all_of(folder)), None)
        if outside is None:
            return None
        project = os.path.realpath(scope.project)
        if scope.names_are_open and self.repository and within(self.cwd, project) and scope.reads_all_of(project):
            if self.top == project == scope.secrets.settings.repository:  # a submodule, or one that borrows objects
                return None
            part = os.path.relpath(project, self.top)
            with suppress(GitError):
                if self.top != project and within(project, self.top) and index_of(self.repository).has_files_in(part):
                    return part
        self.request.require_in_scope(outside, outside)
        raise OutOfScope(f"`{printable(outside)}` is a system folder, which this caller may list but not walk")

    def outside_bound(self, word: str) -> OutOfScope:
        return OutOfScope(
            f"`{printable(word)}` could show files outside `{self.bound}`, which this caller may not read"
        )

    def check_in_bound(self, word: str, path: str) -> None:
        """Refuse a word that stands for a path from the top, if that lies outside what the caller may see."""
        if self.bound and not within(path, self.bound):
            raise self.outside_bound(word)

    @cached_property
    def repository(self) -> Repository | None:
        return find_repository(self.cwd)

    @property
    def top(self) -> str:
        return self.repository.top if self.repository else self.cwd

    @property
    def is_in_work_tree(self) -> bool:
        return not (self.repository and within(self.cwd, self.repository.git_dir))

    @property
    def folder(self) -> str:
        """The folder that git takes a path to be relative to."""
        return self.cwd if self.is_in_work_tree else self.top

    def from_top(self, path: str) -> str:
        """A path as git reads it, which is without following links."""
        return os.path.relpath(os.path.join(self.folder, path), self.top)

    def ask(self, *args: str, stdin: bytes = b"") -> str:
        """What a git command that only reads prints here. Raises GitError."""
        if self.repository is None:
            return ""
        wanted = (each for each in self.own_settings if _FOR_QUESTIONS.fullmatch(each.name) and not each.holds_login)
        own = [word for each in wanted if each.value and "=" not in each.name for word in _option(each)]
        folder = self.folder if os.path.isdir(self.folder) else "/"
        return os.fsdecode(run_git(self.repository, *own, *args, stdin=stdin, cwd=folder))

    @cached_property
    def settings(self) -> list[Setting]:
        """Every setting that might apply here or in a submodule."""
        return read_settings(self.cwd, self.request.secrets.home, self.request.executable)

    @cached_property
    def own_settings(self) -> list[Setting]:
        return read_settings(self.cwd, self.request.secrets.home, self.request.executable, submodules=False)

    @property
    def in_index(self) -> Held:
        try:
            return held_in_index(self.request.secrets, self.repository) if self.repository else Held()
        except GitError as error:
            raise Unsafe(f"git's index cannot be checked for secrets: {printable(str(error)[:300])}") from None

    @property
    def _history(self) -> Held | GitError:
        if self._held is None:  # not a cached_property, whose lock in Python 3.11 would make all callers wait for one
            try:
                self._held = held_anywhere(self.request.secrets, self.repository) if self.repository else Held()
            except GitError as error:
                self._held = error
        return self._held

    @property
    def is_searched(self) -> bool:
        """False for a repository that is damaged, or too large for its history to be searched."""
        return isinstance(self._history, Held)

    @property
    def in_history(self) -> Held:
        """The secrets in all objects and indexes. Raises Unsafe unless `is_searched`."""
        if isinstance(self._history, GitError):
            why = printable(str(self._history)[:300])
            raise Unsafe(f"this history cannot be searched for secrets ({why}); name the files to show, after `--`")
        return self._history

    @property
    def hides_any(self) -> bool:
        """Whether the history may hold a file that this caller must not see."""
        return bool(self.bound or not self.is_searched or self.in_history.paths)

    def in_submodules(self, *, history: bool) -> set[str]:
        """The paths at which the submodules, to any depth, could show a secret."""
        found: set[str] = set()
        pending = [self.repository, *layout_of(self.repository).modules] if self.repository else []
        try:
            for outer in pending:
                for path in index_of(outer).submodules:
                    if (module := repository_at(os.path.realpath(f"{outer.top}/{path}"))) and module not in pending:
                        pending.append(module)
            for module in pending[1:]:
                held = (held_anywhere if history else held_in_index)(self.request.secrets, module)
                found.update(os.path.relpath(f"{module.top}/{each}", self.top) for each in held.paths)
        except GitError as error:
            raise Unsafe(f"a submodule cannot be checked for secrets: {printable(str(error)[:300])}") from None
        return found

    def is_secret_path(self, path: str) -> bool:
        """Whether a path from the top is a secret.

        If the history cannot be searched, any name that may hold a key is.
        """
        full, secrets = os.path.normpath(os.path.join(self.top, path)), self.request.secrets
        if secrets.would_cover(full, lambda: b""):
            return True
        if self.is_searched:
            return path in self.in_history.secrets
        return secrets.would_cover(full, lambda: b"-----BEGIN PRIVATE KEY-----")

    def objects(self, word: str) -> list[GitObject] | None:
        """The objects that a revision or a range names, or None if git would not take the word for one."""
        for names in _readings(word):
            self._look_up(names)
            if all(found := [self._objects[name] for name in names]):
                return [each for each in found if each]
        return None

    def _look_up(self, names: Iterable[str]) -> None:
        unknown = []
        for name in set(names) - self._objects.keys():
            if _IS_A_COMMIT.fullmatch(name):
                self._objects[name] = GitObject(name, "commit")
            elif "\n" in name or name.endswith("\r"):
                raise unsafe(name, "holds a line break, and cannot be checked; put a path after `--`")
            else:
                unknown.append(name)
        if not unknown:
            return
        lines = "".join(f"{name}\n" if ":" in re.sub(r"\{[^}]*\}", "", name) else f"{name}^{{}}\n" for name in unknown)
        try:
            answers = self.ask("cat-file", "--batch-check", stdin=os.fsencode(lines)).split("\n")
        except GitError as error:
            raise unsafe(unknown[0], f"cannot be looked up: {printable(str(error).rpartition('fatal: ')[2])}") from None
        self._objects |= dict.fromkeys(unknown)
        for name, answer in zip(unknown, answers, strict=False):
            if found := re.fullmatch(r"([0-9a-f]+) (commit|tree|blob) [0-9]+", answer):
                self._objects[name] = GitObject(found[1], found[2])

    def check_objects(self, words: Sequence[str], *, enters_trees: bool = False) -> None:
        """Refuse a word that names a secret's contents: by path, by id or by a ref.

        `enters_trees` is for a command that shows the files in a tree, under paths that start at that tree.
        """
        names = {name: word for word in words for reading in _readings(word) for name in reading}
        for name, word in names.items():
            if (named := _IN_A_TREE.fullmatch(name)) and self.is_secret_path(self._path_in_tree(named[1])):
                raise secret_error(word)
        suspects = [name for name, word in names.items() if not _is_plainly_commits(word)]
        if suspects and not self.bound and self.is_searched and not self.in_history.blobs:
            # With no secret in the history, only a loose blob, named by id, could be one.
            suspects = list(filter(_MAY_BE_AN_ID.search, suspects))
        self._look_up(suspects)
        for name in suspects:
            if (found := self._objects[name]) and found.kind == "blob":
                self._check_blob(name, found.id)
            elif found and found.kind == "tree" and enters_trees:
                self._check_tree(name, found.id)

    def check_refs(self, *, enters_trees: bool = False) -> None:
        """Refuse a command that shows what every ref leads to, if a tag leads straight to a secret."""
        if self.bound or self.in_history.blobs:
            try:
                refs = self.ask("for-each-ref", "--format=%(refname)").split()
            except GitError as error:
                raise Unsafe(f"git's refs cannot be checked for secrets: {printable(str(error)[:300])}") from None
            self.check_objects(refs, enters_trees=enters_trees)

    def _path_in_tree(self, path: str) -> str:
        return self.from_top(path) if path.startswith(("./", "../")) else os.path.normpath(path).lstrip("/")

    def _path_in_commit(self, name: str) -> str | None:
        """For `COMMIT:PATH` or `:PATH`, that path from the top. After a tree's name a path could start anywhere."""
        named = _IN_A_TREE.fullmatch(name)
        if named is None:
            return None
        revision = "" if name.startswith(":") else name[: named.start(1) - 1]
        if revision and [found.kind for found in self.objects(revision) or ()] != ["commit"]:
            return None
        return self._path_in_tree(named[1])

    def _check_blob(self, word: str, blob: str) -> None:
        if self.bound:
            self.check_in_bound(word, self._path_in_commit(word) or "")
        if not self.is_searched and self._path_in_commit(word):
            return  # that path has been judged
        if blob in self.in_history.blobs:
            raise secret_error(word)
        try:
            is_known = self.repository is not None and has_a_path(self.repository, blob)
        except GitError:
            is_known = False
        if not is_known:
            raise SecretError(f"`{printable(word)}` is in no commit or index, so it could be an old copy of a secret")

    def _check_tree(self, word: str, tree: str) -> None:
        if self.bound:
            raise self.outside_bound(word)
        held = self.in_history
        try:
            entries = self.ask("ls-tree", "-r", "-z", "--full-tree", tree).split("\0")[:-1] if held.blobs else []
        except GitError:
            raise unsafe(word, "is a tree that cannot be read, or checked for secrets") from None
        for details, _, path in (entry.partition("\t") for entry in entries):
            if details.split()[2] in held.blobs and path not in held.paths:
                raise SecretError(f"`{printable(word)}` holds the secret `{printable(path)}`; write REV -- FOLDER")


def _option(setting: Setting) -> tuple[str, str]:
    return "-c", f"{setting.name}={setting.value}"


def _is_plainly_commits(word: str) -> bool:
    return all(map(_IS_A_COMMIT.fullmatch, _readings(word)[0]))


def _readings(word: str) -> list[list[str]]:
    """The names in a word, for each way in which git tries to read it: as a range, and as one revision."""
    first, dots, rest = word.partition("..")
    whole = word.removeprefix("^")
    as_range = [[first or "HEAD", rest.removeprefix(".") or "HEAD"]] if dots and word != ".." else []
    as_parents = [[_PARENTS.sub("", whole)]] if _PARENTS.search(whole) else []
    return [*as_range, *as_parents, [whole]]
