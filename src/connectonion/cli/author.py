"""Who is changing a project's trust or policy: whoever is at this shell, or the admin behind `co --on`."""

import os
import pwd
import shlex
from contextlib import AbstractContextManager, nullcontext, suppress

from connectonion import address
from connectonion.audit import changes
from connectonion.core.calls import ADMIN_VARIABLE, Caller
from connectonion.core.errors import UserError
from connectonion.state import running, store
from connectonion.trust.store import TrustStore


def logged(argv: list[str]) -> AbstractContextManager[None]:
    """Put what a command changes in the audit log, under its author's name."""
    project = store.find_project()
    if project is None:
        return nullcontext()
    author: Caller | str = os.environ.get(ADMIN_VARIABLE, "")
    by = "co --on" if author else "a caller's command" if running.started_by_a_host() else _login()
    with suppress(UserError):
        if not author and not running.started_by_a_host() and (keys := address.load(store.user_dir())):
            author = keys["address"]
        author = TrustStore.read(project).caller(str(author))
    return changes.recording(project, author, by=by, command=shlex.join(["co", *argv]))


def _login() -> str:
    try:
        return f"user {pwd.getpwuid(os.getuid()).pw_name}"
    except KeyError:  # a container's user may have no name
        return f"user {os.getuid()}"
