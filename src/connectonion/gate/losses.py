"""Find out whether an edit of host.yaml takes something from a caller. Only such an edit ends its sandbox."""

import glob
import os
from collections.abc import Iterable

from connectonion.access.paths import within
from connectonion.access.scope import SYSTEM_PATHS, Scope
from connectonion.config.settings import Limits
from connectonion.core.calls import Caller
from connectonion.gate.policy import Policy

_LIMITS = ("sandbox_processes", "sandbox_memory_bytes", "sandbox_tmp_bytes")


def loss(old: Policy, before: Caller, new: Policy, after: Caller) -> str | None:
    """What a caller loses between two policies, in words that follow "it lost". None if it loses nothing."""
    scopes = old.scope(before).for_sandbox(), new.scope(after).for_sandbox()
    return sandbox_loss(*scopes, old.settings.limits, new.settings.limits) or _command_loss(old, before, new, after)


def _command_loss(old: Policy, before: Caller, new: Policy, after: Caller) -> str | None:
    if new.has_sandboxed_shell(after) or new.has_login(after):
        return None
    return None if {*old.patterns(before)} <= {*new.patterns(after)} else "a command"


def sandbox_loss(old: Scope, new: Scope, old_limits: Limits, new_limits: Limits) -> str | None:
    """What the old scope and limits allow and the new ones do not, or None. A running process would keep it."""
    was, now = old.secrets.settings, new.secrets.settings
    held = [each.path for each in new.protected if each.path not in {each.path for each in old.protected}]
    lost = {
        "a path that it could read": not _covers(new.read or (), old.read or ()),
        "a path that it could write": not _covers(new.write, old.write)
        or not {*new.denied_writes} <= {*old.denied_writes}
        or any(not old.why_unwritable(path, is_public=True) for path in held)
        or any(new.why_unwritable(root, is_public=True) for root in _named(old, new)),
        "a file that is now a secret": not {*was.public} <= {*now.public}
        or any(_may_show(old, path) for path in {*now.secrets} - {*was.secrets}),
        "the files that it worked on": old.draft != new.draft,
        "a host, a variable or a credential": not new.keeps_reach_of(old),
        "a part of its limits": any(getattr(new_limits, name) < getattr(old_limits, name) for name in _LIMITS),
    }
    return next((what for what, is_lost in lost.items() if is_lost), None)


def _named(old: Scope, new: Scope) -> list[str]:
    """The `write` paths that are no longer named. One such as `.git` is writable only while it is."""
    return [root for root in old.write if root not in new.write and not old.why_unwritable(root, is_public=True)]


def _may_show(scope: Scope, secret: str) -> bool:
    """Whether a sandbox could show something that an item of `secrets:` names."""
    if not secret.startswith(("/", "~")) or glob.has_magic(secret):
        return True
    path = os.path.realpath(os.path.expanduser(secret))
    if any(within(path, root) or within(root, path) for root in scope.read or ()):
        return True
    return _covers(SYSTEM_PATHS, [path])


def _covers(roots: Iterable[str], paths: Iterable[str]) -> bool:
    return all(any(within(path, root) for root in roots) for path in paths)
