"""The built-in tools for files. Each takes the caller's scope first; its docstring is what a model reads.

They are generators, so that output is sent as it is found and memory stays flat. The host stops one between two
items, so during long work with nothing to show they yield empty bytes.
"""

import codecs
import fnmatch
import marshal
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, BinaryIO

from connectonion.access.globs import PathGlob, fold
from connectonion.access.paths import within
from connectonion.access.scope import Scope
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.tools import matcher, scoped
from connectonion.tools.matcher import Block, Matcher
from connectonion.tools.scoped import Folder

LINE_BYTES = 64 << 20  # a search holds whole lines
REGEX_SECONDS = 30.0  # of processor time, for each block
_BLOCK_BYTES = 256 << 10
_PAUSE_SECONDS = 0.1  # the longest that a tool works without yielding
_MOST_CONTEXT = 1000
_GLOB_CHARS, _GLOB_CHOICES = 4096, 64
_REGEX_SYNTAX = frozenset(r".^$*+?{}[]\|()")
_BRACES = re.compile(r"\{([^{},]*(?:,[^{},]*)+)\}")

# Edits of one file take turns, or one of two parallel edits would be lost. A path's hash picks its lock.
_EDIT_LOCKS = [threading.Lock() for _ in range(64)]

_Found = tuple[Folder, list[os.DirEntry[str]]]  # matching entries of a folder, which stays open until the next item


def read(scope: Scope, path: str, offset: int | None = None, limit: int | None = None) -> Iterator[bytes]:
    """Return the exact text of a file, or of a range of its lines.

    Args:
        path: Absolute, or relative to the project.
        offset: The first line to return, counted from 1.
        limit: The most lines to return.
    """
    if (offset is not None and offset < 1) or (limit is not None and limit < 0):
        raise UserError("Lines are counted from 1: `offset` must be 1 or more, and `limit` 0 or more.")
    with scoped.open_file(scope, path) as file:
        yield from _as_text(_line_range(file, (offset or 1) - 1, limit), path)


def list_files(scope: Scope, path: str = ".") -> Iterator[bytes]:
    """List a folder, one name a line. The names of folders end with a slash."""
    with Folder.open(scope, path) as folder:
        yield _lines(sorted(f"{entry.name}/" if _is_folder(entry) else entry.name for entry in folder.entries()))


def glob(scope: Scope, pattern: str, path: str = ".") -> Iterator[bytes]:
    """List the paths that match a pattern, one a line.

    Args:
        pattern: Such as `src/**/*.{py,md}`, where `**` stands for any number of folders.
        path: The folder that the pattern starts from.
    """
    folders_only = pattern.endswith("/")
    yield from _batched(
        _lines([folder.prefix + entry.name for entry in entries if not folders_only or _is_folder(entry)])
        for folder, entries in _find(scope, path, pattern)
    )


def grep(
    scope: Scope, pattern: str, path: str = ".", glob: str | None = None, ignore_case: bool = False, context: int = 0
) -> Iterator[bytes]:
    """Find the lines that match a Python regular expression in a file or a folder, as `path:line:text`.

    Args:
        path: A file, or a folder to search at every depth.
        glob: Search only the files that match, such as `*.py` or `src/**/*.{js,ts}`.
        context: How many lines to show before and after each match, as `path-line-text`.
    """
    if not 0 <= context <= _MOST_CONTEXT:
        raise UserError(f"`context` must be between 0 and {_MOST_CONTEXT}.")
    # An entry's `when` may bind `path`, so `glob` must not lead out of it.
    if any(choice.startswith(("!", "/", "~/")) or ".." in choice.split("/") for choice in _expand_braces(glob or "")):
        raise UserError(
            "`glob` names files below `path`, such as `*.py`. It cannot start with `!` or `/`, or hold `..`."
        )
    is_plain = _REGEX_SYNTAX.isdisjoint(pattern) and not ignore_case and not context
    with closing(_blocks_below(scope, path, glob or "*")) as blocks:
        yield from _batched(
            _match_text(pattern, blocks) if is_plain else _match_regex(pattern, ignore_case, context, blocks)
        )


def search(scope: Scope, query: str) -> Iterator[bytes]:
    """Find the lines that hold a plain text anywhere in the project, as `path:line:text`."""
    if not query:
        raise UserError("The query is empty. Give the text to look for.")
    for root in _readable_parts_of_project(scope):
        yield from _batched(_match_text(query, _blocks_below(scope, root, "*")))


def write(scope: Scope, path: str, content: str) -> Iterator[bytes]:
    """Make a file, with any folders that it needs, or replace all that it holds."""
    data = content.encode()
    with _edit_lock(scope, path), scoped.replace_file(scope, path, make_folders=True) as file:
        file.write(data)
        yield from _flushed(file)
    yield _lines([f"Wrote {len(data)} bytes to {path}"])


