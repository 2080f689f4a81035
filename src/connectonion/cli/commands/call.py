"""`co call`: run a command or a tool on a remote. Keep its imports few: they are most of its running time."""

import argparse
import json
import shlex
import signal
from contextlib import closing

from connectonion.cli.common import Parser, timeout
from connectonion.cli.output.sinks import JsonSink, Sink, Streams, StreamSink, quit_when_stdout_closes
from connectonion.cli.reach import add_group_options, add_route_options, connector_for
from connectonion.client.call import CallHandle, Transport, new_request
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL, ExecResult, exit_status
from connectonion.core.text import printable_lines
from connectonion.net.dial import keep_chunks_on_the_heap
from connectonion.protocol.messages import Request
from connectonion.state import remotes

_TIMEOUT = 60
_TIME_TO_APPROVE = 600


def call_parser() -> Parser:
    parser = Parser(
        "co call",
        "Run a command on a remote host. Options come before the address; everything after it belongs to the remote.\n"
        "One word is a whole command line; several words arrive as exactly those arguments.\n\n"
        "Exits with the remote's own code, or 124 (timed out), 126 (blocked), 130 (interrupted), 255 (not reached).",
        "co call box git status\nco call box 'ps aux | head'\nco call -i box wc -l < notes.txt\n"
        "co call --tool extract_data box page=2\nco call --out shot.png box co browser take_screenshot\n"
        "co call --fold @web uname -r",
        usage="co call [options] ADDRESS COMMAND...",
    )
    parser.add_argument("--out", metavar="FILE", help="save the output here; an image goes to screenshot.png otherwise")
    parser.add_argument("--timeout", type=timeout, metavar="SECONDS", help=f"default {_TIMEOUT}; 0 for none")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    parser.add_argument("-i", dest="stdin", action="store_true", help="forward stdin, which is otherwise left unread")
    parser.add_argument("--tool", metavar="NAME", help="call this tool, with key=value arguments")
    parser.add_argument("--ask", action="store_true", help="if it is not listed, wait for the owner to approve it")
    add_route_options(parser)
    add_group_options(parser, "with @GROUP or a,b,c for the address, where --out names a folder")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="ADDRESS COMMAND...", help="an address, or a name")
    return parser


def run_call(argv: list[str]) -> int:
    args = call_parser().parse_args(argv)
    host, request = host_and_request(args)
    keep_chunks_on_the_heap()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # under nohup it stays ignored
            signal.signal(number, _leave)
    if remotes.is_group(host):
        from connectonion.cli.commands.call_group import call_group

        return call_group(host, request, args)
    if args.fold or args.fail_fast or args.parallel is not None:
        raise UsageError("--fold, --fail-fast and --parallel are for a group, as in: co call --fold @web uname -r")
    connector = connector_for(host, args)
    with quit_when_stdout_closes():
        return call_one(connector, request, args, Streams())


def host_and_request(args: argparse.Namespace) -> tuple[str, Request]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("name a host and a command, as in: co call ADDRESS uname -a")
    return words[0], _request(args, words[1:])


def call_one(
    transport: Transport, request: Request, args: argparse.Namespace, streams: Streams, stdin: bytes | None = None
) -> int:
    """Call one host, and return the exit code. The sharing process runs this too, so all I/O goes through `streams`."""
    sink: Sink = JsonSink(args.out, streams) if args.json else StreamSink(args.out, streams)
    call = CallHandle(transport, request, stdin=iter(streams.read, b"") if args.stdin else stdin, streamed=True)
    with sink, closing(call.events()) as events:
        for event in events:
            if isinstance(event, ExecResult):
                result = event
            else:
                sink.write(event)
        sink.finish(result)
    if not result.ok and result.exit_code is None and not args.json:  # a command that ran has had its say
        streams.note(printable_lines(str(result.error)))
    return exit_status(result)


def timeout_for(args: argparse.Namespace) -> float:
    return float(_TIMEOUT + _TIME_TO_APPROVE * args.ask if args.timeout is None else args.timeout)


def _request(args: argparse.Namespace, words: list[str]) -> Request:
    seconds = timeout_for(args)
    if args.tool:
        if args.stdin and args.tool != SHELL_TOOL:
            raise UsageError("-i is for commands: a Python tool has no stdin")
        typed = _keyword_arguments(words)
        values = {name: _guess(text) for name, text in typed.items()}
        return new_request(args.tool, values, seconds, stdin=args.stdin, ask=args.ask, as_typed=typed)
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("name a command after the address, as in: co call ADDRESS uname -a")
    command = words[0] if len(words) == 1 else shlex.join(words)
    return new_request(SHELL_TOOL, {"command": command}, seconds, stdin=args.stdin, ask=args.ask)


def _keyword_arguments(words: list[str]) -> dict[str, str]:
    typed = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not name or not equals or name in typed:
            raise UsageError(f"with --tool, each argument is given once as key=value, and {word!r} is not")
        typed[name] = text
    return typed


def _guess(text: str) -> object:
    """JSON if it reads as JSON. A host that knows the parameter takes text puts the text back."""
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _leave(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)  # unwinds, so the call is cancelled and no partial file is left
