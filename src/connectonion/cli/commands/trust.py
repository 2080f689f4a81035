"""`co trust`: decide who may call this project's host."""

import argparse
import math
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from connectonion import address as addresses
from connectonion.browser import guest_data
from connectonion.cli.author import protect_admin
from connectonion.cli.commands.draft import finish_writes
from connectonion.cli.common import Parser, duration, note, print_listing, warn
from connectonion.config.load import load_settings
from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.calls import RESERVED_ROLES, Caller
from connectonion.core.errors import UsageError, UserError
from connectonion.core.text import printable, spell_duration, utc_time
from connectonion.core.url import checked_url
from connectonion.drafts import kept
from connectonion.gate import grants
from connectonion.protocol.invitation import Invitation
from connectonion.state import remotes, running
from connectonion.trust import levels, lists, manage
from connectonion.trust.store import TrustStore

_ROLE_HELP = "give only what this role has: reader, coder, operator, or one from host.yaml"


def trust_parser() -> Parser:
    parser = Parser(
        "co trust",
        "Decide who may call this project's host. A running host follows each change at once.",
        "co trust invite --name agent --role coder --expires 8h\nco trust add 0x3d40... --name ci\nco trust remove ci",
    )
    parser.set_defaults(run=_list, json=False)
    actions = parser.add_subparsers(metavar="ACTION")

    def action(name: str, about: str, example: str) -> Parser:
        return actions.add_parser(name, help=about, description=about, example=f"co trust {name} {example}")

    add = action("add", "Trust an address, and lift any block on it", "0x3d40... --name ci")
    add.add_argument("who", metavar="ADDRESS", help="as `co status` prints it there, or a known caller's name")
    add.add_argument("--name", help="what to call it in the log and in `co allow --for`")
    role = add.add_mutually_exclusive_group()
    role.add_argument("--role", help=_ROLE_HELP)
    role.add_argument("--no-role", action="store_true", help="take its role away, and give it the whole whitelist")
    role.add_argument("--approver", action="store_true", help="also let it approve calls outside the whitelist")
    role.add_argument("--admin", action="store_true", help="also let it administer this host, with `co --on`")
    add.add_argument("--expires", type=_access_seconds, metavar="TIME", help="end its access after 8h, 7d... or never")
    add.set_defaults(run=_add)

    replace = action("replace", "Give a caller a new key. It keeps its name, role and entries", "ci 0x91be...")
    replace.add_argument("who", metavar="NAME", help="the caller's name, or its old address")
    replace.add_argument("address", metavar="ADDRESS", help="the new key's address")
    replace.set_defaults(run=_replace)

    remove = action("remove", "Make a caller a stranger again, or withdraw an invite", "alice")
    remove.add_argument("who", metavar="ADDRESS", help="an address, a name, or an invite's id")
    remove.add_argument(
        "--purge",
        action="store_const",
        dest="run",
        const=_purge,
        help="also delete its draft and HOME, even after it was removed",
    )
    remove.set_defaults(run=_remove)

    block = action("block", "Keep an address out at every trust level, invite or no invite", "0x3d40...")
    block.add_argument("who", metavar="ADDRESS", help="an address or a name")
    block.set_defaults(run=_block)

    listing = action("list", "List callers, blocked addresses and open invites", "--json")
    listing.add_argument("--json", action="store_true", help="print a JSON array")

    invite = action("invite", "Print a single-use token for `co join`", "--name alice --ttl 1h")
    invite.add_argument("--name", help="what to call whoever uses it")
    role = invite.add_mutually_exclusive_group()
    role.add_argument("--role", help=_ROLE_HELP)
    role.add_argument("--admin", action="store_true", help="link another machine of your own, as an admin")
    invite.add_argument(
        "--expires", type=_access_seconds, metavar="TIME", help="end their access this long after joining"
    )
    invite.add_argument("--ttl", type=duration, default="24h", help="how long the token can be used (default: 24h)")
    invite.add_argument("--url", action="append", help="where they reach the host, if not where it listens")
    invite.add_argument("--relay", metavar="URL", help="the relay's URL as they see it")
    invite.set_defaults(run=_invite)
    return parser


def run_trust(argv: list[str]) -> int:
    options = trust_parser().parse_args(argv)
    options.run(store.require_project(), options)
    return 0


def _access_seconds(text: str) -> float:
    return math.inf if text.strip().lower() == "never" else duration(text)


