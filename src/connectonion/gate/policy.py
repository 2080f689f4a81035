"""Who gets what: each role's whitelist and scope, from host.yaml, the grants and the callers as they stand now."""

import math
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from connectonion.access.ports import Ports
from connectonion.access.scope import Protected, Scope, host_code
from connectonion.access.secrets import Secrets
from connectonion.browser_grammar.callers import RemoteCaller
from connectonion.config.pattern import Pattern
from connectonion.config.reach import is_host
from connectonion.config.settings import Entry, Role, Settings
from connectonion.core.calls import NETWORK_TOOL, Call, Caller
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable
from connectonion.gate import lint
from connectonion.gate.confinement import Support
from connectonion.gate.environment import Environment
from connectonion.gate.grants import Grant, fingerprint
from connectonion.gate.guards.shipped import switched_off
from connectonion.gate.own_cli import browser_caller
from connectonion.gate.roles import OPERATOR_ENTRIES, resolve_role
from connectonion.gate.rules import GUARDED, WRITING_TOOLS, Rule, Whitelist, deciding, shipped_rules, to_rule
from connectonion.gate.scopes import Scopes
from connectonion.state.running import sandbox_ports_path

T = TypeVar("T")

_REMEMBERED_CALLERS = 64
_STATUS = Pattern(SHELL_TOOL, ("co", "status"))  # the only shipped entry that a paid caller gets
# What an admin may do under `--in`, whatever the whitelist says: use that caller's sandbox, and nothing outside it.
_INSIDE = Whitelist(
    [to_rule(Entry(SHELL_TOOL, sandbox=True)), *(rule for rule in shipped_rules((), ()) if not rule.pattern.is_command)]
)


class Access(NamedTuple):
    """What the callers of one role get."""

    whitelist: Whitelist
    scope: Scope


