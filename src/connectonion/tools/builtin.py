"""The tools that every host has, and how an agent's own are collected beside them.

Some are also plain functions, for programs written for upstream. Handed to an `Agent`, each of those stands for the
built-in tool, which the gate and the caller's scope bind.
"""

import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar

from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.core.errors import UsageError, UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.tools import files, search
from connectonion.tools.results import Note
from connectonion.tools.tool import Tool, functions_of

# Set for the length of an `input()` turn: puts a question, with its options, to whoever started it.
asker: ContextVar[Callable[[str, list[str]], Awaitable[str]] | None] = ContextVar("asker", default=None)


def bash(command: str, description: str = "", cwd: str = ".") -> str:
    """Run a command line and return its output.

    Args:
        command: The line to run. Pipes, &&, ||, globs and cd work.
        description: What it is for, in a few words.
        cwd: The folder to start in.
    """
    # Only a program's own call gets here. As a tool, the line goes through the gate and this body never runs.
    done = subprocess.run(["bash", "-c", command], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    text = (done.stdout + done.stderr).decode(errors="replace")
    return f"{text}\nExit code: {done.returncode}" if done.returncode else text


async def ask_user(question: str, options: list[str] | None = None) -> str:
    """Ask the user a question and wait for the answer.

    Args:
        question: What to ask.
        options: Answers to choose from, if there are only a few.
    """
    ask = asker.get()
    if ask is None:
        raise UserError("ask_user needs someone to answer, and a direct call has nobody. Use it through input().")
    return await ask(question, options or [])


def read_file(path: str, offset: int | None = None, limit: int | None = None) -> str:
    """The exact text of a file, or of `limit` lines from line `offset`."""
    return _run_here(files.read, path, offset, limit)


def glob(pattern: str, path: str | None = None, ignored: bool = False) -> str:
    """The paths that match a pattern, one a line."""
    return _run_here(search.glob, pattern, path or ".", ignored)


def grep(
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    ignore_case: bool = False,
    context: int = 0,
    ignored: bool = False,
) -> str:
    """The lines that match a regular expression, as `path:line:text`."""
    return _run_here(search.grep, pattern, path or ".", glob, ignore_case, context, ignored)


def _run_here(tool: Callable[..., Iterator[bytes]], *args: object) -> str:
    """A program's own call of a file tool. It starts in the working directory, and only secrets are out of bounds."""
    pieces = list(tool(Scope(Secrets(os.getcwd(), os.path.expanduser("~"), trees=())), *args))
    sys.stderr.writelines(piece.decode() for piece in pieces if isinstance(piece, Note))
    return b"".join(piece for piece in pieces if not isinstance(piece, Note)).decode()


_FUNCTIONS: dict[str, Callable[..., object]] = {
    SHELL_TOOL: bash,
    "ask_user": ask_user,
    "read": files.read,
    "read_file": files.read,
    "list_files": files.list_files,
    "glob": search.glob,
    "grep": search.grep,
    "search": search.search,
    "write": files.write,
    "edit": files.edit,
}
BUILT_IN = {name: Tool(function, name, is_built_in=True) for name, function in _FUNCTIONS.items()}


def collect(sources: Iterable[object], agent: object, beside: Mapping[str, Tool] | None = None) -> dict[str, Tool]:
    """The tools of an agent's functions and objects, by name. One that is named `bash` is always the gated one."""
    tools = dict(beside or {})
    for source in sources:
        for name, function in functions_of(source).items():
            if name in tools:
                raise UsageError(f"two tools are named {name!r}. Rename one.")
            is_built_in = name == SHELL_TOOL or function in (ask_user, read_file, glob, grep)
            tools[name] = BUILT_IN[name] if is_built_in else Tool(function, name, agent=agent)
    return tools