def edit(scope: Scope, path: str, old: str, new: str, replace_all: bool = False) -> Iterator[bytes]:
    """Replace a piece of a file's text.

    Args:
        old: The exact text to replace. It must be in the file exactly once, so include the lines around it.
        new: The text to put in its place.
        replace_all: Replace `old` wherever it occurs.
    """
    if not old:
        raise UserError("`old` is empty. Give the text to replace, or use the tool `write` for a whole file.")
    with _edit_lock(scope, path), scoped.open_file(scope, path) as source, scoped.replace_file(scope, path) as target:
        start = os.pread(source.fileno(), _BLOCK_BYTES, 0)
        if start.count(b"\r\n") == start.count(b"\n") > 0:  # a model writes \n, whatever the file's line ends
            old, new = (re.sub(r"\r?\n", "\r\n", text) for text in (old, new))
        wanted, replacement = old.encode(), new.encode()
        count, rest = 0, b""
        for block in _as_text(_line_range(source, 0, None), path):
            *before_matches, rest = (rest + block).split(wanted)
            for piece in before_matches:
                count += 1
                if replace_all or count == 1:
                    target.write(piece + replacement)
                    yield b""
            done = max(0, len(rest) - len(wanted) + 1)  # what follows could be the start of a match
            target.write(rest[:done])
            rest = rest[done:]
            yield b""
        if not count:
            raise UserError(f"`old` is not in `{printable(path)}`. It must match exactly, white space included.")
        if count > 1 and not replace_all:
            raise UserError(f"`old` is in `{printable(path)}` {count} times. Add lines around it, or set replace_all.")
        target.write(rest)
        yield from _flushed(target)
    yield _lines([f"Replaced {count} {'occurrence' if count == 1 else 'occurrences'} in {path}"])


def _edit_lock(scope: Scope, path: str) -> threading.Lock:
    return _EDIT_LOCKS[hash(scoped.writable(scope, path)) % len(_EDIT_LOCKS)]


def _flushed(file: BinaryIO) -> Iterator[bytes]:
    """Put a new file on the disk, and give the host a last chance to stop the call before it replaces the old one."""
    file.flush()
    os.fsync(file.fileno())
    yield b""


def _line_range(file: BinaryIO, skip: int, count: int | None) -> Iterator[bytes]:
    """The bytes of `count` lines, or of all, that follow the first `skip`."""
    while count != 0 and (block := file.read(_BLOCK_BYTES)):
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
        raise _not_text(path) from None


def _not_text(path: str) -> UserError:
    return UserError(f"`{printable(path)}` is not UTF-8 text. Get its bytes with the bash tool: cat.")


def _lines(names: list[str]) -> bytes:
    return "\n".join([*names, ""]).encode(errors="replace")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a link that leads round in a circle
        return entry.is_dir()
    return False


