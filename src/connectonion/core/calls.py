"""A tool call and who makes it: the values that trust, the gate, the runner and the audit log share."""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from connectonion.core.text import printable

ADMIN_KIND = "admin"  # the kind, and the tool, of a call that `co --on` makes
# In the environment of the verb that such a call runs: the admin's address, and whether it gave `--force`.
ADMIN_VARIABLE = "CO_ADMIN"
FORCE_VARIABLE = "CO_ADMIN_FORCE"
DRAFT_VARIABLE = "CO_DRAFT_OF"  # set for a `co draft` that a host runs for a caller: that caller's address

NETWORK_TOOL = "network"  # what the log, approvals and grants call a sandbox's connection to a host

# The roles that trust itself gives, which host.yaml cannot define. `owner` is the host's key or its user's, `admin`
# may administer from afar, `approver` may approve unlisted calls, and `paid` came in by payment.
RESERVED_ROLES = ("owner", "admin", "approver", "trusted", "paid")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who makes a call, as trust knows them."""

    address: str
    role: str = "trusted"  # a reserved role, or one that host.yaml or the release defines
    name: str | None = None
    expires: float | None = None  # when its access ends, in seconds since the epoch
    is_stranger: bool = False  # let in only because trust is `open`
    former_addresses: tuple[str, ...] = ()  # its keys before each `co trust replace`, oldest first
    source: str = field(default="", compare=False)  # the IP address that it called from, or "relay"
    inside: "Caller | None" = None  # under `--in`: the caller in whose sandbox this admin works

    @property
    def sandbox_owner(self) -> "Caller":
        """The caller whose scope, sandbox and draft this one's calls get."""
        return self.inside or self

    @property
    def has_named_role(self) -> bool:
        return self.role not in RESERVED_ROLES

    @property
    def may_administer(self) -> bool:
        return self.role in ("owner", "admin")

    @property
    def may_approve(self) -> bool:
        return self.role in ("owner", "admin", "approver")


@dataclass(frozen=True, slots=True)
class Call:
    """One request to run a tool, from a caller or from the host's model on that caller's behalf."""

    tool: str
    args: Mapping[str, Any]
    caller: Caller
    exec_id: str = ""
    via: Literal["call", "input", "sandbox"] = "call"  # the last is a connection that a sandboxed command makes
    kind: str | None = None  # a key of `Dispatcher.kinds`; None for a command line or a tool, which `tool` tells apart


def exact_call(tool: object, args: object) -> str:
    """A call with every argument in full. Text that needs escapes is labelled as JSON, so that it is unambiguous."""
    lines = [f"  tool: {printable(str(tool))}"]
    for name, value in args.items() if isinstance(args, Mapping) else [("arguments", args)]:
        label = name if name.isidentifier() and name.isascii() else json.dumps(name)
        if isinstance(value, str) and value.isprintable() and value and value == value.strip():
            lines.append(f"    {label}: {value}")
        else:
            lines.append(f"    {label} (as JSON): {printable(json.dumps(value, ensure_ascii=False))}")
    return "\n".join(lines)


# Set around each Python tool that a host runs, so that a tool can hold a remote caller to a remote caller's limits.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


# Runs a piece of bookkeeping, either now or just after the call's result has been sent.
Defer = Callable[[Callable[[], object]], object]


def at_once(work: Callable[[], object]) -> None:
    """The `Defer` that runs the work now, for a call whose result no caller is waiting for on a connection."""
    work()
