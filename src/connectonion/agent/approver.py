"""Ask a person about a call that no entry allows, and remember an answer that lasts."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from connectonion.agent.terminal import Verdict
from connectonion.core.calls import Call
from connectonion.core.errors import CallError, UserError
from connectonion.gate import grants
from connectonion.gate.permit import Refusal


class Answer(NamedTuple):
    """What a person said about a call, and who it was."""

    verdict: Verdict
    by: str
    feedback: str = ""
    ends_turn: bool = False


class Approver:
    """Asks a person about an unlisted call, as the dispatcher's `approve`, and remembers an answer that lasts.

    However long it lasts, an answer covers only that exact call by that caller.
    """

    def __init__(
        self, project: str, ask: Callable[[Call, Refusal], Awaitable[Answer]], remembered: set[str] | None = None
    ) -> None:
        self._project, self._ask = project, ask
        self._remembered = set() if remembered is None else remembered

    async def __call__(self, call: Call, refusal: Refusal) -> str:
        digest = grants.digest(call.tool, call.args)
        if digest in self._remembered:
            return f"{call.caller.address}, for the conversation"
        answer = await self._ask(call, refusal)
        if answer.verdict == "rejected":
            raise refused(refusal, f"Approval was asked for, and rejected. {answer.feedback}".strip())
        if answer.verdict == "session":
            self._remembered.add(digest)
        elif answer.verdict == "always":
            try:
                await asyncio.to_thread(grants.grant, self._project, call, by=answer.by)
            except UserError as error:
                raise refused(refusal, f"It was approved for good, but that could not be stored: {error}") from None
        return answer.by


def refused(refusal: Refusal, why: str) -> CallError:
    return CallError("blocked", f"{refusal.message}\n{why}")
