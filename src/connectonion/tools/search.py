"""The built-in tools that find files and lines. As in `files.py`, each is a generator that takes the caller's scope."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import BinaryIO

from connectonion.access.globs import expand_braces
from connectonion.access.paths import within
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.tools import scoped
from connectonion.tools.bounds import Bounds
from connectonion.tools.files import BLOCK_BYTES, as_lines, not_text
from connectonion.tools.matcher import Block, Hits, Pattern, Printer
from connectonion.tools.results import Note
from connectonion.tools.walk import Walk, leads_up

LINE_BYTES = 64 << 20  # a search holds whole lines
_PAUSE_SECONDS = 0.1  # the longest that a tool works without yielding
_LEAST_BYTES = 256  # what a file counts for in a batch beside its text, so that tiny ones fill it too
_MOST_CONTEXT = 1000
_MATCHING_THREADS = 2  # as many as one reading thread can keep busy


def glob(scope: Bounds, pattern: str, path: str = ".", ignored: bool = False) -> Iterator[bytes]:
    """List the paths that match a pattern, one a line.

    Args:
        pattern: Such as `src/**/*.{py,md}`, where `**` stands for any number of folders.
        path: The folder that the pattern starts from.
        ignored: Include what git ignores.
    """
    folders_only, walk = pattern.endswith("/"), Walk(scope, ignored=ignored, names_only=True)
    yield from _batched(
        as_lines([folder.prefix + entry.name for entry in entries if not folders_only or folder.leads_to_folder(entry)])
        for folder, entries in walk.find(path, pattern)
    )
    yield Note(walk.notes())


def grep(
    scope: Bounds,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    context: int = 0,
    ignored: bool = False,
) -> Iterator[bytes]:
    """Find the lines that match a regular expression in a file or a folder, as `path:line:text`.

    Args:
        pattern: In RE2's syntax, which is much like ripgrep's: no lookaround, and no backreferences.
        path: A file, or a folder to search at every depth.
        glob: Search only the files that match, such as `*.py` or `src/**/*.{js,ts}`.
        context: How many lines to show before and after each match, as `path-line-text`.
        ignored: Include what git ignores.
    """
    if not 0 <= context <= _MOST_CONTEXT:
        raise UserError(f"`context` must be between 0 and {_MOST_CONTEXT}.")
    # An entry's `when` may bind `path`, so `glob` must not lead out of it.
    if glob and (leads_up(glob) or any(choice.startswith("!") for choice in expand_braces(glob))):
        raise UserError(
            "`glob` names files below `path`, such as `*.py`. It cannot start with `!` or `/`, or hold `..`."
        )
    yield from _search(scope, Pattern(pattern, ignore_case=ignore_case), [path], glob or "*", context, ignored)


def search(scope: Bounds, query: str, ignored: bool = False) -> Iterator[bytes]:
    """Find the lines that hold a plain text anywhere in the project, as `path:line:text`.

    Args:
        ignored: Include what git ignores.
    """
    if not query:
        raise UserError("The query is empty. Give the text to look for.")
    yield from _search(scope, Pattern(query, is_plain=True), _readable_parts_of_project(scope), "*", 0, ignored)


def _search(
    scope: Bounds, pattern: Pattern, paths: list[str], glob: str, context: int, ignored: bool
) -> Iterator[bytes]:
    walk, printer = Walk(scope, ignored=ignored), Printer(context)
    for path in paths:
        with closing(_batches(scope, walk, path, glob, pattern)) as batches:
            yield from _batched(_matches(pattern, printer, batches))
    yield Note(walk.notes())


def _matches(pattern: Pattern, printer: Printer, batches: Iterable[list[Block]]) -> Iterator[bytes]:
    """The matching lines, in order. Other threads match each batch while this one reads the next."""
    waiting: deque[tuple[list[Block], Future[Hits]]] = deque()

    def finish(leaving: int) -> Iterator[bytes]:
        while len(waiting) > leaving or (waiting and waiting[0][1].done()):
            if wait([waiting[0][1]], _PAUSE_SECONDS).done:
                batch, hits = waiting.popleft()
                yield from printer.batch(batch, hits.result())
            yield b""

    pool = ThreadPoolExecutor(_MATCHING_THREADS, "co-grep")
    try:
        for batch in batches:
            if batch:
                waiting.append((batch, pool.submit(pattern.hits, batch)))
            if waiting:
                yield from finish(_MATCHING_THREADS)
            yield b""
        yield from finish(0)
    finally:
        pool.shutdown(cancel_futures=True)


def _batched(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces, since each that is sent costs a switch of threads."""
    batch, due = bytearray(), time.monotonic() + _PAUSE_SECONDS
    for piece in pieces:
        batch += piece
        if len(batch) >= BLOCK_BYTES or time.monotonic() >= due:
            yield bytes(batch)
            batch, due = bytearray(), time.monotonic() + _PAUSE_SECONDS
    yield bytes(batch)


