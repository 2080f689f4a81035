"""Entries as rules: which of them match a call, and which of those decides."""

import glob
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from connectonion.config.pattern import (
    ANY_TEXT,
    SHELL,
    NeverMatches,
    Pattern,
    ends_in_colon,
    line_words,
    parse_command,
    parse_pattern,
)
from connectonion.config.settings import Entry
from connectonion.core.calls import Call, Caller
from connectonion.core.result import SHELL_TOOL
from connectonion.gate import own_cli
from connectonion.gate.guards.shipped import (
    GUARDED_PATTERNS,
    OPERATOR_PATTERNS,
    SHIPPED_PATTERNS,
    SHIPPED_TOOLS,
    plain_form,
)

_UPSTREAM_TOOLS = ("get_file_info", "task", "load_guide", "task_output", "enter_plan_mode")
_ANY_COMMAND = Pattern(SHELL_TOOL, more=True)

WRITING_TOOLS = ("write", "edit")
SHIPPED = (*map(Pattern, (*SHIPPED_TOOLS, *WRITING_TOOLS)), *map(parse_command, SHIPPED_PATTERNS))
# The patterns for which an owner's entry keeps the guard, unless it has `any_args` or `sandbox`.
GUARDED = frozenset([*SHIPPED, *map(parse_command, GUARDED_PATTERNS), *map(Pattern, _UPSTREAM_TOOLS)])
OPERATORS = tuple(map(parse_command, OPERATOR_PATTERNS))
_OPERATORS = frozenset(OPERATORS)


@dataclass(frozen=True, slots=True)
class Rule:
    """An entry with its pattern parsed."""

    pattern: Pattern
    entry: Entry
    guarded: bool  # only its read-only uses pass, as for every pattern in `GUARDED`

    @property
    def replaces_shipped(self) -> bool:
        """Whether it takes the place of the shipped entry with its pattern, and so can narrow that."""
        return self.entry.allowed and not self.entry.sandbox

    @property
    def is_unconfined(self) -> bool:
        """Whether it lets a command run with neither a guard nor the sandbox."""
        is_command = self.pattern.tool == SHELL_TOOL
        return is_command and self.entry.allowed and not self.guarded and not self.entry.sandbox

    @property
    def leaves_sandbox(self) -> bool:
        """Whether a caller whose lines go to a sandboxed bash still runs this command on the machine itself."""
        return self.is_unconfined or (self.guarded and self.entry.allowed and self.pattern in _OPERATORS)

    @property
    def has_expired(self) -> bool:
        return self.entry.expires_at is not None and time.time() >= self.entry.expires_at

    @property
    def precedence(self) -> tuple[int, ...]:
        """Of the rules that match a call, the greatest decides.

        A deny entry beats any allow entry, and the owner's own entry beats a guarded one. Then the longer pattern
        wins, an exact one beats a wildcard, and of two for one pattern, the one that gives more. Only a grant, which
        is no rule, outranks a deny entry.
        """
        entry, pattern = self.entry, self.pattern
        return not entry.allowed, not self.guarded, len(pattern.words), not pattern.more, not entry.sandbox, entry.tty

    def binds(self, caller: Caller) -> bool:
        """Whether it is in force for this caller."""
        return not self.has_expired and self.is_for(caller)

    def is_for(self, caller: Caller) -> bool:
        callers = self.entry.callers
        if not callers or caller.address in callers:
            return True
        return caller.name in callers and not caller.name.startswith("0x")  # a name must not pass for an address

    def covers(self, call: Call, argv: Sequence[str] | None = None) -> bool:
        """Whether it is in force for this call, whose words or tool are known to match."""
        entry = self.entry
        if not self.binds(call.caller) or (entry.input_only and call.via != "input"):
            return False
        if not entry.when:
            return True
        args = call.args if argv is None else {**call.args, "command": " ".join(argv)}
        return all(self._fits(args, name, wanted) for name, wanted in entry.when.items())

    def why_withheld(self, caller: Caller, argv: tuple[str, ...] = ()) -> str | None:
        """Why an allow rule gives this caller less than its pattern says, or None."""
        if not self.entry.allowed:
            return None
        sweeps_in_browser = argv[:2] == own_cli.BROWSER and self.pattern.words[:2] != own_cli.BROWSER
        if sweeps_in_browser and (caller.has_named_role or self.entry.sandbox):
            return "drives the browser, which this caller gets only from an entry that names it"
        if not self.guarded:
            return None
        if argv[:1] == ("co",) and not own_cli.runs_in_host(argv):
            return "is beyond `co *`, which covers status, --version, --help, browser, draft and sandbox"
        # A paid caller gets only the owner's own entries. Copies of shipped patterns don't count, because upstream's
        # `co init` writes those.
        if caller.role == "paid" and not self.entry.callers and not own_cli.is_status(argv):
            return "is not among the entries that the owner wrote, which are all that payment buys"
        return None

    def _fits(self, args: Mapping[str, object], name: str, wanted: str) -> bool:
        """Whether one argument matches its glob under `when`.

        Paths are also compared in their normal form, so that `docs/../key` does not pass for `docs/*`, and `./key`
        does not avoid a deny entry for `key`.
        """
        value = str(args.get(name, ""))
        if name == "command" and wanted.endswith(" *") and fnmatchcase(value, wanted[:-2]):
            wanted = wanted[:-2]  # `seq *` covers a bare `seq`, as a pattern does
        as_typed, as_normalised = fnmatchcase(value, wanted), fnmatchcase(os.path.normpath(value), wanted)
        if not self.entry.allowed:
            return as_typed or as_normalised
        return as_typed and (as_normalised or ".." not in value.split("/"))


