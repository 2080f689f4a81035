"""`co trust`: decide who may call this project's host."""

import argparse
import os
import socket

from connectonion import address as addresses
from connectonion.cli.common import Parser, duration, note, print_listing
from connectonion.config.load import load_settings
from connectonion.config.settings import Settings
from connectonion.core.errors import UserError
from connectonion.core.text import printable, spell_duration
from connectonion.core.url import checked_url
from connectonion.protocol.invitation import Invitation
from connectonion.state import remotes, running, store
from connectonion.trust import levels, lists, manage

_WHAT_TRUST_GIVES = (
    "A trusted caller gets the whole whitelist, which by default reads your files and drives your logged-in browser."
)


def trust_parser() -> Parser:
    parser = Parser(
        "co trust",
        "Decide who may call this project's host. A running host follows each change at once.",
        "co trust invite --name alice\nco trust add 0x3d40... --name ci\nco trust remove alice",
    )
    parser.set_defaults(run=_list, json=False)
    actions = parser.add_subparsers(metavar="ACTION")

    def action(name: str, about: str, example: str) -> Parser:
        return actions.add_parser(name, help=about, description=about, example=f"co trust {name} {example}")

    add = action("add", "Trust an address, and lift any block on it", "0x3d40... --name ci")
    add.add_argument("who", metavar="ADDRESS", help="as `co status` prints it there, or a known caller's name")
    add.add_argument("--name", help="what to call it in the log and in `co allow --for`")
    add.add_argument("--approver", action="store_true", help="also let it approve calls outside the whitelist")
    add.set_defaults(run=_add)

    remove = action("remove", "Make a caller a stranger again, or withdraw an invite", "alice")
    remove.add_argument("who", metavar="ADDRESS", help="an address, a name, or an invite's id")
    remove.set_defaults(run=_remove)

    block = action("block", "Keep an address out at every trust level, invite or no invite", "0x3d40...")
    block.add_argument("who", metavar="ADDRESS", help="an address or a name")
    block.set_defaults(run=_block)

    listing = action("list", "List callers, blocked addresses and open invites", "--json")
    listing.add_argument("--json", action="store_true", help="print a JSON array")

    invite = action("invite", "Print a single-use token for `co join`", "--name alice --ttl 1h")
    invite.add_argument("--name", help="what to call whoever uses it")
    invite.add_argument("--ttl", type=duration, default="24h", help="how long it can be used (default: 24h)")
    invite.add_argument("--url", action="append", help="where they reach the host, if not where it listens")
    invite.add_argument("--relay", metavar="URL", help="the relay's URL as they see it")
    invite.set_defaults(run=_invite)
    return parser


def run_trust(argv: list[str]) -> int:
    options = trust_parser().parse_args(argv)
    options.run(store.require_project(), options)
    return 0


def _add(project: str, options: argparse.Namespace) -> None:
    address = manage.resolve(project, options.who)
    files = _list_files(project, load_settings(project))
    for path in manage.add(project, address, files, name=options.name, approver=options.approver):
        note(f"Took it out of {path}.")
    note(f"Trusted {options.name or address}. {_WHAT_TRUST_GIVES}")
    if options.approver:
        note("As an approver it can also let any other command run, which is as good as a login.")


def _block(project: str, options: argparse.Namespace) -> None:
    address = manage.resolve(project, options.who)
    manage.block(project, address)
    note(f"Blocked {address}. Its connections and running commands end now.")
    if address in _owners(project):
        note(f"That is your own address. Undo this with: co trust remove {address}")


def _remove(project: str, options: argparse.Namespace) -> None:
    withdrawn = 0 if addresses.is_address(options.who) else manage.withdraw(project, options.who)
    if withdrawn:
        note(f"Withdrew {withdrawn} open invite(s).")
    try:
        address = manage.resolve(project, options.who)
    except UserError:
        if withdrawn:
            return
        raise
    settings = _settings_even_if_broken(project)
    files = _list_files(project, settings)
    edited = manage.remove(project, address, files)
    for path in edited:
        note(f"Removed {address} from {path}.")
    _say_what_still_holds(project, address, settings, files, removed=bool(edited))


