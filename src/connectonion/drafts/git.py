"""Running git on a repository that no caller can change: the project's, or a draft's store of trees and commits."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, NamedTuple

from connectonion.core.errors import UserError
from connectonion.core.text import printable

FILE, PROGRAM, LINK, SUBMODULE = "100644", "100755", "120000", "160000"
NO_CONVERSION = b"* -text -filter -ident -working-tree-encoding\n"  # as attributes, which outrank any in the tree
_OLDEST = (2, 38)  # the first with `merge-tree --write-tree`
_ALWAYS = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "gc.auto=0", "protocol.allow=never")
_STORE_SETTINGS = """\
[core]
	compression = 1
	bigFileThreshold = 64m
	fsync = committed
	fsyncMethod = batch
	attributesFile = /dev/null
	excludesFile = /dev/null
	protectNTFS = false
	ignoreCase = false
"""
_AUTHOR = "co <co@localhost>"


class GitError(UserError):
    """git failed, and this is what it said."""


class Entry(NamedTuple):
    """A file in a tree."""

    mode: str
    id: str


class Change(NamedTuple):
    """How one path differs between two trees. None is no file."""

    path: str
    old: Entry | None
    new: Entry | None


@cache
def git_program() -> str:
    """The path of a git that is new enough. Raises UserError."""
    program = shutil.which("git", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    said = subprocess.run([program, "version"], capture_output=True, text=True).stdout if program else ""
    if program and tuple(map(int, re.findall(r"\d+", said)[:2])) >= _OLDEST:
        return program
    raise UserError(
        f"drafts need git {'.'.join(map(str, _OLDEST))} or later, and the host has {said.strip() or 'no git'}. "
        "Install it (sudo apt install git), or let the role write in place with `draft: false` in host.yaml."
    )


class Git:
    """The repository that git finds from a folder, with the owner's settings but none of its hooks."""

    def __init__(self, folder: str, **variables: str) -> None:
        self.folder = folder
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG_")}
        self._environment = inherited | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_REPLACE_OBJECTS": "1"}
        self._environment |= {"GIT_NO_LAZY_FETCH": "1", **variables}

    @contextmanager
    def running(
        self, *args: str, stdin: IO[bytes] | int = subprocess.PIPE, ok: Sequence[int] = (0,), **variables: str
    ) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """A git command's stdin and stdout. Raises GitError if it does not end with a code in `ok`."""
        argv = [git_program(), *(word for setting in _ALWAYS for word in ("-c", setting)), *args]
        environment = self._environment | variables
        with scratch_file() as errors:
            process = subprocess.Popen(
                argv, stdin=stdin, stdout=subprocess.PIPE, stderr=errors, cwd=self.folder, env=environment
            )
            assert process.stdout
            try:
                with suppress(BrokenPipeError), process.stdout, process.stdin or open(os.devnull, "wb") as commands:
                    yield commands, process.stdout
            except BaseException:
                process.kill()
                raise
            finally:
                process.wait()
            if process.returncode not in ok:
                errors.seek(0)
                said = " ".join(os.fsdecode(errors.read(2000)).split()) or f"exit code {process.returncode}"
                raise GitError(f"git failed: {printable(said)}")

    def run(self, *args: str, stdin: bytes = b"", ok: Sequence[int] = (0,), **variables: str) -> bytes:
        with scratch_file(stdin) as given, self.running(*args, stdin=given, ok=ok, **variables) as (_, output):
            return output.read()

    def text(self, *args: str, stdin: str = "", ok: Sequence[int] = (0,), **variables: str) -> str:
        return os.fsdecode(self.run(*args, stdin=os.fsencode(stdin), ok=ok, **variables)).removesuffix("\n")

    def words(self, *args: str, stdin: str = "", ok: Sequence[int] = (0,), **variables: str) -> list[str]:
        """The output of a command that was given `-z`."""
        return self.text(*args, stdin=stdin, ok=ok, **variables).split("\0")[:-1]

    def resolve(self, revision: str) -> str | None:
        return self.text("rev-parse", "--quiet", "--verify", revision, ok=(0, 1)) or None

    def add(self, kind: str, data: bytes) -> str:
        return self.run("hash-object", "-w", "-t", kind, "--stdin", stdin=data).decode().strip()

    def blob(self, id: str) -> bytes:
        return self.run("cat-file", "blob", id)

    def sizes(self, ids: Iterable[str]) -> list[int]:
        return list(map(int, self.text("cat-file", "--batch-check=%(objectsize)", stdin=lines(ids)).split()))

    def paths(self, tree: str) -> list[str]:
        return self.words("ls-tree", "-r", "-z", "--name-only", "--full-tree", tree)

    def changes(self, old: str, new: str) -> list[Change]:
        """What differs between two trees, or two commits."""
        words = [] if old == new else self.words("diff-tree", "-r", "-z", "--no-renames", "--no-relative", old, new)
        found = []
        for line, path in zip(words[::2], words[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, _ = line[1:].split()
            sides = (Entry(mode, id) if int(mode) else None for mode, id in ((old_mode, old_id), (new_mode, new_id)))
            found.append(Change(path, *sides))
        return found

    def edited(self, tree: str, entries: Mapping[str, Entry | None]) -> str:
        """A tree with some paths set or removed."""
        if not entries:
            return tree
        with self.editing(tree) as edit:
            for path in (path for path, entry in entries.items() if entry is None):
                edit.remove(path)
            for path, entry in entries.items():
                if entry:
                    edit.put(path, entry)
        return edit.tree

    @contextmanager
    def editing(self, tree: str | None) -> Iterator["TreeEdit"]:
        """Make a tree from another, or from nothing. It is the edit's `tree` after the block."""
        with self.running("fast-import", "--quiet", "--done", "--depth=0") as (commands, answers):
            commands.write(f"commit refs/co/edit\nmark :1\ncommitter {_AUTHOR} 0 +0000\ndata 0\n\n".encode())
            commands.write(f'M 040000 {tree} ""\n'.encode() if tree else b"")
            yield (edit := TreeEdit(commands))
            commands.write(b'\nls :1 ""\nreset refs/co/edit\n\ndone\n')  # so no ref is written
            commands.close()
            edit.tree = answers.read().decode().removeprefix("040000 tree ").strip()

    def take_pack(self, pack: IO[bytes]) -> None:
        """Add a pack's objects, after checking each of them and that nothing they name is missing."""
        with self.running("index-pack", "--strict", "--stdin", stdin=pack, GIT_ALLOC_LIMIT="2g") as (_, output):
            output.read()

    def contents(self, ids: Iterable[str]) -> Iterator[bytes]:
        with (
            scratch_file(lines(ids).encode()) as asked,
            self.running("cat-file", "--batch", stdin=asked) as (_, output),
        ):
            while header := output.readline():
                yield output.read(int(header.split()[2]) + 1)[:-1]


class TreeEdit:
    """The changes that `Git.editing` makes. Remove before adding, since a file may take a folder's place."""

    def __init__(self, commands: IO[bytes]) -> None:
        self._commands = commands
        self.tree = ""

    def remove(self, path: str) -> None:
        self._commands.write(b"D %b\n" % _quoted(path))

    def put(self, path: str, entry: Entry) -> None:
        self._commands.write(b"M %b %b %b\n" % (entry.mode.encode(), entry.id.encode(), _quoted(path)))

    def add(self, path: str, mode: str, size: int, pieces: Iterable[bytes]) -> None:
        """Add a file, whose pieces must come to exactly `size` bytes."""
        self._commands.write(b"M %b inline %b\ndata %d\n" % (mode.encode(), _quoted(path), size))
        self._commands.writelines(pieces)
        self._commands.write(b"\n")


class Store(Git):
    """A draft's private repository. It has no settings but ours, and never converts a file."""

    def __init__(self, folder: str) -> None:
        unset = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        super().__init__(folder, GIT_DIR=folder, GIT_CONFIG_COUNT="0", GIT_CONFIG_PARAMETERS="", **unset)
        self.packs = os.path.join(folder, "objects", "pack")

    @classmethod
    def make(cls, folder: str, hash_name: str) -> "Store":
        os.mkdir(folder)
        store = cls(folder)
        store.run("init", "--quiet", "--bare", "--template=", f"--object-format={hash_name}")
        with open(os.path.join(folder, "config"), "a") as config:
            config.write(_STORE_SETTINGS)
        os.mkdir(os.path.join(folder, "info"))
        with open(os.path.join(folder, "info", "attributes"), "wb") as attributes:
            attributes.write(NO_CONVERSION)
        return store

    def commit(self, tree: str, *parents: str, message: str = "", time: int = 0) -> str:
        heads = [f"tree {tree}", *(f"parent {parent}" for parent in parents)]
        heads += (f"{who} {_AUTHOR} {time} +0000" for who in ("author", "committer"))
        return self.add("commit", lines([*heads, "", message]).encode())

    def pack(self, revisions: Iterable[str], folder: str, borrowed: str = "") -> str:
        """Write what some revisions reach as one pack in a folder, and return its name.

        `borrowed` is another repository's folder of objects, to take them from.
        """
        args = ("--quiet", "--revs", "--delta-base-offset", "--window=0", "--missing=allow-any", f"{folder}/pack")
        others = os.fsdecode(_quoted(borrowed)) if borrowed else ""
        return "pack-" + self.text(
            "pack-objects", *args, stdin=lines(revisions), GIT_ALTERNATE_OBJECT_DIRECTORIES=others
        )

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder for files that are needed for a moment. `keep_only` deletes those that a crash left.

        A `TemporaryDirectory` would be deleted when a host stops, under the thread that is still working in it.
        """
        os.makedirs(folder := os.path.join(self.folder, "scratch"), exist_ok=True)
        scratch = tempfile.mkdtemp(dir=folder)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def merge(self, base: str, ours: str, theirs: str) -> tuple[str, list[str] | None]:
        """Merge two trees as `git merge` would. Returns the result, and after a conflict the paths that have one."""
        if ours in (base, theirs) or theirs == base:
            return (theirs if ours == base else ours), None
        start = self.commit(base)
        args = ("--write-tree", "-z", "--name-only", self.commit(ours, start), self.commit(theirs, start))
        tree, *rest = self.words("merge-tree", *args, ok=(0, 1))
        paths, messages = rest[: rest.index("")] if rest else [], rest[rest.index("") + 1 :] if rest else []
        conflicts = []
        while messages:  # each is a count, that many paths, a kind and a sentence
            count = int(messages[0])
            if messages[count + 1].startswith("CONFLICT"):
                conflicts += messages[1 : count + 1]
            del messages[: count + 3]
        named = dict.fromkeys(re.sub(r"~[0-9a-f]{40,}$", "", path) for path in (*paths, *conflicts))
        return tree, list(named) or None

    def keep_only(self, ids: Iterable[str]) -> None:
        """Free the room of every object that these do not reach."""
        with open(os.path.join(self.folder, "packed-refs"), "w") as refs:
            refs.writelines(f"{id} refs/kept/{id}\n" for id in sorted(set(ids)))
        shutil.rmtree(os.path.join(self.folder, "scratch"), ignore_errors=True)
        self.run("repack", "-a", "-d", "-q", "--window=0", "--no-write-bitmap-index")
        self.run("prune", "--expire=now")


def lines(items: Iterable[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def scratch_file(data: bytes = b"") -> IO[bytes]:
    """A file with no name that holds these bytes. It is in memory, so git can report a full disk through it."""
    file = open(os.memfd_create("git"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _quoted(path: str) -> bytes:
    return b'"%b"' % os.fsencode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