def _readable_parts_of_project(scope: Bounds) -> list[str]:
    """The outermost readable paths in the project. With none it is the project itself, which is then refused."""
    project = os.path.realpath(scope.secrets.project)
    if scope.reads_all_of(project):
        return ["."]
    parts = [path for path in scope.read or () if within(path, project) and scoped.exists(scope, path)]
    return [os.path.relpath(path, project) for path in parts if not scope.reads_all_of(os.path.dirname(path))] or ["."]


def _batches(scope: Bounds, walk: Walk, path: str, glob: str, pattern: Pattern) -> Generator[list[Block]]:
    """The text of a file, or of a folder's files that match. An empty batch stands for work that gave no text."""
    if not scoped.readable(scope, path).is_folder:
        with scoped.open_file(scope, path) as file:
            if 0 in os.pread(file.fileno(), BLOCK_BYTES, 0):  # an error, since "no match" would mislead
                raise not_text(path)
            yield from _large_file(file, path, pattern)
        return
    batch: list[Block] = []
    room, small, required = pattern.batch_bytes, min(BLOCK_BYTES, pattern.batch_bytes), pattern.required
    for folder, entries in walk.find(path, glob if "/" in glob else f"**/{glob}"):
        yield []
        if names := [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]:
            folder.expect(names)
        # This loop is most of a search's time, so it calls as little as it can.
        for name in names:
            if room <= 0:
                yield batch
                batch, room = [], pattern.batch_bytes
            try:
                fd, status = folder.open_file(name)
                try:
                    # A file in /proc reports a size of 0, so read a byte to tell whether one is really empty.
                    if 0 < (size := status.st_size) <= small or not (size or os.pread(fd, 1, 0)):
                        if (data := os.read(fd, size)) and data.find(required) >= 0 and 0 not in data:
                            batch.append((folder.prefix + name, 1, data))
                    else:
                        yield batch
                        batch, room = [], pattern.batch_bytes
                        with open(fd, "rb", closefd=False) as file:
                            yield from _large_file(file, folder.prefix + name, pattern)
                        continue
                finally:
                    os.close(fd)
                room -= size + _LEAST_BYTES
            except Exception as error:
                walk.skip(folder.prefix + name, error)
    yield batch


def _large_file(file: BinaryIO, path: str, pattern: Pattern) -> Iterator[list[Block]]:
    """A file in batches of one block of whole lines; nothing of a binary one."""
    number, longest = 1, min(LINE_BYTES, pattern.line_bytes)
    while (data := file.read(min(BLOCK_BYTES, pattern.batch_bytes))) and not (number == 1 and 0 in data):
        data += file.readline(longest)
        if len(data) > longest:
            raise UserError(
                f"A line of `{printable(path)}` is over {longest} bytes, the most that this pattern may search. "
                "Simplify the pattern, or use the bash tool: grep -o"
            )
        yield [(path, number, data)]
        number += data.count(b"\n")
