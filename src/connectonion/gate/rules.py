"""Entries as rules, indexed by their words so that a long whitelist costs no more than a short one."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

from connectonion.config.pattern import SHELL, NeverMatches, Pattern, parse_command, parse_pattern
from connectonion.config.settings import Entry
from connectonion.core.calls import Call, Caller
from connectonion.gate.guards.shipped import GUARDED_PATTERNS, SHIPPED_PATTERNS, SHIPPED_TOOLS
from connectonion.gate.own_cli import respell

_UPSTREAM_TOOLS = ("get_file_info", "task", "load_guide", "task_output", "enter_plan_mode")
_GIT_OPTIONS_WITH_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source")
_ANY_COMMAND = Pattern("bash", more=True)


@dataclass(frozen=True, slots=True)
class Rule:
    pattern: Pattern
    entry: Entry
    guarded: bool  # shipped, or only a repeat of what is shipped here or upstream

    def covers_caller(self, caller: Caller) -> bool:
        entry = self.entry
        if entry.expires_at is not None and time.time() >= entry.expires_at:
            return False
        if not entry.callers:
            return True
        return caller.address in entry.callers or (caller.name in entry.callers and caller.name[:2] != "0x")

    def covers(self, call: Call, argv: Sequence[str] | None = None) -> bool:
        entry = self.entry
        if not self.covers_caller(call.caller) or (entry.input_only and call.via != "input"):
            return False
        if not entry.when:
            return True
        args = call.args if argv is None else {**call.args, "command": " ".join(argv)}
        return all(self._fits(args, name, glob) for name, glob in entry.when.items())

    def is_for(self, caller: Caller) -> bool:
        """Paying buys only what the owner wrote, and upstream's `co init` wrote the repeats."""
        return caller.role != "paid" or not self.guarded or bool(self.entry.callers)

    def _fits(self, args: Mapping[str, object], name: str, glob: str) -> bool:
        """`docs/../key` must not pass for `docs/*`, nor `./key` slip past a refusal of `key`."""
        value = str(args.get(name, ""))
        if not self.entry.allowed:
            return fnmatchcase(value, glob) or fnmatchcase(os.path.normpath(value), glob)
        climbs = ".." in value.split("/")
        return fnmatchcase(value, glob) and (not climbs or fnmatchcase(os.path.normpath(value), glob))


class _Node:
    __slots__ = ("exact", "next", "with_more")

    def __init__(self) -> None:
        self.next: dict[str, _Node] = {}
        self.exact: list[Rule] = []
        self.with_more: list[Rule] = []


class Rules:
    """The project's entries over the shipped ones."""

    def __init__(self, entries: Iterable[Entry], *, defaults: bool) -> None:
        project = [to_rule(entry) for entry in entries]
        overridden = {rule.pattern for rule in project if rule.entry.allowed}
        shipped = [rule for rule in _shipped() if rule.pattern not in overridden] if defaults else []
        self.all = (*project, *shipped)
        self._tools: dict[str, list[Rule]] = {}
        self._root = _Node()
        self.for_commands = [rule for rule in self.all if rule.pattern.is_command]
        for rule in self.all:
            if not rule.pattern.is_command:
                self._tools.setdefault(rule.pattern.tool, []).append(rule)
        for rule in self.for_commands:
            node = self._root
            for word in rule.pattern.words:
                node = node.next.setdefault(word, _Node())
            (node.with_more if rule.pattern.more else node.exact).append(rule)

    def for_tool(self, name: str) -> Sequence[Rule]:
        return self._tools.get(name, ())

    def for_argv(self, argv: Sequence[str]) -> list[Rule]:
        """The rules whose words match, most specific first, whoever they are for."""
        found = self._matching(argv)
        if plain := _without_git_options(argv):  # `git -C . push` is a push to whoever refuses `git push *`
            return found + [rule for rule in self._matching(plain) if not rule.entry.allowed and rule not in found]
        return found

    def _matching(self, argv: Sequence[str]) -> list[Rule]:
        node = self._root
        found = node.with_more
        for word in argv:
            if word not in node.next:
                return found
            node = node.next[word]
            found = node.with_more + found
        return node.exact + found


def _without_git_options(argv: Sequence[str]) -> tuple[str, ...] | None:
    """None unless it is git with options before its subcommand."""
    if not argv or argv[0] != "git":
        return None
    start = 1
    while start < len(argv) and argv[start].startswith("-"):
        start += 2 if argv[start] in _GIT_OPTIONS_WITH_A_VALUE else 1
    return ("git", *argv[start:]) if 1 < start < len(argv) else None


def to_rule(entry: Entry) -> Rule:
    pattern = parse_pattern(entry.pattern)
    if pattern == SHELL and entry.when:
        pattern, entry = _narrow_shell(entry)
    pattern = respell(pattern)
    return Rule(pattern, entry, guarded=is_guarded(pattern) and not entry.any_args)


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


def is_guarded(pattern: Pattern) -> bool:
    return pattern in _guarded()


def is_shipped(pattern: Pattern) -> bool:
    return any(rule.pattern == pattern for rule in _shipped())


@cache
def _guarded() -> frozenset[Pattern]:
    return frozenset([*map(parse_command, GUARDED_PATTERNS), *map(Pattern, (*SHIPPED_TOOLS, *_UPSTREAM_TOOLS))])


@cache
def _shipped() -> tuple[Rule, ...]:
    patterns = [*map(Pattern, SHIPPED_TOOLS), *map(parse_command, SHIPPED_PATTERNS)]
    return tuple(Rule(pattern, Entry(str(pattern)), guarded=True) for pattern in patterns)
