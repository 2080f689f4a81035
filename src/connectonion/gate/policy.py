"""Who gets what: each role's whitelist and scope, from host.yaml, the grants and the callers as they stand now."""

import math
import os
import platform
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from connectonion.access.paths import Resolved, within
from connectonion.access.rules import SecretSettings
from connectonion.access.scope import Protected, Scope, host_code, real_paths
from connectonion.access.secrets import Secrets
from connectonion.config.load import LiveSettings, settings_path
from connectonion.config.pattern import Pattern
from connectonion.config.settings import DEFAULT_READ, Entry, Role, Settings
from connectonion.core import store
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.core.result import SHELL_TOOL
from connectonion.core.text import printable, utc_time
from connectonion.gate import lint
from connectonion.gate.confinement import Support
from connectonion.gate.environment import Environment
from connectonion.gate.grants import Grant, fingerprint, grants_path, read_grants
from connectonion.gate.guards.shipped import switched_off
from connectonion.gate.roles import LOGS, OPERATOR_ENTRIES, resolve_role
from connectonion.gate.rules import GUARDED, WRITING_TOOLS, Rule, Whitelist, deciding, shipped_rules, to_rule
from connectonion.trust import store as trust_store

_REMEMBERED_CALLERS = 64
_STATUS = Pattern(SHELL_TOOL, ("co", "status"))  # the one part of the shipped list that payment buys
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
        self.had_repository = _had_repository(self.project)
        self.secrets = secrets.under(self._secret_settings(), self._trees())
        self._access: dict[tuple[str | None, bool, bool], Access] = {}
        self._expiries = sorted(rule.entry.expires_at or math.inf for rules in self._rules.values() for rule in rules)
        self._patterns: dict[tuple[Caller, int], list[str]] = {}

    @cached_property
    def support(self) -> Support:
        return self.probe()

    def _secret_settings(self) -> SecretSettings:
        settings, roles = self.settings, self._roles
        denied = dict.fromkeys((*settings.denied_writes, *(path for r in roles.values() for path in r.denied_writes)))
        writable = [
            root
            for name in self._in_use
            for root in self._real(roles[name].write or (), name)
            if not (roles[name].draft and within(root, self.project))
        ]
        repository = self.project if self.had_repository else None
        hidden = settings.secrets + settings.denied_reads
        return SecretSettings(hidden, settings.public, tuple(denied), tuple(dict.fromkeys(writable)), repository)

    def _trees(self) -> list[str]:
        """The folders that are searched for secrets to any depth: the project, and every scope but `/`."""
        paths = [
            (name, (*(role.read or ()), *(role.write or ()))) for name in self._in_use if (role := self._roles[name])
        ]
        return [self.project, *(root for name, typed in paths for root in self._real(typed, name) if root != "/")]

    def access(self, caller: Caller) -> Access:
        if caller.inside:
            return Access(_INSIDE, self.scope(caller.inside).for_sandbox())
        role = caller.role if caller.has_named_role else None
        may_write = caller.role != "paid" and not caller.is_stranger
        return self._access_of(role, may_write=may_write, is_guest=not caller.may_administer)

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

    def permits_tool(self, name: str, caller: Caller) -> bool:
        """Whether some call to it could pass."""
        if name == SHELL_TOOL:
            return bool(self.patterns(caller))
        whitelist, scope = self.access(caller)
        if name in WRITING_TOOLS and name not in self.own_tools and not scope.write:
            return False
        return any(grant.tool == name for grant in self._granted(caller)) or whitelist.offers(Pattern(name), caller)

    def patterns(self, caller: Caller) -> list[str]:
        """The commands that this caller may run. A real shell is `*`, and a sandboxed one adds what runs outside."""
        key = caller, bisect_right(self._expiries, time.time())  # each refusal asks, and only an expiry changes it
        if (patterns := self._patterns.get(key)) is None:
            if len(self._patterns) >= _REMEMBERED_CALLERS:
                self._patterns.clear()
            patterns = self._patterns[key] = self._list_patterns(caller)
        return list(patterns)

    def _list_patterns(self, caller: Caller) -> list[str]:
        whitelist, shell = self.access(caller).whitelist, self.shell(caller)
        granted = [str(grant.args.get("command", "")) for grant in self._granted(caller) if grant.tool == SHELL_TOOL]
        if shell and not (shell.entry.allowed and shell.entry.sandbox):
            return ["*"] if shell.entry.allowed else granted
        rules = whitelist.commands(caller)
        listed = [rule.pattern.command for rule in rules if not shell or rule.leaves_sandbox]
        if caller.role == "paid" and whitelist.offers(_STATUS, caller):
            listed.append(_STATUS.command)
        return list(dict.fromkeys(["*", *listed, *granted] if shell else [*listed, *granted]))

    def listing(self, caller: Caller) -> dict[str, Any]:
        """What a caller is told about itself, as JSON."""
        scope, shell = self.scope(caller), self.shell(caller)
        sandboxed_shell = bool(shell and shell.entry.allowed and shell.entry.sandbox)
        if sandboxed_shell:
            scope = scope.for_sandbox()
        write = tuple(root for root in scope.write if not scope.why_unwritable(root))
        return {
            "patterns": self.patterns(caller),
            "role": caller.role,
            "expires": caller.expires and utc_time(caller.expires),
            "scope": {"read": scope.read, "write": write, "network": scope.network},
            "draft": scope.draft,
            "no_history": self.secrets.why_no_history() if sandboxed_shell else None,
            "sandboxed_shell": sandboxed_shell,
            "effects": self._effects(caller),
            "project": self.project,
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        }

    def _effects(self, caller: Caller) -> str:
        """How far the effects of this caller's commands can reach: `none`, its `scope`, or `any`where."""
        (whitelist, scope), shell = self.access(caller), self.shell(caller)
        rules = [*whitelist.commands(caller), *([shell] if shell and shell.entry.allowed else [])]
        # Shipped entries only look, but for the browser, which a role lacks, and the test runners outside a sandbox.
        acting = [("co", "browser"), *([] if caller.has_named_role else [("co",)])]
        acting += [] if scope.is_guest else [("pytest",), ("npm", "test")]
        is_granted = any(grant.tool == SHELL_TOOL for grant in self._granted(caller))
        if is_granted or scope.network or any(rule.is_unconfined or rule.pattern.words[:2] in acting for rule in rules):
            return "any"
        return "scope" if scope.write else "none"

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
        lines = [
            *(f"{warning}." for warning in found),
            *switched_off(lambda name: self.environment.find_program(name, "/")),
        ]
        return tuple(map(printable, dict.fromkeys(lines)))

    def scope_warnings(self, role: str | None) -> list[str]:
        """For a role, or with None, for callers who have none."""
        who = f"the role `{role}`" if role else "callers with no role"
        typed = self._roles[role]
        paths = real_paths({*(typed.read or ()), *(typed.write or ())} - {DEFAULT_READ}, self.project)
        swappable = [path for path, found in paths.items() if self._is_swappable(found, role)]
        return [f"{who}: {warning}" for warning in lint.scope_warnings(self._access_of(role).scope, swappable)]

    def _names_a_program(self, rule: Rule) -> str | None:
        name = rule.pattern.tool.strip("*")
        is_known = name == SHELL_TOOL or name in self.own_tools or rule.pattern in GUARDED
        if is_known or not self.environment.find_program(name, "/"):
            return None
        return f"names a tool. If you mean the program, write `Bash({name} *)` or `Bash({name})`"

    def _granted(self, caller: Caller) -> Iterable[Grant]:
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
        return Access(Whitelist(rules), self._build_scope(name, role, may_write, is_guest))

    def _operators_rules(self, own: Iterable[Rule]) -> list[Rule]:
        """What the owner and admins get from the `operator` role, but for the entries that the owner's replace."""
        replaced = {rule.pattern for rule in own if rule.replaces_shipped}
        rules = (to_rule(entry) for entry in OPERATOR_ENTRIES if self.support.bubblewrap or not entry.sandbox)
        return [rule for rule in rules if rule.pattern not in replaced]

    def _build_scope(self, name: str | None, role: Role, may_write: bool, is_guest: bool) -> Scope:
        listed, write = self._real(role.read or (), name), self._real(role.write or (), name)
        has_default = role.read is None or DEFAULT_READ in role.read
        read = tuple(dict.fromkeys((*([self.project] if has_default else []), *listed, *write)))
        scope = Scope(
            self.secrets,
            read,
            write if may_write else (),
            role.network or False,
            denied_writes=(*self.settings.denied_writes, *role.denied_writes),
            is_guest=is_guest,
            draft=bool(
                role.draft and may_write and any(within(r, self.project) or within(self.project, r) for r in write)
            ),
        )
        protected = (held for root in scope.write for held in self._protected if within(held.path, root))
        scope = replace(scope, protected=tuple(held for held in protected if not scope.is_in_draft(held.path)))
        if has_default and name is None:
            if is_guest:
                return replace(scope, names_are_open=True)
            return replace(scope, read=None, sandbox_read=(*listed, *self._real([LOGS] if role.defaults else [], name)))
        return scope

    def _real(self, paths: Iterable[str], role: str | None) -> tuple[str, ...]:
        found = real_paths((path for path in paths if path != DEFAULT_READ), self.project).values()
        return tuple(dict.fromkeys(each.path for each in found if not self._is_swappable(each, role)))

    def _is_swappable(self, found: Resolved, role: str | None) -> bool:
        """Whether a scope's path goes through a link that a caller could point elsewhere."""
        typed = [path for name in (*self._in_use, role) for path in self._roles[name].write or ()]
        roots = [root.path for root in real_paths(typed, self.project).values()] if found.links else []
        return any(within(link, root) for link in found.links for root in roots)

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


