"""`--out`: a file that appears only when it is whole, and images saved from a result."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from connectonion.cli.common import note
from connectonion.client import local_streams
from connectonion.core import store
from connectonion.core.errors import USAGE, UserError
from connectonion.core.images import Image, replace_images

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2


class OutFile:
    """The `--out` file. It takes its name only if the call succeeds."""

    def __init__(self, path: str, *, progress: bool = True) -> None:
        self._shown, self._path = path, os.path.realpath(path)
        self._new: store.NewFile | None = None
        self._size = 0
        self._started = time.monotonic()
        self._next_redraw = self._started + _QUIET_SECONDS if progress and sys.stderr.isatty() else float("inf")
        self._progress_shown = False
        try:
            if _is_written_in_place(path):
                self._file = local_streams.open_target(path)
                return
            if os.path.exists(path) and not os.access(path, os.W_OK):  # as with `>`, though a rename could replace it
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            self._new = store.NewFile(path, 0o666)
            self._file = self._new.file
            with suppress(FileNotFoundError):
                os.chmod(self._new.temporary, os.stat(self._path).st_mode & 0o777)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Nothing was run.", USAGE) from None

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            if self._new is None:  # a stream's reader is waiting
                self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            kept = " It was left as it was." if self._new else ""
            raise UserError(f"cannot write {self._shown}: {error.strerror}.{kept}") from None
        self._size += len(data)
        if (now := time.monotonic()) >= self._next_redraw:
            self._next_redraw, self._progress_shown = now + _REDRAW_SECONDS, True
            megabytes = self._size / 1e6
            sys.stderr.write(
                f"\r{self._shown}: {megabytes:,.1f} MB, {megabytes / (now - self._started):,.1f} MB/s\x1b[K"
            )
            sys.stderr.flush()

    def take_back(self) -> bytes:
        """Return what was written so far. It is printed instead, when an image is to be saved under this name."""
        self._file.flush()
        if self._new is None:
            return b""
        with open(self._new.temporary, "rb") as written:
            return written.read()

    def finish(self, *, succeeded: bool) -> None:
        """Give the file its name. A failed call's output may be incomplete, so it goes to `NAME.partial`."""
        self._clear_progress()
        self._file.flush()
        if self._new and (succeeded or self._size):
            # A power cut must not take both the old file and the new. With no old one, this is as safe as `> FILE`.
            self._new.finish(suffix="" if succeeded else ".partial", waits_for_disk=os.path.exists(self._path))
            if not succeeded:
                note(f"co: the call failed, so {self._shown} was left as it was. Its output is in {self._path}.partial")

    def discard(self) -> None:
        """Close the file, and delete it unless `finish` has named it."""
        self._clear_progress()
        with suppress(OSError):
            (self._new or self._file).close()

    def _clear_progress(self) -> None:
        if self._progress_shown:
            self._progress_shown = False
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()


def _is_written_in_place(path: str) -> bool:
    """A device, a pipe or `/dev/stdout` is never replaced, even if that is a file which the shell has opened."""
    return local_streams.is_target(path) or (os.path.exists(path) and not os.path.isfile(path))


def save_images(text: bytes, paths: Iterator[str], folder: str = "", *, replace: bool) -> bytes:
    """Save each image under the next of `paths`, and return the text with those paths in their place.

    Without `replace`, a path that is taken is passed over.
    """

    def save(image: Image) -> str:
        while True:
            file = os.path.join(folder, path := next(paths))
            if not replace and os.path.lexists(file):
                continue
            if _is_written_in_place(file):
                with local_streams.open_target(file) as device:
                    device.write(image.data)
                return path
            if store.write_atomic(file, image.data, 0o666, replace=replace):
                return path

    return replace_images(text, save)
