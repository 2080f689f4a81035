"""Pick the verb and import only its module, since imports are most of the time that a command takes."""

import gc
import os
import sys
from importlib import import_module

from connectonion.errors import CLOSED_PIPE, FAILED, INTERRUPTED, USAGE, UserError
from connectonion.usage import VERBS, VERSION, overview


def main(argv: list[str]) -> int:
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
    if verb not in VERBS:
        from difflib import get_close_matches

        guess = "".join(f" Did you mean `co {near}`?" for near in get_close_matches(verb, VERBS, 1))
        raise UserError(f"unknown command {verb!r}.{guess} `co --help` lists them all.", USAGE)
    gc.disable()  # what imports make lives for good, so collecting it, now or at exit, only costs time
    module = import_module(f"connectonion.cli.{verb}")
    gc.freeze()
    gc.enable()
    code: int = module.main(argv[1:])
    return code


def run() -> int:
    """The entry point: turns every expected failure into one line and an exit code."""
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except UserError as error:
        print(f"co: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's own flush at exit would complain
        return CLOSED_PIPE
    except OSError as error:
        print(f"co: {error}", file=sys.stderr)
        return FAILED
    return code