def deciding(rules: Iterable[Rule], caller: Caller, argv: tuple[str, ...] = ()) -> Rule | None:
    """The rule that decides a call, of those that cover it. None means that the call is unlisted."""
    best = None
    for rule in rules:  # a loop and not `max`, since every call comes here and most have one rule or none
        if not rule.why_withheld(caller, argv) and (best is None or rule.precedence > best.precedence):
            best = rule
    return best


class _Node:
    """A node of the tree of patterns' words: the rules that end here, with or without a `*`, and the next words."""

    __slots__ = ("exact", "next", "with_more")

    def __init__(self) -> None:
        self.next: dict[str, _Node] = {}
        self.exact: list[Rule] = []
        self.with_more: list[Rule] = []


class Whitelist:
    """The rules that apply to one role, indexed by their words so that a long list costs no more than a short one."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._tools: dict[str, list[Rule]] = {}
        self._root = _Node()
        self._denied_names: dict[str, list[Rule]] = {}  # deny rules for a bare word, by that word in lower case
        # Deny rules with a `*` that the index cannot hold, each with its glob.
        self._tool_globs: list[Rule] = []
        self._command_globs: list[tuple[str, Rule]] = []
        self._line_globs: list[tuple[str, Rule]] = []
        for rule in self.rules:
            self._add(rule)
        self.leaving_sandbox = [rule for rule in self.rules if rule.pattern.is_command and rule.leaves_sandbox]

    def _add(self, rule: Rule) -> None:
        pattern, words = rule.pattern, rule.pattern.words
        if "*" in pattern.tool:
            self._tool_globs.append(rule)
        elif not pattern.is_command and not rule.entry.allowed:
            self._denied_names.setdefault(pattern.tool.lower(), []).append(rule)
        elif not pattern.is_command:
            self._tools.setdefault(pattern.tool, []).append(rule)
        elif pattern.whole_line:
            self._line_globs.append((_to_glob((ANY_TEXT, *words, ANY_TEXT)), rule))
        elif any(ANY_TEXT in word for word in words):
            self._command_globs.append((_to_glob((*words, ANY_TEXT) if pattern.more else words), rule))
        else:
            node = self._root
            for word in words:
                node = node.next.setdefault(word, _Node())
            (node.with_more if pattern.more else node.exact).append(rule)
        if words and not rule.entry.allowed and ends_in_colon(rule.entry.pattern):
            self._command_globs.append((_to_glob((*words[:-1], f"{words[-1]}:{ANY_TEXT}")), rule))

    def for_tool(self, name: str) -> list[Rule]:
        """The rules for a tool, whoever they are for."""
        return [*self._tools.get(name, ()), *self._denying(name)]

    def _denying(self, name: str) -> list[Rule]:
        """The deny rules whose bare word matches a name. Case is ignored, since Claude Code's `Read` is our `read`."""
        found = self._denied_names.get(name := name.lower(), [])
        if self._tool_globs:
            return found + [rule for rule in self._tool_globs if fnmatchcase(name, rule.pattern.tool.lower())]
        return found

    def for_line(self, text: str) -> list[Rule]:
        """The deny rules that match a whole line's text."""
        return _globbed(self._line_globs, line_words(text)) if self._line_globs else []

    def for_argv(self, argv: Sequence[str]) -> list[Rule]:
        """The rules whose words match, whoever they are for."""
        found = self._matching(argv)
        if plain := plain_form(argv):  # `git -C . push` is a push to whoever refuses `git push *`
            found += [rule for rule in self._matching(plain) if not rule.is_unconfined]
        return found

    def offers(self, pattern: Pattern, caller: Caller) -> bool:
        """Whether some call that fits the pattern could pass, for listings."""
        argv = (*pattern.words, "\1") if pattern.more else pattern.words  # no entry holds that last word
        rules = self.for_argv(argv) if pattern.is_command else self.for_tool(pattern.tool)
        possible = (rule for rule in rules if rule.binds(caller) and (rule.entry.allowed or not rule.entry.when))
        rule = deciding(possible, caller, pattern.words)
        return rule is not None and rule.entry.allowed

    def commands(self, caller: Caller) -> Iterator[Rule]:
        """The rules for commands that this caller may use."""
        for rule in self.rules:
            is_usable = rule.entry.allowed and rule.binds(caller) and not rule.why_withheld(caller)
            if is_usable and rule.pattern.is_command and self.offers(rule.pattern, caller):
                yield rule

    def _matching(self, argv: Sequence[str]) -> list[Rule]:
        """A new list of the rules that match exactly these words, with the longest patterns first."""
        node = self._root
        found = node.with_more + (_globbed(self._command_globs, argv) if self._command_globs else [])
        if argv and (self._denied_names or self._tool_globs):
            # `ls: false` refuses the program too. With a `when`, it names a tool's arguments, and means only the tool.
            named = self._denying(os.path.basename(argv[0]))
            found += (rule for rule in named if rule.entry.when.keys() <= {"command"})
        for word in argv:
            if word not in node.next:
                return found
            node = node.next[word]
            found = node.with_more + found
        return node.exact + found


