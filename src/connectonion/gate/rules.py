"""Entries as rules: which of them match a call, and which of those decides."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from connectonion.config.pattern import SHELL, NeverMatches, Pattern, parse_command, parse_pattern
from connectonion.config.settings import Entry
from connectonion.core.calls import SHELL_TOOL, Call, Caller
from connectonion.gate import own_cli
from connectonion.gate.guards.shipped import GUARDED_PATTERNS, SHIPPED_PATTERNS, SHIPPED_TOOLS, plain_form

_UPSTREAM_TOOLS = ("get_file_info", "task", "load_guide", "task_output", "enter_plan_mode")
_ANY_COMMAND = Pattern(SHELL_TOOL, more=True)

SHIPPED = (*map(Pattern, SHIPPED_TOOLS), *map(parse_command, SHIPPED_PATTERNS))
GUARDED = frozenset([*SHIPPED, *map(parse_command, GUARDED_PATTERNS), *map(Pattern, _UPSTREAM_TOOLS)])


@dataclass(frozen=True, slots=True)
class Rule:
    """An entry with its pattern parsed."""

    pattern: Pattern
    entry: Entry
    guarded: bool  # shipped, or a repeat of what is shipped here or upstream: held to its read-only uses

    @property
    def precedence(self) -> tuple[int, ...]:
        """Of the rules that match a call, the greatest decides.

        A deny entry beats any allow entry, and the owner's own entry beats a guarded one. Then the longer pattern
        wins, and an exact one beats a wildcard. Only a grant, which is no rule, outranks a deny entry.
        """
        entry, pattern = self.entry, self.pattern
        return (not entry.allowed, not self.guarded, len(pattern.words), not pattern.more, not entry.sandbox)

    def binds(self, caller: Caller) -> bool:
        """Whether it is in force for this caller."""
        entry = self.entry
        if entry.expires_at is not None and time.time() >= entry.expires_at:
            return False
        if not entry.callers:
            return True
        return caller.address in entry.callers or (caller.name in entry.callers and caller.name[:2] != "0x")

    def covers(self, call: Call, argv: Sequence[str] | None = None) -> bool:
        """Whether it is in force for this call, whose words or tool are known to match."""
        entry = self.entry
        if not self.binds(call.caller) or (entry.input_only and call.via != "input"):
            return False
        if not entry.when:
            return True
        args = call.args if argv is None else {**call.args, "command": " ".join(argv)}
        return all(self._fits(args, name, glob) for name, glob in entry.when.items())

    def why_withheld(self, caller: Caller, argv: tuple[str, ...] = ()) -> str | None:
        """Why a guarded rule gives this caller less than its pattern says, or None."""
        if not self.guarded or not self.entry.allowed:
            return None
        if argv[:1] == ("co",) and not own_cli.runs_in_host(argv):
            return "is beyond `co *`, which covers status, --version, --help and browser"
        # A copy of a shipped pattern does not count as the owner's, because upstream's `co init` writes those.
        if caller.role == "paid" and not self.entry.callers and not own_cli.is_status(argv):
            return "is not among the entries that the owner wrote, which are all that payment buys"
        return None

    def _fits(self, args: Mapping[str, object], name: str, glob: str) -> bool:
        """`docs/../key` must not pass for `docs/*`, nor `./key` slip past a refusal of `key`."""
        value = str(args.get(name, ""))
        if not self.entry.allowed:
            return fnmatchcase(value, glob) or fnmatchcase(os.path.normpath(value), glob)
        climbs = ".." in value.split("/")
        return fnmatchcase(value, glob) and (not climbs or fnmatchcase(os.path.normpath(value), glob))


def deciding(rules: Iterable[Rule], caller: Caller, argv: tuple[str, ...] = ()) -> Rule | None:
    """The rule that decides a call, of those that cover it. None means that the call is unlisted."""
    usable = (rule for rule in rules if not rule.why_withheld(caller, argv))
    return max(usable, key=lambda rule: rule.precedence, default=None)


class _Node:
    __slots__ = ("exact", "next", "with_more")

    def __init__(self) -> None:
        self.next: dict[str, _Node] = {}
        self.exact: list[Rule] = []
        self.with_more: list[Rule] = []


class Whitelist:
    """The owner's entries over the shipped ones, indexed by their words so that a long list costs no more."""

    def __init__(self, entries: Iterable[Entry], *, defaults: bool) -> None:
        self.rules = [to_rule(entry) for entry in entries]
        if defaults:
            replaced = {rule.pattern for rule in self.rules if rule.entry.allowed}
            self.rules += [Rule(pattern, Entry(str(pattern)), True) for pattern in SHIPPED if pattern not in replaced]
        self._tools: dict[str, list[Rule]] = {}
        self._root = _Node()
        for rule in self.rules:
            if not rule.pattern.is_command:
                self._tools.setdefault(rule.pattern.tool, []).append(rule)
                continue
            node = self._root
            for word in rule.pattern.words:
                node = node.next.setdefault(word, _Node())
            (node.with_more if rule.pattern.more else node.exact).append(rule)

    def for_tool(self, name: str) -> Sequence[Rule]:
        return self._tools.get(name, ())

    def for_argv(self, argv: Sequence[str]) -> list[Rule]:
        """The rules whose words match, whoever they are for."""
        found = self._matching(argv)
        if plain := plain_form(argv):  # `git -C . push` is a push to whoever refuses `git push *`
            return found + [rule for rule in self._matching(plain) if not rule.entry.allowed]
        return found

    def offers(self, pattern: Pattern, caller: Caller) -> bool:
        """Whether some call that fits the pattern could pass, for listings."""
        argv = (*pattern.words, "\0") if pattern.more else pattern.words  # no entry holds that last word
        rules = self.for_argv(argv) if pattern.is_command else self.for_tool(pattern.tool)
        possible = (rule for rule in rules if rule.binds(caller) and (rule.entry.allowed or not rule.entry.when))
        rule = deciding(possible, caller, pattern.words)
        return rule is not None and rule.entry.allowed

    def commands(self, caller: Caller) -> Iterator[Pattern]:
        """The command patterns that this caller may use."""
        for rule in self.rules:
            is_usable = rule.entry.allowed and rule.binds(caller) and not rule.why_withheld(caller)
            if is_usable and rule.pattern.is_command and self.offers(rule.pattern, caller):
                yield rule.pattern

    def _matching(self, argv: Sequence[str]) -> list[Rule]:
        node = self._root
        found = node.with_more
        for word in argv:
            if word not in node.next:
                return found
            node = node.next[word]
            found = node.with_more + found
        return node.exact + found


def to_rule(entry: Entry) -> Rule:
    pattern = parse_pattern(entry.pattern)
    if pattern == SHELL and entry.when:
        pattern, entry = _narrow_shell(entry)
    pattern = own_cli.respell(pattern)
    return Rule(pattern, entry, guarded=pattern in GUARDED and not entry.any_args and not entry.sandbox)


def _narrow_shell(entry: Entry) -> tuple[Pattern, Entry]:
    """`bash` with a `when` is never a real shell, where `git *` would match `git status; rm -r ~`."""
    others = {name: glob for name, glob in entry.when.items() if name != "command"}
    glob = entry.when.get("command", "*")
    if any(mark in glob for mark in "?["):
        return _ANY_COMMAND, entry
    try:
        return parse_command(glob), replace(entry, when=others)
    except NeverMatches:
        return _ANY_COMMAND, entry