def _add(project: str, options: argparse.Namespace) -> None:
    address, settings = manage.resolve(project, options.who), _settings_even_if_broken(project)
    limits: dict[str, Any] = {}
    if options.role is not None or options.no_role:
        limits["named_role"] = _checked_role(project, options.role)
    if options.expires:
        limits["expires"] = None if options.expires == math.inf else time.time() + options.expires
    if any(limits.values()) and address in _owner_addresses(project):
        raise UserError("that is the owner's own key, which no role or expiry binds. Make another with: co key new")
    if options.approver or "named_role" in limits or limits.get("expires"):
        protect_admin(address)
    files = lists.configured(project, settings)
    with _naming(project, address, options.name, settings):
        edited = manage.add(
            project, address, files, name=options.name, approver=options.approver, admin=options.admin, **limits
        )
        for path in edited:
            note(f"Took it out of {path}.")
    caller = TrustStore.read(project).caller(address)
    until = f" until {utc_time(caller.expires)}" if caller.expires else ""
    note(f"Trusted {caller.name or address}{until}. {_what_it_gets(caller.role, _own(project, caller, settings))}")
    if caller.expires and caller.expires <= time.time():
        note("That time has passed, so it still does not get in. Renew it with --expires 1d, or --expires never.")
    if any(limits.values()):
        _warn_of_limits(project, settings, options.role)


@contextmanager
def _naming(project: str, address: str, name: str | None, settings: Settings) -> Iterator[None]:
    """Move a caller's entries to the name that the block gives it.

    Meanwhile they name its address, so that there is no moment at which a deny entry does not bind it.
    """
    known = TrustStore.read(project)
    manage.check_name(known, name, address)
    old = known.name_of(address)
    count = _rename_in_entries(project, old, address) if name and old and name != old else 0
    yield
    if name and name != old:
        _report_uses_of_name(name, settings, known)
        if count:
            _rename_in_entries(project, address, name)
            note(f"{_counted_entries(count)} that named {old} now name {name}.")


def _rename_in_entries(project: str, old: str, new: str) -> int:
    from connectonion.gate.edit import rename_caller  # with it comes a second YAML library, which most actions spare

    return rename_caller(project, old, new)


def _report_uses_of_name(name: str | None, settings: Settings, before: TrustStore) -> None:
    """Say which open invites and which entries already have a name that is being given out."""
    for key, invite in before.open_invites().items():
        if name and invite.name == name:
            note(
                f"warning: an earlier invite also gives the name {name}. Once a caller has the name, no invite "
                f"for it works. Withdraw it with: co trust remove {key[: manage.INVITE_ID_CHARS]}"
            )
    if count := sum(name in entry.callers for entry in settings.all_entries):
        note(f"{_counted_entries(count)} already name {name}, and will apply to this caller.")


def _counted_entries(count: int) -> str:
    return f"The entries in host.yaml ({count})"


def _checked_role(project: str, role: str | None) -> str | None:
    if role in RESERVED_ROLES:
        raise UsageError(f"the role {role} is reserved. `co trust add` takes --admin, --approver or --no-role.")
    if role is not None and role not in (names := load_settings(project).role_names):
        raise UsageError(f"there is no role {role[:80]!r}. Pick one of {', '.join(names)}, or define it in host.yaml.")
    return role


def _own(project: str, caller: Caller, settings: Settings) -> list[str]:
    """The allow entries and the grants that a caller has whatever its role."""
    found = [entry.pattern for entry in settings.entries_for(caller.address, caller.name)]
    with suppress(UserError):  # while that file is damaged, nothing runs
        found += (f"the grant {each.id}" for each in grants.read_grants(project) if each.caller == caller.address)
    return found


def _what_it_gets(role: str, own: Sequence[str]) -> str:
    if role == "admin":
        return "As an admin it can change this host's trust and whitelist, which is as good as a login."
    if role == "approver":
        return "As an approver it gets the whitelist, and can let any other command run, which is as good as a login."
    if role == "trusted":
        return levels.WHAT_A_GUEST_GETS
    if own:
        return printable(f"It gets what the role {role} has, and also what names it: {', '.join(own)}.")
    return f"It gets only what the role {role} has."


