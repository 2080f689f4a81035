"""Decide whether a call may run. The answer is a permit, which holds exactly what runs, or a refusal.

A command line is checked whole before any of it runs, and each command again as it starts.
"""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError
from connectonion.browser_grammar.url_policy import BrowserRefusal
from connectonion.core.calls import Call
from connectonion.core.result import SHELL_TOOL
from connectonion.gate import confinement, containment, machine, own_cli, refusals
from connectonion.gate.deliveries import why_undelivered
from connectonion.gate.guards.request import OutOfScope, Unsafe
from connectonion.gate.guards.shipped import guard
from connectonion.gate.permit import Confinement, Launch, LaunchKind, LinePermit, Refusal, ToolPermit
from connectonion.gate.policy import Policy
from connectonion.gate.rules import Rule, deciding
from connectonion.gate.surroundings import checked_prefixes, checked_redirects
from connectonion.gate.tool_paths import path_refusal
from connectonion.gate.walk import LineWalk
from connectonion.shell.builtins import change_dir
from connectonion.shell.expand import Budget, Expander
from connectonion.shell.parse import check_text, parse
from connectonion.shell.tree import Command, Line, Malformed, Step, TooBig, Unsupported

# Upstream's tool also takes `timeout`. Here the call's own deadline does that job.
_LINE_ARGUMENTS = frozenset({"command", "cwd", "description", "timeout"})
_WHOLE_LINE = Line((Step(";", (Command((SHELL_TOOL,)),)),))
_BUILTINS: dict[str, LaunchKind] = {"cd": "cd", "echo": "echo", "pwd": "pwd"}
_LISTING = ("echo", "*")


def check(call: Call, policy: Policy, *, approved: bool = False) -> ToolPermit | LinePermit | Refusal:
    """Check any call. `approved` says that a human said yes, which lifts only the refusals marked `approvable`."""
    return (check_line if call.tool == SHELL_TOOL else check_tool)(call, policy, approved=approved)


def check_line(call: Call, policy: Policy, *, approved: bool = False) -> LinePermit | Refusal:
    return _unknown_role(call, policy) or _checker(call, policy, approved).line()


def check_tool(call: Call, policy: Policy, *, approved: bool = False) -> ToolPermit | Refusal:
    return _unknown_role(call, policy) or _checker(call, policy, approved).tool()


def _unknown_role(call: Call, policy: Policy) -> Refusal | None:
    if policy.knows_role(call.caller):
        return None
    return refusals.blocked(f"This caller's role, `{call.caller.role}`, is not in host.yaml, so it gets nothing.")


def _checker(call: Call, policy: Policy, approved: bool) -> "CallChecker":
    grant = policy.grant_for(call)
    approval = f"grant {grant.id}" if grant else "approved" if approved else None
    return CallChecker(call, policy, approval, granted=grant is not None)


