"""A tool call and who makes it: the values that trust, the gate, the runner and the audit log share."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

# owner: the host's key or its user's. approver: may approve unlisted calls. paid: came in by payment.
Role = Literal["owner", "approver", "trusted", "paid"]


@dataclass(frozen=True, slots=True)
class Caller:
    address: str
    role: Role = "trusted"
    name: str | None = None

    @property
    def may_approve(self) -> bool:
        return self.role in ("owner", "approver")


@dataclass(frozen=True, slots=True)
class Call:
    tool: str
    args: Mapping[str, Any]
    caller: Caller
    exec_id: str = ""
    via: Literal["call", "input"] = "call"


# Set around each Python tool that a host runs, so that a tool can hold a remote caller to a remote caller's limits.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
browser_sites: ContextVar[tuple[str, ...] | None] = ContextVar("browser_sites", default=None)
