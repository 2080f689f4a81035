"""`co policy apply`: replace the policy with that of a file, or list the logged calls that it would judge otherwise."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from connectonion import address
from connectonion.audit.reader import LogReader, Record
from connectonion.browser_grammar.typed import mask_typed
from connectonion.cli.commands.check import verdict_name
from connectonion.cli.common import Parser, note, print_listing, warn
from connectonion.cli.project import current_policy
from connectonion.config.edit import POLICY_KEYS, SettingsEdit, begin_edit, editing
from connectonion.config.load import MAX_BYTES
from connectonion.config.pattern import parse_pattern
from connectonion.config.settings import Entry, Role, Settings
from connectonion.core import store
from connectonion.core.calls import Call
from connectonion.core.errors import UserError
from connectonion.core.masking import MASK, mask_words
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.check import check
from connectonion.gate.policy import Policy
from connectonion.trust.store import TrustStore

_STAND_IN = "masked"  # for a masked value when a call is judged again, since a shell would expand the stars
_LISTS = {key: key for key in ("secrets", "public", "read", "write", "network", "forward", "listen")} | {
    "denied_reads": "the Read deny rules",
    "denied_writes": "the Edit and Write deny rules",
}


def policy_parser() -> Parser:
    parser = Parser(
        "co policy",
        "Replace this project's whitelist, roles, secrets and scope with those of a file.",
        "co policy apply --dry-run policy.yaml\nco --on @web policy apply policy.yaml",
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    applying = actions.add_parser("apply", help="check a file, then apply it", example="co policy apply policy.yaml")
    applying.add_argument("file", metavar="FILE", help="in host.yaml's format; - is stdin. A key that it omits stays")
    applying.add_argument("--dry-run", action="store_true", help="only list the logged calls that it judges otherwise")
    applying.add_argument("--json", action="store_true", help="with --dry-run, print a JSON array")
    applying.add_argument("--name", help=argparse.SUPPRESS)  # what messages call stdin, for `co --on`
    return parser


def run_policy(argv: list[str]) -> int:
    options = policy_parser().parse_args(argv)
    project = store.require_project()
    name = printable(options.name or ("stdin" if options.file == "-" else options.file))
    source = SettingsEdit(_read_file(options.file), name)
    if not set(source.keys) & set(POLICY_KEYS):
        raise UserError(f"{name} sets none of {', '.join(POLICY_KEYS)}. Nothing was changed.")
    warnings = list(source.settings.warnings)
    if ignored := [key for key in source.keys if key not in (*POLICY_KEYS, "version")]:
        warnings.append(f"{name}: only policy is applied, so these are left as they are: {', '.join(ignored)}")
    if options.dry_run:
        edit = begin_edit(project, repair=True)
        before = current_policy(project, edit.settings)
        edit.take_policy(source)
        edit.render()  # raises if applying the file would
        for what in _dropped(before.settings, edit.settings):
            note(f"would drop {printable(what)}")
        _print_changes(before, current_policy(project, edit.settings), as_json=options.json)
    else:
        with editing(project, repair=True) as edit:
            old = edit.settings
            edit.take_policy(source)
        if edit.replaces_broken:
            note("host.yaml was broken, so its last good settings stood in for what the file omits.")
        print(f"applied {name}" if edit.is_changed or edit.replaces_broken else f"already applied: {name}")
        for what in _dropped(old, edit.settings):
            print(f"dropped {printable(what)}")
        warnings += current_policy(project).lint_warnings
    for role in sorted(TrustStore.read(project).roles_in_use() - set(edit.settings.role_names)):
        warnings.append(f"some callers have the role `{role}`, which is not in the new policy, so they get nothing")
    warn(warnings)
    return 0


def _dropped(old: Settings, new: Settings) -> Iterator[str]:
    """Each role, entry, path and host that the old policy has and the new one lacks."""
    yield from _dropped_from(old, new)
    for name, role in old.roles.items():
        if name not in new.roles:
            yield f"the role {name}"
        yield from (f"{what} of the role {name}" for what in _dropped_from(role, new.roles.get(name, Role())))


def _dropped_from(old: Settings | Role, new: Settings | Role) -> Iterator[str]:
    kept = set(map(_identity, new.permissions))
    for entry in old.permissions:
        if _identity(entry) not in kept:
            whose = f" for {', '.join(entry.callers)}" if entry.callers else ""
            yield f"the {'allow' if entry.allowed else 'deny'} entry `{entry.pattern}`{whose}"
    if isinstance(old, Role) and isinstance(new, Role):
        yield from (f"the variable `{name}`" for name in _variables(old) if name not in _variables(new))
    for field, label in _LISTS.items():
        before, after = (value if isinstance(value := getattr(each, field, ()), tuple) else () for each in (old, new))
        yield from (f"`{item}` from {label}" for item in before if item not in after)


def _variables(role: Role) -> list[str]:
    return [*dict(role.env or ()), *(role.pass_env or ()), *(each.name for each in role.credentials or ())]


def _identity(entry: Entry) -> object:
    """What makes two entries the same one, however their patterns are spelt."""
    pattern = parse_pattern(entry.pattern, deny=not entry.allowed)
    return pattern, entry.allowed, frozenset(entry.callers), frozenset(entry.when.items())


def _read_file(path: str) -> bytes:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {printable(path)}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{printable(path)} is over 16 MiB, too big for a policy.")
    return data


def _print_changes(before: Policy, after: Policy, *, as_json: bool) -> None:
    """Judge each distinct call in the audit log by both policies, with the files and callers as they are now."""
    calls: Counter[str] = Counter()
    truncated = hidden = 0
    entries = [entry for policy in (before, after) for entry in policy.settings.all_entries]
    with closing(LogReader(before.project)) as reader:
        for record in reader.read():
            if record["kind"] != "decision" or record.get("call_kind"):
                continue
            if record.get("truncated") and record["tool"] == SHELL_TOOL:
                truncated += 1
            elif record.get("masked") and any(_may_name_a_masked_value(entry, record) for entry in entries):
                hidden += 1
            else:
                calls[json.dumps([record.get(key) for key in ("caller", "tool", "args", "via", "masked")])] += 1
    known, rows = TrustStore.read(before.project), []
    for text, count in calls.items():
        who, tool, args, via, is_masked = json.loads(text)
        judged = json.loads(json.dumps(args).replace(MASK, _STAND_IN)) if is_masked else args
        call = Call(tool, judged, known.caller(who), via=via or "call")
        was, now = verdict_name(check(call, before)), verdict_name(check(call, after))
        if was != now:
            said = args.get("command") if tool == SHELL_TOOL else f"{tool} {json.dumps(args)}"
            row = {"before": was, "after": now, "calls": count, "caller": who, "name": call.caller.name}
            rows.append(row | {"who": call.caller.name or address.short(who), "call": said, "tool": tool, "args": args})
    empty = f"None of the {calls.total()} logged calls would be judged differently."
    print_listing(rows, ("before", "after", "calls", "who", "call"), as_json=as_json, empty=empty)
    if truncated:
        note(f"{truncated} logged calls are too long to be kept whole, and were not judged.")
    if hidden:
        note(f"{hidden} logged calls were not judged, since an entry may depend on a value that the log has masked.")
    note("Nothing was changed.")


def _may_name_a_masked_value(entry: Entry, record: Record) -> bool:
    """Whether an entry could tell this call's masked values from any others, by its words or by its `when`."""
    pattern = parse_pattern(entry.pattern, deny=not entry.allowed)
    if entry.when:
        return pattern.tool == record["tool"] or (pattern.is_command and record["tool"] == SHELL_TOOL)
    if record["tool"] != SHELL_TOOL or not pattern.is_command:
        return False
    words = list(pattern.words)
    names_one = mask_words(words) != words or (
        words[:2] == ["co", "browser"] and mask_typed(words[2:], lambda _: MASK) != words[2:]
    )
    return names_one and words[0] in str(record["args"].get("command"))
