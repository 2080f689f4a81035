"""`co remote`, `co key` and `co join`: name hosts, make keys, and onboard at a host with its invite token."""

import argparse
import os
import sys
from contextlib import closing, suppress

from connectonion import address
from connectonion.cli.common import Parser, note, print_listing
from connectonion.client.call import list_tools
from connectonion.client.connection import Connector
from connectonion.client.discovery import Destination
from connectonion.core.errors import BLOCKED, UNREACHABLE, UsageError, UserError
from connectonion.core.text import printable
from connectonion.core.url import checked_url
from connectonion.protocol import invitation
from connectonion.state import remotes
from connectonion.state.remotes import SavedRemote

_RARE = ("key", "via")  # columns that are shown only if some remote has one
_SPENT = ". An invite works once and expires: ask the owner for a new one."


def remote_parser() -> Parser:
    parser = Parser(
        "co remote",
        "Name remote hosts. A name works wherever an address does, and @GROUP names every host of a group.",
        "co remote add box 0x3d40... --url ws://10.0.0.5:8000 --group web\nco call box uptime",
    )
    parser.set_defaults(run=_list, json=False)
    actions = parser.add_subparsers(metavar="ACTION")

    about = "Name a host, or give a named one new routes or more groups"
    add = actions.add_parser("add", help=about, description=about, example="co remote add box 0x3d40... --group web")
    add.add_argument("name", metavar="NAME")
    add.add_argument("address", metavar="ADDRESS")
    add.add_argument("--url", action="append", default=[], help="where the host listens; may be repeated")
    add.add_argument("--relay", metavar="URL", help="the relay that the host uses")
    add.add_argument("--group", action="append", default=[], metavar="G", help="put it in a group; may be repeated")
    add.add_argument("--via", metavar="NAME", help="reach it through this other remote; '' for directly again")
    add.set_defaults(run=_add)

    about = "List the named hosts"
    listing = actions.add_parser("list", help=about, description=about, example="co remote list --json")
    listing.add_argument("--json", action="store_true", help="print a JSON array")

    about = "Forget a name"
    remove = actions.add_parser("remove", help=about, description=about, example="co remote remove box")
    remove.add_argument("name", metavar="NAME")
    remove.set_defaults(run=_remove)

    about = "Show or set your default relay"
    relay = actions.add_parser("relay", help=about, description=about, example="co remote relay wss://relay.example")
    choice = relay.add_mutually_exclusive_group()
    choice.add_argument("url", nargs="?", metavar="URL")
    choice.add_argument("--unset", action="store_true", help="use no relay by default")
    relay.set_defaults(run=_relay)
    return parser


def run_remote(argv: list[str]) -> int:
    options = remote_parser().parse_args(argv)
    options.run(options)
    return 0


def _add(options: argparse.Namespace) -> None:
    name, host = remotes.parse_name(options.name), address.parse(options.address)
    earlier = remotes.find(name) or SavedRemote(name, host)
    relay = earlier.relay if options.relay is None else options.relay
    urls, groups = tuple(options.url or earlier.urls), (*earlier.groups, *options.group)
    via = earlier.via if options.via is None else options.via
    remotes.save(SavedRemote(name, host, urls, relay, groups, earlier.key, via))
    note(f"Saved {name}. Try: co call {name} uname -a")


def _list(options: argparse.Namespace) -> None:
    rows = [remote._asdict() for remote in remotes.saved()]
    empty = "No remotes yet. Add one with `co join TOKEN` or `co remote add NAME ADDRESS`."
    columns = [column for column in SavedRemote._fields if column not in _RARE or any(row[column] for row in rows)]
    print_listing(rows, columns, as_json=options.json, empty=empty)


def _remove(options: argparse.Namespace) -> None:
    removed = remotes.find(options.name)
    remotes.remove(options.name)
    note(f"Removed {printable(options.name)}{', and its own key' if removed and removed.key else ''}.")


def _relay(options: argparse.Namespace) -> None:
    if options.url is not None or options.unset:
        remotes.set_default_relay(options.url)
        note("No relay is your default now." if options.unset else "Saved your default relay.")
        if os.environ.get("CO_RELAY"):
            note("CO_RELAY is set, and wins while it is.")
    elif relay := remotes.default_relay():
        print(printable(relay))
    else:
        note("No default relay. Set one with: co remote relay URL")


def key_parser() -> Parser:
    example = "co key new > ci.key\nCO_KEY=$(cat ci.key) co call --url ws://10.0.0.5:8000 0x3d40... uptime"
    parser = Parser(
        "co key", "Make a key for a CI job or a container, which signs with CO_KEY and needs no HOME.", example
    )
    about = "Print a new private key on stdout, and its address on stderr. Nothing is stored"
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    actions.add_parser("new", help=about, description=about, example=example)
    return parser