def _warn_of_limits(project: str, settings: Settings, role: str | None) -> None:
    """Say where a new role or expiry gives more, or less, than it seems to."""
    if role:
        from connectonion.cli.project import current_policy  # nothing else here needs the gate
        from connectonion.gate.cautions import role_cautions

        policy = current_policy(project, settings)
        warn(role_cautions(policy, role))
        if policy.scope(Caller("", role)).draft:
            note("It works in its own copy of the project. Review that with: co draft diff NAME")
        if policy.roles_with_a_shell(role) and (why := policy.secrets.why_no_history()):
            note(f"Note that {why}")
    if _level(project, settings) == "open":
        note("warning: trust is open, so with any other key it gets the whole whitelist, for as long as it likes.")


def _replace(project: str, options: argparse.Namespace) -> None:
    old, new = manage.resolve(project, options.who), addresses.parse(options.address)
    if {old, new} & set(_owner_addresses(project)):
        raise UserError(f"the owner's own key gets in whatever is recorded. Add the other with: co trust add {new}")
    protect_admin(old)
    files = lists.configured(project, load_settings(project))
    known = TrustStore.read(project)
    manage.check_replacement(known, old, new, files)
    kept.check_move(project, old, new)
    successor = known.name_of(old) or new  # a name moves with the record, in the same step
    if count := _rename_in_entries(project, old, successor):
        note(f"{_counted_entries(count)} that named its old address now name {successor}.")
    for path in manage.replace(project, old, new, files):
        note(f"Removed {old} from {path}.")
    grants.move(project, old, new)
    kept.move(project, old, new)
    guest_data.move(project, old, new)
    note(f"{printable(options.who)} is now {new}. The old key's connections and running commands end now.")
    if TrustStore.read(project).caller(new).role == "blocked":
        note(f"It was blocked, so both keys are. Let the new one in with: co trust add {new}")


def _block(project: str, options: argparse.Namespace) -> None:
    address = manage.resolve(project, options.who)
    protect_admin(address)
    manage.block(project, address)
    guest_data.close(project, address)
    note(f"Blocked {address}. Its connections and running commands end now.")
    if address in _owner_addresses(project):
        note(f"That is your own address. Undo this with: co trust remove {address}")


def _remove(project: str, options: argparse.Namespace) -> None:
    with suppress(UsageError):  # it may be an invite's name
        protect_admin(manage.resolve(project, options.who))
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
    files = lists.configured(project, settings)
    record = TrustStore.read(project).callers.get(address)
    manage.check_not_widened(address, record, files)
    if record and record.name and not _free_name(project, address, record.name):
        return
    edited = manage.remove(project, address, files)
    if not edited:
        guest_data.close(project, address)
    elif guest_data.delete(project, address):
        note("Deleted its browser's logins.")
    for path in edited:
        note(f"Removed {address} from {path}.")
    try:
        if edited and (count := grants.revoke_all(project, address)):
            note(f"Revoked its {count} grant(s).")
    except UserError as error:  # the removal stands, since it may be urgent
        note(f"warning: its grants were not revoked, and would come back with its key: {error}")
    _report_remaining_access(project, address, settings, files, removed=bool(edited))
    if vars(options).get("run") is _remove and (found := kept.find(project, address)):
        kept_parts, who = " and ".join(found.parts), found.name or address
        note(f"The host keeps its {kept_parts}, until you run: co trust remove --purge {who}")


def _purge(project: str, options: argparse.Namespace) -> None:
    found, known = kept.find(project, options.who.strip()), TrustStore.read(project)
    address = found.address if found else manage.resolve(project, options.who)
    protect_admin(address)
    if address in known.callers:
        _remove(project, options)
    if found and "draft" in found.parts:
        finish_writes(project, address)
    deleted = [*(found.parts if found else ()), *(["browser"] if guest_data.delete(project, address) else ())]
    kept.purge(project, address)
    note(f"Deleted what was kept for it: {', '.join(deleted) or 'nothing'}.")
    if address not in known.callers:
        with suppress(UserError):  # it was removed already, unless a list still names it
            _remove(project, argparse.Namespace(who=address))


def _free_name(project: str, address: str, name: str) -> bool:
    """Point a leaving caller's entries at its address. If host.yaml cannot be edited, expire it and return False."""
    try:
        if count := _rename_in_entries(project, name, address):
            note(
                f"{_counted_entries(count)} that named {name} now name its address, so that no other key inherits them."
            )
    except UserError:
        manage.expire(project, address)
        note(f"Ended {name}'s access. It stays listed, since host.yaml may name it and cannot be edited.")
        note(f"Once that is mended, free the name with: co trust remove {name}")
        return False
    return True


