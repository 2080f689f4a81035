"""The end of a copy that reads files into a stream. Everything here blocks."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from connectonion.access.secrets import SecretError
from connectonion.core.errors import UserError
from connectonion.core.result import Outcome
from connectonion.core.text import printable
from connectonion.protocol import files
from connectonion.protocol.files import FileEntry, LinkEntry
from connectonion.tools import scoped
from connectonion.tools.bounds import AccessError, Bounds
from connectonion.tools.scoped import Folder
from connectonion.tools.skipped import OUT_OF_BOUNDS, SECRET, Reason
from connectonion.tools.transfer import Tally, WhyRefused, is_pattern, matches, name_of, needs_recursion, stays_inside

_NOT_A_FILE = Reason("pipe, socket or broken link", "pipes, sockets or broken links")


class Source(NamedTuple):
    """A file, a folder or a glob, with the scope that it is read in."""

    scope: Bounds
    path: str


class StreamSource(NamedTuple):
    """The bytes of a pipe or the like, which are sent as a file with the last name of `path`."""

    blocks: Iterable[bytes]
    path: str


class Sender:
    """Reads files and folders into a stream. It raises UserError or SecretError for a source that it cannot send.

    Inside a folder it goes on past a file that it cannot read, as cp does, and `failed` then says so. A link that stays
    inside its tree is sent as a link, unless `follow_links` is set, and any other as what it leads to.
    """

    def __init__(
        self,
        sources: Sequence[Source | StreamSource],
        *,
        recursive: bool,
        follow_links: bool = False,
        why_refused: WhyRefused | None = None,
    ) -> None:
        self.tally = Tally()
        self._sources, self._is_recursive, self._why_refused = sources, recursive, why_refused
        self._follows_links, self._only_measures = follow_links, False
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
        measurer = Sender(
            self._sources, recursive=self._is_recursive, follow_links=self._follows_links, why_refused=self._why_refused
        )
        measurer._only_measures = True
        return (measurer.tally.size for _ in measurer._records())

    def _records(self) -> Iterator[bytes]:
        for source in self._sources:
            try:
                yield from self._source(*source) if isinstance(source, Source) else self._stream(*source)
            except OSError as error:
                raise UserError(_cannot_read(error.filename or source.path, error)) from None
        yield files.END

    def _stream(self, blocks: Iterable[bytes], path: str) -> Iterator[bytes]:
        yield FileEntry(name_of(path), False, 0o666, time.time_ns()).record()
        yield from files.content_records(map(self._counted, blocks))
        self.tally.files += 1

    def _source(self, scope: Bounds, path: str) -> Iterator[bytes]:
        name = name_of(path)
        if _is_glob(scope, path):
            with Folder.open(scope, os.path.dirname(path.rstrip("/")) or ".") as folder:
                found = [entry for entry in folder.entries() if matches(entry.name, name)]
                if not found:
                    raise UserError(f"nothing matches `{printable(path)}`")
                yield from self._inside(scope, folder, found, None)
        elif name and not scoped.readable(scope, path).is_folder:
            with scoped.open_file(scope, path) as file:
                yield from self._file(file.fileno(), os.fstat(file.fileno()), name, path)
        elif not self._is_recursive:
            raise UserError(needs_recursion(path))
        else:
            with Folder.open(scope, path) as folder:
                yield from self._folder(scope, folder, name, folder.real)

    def _folder(self, scope: Bounds, folder: Folder, name: str, tree: str) -> Iterator[bytes]:
        """`tree` is the real folder that links must stay inside, to be sent as links."""
        status = os.fstat(folder.fileno())
        if (status.st_dev, status.st_ino) in self._open_folders:
            self.tally.leave_out(folder.prefix.rstrip("/"), _NOT_A_FILE)
            return
        if len(self._open_folders) >= files.DEEPEST:
            raise UserError(f"`{printable(folder.prefix[:300])}...` is over {files.DEEPEST} folders deep")
        self._open_folders.append((status.st_dev, status.st_ino))
        yield FileEntry(name, True, status.st_mode, status.st_mtime_ns).record()
        yield from self._inside(scope, folder, folder.entries(), tree)
        yield files.END
        self._open_folders.pop()

    def _inside(
        self, scope: Bounds, folder: Folder, entries: Iterable[os.DirEntry[str]], tree: str | None
    ) -> Iterator[bytes]:
        for entry in entries:
            path = folder.path_of(entry.name)
            opened = self._open(scope, folder, entry, path, tree)
            if isinstance(opened, Folder):
                with opened:
                    inner_tree = opened.real if tree is None or entry.is_symlink() else tree
                    yield from self._folder(scope, opened, entry.name, inner_tree)
            elif isinstance(opened, LinkEntry):
                yield opened.record()
            elif opened:
                try:
                    yield from self._file(*opened, entry.name, path)
                finally:
                    os.close(opened[0])
            else:
                yield b""

    def _open(
        self, scope: Bounds, folder: Folder, entry: os.DirEntry[str], path: str, tree: str | None
    ) -> Folder | LinkEntry | tuple[int, os.stat_result] | None:
        """A folder, a link to send as it is, or a file's descriptor and status. None for what is left out."""
        try:
            is_link = entry.is_symlink()
            status = _follow(scope, path) if is_link else None
            text = folder.read_link(entry.name) if is_link and not self._follows_links else None
            leads_to_folder = stat.S_ISDIR(status.st_mode) if status else entry.is_dir(follow_symlinks=False)
            leads_to_file = stat.S_ISREG(status.st_mode) if status else entry.is_file(follow_symlinks=False)
            if self._why_refused and self._why_refused(f"{path}/" if leads_to_folder else path):
                self.tally.leave_out(path, OUT_OF_BOUNDS)
            elif text and tree is not None and stays_inside(scope, tree, folder.real, text):
                return LinkEntry(entry.name, text)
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
            self.tally.leave_out(path, SECRET)
        except AccessError:
            self.tally.leave_out(path, OUT_OF_BOUNDS)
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
            digest = files.new_digest()
            yield from files.content_records(self._blocks(fd, status, digest.digest), digest)
        except OSError as error:
            self._note_unreadable(_cannot_read(path, error))
            yield files.END
        else:
            self.tally.files += 1

    def _blocks(self, fd: int, status: os.stat_result, digest_so_far: Callable[[], bytes]) -> Iterator[bytes]:
        """A file's bytes, up to its size at the start, so that a growing log ends. Raises OSError if it was rewritten.

        A file of size 0 is read to its end, since those in /proc all say 0.
        """
        size, sent = status.st_size, 0
        while block := os.read(fd, min(size - sent, files.BLOCK_BYTES) if size else files.BLOCK_BYTES):
            sent += len(block)
            yield self._counted(block)
        now = os.fstat(fd)
        if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == (size, status.st_mtime_ns, status.st_ctime_ns):
            return
        # Only a second reading tells a file that has grown from one that was rewritten and is now longer.
        again, offset = files.new_digest(), 0
        while block := os.pread(fd, min(sent - offset, files.BLOCK_BYTES), offset):
            again.update(block)
            offset += len(block)
            yield b""
        was_written_over = now.st_size <= size and now.st_mtime_ns != status.st_mtime_ns
        if sent < size or was_written_over or again.digest() != digest_so_far():
            raise OSError(errno.EAGAIN, "it changed while it was being read")

    def _counted(self, block: bytes) -> bytes:
        self.tally.size += len(block)
        return block


def _is_glob(scope: Bounds, path: str) -> bool:
    """Whether a source's last name is a pattern, and not just an odd name."""
    return is_pattern(name_of(path)) and scoped.readable(scope, path).status is None


def _follow(scope: Bounds, link: str) -> os.stat_result | None:
    """The status of what a link leads to. Even the system's own files, which may be read by name, are out of bounds."""
    found = scoped.readable(scope, link)
    if not scope.reads_all_of(found.path):
        raise AccessError(link, "leads out of the scope")
    return found.status


def _cannot_read(path: str, error: OSError) -> str:
    return f"cannot read `{printable(path)}`: {error.strerror}"
