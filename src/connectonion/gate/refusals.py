"""The text of refusals: what is refused and why, what the caller can use instead, and how the owner can permit it."""

import os
import re
import time
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from connectonion.access.scope import real_paths
from connectonion.access.secrets import SecretError
from connectonion.config.pattern import SHELL, Pattern, double_quoted
from connectonion.core.about import CHANGING_VERBS
from connectonion.core.calls import Caller
from connectonion.core.result import BLOCKED_PREFIX, SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate import machine, own_cli
from connectonion.gate.guards.request import OutOfScope, Unsafe
from connectonion.gate.guards.shipped import guard
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.gate.rules import GUARDED, OPERATORS, SHIPPED, Rule
from connectonion.shell.quote import join, quote
from connectonion.shell.tree import Command

_PREFIX = f"{BLOCKED_PREFIX} "
_LONGEST = 300
_MOST_PARTS = 8
_MOST_PATTERNS = 16

# These choose only which entry a refusal suggests. No decision rests on them.
_WRITES_FILES = re.compile(r"touch|mkdir|rmdir|rm|mv|cp|ln|tee|dd|chmod|install|truncate|patch")
_HAS_VERBS = re.compile(r"git|make|ruff|npm|yarn|pnpm|pip3?|uv|poetry|cargo|go")
_SUBSTITUTES = {
    **dict.fromkeys(("awk", "perl"), ("cut", "sed", "jq")),
    **dict.fromkeys(("less", "more", "bat"), ("cat", "head")),
    **dict.fromkeys(("egrep", "fgrep", "ag", "xargs"), ("grep", "rg")),
    **dict.fromkeys(("fd", "locate"), ("find",)),
    **dict.fromkeys(("htop", "pgrep"), ("ps", "top")),
    "printf": ("echo",),
}


def blocked(reason: str, *advice: str, approvable: bool = False) -> Refusal:
    return Refusal("\n".join([_PREFIX + printable(reason), *map(printable, advice)]), approvable=approvable)


def blaming_line_end(refusal: Refusal) -> Refusal:
    """The same refusal for a line that ends in CR. Only its advice changes, since the log needs the real reason."""
    advice = "The line ends in a carriage return, as in a script that Windows saved. Save it with LF line ends."
    return Refusal(f"{refusal.message.splitlines()[0]}\n{advice}", refusal.kind, refusal.approvable)


def over_limit(reason: str) -> Refusal:
    return Refusal(f"over a limit: {reason}.", "limit")


def failed(reason: str) -> Refusal:
    return Refusal(printable(reason), "failed")


def combined(parts: Sequence[Refusal]) -> Refusal:
    """Every refused part of a line at once, so that one round of `co allow`, or one approval, is enough.

    A cause that is not the whitelist, such as a sandbox that cannot be built, comes first and does not blame it.
    """
    parts = sorted(dict.fromkeys(parts), key=lambda part: (part.approvable, part.message.startswith(_PREFIX)))
    lines = [line for part in parts[:_MOST_PARTS] for line in part.message.removeprefix(_PREFIX).split("\n")]
    if len(parts) > _MOST_PARTS:
        lines.append(f"{len(parts) - _MOST_PARTS} more parts are refused too.")
    prefix = _PREFIX if parts[0].message.startswith(_PREFIX) else ""
    return Refusal(prefix + "\n".join(dict.fromkeys(lines)), approvable=parts[0].approvable)


def shown(argv: Sequence[str]) -> str:
    """A command's words, quoted and shortened for a message."""
    text = join(word[:_LONGEST] for word in argv[:_LONGEST])
    return f"`{text}`" if len(text) <= _LONGEST else f"`{text[:_LONGEST]}...`"


def denied(part: str, rule: Rule) -> Refusal:
    """The refusal for a deny entry. It suggests removing the entry, since no `co allow` outranks one."""
    entry = rule.entry
    why = f" ({entry.reason[:_LONGEST]})" if entry.reason else ""
    reason = f"{part} is switched off by `{entry.pattern}`{why}, on line {entry.line} of host.yaml."
    return blocked(reason, "The host's owner can permit it by removing that entry.")


def expired(rule: Rule) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(rule.entry.expires_at))
    return f"matches only `{rule.entry.pattern}`, which expired on {when}"


def scope_advice(caller: Caller, key: str) -> str:
    """How the owner adds a path to a caller's `read` or `write`."""
    role = f" --role {caller.role}" if caller.has_named_role else ""
    return f"The host's owner can add a path with: co allow --{key} PATH{role}"


