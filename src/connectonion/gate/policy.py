"""The whitelist as it stands now: shipped entries, then the project's, then interactive grants."""

import os
import threading
from collections.abc import Iterable
from dataclasses import replace

from connectonion.config.live import LiveSettings
from connectonion.config.settings import Settings
from connectonion.core.calls import Call, Caller
from connectonion.core.text import printable
from connectonion.gate.environment import Environment
from connectonion.gate.grants import Grant, fingerprint, grants_path, read_grants
from connectonion.gate.guards.shipped import SHIPPED_PATTERNS, SHIPPED_TOOLS
from connectonion.gate.lint import hazard
from connectonion.gate.rules import Rule, Rules
from connectonion.gate.scope import Scope, build_scope, host_code
from connectonion.gate.secrets import Secrets
from connectonion.state import store


class Policy:
    """A snapshot: a call is judged by one policy from start to end."""

    def __init__(
        self, project: str, settings: Settings, grants: Iterable[Grant], secrets: Secrets, environment: Environment
    ) -> None:
        self.project = project
        self.settings = settings
        self.secrets = secrets
        self.environment = environment
        self.rules = Rules(settings.permissions, defaults=settings.defaults)
        self.warnings = settings.warnings + tuple(
            printable(f"host.yaml, line {rule.entry.line}: `{rule.entry.pattern}` {reason}.")
            for rule in self.rules.all
            if (reason := _surprise(rule))
        )
        protected = host_code(environment.minimal["PATH"].split(":")) if settings.scope.write else ()
        self._scope = build_scope(settings.scope, secrets, protected)
        self._grants: dict[str, dict[str, Grant]] = {}
        for grant in grants:
            self._grants.setdefault(grant.caller, {})[fingerprint(grant.tool, grant.args)] = grant

    def scope(self, caller: Caller) -> Scope:
        """What this caller may read, write and reach."""
        if caller.has_named_role:
            return Scope(self.secrets, read=())
        if caller.role == "paid" or caller.is_stranger:
            return replace(self._scope, write=(), protected=())
        return self._scope

    def grant_for(self, call: Call) -> Grant | None:
        grants = self._grants.get(call.caller.address)
        return grants.get(fingerprint(call.tool, call.args)) if grants else None

    def permits_tool(self, name: str, caller: Caller) -> bool:
        """Whether some call to it could pass."""
        if name == "bash":
            return bool(self.patterns(caller))
        granted = any(grant.tool == name for grant in self._granted(caller))
        return granted or any(self._is_open(rule, caller) for rule in self.rules.for_tool(name))

    def patterns(self, caller: Caller) -> list[str]:
        """The commands that this caller may run. A real shell is `*`."""
        granted = [str(grant.args.get("command", "")) for grant in self._granted(caller) if grant.tool == "bash"]
        shell = self.rules.for_tool("bash")
        if _refuses_outright(shell, caller):
            return granted
        if any(self._is_open(rule, caller) for rule in shell):
            return ["*"]
        listed = [rule.pattern.command for rule in self.rules.for_commands if self._is_open(rule, caller)]
        if caller.role == "paid" and self._offers_status(caller):
            listed.append("co status")
        return list(dict.fromkeys(listed + granted))

    def _granted(self, caller: Caller) -> Iterable[Grant]:
        return self._grants.get(caller.address, {}).values()

    def _offers_status(self, caller: Caller) -> bool:
        """The one part of the shipped list that payment buys."""
        rules = [rule for rule in self.rules.for_argv(("co", "status")) if rule.covers_caller(caller)]
        return any(rule.entry.allowed for rule in rules) and not _refuses_outright(rules, caller)

    def _is_open(self, rule: Rule, caller: Caller) -> bool:
        if not (rule.entry.allowed and rule.covers_caller(caller) and rule.is_for(caller)):
            return False
        pattern = rule.pattern
        if not pattern.is_command:
            return not _refuses_outright(self.rules.for_tool(pattern.tool), caller)
        wider = (other for other in self.rules.for_argv(pattern.words) if other.pattern.more or not pattern.more)
        return not _refuses_outright(wider, caller)


def _surprise(rule: Rule) -> str | None:
    """Where an entry allows more, or refuses less, than it seems to."""
    if rule.entry.allowed:
        return None if rule.guarded else hazard(rule.pattern)
    name = rule.pattern.tool
    if name in SHIPPED_TOOLS:
        return None
    if name.lower() in SHIPPED_TOOLS:
        return f"does not switch off the tool `{name.lower()}`. Write its name in lower case"
    if any(pattern.split()[0] == name for pattern in SHIPPED_PATTERNS):
        return f"names a tool, so the program still runs. To refuse that, write `Bash({name} *)`"
    return None


def _refuses_outright(rules: Iterable[Rule], caller: Caller) -> bool:
    return any(not rule.entry.allowed and not rule.entry.when and rule.covers_caller(caller) for rule in rules)


class Gate:
    """Holds a project's current policy. The host's environment is captured once, at start."""

    def __init__(self, project: str) -> None:
        self._project = os.path.realpath(project)
        self._home = os.path.abspath(os.path.expanduser("~"))
        self._host_env = dict(os.environ)
        self._lock = threading.Lock()
        self._live = LiveSettings(self._project)
        self._watched_grants = store.Watched([grants_path(self._project)], lambda: read_grants(self._project))
        settings = self._live.get()
        self._grants = self._watched_grants.get()
        self._policy = self._build(settings, self._grants, Secrets(self._project, self._home, settings.secrets))

    def policy(self) -> Policy:
        """Raises UserError while host.yaml or the grants are broken: there is no falling back."""
        with self._lock:  # or a slow thread could put an older policy over a newer one
            settings, grants, old = self._live.get(), self._watched_grants.get(), self._policy
            if settings is not old.settings or grants is not self._grants:
                same = settings.secrets == old.settings.secrets
                secrets = old.secrets if same else Secrets(self._project, self._home, settings.secrets)
                self._policy, self._grants = self._build(settings, grants, secrets), grants
            return self._policy

    def _build(self, settings: Settings, grants: list[Grant], secrets: Secrets) -> Policy:
        environment = Environment(self._host_env, self._home, settings.pass_env)
        return Policy(self._project, settings, grants, secrets, environment)
