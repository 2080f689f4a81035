"""What a repository could give away: versions of files that are secrets now, and logins in its own files.

Both questions are asked before commands run, so each answer is kept until the files behind it change.
"""

import hashlib
import itertools
import math
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from connectonion.access.classifier import Classifier, SecretError
from connectonion.access.git import GitError, Repository, repository_of, run_git
from connectonion.access.git_layout import index_of, layout_of
from connectonion.access.git_logins import logins_of
from connectonion.access.git_objects import ObjectStore, Versions, object_id, read_objects, store_of
from connectonion.access.known import OWN_FOLDER
from connectonion.access.paths import scan_folder, within
from connectonion.access.stamps import Stamps, holding
from connectonion.core.quick_work import may_take_long

UNREADABLE = (".git",)  # the answer for a repository that is damaged or too large to search

_FEWEST_BYTES = 8  # shorter contents, such as `{}`, match other files by chance
_MOST_BYTES = 16 << 20  # of a file that is compared with what git holds
_MOST_BYTES_BY_LINE = 256 << 10
_FILES_IN_A_SECRET = 200
_DELETION_SECONDS, _STALL_SECONDS = 3, 0.5
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", ".dist")


class Held(NamedTuple):
    """The secrets in a repository. Paths are relative to its top."""

    secrets: frozenset[str] = frozenset()  # the secrets of which it holds a version
    paths: frozenset[str] = frozenset()  # where git could show one: at its own path, or at a copy's or an earlier one
    blobs: frozenset[str] = frozenset()  # the ids of those versions


def secrets_in_history(secrets: Classifier, repository: Repository) -> tuple[str, ...]:
    """The files that are secrets now and of which the repository, or a submodule kept inside it, holds any version.

    The paths are relative to its top. If that cannot be told, the answer is UNREADABLE.
    """
    try:
        found = set(held_anywhere(secrets, repository).secrets)
        for module in layout_of(repository).modules:
            held = held_anywhere(secrets, module).secrets
            found.update(os.path.relpath(f"{module.top}/{path}", repository.top) for path in held)
    except (GitError, SecretError):
        return () if _is_gone(repository.common_dir) else UNREADABLE
    return tuple(sorted(found))


def wait_while_deleted(repository: Repository) -> None:
    """Wait, for a limited time, while a repository's files grow fewer.

    One cannot be read while `rm -r` is at work on it, and hiding it then would make that `rm` fail.
    """
    may_take_long()
    began = shrank = time.monotonic()
    fewest = math.inf
    while time.monotonic() < min(began + _DELETION_SECONDS, shrank + _STALL_SECONDS):
        if _is_gone(repository.common_dir):
            return
        if (count := sum(1 + len(names) for _, _, names in os.walk(repository.common_dir))) < fewest:
            fewest, shrank = count, time.monotonic()
        time.sleep(_STALL_SECONDS / 25)