def _to_glob(words: Sequence[str]) -> str:
    """A deny pattern's words as a glob for `_spaced` text. A lone `*` gets no blanks, so it matches zero words too."""
    return "".join(word if word == ANY_TEXT else glob.escape(_spaced([word])) for word in words).replace(ANY_TEXT, "*")


def _spaced(words: Sequence[str]) -> str:
    """Words as one text with a blank on each side of each. A blank inside a word is doubled."""
    return "".join(f" {word.replace(' ', '  ')} " for word in words)


def _globbed(globs: Sequence[tuple[str, Rule]], words: Sequence[str]) -> list[Rule]:
    text = _spaced(words)
    return [rule for wanted, rule in globs if fnmatchcase(text, wanted)]


def to_rule(entry: Entry) -> Rule:
    pattern = parse_pattern(entry.pattern, deny=not entry.allowed)
    if pattern == SHELL and entry.when:
        pattern, entry = _narrow_shell(entry)
    pattern = own_cli.respell(pattern)
    return Rule(pattern, entry, pattern in GUARDED and not entry.any_args and not entry.sandbox)


def shipped_rules(own: Iterable[Rule], without_tools: Collection[str]) -> list[Rule]:
    """The shipped entries that the owner's have not replaced."""
    left_out = {*(rule.pattern for rule in own if rule.replaces_shipped), *map(Pattern, without_tools)}
    return [Rule(pattern, Entry(str(pattern)), guarded=True) for pattern in SHIPPED if pattern not in left_out]


def _narrow_shell(entry: Entry) -> tuple[Pattern, Entry]:
    """The command pattern that `bash` with a `when` stands for, and what is left of the entry.

    Such an entry is never a real shell, where `git *` would match `git status; rm -r ~`.
    """
    others = {name: wanted for name, wanted in entry.when.items() if name != "command"}
    wanted = entry.when.get("command", "*")
    if any(mark in wanted for mark in "?["):
        return _ANY_COMMAND, entry
    try:
        return parse_command(wanted), replace(entry, when=others)
    except NeverMatches:
        return _ANY_COMMAND, entry