class Policy:
    """The settings, the grants and the roles in use at one moment. A call is judged by one policy from start to end.

    `own_tools` names the host's Python tools, which take the place of built-in tools with those names. `code` is
    where the host finds its code, if the host is another process. `secrets` are the last policy's, or new ones.
    `probe` finds out which kinds of confinement work.
    """

    def __init__(
        self,
        settings: Settings,
        secrets: Secrets,
        environment: Environment,
        probe: Callable[[], Support],
        grants: Iterable[Grant] = (),
        roles_in_use: Collection[str] | None = (),
        own_tools: Collection[str] = (),
        code: Sequence[Protected] = (),
    ) -> None:
        self.project, self._code, self.probe = secrets.project, code, probe
        self.settings, self.environment, self.own_tools = settings, environment, own_tools
        self._grants: dict[str, dict[str, Grant]] = {}
        for grant in grants:
            self._grants.setdefault(grant.caller, {})[fingerprint(grant.tool, grant.args)] = grant
        self._roles = {name: role for name in (None, *settings.role_names) if (role := resolve_role(settings, name))}
        self._in_use = [name for name in self._roles if name is None or roles_in_use is None or name in roles_in_use]
        # Each role's own entries as rules, with those at the top of the file under None.
        self._rules = {name: [*map(to_rule, role.permissions)] for name, role in self._roles.items()}
        self._scopes = Scopes(settings, self._roles, self._in_use, secrets)
        self.secrets, self.had_repository = self._scopes.secrets, self._scopes.had_repository
        self._access: dict[tuple[str | None, bool, bool], Access] = {}
        self._expiries = sorted(rule.entry.expires_at or math.inf for rules in self._rules.values() for rule in rules)
        self._commands: dict[tuple[Caller, int], list[Rule]] = {}
        self._patterns: dict[tuple[Caller, int], list[str]] = {}
        self._browser_callers: dict[tuple[Caller, int], RemoteCaller] = {}

    @cached_property
    def support(self) -> Support:
        return self.probe()

    def access(self, caller: Caller) -> Access:
        if caller.inside:
            return Access(_INSIDE, self.scope(caller.inside).for_sandbox())
        role = caller.role if caller.has_named_role else None
        may_write = caller.role != "paid" and not caller.is_stranger
        access = self._access_of(role, may_write=may_write, is_guest=not caller.may_administer)
        return self._with_granted_hosts(access, caller) if caller.address in self._grants else access

    def _with_granted_hosts(self, access: Access, caller: Caller) -> Access:
        """Add the hosts that `co approve` has listed for this caller."""
        granted = [str(grant.args.get("host")) for grant in self.granted(caller) if grant.tool == NETWORK_TOOL]
        hosts, network = tuple(filter(is_host, granted)), access.scope.network
        if not hosts or network is True:
            return access
        return access._replace(scope=replace(access.scope, network=(*(network or ()), *hosts)))

    def scope(self, caller: Caller) -> Scope:
        """What this caller may read, write and reach."""
        return self.access(caller).scope

    def knows_role(self, caller: Caller) -> bool:
        caller = caller.sandbox_owner
        return not caller.has_named_role or caller.role in self._roles

    def grant_for(self, call: Call) -> Grant | None:
        grants = None if call.caller.inside else self._grants.get(call.caller.address)
        return grants.get(fingerprint(call.tool, call.args)) if grants else None

    def shell(self, caller: Caller) -> Rule | None:
        """The entry that gives this caller a real bash, or that switches every command off."""
        rules = self.access(caller).whitelist.for_tool(SHELL_TOOL)
        return deciding((rule for rule in rules if rule.binds(caller) and not rule.entry.input_only), caller)

    def roles_with_a_shell(self, role: str | None) -> list[str]:
        """Of this role, or with None of all in use, those that have a real bash. `trusted` stands for no role."""
        names = [name or "trusted" for name in ([role] if role else self._in_use)]
        return [name for name in names if (shell := self.shell(Caller("", name))) and shell.entry.allowed]

    def has_login(self, caller: Caller) -> bool:
        """Whether this caller has a real bash outside the sandbox."""
        shell = self.shell(caller)
        return shell is not None and shell.is_unconfined

    def has_sandboxed_shell(self, caller: Caller) -> bool:
        shell = self.shell(caller)
        return bool(shell and shell.entry.allowed and shell.entry.sandbox)

    def works_in_sandbox(self, caller: Caller) -> bool:
        """Whether this caller's file tools and copies see what its sandbox sees."""
        can_have_one = self.support.bubblewrap and not self.has_login(caller)
        return bool(can_have_one and (self.scope(caller).draft or self.has_sandboxed_shell(caller)))

    def ports(self, caller: Caller) -> Ports:
        """What this caller may forward. Under `--in`, that is what the sandbox's own caller may."""
        owner = caller.sandbox_owner
        if not caller.inside and (caller.may_administer or self.has_login(caller)):
            return Ports(caller.role if caller.may_administer else "login")
        name = owner.role if owner.has_named_role else None
        is_chosen = owner.role != "paid" and not owner.is_stranger
        role = self._roles.get(name, Role()) if is_chosen else Role()
        shell, shares_network = self.shell(caller), self.scope(caller).network is True
        has_sandbox = bool(shell and shell.entry.allowed and shell.entry.sandbox)
        if not has_sandbox and not shares_network:  # on the host's network, `localhost` would open every port
            # Shipped entries start no server. If they counted, every guest would have a sandbox.
            own = (rule for rule in self._rules.get(name, ()) if rule.entry.sandbox and rule.entry.line)
            has_sandbox = any(
                rule.entry.allowed and rule.binds(caller) and not rule.why_withheld(caller) for rule in own
            )
        return Ports(
            None,
            role.forward or (),
            role.listen or (),
            has_sandbox,
            shares_network,
            bool(caller.inside),
            name,
            is_chosen,
        )

    def browser_caller(self, caller: Caller) -> RemoteCaller:
        """Whose browser the caller drives, and what it may load there. Every route to a browser asks this."""
        return self._remembered(self._browser_callers, caller, self._make_browser_caller)

    def _make_browser_caller(self, caller: Caller) -> RemoteCaller:
        sandbox = self._sandbox_ports if self.ports(caller).has_sandbox else None
        return browser_caller(caller, self.settings.browser, self.project, sandbox)

    @cached_property
    def _sandbox_ports(self) -> str:
        return sandbox_ports_path(self.project)

    def permits_tool(self, name: str, caller: Caller) -> bool:
        """Whether some call to it could pass."""
        if name == SHELL_TOOL:
            return bool(self.patterns(caller))
        whitelist, scope = self.access(caller)
        if name in WRITING_TOOLS and name not in self.own_tools and not scope.write:
            return False
        return any(grant.tool == name for grant in self.granted(caller)) or whitelist.offers(Pattern(name), caller)

    def commands(self, caller: Caller) -> list[Rule]:
        """The entries that let this caller run a command. Do not change the list."""
        return self._remembered(self._commands, caller, lambda _: [*self.access(caller).whitelist.commands(caller)])

    def patterns(self, caller: Caller) -> list[str]:
        """The patterns of the commands that this caller may run.

        A real shell is `*`. With a sandboxed one, the commands that run outside the sandbox are listed too.
        """
        return list(self._remembered(self._patterns, caller, self._list_patterns))

    def _remembered(self, answers: dict[tuple[Caller, int], T], caller: Caller, work_out: Callable[[Caller], T]) -> T:
        """`work_out(caller)`, cached in `answers`. Within one policy, an answer changes only when an entry expires."""
        key = caller, bisect_right(self._expiries, time.time())
        if (answer := answers.get(key)) is None:
            if len(answers) >= _REMEMBERED_CALLERS:
                answers.clear()
            answer = answers[key] = work_out(caller)
        return answer

    def _list_patterns(self, caller: Caller) -> list[str]:
        whitelist, shell = self.access(caller).whitelist, self.shell(caller)
        granted = [str(grant.args.get("command", "")) for grant in self.granted(caller) if grant.tool == SHELL_TOOL]
        if shell and not (shell.entry.allowed and shell.entry.sandbox):
            return ["*"] if shell.entry.allowed else granted
        rules = self.commands(caller)
        listed = [rule.pattern.command for rule in rules if not shell or rule.leaves_sandbox]
        if caller.role == "paid" and whitelist.offers(_STATUS, caller):
            listed.append(_STATUS.command)
        return list(dict.fromkeys(["*", *listed, *granted] if shell else [*listed, *granted]))

    @cached_property
    def writers(self) -> list[Scope]:
        """The scopes of writable roles that any caller or open invite holds, even one that has expired."""
        return [self._access_of(name).scope for name in self._in_use if self._roles[name].write]

    @cached_property
    def uses_sandbox(self) -> bool:
        """Whether some caller has an entry that needs the sandbox."""
        has_entry = any(entry.sandbox for name in self._in_use for entry in self._roles[name].permissions)
        return has_entry or bool(self.writers) or len(self._in_use) > 1

    @property
    def warnings(self) -> tuple[str, ...]:
        """All that the owner is told at start."""
        return (*self.settings.warnings, *self.lint_warnings)

    @cached_property
    def lint_warnings(self) -> tuple[str, ...]:
        """Where valid entries and scopes give more, or less, than they seem to."""
        written = dict.fromkeys((None, *self.settings.roles))
        found = [
            f"host.yaml, line {rule.entry.line}: `{rule.entry.pattern}` {reason}"
            for name in written
            for rule in self._rules[name]
            if rule.entry.line and (reason := lint.entry_warning(rule) or self._names_a_program(rule))
        ]
        for name in dict.fromkeys((*written, *self._in_use)):
            found += self.scope_warnings(name)
        found += lint.slips(self.project, self.settings)
        lines = [
            *(f"{warning}." for warning in found),
            *switched_off(lambda name: self.environment.find_program(name, "/")),
        ]
        return tuple(map(printable, dict.fromkeys(lines)))

    def scope_warnings(self, role: str | None) -> list[str]:
        """The warnings about a role's scope, or with None, about that of callers who have no role."""
        who = f"the role `{role}`" if role else "callers with no role"
        swappable = self._scopes.swappable_paths(role)
        return [f"{who}: {warning}" for warning in lint.scope_warnings(self._access_of(role).scope, swappable)]

    def _names_a_program(self, rule: Rule) -> str | None:
        name = rule.pattern.tool
        is_known = name == SHELL_TOOL or name in self.own_tools or rule.pattern in GUARDED
        if is_known or not rule.entry.allowed or not self.environment.find_program(name, "/"):
            return None
        return f"names a tool. If you mean the program, write `Bash({name} *)` or `Bash({name})`"

    def granted(self, caller: Caller) -> Iterable[Grant]:
        return self._grants.get(caller.address, {}).values() if self.knows_role(caller) else ()

    def _access_of(self, role: str | None, *, may_write: bool = True, is_guest: bool = True) -> Access:
        if (key := (role, may_write, is_guest)) not in self._access:
            self._access[key] = self._build_access(*key)
        return self._access[key]

    def _build_access(self, name: str | None, may_write: bool, is_guest: bool) -> Access:
        role = self._roles.get(name)
        if role is None:
            return Access(Whitelist([]), Scope(self.secrets, read=()))
        rules = list(self._rules[name])
        if role.defaults:
            # No scope binds the host's own tools, so a shipped entry never gives one that writes, or any to a role.
            without = [tool for tool in self.own_tools if name or tool in WRITING_TOOLS]
            rules += shipped_rules(rules, without)
            if not is_guest:
                rules += self._operators_rules(rules)
        if name:
            rules += [rule for rule in self._rules[None] if rule.entry.callers or not rule.entry.allowed]
        return Access(
            Whitelist(rules), self._scopes.build(name, lambda: self._protected, may_write=may_write, is_guest=is_guest)
        )

    def _operators_rules(self, own: Iterable[Rule]) -> list[Rule]:
        """The `operator` role's entries, which the owner and admins get too, less those that host.yaml replaces."""
        replaced = {rule.pattern for rule in own if rule.replaces_shipped}
        rules = (to_rule(entry) for entry in OPERATOR_ENTRIES if self.support.bubblewrap or not entry.sandbox)
        return [rule for rule in rules if rule.pattern not in replaced]

    @cached_property
    def code(self) -> Sequence[Protected]:
        """The host's script, the folders that it imports from, and those on its PATH."""
        return self._code or host_code(self.environment.minimal["PATH"].split(":"))

    @cached_property
    def _protected(self) -> tuple[Protected, ...]:
        """The host's own code, and the programs that unsandboxed entries start."""
        found = list(self.code)
        for rules in self._rules.values():
            for rule in rules:
                if rule.is_unconfined and rule.pattern.words:
                    files = self.environment.first_code_of(rule.pattern.words, self.project)
                    reason = f"`{rule.pattern}` runs it outside the sandbox"
                    found += (Protected(file, reason) for file in files if os.path.isfile(file))
        return tuple({held.path: held for held in reversed(found)}.values())
