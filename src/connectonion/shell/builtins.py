"""Bash's `cd`, `echo` and `pwd`, which the host runs itself. The gate follows `cd` too, to know where commands run."""

import errno
import os
import stat
from collections.abc import Sequence

from connectonion.shell.quote import decode_echoed


def change_dir(args: Sequence[str], cwd: str, home: str) -> str:
    """The new working folder. An OSError has the reason as `strerror`, and the operand, if any, as `filename`."""
    operand, physical = _read_arguments(args, home)
    path = os.path.join(cwd, operand)
    logical = None if physical else _without_dots(path)
    if logical and os.path.isdir(logical) and os.access(logical, os.X_OK):
        return logical
    try:
        is_folder = stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, operand) from None
    if is_folder and os.access(path, os.X_OK):
        return os.path.realpath(path)
    code = errno.EACCES if is_folder else errno.ENOTDIR
    raise OSError(code, os.strerror(code), operand)


def _read_arguments(args: Sequence[str], home: str) -> tuple[str, bool]:
    physical = False
    start = 0
    for word in args:
        if not word.startswith("-") or word == "-":
            break
        start += 1
        if word == "--":
            break
        if word[1:].strip("LP"):
            raise OSError(errno.EINVAL, "invalid option", word)
        physical = word.endswith("P")
    if len(args) - start > 1:
        raise OSError(errno.E2BIG, "too many arguments")
    return (args[start] if start < len(args) else home), physical


def _without_dots(path: str) -> str | None:
    """The path with `.` and `..` resolved as text, as `cd` does. None if a name before a `..` is no folder."""
    if len(path) > 4096:
        return None
    folder = "/"
    for name in path.split("/"):
        if name == "..":
            if not os.path.isdir(folder):
                return None
            folder = os.path.dirname(folder)
        elif name not in ("", "."):
            folder = os.path.join(folder, name)
    return folder


def echo(args: Sequence[str]) -> bytes:
    """What bash's `echo` prints, which differs from the program of that name."""
    start = 0
    while start < len(args) and _is_option(args[start]):
        start += 1
    options = "".join(args[:start])
    end = b"" if "n" in options else b"\n"
    text = os.fsencode(" ".join(args[start:]))
    if options.rfind("e") <= options.rfind("E"):
        return text + end
    text, stopped = decode_echoed(text)
    return text if stopped else text + end


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and not word[1:].strip("neE")


def pwd(args: Sequence[str], cwd: str) -> bytes:
    physical = "".join(arg for arg in args if arg.startswith("-")).endswith("P")
    return os.fsencode(os.path.realpath(cwd) if physical else cwd) + b"\n"
