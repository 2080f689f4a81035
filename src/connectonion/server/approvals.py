"""The one place where a call waits for a human, whether `co call --ask` or the model made it."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from connectonion.agent.approver import Answer, Approver, refused
from connectonion.core.calls import Call
from connectonion.core.errors import CallError, UserError
from connectonion.core.output import Output
from connectonion.core.text import utc_time_ms
from connectonion.dispatch.execute import Approve, Dispatcher
from connectonion.gate.permit import Refusal
from connectonion.protocol.frames import NOTE
from connectonion.state import approval_store

_POLL_SECONDS = 0.1
_MOST_WAITING = 256  # from all callers together; each holds a descriptor

# Told the request's id, and given the future for an answer that comes over the connection, not from `co approve`.
Announce = Callable[[str, asyncio.Future[Answer]], None]


class _HostRequest(NamedTuple):
    id: str | None  # None once it has been rejected
    waiting: asyncio.Task[None]


class ApprovalManager:
    """Posts the calls that need a human's yes, and waits for each answer."""

    def __init__(self, project: str, dispatcher: Dispatcher) -> None:
        self._project, self._dispatcher = project, dispatcher
        self._waiting: Counter[str] = Counter()
        self._hosts: dict[tuple[str, str], _HostRequest] = {}  # by the caller's address and the host
        dispatcher.network_log.ask_owner = self.ask_for_host

    def for_direct_call(self, output: Output, *, has_stdin: bool) -> Approve:
        """Only `co approve` and `co reject` answer these. The caller cannot."""

        def announce(request_id: str, _: object) -> None:
            note = f"waiting for approval. On the host: co approvals, then co approve {request_id}\n"
            output.write(NOTE, note.encode())

        async def ask(call: Call, refusal: Refusal) -> Answer:
            if has_stdin:
                raise refused(refusal, "A call with stdin cannot be approved, as the owner would not see its input.")
            return await self.ask(call, refusal, announce)

        return Approver(self._project, ask)

    async def ask(self, call: Call, refusal: Refusal, announce: Announce) -> Answer:
        """Raises CallError if no answer comes."""
        address = call.caller.address
        seconds = self._check_room(address)
        request_id, posted = self._post(call, refusal.message, seconds)
        self._waiting[address] += 1
        try:
            answer = await self._answer_to(call, request_id, posted, announce, seconds)
        finally:
            self._waiting -= Counter([address])
        if answer is None:
            raise refused(refusal, f"Nobody answered in {seconds:g} s (approval_seconds), so the request expired.")
        return answer

    def ask_for_host(self, call: Call, reason: str) -> str | None:
        """Post a host that a sandbox was refused, unless it is posted already, and return the request's id.

        Nothing waits for the answer: `co approve` lists the host, for the connections that follow. These requests are
        counted apart, or a program that tries many hosts would leave its caller no room for `--ask`.
        """
        limits, key = self._dispatcher.last_policy.settings.limits, (call.caller.address, call.args["host"])
        if known := self._hosts.get(key):
            return known.id
        own = sum(address == key[0] for address, _ in self._hosts)
        if own >= limits.approvals_per_caller or len(self._hosts) >= _MOST_WAITING:
            return None
        try:
            request_id, posted = self._post(call, reason, limits.approval_seconds)
        except (OSError, UserError):  # the disk is full
            return None

        async def wait() -> None:
            try:
                answer = await self._answer_to(call, request_id, posted, lambda *_: None, limits.approval_seconds)
                if answer and answer.verdict == "rejected":  # a program that tries again must not ask again at once
                    self._hosts[key] = self._hosts[key]._replace(id=None)
                    await asyncio.sleep(limits.approval_seconds)
            finally:
                del self._hosts[key]

        self._hosts[key] = _HostRequest(request_id, asyncio.create_task(wait()))
        return request_id

    def _post(self, call: Call, reason: str, seconds: float) -> tuple[str, approval_store.PendingRequest]:
        request_id, audit = os.urandom(4).hex(), self._dispatcher.audit
        posted = approval_store.PendingRequest(self._project, _request(request_id, call, reason, seconds))
        audit.attempt("approval_requested", call.caller, id=request_id, tool=call.tool, args=call.args, via=call.via)
        return request_id, posted

    async def _answer_to(
        self, call: Call, request_id: str, posted: approval_store.PendingRequest, announce: Announce, seconds: float
    ) -> Answer | None:
        audit, ending = self._dispatcher.audit, {"answer": "withdrawn"}
        try:
            answer = await _wait(posted, lambda direct: announce(request_id, direct), seconds)
            ending = {"answer": answer.verdict, "by": answer.by} if answer else {"answer": "expired"}
        finally:
            record = audit.event if "by" in ending else audit.attempt  # an answer is always written down
            record("approval_ended", call.caller, id=request_id, **ending)
        return answer

    def _check_room(self, address: str) -> float:
        limits = self._dispatcher.last_policy.settings.limits
        if (count := self._waiting[address]) >= limits.approvals_per_caller:
            raise CallError("limit", f"limit: you have {count} requests waiting for approval (approvals_per_caller)")
        if self._waiting.total() >= _MOST_WAITING:
            raise CallError("limit", f"limit: the host has {_MOST_WAITING} requests waiting for approval")
        return limits.approval_seconds


async def _wait(
    posted: approval_store.PendingRequest, announce: Callable[[asyncio.Future[Answer]], None], seconds: float
) -> Answer | None:
    direct: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
    deadline = time.monotonic() + seconds
    try:
        announce(direct)
        while posted.is_open and not direct.done() and time.monotonic() < deadline:
            await asyncio.wait([direct], timeout=_POLL_SECONDS)
    finally:
        verdict = posted.withdraw()
        direct.cancel()
    if verdict:
        return Answer(verdict, "the owner, on the host")
    return None if direct.cancelled() else direct.result()


def _request(request_id: str, call: Call, reason: str, seconds: float) -> approval_store.RequestRecord:
    now = time.time_ns()
    return {
        "id": request_id,
        "time": utc_time_ms(now),
        "expires": utc_time_ms(now + int(min(seconds, 1e9) * 1e9)),
        "caller": call.caller.address,
        "name": call.caller.name,
        "role": call.caller.role,
        "via": call.via,
        "tool": call.tool,
        "args": dict(call.args),
        "reason": reason,
    }
