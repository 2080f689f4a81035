"""One prompt's work on the host. It belongs to the host, and not to the connection that started it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from connectonion.agent.agent import Agent
from connectonion.agent.chat import Chat, Message
from connectonion.agent.consent import Answer, Approver
from connectonion.agent.content import encodable
from connectonion.agent.loop import Loop
from connectonion.agent.models import open_model
from connectonion.agent.toolbox import GatedTools
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.core.text import shortened
from connectonion.gate.permit import Refusal
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame
from connectonion.server.turns import history
from connectonion.server.turns.feed import Feed, output
from connectonion.tools import builtin
from connectonion.tools.threads import in_thread

if TYPE_CHECKING:
    from connectonion.server.state import HostState

_log = logging.getLogger("connectonion")
_TRUST_POLL_SECONDS = 0.1
_ANSWER_CHARS = 100_000


class Turn:
    def __init__(self, host: "HostState", agent: Agent, database: str, caller: Caller, feed: Feed) -> None:
        self.caller, self.feed = caller, feed
        self._host, self._agent, self._database = host, agent, database
        self._take_answer: Callable[[Frame], bool] | None = None
        self._stopped: asyncio.Future[str | Frame] = asyncio.get_running_loop().create_future()
        self._chat: Chat | None = None

    def stop(self, why: str | Frame = "Stopped.") -> None:
        """Text is its answer; a frame is its error."""
        if not self._stopped.done():
            self._stopped.set_result(why)

    def answer(self, frame: Frame) -> bool:
        """False unless it answers the open request."""
        request = self.feed.request
        if not (request and self._take_answer and frame.get("request_id") == request["id"]):
            return False
        return self._take_answer(frame)

    async def run(self, prompt: Message) -> Frame:
        """Returns the OUTPUT or the ERROR, once its commands have ended and its history is stored."""
        started, work = time.monotonic(), asyncio.create_task(self._work(prompt))
        endings: list[asyncio.Future[Any]] = [work, self._stopped]
        while not work.done() and not self._stopped.done():
            await asyncio.wait(endings, timeout=_TRUST_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            self._ask_trust()
        work.cancel()
        await asyncio.wait([work])
        try:
            if self._chat:
                await in_thread(history.save, self._database, self._chat)
            result = self._stopped.result() if work.cancelled() else work.result()
        except UserError as error:
            return frames.error(str(error))
        except (Exception, asyncio.CancelledError) as error:
            _log.exception("a turn failed")
            return frames.error(f"the turn failed on the host ({type(error).__name__}); its log says why")
        if not isinstance(result, str):
            return result
        return output(self.feed.chat_id, result, self._chat.turn if self._chat else 0, time.monotonic() - started)

    async def _work(self, prompt: Message) -> str:
        host = self._host
        chat = await in_thread(history.load, self._database, self.caller.address, self.feed.chat_id)
        model = await open_model(self._agent, host.settings)
        if model is None:
            raise UserError("the host's model was taken out of host.yaml just now")
        self._chat = chat
        builtin.asker.set(self._ask_user)
        consent = Approver(host.project, self._ask_approval, chat.approved)
        toolbox = GatedTools(host.dispatcher, self._current_caller, consent)
        return await Loop(self._agent, model, toolbox, chat, self.feed.emit).run(prompt)

    def _current_caller(self) -> Caller:
        """Asked before each step, so that none starts once the turn was told to stop."""
        self._ask_trust()
        if self._stopped.done():
            raise asyncio.CancelledError
        return self.caller

    def _ask_trust(self) -> None:
        caller = self._host.trust.admit(self.caller.address)
        if caller is None:
            self.stop(frames.error(self._host.trust.refusal(self.caller.address), "REVOKED"))
        self.caller = caller or self.caller

    async def _ask_approval(self, call: Call, refusal: Refusal) -> Answer:
        def announce(request_id: str, direct: asyncio.Future[Answer]) -> None:
            self._take_answer = lambda frame: self._take_approval(frame, direct)
            about = {"tool": call.tool, "arguments": call.args, "tool_call_id": call.exec_id}
            self.feed.open_request(
                {"type": "approval_needed", "id": request_id, **about, "description": refusal.message}
            )

        try:
            answer = await self._host.approvals.ask(call, refusal, announce)
        finally:
            self.feed.request = self._take_answer = None
        if answer.ends_turn:
            self.stop("Stopped, because the call was rejected.")
        return answer

    def _take_approval(self, frame: Frame, direct: asyncio.Future[Answer]) -> bool:
        if frame["type"] != "APPROVAL_RESPONSE" or direct.done():
            return False
        self._ask_trust()
        caller, scope = self.caller, frame.get("scope")
        if not caller.may_approve:
            direct.set_result(Answer("rejected", caller.address, "This caller may no longer approve."))
        elif frame.get("approved") is True:
            direct.set_result(Answer(scope if scope in ("session", "always") else "once", caller.address))
        else:
            feedback, is_hard = str(frame.get("feedback") or "")[:2000], frame.get("mode") in (None, "reject_hard")
            direct.set_result(Answer("rejected", caller.address, feedback, ends_turn=is_hard))
        return True

    async def _ask_user(self, question: str, options: list[str]) -> str:
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def take(frame: Frame) -> bool:
            if is_answer := frame["type"] == "ASK_USER_RESPONSE" and not answer.done():
                answer.set_result(shortened(encodable(str(frame.get("answer"))), _ANSWER_CHARS))
            return is_answer

        self._take_answer, seconds = take, self._host.settings.limits.approval_seconds
        asked = {"question": question, "text": question, "options": options, "multi_select": False}
        self.feed.open_request({"type": "ask_user", "id": os.urandom(8).hex(), **asked})
        try:
            return await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            raise UserError(f"the user gave no answer in {seconds:g} s") from None
        finally:
            self.feed.request = self._take_answer = None