class Advisor:
    """Writes the refusals that suggest an entry: the narrowest useful one, for this caller or its role alone."""

    def __init__(self, caller: Caller, policy: Policy) -> None:
        self._caller, self._policy = caller, policy

    def unlisted(self, argv: tuple[str, ...], reason: str) -> Refusal:
        if argv[0] == "bash" and argv[1:2] in ((), ("-c",)):  # as from `co shell`
            return self._no_shell(reason)
        shipped = next((pattern for pattern in SHIPPED if _fits(pattern, argv)), None)
        operators = next((pattern for pattern in OPERATORS if _fits(pattern, argv)), None)
        if argv[:2] == own_cli.BROWSER:
            hint = self._permit_with(Pattern(SHELL_TOOL, own_cli.browser_verb(argv), more=True))
        elif argv[0] == "co" and argv[1:] and argv[1] in (*CHANGING_VERBS, "--on"):
            hint = ["An entry for that could be as good as a login. An admin can run: co --on HOST VERB"]
        elif shipped and argv[0] != "co" and self._caller.has_named_role:
            hint = self._permit_with(shipped)  # it keeps its guard, and so the role's scope
        elif operators and self._is_read_only(argv):
            hint = self._permit_with(operators)
        else:
            hint = self._entry_for(argv)
        return blocked(f"{shown(argv)} {reason}.", *self._alternatives(argv[0]), *hint, approvable=True)

    def _no_shell(self, reason: str) -> Refusal:
        """The refusal for a real shell. A login is suggested only for an admin, who has as good as one already."""
        advice = self._permit_with(SHELL, "--sandbox") if self._policy.support.bubblewrap else []
        if self._caller.may_administer:
            advice.append(f"For a login, outside the sandbox: {self._allow_line(SHELL)}")
        return blocked(f"A real shell needs the entry `bash`, and this call {reason}.", *advice, approvable=True)

    def _is_read_only(self, argv: tuple[str, ...]) -> bool:
        """Whether a guard would pass the command."""
        policy, scope = self._policy, self._policy.scope(self._caller)
        try:
            guard(argv, policy.project, scope, policy.environment.find_program(argv[0], "/"))
        except (Unsafe, OutOfScope, SecretError):
            return False
        return True

    def misled(self, argv: tuple[str, ...], rule: Rule, part: str) -> Refusal:
        """The refusal for a sandboxed command that would report on its sandbox as if that were the machine."""
        reason = f"{shown(argv)} would give a wrong answer: `{rule.pattern}` runs in the sandbox"
        if part == argv[0]:
            advice = "The host's owner can remove that entry, and then a refusal names one that works."
        else:
            advice = "Give it a command of its own, as in: ps -fC NAME, ps -p PID or cat /proc/PID/limits"
        return blocked(f"{reason}, where {shown([part])} cannot see the machine.", advice)

    def unsafe(self, argv: tuple[str, ...], rule: Rule, reason: str) -> Refusal:
        said = f"{shown(argv)}: {reason.rstrip('.')}. `{rule.pattern}` covers only read-only uses."
        return blocked(said, *self._entry_for(argv, is_guarded=True), approvable=True)

    def unlisted_tool(self, name: str, reason: str, *, is_narrowed: bool) -> Refusal:
        """The refusal for a tool. If it `is_narrowed` by a `when`, it suggests no entry, which would undo that."""
        is_name = name.replace("-", "_").isidentifier() and len(name) <= _LONGEST
        advice = self._permit_with(Pattern(name)) if is_name and not is_narrowed else []
        if own_cli.is_browser_tool(name) and name not in self._policy.own_tools:
            advice.insert(0, f"Drive the browser through its command instead, as in: co browser {name} ...")
        return blocked(f"The tool {shown([name])} {reason}.", *advice, approvable=True)

    def locked(self, step: tuple[str, ...]) -> Refusal:
        """The refusal for a locked browser verb."""
        verb = own_cli.browser_verb(step)
        reason = f"{shown(verb)} is closed to remote callers unless an entry spells it out."
        if verb[2:] == ("download",):
            reason += " `co browser download TARGET -` prints the file, and needs no entry."
        return blocked(reason, *self._permit_with(Pattern(SHELL_TOOL, verb, more=True)), approvable=True)

    def unsupported(self, reason: str, line: str) -> Refusal:
        advice = ["No pattern permits that, but the host's owner can put the line in a script and allow it."]
        if self._policy.support.bubblewrap and not machine.misled_in_line(line):
            advice.append(f"A real shell in the sandbox runs it too: {self._allow_line(SHELL, '--sandbox')}")
        return blocked(reason, *advice)

    def out_of_scope(self, reason: str, key: str) -> Refusal:
        """The refusal for a path outside the scope's `key`, which is `read` or `write`."""
        if key == "write" and (self._caller.role == "paid" or self._caller.is_stranger):
            return blocked(f"{reason}.")
        return blocked(f"{reason}.", scope_advice(self._caller, key))

    def way_out(self, argv: tuple[str, ...], why: str) -> Refusal:
        """The refusal for a command that would run a caller's file outside the sandbox."""
        advice = "The host's owner can move that out of `write`, or give the entry `sandbox: true`."
        return blocked(f"{shown(argv)} does not run outside the sandbox, because {why}.", advice)

    def unexpanded(self, command: Command, refusal: Refusal) -> Refusal:
        """The same refusal without the command's expanded words, which could reveal the names of files."""
        typed = tuple(map(str, takewhile(lambda word: isinstance(word, str), command.words)))
        advice = self._entry_for(typed, is_whole=False) if typed and refusal.approvable else []
        reason = f"{shown([*typed, '...'])} is not permitted with what its globs and variables expand to."
        return blocked(reason, *advice, approvable=refusal.approvable)

    def _entry_for(self, argv: tuple[str, ...], *, is_guarded: bool = False, is_whole: bool = True) -> list[str]:
        """The line that suggests an entry, if one is safe: sandboxed where that can work, or else exactly these words.

        `is_guarded` says that a guard refused the command, and `is_whole` that `argv` has all of its words.
        """
        policy, scope, program = self._policy, self._policy.scope(self._caller), argv[0]
        if not 0 < len(program) <= _LONGEST:
            return []
        if program.startswith("-"):
            return ["That is an option, and no program. Options of `co call` go before the host's name."]
        executable = policy.environment.find_program(program, policy.project)
        is_owners_script = "/" in program and not scope.can_change(program, policy.project)
        needs_machine = is_owners_script or machine.is_useless_in_sandbox(argv, executable)
        # Outside the sandbox, a command that takes paths would undo a `read` scope.
        may_leave = is_whole and (scope.lists_everything or ((needs_machine or program == "git") and not is_guarded))
        unseen = self._unseen_in_sandbox(argv[1:])
        works_outside = program == "git" or unseen or (_WRITES_FILES.fullmatch(program) and not scope.write)
        if policy.support.bubblewrap and not needs_machine and not (may_leave and works_outside):
            if unseen:
                return [scope_advice(self._caller, "read")]
            has_verb = _HAS_VERBS.fullmatch(program) and argv[1:] and re.fullmatch(r"\w[\w:-]{0,40}", argv[1])
            return self._permit_with(Pattern(SHELL_TOOL, argv[: 2 if has_verb else 1], more=True), "--sandbox")
        if not may_leave or len(" ".join(argv)) > _LONGEST or any(map(self._is_sensitive, argv[1:])):
            return []
        exact = Pattern(SHELL_TOOL, argv)
        if is_guarded and exact in GUARDED:
            return self._permit_with(exact, "--any-args")
        return self._permit_with(exact)

    def _unseen_in_sandbox(self, words: Sequence[str]) -> bool:
        """Whether any word is a path that exists on the machine, and that the caller's sandbox does not show."""
        scope = self._policy.scope(self._caller).for_sandbox()
        paths = (word for word in words[:_MOST_PATTERNS] if word.startswith(("/", "..")))
        found = real_paths(paths, self._policy.project).values()
        return any(each.status and scope.why_unreadable(each.path) for each in found)

    def _is_sensitive(self, word: str) -> bool:
        """Whether a word names a secret or the host's own folder, bare or as in `--file=.env` and `@.env`."""
        path = word.rpartition("=")[2].lstrip("@")
        return ".co" in path.split("/") or self._policy.secrets.covers(path, self._policy.project)

    def _alternatives(self, program: str) -> list[str]:
        """What the caller may run: all of a short list, or the entries nearest to this program."""
        patterns = self._permitted
        if len(patterns) > _MOST_PATTERNS:
            near = (program, os.path.basename(program), *_SUBSTITUTES.get(program, ()))
            patterns = [pattern for pattern in patterns if pattern.partition(" ")[0] in near]
        return [f"This caller may run: {', '.join(patterns[:_MOST_PATTERNS])}."] if patterns else []

    @cached_property
    def _permitted(self) -> list[str]:
        return [pattern[:_LONGEST] for pattern in self._policy.patterns(self._caller)]

    def _permit_with(self, pattern: Pattern, *options: str) -> list[str]:
        return [f"The host's owner can permit it with: {self._allow_line(pattern, *options)}"]

    def _allow_line(self, pattern: Pattern, *options: str) -> str:
        caller = self._caller
        if caller.has_named_role:
            options += ("--role", caller.role)
        elif who := caller.name or caller.address:
            options += ("--for", quote(who))
        return " ".join(["co allow", _pastable(str(pattern)), *options])


def _fits(pattern: Pattern, argv: tuple[str, ...]) -> bool:
    return pattern.is_command and pattern.words == (argv[: len(pattern.words)] if pattern.more else argv)


def _pastable(text: str) -> str:
    """Quoted for the owner's shell, and still readable when it holds quotes of its own."""
    if "'" not in text or not text.isprintable():
        return quote(text)
    # In double quotes an interactive shell would expand `!`, so that one goes outside them.
    return double_quoted(text).replace("!", '"\\!"')
