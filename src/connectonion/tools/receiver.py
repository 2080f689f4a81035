"""The end of a copy that writes a stream's files. Everything here blocks."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from connectonion.access.paths import prefixes
from connectonion.access.secrets import SecretError
from connectonion.core.errors import ProtocolError, UserError
from connectonion.core.text import printable
from connectonion.protocol import files
from connectonion.protocol.files import FileEntry, FileWithdrawn, LinkEntry, StreamReader
from connectonion.tools import scoped
from connectonion.tools.bounds import AccessError, Bounds
from connectonion.tools.replace import Stamp
from connectonion.tools.scoped import Folder
from connectonion.tools.skipped import OUT_OF_BOUNDS, SECRET, Reason
from connectonion.tools.transfer import Tally, WhyRefused, is_folder, is_pattern, matches, same_name, stays_inside

_READ_ONLY = Reason(".git that may not be written", ".git that may not be written")
_ONTO_A_FOLDER = Reason("link whose name a folder has", "links whose names folders have")
_OWN_FOLDERS = (".git", ".co")
_LONGEST_CHAIN = 40  # of links that lead to one another, as in Linux
_LINK_BYTES = 64 << 20  # for the links of one tree, which wait in memory until it is finished


class _Link(NamedTuple):
    """A link that waits for its tree to be finished."""

    text: str
    path: str  # as the caller would write it


class Receiver:
    """Writes a stream's files at a target, each whole or not at all. It raises ConnectOnionError at the first failure.

    `names` are those of the sources, and the stream may hold nothing else. With `may_be_glob`, the one name also
    stands for those that it matches. `link_scope` is what links may lead to, if that is less than `scope`.
    `takes_secrets` is for a host that may be sent secrets, which its other callers must not see arriving.
    `taken` has the names that earlier streams of the same copy wrote at the target, and gets this one's.
    """

    def __init__(
        self,
        scope: Bounds,
        target: str,
        names: Sequence[str],
        *,
        recursive: bool,
        may_be_glob: bool = False,
        why_refused: WhyRefused | None = None,
        link_scope: Bounds | None = None,
        takes_secrets: bool = False,
        taken: set[str] | None = None,
    ) -> None:
        self.tally = Tally()
        self._scope, self._target, self._names = scope, target, names
        self._is_recursive, self._may_be_glob, self._why_refused = recursive, may_be_glob, why_refused
        self._is_into_folder = is_folder(scope, target)
        self._link_scope, self._takes_secrets = link_scope or scope, takes_secrets
        self._taken = set() if taken is None else taken
        self._tree = ""  # the real path of the outermost folder that is being written
        self._links: dict[str, _Link] = {}  # by the real path that each will have
        self._link_bytes = 0

    def path_for(self, name: str) -> str:
        """Where a source goes: into the target if that is a folder, and otherwise in its place."""
        return os.path.join(self._target, name) if self._is_into_folder and name else self._target

    def receive(self, pieces: Iterable[bytes]) -> None:
        """Write the whole stream. Each outermost entry must be one that was asked for."""
        reader, expected = StreamReader(pieces), set(self._names)
        for entry in iter(reader.next_entry, None):
            assert isinstance(entry, FileEntry)  # the reader takes a link only inside a folder
            self.tally.total = reader.total
            is_from_glob = self._may_be_glob and entry.name not in ("", self._names[0])
            is_asked_for = matches(entry.name, self._names[0]) if is_from_glob else entry.name in expected
            if not is_asked_for or (entry.is_folder and not self._is_recursive):
                raise ProtocolError(f"the other end sent `{printable(entry.name)}`, which was not asked for")
            expected.discard(self._names[0] if is_from_glob else entry.name)
            if entry.name and entry.name in self._taken:  # the contents of `a/.` and `b/.` are merged, as by cp
                raise UserError(same_name(entry.name))
            self._taken.add(entry.name)
            path = self.path_for(entry.name)
            needs_folder = len(self._names) > 1 or is_from_glob or (not entry.is_folder and not _ends_in_name(path))
            if needs_folder and not self._is_into_folder:
                raise UserError(f"there is no folder `{printable(path)}` to copy into. Make it first.")
            self._write(reader, entry, None, path)
            self._make_links()
        if expected and not (self._may_be_glob and is_pattern(self._names[0])):
            raise ProtocolError(f"the other end did not send `{printable(min(expected))}`")

    def _write(self, reader: StreamReader, entry: FileEntry, parent: Folder | None, path: str) -> None:
        """Write one entry, in an open folder or else by its path."""
        self._require_listed(f"{path}/" if entry.is_folder else path)
        try:
            # The owner keeps the right to write, so that the same copy can be made again.
            if entry.is_folder:
                mode = entry.mode | stat.S_IRWXU
                with parent.make_folder(entry.name, mode) if parent else Folder.make(self._scope, path, mode) as folder:
                    self._tree = self._tree if parent else folder.real
                    self._fill_folder(reader, entry, folder)
            else:
                stamp = Stamp(entry.mode | stat.S_IRUSR | stat.S_IWUSR, entry.modified_ns, self._takes_secrets)
                with suppress(FileWithdrawn):  # the sender reports that failure
                    self._fill_file(reader, self._replacing(parent, entry.name, path, stamp))
        except FileNotFoundError:
            missing = os.path.dirname(path.rstrip("/")) or "."
            raise UserError(f"there is no folder `{printable(missing)}` to copy into. Make it first.") from None
        except OSError as error:
            raise _cannot_write(path, error) from None

    def _require_listed(self, path: str) -> None:
        if self._why_refused and (why := self._why_refused(path)):
            raise AccessError(path, why)

    def _replacing(self, parent: Folder | None, name: str, path: str, stamp: Stamp) -> AbstractContextManager[BinaryIO]:
        if parent is None:
            return scoped.replace_file(self._scope, path, stamp=stamp)
        # An earlier copy may have made a link here. Writing through it would overwrite another file of the same tree.
        return parent.replace_file(name, stamp, partial(stays_inside, self._scope, self._tree, parent.real))

    def _fill_folder(self, reader: StreamReader, entry: FileEntry, folder: Folder) -> None:
        for inner in iter(reader.next_entry, None):
            path = folder.path_of(inner.name)
            if isinstance(inner, LinkEntry):
                self._keep_link(f"{folder.real}/{inner.name}", _Link(inner.text, path))
                continue
            try:
                self._write(reader, inner, folder, path)
            except (SecretError, AccessError) as error:
                if isinstance(error, AccessError) and not (error.path == path and inner.name.lower() in _OWN_FOLDERS):
                    raise
                self.tally.leave_out(path, SECRET if isinstance(error, SecretError) else _READ_ONLY)
                reader.skip(inner)
        if entry.name:
            _set_time(folder, entry.modified_ns)

    def _fill_file(self, reader: StreamReader, replacing: AbstractContextManager[BinaryIO]) -> None:
        size = self.tally.size
        try:
            with replacing as file:
                for part in reader.content():
                    file.write(part)
                    self.tally.size += len(part)
        except BaseException:
            self.tally.size = size
            raise
        self.tally.files += 1

    def _keep_link(self, real: str, link: _Link) -> None:
        self._require_listed(link.path)
        self._links[real] = link
        self._link_bytes += len(real) + len(link.text) + len(link.path)
        if self._link_bytes > _LINK_BYTES:
            raise UserError(f"the links of one tree take over {_LINK_BYTES >> 20} MiB. Copy it in parts, or with -L.")

    def _make_links(self) -> None:
        """Make each waiting link after those that it goes through, so that none exists before it has been judged."""
        for _ in range(_LONGEST_CHAIN):
            for real, link in list(self._links.items()):
                if self._settle(real, link):
                    del self._links[real]
        for link in self._links.values():  # they lead round in a circle
            self.tally.leave_out(link.path, OUT_OF_BOUNDS)
        self._links, self._link_bytes = {}, 0

    def _settle(self, real: str, link: _Link) -> bool:
        """Make a link, or leave it out. False if it goes through one that is still waiting."""
        parent, _, name = real.rpartition("/")
        try:
            found = stays_inside(self._link_scope, self._tree, parent, link.text)
            if found is None:
                raise AccessError(link.path, "leads out of the tree")
            if any(path in self._links for path in (*found.links, *prefixes(found.path))):
                return False
            with Folder.open(self._scope, parent or "/") as folder:
                if folder.real != parent:
                    raise AccessError(link.path, "has been moved")
                modified_ns = os.fstat(folder.fileno()).st_mtime_ns
                folder.make_link(name, link.text)
                _set_time(folder, modified_ns)
            self.tally.files += 1
        except (SecretError, AccessError) as error:
            self.tally.leave_out(link.path, SECRET if isinstance(error, SecretError) else OUT_OF_BOUNDS)
        except IsADirectoryError:
            self.tally.leave_out(link.path, _ONTO_A_FOLDER)
        except OSError as error:
            raise _cannot_write(link.path, error) from None
        return True


def _ends_in_name(path: str) -> bool:
    return files.is_name(os.path.basename(path))


def _cannot_write(path: str, error: OSError) -> UserError:
    return UserError(f"cannot write `{printable(path)}`: {error.strerror}. It was left as it was.")


def _set_time(folder: Folder, modified_ns: int) -> None:
    with suppress(OSError):  # another user's folder, or a read-only one
        os.utime(folder.fileno(), ns=(modified_ns, modified_ns))


def receive_into(output: BinaryIO, pieces: Iterable[bytes], tally: Tally) -> None:
    """Write the bytes of a stream's one file to a pipe or the like."""
    reader = StreamReader(pieces)
    for entry in iter(reader.next_entry, None):
        if isinstance(entry, LinkEntry) or entry.is_folder or tally.files:
            raise UserError("only a single file can be copied to a stream. Name one, or copy into a folder.")
        tally.total, tally.files = reader.total, 1
        with suppress(FileWithdrawn):  # the sender reports that failure
            for part in reader.content():
                output.write(part)
                tally.size += len(part)