class CallChecker:
    """Checks one call: finds the entry for its tool or for each of its commands, and applies that entry's guard.

    `approval` is the log's name for a human's yes, if there was one. A stored grant also outranks deny entries.
    """

    def __init__(self, call: Call, policy: Policy, approval: str | None = None, *, granted: bool = False) -> None:
        self.call, self.policy = call, policy
        self._whitelist, self._scope = policy.access(call.caller)
        self._approval, self._granted = approval, granted
        self._approved_steps: set[tuple[str, ...]] = set()

    @property
    def _advisor(self) -> refusals.Advisor:
        return refusals.Advisor(self.call.caller, self.policy)

    def tool(self) -> ToolPermit | Refusal:
        name, rules = self.call.tool, self._whitelist.for_tool(self.call.tool)
        rule = self._deciding(rules)
        if rule and not rule.entry.allowed:
            return refusals.denied(f"The tool `{name}`", rule)
        entry = rule.entry.pattern if rule else self._approval
        if entry is None:
            is_narrowed = any(rule.entry.when and rule.binds(self.call.caller) for rule in rules)
            return self._advisor.unlisted_tool(name, self._why_unlisted(rules), is_narrowed=is_narrowed)
        return path_refusal(self.call, self.policy) or ToolPermit(self.call, entry, self._scope)

    def line(self) -> LinePermit | Refusal:
        shell = self._deciding(self._whitelist.for_tool(SHELL_TOOL))
        if shell and not shell.entry.allowed:
            return refusals.denied("Every command", shell)
        if wrong := _wrong_arguments(self.call.args):
            return refusals.failed(f"wrong arguments for bash(command, cwd=None, description=None): {wrong}")
        try:
            most = self.policy.settings.limits.command_bytes
            for text in filter(None, (self.call.args["command"], self.call.args.get("cwd"))):
                if len(text) > most or len(text.encode(errors="replace")) > most:
                    raise TooBig(f"the command line is longer than {most} bytes (limits: command_bytes)")
                check_text(text)
            if shell is None:
                verdict = self._by_commands(self._parsed())
                if isinstance(verdict, Refusal) and self.call.args["command"].endswith(("\r", "\r\n")):
                    return refusals.blaming_line_end(verdict)
                return verdict
            return (shell.entry.sandbox and self._outside_shell()) or self._in_shell(shell)
        except Malformed as typo:  # a real shell would not help, so none is suggested
            return refusals.blocked(str(typo))
        except Unsupported as syntax:
            return self._advisor.unsupported(str(syntax), self.call.args["command"])
        except TooBig as limit:
            return refusals.over_limit(str(limit))

    def _parsed(self) -> Line:
        return parse(self.call.args["command"], self.policy.settings.limits.subcommands)

    def _outside_shell(self) -> LinePermit | None:
        """The permit of a line that runs outside its caller's sandboxed bash, or None if it goes to that bash.

        A line runs outside if each command matches an entry, and at least one of them cannot work in the sandbox: `co`,
        an unsandboxed entry of the owner's, or one of the operator's programs.
        """
        rules = self._whitelist.leaving_sandbox
        programs = {("co",), *(rule.pattern.words[:1] for rule in rules)}
        entries = {self._approval, *(rule.entry.pattern for rule in rules)}

        def is_outside(launch: Launch) -> bool:
            return launch.kind == "co" or (launch.confinement != "sandbox" and not entries.isdisjoint(launch.entries))

        with suppress(Unsupported, TooBig):
            line = self._parsed()
            firsts = [command.words[0] for step in line.steps for command in step.pipeline if command.words]
            if self._approval or () in programs or any(not isinstance(w, str) or (w,) in programs for w in firsts):
                permit = self._by_commands(line)
                if isinstance(permit, LinePermit) and any(map(is_outside, permit.launches)):
                    return permit
        return None

    def _in_shell(self, rule: Rule) -> LinePermit | Refusal:
        """Hand the whole line to a real bash."""
        command, folder = self.call.args["command"], self.call.args.get("cwd")
        cwd: str | Refusal = self.policy.project
        if not rule.entry.sandbox:
            cwd = self._starting_folder(check_cd=False)
        elif folder:  # let bash change to it, since it may exist only in the sandbox
            path = f"~/{shlex.quote(folder[2:])}" if folder.partition(os.sep)[0] == "~" else shlex.quote(folder)
            command = f"cd -- {path} || exit; {command}"
        if isinstance(cwd, Refusal):
            return cwd
        unguarded = self._unguarded(rule, (SHELL_TOOL, "-c", "--", command), cwd)
        if isinstance(unguarded, Refusal):
            return unguarded
        launch, entry = unguarded._replace(allows_terminal=True), rule.entry.pattern
        return LinePermit(self.call, entry, self._scope, _WHOLE_LINE, cwd, lambda *_: launch, self._late, (launch,))

    def _by_commands(self, line: Line) -> LinePermit | Refusal:
        if rule := self._deciding(self._whitelist.for_line(self.call.args["command"])):
            return refusals.denied("This line", rule)
        cwd = self._starting_folder(check_cd=True)
        if isinstance(cwd, Refusal):
            return cwd
        launches = LineWalk(self.command, self.policy.environment.home).line(line, cwd)
        if isinstance(launches, Refusal):
            return launches
        entries = ", ".join(dict.fromkeys([entry for launch in launches for entry in launch.entries]))
        return LinePermit(self.call, entries, self._scope, line, cwd, self._again, self._late, launches)

    def _starting_folder(self, *, check_cd: bool) -> str | Refusal:
        """The folder in which the line starts. The `cwd` argument acts as a leading `cd`."""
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
        """Check a browser step that turns up as the line runs. An approval covers only those that the approver saw."""
        if tuple(argv) in self._approved_steps:
            return None
        verdict = CallChecker(self.call, self.policy).argv(tuple(argv), self.policy.project)
        return verdict if isinstance(verdict, Refusal) else None

    def command(self, command: Command, cwd: str, budget: Budget, scope: Scope | None = None) -> Launch | Refusal:
        """Expand one command and check it. Globs look only inside `scope`, by default the caller's. Raises TooBig."""
        scope = scope or self._scope
        may_list = None if scope.lists_everything else lambda folder: scope.why_unlisted(folder) is None
        expander = Expander(self.policy.environment.variables, cwd, budget, may_list)
        verdict = self._expanded(command, cwd, expander)
        if not expander.has_looked:
            return verdict
        if isinstance(verdict, Launch) and verdict.confinement == "sandbox" and scope.draft:
            return refusals.blocked("Here a glob would list the project, and not your draft. Name the files.")
        if isinstance(verdict, Launch):
            # A sandbox shows fewer folders, so expand again.
            is_narrower = scope.lists_everything and not verdict.scope.lists_everything
            return self.command(command, cwd, budget, verdict.scope) if is_narrower else verdict
        echo = self._deciding(self._whitelist.for_argv(_LISTING), _LISTING)
        # The refusal of `x ~/*` must not list a folder for a caller who could not do that with `echo`.
        may_see_names = echo and echo.entry.allowed and not echo.entry.sandbox
        return verdict if may_see_names else self._advisor.unexpanded(command, verdict)

    def _expanded(self, command: Command, cwd: str, expander: Expander) -> Launch | Refusal:
        argv = expander.arguments(command.words)
        launch = self.argv(argv, cwd)
        if not command.prefixes and not command.redirections:
            return launch
        # No approval lifts these two refusals, so they come first.
        prefixes = checked_prefixes(command, argv, expander)
        if isinstance(prefixes, Refusal):
            return prefixes
        redirects = checked_redirects(
            command, cwd, expander, launch.scope if isinstance(launch, Launch) else self._scope, self._advisor
        )
        if isinstance(redirects, Refusal):
            return redirects
        if isinstance(launch, Refusal):
            return launch
        return launch._replace(env={**launch.env, **prefixes}, redirects=redirects)

    def argv(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        """Check one command's expanded words."""
        verdict = self._listed(argv, cwd)
        if isinstance(verdict, Refusal) and verdict.approvable and self._approval:
            verdict = self._launch((self._approval,), argv, cwd, self.policy.environment.for_owner, guarded=False)
        if isinstance(verdict, Launch) and (why := containment.why_not_outside(verdict, cwd, self.policy)):
            return self._advisor.way_out(argv, why)
        return verdict

    def _listed(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        rules = self._whitelist.for_argv(argv)
        rule = self._deciding(rules, argv)
        if rule and not rule.entry.allowed:
            return refusals.denied(refusals.shown(argv), rule)
        if not argv or argv[0] == "cd":
            return self._without_program(argv, cwd)
        if argv[:2] == own_cli.BROWSER:
            return self._browser(argv, cwd)
        if rule is None and argv[:2] == own_cli.SANDBOX:  # whoever may fill a sandbox may empty it
            shell = self.policy.shell(self.call.caller)
            usable = (*self._whitelist.commands(self.call.caller), *([shell] if shell and shell.entry.allowed else []))
            rule = next((each for each in usable if each.entry.sandbox), None)
        if rule is None:
            return self._advisor.unlisted(argv, self._why_unlisted(rules, argv))
        if rule.entry.sandbox and (part := machine.misled_part(argv)):
            return self._advisor.misled(argv, rule, part)
        if not rule.guarded or argv[0] == "co":
            return self._unguarded(rule, argv, cwd)
        program = self.policy.environment.find_program(argv[0], cwd)
        try:
            guarded = guard(argv, cwd, self._scope, program)
        except OutOfScope as reason:
            return self._advisor.out_of_scope(f"{refusals.shown(argv)}: {reason}", "read")
        except SecretError as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {str(reason).rstrip('.')}.")
        except Unsafe as reason:
            return self._advisor.unsafe(argv, rule, str(reason))
        env = {**self.policy.environment.minimal, **guarded.env}
        if rule.leaves_sandbox:  # an operator's program, such as `systemctl --user`
            env |= self.policy.environment.user_services
        repository = containment.writable_repository(argv, cwd, self._scope, self.policy)
        confined = self._confinement(confinement.Needs(False, guarded, rule.leaves_sandbox, repository))
        if isinstance(confined, Refusal):
            return confined
        if confined == "sandbox" and self._scope.draft:  # run it as typed: the guard saw the project, not the draft
            return self._launch((rule.entry.pattern,), argv, cwd, env, confined, terminal=rule.entry.tty)
        launch = self._launch((rule.entry.pattern,), guarded.argv, cwd, env, confined, terminal=rule.entry.tty)
        if not (guarded.notice or guarded.masking):
            return launch
        return launch._replace(
            notice=guarded.notice,
            success_code=guarded.success_code,
            prefers_stdin=guarded.prefers_stdin,
            masking=guarded.masking,
        )

    def _confinement(self, needs: confinement.Needs) -> Confinement | Refusal:
        policy = self.policy
        return confinement.choose(needs, self._scope, policy.writers, policy.settings.sandbox, policy.support)

    def _deciding(self, rules: Sequence[Rule], argv: tuple[str, ...] | None = None) -> Rule | None:
        """Of the rules that match a command's words, or with None its tool, the one that decides this call."""
        if not rules:
            return None
        covering = [
            rule for rule in rules if rule.covers(self.call, argv) and (rule.entry.allowed or not self._granted)
        ]
        return deciding(covering, self.call.caller, argv or ())

    def _why_unlisted(self, rules: Iterable[Rule], argv: tuple[str, ...] = ()) -> str:
        caller = self.call.caller
        for rule in rules:
            if rule.entry.allowed and rule.is_for(caller):
                if rule.has_expired:
                    return refusals.expired(rule)
                if why := rule.why_withheld(caller, argv):
                    return why
                if rule.entry.when and not argv:
                    return f"is permitted only with {', '.join(map('='.join, rule.entry.when.items()))}"
        shell = [rule for rule in self._whitelist.for_tool(SHELL_TOOL) if rule.has_expired] if argv else []
        return self._why_unlisted(shell) if shell else "matches no entry"

    def _without_program(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        """Check `cd` or a lone redirect. Neither needs an entry, but with an empty whitelist nothing runs."""
        if argv[-1:] == ("-",):
            return refusals.blocked("`cd -` is not supported, as no shell remembers the last folder. Name it.")
        if any(self._whitelist.commands(self.call.caller)):
            return self._launch(argv[:1], argv, cwd, self.policy.environment.minimal)
        return refusals.blocked("The whitelist holds no command.", approvable=bool(argv))

    def _browser(self, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        caller = self.policy.browser_caller(self.call.caller)
        try:
            command = own_cli.browser_command(argv, caller.url_policy)
        except BrowserRefusal as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {reason}.")
        steps = [(step.words, step.locked) for step in command.steps] if command else [(argv, False)]
        verdicts = [self._browser_step(words, locked) for words, locked in steps]
        refused = [verdict for verdict in verdicts if isinstance(verdict, Refusal)]
        if refused and not (self._approval and all(refusal.approvable for refusal in refused)):
            return refusals.combined(refused)
        if self._approval:
            self._approved_steps.update(words for words, _ in steps)
        entries = tuple(rule.entry.pattern if isinstance(rule, Rule) else str(self._approval) for rule in verdicts)
        return Launch(entries, argv, "co", None, {}, "none", self._scope, browser=command)

    def _browser_step(self, words: tuple[str, ...], locked: bool) -> Rule | Refusal:
        rules = self._whitelist.for_argv(words)
        if locked:
            rules = [rule for rule in rules if not rule.entry.allowed or own_cli.unlocks(rule.pattern)]
        if rule := self._deciding(rules, words):
            return rule if rule.entry.allowed else refusals.denied(refusals.shown(words), rule)
        return (
            self._advisor.locked(words) if locked else self._advisor.unlisted(words, self._why_unlisted(rules, words))
        )

    def _unguarded(self, rule: Rule, argv: tuple[str, ...], cwd: str) -> Launch | Refusal:
        entries, environment = (rule.entry.pattern,), self.policy.environment
        if rule.entry.sandbox:
            if isinstance(refusal := self._confinement(confinement.Needs(sandbox=True)), Refusal):
                return refusal
            if not self.policy.works_in_sandbox(self.call.caller) and (why := why_undelivered(argv, cwd, self._scope)):
                return self._advisor.out_of_scope(why, "write")
            return self._launch(entries, argv, cwd, environment.minimal, "sandbox", guarded=False, terminal=True)
        return self._launch(entries, argv, cwd, environment.for_owner, guarded=False, terminal=rule.entry.tty)

    def _launch(
        self,
        entries: tuple[str, ...],
        argv: tuple[str, ...],
        cwd: str,
        env: Mapping[str, str],
        confined: Confinement = "none",
        *,
        guarded: bool = True,
        terminal: bool = False,
    ) -> Launch:
        kind: LaunchKind = "program"
        if argv:
            kind = "co" if own_cli.runs_in_host(argv) else _BUILTINS.get(argv[0], "program")
        program = self.policy.environment.find_program(argv[0], cwd) if argv and kind == "program" else None
        scope = self._scope.for_sandbox() if confined == "sandbox" else self._scope
        if confined == "sandbox" and (scope.env or scope.pass_env):
            env = {**env, **self.policy.environment.of_role(scope.env, scope.pass_env)}
        return Launch(entries, argv, kind, program, env, confined, scope, guarded, terminal)


def _wrong_arguments(args: Mapping[str, object]) -> str | None:
    if unknown := args.keys() - _LINE_ARGUMENTS:
        return f"there is no argument {min(unknown)[:80]!r}"
    if not isinstance(args.get("command"), str):
        return "`command` must be a string" if "command" in args else "`command` is missing"
    return None if isinstance(args.get("cwd"), str | None) else "`cwd` must be a string"
