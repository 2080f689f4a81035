"""The owner's side of a draft: which of the project's files a caller is given, and what its git ignores."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from connectonion.access.git import Repository, repository_at, repository_of
from connectonion.access.history import secrets_in_history
from connectonion.access.known import ENVIRONMENT_MARKS
from connectonion.access.paths import prefixes, within
from connectonion.access.scope import Scope
from connectonion.drafts.folder import Folder, join
from connectonion.drafts.git import SUBMODULE, Git, Store
from connectonion.drafts.ignoring import RULES_BYTES, ignore_rules, rules_below
from connectonion.drafts.names import is_reserved

_INSTALLED = frozenset({"node_modules", "bower_components", "__pypackages__"})
# These hold installed packages too where git ignores them. Elsewhere they may be the project's own code.
_INSTALLED_IF_IGNORED = ("vendor", "vendor/bundle", ".yarn/cache", ".yarn/unplugged", "Pods")
_CACHE = "__pycache__"  # with no git to ignore it, it would bring compiled code into every diff
_WITHOUT_GIT = f"{_CACHE}/\n".encode()


class Listing(NamedTuple):
    """What a caller is given. Paths are relative to the project."""

    files: list[str]  # some may be gone from the disk
    folders: list[str]  # to be made even if they are empty
    dependencies: list[str]
    submodules: list[str]  # and other repositories inside the project's
    left_out: list[str]  # not given, or given only to be read, as host.yaml is


class Checkout:
    """One of the owner's working trees: the one that holds the project, or a submodule."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.git = Git(repository.top, GIT_DIR=repository.git_dir, GIT_WORK_TREE=repository.top)

    @cached_property
    def settings(self) -> dict[str, str]:
        words = self.git.words("config", "-z", "--list", "--show-scope")
        own = (word.partition("\n") for scope, word in zip(words[::2], words[1::2], strict=True) if scope != "command")
        return {name: value for name, _, value in own}

    @property
    def hash_name(self) -> str:
        return self.settings.get("extensions.objectformat", "sha1").lower()

    def own_file(self, name: str) -> bytes:
        """A small file of the git folder, or nothing."""
        return _read(f"{self.repository.common_dir}/{name}")

    def excludes(self) -> bytes:
        """The ignore rules that are in no .gitignore: the owner's own, and the repository's."""
        settings_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        own = self.at(self.settings.get("core.excludesfile", f"{settings_home}/git/ignore"))
        return b"%b\n%b\n" % (_read(own), self.own_file("info/exclude"))

    def at(self, path: str) -> str:
        """Where a path in one of its settings is."""
        return os.path.join(self.repository.top, os.path.expanduser(path))

    def files(self, folder: str, *options: str) -> list[str]:
        """`git ls-files` in a real folder of the working tree."""
        return self.git.words("-C", folder, "ls-files", "-z", *options)


