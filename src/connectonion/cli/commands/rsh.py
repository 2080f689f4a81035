"""`co rsh`: `co call` with ssh's conventions, for programs that start ssh themselves."""

import argparse
from functools import cache
from typing import NoReturn

from connectonion.cli.commands.call import DEFAULTS, call_as_parsed
from connectonion.cli.common import Parser
from connectonion.cli.reach import add_route_options
from connectonion.core.errors import UsageError
from connectonion.state import remotes


class _SshParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. `co rsh --help` lists its options. For all of ssh's, use ssh with: co ssh-config")


@cache
def rsh_parser() -> Parser:
    parser = _SshParser(
        "co rsh",
        "Run a command as ssh would, for rsync and git: stdin is forwarded, the words are joined by spaces into one\n"
        "command line, and there is no timeout. The host's whitelist must permit the line.",
        "rsync -a -e 'co rsh' site/ box:site/\nGIT_SSH_COMMAND='co rsh' git push box:app.git main",
        usage="co rsh [options] [USER@]HOST COMMAND...",
    )
    # git tries `-G` first, and since that fails, it passes none of OpenSSH's other options.
    parser.add_argument("-n", action="store_true", help="give the command an empty stdin")
    ignored = parser.add_argument_group("ssh's options that are ignored, as is USER@").add_argument
    ignored("-l", "-o", "-p", metavar="VALUE", help="a caller is known by its key, and a host by its saved routes")
    ignored("-T", "-x", "-a", "-q", "-C", "-4", "-6", action="store_true")
    add_route_options(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="HOST COMMAND...", help="an address, or a name")
    return parser


def run_rsh(argv: list[str]) -> int:
    return call_as_parsed(parse_rsh(argv))


def parse_rsh(argv: list[str]) -> argparse.Namespace:
    """The options and words of the `co call` that does the same."""
    parser = rsh_parser()
    args = parser.parse_args(argv)
    host, *rest = (args.words[1:] if args.words[:1] == ["--"] else args.words) or [""]
    # ssh takes options after the host too.
    words = parser.parse_args(rest, args).words if rest and rest[0].startswith("-") else rest
    line = " ".join(words[1:] if words[:1] == ["--"] else words)
    if not line or remotes.is_group(host):
        raise UsageError("name one host and a command, as in: co rsh box uname -a")
    route = {"url": args.url, "relay": args.relay, "allow_unsealed": args.allow_unsealed}
    options = DEFAULTS | route | {"no_stdin": args.n, "stdin": not args.n, "timeout": 0}
    return argparse.Namespace(**options, words=["--", host.rpartition("@")[2], "--", line])
