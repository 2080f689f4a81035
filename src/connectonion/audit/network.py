"""Log what sandboxes reach: each host and each credential once an hour, and each refusal once a minute."""

import time
from collections.abc import Callable
from contextlib import suppress

from connectonion.audit.writer import AuditLog
from connectonion.core.calls import NETWORK_TOOL, Call, Caller
from connectonion.core.errors import UserError

_USE_SECONDS, _REFUSAL_SECONDS = 3600, 60
_REMEMBERED = 1 << 14


class NetworkLog:
    """The records of the tool `network`. A host sets `ask_owner`, which posts a request and returns its id."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit = audit
        self._quiet_until: dict[tuple[str | None, ...], float] = {}
        self.ask_owner: Callable[[Call, str], str | None] = lambda *_: None

    def use(self, caller: Caller, target: str, credential: str | None) -> str | None:
        """Returns why it could not be logged, and so must not happen."""
        if self._is_due(key := (caller.address, target, "use", credential)):
            args = {"host": target, "using": credential} if credential else {"host": target}
            try:
                record = self._audit.decision(Call(NETWORK_TOOL, args, caller, via="sandbox"), allowed=True)
            except UserError as error:
                return str(error)
            self._audit.outcome(record, exit_code=None, error_kind=None, duration_ms=0)
            self._quiet_until[key] = time.monotonic() + _USE_SECONDS
        return None

    def refusal(self, caller: Caller, target: str, reason: str, *, is_unlisted: bool) -> str:
        """Returns what to tell the client."""
        call = Call(NETWORK_TOOL, {"host": target}, caller, via="sandbox")
        if self._is_due(key := (caller.address, target, reason)):
            self._quiet_until[key] = time.monotonic() + _REFUSAL_SECONDS
            with suppress(UserError):  # it is refused either way
                self._audit.decision(call, allowed=False, reason=reason)
        request_id = self.ask_owner(call, reason) if is_unlisted else None
        return f"{reason}. The owner can list it with: co approve {request_id}" if request_id else reason

    def _is_due(self, key: tuple[str | None, ...]) -> bool:
        if len(self._quiet_until) >= _REMEMBERED:
            self._quiet_until.clear()
        return time.monotonic() >= self._quiet_until.get(key, 0)
