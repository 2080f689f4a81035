"""CommandChecker one command of a call: expand it, find its entry, and apply that entry's guard."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from connectonion.core.calls import Call
from connectonion.gate import own_cli, refusals
from connectonion.gate.environment import names_no_file
from connectonion.gate.guards.request import OutOfScope, Unsafe
from connectonion.gate.guards.shipped import guard
from connectonion.gate.policy import Policy
from connectonion.gate.rules import Rule
from connectonion.gate.secrets import SecretError
from connectonion.gate.verdict import Confinement, Launch, LaunchKind, Redirect, Refusal
from connectonion.shell.expand import Budget, Expander
from connectonion.shell.tree import Command

_LISTING = ("echo", "*")
_SOCKETS = ("/dev/tcp/", "/dev/udp/")  # to bash
_BUILTINS: dict[str, LaunchKind] = {"cd": "cd", "echo": "echo", "pwd": "pwd"}


class Allowed(NamedTuple):
    entries: tuple[str, ...]
    argv: tuple[str, ...]
    env: Mapping[str, str]
    confinement: Confinement = "none"
    owners: bool = False  # no guard vouches for it, so it may change files
    redirects: tuple[Redirect, ...] = ()


class CommandChecker:
    """`approval` names a human's yes, if there was one. A stored grant also outranks deny entries."""

    def __init__(self, call: Call, policy: Policy, approval: str | None = None, *, granted: bool = False) -> None:
        self.call = call
        self.policy = policy
        self._approval = approval
        self._granted = granted
        self._approved_steps: set[tuple[str, ...]] = set()

    def command(self, command: Command, cwd: str, budget: Budget) -> Allowed | Refusal:
        """Raises TooBig."""
        expander = Expander(self.policy.environment.variables, cwd, budget)
        verdict = self._expanded(command, cwd, expander)
        if isinstance(verdict, Refusal) and expander.has_looked and not self._may_see_names():
            # Or `x ~/*` would list a folder for a caller who may run nothing.
            return refusals.unexpanded(command, verdict)
        return verdict

    def launch(self, allowed: Allowed, cwd: str) -> Launch:
        argv = allowed.argv
        kind: LaunchKind = "program"
        if argv:
            kind = "co" if own_cli.runs_in_host(argv) else _BUILTINS.get(argv[0], "program")
        program = self.policy.environment.find_program(argv[0], cwd) if argv and kind == "program" else None
        scope = self.policy.scope(self.call.caller)
        if allowed.confinement == "sandbox":
            scope = scope.for_sandbox()
        return Launch(argv, kind, program, allowed.env, allowed.confinement, scope, allowed.redirects)

    def argv(self, argv: tuple[str, ...], cwd: str) -> Allowed | Refusal:
        rules = self._matching(argv)
        if isinstance(rules, Refusal):
            return rules
        if not argv or argv[0] == "cd":
            return self._without_program(argv)
        if argv[:2] == own_cli.BROWSER:
            return self._browser(argv)
        rule = self._choose(rules, argv)
        if isinstance(rule, Refusal):
            return self._unless_approved(rule, argv)
        if rule.entry.sandbox and not own_cli.runs_in_host(argv):
            return Allowed((rule.entry.pattern,), argv, self.policy.environment.minimal, "sandbox", owners=True)
        if not rule.guarded or argv[0] == "co":
            return self._as_owners(rule.entry.pattern, argv)
        try:
            executable = self.policy.environment.find_program(argv[0], cwd)
            guarded = guard(argv, cwd, self.policy.scope(self.call.caller), executable)
        except OutOfScope as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {reason}.")
        except SecretError as reason:
            return refusals.secret(argv, str(reason))
        except Unsafe as reason:
            return self._unless_approved(refusals.unsafe(argv, rule, str(reason)), argv)
        env = self.policy.environment.minimal
        confinement: Confinement = "wall" if guarded.sandboxed else "none"
        return Allowed((rule.entry.pattern,), guarded.argv, {**env, **guarded.env}, confinement)

    def late_step(self, argv: tuple[str, ...]) -> Refusal | None:
        """A `co` command that may not have been in the line, where an approver would have seen it."""
        if argv in self._approved_steps:
            return None
        verdict = CommandChecker(self.call, self.policy).argv(argv, self.policy.project)
        return verdict if isinstance(verdict, Refusal) else None

    def _may_see_names(self) -> bool:
        rules = self._matching(_LISTING)
        return isinstance(rules, list) and any(rule.is_for(self.call.caller) for rule in rules)

    def _expanded(self, command: Command, cwd: str, expander: Expander) -> Allowed | Refusal:
        argv = expander.arguments(command.words)
        allowed = self.argv(argv, cwd)
        if not command.prefixes and not command.redirections:
            return allowed
        # No approval lifts these two refusals, so they come first.
        prefixes = _prefixes(command, argv, expander)
        if isinstance(prefixes, Refusal):
            return prefixes
        redirects = self._redirects(command, cwd, expander)
        if isinstance(redirects, Refusal):
            return redirects
        if isinstance(allowed, Refusal):
            return allowed
        return allowed._replace(env={**allowed.env, **prefixes}, redirects=redirects)

    def _matching(self, argv: tuple[str, ...]) -> list[Rule] | Refusal:
        """The allow rules for these words, unless a deny rule matches too."""
        rules = []
        for rule in self.policy.rules.for_argv(argv):
            if rule.covers(self.call, argv):
                if rule.entry.allowed:
                    rules.append(rule)
                elif not self._granted:
                    return refusals.denied(refusals.shown(argv), rule)
        return rules

    def _choose(self, rules: Sequence[Rule], argv: tuple[str, ...]) -> Rule | Refusal:
        if not rules:
            return refusals.unlisted(argv)
        for rule in rules:
            if not rule.guarded:
                return rule
        if argv[0] == "co" and not own_cli.runs_in_host(argv):
            return refusals.unlisted(argv, "is beyond `co *`, which covers status, --version, --help and browser")
        for rule in rules:
            if rule.is_for(self.call.caller) or own_cli.is_status(argv):
                return rule
        return refusals.unlisted(argv, refusals.NOT_BOUGHT)

    def _without_program(self, argv: tuple[str, ...]) -> Allowed | Refusal:
        """`cd` and a lone redirect need no entry of their own, but with an empty whitelist nothing runs."""
        if argv[-1:] == ("-",):
            return refusals.unsupported("`cd -` is not supported, as no shell remembers the last folder. Name it.")
        caller = self.call.caller
        rules = self.policy.rules.for_commands
        if any(rule.entry.allowed and rule.covers_caller(caller) and rule.is_for(caller) for rule in rules):
            return Allowed(argv[:1], argv, self.policy.environment.minimal)
        refusal = refusals.unlisted(argv) if argv else refusals.blocked("The whitelist holds no command.")
        return self._unless_approved(refusal, argv)

    def _browser(self, argv: tuple[str, ...]) -> Allowed | Refusal:
        try:
            steps = own_cli.browser_steps(argv, self.policy.settings.browser_sites) or [(argv, False)]
        except own_cli.ClosedToCallers as reason:
            return refusals.blocked(f"{refusals.shown(argv)}: {reason}.")
        entries: list[str] = []
        refused: list[Refusal] = []
        for words, locked in steps:
            rule = self._browser_step(words, locked)
            if isinstance(rule, Rule):
                entries.append(rule.entry.pattern)
            elif self._approval and rule.approvable:
                entries.append(self._approval)
            else:
                refused.append(rule)
        if refused:
            return refusals.combined(refused)
        if self._approval:
            self._approved_steps.update(words for words, _ in steps)
        return Allowed(tuple(entries), argv, self.policy.environment.minimal)

    def _browser_step(self, words: tuple[str, ...], locked: bool) -> Rule | Refusal:
        rules = self._matching(words)
        if isinstance(rules, Refusal):
            return rules
        if locked:
            return next((rule for rule in rules if own_cli.unlocks(rule.pattern)), None) or refusals.locked(words)
        return self._choose(rules, words)

    def _unless_approved(self, refusal: Refusal, argv: tuple[str, ...]) -> Allowed | Refusal:
        return self._as_owners(self._approval, argv) if self._approval and refusal.approvable else refusal

    def _as_owners(self, entry: str, argv: tuple[str, ...]) -> Allowed:
        return Allowed((entry,), argv, self.policy.environment.for_owner, owners=True)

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


def _prefixes(command: Command, argv: tuple[str, ...], expander: Expander) -> dict[str, str] | Refusal:
    prefixes = {name: expander.text(word).removeprefix(f"{name}=") for name, word in command.prefixes}
    if prefixes and not argv:
        return refusals.unsupported("a variable assignment on its own is not supported. Put it in front of a command.")
    for name, value in prefixes.items():
        if not names_no_file(name, value):
            example = "Asia/Tokyo" if name == "TZ" else "C.UTF-8"
            return refusals.blocked(f"The prefix {refusals.shown([f'{name}={value}'])} must give a name, as {example}.")
    return prefixes