def _report_remaining_access(
    project: str, address: str, settings: Settings, files: list[lists.ListFile], *, removed: bool
) -> None:
    """Say whether a removed address still gets in. Raises UserError if the removal did not do its job."""
    instead = f"To keep it out, run: co trust block {address}"
    holding = [listed for file in files if (listed := file.read()).holds(address)]
    if blocking := [listed.origin for listed in holding if listed.kind == "blocked"]:
        note(f"It stays blocked by {blocking[0]}.")
    elif holding:
        raise UserError(f"the pattern {holding[0].pattern_for(address)} in {holding[0].origin} matches it. {instead}")
    elif address in _owner_addresses(project):
        if not removed:
            raise UserError(f"that address is the owner's own, and needs no entry. {instead}")
        note(f"It is the owner's own, so it gets in all the same. {instead}")
    elif not removed:
        raise UserError(f"that address is in none of the lists. {instead}")
    elif _level(project, settings) == "open":
        note(f"Trust is open, so it still gets in. {instead}")


def _list(project: str, options: argparse.Namespace) -> None:
    listed = [file.read() for file in lists.configured(project, _settings_even_if_broken(project))]
    for one_list in listed:
        for warning in one_list.warnings:
            note(printable(f"warning: {warning}"))
    rows = [row._asdict() for row in manage.listing(project, listed)]
    columns = ["name", "address", "role", "via", "since"]
    columns += [column for column in ("expires", "id", "gives") if any(row[column] for row in rows)]
    print_listing(rows, columns, as_json=options.json, empty="No callers yet. Invite one with: co trust invite")


def _invite(project: str, options: argparse.Namespace) -> None:
    settings = load_settings(project)
    address, level = addresses.load_or_create(os.path.join(project, ".co"))["address"], _level(project, settings)
    if level == "strict":
        raise UserError("trust is strict, so no invite is accepted. Add the caller with: co trust add ADDRESS")
    host = running.find(address)
    urls, relay = _routes(host, settings, level)
    # The routes are checked first, so that a mistake in one leaves no invite open.
    urls = list(map(checked_url, options.url or urls))
    if relay := options.relay or relay:
        relay = checked_url(relay)
    name = (host and host.name) or settings.name or os.path.basename(project)
    role = _checked_role(project, options.role)
    access = None if options.expires == math.inf else options.expires
    known = TrustStore.read(project)
    code = manage.invite(
        project, name=options.name, seconds=options.ttl, role=role, access_seconds=access, admin=options.admin
    )
    invitation = Invitation(address, code, tuple(urls), relay, name[:64])
    print(invitation.encode(), flush=True)
    ways = [*invitation.urls, *([f"the relay {invitation.relay}"] if invitation.relay else [])]
    note(f"\nThis token lets one caller in, within {spell_duration(options.ttl)}, by {printable(', '.join(ways))}.")
    renewed = manage.expired_holder(known, options.name)
    own = _own(project, Caller(renewed or "", name=options.name), settings)
    note(_what_it_gets("admin" if options.admin else role or "trusted", own))
    if renewed:
        note(f"It renews {options.name}, whose access has expired, and so works only with that caller's key.")
    _report_uses_of_name(options.name, settings, known)
    if access:
        note(f"Its access ends {spell_duration(access)} after it joins.")
    if role or access:
        _warn_of_limits(project, settings, role)
    note(f"On the other machine, run:\n\n  co join {invitation.encode()}\n")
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
    names = [socket.gethostname(), "127.0.0.1"] if bind in ("0.0.0.0", "::", "[::]") else [bind.strip("[]")]
    bracketed = (f"[{name}]" if ":" in name else name for name in names)
    return [f"ws://{name}:{settings.port}" for name in bracketed], relay


def _settings_even_if_broken(project: str) -> Settings:
    """The settings, or the defaults if host.yaml is broken, so that a caller can always be shut out."""
    try:
        return load_settings(project)
    except UserError as error:
        note(f"co: any lists that host.yaml names were not looked at: {error}")
        return Settings()


def _level(project: str, settings: Settings) -> str:
    host = running.serving(project)
    return host.trust if host else levels.load(settings.trust, project).level


def _owner_addresses(project: str) -> list[str]:
    return [keys["address"] for folder in lists.folders(project) if (keys := addresses.load(folder))]
