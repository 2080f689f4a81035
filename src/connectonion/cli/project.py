"""What the verbs that ask or edit a project's policy share: the policy in force, and the roles and callers typed."""

from functools import partial
from itertools import starmap

from connectonion import address
from connectonion.access.scope import Protected
from connectonion.cli.common import note
from connectonion.config.load import load_settings
from connectonion.config.parse import role_name_problem
from connectonion.config.settings import Settings
from connectonion.core.errors import UsageError
from connectonion.core.text import printable
from connectonion.gate.confinement import Support
from connectonion.gate.live import make_policy
from connectonion.gate.policy import Policy
from connectonion.state import running

# Kept until the process ends: closing its inotify watches would hold up the answer by some 10 ms.
_latest: list[Policy] = []


def current_policy(project: str, settings: Settings | None = None) -> Policy:
    """A project's policy. If its host runs, the policy has that host's own tools and protects that host's code."""
    host = running.serving(project)
    tools, code = (host.tools or (), host.code) if host else ((), ())
    support = partial(_support, project, host)
    policy = make_policy(project, settings or load_settings(project), support, tools, list(starmap(Protected, code)))
    _latest[:] = [policy]
    return policy


def _support(project: str, host: running.RunningHost | None) -> Support:
    """Which kinds of confinement work: as the running host found, or else as one that started now would."""
    if host and host.support:
        return Support(*host.support)
    from connectonion.view.probe import probe

    return probe(project)


def check_role(settings: Settings, role: str | None, *, may_be_new: bool = False) -> None:
    if role is None or role in settings.role_names:
        return
    if problem := role_name_problem(role):
        raise UsageError(f"{printable(problem)}.")
    if not may_be_new:
        raise UsageError(f"there is no role `{role}`. There are: {', '.join(settings.role_names)}.")
    note(f"`{role}` is a new role. Give it to a caller with: co trust invite --role {role}")


def caller_reference(text: str) -> str:
    """A name, or an address in its canonical form."""
    text = text.strip()
    if not text or "," in text:
        raise UsageError("--for takes one name or address. Repeat it for several.")
    return address.parse(text) if text.lower().startswith("0x") else text
