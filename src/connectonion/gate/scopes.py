"""Turn the paths that host.yaml gives each role into scopes, and set up the classifier of secrets for them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from connectonion.access.paths import Resolved, within
from connectonion.access.rules import SecretSettings
from connectonion.access.scope import Protected, Scope, real_paths
from connectonion.access.secrets import Secrets
from connectonion.config.settings import DEFAULT_READ, Role, Settings
from connectonion.gate.roles import LOGS


class Scopes:
    """Builds the scopes of one policy. `secrets` are the last policy's."""

    def __init__(
        self,
        settings: Settings,
        roles: Mapping[str | None, Role],
        in_use: Sequence[str | None],
        secrets: Secrets,
    ) -> None:
        self.settings, self._roles, self._in_use = settings, roles, in_use
        self.project, self.had_repository = secrets.project, _had_repository(secrets.project)
        self.secrets = secrets.under(self._secret_settings(), self._trees())

    def build(
        self, name: str | None, protected: Callable[[], Iterable[Protected]], *, may_write: bool, is_guest: bool
    ) -> Scope:
        """The scope of a role, or with None of callers who have none. `protected` gives what nobody may write."""
        role = self._roles[name]
        listed, write = self._real(role.read or (), name), self._real(role.write or (), name)
        has_default = role.read is None or DEFAULT_READ in role.read
        read = tuple(dict.fromkeys((*([self.project] if has_default else []), *listed, *write)))
        tokens = {each.from_env for each in role.credentials or ()}
        scope = Scope(
            self.secrets,
            read,
            write if may_write else (),
            role.network or False,
            denied_writes=(*self.settings.denied_writes, *role.denied_writes),
            is_guest=is_guest,
            env=role.env or (),
            pass_env=tuple(each for each in role.pass_env or () if each not in tokens),
            credentials=tuple(each.located(self.project) for each in role.credentials or ()),
            draft=bool(
                role.draft and may_write and any(within(r, self.project) or within(self.project, r) for r in write)
            ),
        )
        in_scope = (held for root in scope.write for held in protected() if within(held.path, root))
        scope = replace(scope, protected=tuple(held for held in in_scope if not scope.is_in_draft(held.path)))
        if has_default and name is None:
            if is_guest:
                return replace(scope, names_are_open=True)
            return replace(scope, read=None, sandbox_read=(*listed, *self._real([LOGS] if role.defaults else [], name)))
        return scope

    def swappable_paths(self, role: str | None) -> list[str]:
        """The paths of a role, as typed, that are left out since they go through a link that a caller can change."""
        typed = self._roles[role]
        paths = real_paths({*(typed.read or ()), *(typed.write or ())} - {DEFAULT_READ}, self.project)
        return [path for path, found in paths.items() if self._is_swappable(found, role)]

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
        tokens = [each.from_file for role in roles.values() for each in role.credentials or () if each.from_file]
        unreadable = (path for role in settings.roles.values() for path in role.denied_reads)
        hidden = (*settings.secrets, *settings.denied_reads, *unreadable, *dict.fromkeys(tokens))
        return SecretSettings(hidden, settings.public, tuple(denied), tuple(dict.fromkeys(writable)), repository)

    def _trees(self) -> list[str]:
        """The folders that are searched for secrets to any depth: the project, and every scope but `/`."""
        paths = [
            (name, (*(role.read or ()), *(role.write or ()))) for name in self._in_use if (role := self._roles[name])
        ]
        return [self.project, *(root for name, typed in paths for root in self._real(typed, name) if root != "/")]

    def _real(self, paths: Iterable[str], role: str | None) -> tuple[str, ...]:
        found = real_paths((path for path in paths if path != DEFAULT_READ), self.project).values()
        return tuple(dict.fromkeys(each.path for each in found if not self._is_swappable(each, role)))

    def _is_swappable(self, found: Resolved, role: str | None) -> bool:
        """Whether a scope's path goes through a link that a caller could point elsewhere."""
        typed = [path for name in (*self._in_use, role) for path in self._roles[name].write or ()]
        roots = [root.path for root in real_paths(typed, self.project).values()] if found.links else []
        return any(within(link, root) for link in found.links for root in roots)


@cache
def _had_repository(project: str) -> bool:
    """Whether the project had a `.git` when this process first looked. A later one may be a caller's."""
    return os.path.exists(os.path.join(project, ".git"))
