"""`co allow`, `co deny`, `co check` and `co policy`: edit the whitelist, and ask it without running anything."""

import argparse
import glob
import json
import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

from connectonion import address
from connectonion.access.scope import Protected
from connectonion.audit.reader import LogReader
from connectonion.cli.commands.call import command_line, tool_arguments
from connectonion.cli.common import Parser, duration, note, print_listing
from connectonion.config.edit import POLICY_KEYS, Draft, editing, open_draft
from connectonion.config.load import MAX_BYTES, load_settings
from connectonion.config.parse import path_problem, role_name_problem
from connectonion.config.pattern import SHELL, NeverMatches, Pattern, ends_in_colon, parse_pattern
from connectonion.config.settings import Entry, Settings
from connectonion.core import store
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate.check import check
from connectonion.gate.edit import cautions, change_paths, put_entry, remove_entries
from connectonion.gate.permit import LinePermit, Refusal, ToolPermit
from connectonion.gate.policy import Policy, make_policy
from connectonion.gate.roles import resolve_role
from connectonion.gate.rules import SHIPPED, WRITING_TOOLS
from connectonion.state import running
from connectonion.trust.store import TrustStore

_LONGEST_TTL = 100 * 365 * 86400


def allow_parser() -> Parser:
    parser = Parser(
        "co allow",
        "Add patterns, or paths, to .co/host.yaml. A running host applies them to the next call.",
        "co allow 'Bash(git fetch)'\nco allow --sandbox 'ruff check *' 'make *' --for alice --ttl 1h\n"
        "co allow --role support --read /var/log/app\nco allow --remove 'Bash(git fetch)'",
    )
    _add_entry_arguments(parser)
    parser.add_argument("--any-args", action="store_true", help="lift the read-only guard of a shipped pattern")
    parser.add_argument("--sandbox", action="store_true", help="run it in the caller's sandbox, with any arguments")
    parser.add_argument("--tty", action="store_true", help="let it have a terminal")
    parser.add_argument("--read", action="store_true", help="the words are paths that callers may read")
    parser.add_argument("--write", action="store_true", help="the words are paths that callers may write")
    return parser


def deny_parser() -> Parser:
    parser = Parser(
        "co deny",
        "Refuse patterns in .co/host.yaml. They win over every entry that also matches, and `*` may stand anywhere.",
        "co deny 'Bash(ps *)'\nco deny 'git push * --force' --role coder\nco deny 'co browser *' --for alice",
    )
    _add_entry_arguments(parser)
    parser.set_defaults(any_args=False, sandbox=False, tty=False)
    return parser


def _add_entry_arguments(parser: Parser) -> None:
    parser.add_argument("words", metavar="PATTERN", nargs="+", help="'Bash(git fetch)', 'kubectl get *' or a tool")
    parser.add_argument(
        "--for", dest="callers", metavar="CALLER", action="append", help="only this name or address; may be repeated"
    )
    parser.add_argument("--role", metavar="ROLE", help="edit this role, and not the top of the file")
    parser.add_argument("--ttl", type=duration, help="how long the entry lasts: 30s, 10m, 1h, 7d")
    parser.add_argument("--reason", default="", help="a note to keep with the entry")
    parser.add_argument("--tool", action="store_true", help="a bare word is a tool's name, though a program has it too")
    parser.add_argument("--remove", action="store_true", help="take these out instead")


def run_allow(argv: list[str]) -> int:
    options = allow_parser().parse_intermixed_args(argv)
    return _edit_paths(options) if options.read or options.write else _edit_entries(options, allowed=True)


def run_deny(argv: list[str]) -> int:
    return _edit_entries(deny_parser().parse_intermixed_args(argv), allowed=False)