def _say_what_still_holds(
    project: str, address: str, settings: Settings, files: list[lists.ListFile], *, removed: bool
) -> None:
    instead = f"To keep it out, run: co trust block {address}"
    holding = [listed for file in files if (listed := file.read()).holds(address)]
    if blocking := [listed.origin for listed in holding if listed.kind == "blocked"]:
        note(f"It stays blocked by {blocking[0]}.")
    elif holding:
        raise UserError(f"the pattern {holding[0].pattern_for(address)} in {holding[0].origin} matches it. {instead}")
    elif address in _owners(project):
        if not removed:
            raise UserError(f"that address is the owner's own, and needs no entry. {instead}")
        note(f"It is the owner's own, so it gets in all the same. {instead}")
    elif not removed:
        raise UserError(f"that address is in none of the lists. {instead}")
    elif _level(project, settings) == "open":
        note(f"Trust is open, so it still gets in. {instead}")


def _list(project: str, options: argparse.Namespace) -> None:
    listed = [file.read() for file in _list_files(project, load_settings(project))]
    rows = [row._asdict() for row in manage.listing(project, listed)]
    columns = ["name", "address", "role", "via", "since"]
    if any(row["id"] for row in rows):
        columns += ["expires", "id"]
    print_listing(rows, columns, as_json=options.json, empty="No callers yet. Invite one with: co trust invite")


def _invite(project: str, options: argparse.Namespace) -> None:
    settings = load_settings(project)
    address, level = _host_address(project), _level(project, settings)
    if level == "strict":
        raise UserError("trust is strict, so no invite is accepted. Add the caller with: co trust add ADDRESS")
    host = running.find(address)
    urls, relay = _routes(host, settings, level)
    # The routes are checked first, so that a mistake in one leaves no invite open.
    urls, relay = list(map(checked_url, options.url or urls)), options.relay or relay
    relay = relay and checked_url(relay)
    name = (host and host.name) or settings.name or os.path.basename(project)  # only a running host knows its agent's
    code = manage.invite(project, name=options.name, seconds=options.ttl)
    invitation = Invitation(address, code, tuple(urls), relay, name[:64])
    print(invitation.encode(), flush=True)
    ways = [*invitation.urls, *([f"the relay {invitation.relay}"] if invitation.relay else [])]
    note(f"\nThis token lets one caller in, within {spell_duration(options.ttl)}, by {printable(', '.join(ways))}.")
    note(f"{_WHAT_TRUST_GIVES}\nOn the other machine, run:\n\n  co join {invitation.encode()}\n")
    if host is None:
        note("The host is not running, so those routes are a guess from host.yaml. Start it with: co host")


def _routes(host: running.RunningHost | None, settings: Settings, level: str) -> tuple[list[str], str | None]:
    """The URLs and the relay of the running host, else those that it will have."""
    if host:
        return host.endpoints or ([] if host.relay else [host.url]), host.relay
    if level == "open":
        bind, relay = settings.bind or "127.0.0.1", settings.relay_url
    else:
        bind, relay = settings.bind or "::", settings.relay_url or remotes.default_relay()
    names = [socket.gethostname(), "127.0.0.1"] if bind in ("0.0.0.0", "::") else [bind]
    return [f"ws://{f'[{name}]' if ':' in name else name}:{settings.port}" for name in names], relay


def _settings_even_if_broken(project: str) -> Settings:
    """The settings, or the defaults: a mistake in host.yaml must not stand in the way of shutting somebody out."""
    try:
        return load_settings(project)
    except UserError as error:
        note(f"co: any lists that host.yaml names were not looked at: {error}")
        return Settings()


def _list_files(project: str, settings: Settings) -> list[lists.ListFile]:
    named: dict[lists.Kind, str | None] = {"whitelisted": settings.whitelist, "blocked": settings.blacklist}
    files = lists.present(project) + [lists.at(project, kind, path) for kind, path in named.items() if path]
    return list(dict.fromkeys(files))


def _level(project: str, settings: Settings) -> str:
    host = running.find(_host_address(project))
    return host.trust if host else levels.load(settings.trust, project).level


def _host_address(project: str) -> str:
    return addresses.load_or_create(os.path.join(project, ".co"))["address"]


def _owners(project: str) -> list[str]:
    return [keys["address"] for folder in lists.folders(project) if (keys := addresses.load(folder))]
