"""List every version of every file that a repository stores, whether or not a ref leads to it.

The list is made from the objects alone, so it covers reflogs, stashes and abandoned commits alike. It knows nothing
of secrets, and after a commit it reads only what is new.
"""

import hashlib
import os
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice, pairwise

from connectonion.access.git import GitError, Repository, run_git
from connectonion.access.git_settings import read_text
from connectonion.access.paths import real_path, scan_folder
from connectonion.access.stamps import MOST_KEPT, Stamps
from connectonion.access.watch import FolderWatch
from connectonion.core.quick_work import may_take_long

MAX_OBJECTS = 2_000_000
_INDEX_BYTES_FOR_AN_OBJECT = 28
_MAX_ALTERNATES = 100
_BATCH = 5_000  # objects or commits for one git process, which bounds its time and its output
_MOST_STAMPED = 16  # folders of loose objects. More are watched, since asking each for its time would be slow.
_CHANGE = re.compile(
    rb"(?P<pair>[0-9a-f]+ [0-9a-f]+)\n"
    rb"|:\d+ (?P<mode>\d+) [0-9a-f]+ (?P<id>[0-9a-f]+) (?:R\d+\0(?P<source>[^\0]*)|(?P<status>\w))\0(?P<path>[^\0]*)\0"
)

Versions = Mapping[str, Collection[str]]  # the ids of each path's contents


def object_id(kind: str, data: bytes, like: str) -> str:
    """The id that git gives to some contents, in a repository whose ids are as long as `like`."""
    algorithm = "sha1" if len(like) == 40 else "sha256"
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind.encode(), len(data), data), usedforsecurity=False).hexdigest()


