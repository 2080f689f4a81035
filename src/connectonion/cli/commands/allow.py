"""`co allow` and `co deny`: edit the entries and paths in host.yaml."""

import argparse
import glob
import os
import re
import shlex
import shutil
import time
from contextlib import suppress

from connectonion import address
from connectonion.access.globs import in_real_folder
from connectonion.cli.common import Parser, duration, note, warn
from connectonion.cli.project import caller_reference, check_role, current_policy
from connectonion.config.edit import editing
from connectonion.config.parse import path_problem, port_problem
from connectonion.config.pattern import SHELL, NeverMatches, Pattern, ends_in_colon, parse_pattern
from connectonion.config.settings import Entry, Settings
from connectonion.core import store
from connectonion.core.calls import Caller
from connectonion.core.errors import UsageError
from connectonion.core.text import printable
from connectonion.gate.cautions import cautions
from connectonion.gate.edit import change_paths, put_entry, remove_entries
from connectonion.gate.roles import resolve_role
from connectonion.gate.rules import SHIPPED, WRITING_TOOLS
from connectonion.state import running
from connectonion.trust.store import TrustStore

_LONGEST_TTL = 100 * 365 * 86400


def allow_parser() -> Parser:
    parser = Parser(
        "co allow",
        "Add patterns, paths or ports to .co/host.yaml. A running host applies them to the next call.",
        "co allow 'Bash(git fetch)'\nco allow --sandbox 'ruff check *' 'make *' --for alice --ttl 1h\n"
        "co allow --role support --read /var/log/app\nco allow --remove 'Bash(git fetch)'",
    )
    _add_entry_arguments(parser)
    parser.add_argument("--any-args", action="store_true", help="lift the read-only guard of a shipped pattern")
    parser.add_argument("--sandbox", action="store_true", help="run it in the caller's sandbox, with any arguments")
    parser.add_argument("--tty", action="store_true", help="let it have a terminal")
    parser.add_argument("--read", action="store_true", help="the words are paths that callers may read")
    parser.add_argument("--write", action="store_true", help="the words are paths that callers may write")
    parser.add_argument("--public", action="store_true", help="the words are paths or globs that are no secrets")
    parser.add_argument("--forward", action="store_true", help="the words are what callers may reach: PORT, HOST:PORT")
    parser.add_argument("--listen", action="store_true", help="the words are ports for callers' `co forward -R`")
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
    if options.forward or options.listen:
        return _edit_ports(options)
    if options.public:
        return _edit_public(options)
    return _edit_paths(options) if options.read or options.write else _edit_entries(options, allowed=True)


def run_deny(argv: list[str]) -> int:
    return _edit_entries(deny_parser().parse_intermixed_args(argv), allowed=False)


def _edit_entries(options: argparse.Namespace, *, allowed: bool) -> int:
    project, role = store.require_project(), options.role
    callers = tuple(dict.fromkeys(map(caller_reference, options.callers or ())))
    fields = {"any_args": options.any_args, "sandbox": options.sandbox, "tty": options.tty}
    fields |= {"reason": options.reason.strip(), "callers": callers, "expires_at": expiry(options.ttl)}
    patterns = {word: read_pattern(word, deny=not allowed or options.remove) for word in options.words}
    entries = [Entry(_spelling(word, pattern, allowed), allowed, **fields) for word, pattern in patterns.items()]
    warnings = []
    with editing(project) as edit:
        check_role(edit.settings, role, may_be_new=allowed and not options.remove)
        for new, pattern in zip(entries, patterns.values(), strict=True):
            if options.remove:
                remove_entries(edit, pattern, callers, role, allowed=allowed)
                continue
            if not pattern.is_command and pattern != SHELL:
                warnings += _check_tool_name(pattern, options, project, edit.settings, allowed=allowed)
            put_entry(edit, new, role)
    verb = "allowed" if allowed else "denied"
    if options.remove:
        verb = "removed"
    elif not edit.is_changed:
        verb = f"already {verb}"
    for new in entries:
        print(printable(f"{verb}: {describe_entry(new, role)}"))
    if options.remove == allowed and edit.is_changed and running.serving(project):
        note("Running commands and terminals that this no longer allows are ended.")
    if not options.remove:
        policy, known = current_policy(project), TrustStore.read(project)
        warnings += (caution for new in entries for caution in cautions(policy, new, role))
        for name in callers:
            if not address.is_address(name) and not known.named(name):
                warnings.append(f"no caller is named `{name}` yet. `co trust list` shows the names")
    warn(warnings)
    return 0


def _has_entry_options(options: argparse.Namespace) -> bool:
    return any((options.callers, options.ttl, options.reason, options.any_args, options.sandbox, options.tty))


