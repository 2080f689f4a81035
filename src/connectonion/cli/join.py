"""`co join`: onboard at a host with its invite token, and save it as a remote."""

import sys

from connectonion import invitation, remotes
from connectonion.cli.common import Parser, note
from connectonion.client.connector import Connector
from connectonion.client.discovery import Destination
from connectonion.display import printable
from connectonion.errors import UNREACHABLE, UserError


def parser() -> Parser:
    parser = Parser(
        "co join",
        "Link this machine to a host: onboard with a token from its `co trust invite`, and save it under a name.",
        "co join co1_Zm9v... --name box",
    )
    parser.add_argument("token", metavar="TOKEN", help="the token, or - to read it from stdin")
    parser.add_argument("--name", help="what to call the host; by default, what it calls itself")
    parser.add_argument("--url", metavar="URL", help="reach the host here, in place of the token's routes")
    parser.add_argument("--relay", metavar="URL", help="reach the host through this relay, in place of the token's")
    parser.add_argument("--group", action="append", default=[], metavar="G", help="put it in this group")
    return parser


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    invite = invitation.decode(sys.stdin.read() if args.token == "-" else args.token)
    # Every mistake is found before the invite is spent.
    name = remotes.parse_name(args.name) if args.name else remotes.free_name(invite.name, invite.address)
    groups = tuple(remotes.parse_name(group.removeprefix("@")) for group in args.group)
    known = remotes.find(name)
    if known and known.address != invite.address:
        raise UserError(f"{name} already names another host. Choose another with --name.")
    urls, relay = (args.url,) if args.url else invite.urls, args.relay or invite.relay

    connector = Connector(Destination(invite.address, urls=urls, relay_url=relay))
    failure = connector.admitted({"invite_code": invite.code}).failure
    connector.close()
    if failure:
        hint = ". An invite works once and expires: ask the owner for a new one." * ("Invalid invite" in str(failure))
        raise UserError(printable(str(failure)) + hint, UNREACHABLE)
    remotes.save(remotes.SavedRemote(name, invite.address, urls, relay, groups + (known.groups if known else ())))
    print(name)
    note(f"Joined {invite.address} as {name}. Try: co call {name} uname -a")
    return 0
