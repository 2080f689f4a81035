"""`co shell` and `co call -t`: a command under a remote pseudo-terminal."""

from functools import cache

from connectonion.cli.common import Parser
from connectonion.cli.output.sinks import leave_on_signals
from connectonion.cli.reach import add_inside_option, add_route_options
from connectonion.cli.terminal import call_on_terminal
from connectonion.client.call import new_request
from connectonion.client.terminal import LOGIN_SHELL
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL
from connectonion.state import remotes


@cache
def shell_parser() -> Parser:
    parser = Parser(
        "co shell",
        "Open bash on a host: a login if its whitelist gives you `bash`, or your sandbox if it gives you that.\n"
        "It outlasts a lost link. Enter, ~ and . leave it at once.",
        "co shell box\nco shell --job work box",
    )
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    parser.add_argument("--job", metavar="NAME", help="keep it running when you leave; the same line attaches again")
    add_inside_option(parser)
    add_route_options(parser)
    return parser


def run_shell(argv: list[str]) -> int:
    args = shell_parser().parse_args(argv)
    if remotes.is_group(args.address):
        raise UsageError("a terminal is for one host, and not for a group")
    leave_on_signals()
    return call_on_terminal(args.address, args, new_request(SHELL_TOOL, {"command": LOGIN_SHELL}, None), args.job)