class Gate:
    """Holds a project's current policy. The host's environment is captured once, at start."""

    def __init__(self, project: str, probe: Callable[[], Support], own_tools: Collection[str] = ()) -> None:
        project = os.path.realpath(project)
        self._lock = threading.Lock()
        self._settings = LiveSettings(project)
        self._grants = store.Watched([grants_path(project)], lambda: read_grants(project))
        self._roles = store.Watched([trust_store.path(project)], lambda: _roles_in_use(project))
        self._inputs = self._read()
        self._policy = make_policy(project, self._inputs[0], probe, frozenset(own_tools))
        files = settings_path(project), grants_path(project), trust_store.path(project)
        # The policy as it is now. Raises UserError while host.yaml or the grants are broken: there is no falling back.
        self.policy = store.Watched(files, self._update).get

    def _update(self) -> Policy:
        with self._lock:  # or a slow thread could put an older policy over a newer one
            settings, grants, roles = inputs = self._read()
            if settings is not self._inputs[0] or inputs[1:] != self._inputs[1:]:
                old = self._policy
                environment = old.environment.passing(settings.pass_env)
                self._policy = Policy(settings, old.secrets, environment, old.probe, grants, roles, old.own_tools)
                self._inputs = inputs
            return self._policy

    def _read(self) -> tuple[Settings, list[Grant], frozenset[str] | None]:
        return self._settings.get(), self._grants.get(), self._roles.get()


def make_policy(
    project: str,
    settings: Settings,
    probe: Callable[[], Support],
    own_tools: Collection[str] = (),
    code: Sequence[Protected] = (),
) -> Policy:
    """The policy that these settings would give in a project, with its grants and callers as they are now."""
    home = os.path.abspath(os.path.expanduser("~"))
    environment = Environment(dict(os.environ), home, settings.pass_env)
    grants, roles = read_grants(project), _roles_in_use(project)
    return Policy(settings, Secrets(project, home), environment, probe, grants, roles, own_tools, code)


@cache
def _had_repository(project: str) -> bool:
    """Whether the project had a `.git` when this process first looked. A later one may be a caller's."""
    return os.path.exists(os.path.join(project, ".git"))


def _roles_in_use(project: str) -> frozenset[str] | None:
    """None if the trust file is damaged, when every role must be taken to be in use."""
    try:
        return trust_store.TrustStore.read(project).roles_in_use()
    except UserError:
        return None
