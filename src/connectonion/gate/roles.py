"""Roles: the shipped ones, and all that a role gives once `extends` and the top of the file are applied."""

from dataclasses import replace

from connectonion.config.settings import Entry, Role, Settings
from connectonion.core.result import SHELL_TOOL
from connectonion.gate.guards.shipped import OPERATOR_PATTERNS

LOGS = "/var/log"
_PROJECT = (".",)
_READER = Role((Entry(SHELL_TOOL, sandbox=True),), defaults=True, read=_PROJECT)
OPERATOR_ENTRIES = (
    *(Entry(f"Bash({pattern})") for pattern in OPERATOR_PATTERNS),
    *(Entry(f"Bash({program} *)", sandbox=True) for program in ("awk", "xargs", "zgrep", "tac", "printf")),
)
_SHIPPED = {
    "reader": _READER,
    "coder": replace(_READER, write=_PROJECT, draft=True),
    "operator": Role(OPERATOR_ENTRIES, defaults=True, read=(*_PROJECT, LOGS)),
}


def resolve_role(settings: Settings, name: str | None) -> Role | None:
    """All that a role gives, or with no name, what callers without one get. None if there is no such role.

    What the file says of a shipped role adds to it. Under `extends`, entries add up, and other keys replace.
    """
    if name is None:
        top = Role(settings.permissions, settings.defaults, settings.read, settings.write, settings.network)
        return replace(top, draft=False, forward=settings.forward, listen=settings.listen)
    if name not in settings.role_names:
        return None
    role = settings.roles.get(name, Role())
    if base := _SHIPPED.get(name):
        read, write = (*(base.read or ()), *(role.read or ())), (*(base.write or ()), *(role.write or ()))
        role = replace(role, read=read, write=write)
    else:
        parent = resolve_role(settings, role.extends) if role.extends else None
        base = parent or Role(defaults=settings.defaults, read=_PROJECT)
    return Role(
        (*base.permissions, *role.permissions),
        base.defaults if role.defaults is None else role.defaults,
        base.read if role.read is None else role.read,
        base.write if role.write is None else role.write,
        base.network if role.network is None else role.network,
        forward=base.forward if role.forward is None else role.forward,
        listen=base.listen if role.listen is None else role.listen,
        draft=bool(base.draft if role.draft is None else role.draft),
        env=base.env if role.env is None else role.env,
        pass_env=base.pass_env if role.pass_env is None else role.pass_env,
        credentials=base.credentials if role.credentials is None else role.credentials,
        denied_writes=(*base.denied_writes, *role.denied_writes),
    )
