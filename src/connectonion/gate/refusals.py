"""Refusals that teach: the part refused, the reason, and a line that the owner can paste."""

from collections.abc import Sequence
from itertools import takewhile

from connectonion.config.pattern import SHELL, Pattern
from connectonion.core.calls import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate import own_cli
from connectonion.gate.permit import Refusal
from connectonion.gate.rules import GUARDED, Rule
from connectonion.shell.quote import join, quote
from connectonion.shell.tree import Command

PREFIX = "blocked: command not in the permission whitelist. "
_LONGEST = 300
_MOST_PARTS = 8


def blocked(reason: str, *advice: str, approvable: bool = False) -> Refusal:
    return Refusal("\n".join([PREFIX + printable(reason), *advice]), approvable=approvable)


def unsupported(reason: str) -> Refusal:
    return blocked(reason, "No entry permits that, but the host's owner can put the line in a script and allow it.")


def over_limit(reason: str) -> Refusal:
    return Refusal(f"over a limit: {reason}.", "limit")


def failed(reason: str) -> Refusal:
    return Refusal(printable(reason), "failed")


def combined(parts: Sequence[Refusal]) -> Refusal:
    """Every refused part of a line at once, so that one round of `co allow`, or one approval, is enough."""
    parts = sorted(dict.fromkeys(parts), key=lambda part: part.approvable)
    reasons = [part.message.removeprefix(PREFIX) for part in parts[:_MOST_PARTS]]
    if len(parts) > _MOST_PARTS:
        reasons.append(f"{len(parts) - _MOST_PARTS} more parts are refused too.")
    return Refusal(PREFIX + "\n".join(reasons), approvable=parts[0].approvable)


def shown(argv: Sequence[str]) -> str:
    text = join(word[:_LONGEST] for word in argv[:_LONGEST])
    return f"`{text}`" if len(text) <= _LONGEST else f"`{text[:_LONGEST]}...`"


def unlisted(argv: tuple[str, ...], reason: str = "matches no entry") -> Refusal:
    return blocked(f"{shown(argv)} {reason}.", _permit_with(_narrowest(argv)), approvable=True)


def unlisted_tool(name: str, reason: str) -> Refusal:
    advice = [_permit_with(Pattern(name))] if name.replace("-", "_").isidentifier() and len(name) <= _LONGEST else []
    if own_cli.is_browser_tool(name):
        advice.insert(0, f"Drive the browser through its command instead, as in: co browser {name} ...")
    return blocked(f"The tool {shown([name])} {reason}.", *advice, approvable=True)


def locked(step: tuple[str, ...]) -> Refusal:
    verb = own_cli.browser_verb(step)
    reason = f"{shown(verb)} is closed to remote callers unless an entry spells it out."
    return blocked(reason, _permit_with(Pattern(SHELL_TOOL, verb, more=True)), approvable=True)


def unsafe(argv: tuple[str, ...], rule: Rule, reason: str) -> Refusal:
    narrowest = _narrowest(argv)
    advice = [_permit_with(narrowest)]
    if rule.pattern.more and narrowest != rule.pattern:
        advice.append(f"or, for any arguments at all: {_allow_line(rule.pattern)}")
    scope = f"`{rule.pattern}` covers only read-only uses"
    return blocked(f"{shown(argv)}: {reason.rstrip('.')}. {scope}.", *advice, approvable=True)


def secret(argv: tuple[str, ...], reason: str) -> Refusal:
    caution = "That would hand the secret to every caller, and with a key, all that the key opens."
    return blocked(f"{shown(argv)}: {reason.rstrip('.')}.", _permit_with(_narrowest(argv)), caution)


def denied(tool: str, argv: tuple[str, ...] | None, rule: Rule) -> Refusal:
    part = shown(argv) if argv is not None else "Every command" if tool == SHELL_TOOL else f"The tool `{tool}`"
    entry = rule.entry
    why = f" ({entry.reason[:_LONGEST]})" if entry.reason else ""
    reason = f"{part} is switched off by `{entry.pattern}`{why}, on line {entry.line} of host.yaml."
    if rule.pattern == SHELL or entry.when or entry.callers:
        # `co allow` would hand over far more than this one entry takes away.
        return blocked(reason, "The host's owner can permit it by removing that entry.")
    return blocked(reason, f"The host's owner can permit it with: co allow {quote(str(rule.pattern))}")


def unexpanded(command: Command, refusal: Refusal) -> Refusal:
    """The same refusal, told without what the command's globs and variables became."""
    typed = tuple(map(str, takewhile(lambda word: isinstance(word, str), command.words)))
    advice = [_permit_with(_narrowest(typed)._replace(more=True))] if typed and refusal.approvable else []
    reason = f"{shown([*typed, '...'])} is not permitted with what its globs and variables expand to."
    return blocked(reason, *advice, approvable=refusal.approvable)


def _narrowest(argv: tuple[str, ...]) -> Pattern:
    """Exactly these words, or as many of them as fit on a line."""
    length = 0
    for count, word in enumerate(argv):
        length += len(word) + 1
        if length > _LONGEST:
            return Pattern(SHELL_TOOL, argv[:count] or (word[:_LONGEST],), more=True)
    return Pattern(SHELL_TOOL, argv)


def _permit_with(pattern: Pattern) -> str:
    return f"The host's owner can permit it with: {_allow_line(pattern)}"


def _allow_line(pattern: Pattern) -> str:
    option = "--any-args " if pattern in GUARDED else ""
    return f"co allow {option}{quote(str(pattern))}"
