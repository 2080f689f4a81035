"""What a caller brings to `input()`: how long it will wait, and whom to ask when the host has a question."""

import math
import re
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from connectonion.client.call import SLICE_SECONDS, checked_timeout
from connectonion.core.errors import ConnectError, TurnTimeoutError, UsageError
from connectonion.core.text import printable
from connectonion.protocol import invitation
from connectonion.protocol.frames import Frame

T = TypeVar("T")


@dataclass
class Handlers:
    """One wait for a turn: its deadline and its callbacks."""

    timeout: float | None
    on_onboard: Callable[[list[str], float | None], object] | None = None
    on_approval: Callable[[Frame], object] | None = None
    on_ask: Callable[[Frame], object] | None = None
    on_event: Callable[[Frame], object] | None = None
    cancelled: bool = False
    deadline: float = field(init=False)

    def __post_init__(self) -> None:
        self.deadline = time.monotonic() + (checked_timeout(self.timeout) or math.inf)

    def wait(self, until: Callable[[float], object]) -> None:
        """Wait in slices. `until(seconds)` blocks for at most that long, and says whether the wait is over."""
        while not self.cancelled:
            if until(max(0.0, min(SLICE_SECONDS, self.deadline - time.monotonic()))):
                return
            if time.monotonic() >= self.deadline:
                raise TurnTimeoutError(f"input timed out after {self.timeout:g}s")
        raise InterruptedError("cancelled")

    def ask(self, callback: Callable[..., Any], *args: object) -> Any:
        """Call a callback. The time that a person takes does not count against the timeout."""
        started = time.monotonic()
        try:
            return callback(*args)
        finally:
            self.deadline += time.monotonic() - started

    def sleep(self, seconds: float) -> None:
        wake_at = time.monotonic() + seconds

        def is_time(longest: float) -> bool:
            time.sleep(max(0.0, min(longest, wake_at - time.monotonic())))
            return time.monotonic() >= wake_at

        self.wait(is_time)

    def credentials_for(self, offer: Frame, host: str) -> Frame:
        """What to offer a host that asks a stranger for an invite or a payment."""
        if self.on_onboard:
            given = self.ask(self.on_onboard, _methods(offer), offer.get("payment_amount"))
        else:
            given = self.ask(_prompt, offer) if sys.stdin and sys.stdin.isatty() else None
        if not given:
            raise ConnectError(
                f"Auth error: this host lets a stranger in {_terms(offer)}. "
                "Run this on a terminal, use `co join TOKEN`, or pass "
                'on_onboard=lambda methods, amount: {"invite_code": CODE} (or {"payment": amount}) to input().',
                "ONBOARDING",
            )
        if isinstance(given, Mapping) and given.get("invite_code"):
            return {"invite_code": _code_in(str(given["invite_code"]), host)}
        if isinstance(given, Mapping) and given.get("payment"):
            return {"payment": given["payment"] if isinstance(given["payment"], int | float) else str(given["payment"])}
        raise UsageError('on_onboard must return {"invite_code": CODE} or {"payment": AMOUNT}')

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run a blocking wait on a thread, and the callbacks on this loop. Cancelling it stops the turn."""
        from connectonion.tools.threads import in_thread

        for name in ("on_onboard", "on_approval", "on_ask", "on_event"):
            if callback := getattr(self, name):
                setattr(self, name, self._on_this_loop(callback))
        try:
            return await in_thread(work)
        finally:
            self.cancelled = True

    def _on_this_loop(self, callback: Callable[..., Any]) -> Callable[..., object]:
        import asyncio
        from concurrent.futures import wait

        loop = asyncio.get_running_loop()

        async def call(*args: object) -> object:
            value = callback(*args)
            return await value if isinstance(value, Awaitable) else value

        def from_thread(*args: object) -> object:
            answer = asyncio.run_coroutine_threadsafe(call(*args), loop)
            while not wait([answer], SLICE_SECONDS).done:
                if self.cancelled:
                    answer.cancel()
                    raise InterruptedError("cancelled")
            return answer.result()

        return from_thread


def _code_in(text: str, host: str) -> str:
    """The invite code in a code or a token. A token is opened here, so that no host is handed another's."""
    if not re.match(r"\s*co\d+_", text):
        return text.strip()
    invite = invitation.decode(text)
    if invite.address != host:
        refusal = f"Auth error: that invite is for another host, {invite.address}, so it was not sent"
        raise ConnectError(refusal, "INVALID_INVITE")
    return invite.code


def _methods(offer: Frame) -> list[str]:
    methods = offer.get("methods")
    return [str(method) for method in methods] if isinstance(methods, list) else []


def _terms(offer: Frame) -> str:
    link = f" at {offer['payment_link']}" if offer.get("payment_link") else ""
    ways = {"invite_code": "with an invite", "payment": f"for a payment of {offer.get('payment_amount')}{link}"}
    return printable(", or ".join(ways.get(method, f"by {method}") for method in _methods(offer)))


def _prompt(offer: Frame) -> Frame | None:
    methods = _methods(offer)
    wanted = {"invite_code": "paste an invite code or token", "payment": "press Enter once you have paid"}
    print(f"This host lets a stranger in {_terms(offer)}", file=sys.stderr)
    print(", or ".join(wanted[m] for m in methods if m in wanted).capitalize(), end=": ", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    typed = line.strip()
    if typed and "invite_code" in methods:
        return {"invite_code": typed}
    return {"payment": typed or offer.get("payment_amount")} if line and "payment" in methods else None
