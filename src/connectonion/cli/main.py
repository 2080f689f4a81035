"""Pick the verb and import only its module, since imports are most of the time that a command takes."""

import gc
import os
import sys

from connectonion.cli.host_verbs import is_on
from connectonion.core.about import CHANGING_VERBS, VERBS, VERSION, only_as_a_call, overview
from connectonion.core.errors import CLOSED_PIPE, FAILED, INTERRUPTED, USAGE, ConnectOnionError, UserError

TYPE_CHECKING = False  # importing `typing` for this would slow every command
if TYPE_CHECKING:
    from argparse import ArgumentParser
    from collections.abc import Callable
    from types import ModuleType


def main(argv: list[str]) -> int:
    if not argv and "_ARGCOMPLETE" in os.environ:  # a shell's Tab
        argv = ["completion"]
    verb = argv[0] if argv else ""
    if verb in ("-h", "--help", "help"):
        sys.stdout.write(overview())
        return 0
    if verb in ("-V", "--version"):
        sys.stdout.write(VERSION)
        return 0
    if not verb:
        sys.stderr.write(overview())
        return USAGE
    if is_on(argv):
        return int(_load("on").run_on(argv))
    if verb == "sandbox":
        raise UserError(only_as_a_call("sandbox restart"), USAGE)
    if verb not in VERBS:
        from difflib import get_close_matches

        guess = "".join(f" Did you mean `co {near}`?" for near in get_close_matches(verb, VERBS, 1))
        raise UserError(f"unknown command {verb!r}.{guess} `co --help` lists them all.", USAGE)
    run_verb: Callable[[list[str]], int] = getattr(_load(VERBS[verb][0]), f"run_{verb.replace('-', '_')}")
    if verb not in CHANGING_VERBS:
        return run_verb(argv[1:])
    from connectonion.cli import endings
    from connectonion.cli.author import logged

    with logged(argv), endings.said():
        return run_verb(argv[1:])


def parser_of(verb: str) -> "ArgumentParser":
    parser: ArgumentParser = getattr(_command_module(VERBS[verb][0]), f"{verb.replace('-', '_')}_parser")()
    return parser


def _load(name: str) -> "ModuleType":
    """Import a verb's module, and start the garbage collector, which need never look at what was imported."""
    module = _command_module(name)
    gc.freeze()
    gc.enable()  # the launcher turned it off for the imports
    return module


def _command_module(name: str) -> "ModuleType":
    return __import__(f"connectonion.cli.commands.{name}", fromlist=["*"])  # `importlib` would bring `warnings`


def _fill_closed_streams() -> None:
    """Open /dev/null on any standard stream that the parent closed, or a socket would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        setattr(sys, ("stdin", "stdout", "stderr")[fd], os.fdopen(fd, "w" if fd else "r"))
    os.close(fd)


def run() -> int:
    """The entry point: turns every expected failure into one line and an exit code."""
    if sys.platform == "win32":
        print("co: Windows is not supported. Install it inside WSL (wsl --install), and run it there.", file=sys.stderr)
        return FAILED
    _fill_closed_streams()
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except ConnectOnionError as error:
        print(f"co: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 1)  # or Python's own flush at exit would complain
        return CLOSED_PIPE
    except OSError as error:
        print(f"co: {_why_no_folder() or error}", file=sys.stderr)
        return FAILED
    return code


def _why_no_folder() -> str | None:
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the folder that you are in has been deleted. Change to another, or to the new one of that name."
    return None
