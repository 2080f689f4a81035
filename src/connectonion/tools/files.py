"""The built-in tools for one file. Each takes the caller's scope first; its docstring is what a model reads.

They are generators, so that output is sent as it is found and memory stays flat. The host stops one between two
items, so during long work with nothing to show they yield empty bytes.
"""

import codecs
import os
import re
import threading
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from connectonion.core.errors import UserError
from connectonion.core.images import Image
from connectonion.core.text import printable
from connectonion.tools import scoped
from connectonion.tools.bounds import Bounds
from connectonion.tools.editing import MOST_COUNTED, Edit
from connectonion.tools.results import ImageUrl
from connectonion.tools.scoped import Folder

BLOCK_BYTES = 256 << 10
_IMAGE_BYTES = 10 << 20
# How each kind of image starts. A GIF's size and flags follow its name, and a text's letters would pass for those.
_IMAGE_START = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a.{0,6}\0)|(?P<webp>RIFF.{4}WEBPVP8)",
    re.DOTALL,
)

# Edits of one file take turns, or one of two parallel edits would be lost. A path's hash picks its lock.
_EDIT_LOCKS = [threading.Lock() for _ in range(64)]


def read(scope: Bounds, path: str, offset: int | None = None, limit: int | None = None) -> Iterator[bytes]:
    """Return the exact text of a file, or of a range of its lines. A PNG, JPEG, GIF or WebP file comes as an image.

    Args:
        path: Absolute, or relative to the project.
        offset: The first line to return, counted from 1.
        limit: The most lines to return.
    """
    if (offset or 0) < 0 or (limit or 0) < 0:
        raise UserError("`offset` and `limit` cannot be negative. Lines are counted from 1.")
    with open(scoped.open_descriptor(scope, path), "rb") as file:
        if kind := _IMAGE_START.match(file.peek()):
            yield _image(file, f"image/{kind.lastgroup}", path)
        else:
            yield from _as_text(_line_range(file, (offset or 1) - 1, limit), path)


def list_files(scope: Bounds, path: str = ".") -> Iterator[bytes]:
    """List a folder, one name a line. The names of folders end with a slash."""
    with Folder.open(scope, path, names_only=True) as folder:
        yield as_lines(
            sorted(f"{entry.name}/" if folder.leads_to_folder(entry) else entry.name for entry in folder.entries())
        )


def write(scope: Bounds, path: str, content: str) -> Iterator[bytes]:
    """Make a file, with any folders that it needs, or replace all that it holds."""
    data = content.encode()
    with _edit_lock(scope, path), scoped.replace_file(scope, path, make_folders=True) as file:
        file.write(data)
        yield from _flushed(file)
    yield as_lines([f"Wrote {len(data)} bytes to {path}"])


def edit(scope: Bounds, path: str, old: str, new: str, replace_all: bool = False) -> Iterator[bytes]:
    """Replace a piece of a file's text.

    Args:
        old: The exact text to replace. It must be in the file exactly once, so include the lines around it.
        new: The text to put in its place.
        replace_all: Replace `old` wherever it occurs.
    """
    if not old:
        raise UserError("`old` is empty. Give the text to replace, or use the tool `write` for a whole file.")
    change = Edit(old.encode(), new.encode())
    with _edit_lock(scope, path), scoped.open_file(scope, path) as source:
        before = os.fstat(source.fileno())
        yield from change.counting(_as_text(_line_range(source, 0, None), path))
        if not change.count:
            raise UserError(f"`old` is not in `{printable(path)}`. It must match exactly, white space included.")
        if change.count > 1 and not replace_all:
            times = f"{change.count} times" + (" or more" if change.count >= MOST_COUNTED else "")
            raise UserError(f"`old` is in `{printable(path)}` {times}. Add lines around it, or set replace_all.")
        source.seek(0)
        with scoped.replace_file(scope, path) as target:
            for piece in change.replacing(_as_text(_line_range(source, 0, None), path)):
                target.write(piece)
                yield b""
            yield from _flushed(target)
            now = scoped.readable(scope, path).status
            if now is None or _version(now) != _version(before):
                raise UserError(
                    f"Another program changed `{printable(path)}` meanwhile, so it was not edited. Try again."
                )
    yield as_lines([f"Replaced {change.count} {'occurrence' if change.count == 1 else 'occurrences'} in {path}"])


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _image(file: BinaryIO, mime_type: str, path: str) -> ImageUrl:
    data = file.read(_IMAGE_BYTES + 1)
    if len(data) > _IMAGE_BYTES:
        raise UserError(f"`{printable(path)}` is an image of over {_IMAGE_BYTES >> 20} MiB. Get it with: co cp")
    return ImageUrl(Image(mime_type, data).url.encode())


def _edit_lock(scope: Bounds, path: str) -> threading.Lock:
    return _EDIT_LOCKS[hash(scoped.writable(scope, path)) % len(_EDIT_LOCKS)]


def _flushed(file: BinaryIO) -> Iterator[bytes]:
    """Put a new file on the disk, and give the host a last chance to stop the call before it replaces the old one."""
    file.flush()
    os.fsync(file.fileno())
    yield b""


def _line_range(file: BinaryIO, skip: int, count: int | None) -> Iterator[bytes]:
    """The bytes of `count` lines, or of all, that follow the first `skip`."""
    while count != 0 and (block := file.read(BLOCK_BYTES)):
        if skip:
            ends = block.count(b"\n")
            block = b"" if ends < skip else block.split(b"\n", skip)[-1]
            skip -= min(ends, skip)
        if count is not None:
            ends = block.count(b"\n")
            if ends >= count:
                block = block[: len(block) - len(block.split(b"\n", count)[-1])]
            count -= min(ends, count)
        yield block


def _as_text(blocks: Iterable[bytes], path: str) -> Iterator[bytes]:
    """The same blocks, checked to be UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in blocks:
            decoder.decode(block)
            yield block
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise not_text(path) from None


def not_text(path: str) -> UserError:
    return UserError(f"`{printable(path)}` is not UTF-8 text. Get its bytes with the bash tool: cat.")


def as_lines(names: list[str]) -> bytes:
    return "\n".join([*names, ""]).encode(errors="replace")