def _edit_public(options: argparse.Namespace) -> int:
    if _has_entry_options(options) or options.role or options.read or options.write:
        raise UsageError("--public takes only paths and --remove. A file is a secret to every caller, or to none.")
    project = store.require_project()
    # A glob with no slash names a file in any folder, wherever it is typed.
    paths = [word if re.fullmatch(r"[^/]*[*?][^/]*", word) else _from_project(word, project) for word in options.words]
    rules = current_policy(project).secrets.finder.rules
    for path in () if options.remove else paths:
        real = in_real_folder(os.path.normpath(os.path.join(rules.project, os.path.expanduser(path))))
        if real not in rules.public_settings and rules.is_beyond_public(real):
            why = "`secrets:` in host.yaml lists it, and outranks `public:`. Take it out there"
            if not rules.listed.covers(real):
                why = "it holds a host's or a user's own keys and records"
            raise UsageError(printable(f"`{path}` cannot be made public: {why}."))
    with editing(project) as edit:
        change_paths(edit, "public", paths, None, remove=options.remove)
    print(printable(f"public: {', '.join(edit.settings.public) or 'nothing'}"))
    return 0


def _edit_paths(options: argparse.Namespace) -> int:
    if _has_entry_options(options):
        raise UsageError("--read and --write take only paths, --role and --remove. For one caller, give it a role.")
    project, role = store.require_project(), options.role
    paths = [_scope_path(word, project) for word in options.words]
    keys = [key for key in ("read", "write") if getattr(options, key)]
    for path in () if options.remove else paths:
        if current_policy(project).secrets.covers(os.path.expanduser(path), project):
            raise UsageError(
                printable(f"`{path}` is a secret, which no scope opens. If it holds none, first run: ")
                + printable(f"co allow --public {shlex.quote(path)}")
            )
    with editing(project) as edit:
        check_role(edit.settings, role, may_be_new=not options.remove)
        for key in keys:
            change_paths(edit, key, paths, role, remove=options.remove)
    policy = current_policy(project)
    scope = policy.scope(Caller("", role or "trusted"))
    who = f"the role {role}" if role else "callers with no role"
    for key in keys:
        print(printable(f"{who} may now {key}: {', '.join(getattr(scope, key)) or 'nothing'}"))
    if options.read and role and not options.remove and not scope.reads_all_of(policy.project):
        note(f"It does not read the project. To add that: co allow --read . --role {role}")
    warn(policy.scope_warnings(role))
    if not options.remove:
        missing = (path for path in paths if not os.path.exists(os.path.join(project, os.path.expanduser(path))))
        warn(f"`{path}` does not exist yet" for path in missing)
    return 0


def _edit_ports(options: argparse.Namespace) -> int:
    if _has_entry_options(options) or options.read or options.write or options.public:
        raise UsageError("--forward and --listen take only ports, --role and --remove. For one caller, give it a role.")
    project, role = store.require_project(), options.role
    keys = {key: verb for key, verb in (("forward", "reach"), ("listen", "listen on")) if getattr(options, key)}
    if problem := next(filter(None, (port_problem(word, key) for key in keys for word in options.words)), None):
        raise UsageError(printable(f"{problem}."))
    with editing(project) as edit:
        check_role(edit.settings, role, may_be_new=not options.remove)
        for key in keys:
            change_paths(edit, key, [word.lower() for word in options.words], role, remove=options.remove)
    who = f"the role {role}" if role else "callers with no role"
    for key, verb in keys.items():
        print(f"{who} may now {verb}: {', '.join(getattr(resolve_role(edit.settings, role), key)) or 'nothing'}")
    if options.remove and running.serving(project):
        note("Open forwards that this no longer allows are ended.")
    return 0


def _scope_path(word: str, project: str) -> str:
    """A typed path as host.yaml spells it, where a relative one starts at the project and not at the shell's folder."""
    if problem := path_problem(word):
        raise UsageError(printable(f"{problem}."))
    return _from_project(word, project)


def _from_project(word: str, project: str) -> str:
    if not word.strip():
        raise UsageError("a path cannot be empty.")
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


def _check_tool_name(
    pattern: Pattern, options: argparse.Namespace, project: str, settings: Settings, *, allowed: bool
) -> list[str]:
    """Check a bare word, which names a tool. Raises if something else must be meant, and returns warnings."""
    name, host = pattern.tool.strip("*"), running.serving(project)
    tools = host.tools if host else None  # None if no host runs to say which there are
    if options.sandbox or options.tty:
        raise UsageError(f"`{name}` is a tool's name, and only commands take --sandbox or --tty: 'Bash({name} *)'")
    if options.tool or name in (tools or ()) or _defines_function(project, name):
        return []
    is_program, role = shutil.which(name), resolve_role(settings, options.role)
    if not allowed and (is_program or Pattern(name.lower()) in SHIPPED):
        return []  # a deny entry refuses both the tool and the program
    if name in WRITING_TOOLS and not (role and role.write):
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
    fix = f"For a program, write 'Bash({name} *)'" if allowed else "No program has that name either"
    return [f"{where} no tool named `{name}`, so the entry does nothing yet. {fix}"]


def _defines_function(project: str, name: str) -> bool:
    """Whether a Python file near the project's top may define this tool, for when no host runs to say."""
    for path in (*glob.glob("*.py", root_dir=project), *glob.glob("*/*.py", root_dir=project)):
        with suppress(OSError), open(os.path.join(project, path), errors="replace") as file:
            if re.search(rf"\bdef {re.escape(name)}\(", file.read()):
                return True
    return False