class Project:
    """The project as one caller's draft is made from it. Paths are relative to it, and "" is all of it."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.secrets = scope, scope.secrets
        self.path = os.path.realpath(scope.project)
        self.files = Folder(self.path)
        self.read = [""] if scope.read is None else self.relative(scope.read)
        self.write = self.relative(scope.write)

    def real(self, path: str) -> str:
        return os.path.join(self.path, path) if path else self.path

    def relative(self, roots: Iterable[str]) -> list[str]:
        """The parts of the project that some real paths cover."""
        inside = (root for root in roots if within(root, self.path) or within(self.path, root))
        return sorted({root[len(self.path) :].lstrip("/") for root in inside})

    @cached_property
    def checkout(self) -> Checkout | None:
        """The working tree that holds the project. One that ignores the whole project does not count."""
        repository = repository_of(self.path)
        if repository is None:
            return None
        checkout, prefix = Checkout(repository), os.path.relpath(self.path, repository.top)
        is_ignored = prefix != "." and checkout.git.text("check-ignore", "--", f"./{prefix}", ok=(0, 1))
        return None if is_ignored else checkout

    @property
    def prefix(self) -> str:
        """The project's path in its repository."""
        return self.path[len(self.checkout.repository.top) :].lstrip("/") if self.checkout else ""

    def shows_history(self) -> bool:
        """Whether the caller may have the repository's history: all of it is the project's, and holds no secret."""
        if self.checkout is None or self.prefix or "" not in self.read:
            return False
        return not secrets_in_history(self.secrets, self.checkout.repository)

    def secret_paths(self) -> list[str]:
        """The outermost secrets, but for git's and the host's own files."""
        return sorted(path for path in self._hidden() if not is_reserved(path))

    def _hidden(self) -> set[str]:
        return {path[len(self.path) :].lstrip("/") for path in self.secrets.below(self.path, with_every_git=True)}

    def may_read(self, path: str) -> bool:
        return "" in self.read or is_below(path, self.read)

    def listing(self, *, with_dependencies: bool = False) -> Listing:
        found = Listing([], [], [], [], [])
        if self.checkout:
            self._list_checkout(self.checkout, "", found, with_dependencies)
        else:
            self._list_everything(found)
        if with_dependencies:  # an ignored folder that `write` names is the caller's to fill
            found.dependencies.extend(self._ignored_among([root for root in self.write if root]))
        files, folders, dependencies, submodules = map(self.givable, found[:4])
        left_out = {*found.left_out, *found.files}.difference(files).union(filter(is_reserved, files))
        return Listing(files, folders, dependencies, submodules, sorted(left_out))

    def givable(self, paths: Iterable[str]) -> list[str]:
        """Those of some paths that the caller may read, and that are neither secrets nor git's own."""
        hidden = self._hidden() | self.git_folders
        tops = {".co", *(path.partition("/")[0] for path in hidden)}

        def is_public(path: str) -> bool:
            if path.partition("/")[0] == ".co":  # a secret folder, but for a few files
                return not self.secrets.covers(self.real(path))
            return hidden.isdisjoint(prefixes(path))

        readable = dict.fromkeys(paths if "" in self.read else filter(self.may_read, paths))
        return [path for path in readable if path.partition("/")[0] not in tops or is_public(path)]

    @cached_property
    def git_folders(self) -> set[str]:
        """Where the repository is kept, if that is in the project. It need not be named `.git`."""
        folders = self.checkout.repository[1:] if self.checkout else ()
        return set(self.relative(folder for folder in folders if within(folder, self.path))) - {""}

    def _list_checkout(self, checkout: Checkout, folder: str, found: Listing, with_dependencies: bool) -> None:
        real, inner = self.real(folder), []
        for line in checkout.files(real, "-t", "--stage"):
            details, _, name = line.partition("\t")
            path = join(folder, name)
            if details[2:8] == SUBMODULE:
                inner.append(path)
            elif details[0] == "S" and not self.files.status(path):  # outside a sparse checkout
                found.left_out.append(path)
            else:
                found.files.append(path)
        for name in checkout.files(real, "--others", "--exclude-standard"):
            (inner if name.endswith("/") else found.files).append(join(folder, name.rstrip("/")))
        for path in self._ignored_in(checkout, folder) if with_dependencies else ():
            found.dependencies.extend(self._dependencies_at(path))
        for path in filter(self.files.is_folder, dict.fromkeys(inner)):
            found.folders.append(path)
            if not is_reserved(path) and (repository := repository_at(self.real(path))):
                found.submodules.append(path)
                self._list_checkout(Checkout(repository), path, found, with_dependencies)

    def _list_everything(self, found: Listing) -> None:
        def enters(path: str) -> bool:
            if os.path.basename(path) == _CACHE:
                return False
            is_installed = holds_packages(self.files, path)
            (found.dependencies if is_installed else found.folders).append(path)
            return not is_installed and not is_reserved(path)

        walked = self.files.walk("", enters, skip=".git")
        found.files.extend(path for path, status in walked if not stat.S_ISDIR(status.st_mode))
        found.folders[:] = (path for path in found.folders if not is_reserved(path))

    def _ignored_in(self, checkout: Checkout, folder: str) -> list[str]:
        names = checkout.files(self.real(folder), "--others", "--ignored", "--exclude-standard", "--directory")
        return [join(folder, name.rstrip("/")) for name in names if name != "./"]

    def _ignored_among(self, paths: Sequence[str]) -> list[str]:
        ignored = self._ignored_in(self.checkout, "") if self.checkout and paths else []
        return [path for path in paths if is_below(path, ignored) and self.files.status(path)]

    def _dependencies_at(self, ignored: str) -> Iterator[str]:
        """The installed packages in an ignored path: all of it, or a folder that is known by its last two names."""
        if holds_packages(self.files, ignored) or ignored.endswith(".egg-info"):
            yield ignored
            return
        for ending in _INSTALLED_IF_IGNORED:
            first, _, second = ending.partition("/")
            if f"/{ignored}".endswith(f"/{ending}"):
                yield ignored
                return
            if second and os.path.basename(ignored) == first and self.files.is_folder(join(ignored, second)):
                yield join(ignored, second)

    def shown_read_only(self) -> list[str]:
        """The ignored paths that `read` names, and that `write` does not."""
        named = [root for root in self.read if root and root not in self.write and self.files.status(root)]
        ignored = self._ignored_in(self.checkout, "") if self.checkout and named else []
        found = {root for root in named if is_below(root, ignored)}
        if "" in self.read:  # then a folder is named for nothing but the ignored files in it
            found.update(path for path in ignored if is_below(path, named))
        outermost = (path for path in found if not is_below(os.path.dirname(path), found))
        plain = (path for path in outermost if os.path.realpath(self.real(path)) == self.real(path))
        return sorted(path for path in self.givable(plain) if not is_reserved(path))

    def rules_in(self, folder: str, submodules: Sequence[str], draft: Folder | None = None) -> bytes:
        """The ignore rules of a folder of the repository. With `draft`, its .gitignore is used if it was given one."""
        path = f"/{folder}"[len(self.prefix) + 1 :].lstrip("/")
        name, is_inside = join(path, ".gitignore"), within(f"/{folder}", f"/{self.prefix}")
        if is_inside:
            rules = (draft if draft and self.may_read(name) else self.files).read(name, RULES_BYTES)
        else:
            assert self.checkout
            rules = Folder(self.checkout.repository.top).read(join(folder, ".gitignore"), RULES_BYTES)
        rules = rules.removeprefix(b"\xef\xbb\xbf")
        if not folder and self.checkout:
            return self.checkout.excludes() + rules
        if not folder:
            return _WITHOUT_GIT + rules
        if is_inside and path in submodules and (repository := repository_at(self.real(path))):
            return b"!*\n" + Checkout(repository).excludes() + rules  # the rules from outside it do not count
        return rules

    def excludes_for_draft(self) -> bytes:
        """The owner's ignore rules that are in no file of the draft's, as they read at its root."""
        if self.checkout is None:
            return _WITHOUT_GIT
        rules, top = rules_below(self.checkout.excludes(), self.prefix), Folder(self.checkout.repository.top)
        above = ["", *reversed(list(prefixes(self.prefix)))]
        for folder in above[:-1] if self.may_read(".gitignore") else above:
            below = self.prefix[len(folder) :].lstrip("/")
            rules += rules_below(top.read(join(folder, ".gitignore"), RULES_BYTES), below)
        return rules

    def ignored(self, paths: Sequence[str], store: Store, submodules: Sequence[str]) -> set[str]:
        """Those of some files that the project's git ignores now. They need not exist."""
        if self.checkout is None or not paths:
            return set()
        with ignore_rules(store, self.prefix, lambda folder: self.rules_in(folder, submodules)) as rules:
            matched = set(filter(rules.match, paths))
        if any(map(self.files.status, matched)):  # a rule does not bind a tracked file
            matched.difference_update(self.listing().files)
        return matched


def holds_packages(files: Folder, path: str) -> bool:
    """Whether a folder is a virtualenv, `node_modules` or the like."""
    return os.path.basename(path) in _INSTALLED or is_environment(files, path)


def is_environment(files: Folder, path: str) -> bool:
    """Whether a folder is a virtualenv or a conda environment."""
    return any(files.statuses(f"{path}/{mark}" for mark in ENVIRONMENT_MARKS))


def is_below(path: str, roots: Iterable[str]) -> bool:
    """Whether a relative path is one of the roots, or in one."""
    return any(not root or within(path, root) for root in roots)


def _read(path: str) -> bytes:
    folder, name = os.path.split(os.path.realpath(path))
    return Folder(folder).read(name, 16 * RULES_BYTES)