def _edit_entries(options: argparse.Namespace, *, allowed: bool) -> int:
    project, role = store.require_project(), options.role
    callers = tuple(dict.fromkeys(map(_caller_reference, options.callers or ())))
    fields = {"any_args": options.any_args, "sandbox": options.sandbox, "tty": options.tty}
    fields |= {"reason": options.reason.strip(), "callers": callers, "expires_at": expiry(options.ttl)}
    patterns = {word: read_pattern(word, deny=not allowed or options.remove) for word in options.words}
    entries = [Entry(_spelling(word, pattern, allowed), allowed, **fields) for word, pattern in patterns.items()]
    warnings = []
    with editing(project) as draft:
        _check_role(draft.settings, role, may_be_new=allowed and not options.remove)
        for new, pattern in zip(entries, patterns.values(), strict=True):
            if options.remove:
                remove_entries(draft, pattern, callers, role, allowed=allowed)
                continue
            if not pattern.is_command and pattern != SHELL:
                warnings += _check_tool_name(pattern, options, project, draft.settings, allowed=allowed)
            put_entry(draft, new, role)
    verb = "allowed" if allowed else "denied"
    if options.remove:
        verb = "removed"
    elif not draft.is_changed:
        verb = f"already {verb}"
    for new in entries:
        print(printable(f"{verb}: {describe_entry(new, role)}"))
    if not options.remove:
        policy, known = current_policy(project), TrustStore.read(project)
        warnings += (caution for new in entries for caution in cautions(policy, new, role))
        for name in callers:
            if not address.is_address(name) and not known.named(name):
                warnings.append(f"no caller is named `{name}` yet. `co trust list` shows the names")
    warn(warnings)
    return 0


def _edit_paths(options: argparse.Namespace) -> int:
    if options.callers or options.ttl or options.reason or options.any_args or options.sandbox or options.tty:
        raise UsageError("--read and --write take only paths, --role and --remove. For one caller, give it a role.")
    project, role = store.require_project(), options.role
    paths = [_scope_path(word, project) for word in options.words]
    keys = [key for key in ("read", "write") if getattr(options, key)]
    with editing(project) as draft:
        _check_role(draft.settings, role, may_be_new=not options.remove)
        for key in keys:
            change_paths(draft, key, paths, role, remove=options.remove)
    policy = current_policy(project)
    scope = policy.scope(Caller("", role or "trusted"))
    who = f"the role {role}" if role else "callers with no role"
    for key in keys:
        print(printable(f"{who} may now {key}: {', '.join(getattr(scope, key)) or 'nothing'}"))
    if options.read and not role:
        note("`read` is a bound: shipped entries and file tools now show those callers no other path.")
    elif options.read and not options.remove and not scope.reads_all_of(policy.project):
        note(f"It does not read the project. To add that: co allow --read . --role {role}")
    warn(policy.scope_warnings(role))
    if not options.remove:
        missing = (path for path in paths if not os.path.exists(os.path.join(project, os.path.expanduser(path))))
        warn(f"`{path}` does not exist yet" for path in missing)
    return 0


def _scope_path(word: str, project: str) -> str:
    """A typed path as host.yaml spells it, where a relative one starts at the project and not at the shell's folder."""
    if not word.strip():
        raise UsageError("a path cannot be empty.")
    if problem := path_problem(word):
        raise UsageError(printable(f"{problem}."))
    return word if word.startswith(("/", "~")) else os.path.relpath(word, project)


def read_pattern(text: str, *, deny: bool = False) -> Pattern:
    try:
        return parse_pattern(text, deny=deny)
    except NeverMatches as flaw:
        raise UsageError(printable(f"`{text}` can never match: {flaw}.")) from None


def _spelling(typed: str, pattern: Pattern, allowed: bool) -> str:
    """A pattern as it goes into host.yaml. A deny entry keeps a typed `:*`, which refuses more than ` *`."""
    keeps_colon = not allowed and ends_in_colon(typed) and pattern.more
    return f"{str(pattern).removesuffix(' *)')}:*)" if keeps_colon else str(pattern)


def expiry(ttl: float | None) -> float | None:
    """When an entry with this `--ttl` ends, in seconds since the epoch."""
    if ttl and ttl > _LONGEST_TTL:
        raise UsageError("--ttl is over a hundred years. Leave it out for an entry that lasts.")
    return round(time.time() + ttl, 3) if ttl else None


def describe_entry(entry: Entry, role: str | None = None) -> str:
    parts = [entry.pattern]
    if entry.sandbox:
        parts.append("in the sandbox")
    if role:
        parts.append(f"for the role {role}")
    if entry.callers:
        parts.append(f"for {', '.join(entry.callers)}")
    if entry.expires_at:
        parts.append(time.strftime("until %Y-%m-%d %H:%M:%S %Z", time.localtime(entry.expires_at)))
    return " ".join(parts)


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        note(printable(f"warning: {warning.removesuffix('.')}."))


def _check_role(settings: Settings, role: str | None, *, may_be_new: bool = False) -> None:
    if role is None or role in settings.role_names:
        return
    if problem := role_name_problem(role):
        raise UsageError(f"{printable(problem)}.")
    if not may_be_new:
        raise UsageError(f"there is no role `{role}`. There are: {', '.join(settings.role_names)}.")
    note(f"`{role}` is a new role. Give it to a caller with: co trust invite --role {role}")


