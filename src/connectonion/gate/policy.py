"""The whitelist as it stands now: shipped entries, then the project's, then interactive grants."""

import os
import pwd
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from connectonion.config.load import LiveSettings
from connectonion.config.pattern import Pattern
from connectonion.config.settings import Settings
from connectonion.core.calls import SHELL_TOOL, Call, Caller
from connectonion.core.text import printable
from connectonion.gate.grants import Grant, fingerprint, grants_path, read_grants
from connectonion.gate.lint import surprise
from connectonion.gate.rules import Whitelist, deciding
from connectonion.gate.scope import Scope, build_scope, host_code
from connectonion.gate.secrets import Secrets
from connectonion.state import store

_INHERITED = ("USER", "LOGNAME", "LANG", "LANGUAGE", "TZ")
_REMEMBER_SECONDS = 1  # walking PATH costs as much as the rest of a check
_STATUS = Pattern(SHELL_TOOL, ("co", "status"))  # the one part of the shipped list that payment buys


class Environment:
    """What a command inherits: a minimal set of variables, and programs from fixed places."""

    def __init__(self, host: Mapping[str, str], home: str, pass_env: Sequence[str] = ()) -> None:
        # A relative entry would let a file in the caller's working folder pass for a listed program.
        absolute = [folder for folder in host.get("PATH", "").split(":") if folder.startswith("/")]
        folders = absolute or os.defpath.split(":")
        self._search = [os.path.join(folder, "") for folder in dict.fromkeys(folders)]
        inherited = {name: value for name, value in host.items() if name in _INHERITED or name.startswith("LC_")}
        self._found: dict[str, tuple[str, float]] = {}
        self.home = home
        self.minimal: Mapping[str, str] = {**inherited, "PATH": ":".join(folders), "HOME": home}
        self.variables: Mapping[str, str] = {**_set_by_bash(), **self.minimal}  # what `$NAME` can be in a line
        self.for_owner: Mapping[str, str] = {**{name: host[name] for name in pass_env if name in host}, **self.minimal}

    def find_program(self, name: str, cwd: str) -> str | None:
        if "/" in name:
            return os.path.join(cwd, name)
        now = time.monotonic()
        path, found_at = self._found.get(name, ("", 0.0))
        if path and now - found_at < _REMEMBER_SECONDS and os.access(path, os.X_OK):
            return path
        for folder in self._search:
            if os.access(folder + name, os.X_OK) and os.path.isfile(folder + name):
                self._found[name] = (folder + name, now)
                return folder + name
        return None


def _set_by_bash() -> dict[str, str]:
    try:
        shell = pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:
        shell = "/bin/sh"
    return {"SHELL": shell, "HOSTNAME": os.uname().nodename, "UID": str(os.getuid()), "EUID": str(os.geteuid())}


class Policy:
    """A snapshot: a call is judged by one policy from start to end."""

    def __init__(
        self, project: str, settings: Settings, grants: Iterable[Grant], secrets: Secrets, environment: Environment
    ) -> None:
        self.project = project
        self.settings = settings
        self.secrets = secrets
        self.environment = environment
        self.whitelist = Whitelist(settings.permissions, defaults=settings.defaults)
        self.warnings = settings.warnings + tuple(
            printable(f"host.yaml, line {rule.entry.line}: `{rule.entry.pattern}` {reason}.")
            for rule in self.whitelist.rules
            if (reason := surprise(rule))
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
        if name == SHELL_TOOL:
            return bool(self.patterns(caller))
        return any(grant.tool == name for grant in self._granted(caller)) or self.whitelist.offers(
            Pattern(name), caller
        )

    def patterns(self, caller: Caller) -> list[str]:
        """The commands that this caller may run. A real shell is `*`."""
        granted = [str(grant.args.get("command", "")) for grant in self._granted(caller) if grant.tool == SHELL_TOOL]
        if shell := deciding((rule for rule in self.whitelist.for_tool(SHELL_TOOL) if rule.binds(caller)), caller):
            return ["*"] if shell.entry.allowed else granted
        listed = [pattern.command for pattern in self.whitelist.commands(caller)]
        if caller.role == "paid" and self.whitelist.offers(_STATUS, caller):
            listed.append(_STATUS.command)
        return list(dict.fromkeys(listed + granted))

    def _granted(self, caller: Caller) -> Iterable[Grant]:
        return self._grants.get(caller.address, {}).values()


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
