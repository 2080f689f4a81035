"""The two ends of a copy: one reads files into a stream, and the other writes them out. Everything here blocks.

A host and a caller run the same code, each inside a scope. The host's is the one that the gate gives the caller. The
caller's own is the folder that it sends, or the target that it named.
"""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatchcase
from typing import BinaryIO

from connectonion.access.secrets import SecretError, Secrets
from connectonion.core.errors import ProtocolError, UserError
from connectonion.core.result import Outcome
from connectonion.core.text import printable
from connectonion.protocol import files
from connectonion.protocol.files import FileEntry, FileWithdrawn, StreamReader
from connectonion.tools import scoped
from connectonion.tools.scoped import AccessError, Bounds, Folder, NoSecrets, OpenScope

# Why the whitelist's entries keep a path from a copy, or None. A folder's path ends in a slash.
WhyRefused = Callable[[str], str | None]
Source = tuple[Bounds, str]

# Why something inside a folder was left out, for one and for several.
_SECRET = "secret", "secrets"
_OUT_OF_BOUNDS = "link or path that is out of bounds", "links or paths that are out of bounds"
_NOT_A_FILE = "pipe, socket or broken link", "pipes, sockets or broken links"
_READ_ONLY = ".git or .co that may not be written", ".git or .co that may not be written"
_OWN_FOLDERS = (".git", ".co")
_NAMES_SHOWN = 3


class Tally:
    """How far a copy has got, and what it has left out. Another thread may read the counts, for a progress bar."""

    def __init__(self) -> None:
        self.files = self.size = 0
        self.total: int | None = None  # the size to expect, if it is known
        self._left_out: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], list[str]] = {}

    def leave_out(self, path: str, why: tuple[str, str]) -> None:
        self._left_out[why] += 1
        if self._left_out[why] <= _NAMES_SHOWN:
            self._examples.setdefault(why, []).append(printable(path))

    def summary(self) -> str:
        file_unit, size_unit = "file" if self.files == 1 else "files", "byte" if self.size == 1 else "bytes"
        return f"{self.files} {file_unit}, {self.size} {size_unit}\n"

    def notes(self) -> str:
        """A line for each reason for which something was left out."""
        lines = []
        for why, count in self._left_out.items():
            shown = self._examples[why] + (["..."] if count > _NAMES_SHOWN else [])
            lines.append(f"left out {count} {why[0] if count == 1 else why[1]}: {', '.join(shown)}\n")
        return "".join(lines)


def writing_below(project: str, home: str, path: str) -> OpenScope:
    """The scope for a copy's target, where the one who named it may write anything, secrets included."""
    return confined(OpenScope(NoSecrets(project, home)), path)


def reading_anywhere(secrets: Secrets, path: str) -> OpenScope:
    """The scope for a source, where the one who named it may read anything. It hides secrets, unless one is named."""
    unguarded = OpenScope(NoSecrets(secrets.project, secrets.home))
    found = scoped.readable(unguarded, path)
    is_file = found.status is not None and not found.is_folder
    return unguarded if is_file or secrets.covers(found.path) else OpenScope(secrets)


def confined(scope: OpenScope, path: str) -> OpenScope:
    """The part of a scope that lies at or below a path."""
    return scope._replace(root=scoped.readable(scope, path).path)


def name_of(path: str) -> str:
    """The name that a source takes in a target folder. As with cp, `dir/.` has none, so its contents go there."""
    name = os.path.basename(path.rstrip("/"))
    return name if files.is_name(name) and path.rstrip("/") != "~" else ""


def is_folder(scope: Bounds, path: str) -> bool:
    """Whether the path is a folder that the caller may read."""
    with suppress(AccessError, SecretError):
        return scoped.readable(scope, path).is_folder
    return False