def _check_tool_name(
    pattern: Pattern, options: argparse.Namespace, project: str, settings: Settings, *, allowed: bool
) -> list[str]:
    """Check a bare word, which names a tool. Raises if something else must be meant, and returns warnings."""
    name, host = pattern.tool.strip("*"), running_host(project)
    tools = host.tools if host else None  # None if no host runs to say which there are
    if options.sandbox or options.tty:
        raise UsageError(f"`{name}` is a tool's name, and only commands take --sandbox or --tty: 'Bash({name} *)'")
    if options.tool or name in (tools or ()) or _defines_function(project, name):
        return []
    is_program, role = shutil.which(name), resolve_role(settings, options.role)
    if name in WRITING_TOOLS and allowed and not (role and role.write):
        raise UsageError(f"the tool `{name}` comes with a `write` scope, and needs no entry: co allow --write PATH")
    if pattern in SHIPPED:
        return [f"`{name}` is a tool's name. For the program, the pattern is 'Bash({name} *)'"] if is_program else []
    if is_program:
        raise UsageError(
            f"a bare word names a tool, and this project has none named `{name}`. "
            f"For the program, write 'Bash({name} *)' or 'Bash({name})'. For a tool still to come, add --tool."
        )
    # Only a warning, since an entry is often written before its tool is.
    if "*" in pattern.tool or (tools is None and not allowed):
        return []
    where = "the project's Python files have" if tools is None else "the running host has"
    return [f"{where} no tool named `{name}`, so the entry does nothing yet. For a program, write 'Bash({name} *)'"]


def _defines_function(project: str, name: str) -> bool:
    """Whether a Python file near the project's top may define this tool, for when no host runs to say."""
    for path in (*glob.glob("*.py", root_dir=project), *glob.glob("*/*.py", root_dir=project)):
        with suppress(OSError), open(os.path.join(project, path), errors="replace") as file:
            if re.search(rf"\bdef {re.escape(name)}\(", file.read()):
                return True
    return False


def current_policy(project: str, settings: Settings | None = None) -> Policy:
    """A project's policy. If its host runs, the policy has that host's own tools and protects that host's code."""
    host = running_host(project)
    tools, code = (host.tools or (), host.code) if host else ((), ())
    return make_policy(project, settings or load_settings(project), tools, list(starmap(Protected, code)))


def running_host(project: str) -> running.RunningHost | None:
    keys = address.load(os.path.join(project, ".co"))
    return running.find(keys["address"]) if keys else None


def _caller_reference(text: str) -> str:
    """A name, or an address in its canonical form."""
    text = text.strip()
    if not text or "," in text:
        raise UsageError("--for takes one name or address. Repeat it for several.")
    return address.parse(text) if text.lower().startswith("0x") else text


def check_parser() -> Parser:
    parser = Parser(
        "co check",
        "Say whether this project's whitelist would allow a command, and by which entry. Exits 0 or 126.\n"
        "One word is a whole command line; several are exactly those arguments.",
        "co check 'git log | head'\nco check --for alice kubectl get pods\nco check --role operator ss -ltn\n"
        "co check --tool read path=README.md",
    )
    parser.add_argument("--for", dest="caller", metavar="CALLER", help="ask as this name or address (default: you)")
    parser.add_argument("--role", metavar="ROLE", help="ask as a caller with this role")
    parser.add_argument("--tool", metavar="NAME", help="check a tool; its arguments follow as key=value")
    parser.add_argument("--json", action="store_true", help="print the decision as a JSON object")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="options go before it")
    return parser


def run_check(argv: list[str]) -> int:
    options = check_parser().parse_args(argv)
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words and not options.tool:
        raise UsageError("give a command to check. See: co check --help")
    args = _arguments_for(options.tool, words) if options.tool else {"command": command_line(words)}
    project = store.require_project()
    policy = current_policy(project)
    _check_role(policy.settings, options.role)
    warn(policy.warnings)
    verdict = check(
        Call(options.tool or SHELL_TOOL, args, _caller_to_check(project, options.caller, options.role)), policy
    )
    decision: dict[str, Any]
    if isinstance(verdict, Refusal):
        decision = {"allowed": False, "entry": None, "reason": verdict.message, "error_kind": verdict.kind}
        said = verdict.message
    else:
        decision = {"allowed": True, "entry": verdict.entry, "reason": None, "error_kind": None}
        where = ", in the sandbox" if _verdict_name(verdict) == "sandboxed" else ""
        said = printable(f"allowed by {verdict.entry or 'default: the line runs nothing'}{where}")
    print(json.dumps(decision) if options.json else said)
    return 0 if decision["allowed"] else BLOCKED