def _batched(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces, since each that is sent costs a switch of threads."""
    batch, due = bytearray(), time.monotonic() + _PAUSE_SECONDS
    for piece in pieces:
        batch += piece
        if len(batch) >= _BLOCK_BYTES or time.monotonic() >= due:
            yield bytes(batch)
            batch, due = bytearray(), time.monotonic() + _PAUSE_SECONDS
    yield bytes(batch)


def _readable_parts_of_project(scope: Scope) -> list[str]:
    """The outermost readable paths in the project. With none it is the project itself, which is then refused."""
    project = os.path.realpath(scope.project)
    if scope.reads_all_of(project):
        return ["."]
    parts = [path for path in scope.read or () if within(path, project) and os.path.exists(path)]
    return [os.path.relpath(path, project) for path in parts if not scope.reads_all_of(os.path.dirname(path))] or ["."]


def _find(scope: Scope, path: str, pattern: str) -> Iterator[_Found]:
    """What matches a glob that starts at `path`, in order. A walk enters no link, no `.git` and no secret."""
    if path != "." and not scoped.readable(scope, path).is_folder:  # a folder inside the pattern may be missing
        raise UserError(f"`{printable(path)}` is not a folder.")
    for choice in _expand_braces(pattern):
        glob = PathGlob(choice)
        start = glob.folder if path == "." or choice.startswith(("/", "~/")) else os.path.join(path, glob.folder)
        try:
            root = Folder.open(scope, start)
        except (FileNotFoundError, NotADirectoryError):
            continue
        with root:
            yield from _walk(root, glob, glob.start)


def _walk(folder: Folder, glob: PathGlob, states: frozenset[int]) -> Iterator[_Found]:
    """The matches in a folder and below it. `states` are the parts of the glob that a name here may match."""
    matches = _last_name_test(tuple(glob.parts), states)
    found = []
    for entry in folder.entries():
        if matches(entry.name):
            found.append(entry)
        if not entry.is_dir(follow_symlinks=False) or entry.name == ".git":
            continue
        if (below := glob.step(states, entry.name)) - {len(glob.parts)}:
            yield folder, found
            found = []
            try:
                with folder.open_folder(entry.name) as child:
                    yield from _walk(child, glob, below)
            except Exception as error:
                if not scoped.is_passed_over(error):
                    raise
    yield folder, found


@lru_cache(64)
def _last_name_test(parts: tuple[str, ...], states: frozenset[int]) -> Callable[[str], object]:
    """Whether a name completes the glob. It is asked of every entry, so it is one regular expression."""
    last = [parts[n] for n in states if n < len(parts) and set(parts[n + 1 :]) <= {"**"}]
    flags = re.IGNORECASE if fold("A") == "a" else 0
    return re.compile("|".join(map(fnmatch.translate, last)) or "(?!)", flags).match


def _expand_braces(pattern: str) -> list[str]:
    """`*.py` and `*.md`, for `*.{py,md}`."""
    done: list[str] = []
    pending = [pattern]
    while pending:
        if len(pattern) > _GLOB_CHARS or len(done) + len(pending) > _GLOB_CHOICES:
            raise UserError(f"A glob may have {_GLOB_CHARS} characters, and {_GLOB_CHOICES} choices in braces.")
        text = pending.pop(0)
        if braces := _BRACES.search(text):
            pending[:0] = [text[: braces.start()] + choice + text[braces.end() :] for choice in braces[1].split(",")]
        else:
            done.append(text)
    return list(dict.fromkeys(done))


def _blocks_below(scope: Scope, path: str, glob: str) -> Generator[Block | None]:
    """The text of a file, or of a folder's files that match. None stands for work that gave no text."""
    if not scoped.readable(scope, path).is_folder:
        with scoped.open_file(scope, path) as file:
            if 0 in os.pread(file.fileno(), _BLOCK_BYTES, 0):  # an error, since "no match" would mislead
                raise _not_text(path)
            yield from _blocks(file, path)
        return
    for folder, entries in _find(scope, path, glob if "/" in glob else f"**/{glob}"):
        yield None
        for entry in entries:
            if not entry.is_file(follow_symlinks=False):
                continue
            try:
                fd, status = folder.open_file(entry.name)
                try:
                    if 0 < status.st_size <= _BLOCK_BYTES:  # most files, for which a file object would double the cost
                        data = os.read(fd, status.st_size)
                        yield None if 0 in data else (folder.prefix + entry.name, 1, data)
                    else:
                        yield from _blocks(open(fd, "rb", closefd=False), folder.prefix + entry.name)  # noqa: SIM115
                finally:
                    os.close(fd)
            except Exception as error:
                if not scoped.is_passed_over(error):
                    raise


def _blocks(file: BinaryIO, path: str) -> Iterator[Block | None]:
    """A file in blocks of whole lines; nothing of a binary one."""
    yield None
    number = 1
    while (data := file.read(_BLOCK_BYTES)) and not (number == 1 and 0 in data):
        data += file.readline(LINE_BYTES)
        if len(data) > LINE_BYTES:
            raise UserError(f"A line of `{printable(path)}` is over {LINE_BYTES >> 20} MiB. Use the bash tool: grep -o")
        yield path, number, data
        number += data.count(b"\n")


def _match_text(text: str, blocks: Iterable[Block | None]) -> Iterator[bytes]:
    """Search for plain text in this process. Only a block that holds it is split into lines."""
    wanted, lines = text.encode(), Matcher(lambda line: text in line)
    return (lines.feed(block) if block and block[2].find(wanted) >= 0 else b"" for block in blocks)


def _match_regex(pattern: str, ignore_case: bool, context: int, blocks: Iterable[Block | None]) -> Iterator[bytes]:
    """Search in a child process, which can be killed if the pattern takes too long."""
    # Some builds of Python need this variable to start. The child has no use for the host's keys.
    environment = {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
    command, pipe = [sys.executable, "-I", "-S", matcher.__file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as child:
        try:
            yield from _ask_matcher(child, (pattern, ignore_case, context, REGEX_SECONDS))
            batch, size = [], 0
            for block in blocks:
                if block:
                    batch.append(block)
                    size += len(block[2])
                if size >= _BLOCK_BYTES:
                    yield from _ask_matcher(child, batch)
                    batch, size = [], 0
                yield b""
            yield from _ask_matcher(child, batch)
        finally:
            child.kill()


def _ask_matcher(child: subprocess.Popen[bytes], request: Any) -> Iterator[bytes]:
    """Send the matcher one request, and wait for its answer."""
    assert child.stdin and child.stdout
    poller = select.poll()
    poller.register(child.stdout)
    try:
        marshal.dump(request, child.stdin)
        child.stdin.flush()
        while not poller.poll(_PAUSE_SECONDS * 1000):
            yield b""
        answer = marshal.load(child.stdout)
    except (BrokenPipeError, EOFError):
        if child.wait() == -signal.SIGPROF:
            raise UserError(f"The search took over {REGEX_SECONDS:g} s on a few lines. Simplify the pattern.") from None
        raise UserError(
            f"The search ended early, with exit code {child.returncode}. Try the bash tool: grep."
        ) from None
    if isinstance(answer, str):
        raise UserError(f"The pattern is not a regular expression: {printable(answer)}. For plain text, use search.")
    yield answer