def _matches(name: str, pattern: str) -> bool:
    """Match as a shell does: a name that starts with a dot needs a pattern that does."""
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def _is_glob(scope: Bounds, path: str) -> bool:
    """Whether a source's last name is a pattern, and not just an odd name."""
    return _is_pattern(name_of(path)) and scoped.readable(scope, path).status is None


class Sender:
    """Reads files and folders into a stream. It raises UserError or SecretError for a source that it cannot send.

    Inside a folder it goes on past a file that it cannot read, as cp does, and `failed` then says so.
    """

    def __init__(self, sources: Sequence[Source], *, recursive: bool, why_refused: WhyRefused | None = None) -> None:
        self.tally = Tally()
        self._sources, self._is_recursive, self._why_refused = sources, recursive, why_refused
        self._only_measures = False
        self._open_folders: list[tuple[int, int]] = []  # by device and inode, to notice a link that leads back up
        self._unreadable = 0
        self._first_unreadable = ""

    @property
    def failed(self) -> Outcome | None:
        """Once the stream has ended: the failure, if some files could not be read."""
        if not self._unreadable:
            return None
        more = f" (and {self._unreadable - 1} more)" if self._unreadable > 1 else ""
        rest = " The rest was copied." if self.tally.files else ""
        return Outcome("failed", f"{self._first_unreadable}{more}.{rest}")

    def stream(self, *, with_total: bool = False) -> Iterator[bytes]:
        """The stream in chunks, some of them empty. A total, for a progress bar, costs one more walk."""
        if with_total:
            total = 0
            for total in self.measure():  # noqa: B007
                yield b""
            yield files.total_record(total)
        yield from files.in_chunks(self._records())

    def measure(self) -> Iterator[int]:
        """Walk the sources without reading them, and yield their size so far."""
        measurer = Sender(self._sources, recursive=self._is_recursive, why_refused=self._why_refused)
        measurer._only_measures = True
        return (measurer.tally.size for _ in measurer._records())

    def _records(self) -> Iterator[bytes]:
        for scope, path in self._sources:
            try:
                yield from self._source(scope, path)
            except OSError as error:
                raise UserError(_cannot_read(error.filename or path, error)) from None
        yield files.END

    def _source(self, scope: Bounds, path: str) -> Iterator[bytes]:
        name = name_of(path)
        if _is_glob(scope, path):
            with Folder.open(scope, os.path.dirname(path.rstrip("/")) or ".") as folder:
                found = [entry for entry in folder.entries() if _matches(entry.name, name)]
                if not found:
                    raise UserError(f"nothing matches `{printable(path)}`")
                yield from self._inside(scope, folder, found)
        elif name and not scoped.readable(scope, path).is_folder:
            with scoped.open_file(scope, path) as file:
                yield from self._file(file.fileno(), os.fstat(file.fileno()), name, path)
        elif not self._is_recursive:
            raise UserError(needs_recursion(path))
        else:
            with Folder.open(scope, path) as folder:
                yield from self._folder(scope, folder, name)

    def _folder(self, scope: Bounds, folder: Folder, name: str) -> Iterator[bytes]:
        status = os.fstat(folder.fileno())
        if (status.st_dev, status.st_ino) in self._open_folders:
            self.tally.leave_out(folder.prefix.rstrip("/"), _NOT_A_FILE)
            return
        if len(self._open_folders) >= files.DEEPEST:
            raise UserError(f"`{printable(folder.prefix[:300])}...` is over {files.DEEPEST} folders deep")
        self._open_folders.append((status.st_dev, status.st_ino))
        yield FileEntry(name, True, status.st_mode, status.st_mtime_ns).record()
        yield from self._inside(scope, folder, folder.entries())
        yield files.END
        self._open_folders.pop()

    def _inside(self, scope: Bounds, folder: Folder, entries: Iterable[os.DirEntry[str]]) -> Iterator[bytes]:
        for entry in entries:
            path = folder.path_of(entry.name)
            opened = self._open(scope, folder, entry, path)
            if isinstance(opened, Folder):
                with opened:
                    yield from self._folder(scope, opened, entry.name)
            elif opened:
                try:
                    yield from self._file(*opened, entry.name, path)
                finally:
                    os.close(opened[0])
            else:
                yield b""

    def _open(
        self, scope: Bounds, folder: Folder, entry: os.DirEntry[str], path: str
    ) -> Folder | tuple[int, os.stat_result] | None:
        """A folder, or a file's descriptor and status. None for what is left out."""
        try:
            is_link = entry.is_symlink()
            status = _follow(scope, path) if is_link else None
            leads_to_folder = stat.S_ISDIR(status.st_mode) if status else entry.is_dir(follow_symlinks=False)
            leads_to_file = stat.S_ISREG(status.st_mode) if status else entry.is_file(follow_symlinks=False)
            if self._why_refused and self._why_refused(f"{path}/" if leads_to_folder else path):
                self.tally.leave_out(path, _OUT_OF_BOUNDS)
            elif leads_to_file and is_link:
                return (fd := scoped.open_descriptor(scope, path)), os.fstat(fd)
            elif leads_to_file:
                return folder.open_file(entry.name)
            elif not leads_to_folder:
                self.tally.leave_out(path, _NOT_A_FILE)
            elif not self._is_recursive:
                self._note_unreadable(needs_recursion(path).rstrip("."))
            else:
                return Folder.open(scope, path) if is_link else folder.open_folder(entry.name)
        except SecretError:
            self.tally.leave_out(path, _SECRET)
        except AccessError:
            self.tally.leave_out(path, _OUT_OF_BOUNDS)
        except OSError as error:
            self._note_unreadable(_cannot_read(path, error))
        return None

    def _note_unreadable(self, message: str) -> None:
        self._unreadable += 1
        self._first_unreadable = self._first_unreadable or message

    def _file(self, fd: int, status: os.stat_result, name: str, path: str) -> Iterator[bytes]:
        yield FileEntry(name, False, status.st_mode, status.st_mtime_ns).record()
        if self._only_measures:
            self.tally.size += status.st_size
            return
        try:
            yield from files.content_records(self._blocks(fd, status))
        except OSError as error:
            self._note_unreadable(_cannot_read(path, error))
            yield files.END
        else:
            self.tally.files += 1

    def _blocks(self, fd: int, status: os.stat_result) -> Iterator[bytes]:
        """A file's bytes, up to its size at the start, so that a growing log ends. Raises OSError if it was rewritten.

        A file of size 0 is read to its end, since those in /proc all say 0.
        """
        size, sent = status.st_size, 0
        while block := os.read(fd, min(size - sent, files.BLOCK_BYTES) if size else files.BLOCK_BYTES):
            sent += len(block)
            self.tally.size += len(block)
            yield block
        now = os.fstat(fd)
        if now.st_size < size or (now.st_size == size > 0 and now.st_mtime_ns != status.st_mtime_ns):
            raise OSError(errno.EAGAIN, "it changed while it was being read")