def _arguments_for(tool: str, words: list[str]) -> dict[str, object]:
    """What `co call --tool` would bring to the gate. Only a running host knows which of its own tools take text."""
    from connectonion.tools.builtin import BUILT_IN

    values, typed = tool_arguments(words)
    return BUILT_IN[tool].with_text(values, typed) if tool in BUILT_IN else values


def _caller_to_check(project: str, typed: str | None, role: str | None) -> Caller:
    """The caller that `co check` asks as. Only a block or an expiry is checked, and not whether trust lets it in."""
    known = TrustStore.read(project)
    if typed is None:
        keys = None if role else address.load(store.user_dir())
        own = keys["address"] if keys else ""
        return Caller(own, role or "owner", known.name_of(own))
    reference = _caller_reference(typed)
    found = reference if address.is_address(reference) else known.named(reference)
    caller = known.caller(found) if found else Caller("", name=reference)
    if caller.role == "blocked" or (caller.expires and caller.expires <= time.time()):
        state = "is blocked" if caller.role == "blocked" else "has expired"
        raise UserError(f"{printable(reference)} {state}, and may run nothing. See: co trust list", BLOCKED)
    return replace(caller, role=role or caller.role)


def _verdict_name(verdict: ToolPermit | LinePermit | Refusal) -> str:
    """`refused`, `sandboxed` or `allowed`."""
    if isinstance(verdict, Refusal):
        return "refused"
    launches = verdict.launches if isinstance(verdict, LinePermit) else ()
    confinements = {launch.confinement for launch in launches if launch.kind == "program"}
    return "sandboxed" if confinements == {"sandbox"} else "allowed"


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
    source = Draft(_read_file(options.file), name)
    if not set(source.keys) & set(POLICY_KEYS):
        raise UserError(f"{name} sets none of {', '.join(POLICY_KEYS)}. Nothing was changed.")
    warnings = list(source.settings.warnings)
    if ignored := [key for key in source.keys if key not in (*POLICY_KEYS, "version")]:
        warnings.append(f"{name}: only policy is applied, so these are left as they are: {', '.join(ignored)}")
    if options.dry_run:
        draft = open_draft(project, repair=True)
        before = current_policy(project, draft.settings)
        draft.take_policy(source)
        draft.render()  # raises if applying the file would
        _print_changes(before, current_policy(project, draft.settings), as_json=options.json)
    else:
        with editing(project, repair=True) as draft:
            draft.take_policy(source)
        if draft.replaces_broken:
            note("host.yaml was broken, so its last good settings stood in for what the file omits.")
        print(f"applied {name}" if draft.is_changed or draft.replaces_broken else f"already applied: {name}")
        warnings += current_policy(project).lint_warnings
    for role in sorted(TrustStore.read(project).roles_in_use() - set(draft.settings.role_names)):
        warnings.append(f"some callers have the role `{role}`, which is not in the new policy, so they get nothing")
    warn(warnings)
    return 0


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
    truncated = 0
    with closing(LogReader(before.project)) as reader:
        for record in reader.read():
            if record["kind"] != "decision" or record.get("call_kind"):
                continue
            if record.get("truncated") and record["tool"] == SHELL_TOOL:
                truncated += 1
            else:
                calls[json.dumps([record.get(key) for key in ("caller", "tool", "args", "via")])] += 1
    known, rows = TrustStore.read(before.project), []
    for text, count in calls.items():
        who, tool, args, via = json.loads(text)
        call = Call(tool, args, known.caller(who), via=via or "call")
        was, now = _verdict_name(check(call, before)), _verdict_name(check(call, after))
        if was != now:
            said = args.get("command") if tool == SHELL_TOOL else f"{tool} {json.dumps(args)}"
            row = {"before": was, "after": now, "calls": count, "caller": who, "name": call.caller.name}
            rows.append(row | {"who": call.caller.name or address.short(who), "call": said, "tool": tool, "args": args})
    empty = f"None of the {calls.total()} logged calls would be judged differently."
    print_listing(rows, ("before", "after", "calls", "who", "call"), as_json=as_json, empty=empty)
    if truncated:
        note(f"{truncated} logged calls are too long to be kept whole, and were not judged.")
    note("Nothing was changed.")
