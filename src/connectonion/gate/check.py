"""The one question that every call is asked. The answer is a permit, which holds what runs, or a refusal.

A command line is checked whole before any of it runs, and each command again as it starts.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from connectonion.browser_grammar.url_policy import BrowserRefusal
from connectonion.core.calls import SHELL_TOOL, Call
from connectonion.gate import own_cli, refusals
from connectonion.gate.guards.request import OutOfScope, Unsafe
from connectonion.gate.guards.shipped import guard
from connectonion.gate.permit import Confinement, Launch, LaunchKind, LinePermit, Redirect, Refusal, ToolPermit
from connectonion.gate.policy import Policy
from connectonion.gate.rules import Rule, deciding
from connectonion.gate.secrets import SecretError
from connectonion.shell.builtins import change_dir
from connectonion.shell.expand import Budget, Expander
from connectonion.shell.parse import check_text, parse
from connectonion.shell.tree import Command, Line, Step, TooBig, Unsupported

# Upstream's tool also takes `timeout`. Here the call's own deadline does that job.
_LINE_ARGUMENTS = frozenset({"command", "cwd", "description", "timeout"})
_WHOLE_LINE = Line((Step(";", (Command((SHELL_TOOL,)),)),))
_BUILTINS: dict[str, LaunchKind] = {"cd": "cd", "echo": "echo", "pwd": "pwd"}
_SOCKETS = ("/dev/tcp/", "/dev/udp/")  # bash opens a connection for these
# The C library reads a file for a locale or a zone, and takes a path for either. These match only plain names.
_LOCALE = re.compile(r"(?!\.)[A-Za-z0-9_.@+-]{0,64}")
_ZONE = re.compile(r"(?!:?/|.*\.\.)[A-Za-z0-9_+:,./<>-]{0,128}")
_MOST_FOLDERS = 16
_COMMAND_COST = 50
_State = tuple[str, bool]  # a working folder, and whether the last step succeeded


def check(call: Call, policy: Policy, *, approved: bool = False) -> ToolPermit | LinePermit | Refusal:
    """With `approved`, whatever a human may approve runs as an owner's entry would. The rest is still refused."""
    grant = policy.grant_for(call)
    approval = f"grant {grant.id}" if grant else "approved" if approved else None
    checker = CallChecker(call, policy, approval, granted=grant is not None)
    if call.tool != SHELL_TOOL:
        return checker.tool()
    try:
        return checker.line()
    except Unsupported as syntax:
        return refusals.unsupported(str(syntax))
    except TooBig as limit:
        return refusals.over_limit(str(limit))


