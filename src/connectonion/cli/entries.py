"""What `co allow`, `co deny` and `co check` share: patterns and callers as they are typed."""

import argparse
import shutil
import time

from connectonion import address, store
from connectonion.cli.common import Parser, duration, note
from connectonion.config.pattern import SHELL, NeverMatches, Pattern, parse_pattern
from connectonion.config.settings import Entry
from connectonion.display import printable
from connectonion.errors import UsageError
from connectonion.gate.amend import amend, cautions
from connectonion.trust import ledger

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
    known = ledger.read(project) if callers else None
    changed = amend(project, entry)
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
