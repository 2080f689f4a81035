"""The settings of `.co/host.yaml`, as typed values with their defaults."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from connectonion.core.disk import DISK_FREE_BYTES

if TYPE_CHECKING:
    from decimal import Decimal

TrustLevel = Literal["open", "careful", "strict"]
SHIPPED_ROLES = ("reader", "coder", "operator")
DEFAULT_READ = "$default"  # in the top-level `read`: all that each caller could read if that key were left out
Network = bool | tuple[str, ...]  # none, the host's own, or these: `host` or `*.domain`, each with an optional port


@dataclass(frozen=True, slots=True)
class Limits:
    """The settings under `limits:`. Sizes are in bytes and times in seconds."""

    handshake_bytes: int = 64 << 10
    handshake_seconds: float = 10
    unauthenticated_connections: int = 1024
    request_bytes: int = 16 << 20
    command_bytes: int = 128 << 10
    subcommands: int = 256
    output_bytes: int = 64 << 20
    running_calls: int = 128
    waiting_calls: int = 4096
    call_seconds: float = 24 * 3600
    keepalive_seconds: float = 15
    drain_seconds: float = 3
    terminal_reconnect_seconds: float = 600  # the one limit that may be 0
    approval_seconds: float = 600
    approvals_per_caller: int = 16
    jobs_per_caller: int = 64
    job_keep_seconds: float = 7 * 86400
    job_output_bytes: int = 1 << 30
    sandbox_processes: int = 1024
    sandbox_memory_bytes: int = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    sandbox_tmp_bytes: int = 4 << 30
    sandbox_idle_seconds: float = 3600
    draft_bytes: int = 20 << 30
    draft_checkpoints: int = 200
    disk_free_bytes: int = DISK_FREE_BYTES
    log_bytes_per_day: int = 128 << 20
    turns_per_day: int = 100
    forwarded_connections: int = 1024


@dataclass(frozen=True, slots=True)
class Payment:
    """`onboard: {payment: ...}`: what a stranger pays to get in."""

    amount: "Decimal"
    currency: str = "usd"
    link: str | None = None  # where to pay, shown to the stranger


@dataclass(frozen=True, slots=True)
class Entry:
    """One entry of `permissions:`, which allows or denies a pattern."""

    pattern: str
    allowed: bool = True
    reason: str = ""
    any_args: bool = False
    when: Mapping[str, str] = field(default_factory=dict)
    callers: tuple[str, ...] = ()  # names or addresses; none means everyone
    expires_at: float | None = None
    line: int | None = field(default=None, compare=False)
    input_only: bool = False  # it expires with the session or the turn, and a direct call has neither
    sandbox: bool = False  # it runs in the caller's sandbox, with no guard
    tty: bool = False  # it may have a terminal


@dataclass(frozen=True, slots=True)
class Credential:
    """One of a role's `credentials`: a token that the proxy adds for some hosts, and that the sandbox never gets."""

    name: str  # of the variable that holds its placeholder
    hosts: tuple[str, ...]  # as in `network`
    from_env: str | None = None
    from_file: str | None = None
    header: str = "authorization"
    methods: tuple[str, ...] = ()  # none means all
    paths: tuple[str, ...] = ()

    def located(self, project: str) -> "Credential":
        """With an absolute `from_file`."""
        return replace(self, from_file=self.from_file and os.path.join(project, os.path.expanduser(self.from_file)))


@dataclass(frozen=True, slots=True)
class Role:
    """One role under `roles:`, as it was typed. None is a key that was left out."""

    permissions: tuple[Entry, ...] = ()
    defaults: bool | None = None
    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    network: Network | None = None
    extends: str | None = None
    forward: tuple[str, ...] | None = None  # each a port of the host's own, or HOST:PORT
    listen: tuple[str, ...] | None = None
    draft: bool | None = None  # its callers write their own copies of the project
    denied_writes: tuple[str, ...] = ()  # the paths of Claude Code's `Edit(...)` and `Write(...)` deny rules
    denied_reads: tuple[str, ...] = ()  # those of its `Read(...)` deny rules, which are secrets to every caller
    env: tuple[tuple[str, str], ...] | None = None  # this and the next two are for its sandboxed commands
    pass_env: tuple[str, ...] | None = None
    credentials: tuple[Credential, ...] | None = None


@dataclass(frozen=True, slots=True)
class BrowserSettings:
    """What `browser:` says about remote callers."""

    sites: tuple[str, ...] | None = None  # None means every site
    local: tuple[str, ...] | bool = ()  # loopback or private sites that guests may reach too; True means all
    shared: tuple[str, ...] = ()  # the names, addresses and roles that drive the owner's browser


@dataclass(frozen=True, slots=True)
class Settings:
    """The settings of one host.yaml."""

    name: str | None = None
    port: int = 8000
    bind: str | None = None
    trust: str = "careful"  # a level, or the path or the text of one of upstream's policy files
    relay_url: str | None = None
    allow_unsealed: bool = False
    origins: tuple[str, ...] = ()
    whitelist: str | None = None  # the path of a file of addresses
    blacklist: str | None = None
    payment: Payment | None = None
    model: str | None = None
    defaults: bool = True
    permissions: tuple[Entry, ...] = ()
    read: tuple[str, ...] | None = None  # with `write` and `network`, the scope of callers who have no role
    write: tuple[str, ...] | None = None
    network: Network | None = None
    forward: tuple[str, ...] | None = None
    listen: tuple[str, ...] | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    public: tuple[str, ...] = ()  # not secret, whatever their names
    denied_writes: tuple[str, ...] = ()  # as in a role, but they bind every caller
    denied_reads: tuple[str, ...] = ()  # as in a role
    pass_env: tuple[str, ...] = ()
    sandbox: Literal["auto", "required", "off"] = "auto"
    log_whole_arguments: bool = False  # `audit: {whole_arguments: true}`: the log masks nothing
    browser: BrowserSettings = field(default_factory=BrowserSettings)
    limits: Limits = field(default_factory=Limits)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # what is odd, but does not stop a host

    @property
    def role_names(self) -> tuple[str, ...]:
        """The roles that a caller can be given."""
        return tuple(dict.fromkeys((*SHIPPED_ROLES, *self.roles)))

    @property
    def all_entries(self) -> list[Entry]:
        """The entries at the top of the file, and those of every role."""
        return [*self.permissions, *(entry for role in self.roles.values() for entry in role.permissions)]

    def entries_for(self, address: str, name: str | None = None) -> list[Entry]:
        """The allow entries at the top of the file that name one caller, which reach it whatever its role."""
        naming = (entry for entry in self.permissions if address in entry.callers or name in entry.callers)
        return [entry for entry in naming if entry.allowed and (entry.expires_at or math.inf) > time.time()]