def _is_gone(folder: str) -> bool:
    """Whether a folder is missing or empty. One that cannot be listed is neither."""
    try:
        return not os.listdir(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def files_with_logins(repository: Repository) -> dict[str, bytes]:
    """The files in a repository's git folders that hold a login, by absolute path, each with a cleaned copy."""
    return dict(logins_of(repository).files)


def held_anywhere(secrets: Classifier, repository: Repository) -> Held:
    """The secrets in all of a repository's objects and indexes. Raises GitError."""
    store = store_of(repository.common_dir)
    with holding(store.lock):
        store.refresh()
        return _search(secrets, repository, store).held(secrets) if store.sizes else Held()


def held_in_index(secrets: Classifier, repository: Repository) -> Held:
    """The secrets in one working tree's index, which is quick to learn however long the history. Raises GitError."""
    search = _search(secrets, repository, None)
    with holding(search.lock):
        return search.held(secrets)


def has_a_path(repository: Repository, blob: str) -> bool:
    """Whether a commit or an index has this blob. Otherwise nothing tells which file it was. Raises GitError."""
    store = store_of(repository.common_dir)
    with holding(store.lock):
        store.refresh()
        if blob in store.named:
            return True
    return any(blob in ids for tree in layout_of(repository).trees for ids in index_of(tree).versions.values())


class _Search:
    """Finds the secrets among a repository's paths, and asks about a path again only if the answer may have changed.

    With no store it looks at the working tree's own index alone.
    """

    def __init__(self, repository: Repository, store: ObjectStore | None) -> None:
        self.lock = threading.Lock()
        self._repository, self._store = repository, store
        self._inputs: object = None
        self._stamps = Stamps()
        self._held = Held()
        self._public: set[str] = set()  # paths that are public whatever they hold
        self._verdicts: dict[tuple[str, str], bool] = {}  # for a path that is judged by its contents, and an id
        self._tracked: set[str] = set()
        self._present: frozenset[str] = frozenset()
        # The finder's last answer, the tops, and the secrets below those.
        self._found: tuple[object, list[str], frozenset[str]] = (None, [], frozenset())
        self._elsewhere: set[str] = set()  # the secrets in the parts of the working trees that had to be walked
        self._nameless: dict[str, frozenset[bytes]] = {}  # the lines of each blob that has no path

    def held(self, secrets: Classifier) -> Held:
        trees = layout_of(self._repository).trees
        indexes = [index_of(tree) for tree in (trees if self._store else trees[:1])]
        tops = _tops_to_judge_from(secrets, trees)
        present = self._present_secrets(secrets, tops)
        inputs = (self._store and self._store.generation, indexes, tops, present)
        if inputs != self._inputs or not self._stamps.are_current():
            may_take_long()
            self._inputs, self._stamps = None, Stamps()
            self._forget_outdated(tops, {path for index in indexes for path in index.versions}, present)
            sources: list[Versions] = [index.versions for index in indexes]
            if self._store:
                sources += self._store.versions, self._store.stray_versions
            self._held = self._find(secrets, tops, sources)
            self._inputs = inputs
        return self._held

    def _present_secrets(self, secrets: Classifier, tops: list[str]) -> frozenset[str]:
        """The secrets on the disk, in those parts of the working trees that the host keeps searched."""
        found = secrets.search(tree for tree in secrets.trees for top in tops if within(top, tree) or within(tree, top))
        if found is self._found[0] and tops == self._found[1]:
            return self._found[2]
        paths = secrets.finder.secrets_among(found)
        self._found = found, tops, frozenset(path for path in paths for top in tops if within(path, top))
        return self._found[2]

    def _forget_outdated(self, tops: list[str], tracked: set[str], present: frozenset[str]) -> None:
        """Forget the paths that git has begun or ceased to track, and those at which a secret has appeared."""
        changed = tracked ^ self._tracked
        appeared = tuple(path[len(top) + 1 :] for path in present ^ self._present for top in tops if within(path, top))
        self._public -= changed
        if appeared:
            self._public = {path for path in self._public if not path.startswith(appeared)}
        self._verdicts = {
            key: verdict
            for key, verdict in self._verdicts.items()
            if key[0] not in changed and not key[0].startswith(appeared)
        }
        self._tracked, self._present = tracked, present

    def _find(self, secrets: Classifier, tops: list[str], sources: list[Versions]) -> Held:
        def versions(path: str) -> set[str]:
            return {name for source in sources for name in source.get(path, ())}

        unjudged = {path for source in sources for path in source.keys() - self._public}
        in_doubt = {path: versions(path) for top in tops for path in self._in_doubt(secrets, top, unjudged)}
        self._public |= unjudged - in_doubt.keys()
        paths = self._secret_paths(secrets, tops, in_doubt)
        owners = {name: path for path in paths for name in versions(path)}  # the secret that each blob is a version of
        found = {path for path in paths if versions(path)}
        if self._store and self._read_nameless(self._store, sources):
            walked = (
                tree.top for tree in layout_of(self._repository).trees if not secrets.finder.has_searched(tree.top)
            )
            self._elsewhere = {
                path for top in walked if os.path.lexists(f"{top}/.git") for path in secrets.files_below(top)
            }
        files = dict(self._read_present(tops))
        like = next((name for source in sources for ids in source.values() for name in ids), None)
        like = like or next(iter(self._store.sizes if self._store else ()), "")
        on_disk = {name: path for path, data in files.items() for name in _ids_of(data, like)}
        renamed = self._renamed_versions(paths, sources)

        suspects = renamed | on_disk | owners
        holders = defaultdict(set)
        for source in sources if suspects else ():
            for path, ids in source.items():
                if path not in paths and not suspects.keys().isdisjoint(ids):
                    for name in suspects.keys() & ids:
                        holders[name].add(path)
        blobs = set()
        for name, secret in suspects.items():
            is_stored = name in owners or name in holders or (self._store and name in self._store.sizes)
            if is_stored and not any(self._shows_anyway(secrets, path, name) for path in holders[name]):
                blobs.add(name)
                paths |= holders[name]
                found.add(secret)
        if self._store and files:
            found.update(self._resembled(files, suspects.keys()), self._in_lfs(files))
        return Held(frozenset(found), frozenset(paths), frozenset(blobs))

    def _in_doubt(self, secrets: Classifier, top: str, paths: set[str]) -> Iterator[str]:
        """Those of these paths that could be secrets. It is a quick test, which most files in a public folder fail."""
        tests = {}
        for path in paths:
            folder, _, name = (full := f"{top.rstrip('/')}/{path}").rpartition("/")
            if folder not in tests:
                tests[folder] = secrets.suspect_names_in(folder)
            if tests[folder](name) or full in self._present:
                yield path

    def _secret_paths(self, secrets: Classifier, tops: list[str], versions: Versions) -> set[str]:
        """Those of these paths that are secrets. One like `*.pem` is if any of its versions would be."""
        found: set[str] = set()
        by_contents = []
        for path in versions:
            verdict = self._judge(secrets, tops, path, None)
            if verdict is None:
                by_contents.append(path)
            else:
                (found if verdict else self._public).add(path)
        unread = [(path, name) for path in by_contents for name in versions[path] if (path, name) not in self._verdicts]
        sizes = self._store.sizes if self._store else {}
        for path, name in unread:
            if sizes.get(name, 0) > _MOST_BYTES:  # such as a slide show named `talk.key`
                self._verdicts[path, name] = False
        wanted = {name for path, name in unread if (path, name) not in self._verdicts}
        contents = dict(read_objects(self._repository, wanted))
        for path, name in unread:
            self._verdicts.setdefault((path, name), bool(self._judge(secrets, tops, path, contents.get(name, b""))))
        for path in by_contents:
            if any(self._verdicts[path, name] for name in versions[path]) or any(
                f"{top}/{path}" in self._present for top in tops
            ):
                found.add(path)
        return found

    def _judge(self, secrets: Classifier, tops: list[str], path: str, contents: bytes | None) -> bool | None:
        """Whether a path with these contents is a secret. None if that takes the contents, and none were given."""
        was_read = False

        def read() -> bytes:
            nonlocal was_read
            was_read = True
            return contents or b""

        for top in tops:
            full = f"{top.rstrip('/')}/{path}"
            # A file that only this working tree's branch has is tracked, though the project's index does not list it.
            is_only_here = top != tops[0] and path in self._tracked and not os.path.lexists(full)
            if not is_only_here and (full in self._present or secrets.would_cover(full, read)):
                return True
        return None if was_read and contents is None else False

    def _renamed_versions(self, paths: set[str], sources: list[Versions]) -> dict[str, str]:
        """What each secret held under an earlier name, or a later one that is gone, by id and with that secret."""
        found: dict[str, str] = {}
        names = {path: path for path in paths}  # each with the secret that it stands for
        pending, staged = set(paths), self._staged_renames(paths)
        while pending and self._store:
            renames, known = [*self._store.renames(pending), *staged], set(names)
            for old, new in renames:
                if new in known and not old.endswith(_TEMPLATE_ENDINGS):
                    names.setdefault(old, names[new])
                elif old in known and new not in self._tracked and not new.endswith(_TEMPLATE_ENDINGS):
                    names.setdefault(new, names[old])
            pending = names.keys() - known
        for path, secret in names.items():
            if path not in paths and path not in self._tracked:
                found.update((name, secret) for source in sources for name in source.get(path, ()))
        return found

    def _staged_renames(self, paths: set[str]) -> list[tuple[str, str]]:
        """The renames that the next commit would make, if it would add one of these secrets."""
        if not self._store or all(path in self._store.versions for path in paths & self._tracked):
            return []
        options = ("--cached", "-M", "--diff-filter=R", "--name-status", "-z", "HEAD")
        try:
            output = run_git(self._repository, "diff-index", *options, cwd=self._repository.top)
        except GitError:  # there is no commit yet
            return []
        fields = os.fsdecode(output).split("\0")
        return list(zip(fields[1::3], fields[2::3], strict=True))

    def _shows_anyway(self, secrets: Classifier, path: str, name: str) -> bool:
        """Whether a secret's contents are harmless, since this public path, such as a template, holds the same."""
        is_tiny = self._store is not None and self._store.sizes.get(name, _FEWEST_BYTES) < _FEWEST_BYTES
        if is_tiny or name == object_id("blob", b"", name) or path.endswith(_TEMPLATE_ENDINGS):
            return True
        self._stamps.add(full := f"{self._repository.top}/{path}")
        return not secrets.is_secret_file(full) and name in _ids_of(_contents(full), name)

    def _read_present(self, tops: list[str]) -> Iterator[tuple[str, bytes]]:
        """Each secret file on the disk, with its contents. In a secret folder, the first few are read."""
        for place in sorted(self._present | self._elsewhere):
            top = next((top for top in tops if within(place, top)), tops[0])
            if os.path.basename(place) == OWN_FOLDER:  # the rest is what calls printed, which may be any public file
                place += "/keys"
            self._stamps.add(place)
            for path in itertools.islice(_files_in(place), _FILES_IN_A_SECRET):
                if len(data := _contents(path)) >= _FEWEST_BYTES:
                    yield os.path.relpath(path, top), data

    def _read_nameless(self, store: ObjectStore, sources: list[Versions]) -> bool:
        """Bring up to date the blobs that have no path, and return whether there are new ones."""
        nameless = store.sizes.keys() - store.named
        for source in sources:
            if source is not store.versions:
                nameless.difference_update(*source.values())
        new = nameless - self._nameless.keys()
        self._nameless = {name: self._nameless.get(name, frozenset()) for name in nameless}
        small = (name for name in new if store.sizes[name] <= _MOST_BYTES_BY_LINE)
        self._nameless.update((name, _lines(data)) for name, data in read_objects(self._repository, small))
        return bool(new)

    def _resembled(self, files: dict[str, bytes], judged: Container[str]) -> Iterator[str]:
        """The secrets that make up most of a blob with no path, as when one was staged, unstaged and then edited."""
        for path, data in files.items() if self._nameless else ():
            stem = f"{self._repository.top}/{path}"
            public = frozenset().union(*(_lines(_contents(stem + ending)) for ending in _TEMPLATE_ENDINGS))
            own = _lines(data) - public
            for name, lines in self._nameless.items():
                shared = sum(map(len, lines & own))
                if shared and name not in judged and 2 * shared >= sum(map(len, lines - public)):
                    yield path
                    break

    def _in_lfs(self, files: dict[str, bytes]) -> Iterator[str]:
        """The secrets that Git LFS keeps a copy of, under its checksum."""
        folder = f"{self._repository.common_dir}/lfs/objects"
        for path, data in files.items() if self._stamps.add(folder) else ():
            name = hashlib.sha256(data).hexdigest()
            if self._stamps.add(f"{folder}/{name[:2]}/{name[2:4]}/{name}"):
                yield path


_searches: WeakKeyDictionary[Classifier, dict[tuple[Repository, ObjectStore | None], _Search]] = WeakKeyDictionary()


def _search(secrets: Classifier, repository: Repository, store: ObjectStore | None) -> _Search:
    searches = _searches.setdefault(secrets, {})
    return searches.get((repository, store)) or searches.setdefault((repository, store), _Search(repository, store))


def _tops_to_judge_from(secrets: Classifier, trees: list[Repository]) -> list[str]:
    """The working tree's own top, and the project's where the history may be the same: `secrets:` names paths there."""
    own = trees[0]
    is_bare = own.top == own.git_dir
    if len(trees) == 1 and not is_bare:
        return [own.top]
    project = repository_of(os.path.realpath(secrets.project))
    is_related = project and project.top != own.top and (is_bare or project.common_dir == own.common_dir)
    return [own.top, project.top] if project and is_related else [own.top]


def _files_in(place: str) -> Iterator[str]:
    """A file itself, or the files in a folder, those nearest to its top first."""
    if not os.path.isdir(place):
        yield place
        return
    folders = [place]
    for folder in itertools.islice(folders, _FILES_IN_A_SECRET):
        for entry in scan_folder(folder):
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            else:
                yield entry.path


def _contents(path: str) -> bytes:
    """A regular file's contents, or nothing if it is anything else or is very large."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _MOST_BYTES:
            with open(os.open(path, os.O_NONBLOCK), "rb") as file:
                return file.read(status.st_size)
    return b""


def _ids_of(data: bytes, like: str) -> set[str]:
    """The ids that a file gets when it is added, with its line ends kept or converted."""
    return {object_id("blob", form, like) for form in {data, data.replace(b"\r\n", b"\n")}}


def _lines(data: bytes) -> frozenset[bytes]:
    return frozenset(line for line in map(bytes.strip, data.splitlines()) if len(line) >= _FEWEST_BYTES)
