"""The built-in tools that are not about files."""

import subprocess
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from connectonion.core.errors import UserError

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
