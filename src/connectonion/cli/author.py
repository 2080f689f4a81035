"""Who is changing a project's trust or policy: whoever is at this shell, or the admin behind `co --on`."""

import os
import pwd
import shlex
from contextlib import AbstractContextManager, nullcontext, suppress

from connectonion import address
from connectonion.audit import changes
from connectonion.core import store
from connectonion.core.calls import ADMIN_VARIABLE, FORCE_VARIABLE, Caller
from connectonion.core.errors import UserError
from connectonion.state import running
from connectonion.state.gitignore import keep_out_of_git
from connectonion.trust.store import TrustStore


def logged(argv: list[str]) -> AbstractContextManager[None]:
    """Put what a command changes in the audit log, under its author's name."""
    project = store.find_project()
    if project is None:
        return nullcontext()
    with suppress(UserError):  # a clone has host.yaml alone, and what the command stores must not be committed
        keep_out_of_git(project)
    key, by = _who()
    author: Caller | str = key
    with suppress(UserError):  # a damaged store costs only the name
        author = TrustStore.read(project).caller(key)
    return changes.recording(project, author, by=by, command=shlex.join(["co", *argv]))


def protect_admin(address: str) -> None:
    """Call before a step that takes this address's power to administer, or sets a date for that."""
    if os.environ.get(ADMIN_VARIABLE) == address and FORCE_VARIABLE not in os.environ:
        raise UserError(
            "that would shut out the key that you are administering with. Nothing was changed. "
            "Make sure of another way in, and then add --force."
        )


def _who() -> tuple[str, str]:
    """The author's address, if that is known, and the way by which it acts."""
    if running.started_by_a_host():
        return "", "a caller's command"
    if admin := os.environ.get(ADMIN_VARIABLE):
        return admin, "co --on"
    keys, user = None, str(os.getuid())
    with suppress(UserError):
        keys = address.load(store.user_dir())
    with suppress(KeyError):  # a container's user may have no name
        user = pwd.getpwuid(os.getuid()).pw_name
    return keys["address"] if keys else "", f"user {user}"
