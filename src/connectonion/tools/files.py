"""The built-in tools that read files. None returns a secret, and none cuts its answer short without saying so."""

import contextlib
import marshal
import os
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.gate.secrets import SecretError, Secrets
from connectonion.gate.secrets.rules import PathGlob, entries
from connectonion.tools import matcher

MAX_BYTES = 64 << 20
REGEX_SECONDS = 30.0
_BLOCK_BYTES = 1 << 18
_REGEX_SYNTAX = frozenset(r".^$*+?{}[]\|()")


class FileTools:
    """Each method blocks, so the host runs it in a thread. Paths are relative to the project."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def read(self, path: str) -> str:
        """Return the exact text of a file."""
        with self._open(self._expand(path)) as file:
            data = b"" if os.fstat(file.fileno()).st_size > MAX_BYTES else file.read(MAX_BYTES + 1) or b""
            if len(data) > MAX_BYTES or file.read(1):
                raise _too_much(f"`{printable(path)}`", "Stream it with the bash tool: cat, head or tail.")
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise UserError(f"`{printable(path)}` is not UTF-8 text. Get its bytes with the bash tool: cat.") from None

    def read_file(self, path: str) -> str:
        """Return the exact text of a file."""
        return self.read(path)

    def list_files(self, path: str = ".") -> str:
        """List a folder, one name a line. The names of folders end with a slash."""
        folder = self._secrets.require_public(self._expand(path), self._secrets.project).path
        try:
            with os.scandir(folder) as listing:
                names = sorted(entry.name + "/" * os.path.isdir(entry) for entry in listing)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        return _lines(names)

    def glob(self, pattern: str) -> str:
        """List the paths that match a pattern, one a line. `**` stands for any number of folders, as in `**/*.py`."""
        glob = PathGlob(self._expand(pattern))
        return _lines(self._matching(glob, glob.folder, folders_only=pattern.endswith("/")))

    def grep(self, pattern: str, path: str = ".") -> str:
        """Find the lines that match a Python regular expression in a file or a folder, as `path:line:text`."""
        blocks = self._blocks(self._expand(path))
        return _find_text(pattern, blocks) if _REGEX_SYNTAX.isdisjoint(pattern) else _find_regex(pattern, blocks)

    def search(self, query: str) -> str:
        """Find the lines that hold a plain text anywhere in the project, as `path:line:text`."""
        if not query:
            raise UserError("The query is empty. Give the text to look for.")
        return _find_text(query, self._blocks("."))

    def _expand(self, path: str) -> str:
        if "\0" in path:
            raise UserError("A path cannot hold a NUL character.")
        return self._secrets.home + path[1:] if path == "~" or path.startswith("~/") else path

    def _open(self, path: str) -> BinaryIO:
        fd = self._secrets.open(path, self._secrets.project)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise UserError(f"`{printable(path)}` is a device or a pipe, which may never end. Use the bash tool: head.")
        os.set_blocking(fd, False)  # some of the kernel's files wait for news
        return open(fd, "rb")

    def _listing(self, folder: str) -> list[tuple[str, os.DirEntry[str]]]:
        """The entries of a folder with the paths to show for them, last first, to be popped off a stack."""
        real = self._secrets.require_public(folder, self._secrets.project).path
        shown = "" if folder in ("", ".") else folder.rstrip("/") + "/"
        return sorted(((shown + entry.name, entry) for entry in entries(real)), key=lambda pair: pair[0], reverse=True)

    def _is_open_folder(self, path: str, entry: os.DirEntry[str]) -> bool:
        """Whether a walk goes in: never through a link, into .git or into a secret."""
        if not entry.is_dir(follow_symlinks=False) or entry.name == ".git":
            return False
        return not self._secrets.covers(path, self._secrets.project)

    def _matching(self, glob: PathGlob, root: str, *, folders_only: bool) -> Iterator[str]:
        pending = [(path, entry, glob.start) for path, entry in self._listing(root)]
        while pending:
            path, entry, states = pending.pop()
            states = glob.step(states, entry.name)
            if glob.done(states) and (not folders_only or os.path.isdir(entry)):
                yield path
            if states - {len(glob.parts)} and self._is_open_folder(path, entry):
                pending += [(below, child, states) for below, child in self._listing(path)]

    def _blocks(self, root: str) -> Iterator[matcher.Block]:
        if not self._secrets.require_public(root, self._secrets.project).is_folder:
            yield from self._blocks_of(root or ".")
            return
        pending = self._listing(root)
        while pending:
            path, entry = pending.pop()
            if self._is_open_folder(path, entry):
                pending += self._listing(path)
            elif entry.is_file(follow_symlinks=False):
                with contextlib.suppress(SecretError, OSError):
                    yield from self._blocks_of(path)

    def _blocks_of(self, path: str) -> Iterator[matcher.Block]:
        """Whole lines, a bounded amount at a time; nothing of a binary file."""
        number = 1
        with self._open(path) as file:
            while data := file.read(_BLOCK_BYTES):
                if number == 1 and b"\0" in data:
                    return
                data += file.readline(MAX_BYTES)
                if len(data) > MAX_BYTES:
                    raise _too_much(f"A line of `{printable(path)}`", "Search it with the bash tool: grep -o.")
                yield path, number, data.decode(errors="replace")
                number += data.count(b"\n")


def _too_much(what: str, fix: str) -> UserError:
    return UserError(f"{what} is over {MAX_BYTES >> 20} MiB, the most that this tool returns. {fix}")


def _too_many_results() -> UserError:
    return _too_much("The result", "Narrow the pattern or the path.")


def _joined(pieces: Iterable[bytes]) -> str:
    result = bytearray()
    for piece in pieces:
        result += piece
        if len(result) > MAX_BYTES:
            raise _too_many_results()
    return result.decode()


def _lines(names: Iterable[str]) -> str:
    return _joined(f"{name}\n".encode(errors="replace") for name in names)


def _find_text(text: str, blocks: Iterable[matcher.Block]) -> str:
    hits = (block for block in blocks if text in block[2])
    return _joined(line for block in hits for line in matcher.matching_lines(block, lambda line: text in line))


def _find_regex(pattern: str, blocks: Iterable[matcher.Block]) -> str:
    command = [sys.executable, "-I", "-S", matcher.__file__]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=subprocess.DEVNULL, env=_loader_env()
        )
        assert child.stdin
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin as pipe:  # its exit code will say why it left
                marshal.dump((pattern, REGEX_SECONDS, MAX_BYTES), pipe)
                for block in blocks:
                    marshal.dump(block, pipe)
                marshal.dump(None, pipe)
            code = child.wait()
        finally:
            child.kill()
            child.wait()
        output.seek(0)
        text = output.read().decode(errors="replace")
    if code == matcher.BAD_PATTERN:
        raise UserError(
            f"The pattern is not a regular expression: {printable(text.strip())}. For plain text, use search."
        )
    if code == matcher.TOO_MUCH_OUTPUT:
        raise _too_many_results()
    if code == -signal.SIGALRM:
        raise UserError(f"The search took over {REGEX_SECONDS:g} s. Simplify the pattern, or narrow the path.")
    if code:
        raise UserError(f"The search ended early, with exit code {code}. Try the bash tool: grep.")
    return text


def _loader_env() -> dict[str, str]:
    """Some builds of Python need this to start; the child has no use for the host's keys."""
    return {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