def run_key(argv: list[str]) -> int:
    key_parser().parse_args(argv)
    keys = address.from_seed(os.urandom(32))
    print(address.to_text(keys), flush=True)
    note(keys["address"])
    return 0


def join_parser() -> Parser:
    parser = Parser(
        "co join",
        "Link this machine to a host: onboard with a token from its `co trust invite`, and save it under a name.",
        "co join co1_Zm9v... --name box\nco join co1_Zm9v... --name agent-box --new-key",
    )
    parser.add_argument("token", metavar="TOKEN", help="the token, or - to read it from stdin")
    parser.add_argument("--name", help="what to call the host; by default, what it calls itself")
    parser.add_argument("--url", metavar="URL", help="reach the host here, in place of the token's routes")
    parser.add_argument("--relay", metavar="URL", help="reach the host through this relay, in place of the token's")
    parser.add_argument("--group", action="append", default=[], metavar="G", help="put it in this group")
    parser.add_argument("--via", metavar="NAME", help="reach the host through this remote, now and from now on")
    parser.add_argument("--new-key", action="store_true", help="use a key made for this remote alone, as for an agent")
    return parser


def run_join(argv: list[str]) -> int:
    args = join_parser().parse_args(argv)
    invite = invitation.decode(sys.stdin.read() if args.token == "-" else args.token)
    # Check every argument first, since the invite works only once.
    name = remotes.parse_name(args.name) if args.name else _usual_name(invite, new_key=args.new_key)
    groups = tuple(remotes.parse_name(group.removeprefix("@")) for group in args.group)
    known = remotes.find(name) or SavedRemote(name, invite.address)
    if known.address != invite.address:
        raise UserError(f"{name} already names another host. Choose another with --name.")
    if args.new_key and remotes.find(name) and not _has_lost_its_key(known):
        raise UserError(
            f"you already call this host as {name}, and a new key would change who those calls come from. The invite "
            f"is still open. Give the new key a name of its own: --name {remotes.free_name(f'{name}-agent', '')}. "
            f"To renew {name} with the key that it has, leave out --new-key."
        )
    urls = (checked_url(args.url),) if args.url else (*invite.urls, *known.urls)
    relay = checked_url(args.relay) if args.relay else invite.relay or known.relay
    if args.new_key and "CO_KEY" in os.environ:
        raise UsageError("CO_KEY is set, and would be used in place of the new key. Unset it, or leave out --new-key.")
    via = known.via if args.via is None else args.via
    remote = known._replace(urls=urls, relay=relay, groups=groups + known.groups, via=via)
    remotes.middles(remote)
    keys = address.from_seed(os.urandom(32)) if args.new_key else remotes.keys_for(known)

    with remotes.joining(keys if args.new_key else None):
        with closing(
            Connector(Destination(invite.address, keys=keys, urls=urls, relay_url=relay, via=via))
        ) as connector:
            if failure := connector.after_handshake({"invite_code": invite.code}).failure:
                hint = _SPENT if failure.code == "INVALID_INVITE" else ""
                raise UserError(printable(str(failure)) + hint, BLOCKED if failure.kind == "blocked" else UNREACHABLE)
            if not args.name and not remotes.find(invite.address):
                remote = remote._replace(name=_distinct_name(invite, connector))
        remotes.save(remote._replace(key=keys["address"]) if args.new_key else remote)
    print(remote.name)
    own_key = f", with a key of its own ({keys['address']})" if args.new_key else ""
    note(f"Joined {invite.address} as {remote.name}{own_key}. Try: co call {remote.name} uname -a")
    return 0


def _has_lost_its_key(remote: SavedRemote) -> bool:
    return remote.key is not None and not os.path.lexists(remotes.key_path_for(remote))


def _usual_name(invite: invitation.Invitation, *, new_key: bool) -> str:
    """The name that this host already has, else a free one. A new key always gets a name of its own."""
    usual = remotes.tidy_name(invite.name, invite.address)
    names = [remote.name for remote in remotes.saved() if remote.address == invite.address and not remote.key]
    if new_key or not names:
        return remotes.free_name(usual, invite.address)
    return usual if usual in names else names[0]


def _distinct_name(invite: invitation.Invitation, connector: Connector) -> str:
    """What the host calls itself. If another has that name, the machine's is added, as in `app-web2`."""
    wanted = remotes.tidy_name(invite.name, invite.address)
    if remotes.find(wanted):
        with suppress(UserError):
            if machine := str(list_tools(connector).get("machine", "")).partition(".")[0]:
                wanted = f"{wanted}-{machine}"
    return remotes.free_name(wanted, invite.address)
