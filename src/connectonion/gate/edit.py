"""What `co allow` and `co deny` do to the entries that a pattern already has."""

import os
from dataclasses import replace

from connectonion.config.edit import editing
from connectonion.config.load import load_settings
from connectonion.config.pattern import SHELL, Pattern, parse_pattern
from connectonion.config.settings import Entry, Settings
from connectonion.core.errors import UserError
from connectonion.gate.lint import hazard
from connectonion.gate.rules import SHIPPED, Whitelist, to_rule
from connectonion.gate.secrets import Secrets


def put_entry(project: str, entry: Entry) -> bool:
    """Put an entry in host.yaml, in place of one with the same reach. False if it is there already."""
    pattern = parse_pattern(entry.pattern)
    with editing(project) as draft:
        draft.set_entries(pattern, _merged(pattern, entry, draft.entries(pattern), draft.settings))
    return draft.is_changed


def cautions(project: str, entry: Entry) -> list[str]:
    """Where an allow entry gives more, or less, than it seems to."""
    rule = to_rule(entry)
    pattern = rule.pattern
    found = []
    if rule.guarded and pattern.is_command:
        found.append(f"`{pattern}` keeps its guard, and covers read-only uses. --any-args lifts that")
    elif reason := hazard(pattern):
        found.append(f"`{pattern}` {reason}")
    elif entry.any_args and pattern.more:
        found.append(f"`{pattern}` has no guard now, so callers can point it at secrets")
    settings = load_settings(project)
    secrets = Secrets(project, os.path.expanduser("~"), settings.secrets)
    if named := [word for word in pattern.words[1:] if secrets.covers(word, project)]:
        found.append(f"`{named[0]}` is a secret, and callers get whatever this command prints of it")
    rules = Whitelist(settings.permissions, defaults=False)
    for other in [*rules.for_argv(pattern.words), *rules.for_tool(pattern.tool)]:
        binds = pattern.is_command or (pattern != SHELL and other.pattern == pattern)
        if binds and not other.entry.allowed and other.entry.expires_at is None:
            found.append(f"`{other.entry.pattern}` is denied on line {other.entry.line}, and wins where both match")
    return found


def _merged(pattern: Pattern, new: Entry, old: list[Entry], settings: Settings) -> list[Entry]:
    is_partial = bool(new.callers) or new.expires_at is not None
    if new.allowed and is_partial:
        _refuse_if_denied(new, old)
        if settings.defaults and pattern in SHIPPED and not any(entry.allowed for entry in old):
            # An entry overrides the shipped one, and `co allow` must take nothing away from the others.
            return [Entry(new.pattern), *_with(new, old)]
    return _with(new, old)


def _with(new: Entry, old: list[Entry]) -> list[Entry]:
    merged = list(old)
    for index, entry in enumerate(old):
        if _replaces(new, entry):
            merged[index] = replace(new, reason=new.reason or entry.reason)
            return [entry for at, entry in enumerate(merged) if at <= index or not _replaces(new, entry)]
    return [*old, new]


def _replaces(new: Entry, old: Entry) -> bool:
    if set(new.callers) != set(old.callers) or old.when:
        return False
    # When a passing widening or refusal expires, what stood before it must still stand.
    return new.expires_at is None or (old.allowed, old.any_args) == (new.allowed, new.any_args)


def _refuse_if_denied(new: Entry, old: list[Entry]) -> None:
    for entry in old:
        is_lasting = not entry.allowed and not entry.when and entry.expires_at is None
        if is_lasting and not _replaces(new, entry) and (not entry.callers or entry.callers == new.callers):
            raise UserError(
                f"`{entry.pattern}` is denied on line {entry.line} of host.yaml, and a denial wins. "
                "Remove that entry first. Nothing was changed."
            )