class CallChecker:
    """Checks one call: finds the entry for its tool or for each of its commands, and applies that entry's guard.

    `approval` is the log's name for a human's yes, if there was one. A stored grant also outranks deny entries.
    """

    def __init__(self, call: Call, policy: Policy, approval: str | None = None, *, granted: bool = False) -> None:
        self.call, self.policy = call, policy
        self._whitelist, self._scope = policy.whitelist, policy.scope(call.caller)
        self._approval, self._granted = approval, granted
        self._approved_steps: set[tuple[str, ...]] = set()

    def tool(self) -> ToolPermit | Refusal:
        rule = self._rule(None)
        if isinstance(rule, Rule):
            return ToolPermit(self.call, rule.entry.pattern, self._scope)
        return ToolPermit(self.call, self._approval, self._scope) if self._approval and rule.approvable else rule

    def line(self) -> LinePermit | Refusal:
        """Raises Unsupported or TooBig."""
        shell = self._rule(None)
        if isinstance(shell, Refusal) and not shell.approvable:
            return shell
        if wrong := _wrong_arguments(self.call.args):
            return refusals.failed(f"wrong arguments for bash(command, cwd=None, description=None): {wrong}")
        limits = self.policy.settings.limits
        for text in (self.call.args["command"], self.call.args.get("cwd") or ""):
            if len(text) > limits.command_bytes or len(text.encode(errors="replace")) > limits.command_bytes:
                raise TooBig(f"the command line is longer than {limits.command_bytes} bytes (limits: command_bytes)")
            check_text(text)
        return self._in_shell(shell) if isinstance(shell, Rule) else self._by_commands()

    def _in_shell(self, rule: Rule) -> LinePermit | Refusal:
        """Hand the whole line to a real bash."""
        cwd = self._starting_folder(check_cd=False)
        if isinstance(cwd, Refusal):
            return cwd
        launch = self._unguarded(rule, (SHELL_TOOL, "-c", self.call.args["command"]), cwd)
        return LinePermit(self.call, rule.entry.pattern, self._scope, _WHOLE_LINE, cwd, lambda *_: launch, self._late)

    def _by_commands(self) -> LinePermit | Refusal:
        cwd = self._starting_folder(check_cd=True)
        if isinstance(cwd, Refusal):
            return cwd
        line = parse(self.call.args["command"], self.policy.settings.limits.subcommands)
        launches = _Walk(self).line(line, cwd)
        if isinstance(launches, Refusal):
            return launches
        entries = ", ".join(dict.fromkeys(entry for launch in launches for entry in launch.entries))
        return LinePermit(self.call, entries, self._scope, line, cwd, self._again, self._late)

    def _starting_folder(self, *, check_cd: bool) -> str | Refusal:
        """The `cwd` argument acts as a leading `cd`."""
        project, home = self.policy.project, self.policy.environment.home
        folder = self.call.args.get("cwd")
        if not folder:
            return project
        path = home + folder[1:] if folder.partition(os.sep)[0] == "~" else folder
        if check_cd and isinstance(verdict := self.argv(("cd", path), project), Refusal):
            return verdict
        try:
            return change_dir(["--", path], project, home)
        except OSError as error:
            return refusals.failed(f"cannot start in cwd {folder[:300]!r}: {error.strerror}")

    def _again(self, command: Command, cwd: str) -> Launch | Refusal:
        try:
            return self.command(command, cwd, Budget())
        except TooBig as limit:
            return refusals.over_limit(str(limit))

    def _late(self, argv: Sequence[str]) -> Refusal | None:
        """An approval covers only the steps that were in the line, where the approver saw them."""
        if tuple(argv) in self._approved_steps:
            return None
        verdict = CallChecker(self.call, self.policy).argv(tuple(argv), self.policy.project)
        return verdict if isinstance(verdict, Refusal) else None

    def command(self, command: Command, cwd: str, budget: Budget) -> Launch | Refusal:
        """Expand one command and check it. Raises TooBig."""
        expander = Expander(self.policy.environment.variables, cwd, budget)
        verdict = self._expanded(command, cwd, expander)
        if isinstance(verdict, Refusal) and expander.has_looked and isinstance(self._rule(("echo", "*")), Refusal):
            # Or the refusal of `x ~/*` would list a folder for a caller who may not.
            return refusals.unexpanded(command, verdict)
        return verdict

    def _expanded(self, command: Command, cwd: str, expander: Expander) -> Launch | Refusal:
        argv = expander.arguments(command.words)
        launch = self.argv(argv, cwd)
        if not command.prefixes and not command.redirections:
            return launch
        # No approval lifts these two refusals, so they come first.
        prefixes = _prefixes(command, argv, expander)
        if isinstance(prefixes, Refusal):
            return prefixes
        redirects = self._redirects(command, cwd, expander)
        if isinstance(redirects, Refusal):
            return redirects
        if isinstance(launch, Refusal):
            return launch
        return replace(launch, env={**launch.env, **prefixes}, redirects=redirects)

    def argv(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        """Check one command's expanded words."""
        verdict = self._listed(argv, cwd)
        if isinstance(verdict, Refusal) and verdict.approvable and self._approval:
            return self._launch((self._approval,), argv, cwd, self.policy.environment.for_owner, guarded=False)
        return verdict

    def _listed(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        rule = self._rule(argv)
        if isinstance(rule, Refusal) and not rule.approvable:
            return rule
        if not argv or argv[0] == "cd":
            return self._without_program(argv, cwd)
        if argv[:2] == own_cli.BROWSER:
            return self._browser(argv, cwd)
        if isinstance(rule, Refusal):
            return rule
        if not rule.guarded or argv[0] == "co":
            return self._unguarded(rule, argv, cwd)
        try:
            guarded = guard(argv, cwd, self._scope, self.policy.environment.find_program(argv[0], cwd))
        except OutOfScope as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {reason}.")
        except SecretError as reason:
            return refusals.secret(argv, str(reason))
        except Unsafe as reason:
            return refusals.unsafe(argv, rule, str(reason))
        env = {**self.policy.environment.minimal, **guarded.env}
        wall: Confinement = "wall" if guarded.shows_contents else "no_write"
        return self._launch((rule.entry.pattern,), guarded.argv, cwd, env, wall if guarded.sandboxed else "none")

    def _covering(self, argv: tuple[str, ...] | None) -> list[Rule]:
        """The rules in force for a command's words, or with None for the call's tool."""
        rules = self._whitelist.for_tool(self.call.tool) if argv is None else self._whitelist.for_argv(argv)
        return [rule for rule in rules if rule.covers(self.call, argv) and (rule.entry.allowed or not self._granted)]

    def _rule(self, argv: tuple[str, ...] | None) -> Rule | Refusal:
        """The allow rule that decides, or why there is none."""
        rules, caller = self._covering(argv), self.call.caller
        rule = deciding(rules, caller, argv or ())
        if rule:
            return rule if rule.entry.allowed else refusals.denied(self.call.tool, argv, rule)
        reason = (rules and rules[0].why_withheld(caller, argv or ())) or "matches no entry"
        return refusals.unlisted_tool(self.call.tool, reason) if argv is None else refusals.unlisted(argv, reason)

    def _without_program(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        """`cd` and a lone redirect need no entry of their own, but with an empty whitelist nothing runs."""
        if argv[-1:] == ("-",):
            return refusals.unsupported("`cd -` is not supported, as no shell remembers the last folder. Name it.")
        if any(self._whitelist.commands(self.call.caller)):
            return self._launch(argv[:1], argv, cwd, self.policy.environment.minimal)
        return refusals.unlisted(argv) if argv else refusals.blocked("The whitelist holds no command.")

    def _browser(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        try:
            steps = own_cli.browser_steps(argv, self.policy.settings.browser_sites) or [(argv, False)]
        except BrowserRefusal as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {reason}.")
        verdicts = [self._browser_step(words, locked) for words, locked in steps]
        refused = [verdict for verdict in verdicts if isinstance(verdict, Refusal)]
        if refused and not (self._approval and all(refusal.approvable for refusal in refused)):
            return refusals.combined(refused)
        if self._approval:
            self._approved_steps.update(words for words, _ in steps)
        entries = tuple(rule.entry.pattern if isinstance(rule, Rule) else str(self._approval) for rule in verdicts)
        return self._launch(entries, argv, cwd, self.policy.environment.minimal)

    def _browser_step(self, words: tuple[str, ...], locked: bool) -> Rule | Refusal:
        rule = self._rule(words)
        if not locked or (isinstance(rule, Refusal) and not rule.approvable):
            return rule
        return next((rule for rule in self._covering(words) if own_cli.unlocks(rule.pattern)), refusals.locked(words))

    def _unguarded(self, rule: Rule, argv: tuple[str, ...], cwd: str) -> Launch:
        entries, environment = (rule.entry.pattern,), self.policy.environment
        if rule.entry.sandbox:
            return self._launch(entries, argv, cwd, environment.minimal, "sandbox", guarded=False)
        return self._launch(entries, argv, cwd, environment.for_owner, guarded=False)

    def _launch(
        self,
        entries: tuple[str, ...],
        argv: tuple[str, ...],
        cwd: str,
        env: Mapping[str, str],
        confinement: Confinement = "none",
        *,
        guarded: bool = True,
    ) -> Launch:
        kind: LaunchKind = "program"
        if argv:
            kind = "co" if own_cli.runs_in_host(argv) else _BUILTINS.get(argv[0], "program")
        program = self.policy.environment.find_program(argv[0], cwd) if argv and kind == "program" else None
        scope = self._scope.for_sandbox() if confinement == "sandbox" else self._scope
        return Launch(entries, argv, kind, program, env, confinement, scope, guarded)

    def _redirects(self, command: Command, cwd: str, expander: Expander) -> tuple[Redirect, ...] | Refusal:
        redirects = []
        for redirection in command.redirections:
            target = redirection.target
            if target is not None and not isinstance(target, int):
                paths = expander.arguments([target])
                if len(paths) != 1:
                    return refusals.failed(f"ambiguous redirect: the word after `<` names {len(paths)} files, not one")
                target = paths[0]
                if target.startswith(_SOCKETS):
                    return refusals.unsupported("a redirect from /dev/tcp or /dev/udp is not supported.")
                expander.budget.spend(20 + target.count(os.sep))
                if self.policy.secrets.covers(target, cwd):
                    return refusals.blocked(f"{refusals.shown([target])} after `<` is a secret, and stays on the host.")
            redirects.append(Redirect(redirection.fd, target))
        return tuple(redirects)


def _wrong_arguments(args: Mapping[str, object]) -> str | None:
    if unknown := args.keys() - _LINE_ARGUMENTS:
        return f"there is no argument {min(unknown)[:80]!r}"
    if not isinstance(args.get("command"), str):
        return "`command` must be a string" if "command" in args else "`command` is missing"
    return None if isinstance(args.get("cwd"), str | None) else "`cwd` must be a string"


def _prefixes(command: Command, argv: tuple[str, ...], expander: Expander) -> dict[str, str] | Refusal:
    prefixes = {name: expander.text(word).removeprefix(f"{name}=") for name, word in command.prefixes}
    if prefixes and not argv:
        return refusals.unsupported("a variable assignment on its own is not supported. Put it in front of a command.")
    for name, value in prefixes.items():
        if name != "NO_COLOR" and not (_ZONE if name == "TZ" else _LOCALE).fullmatch(value):
            example = "Asia/Tokyo" if name == "TZ" else "C.UTF-8"
            return refusals.blocked(f"The prefix {refusals.shown([f'{name}={value}'])} must give a name, as {example}.")
    return prefixes


class _Walk:
    """Checks every command of a line, in every folder that an earlier `cd` could have left it in."""

    def __init__(self, checker: CallChecker) -> None:
        self._checker = checker
        self._budget = Budget()
        self._launches: list[Launch] = []
        self._refused: list[Refusal] = []

    def line(self, line: Line, cwd: str) -> list[Launch] | Refusal:
        """Raises TooBig."""
        states = [(cwd, True)]
        for step in line.steps or [Step(";", (Command(()),))]:
            states = self._step(step, states)
        if not self._refused:
            return self._launches
        blocked = [refusal for refusal in self._refused if refusal.kind == "blocked"]
        final = [refusal for refusal in self._refused if refusal.kind != "blocked"]
        return final[0] if final and all(refusal.approvable for refusal in blocked) else refusals.combined(blocked)

    def _step(self, step: Step, states: list[_State]) -> list[_State]:
        running = [state for state in states if step.condition in (";", "&&" if state[1] else "||")]
        after = [state for state in states if state not in running]
        # A step that cannot be reached must match all the same.
        folders = dict.fromkeys(cwd for cwd, _ in running or states)
        if len(folders) > _MOST_FOLDERS:
            raise TooBig(f"the line could be in more than {_MOST_FOLDERS} folders by then. Split it into several calls")
        for cwd in folders:
            verdicts = [self._command(command, cwd) for command in step.pipeline]
            if not running:
                continue
            if len(verdicts) == 1 and verdicts[0] and verdicts[0].argv[:1] == ("cd",):
                after += self._after_cd(verdicts[0].argv[1:], cwd)
            else:
                after += (cwd, True), (cwd, False)
        return list(dict.fromkeys(after))

    def _command(self, command: Command, cwd: str) -> Launch | None:
        self._budget.spend(_COMMAND_COST)
        verdict = self._checker.command(command, cwd, self._budget)
        if isinstance(verdict, Refusal):
            self._refused.append(verdict)
            return None
        self._launches.append(verdict)
        return verdict

    def _after_cd(self, args: tuple[str, ...], cwd: str) -> list[_State]:
        self._budget.spend(sum(5 * word.count("/") for word in args))
        try:
            return [(change_dir(args, cwd, self._checker.policy.environment.home), True)]
        except OSError as error:
            files_may_change = not all(launch.guarded for launch in self._launches)
            if isinstance(error, FileNotFoundError) and files_may_change:  # as in `mkdir x && cd x`
                return [(cwd, False), (os.path.normpath(os.path.join(cwd, error.filename)), True)]
            return [(cwd, False)]
