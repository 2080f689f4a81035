"""A project's policy as its files have it now: host.yaml, the grants and the roles that callers hold."""

import os
import threading
from collections.abc import Callable, Collection, Sequence

from connectonion.access.scope import Protected
from connectonion.access.secrets import Secrets
from connectonion.config.load import LiveSettings, settings_path
from connectonion.config.settings import Settings
from connectonion.core import store
from connectonion.core.errors import UserError
from connectonion.gate.confinement import Support
from connectonion.gate.environment import Environment
from connectonion.gate.grants import Grant, grants_path, read_grants
from connectonion.gate.policy import Policy
from connectonion.trust import store as trust_store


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


def _roles_in_use(project: str) -> frozenset[str] | None:
    """The roles that callers and invites hold. None if the trust file is damaged: every role then counts as in use."""
    try:
        return trust_store.TrustStore.read(project).roles_in_use()
    except UserError:
        return None
