"""`co --on HOST VERB`: run one of the owner's verbs on a remote host's project, or on each of a group's."""

import argparse
import sys
from functools import cache

from connectonion.cli.commands.call import call_one
from connectonion.cli.commands.call_group import call_group
from connectonion.cli.common import Parser, timeout
from connectonion.cli.main import parser_of
from connectonion.cli.output.group_records import RecordView
from connectonion.cli.output.group_views import LineView
from connectonion.cli.output.sinks import Streams, quit_when_stdout_closes
from connectonion.cli.reach import add_group_options, add_route_options, connector_for
from connectonion.client.call import new_request
from connectonion.core.about import ADMIN_VERBS
from connectonion.core.calls import ADMIN_KIND
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.state import remotes, running


@cache
def on_parser() -> Parser:
    parser = Parser(
        "co --on",
        "Run a verb on a remote host's project, as its owner or a caller added with --admin. The verbs are:\n"
        + ", ".join(ADMIN_VERBS),
        "co --on box log -n 20\nco --on box approve 3f9a01bc\nco --on @web --fail-fast policy apply host.yaml",
        usage="co --on HOST [options] VERB...",
    )
    parser.add_argument("--on", dest="host", metavar="HOST", required=True, help="a name, an address, @GROUP or a,b,c")
    parser.add_argument("--force", action="store_true", help="take a step that shuts you out")
    parser.add_argument("--timeout", type=timeout, metavar="SECONDS", help="default: none")
    add_route_options(parser)
    add_group_options(parser, "with @GROUP or a,b,c")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="VERB...", help="as you would type it on the host")
    parser.set_defaults(json=False, out=None, stdin=False)  # options of `co call`, whose code shows the output
    return parser


def run_on(argv: list[str]) -> int:
    args = on_parser().parse_args(["--help"] if argv in (["--on", "--help"], ["--on", "-h"]) else argv)
    words = args.words
    if not words or words[0] not in ADMIN_VERBS:
        raise UsageError(f"after the host comes one of: {', '.join(ADMIN_VERBS)}. To run a command, use: co call")
    if running.started_by_a_host():
        raise UserError("a command that a host runs for a caller cannot administer. Use your own shell.", BLOCKED)
    force = args.force
    if words[0] != "check" and "--force" in words:  # in `check` it is a word of the command that is being asked about
        words, force = [word for word in words if word != "--force"], True
    words, stdin = _with_file_as_stdin(words) if words[0] == "policy" else (words, None)
    call_args = {"argv": words, "force": True} if force else {"argv": words}
    request = new_request(ADMIN_KIND, call_args, args.timeout, kind=ADMIN_KIND, stdin=stdin is not None)
    if remotes.is_group(args.host):
        return call_group(args.host, request, args, stdin, RecordView if _asks_for_json(words) else LineView)
    if words[:2] == ["draft", "diff"] and sys.stdout.isatty() and not {"--stat", "-h", "--help"} & set(words):
        from connectonion.cli.output.patches import PatchStreams

        with PatchStreams() as streams:
            return call_one(connector_for(args.host, args), request, args, streams, stdin)
    with quit_when_stdout_closes():
        return call_one(connector_for(args.host, args), request, args, Streams(), stdin)


def _asks_for_json(words: list[str]) -> bool:
    """Whether the verb has `--json`. In `check` that may instead be a word of the command that is being asked about."""
    if not any(len(word) > 2 and "--json".startswith(word) for word in words):
        return False
    return bool(getattr(parser_of(words[0]).parse_known_args(words[1:])[0], "json", False))


def _with_file_as_stdin(words: list[str]) -> tuple[list[str], bytes]:
    """The words of `policy apply` with `-` for its FILE, and that file's bytes, since it is on this machine."""
    path = parser_of("policy").parse_args(words[1:]).file
    if path == "-":
        return words, sys.stdin.buffer.read()
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    at = words.index(path, 2)
    return [*words[:2], f"--name={path}", *words[2:at], "-", *words[at + 1 :]], data
