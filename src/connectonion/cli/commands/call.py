"""`co call`: run a command or a tool on a remote. Keep its imports few: they are most of its running time."""

from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

from connectonion.cli.output.sinks import Streams, leave_on_signals, quit_when_stdout_closes, show_call
from connectonion.cli.reach import add_group_options, add_inside_option, add_route_options, connector_for
from connectonion.cli.stdin import with_stdin
from connectonion.cli.words import command_line, tool_arguments
from connectonion.client.call import CallHandle, Transport, new_request
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL, exit_status
from connectonion.core.tuning import keep_chunks_on_the_heap
from connectonion.protocol.messages import Request
from connectonion.state import remotes

if TYPE_CHECKING:
    from argparse import Namespace

    from connectonion.cli.common import Parser

# What the parser gives for each option that is left out.
DEFAULTS = {
    **dict.fromkeys(("out", "timeout", "tool", "job", "url", "relay", "parallel", "inside")),
    **dict.fromkeys(("json", "stdin", "no_stdin", "ask", "terminal", "detach"), False),
    **dict.fromkeys(("allow_unsealed", "fail_fast", "fold"), False),
}
_TIMEOUT = 60
_TIME_TO_APPROVE = 600


@cache
def call_parser() -> "Parser":
    from argparse import REMAINDER

    from connectonion.cli.common import Parser, timeout

    parser = Parser(
        "co call",
        "Run a command on a remote host. Options come before the address; everything after it belongs to the remote.\n"
        "One word is a whole command line; several words arrive as exactly those arguments.\n\n"
        "Exits with the remote's own code, or 124 (timed out), 126 (blocked), 130 (interrupted), 255 (not reached).",
        "co call box git status\nco call box 'ps aux | head'\nco call box wc -l < notes.txt\n"
        "co call --tool extract_data box page=2\nco call --out shot.png box co browser take_screenshot\n"
        "co call --fold @web uname -r\nco call --job migrate-42 box ./migrate.sh\nco call -t box top",
        usage="co call [options] ADDRESS COMMAND...",
    )
    parser.add_argument("--out", metavar="FILE", help="save the output here; an image goes to screenshot.png otherwise")
    parser.add_argument("--timeout", type=timeout, metavar="SECONDS", help=f"default {_TIMEOUT}; 0 for none")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    stdin = parser.add_mutually_exclusive_group().add_argument
    stdin("-n", dest="no_stdin", action="store_true", help="give the command an empty stdin, and not your pipe or file")
    stdin("-i", dest="stdin", action="store_true", help="forward stdin whatever it is, even a terminal")
    parser.add_argument("--tool", metavar="NAME", help="call this tool, with key=value arguments")
    parser.add_argument("--ask", action="store_true", help="if it is not listed, wait for the owner to approve it")
    parser.add_argument("-t", dest="terminal", action="store_true", help="run it under a terminal; no default timeout")
    job = parser.add_argument_group("as a job, which runs on without you and has no default timeout").add_argument
    job("--detach", action="store_true", help="print the job's id, and return")
    job("--job", metavar="NAME", help="run it exactly once under this name, however often you ask")
    add_inside_option(parser)
    add_route_options(parser)
    add_group_options(parser, "with @GROUP or a,b,c for the address, where --out names a folder")
    parser.add_argument("words", nargs=REMAINDER, metavar="ADDRESS COMMAND...", help="an address, or a name")
    return parser


def parse_call(argv: list[str]) -> "Namespace":
    """The options and the words. Most calls have no option, and skip argparse, which is a tenth of a first call."""
    if argv == ["help"]:
        argv = ["--help"]
    if argv and not argv[0].startswith("-"):
        return cast("Namespace", SimpleNamespace(**DEFAULTS, words=argv))
    return call_parser().parse_args(argv)


def run_call(argv: list[str]) -> int:
    return call_as_parsed(parse_call(argv))


def call_as_parsed(args: "Namespace") -> int:
    host, request = host_and_request(args)
    keep_chunks_on_the_heap()
    leave_on_signals()
    is_group = remotes.is_group(host)
    if not is_group and (args.fold or args.fail_fast or args.parallel is not None):
        raise UsageError("--fold, --fail-fast and --parallel are for a group, as in: co call --fold @web uname -r")
    if args.terminal:
        from connectonion.cli.terminal import call_on_terminal

        if is_group or args.detach or args.json or args.tool or args.ask or args.out is not None:
            raise UsageError("-t is for one command on one host: no group, --detach, --json, --out, --tool or --ask")
        return call_on_terminal(host, args, request, args.job, has_keys=not args.no_stdin)
    if _is_job(args):
        from connectonion.cli.commands.job import call_as_job

        return call_as_job(host, request, args)
    if is_group:
        from connectonion.cli.commands.call_group import call_group

        return call_group(host, request, args)
    connector = connector_for(host, args)
    with quit_when_stdout_closes():
        return call_one(connector, request, args, Streams())


def host_and_request(args: "Namespace") -> tuple[str, Request]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("name a host and a command, as in: co call ADDRESS uname -a")
    return words[0], _request(args, words[1:])


def call_one(
    transport: Transport, request: Request, args: "Namespace", streams: Streams, stdin: bytes | None = None
) -> int:
    """Call one host, and return the exit code. The sharing process runs this too, so all I/O goes through `streams`."""
    with with_stdin(request, args, streams) as (request, own_stdin):
        call = CallHandle(transport, request, stdin=stdin if own_stdin is None else own_stdin, streamed=True)
        result = show_call(call, args.out, streams, as_json=args.json)
    if result.error_kind == "timeout" and result.duration_ms and request.tool == SHELL_TOOL and not args.json:
        streams.note("The command was ended. Give it longer with --timeout (0 for no limit), or run it with --detach.")
    return exit_status(result)


def timeout_for(args: "Namespace") -> float:
    if args.timeout is not None:
        return float(args.timeout)
    return _TIMEOUT + _TIME_TO_APPROVE if args.ask else _TIMEOUT


def _is_job(args: "Namespace") -> bool:
    return bool(args.detach or args.job is not None)


def _request(args: "Namespace", words: list[str]) -> Request:
    seconds = args.timeout if args.terminal or _is_job(args) else timeout_for(args)
    if args.tool:
        if args.stdin and args.tool != SHELL_TOOL:
            raise UsageError("-i is for commands: a Python tool has no stdin")
        values, typed = tool_arguments(words)
        return new_request(args.tool, values, seconds, ask=args.ask, as_typed=typed)
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("name a command after the address, as in: co call ADDRESS uname -a")
    return new_request(SHELL_TOOL, {"command": command_line(words)}, seconds, ask=args.ask)