def read_objects(repository: Repository, ids: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Each of these objects that exists, with its contents. Raises GitError."""
    for some in _batches(ids):
        may_take_long()
        output, position = run_git(repository, "cat-file", "--batch", stdin=_lines(some)), 0
        while position < len(output):
            start = output.index(b"\n", position) + 1
            name, *_, size = output[position:start].split()
            position = start
            if size.isdigit():
                position += int(size) + 1
                yield name.decode(), output[start : position - 1]


def _batches(items: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def _lines(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def object_folders(common_dir: str) -> list[str]:
    """A repository's folder of objects, and those that it borrows from."""
    folders = [real_path(f"{common_dir}/objects")]
    for folder in folders:
        for line in read_text(f"{folder}/info/alternates").splitlines():
            other = real_path(os.path.join(folder, line.strip('"')))
            if line[:1] not in ("", "#") and other not in folders and len(folders) < _MAX_ALTERNATES:
                folders.append(other)
    return folders


class _LooseWatch:
    """Counts the changes among the loose objects of large repositories, on one inotify descriptor for them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watch: FolderWatch | None = None
        self._counts: Counter[str] = Counter()  # by folder of objects

    def add(self, folder: str) -> bool:
        """Watch a folder of loose objects, and return whether that worked."""
        with self._lock:
            self._watch = self._watch or FolderWatch()
            self._watch.add(folder)
            self._watch.polled.pop(folder, None)
            return folder in self._watch

    def changes_in(self, folders: Iterable[str]) -> int:
        with self._lock:
            if self._watch:
                self._counts.update(map(os.path.dirname, self._watch.changes(()).names))
            return sum(self._counts[folder] for folder in folders)


_loose_watch = _LooseWatch()


class ObjectStore:
    """What the objects of one repository hold. Use it only while holding `lock`."""

    def __init__(self, common_dir: str) -> None:
        self.lock = threading.Lock()
        self.generation = 0  # raised by each change
        self._repository = Repository(common_dir, common_dir, common_dir)
        self._stamps: Stamps | None = None
        self._folders: list[str] = []
        self._watched_changes: int | None = None
        self._error: GitError | None = None
        self._forget()

    def _forget(self) -> None:
        self.sizes: dict[str, int] = {}  # of every blob
        self.versions: dict[str, set[str]] = defaultdict(set)  # in commits
        self.stray_versions: Versions = {}  # in trees that belong to no commit
        self.named: set[str] = set()  # the blobs in commits
        self._packs: set[tuple[str, int]] | None = None
        self._loose: set[str] = set()
        self._trees: set[str] = set()
        self._reached: set[str] = set()  # the trees in commits
        self._strays: set[str] = set()
        self._commits: dict[str, str] = {}  # each with its tree
        self._moves: dict[str, list[str]] = defaultdict(list)  # the pairs of trees that may have renamed a path
        self._renames: dict[str, list[tuple[str, str]]] = {}  # by pair of trees

    def refresh(self) -> None:
        """Catch up with the repository. Raises GitError, and does so again until the repository changes."""
        is_quiet = self._watched_changes is None or self._watched_changes == _loose_watch.changes_in(self._folders)
        if not (is_quiet and self._stamps and self._stamps.are_current()):
            may_take_long()
            self._stamps, self._error = None, None
            stamps = Stamps()
            try:
                self._catch_up(*self._files(stamps))
            except BaseException as error:
                self._forget()
                self.generation += 1
                if not isinstance(error, GitError):
                    raise
                self._error = error
            self._stamps = stamps
        if self._error:
            raise GitError(str(self._error))

    def _files(self, stamps: Stamps) -> tuple[set[tuple[str, int]], set[str]]:
        """The indexes of the packs, each with its size, and the ids of the loose objects."""
        stamps.add(f"{self._repository.common_dir}/objects")
        self._folders = object_folders(self._repository.common_dir)
        packs, fanned = set(), []
        for folder in self._folders:
            for path in (folder, f"{folder}/pack", f"{folder}/info/alternates"):
                stamps.add(path)
            for entry in scan_folder(f"{folder}/pack"):
                if entry.name.endswith(".idx") and entry.is_file():
                    packs.add((entry.path, _size(entry.path)))
            fanned += [entry.path for entry in scan_folder(folder) if re.fullmatch("[0-9a-f]{2}", entry.name)]
        is_watched = len(fanned) > _MOST_STAMPED
        for folder in fanned:
            if not (is_watched and _loose_watch.add(folder)):
                stamps.add(folder)
        self._watched_changes = _loose_watch.changes_in(self._folders) if is_watched else None
        names = (folder[-2:] + entry.name for folder in fanned for entry in scan_folder(folder))
        return packs, {name for name in names if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", name)}

    def _catch_up(self, packs: set[tuple[str, int]], loose: set[str]) -> None:
        if (packs, loose) == (self._packs, self._loose):
            return
        if sum(size for _, size in packs) // _INDEX_BYTES_FOR_AN_OBJECT + len(loose) > MAX_OBJECTS:
            raise GitError(f"it has over {MAX_OBJECTS:,} objects")
        if (packs == self._packs and loose >= self._loose) or not (packs or self._packs or self._loose):
            new = loose - self._loose
            listing = self._listing(stdin=_lines(new)) if new else []
        else:
            listing = self._listing("--batch-all-objects", "--unordered")
            if not {line[: line.index(" ")] for line in listing}.issuperset(self._known()):  # some were pruned
                self._forget()
        self._packs, self._loose = packs, loose
        self.generation += 1
        commits = []
        for name, kind, *size in map(str.split, listing):
            name = sys.intern(name)  # several of the lists hold it
            if kind == "blob":
                self.sizes[name] = int(size[0])
            elif kind == "tree":
                self._trees.add(name)
            elif kind == "commit" and name not in self._commits:
                commits.append(name)
        self._add_commits(commits)
        self._list_strays()

    def _known(self) -> Iterator[str]:
        for ids in (self.sizes, self._trees, self._commits):
            yield from ids

    def _listing(self, *options: str, stdin: bytes = b"") -> list[str]:
        output = run_git(self._repository, "cat-file", "--batch-check", "--buffer", *options, stdin=stdin)
        return output.decode().splitlines()

    def _add_commits(self, commits: list[str]) -> None:
        """Add what each commit changes from its first parent, whose own files are listed in the same way."""
        parents = {}
        for commit, text in read_objects(self._repository, commits):
            if header := re.match(rb"tree ([0-9a-f]+)\n(?:parent ([0-9a-f]+)\n)?", text):
                self._commits[commit], parents[commit] = header[1].decode(), (header[2] or b"").decode()
        pairs = set()
        for commit, parent in parents.items():
            tree, before = self._commits[commit], self._commits.get(parent)
            if tree in self._trees:  # a partial clone, or a fetch that is under way, may lack it
                pairs.add(f"{before if before in self._trees else _empty_tree(tree)} {tree}")
                self._reached.add(tree)
        for pair, changes in self._compare(pairs, "-r", "-t"):
            moved: dict[bytes, list[str]] = {b"A": [], b"D": []}
            for change in changes:
                path, name = os.fsdecode(change["path"]), sys.intern(change["id"].decode())
                if change["mode"] == b"040000":
                    self._reached.add(name)
                    continue
                self.named.add(name)
                if change["mode"].startswith(b"100"):
                    self.versions[path].add(name)
                if change["status"] in moved:
                    moved[change["status"]].append(path)
            if all(moved.values()):
                for path in (*moved[b"A"], *moved[b"D"]):
                    self._moves[path].append(pair)

    def _list_strays(self) -> None:
        """List the trees that no commit has, such as those of `git write-tree` or of a commit that was called off."""
        strays = self._trees - self._reached
        if strays == self._strays:
            return
        inner = self._compare(f"{_empty_tree(tree)} {tree}" for tree in strays)
        tops = sorted(strays - {change["id"].decode() for _, changes in inner for change in changes})
        versions = defaultdict(set)
        for _, changes in self._compare(map(" ".join, pairwise([*map(_empty_tree, tops[:1]), *tops])), "-r"):
            for change in changes:
                if change["mode"].startswith(b"100"):
                    versions[os.fsdecode(change["path"])].add(change["id"].decode())
        self._strays, self.stray_versions = strays, versions

    def _compare(self, pairs: Iterable[str], *options: str) -> Iterator[tuple[str, list[re.Match[bytes]]]]:
        """Each pair of trees, given as two ids on a line, with what the second changes."""
        for some in _batches(pairs):
            may_take_long()
            output = run_git(
                self._repository, "diff-tree", "--stdin", "-z", "--no-abbrev", *options, stdin=_lines(some)
            )
            found: list[tuple[str, list[re.Match[bytes]]]] = []
            for change in _CHANGE.finditer(output):
                if change["pair"]:
                    found.append((change["pair"].decode(), []))
                else:
                    found[-1][1].append(change)
            if len(found) != len(some):
                raise GitError("some of its trees cannot be read")
            yield from found

    def renames(self, paths: Iterable[str]) -> list[tuple[str, str]]:
        """The renames of the commits that added or removed these paths: each an old name and a new one."""
        pairs = {pair for path in paths for pair in self._moves.get(path, ())}
        unknown = pairs - self._renames.keys()
        try:
            for pair, changes in self._compare(unknown, "-r", "-M", "--diff-filter=R"):
                self._renames[pair] = [
                    (os.fsdecode(change["source"]), os.fsdecode(change["path"])) for change in changes
                ]
        except GitError:
            if not any(os.path.exists(f"{path.removesuffix('.idx')}.promisor") for path, _ in self._packs or ()):
                raise  # only a partial clone may lack the contents by which git tells a rename
        return [rename for pair in pairs for rename in self._renames.get(pair, ())]


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _empty_tree(like: str) -> str:
    return object_id("tree", b"", like)


@lru_cache(maxsize=MOST_KEPT)
def store_of(common_dir: str) -> ObjectStore:
    """The one list of a repository's objects, which its working trees and all settings of the host share."""
    return ObjectStore(common_dir)