class Receiver:
    """Writes a stream's files at a target, each whole or not at all. It raises ConnectOnionError at the first failure.

    `names` are those of the sources, and the stream may hold nothing else. With `may_be_glob`, the one name also
    stands for those that it matches.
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
    ) -> None:
        self.tally = Tally()
        self._scope, self._target, self._names = scope, target, names
        self._is_recursive, self._may_be_glob, self._why_refused = recursive, may_be_glob, why_refused
        self._is_into_folder = is_folder(scope, target)

    def path_for(self, name: str) -> str:
        """Where a source goes: into the target if that is a folder, and otherwise in its place."""
        return os.path.join(self._target, name) if self._is_into_folder and name else self._target

    def receive(self, pieces: Iterable[bytes]) -> None:
        """Write the whole stream. Each outermost entry must be one that was asked for."""
        reader, expected = StreamReader(pieces), set(self._names)
        for entry in iter(reader.next_entry, None):
            self.tally.total = reader.total
            is_from_glob = self._may_be_glob and entry.name not in ("", self._names[0])
            is_asked_for = _matches(entry.name, self._names[0]) if is_from_glob else entry.name in expected
            if not is_asked_for or (entry.is_folder and not self._is_recursive):
                raise ProtocolError(f"the other end sent `{printable(entry.name)}`, which was not asked for")
            expected.discard(self._names[0] if is_from_glob else entry.name)
            path = self.path_for(entry.name)
            needs_folder = len(self._names) > 1 or is_from_glob or (not entry.is_folder and not _ends_in_name(path))
            if needs_folder and not self._is_into_folder:
                raise UserError(f"there is no folder `{printable(path)}` to copy into. Make it first.")
            self._write(reader, entry, None, path)
        if expected and not (self._may_be_glob and _is_pattern(self._names[0])):
            raise ProtocolError(f"the other end did not send `{printable(min(expected))}`")

    def _write(self, reader: StreamReader, entry: FileEntry, parent: Folder | None, path: str) -> None:
        """Write one entry, in an open folder or else by its path."""
        if self._why_refused and (why := self._why_refused(f"{path}/" if entry.is_folder else path)):
            raise AccessError(path, why)
        try:
            # The owner keeps the right to write, so that the same copy can be made again.
            if entry.is_folder:
                mode = entry.mode | stat.S_IRWXU
                with parent.make_folder(entry.name, mode) if parent else Folder.make(self._scope, path, mode) as folder:
                    self._fill_folder(reader, entry, folder)
            else:
                mode = entry.mode | stat.S_IRUSR | stat.S_IWUSR
                if parent:
                    self._fill_file(reader, entry, parent.replace_file(entry.name, mode))
                else:
                    self._fill_file(reader, entry, scoped.replace_file(self._scope, path, mode=mode))
        except FileNotFoundError:
            missing = os.path.dirname(path.rstrip("/")) or "."
            raise UserError(f"there is no folder `{printable(missing)}` to copy into. Make it first.") from None
        except OSError as error:
            raise UserError(f"cannot write `{printable(path)}`: {error.strerror}. It was left as it was.") from None

    def _fill_folder(self, reader: StreamReader, entry: FileEntry, folder: Folder) -> None:
        for inner in iter(reader.next_entry, None):
            path = folder.path_of(inner.name)
            try:
                self._write(reader, inner, folder, path)
            except (SecretError, AccessError) as error:
                if isinstance(error, AccessError) and not (error.path == path and inner.name.lower() in _OWN_FOLDERS):
                    raise
                self.tally.leave_out(path, _SECRET if isinstance(error, SecretError) else _READ_ONLY)
                reader.skip(inner)
        if entry.name:
            with suppress(PermissionError):  # another user's folder
                os.utime(folder.fileno(), ns=(entry.modified_ns, entry.modified_ns))

    def _fill_file(self, reader: StreamReader, entry: FileEntry, replacing: AbstractContextManager[BinaryIO]) -> None:
        with suppress(FileWithdrawn), replacing as file:  # the sender reports that failure
            for part in reader.content():
                file.write(part)
                self.tally.size += len(part)
            file.flush()
            os.utime(file.fileno(), ns=(entry.modified_ns, entry.modified_ns))
            self.tally.files += 1


def needs_recursion(path: str) -> str:
    return f"`{printable(path)}` is a folder. Copy it with -r."


def _follow(scope: Bounds, link: str) -> os.stat_result | None:
    """The status of what a link leads to. Even the system's own files, which may be read by name, are out of bounds."""
    found = scoped.readable(scope, link)
    if not scope.reads_all_of(found.path):
        raise AccessError(link, "leads out of the scope")
    return found.status


def _is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def _ends_in_name(path: str) -> bool:
    return files.is_name(os.path.basename(path))


def _cannot_read(path: str, error: OSError) -> str:
    return f"cannot read `{printable(path)}`: {error.strerror}"
