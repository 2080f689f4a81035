"""Pick the verb and import only its module, since imports are most of the time that a command takes."""

import os
import sys
from importlib import import_module

from connectonion import __version__
from connectonion.errors import FAILED, INTERRUPTED, USAGE, UserError

# Each verb is `main(argv) -> int` in the module of its name.
VERBS = {
    "call": "Run a command or a tool on a remote host, or on a group of them",
    "ask": "Hand a task to a remote host's LLM",
    "tools": "List what you may run on a remote host",
    "join": "Link this machine to a host, with a token from `co trust invite`",
    "remote": "Name remote hosts and put them in groups",
    "doctor": "Find out why a host cannot be reached",
    "mcp": "Offer a remote host's tools to an MCP client",
    "init": "Make a project here: a key and a host.yaml",
    "host": "Serve this project",
    "status": "Show the address, and whether the host runs",
    "check": "Say whether the whitelist would allow a command",
    "allow": "Add a pattern to the whitelist",
    "deny": "Refuse a pattern",
    "grants": "List and revoke what was granted interactively",
    "approvals": "List the requests that wait for the owner",
    "approve": "Let a waiting request run",
    "reject": "Refuse a waiting request",
    "log": "Show who ran what",
    "trust": "Manage callers and invites",
    "relay": "Run a relay for hosts behind NAT",
    "browser": "Drive a persistent browser",
    "completion": "Print a shell completion script",
}
VERSION = f"co {__version__} (connectonion-exec)\n"
_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE


def overview() -> str:
    verbs = "".join(f"  {verb:<11} {job}\n" for verb, job in VERBS.items())
    return (
        f"usage: co COMMAND [ARGS...]\n\nRun tools on other machines, behind a whitelist.\n\n{verbs}\n"
        "example:\n  co host                    # on one machine\n  co call ADDRESS uname -a   # on another\n\n"
        "`co COMMAND --help` says more.\n"
    )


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
    code: int = import_module(f"connectonion.cli.{verb}").main(argv[1:])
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
        return _CLOSED_PIPE
    except OSError as error:
        print(f"co: {error}", file=sys.stderr)
        return FAILED
    return code
