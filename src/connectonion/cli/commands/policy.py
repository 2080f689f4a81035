"""`co allow`, `co deny` and `co check`: edit the whitelist, and ask it without running anything."""

import argparse
import json
import shlex
import shutil
import time

from connectonion import address
from connectonion.cli.common import Parser, duration, note
from connectonion.config.pattern import SHELL, NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry
from connectonion.core.calls import SHELL_TOOL, Call, Caller
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.text import printable
from connectonion.gate.check import check
from connectonion.gate.edit import cautions, put_entry
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Gate
from connectonion.state import store
from connectonion.trust.store import TrustStore

_LONGEST_TTL = 100 * 365 * 86400


def add_entry_arguments(parser: Parser) -> None:
    parser.add_argument("pattern", metavar="PATTERN", help="'Bash(git fetch)', 'kubectl get *' or a tool's name")
    parser.add_argument(
        "--for", dest="callers", metavar="CALLER", action="append", help="only this name or address; may be repeated"
    )
    parser.add_argument("--ttl", type=duration, help="how long the entry lasts: 30s, 10m, 1h, 7d")
    parser.add_argument("--reason", default="", help="a note to keep with the entry")


def write_entry(options: argparse.Namespace, *, allowed: bool, any_args: bool = False) -> int:
    pattern = _pattern(options.pattern)
    callers = tuple(dict.fromkeys(map(caller_reference, options.callers or ())))
    if options.ttl and options.ttl > _LONGEST_TTL:
        raise UsageError("--ttl is over a hundred years. Leave it out for an entry that lasts.")
    expires_at = round(time.time() + options.ttl, 3) if options.ttl else None
    entry = Entry(str(pattern), allowed, options.reason.strip(), any_args, callers=callers, expires_at=expires_at)
    project = store.require_project()
    known = TrustStore.read(project) if callers else None
    changed = put_entry(project, entry)
    scope = f" for {', '.join(callers)}" if callers else ""
    scope += time.strftime(" until %Y-%m-%d %H:%M:%S %Z", time.localtime(expires_at)) if expires_at else ""
    verb = "allowed" if allowed else "denied"
    print(printable(f"{verb if changed else f'already {verb}'}: {pattern}{scope}"))
    warnings = cautions(project, entry) if allowed else []
    if not pattern.is_command and pattern != SHELL and shutil.which(pattern.tool):
        warnings.append(f"`{pattern}` is a tool's name. For the program, the pattern is 'Bash({pattern} *)'")
    for name in callers:
        if known and not address.is_address(name) and not known.named(name):
            warnings.append(f"no caller is named `{name}` yet. `co trust list` shows the names")
    for warning in warnings:
        note(printable(f"warning: {warning}."))
    return 0


def caller_reference(text: str) -> str:
    """A name, or an address in its canonical form."""
    text = text.strip()
    if not text or "," in text:
        raise UsageError("--for takes one name or address. Repeat it for several.")
    return address.parse(text) if text.lower().startswith("0x") else text


def _pattern(text: str) -> Pattern:
    try:
        return parse_pattern(text)
    except NeverMatches as flaw:
        raise UsageError(printable(f"`{text}` can never match: {flaw}.")) from None


def allow_parser() -> Parser:
    parser = Parser(
        "co allow",
        "Add a pattern to .co/host.yaml. A running host applies it to the next call.",
        "co allow 'Bash(git fetch)'\nco allow 'kubectl get *' --for alice --ttl 1h\nco allow extract_data",
    )
    add_entry_arguments(parser)
    parser.add_argument("--any-args", action="store_true", help="lift the read-only guard of a shipped pattern")
    return parser


def run_allow(argv: list[str]) -> int:
    options = allow_parser().parse_args(argv)
    return write_entry(options, allowed=True, any_args=options.any_args)


def deny_parser() -> Parser:
    parser = Parser(
        "co deny",
        "Refuse a pattern in .co/host.yaml. It wins over every shipped or project entry that also matches.",
        "co deny 'Bash(ps *)'\nco deny 'co browser *' --for alice",
    )
    add_entry_arguments(parser)
    return parser


def run_deny(argv: list[str]) -> int:
    return write_entry(deny_parser().parse_args(argv), allowed=False)


def check_parser() -> Parser:
    parser = Parser(
        "co check",
        "Say whether this project's whitelist would allow a command, and by which entry. Exits 0 or 126.\n"
        "One word is a whole command line; several are exactly those arguments.",
        "co check 'git log | head'\nco check --for alice kubectl get pods\nco check --tool read path=README.md",
    )
    parser.add_argument("--for", dest="caller", metavar="CALLER", help="ask as this name or address (default: you)")
    parser.add_argument("--tool", metavar="NAME", help="check a tool; its arguments follow as key=value")
    parser.add_argument("--json", action="store_true", help="print the decision as a JSON object")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="options go before it")
    return parser


def run_check(argv: list[str]) -> int:
    options = check_parser().parse_args(argv)
    words = options.command[options.command[:1] == ["--"] :]
    if not words and not options.tool:
        raise UsageError("give a command to check. See: co check --help")
    args = _tool_arguments(words) if options.tool else {"command": words[0] if len(words) == 1 else shlex.join(words)}
    project = store.require_project()
    policy = Gate(project).policy()
    for warning in policy.warnings:
        note(f"warning: {warning}")
    verdict = check(Call(options.tool or SHELL_TOOL, args, _caller(project, options.caller)), policy)
    if isinstance(verdict, Refusal):
        decision = {"allowed": False, "entry": None, "reason": verdict.message, "error_kind": verdict.kind}
        said = verdict.message
    else:
        decision = {"allowed": True, "entry": verdict.entry, "reason": None, "error_kind": None}
        said = printable(f"allowed by {verdict.entry or 'default: the line runs nothing'}")
    print(json.dumps(decision) if options.json else said)
    return 0 if decision["allowed"] else BLOCKED


def _tool_arguments(words: list[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise UsageError(f"{word[:80]!r} is not key=value, which is how --tool takes arguments")
    return dict(word.split("=", 1) for word in words)


def _caller(project: str, typed: str | None) -> Caller:
    """Only the whitelist is asked: whether this caller would be let in at all is trust's question."""
    known = TrustStore.read(project)
    if typed is None:
        keys = address.load(store.user_dir())
        own = keys["address"] if keys else ""
        return Caller(own, "owner", known.callers[own].name if own in known.callers else None)
    reference = caller_reference(typed)
    found = reference if address.is_address(reference) else known.named(reference)
    if found is None:
        return Caller("", name=reference)
    member = known.callers.get(found)
    if member and member.role == "blocked":
        raise UserError(f"{printable(reference)} is blocked, and may run nothing. See: co trust list", BLOCKED)
    return Caller(found, "paid" if member and member.role == "paid" else "trusted", member.name if member else None)
