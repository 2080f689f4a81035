"""The git repository in a draft: writing it from the store, and taking the caller's commits into the store.

The caller can write its settings and hooks, so the host treats it only as files, and runs git on it in a sandbox.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from connectonion.access.git_settings import without_logins
from connectonion.drafts.folder import Folder, join
from connectonion.drafts.git import NO_CONVERSION, GitError, Store, lines
from connectonion.drafts.history import Refs, excluding, head_of, stored_refs, tips_of
from connectonion.drafts.project import Checkout
from connectonion.drafts.record import Origin
from connectonion.drafts.room import Room
from connectonion.drafts.sandboxed import run_in_sandbox

_ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_REF = r"refs/[^\x00-\x20\x7f]{1,1000}"
_MOST_REFS = 100_000
LFS_POINTER = re.compile(rb"\Aversion https://git-lfs\S+\n(?:.+\n)*?oid sha256:([0-9a-f]{64})\n")
_POINTER_BYTES = range(100, 1024)
# The owner's settings that say how the files are to be read, and where the branches came from. None names a program.
_CARRIED = re.compile(
    r"core\.(autocrlf|eol|filemode|symlinks|ignorecase)|submodule\..+\.(url|active)"
    r"|remote\..+\.(url|fetch)|branch\..+\.(remote|merge)"
)
_LFS = {"clean": "git-lfs clean -- %f", "smudge": "git-lfs smudge -- %f", "process": "git-lfs filter-process"}
# What a merge, a rebase or a git that was killed leaves behind, and what would make git look elsewhere for its refs.
_UNFINISHED = (
    *("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "AUTO_MERGE"),
    *("index.lock", "HEAD.lock", "packed-refs.lock", "commondir", "refs"),
)


class OwnRepository:
    """The `.git` of a draft, or of a submodule in it."""

    def __init__(self, store: Store, files: Folder, folder: str = "") -> None:
        self._store, self._files, self._folder = store, files, folder
        self._git = join(folder, ".git")

    def delete(self) -> None:
        self._files.delete(self._git)

    def has_settings(self) -> bool:
        """Whether git can use it, and knows whom to name as the author."""
        if self.refs() is None:
            return False
        with suppress(GitError):
            run_in_sandbox(self._files.path, "git rev-parse --git-dir && git config user.name", "")
            return True
        return False

    def refs(self) -> Refs | None:
        """Its refs, which may name anything. None if it is no repository."""
        head = re.fullmatch(rf"({_ID}|ref: {_REF})\s*", self._text("HEAD"))
        if head is None or not self._files.is_folder(f"{self._git}/objects"):
            return None
        packed = re.findall(rf"(?m)^({_ID}) ({_REF})$", self._text("packed-refs", 200 * _MOST_REFS))
        refs = {name: id for id, name in packed}
        for _, (path, status) in zip(range(_MOST_REFS), self._files.walk(f"{self._git}/refs"), strict=False):
            name = path[len(self._git) + 1 :]
            is_ref = stat.S_ISREG(status.st_mode) and re.fullmatch(_REF, name) and not name.endswith(".lock")
            if is_ref and re.fullmatch(_ID, id := self._text(name).strip()):
                refs[name] = id
        return refs | {"HEAD": head[1]}

    def _text(self, name: str, limit: int = 2000) -> str:
        return os.fsdecode(self._files.read(f"{self._git}/{name}", limit))

    def collect(self, refs: Refs, known: Iterable[str], room: Room) -> Refs:
        """Bring what its refs reach into the store, and return those that name something. Raises GitError."""
        if missing := self._missing(tips_of(refs)):
            script = "git rev-list --objects --ignore-missing --stdin | git pack-objects --quiet --stdout"
            with self._store.scratch() as scratch, open(f"{scratch}/pack", "w+b") as pack:
                run_in_sandbox(self._files.path, script, lines([*missing, *excluding(known)]), pack, room.left())
                pack.seek(0)
                self._store.take_pack(pack)
            missing = self._missing(missing)
        if head_of(refs) in missing:
            raise GitError("the draft's repository lacks the commit that is checked out")
        return {name: value for name, value in refs.items() if value not in missing}

    def _missing(self, ids: Iterable[str]) -> set[str]:
        return set(re.findall(r"(\w+) missing", self._store.text("cat-file", "--batch-check", stdin=lines(ids))))

    def install(self, origin: Origin, refs: Refs) -> None:
        """Make these its refs, with an index to match. Any objects, logs and settings that it has stay."""
        for folder in (self._git, f"{self._git}/objects", f"{self._git}/objects/pack", f"{self._git}/info"):
            self._files.unlock(folder)
            if not self._files.is_folder(folder):
                self._files.delete(folder)
        self.add_packs(origin)
        for name in _UNFINISHED:
            self._files.delete(f"{self._git}/{name}")
        for folder in ("refs/heads", "refs/tags", "objects/info"):
            with self._files.opened(f"{self._git}/{folder}", make=True):
                pass
        with self._store.scratch() as scratch:
            given = tips_of(stored_refs(self._store, origin.refs))
            if own := tips_of(refs) - given:
                self._add_pack(scratch, self._store.pack([*own, *excluding(given)], scratch))
        self.write_index(origin, head_of(refs))
        listed = lines(f"{id} {name}" for name, id in sorted(refs.items()) if name.startswith("refs/"))
        self._files.write(f"{self._git}/packed-refs", os.fsencode(listed))
        self._files.write(f"{self._git}/HEAD", os.fsencode(f"{refs['HEAD']}\n"))

    def write_index(self, origin: Origin, head: str | None) -> None:
        """Give it an index that matches a commit, and in which the files that it was not given count as unchanged."""
        with self._store.scratch() as scratch:
            self._store.run("read-tree", head or "--empty", GIT_INDEX_FILE=f"{scratch}/index")
            if origin.left_out and head:
                absent = "".join(f"{path}\0" for path in set(origin.left_out).intersection(self._store.paths(head)))
                args = ("-C", scratch, "update-index", "--skip-worktree", "-z", "--stdin")
                self._store.text(*args, stdin=absent, GIT_INDEX_FILE=f"{scratch}/index", GIT_WORK_TREE=scratch)
            self._copy(f"{scratch}/index", "index")

    def add_packs(self, origin: Origin) -> None:
        for pack in origin.packs:
            self._add_pack(self._store.packs, pack)
        if not origin.stands_for and os.path.exists(shallow := f"{self._store.folder}/shallow"):
            self._copy(shallow, "shallow")

    def _add_pack(self, folder: str, pack: str) -> None:
        for name in (f"{pack}.pack", f"{pack}.idx"):
            present = self._files.status(f"{self._git}/objects/pack/{name}")
            if present is None or present.st_size != os.path.getsize(f"{folder}/{name}"):
                self._copy(f"{folder}/{name}", f"objects/pack/{name}")

    def _copy(self, source: str, name: str) -> None:
        with open(source, "rb") as file:
            self._files.write(f"{self._git}/{name}", file)

    def move_refs(self, moves: dict[str, tuple[str, str]]) -> None:
        """Give refs new ids, unless the caller has moved one from its old id. "" is any old id. Raises GitError."""
        commands = lines(f"update {name} {new} {old}".rstrip() for name, (old, new) in moves.items())
        run_in_sandbox(self._files.path, "git update-ref -m 'co draft update' --stdin", commands)

    def configure(self, hash_name: str, author: str, excludes: bytes, history_of: Checkout | None, room: Room) -> None:
        """Write its settings. With no history, its files are committed byte for byte, whatever their attributes say."""
        settings = {"core.repositoryformatversion": "0", "core.bare": "false", "core.logallrefupdates": "true"}
        if hash_name != "sha1":
            settings |= {"core.repositoryformatversion": "1", "extensions.objectformat": hash_name}
        settings |= {"user.name": author, "user.email": f"{author}@connectonion.invalid"}
        attributes = NO_CONVERSION
        if history_of:
            attributes = history_of.own_file("info/attributes")
            for name, value in history_of.settings.items():
                if _CARRIED.fullmatch(name) and without_logins(name) == name:
                    settings[name] = without_logins(value)
            if "filter.lfs.clean" in history_of.settings or "filter.lfs.process" in history_of.settings:
                settings |= {f"filter.lfs.{name}": command for name, command in _LFS.items()}
            self.add_large_files(history_of, room)
        self._files.write(f"{self._git}/config", os.fsencode(lines(map(_setting, settings.items()))))
        self._files.write(f"{self._git}/info/exclude", excludes + b"\n.co/\n")
        self._files.write(f"{self._git}/info/attributes", attributes)

    def add_large_files(self, checkout: Checkout, room: Room) -> None:
        """Copy the files of Git LFS that the store's commits point to."""
        theirs = Folder(checkout.repository.common_dir)
        if theirs.is_folder("lfs/objects"):
            objects = self._store.text("cat-file", "--batch-all-objects", "--batch-check", "--unordered")
            for path in large_files(self._store, objects):
                if (status := theirs.status(path)) and not self._files.status(f"{self._git}/{path}"):
                    room.take(status.st_size, "the files of Git LFS")
                    with theirs.open(path) as file:
                        self._files.write(f"{self._git}/{path}", file)

    def refresh_index(self) -> list[str]:
        """Spare the caller's first `git status` from reading every file, and return those that differ from HEAD.

        It is only for a draft that nobody can reach yet, since git reads the files.
        """
        top = os.path.join(self._files.path, self._folder)
        index = {"GIT_INDEX_FILE": f"{top}/.git/index", "GIT_WORK_TREE": top}
        self._store.text("-C", top, "update-index", "-q", "--ignore-submodules", "--refresh", ok=(0, 1), **index)
        return self._store.words("-C", top, "diff-files", "-z", "--name-only", "--ignore-submodules", ok=(0,), **index)


def large_files(store: Store, objects: str) -> Iterator[str]:
    """Where in a git folder LFS keeps the files that some objects point to. They come from `cat-file --batch-check`."""
    small = [id for id, size in re.findall(r"(\w+) blob (\d+)", objects) if int(size) in _POINTER_BYTES]
    for pointer in filter(None, map(LFS_POINTER.match, store.contents(small))):
        name = pointer[1].decode()
        yield f"lfs/objects/{name[:2]}/{name[2:4]}/{name}"


def _setting(setting: tuple[str, str]) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("\n", r"\n") + '"'

    section, *middle, key = setting[0].split(".")
    header = f"{section} {quoted('.'.join(middle))}" if middle else section
    return f"[{header}]\n\t{key} = {quoted(setting[1])}"
