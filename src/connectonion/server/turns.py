"""`input()` on the host. A turn is the model's work on one prompt: a job that outlives the connection that began it.

The model's loop and the database of conversations are imported at the first prompt.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Literal

from connectonion.agent.approver import Answer, Approver
from connectonion.agent.chat import ChatMessage, encodable, text_of, user_message
from connectonion.browser_grammar.callers import remote_caller
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import CallError, UserError
from connectonion.core.result import Outcome
from connectonion.core.text import shortened
from connectonion.gate.permit import Refusal
from connectonion.protocol.frames import Frame
from connectonion.protocol.host_end import Hello, HostConnection
from connectonion.protocol.messages import Error, Interrupt, Prompt, Reply, TurnEvent
from connectonion.server.resuming import Resumable
from connectonion.server.state import HostState
from connectonion.tools import builtin
from connectonion.tools.threads import in_thread

_TURNS_PER_CALLER = 16
_MOST_TURNS = 128
_KEPT_EVENTS = 500
_ANSWER_CHARS = 100_000
_LASTING: dict[str, Literal["session", "always"]] = {"session": "session", "always": "always"}
_CODES = {"auth": "REVOKED", "limit": "LIMIT"}  # of a turn that ends with this kind of error
_NO_MODEL = (
    "You are connected, and call() works. But this host has no model, so it cannot take a task in words. "
    "Its owner can set `model:` in .co/host.yaml, or pass model= to Agent."
)


class TurnRouter:
    """One connection's conversation: it starts turns, passes answers to them, and sends on what they say."""

    def __init__(self, host: HostState, hello: Hello, connection: HostConnection, flush: Callable[[], None]) -> None:
        self._host, self._hello, self._connection, self._flush = host, hello, connection, flush
        self._following: dict[Turn, asyncio.Task[None]] = {}
        wanted = hello.resume.session_id
        owners = _owners(host, wanted) if wanted else []
        # Another caller's conversation cannot be joined: asking for one gets a new one.
        self.session_id = wanted if wanted and (hello.address in owners or not owners) else os.urandom(16).hex()
        self.status = "running" if self._awaited_turn() else "connected" if hello.address in owners else "new"

    def resume(self) -> None:
        """Follow the turn that CONNECT asked for, from the last event that the caller saw."""
        if turn := self._awaited_turn():
            seen = turn.position_after(self._hello.resume.last_msg_id)
            self._follow(turn, seen, asked_from=seen if self._hello.can_answer else turn.position)

    def detach(self) -> None:
        for task in self._following.values():
            task.cancel()
        self._following.clear()

    def receive(self, command: Prompt | Reply | Interrupt, caller: Caller) -> None:
        turn = self._running_turn()
        if isinstance(command, Prompt):
            try:
                self._take_prompt(command, caller)
            except UserError as error:
                self._connection.send(Error(str(error), None, command.input_id))
            except CallError as error:
                self._connection.send(Error(str(error), _CODES[error.kind], command.input_id))
        elif isinstance(command, Interrupt):
            if turn:
                turn.interrupt("Stopped.")
        elif not (turn and turn.take_reply(command)):
            self._connection.send(Error("that request is no longer waiting for an answer", "STALE_ANSWER"))

    def send(self, event: Frame) -> None:
        """Send an event if it fits. An answer is cut until it does, but a request is shown whole or not at all."""
        whole = event["result"] if event["type"] == "OUTPUT" else ""
        limit = len(whole)
        while not (fits := self._connection.fits(event)) and limit:
            limit //= 2
            event = {**event, "result": shortened(whole, limit or 1)}
        if fits:
            self._connection.send(TurnEvent(event))
            self._flush()

    def _follow(self, turn: "Turn", position: int, asked_from: int = 0) -> None:
        """Send the turn's events from `position` on. A request from before `asked_from` is left out."""

        async def send_events(position: int) -> None:
            async with aclosing(turn.changes()) as changes:
                async for _ in changes:
                    for event in turn.events_from(position, asked_from):
                        self.send(event)
                    position = turn.position
            del self._following[turn]

        if turn not in self._following:
            self._following[turn] = asyncio.create_task(send_events(position))

    def _latest_turn(self) -> "Turn | None":
        turn = self._host.jobs.find((Turn, self._hello.address, self.session_id))
        return turn if isinstance(turn, Turn) else None

    def _running_turn(self) -> "Turn | None":
        turn = self._latest_turn()
        return None if turn is None or turn.is_finished else turn

    def _awaited_turn(self) -> "Turn | None":
        """The turn to resume: the one that CONNECT named, even if it is over, or for upstream the running one."""
        if self._hello.follows_any_turn:
            return self._running_turn()
        turn = self._latest_turn()
        return turn if turn and turn.input_id == self._hello.resume.input_id else None

    def _take_prompt(self, command: Prompt, caller: Caller) -> None:
        host = self._host
        if command.session_id and command.session_id != self.session_id:
            self.detach()
            self.session_id = command.session_id
        if command.size > (limit := host.dispatcher.refresh().settings.limits.request_bytes):
            raise CallError(
                "limit", f"limit: the prompt is {command.size} bytes, over the host's {limit} (request_bytes)"
            )
        prompt = user_message(command.prompt, command.images, command.files)
        if turn := self._running_turn():  # a prompt during a turn is the answer to its question, if it has one
            if turn.request and turn.take_reply(Reply(turn.request["id"], text_of(prompt))):
                turn.input_id = command.input_id
                self._follow(turn, turn.position)
            else:
                busy = "a turn is still running in this conversation"
                self._connection.send(Error(busy, "RUNTIME_INPUT_REJECTED", command.input_id))
        elif host.model_name:
            _check_room(host, caller)
            turn = Turn(host, caller, self.session_id, command.input_id, prompt)
            self._follow(turn, 0)
            host.jobs.start(turn)
        else:
            self.send(_output(self.session_id, _NO_MODEL, 0, 0))


class Turn(Resumable):
    """The model's work on one prompt. It keeps its recent events, so that a caller who comes back misses none."""

    gets_grace = False

    def __init__(self, host: HostState, caller: Caller, session_id: str, input_id: str, prompt: ChatMessage) -> None:
        super().__init__(caller, (Turn, caller.address, session_id))
        self.session_id, self.input_id = session_id, input_id
        self.request: Frame | None = None  # the open question or approval: the only event that may be large
        self._host, self._prompt = host, prompt
        self._events: deque[Frame] = deque(maxlen=_KEPT_EVENTS)
        self.position = 0  # how many events it has had
        self._take_reply: Callable[[Reply], bool] | None = None
        self._answer, self._number, self._started = "", 0, time.monotonic()

    def position_after(self, event_id: object) -> int:
        """Where a caller who last saw this event goes on. A tool's call and result share an id, so one may repeat."""
        first = self.position - len(self._events)
        seen = (at for at, event in enumerate(self._events, first + 1) if event_id and event.get("id") == event_id)
        return next(seen, 0)

    def events_from(self, position: int, asked_from: int) -> Iterator[Frame]:
        for at, event in enumerate(list(self._events), self.position - len(self._events)):
            is_open = self.request and self.request["id"] == event.get("id") and at >= asked_from
            if at >= position and ("type" in event or is_open):
                shown = event if "type" in event else self.request or {}
                yield {**shown, "session_id": self.session_id, "input_id": self.input_id}

    def interrupt(self, answer: str) -> None:
        """Stop, and give this as the turn's answer."""
        if self.stopped_as is None:
            self._answer = answer
            self.stop(Outcome())

    def take_reply(self, reply: Reply) -> bool:
        """False unless it answers the open request."""
        return bool(
            self.request and reply.request_id == self.request["id"] and self._take_reply and self._take_reply(reply)
        )

    async def work(self) -> Outcome:
        from connectonion.agent.loop import Loop
        from connectonion.agent.models import open_model
        from connectonion.agent.toolbox import GatedTools
        from connectonion.server import history

        host, prompt = self._host, self._prompt
        del self._prompt  # a finished turn is kept for a while, and must not keep its attachments
        chat = await in_thread(history.load, _database(host), self.caller.address, self.session_id)
        model = await open_model(host.agent, host.settings)
        if model is None:
            raise UserError("the host's model was taken out of host.yaml just now")
        builtin.asker.set(self._ask_user)
        if (browsing := host.dispatcher.last_policy.browser_caller(self.caller)).profile:
            remote_caller.set(browsing)  # so that the agent's hooks use the guest's browser too, as its tools do
        tools = GatedTools(
            host.dispatcher, self._current_caller, Approver(host.project, self._ask_approval, chat.approved)
        )
        try:
            self._answer = await Loop(host.agent, model, tools, chat, self._emit).run(prompt)
        finally:
            self._number, self._working = chat.turn, None  # from here on, nothing may interrupt the saving
            await in_thread(history.save, _database(host), chat)
        return Outcome()

    def finish(self, outcome: Outcome) -> None:
        if outcome.error_kind:
            self._keep(Error(str(outcome.error), _CODES.get(outcome.error_kind)).frame())
        else:
            self._keep(_output(self.session_id, self._answer, self._number, time.monotonic() - self._started))
        super().finish(outcome)

    def _keep(self, event: Frame) -> None:
        self._events.append(event)
        self.position += 1
        self.wake_followers()

    def _emit(self, event: Frame) -> Frame:
        event = {"id": os.urandom(8).hex(), **event, "ts": time.time()}
        self._keep(event)
        return event

    def _open_request(self, request: Frame, take_reply: Callable[[Reply], bool]) -> None:
        self.request, self._take_reply = {**request, "ts": time.time()}, take_reply
        self._keep({"id": request["id"]})  # only its id, to mark its place: once answered it is never replayed

    def _current_caller(self) -> Caller:
        """The caller as trust knows it now. The loop asks before each step, so that none starts after a stop."""
        self.recheck_access(self._host.trust)
        if self.stopped_as:
            raise asyncio.CancelledError
        return self.caller

    async def _ask_approval(self, call: Call, refusal: Refusal) -> Answer:
        def announce(request_id: str, answer: asyncio.Future[Answer]) -> None:
            about = {"tool": call.tool, "arguments": call.args, "tool_call_id": call.exec_id}
            request = {"type": "approval_needed", "id": request_id, **about, "description": refusal.message}
            self._open_request(request, lambda reply: self._take_approval(reply, answer))

        try:
            answer = await self._host.approvals.ask(call, refusal, announce)
        finally:
            self.request = self._take_reply = None
        if answer.ends_turn:
            self.interrupt("Stopped, because the call was rejected.")
        return answer

    def _take_approval(self, reply: Reply, answer: asyncio.Future[Answer]) -> bool:
        if reply.approved is None or answer.done():
            return False
        self.recheck_access(self._host.trust)
        by = self.caller.address
        if not self.caller.may_approve:
            answer.set_result(Answer("rejected", by, "This caller may no longer approve."))
        elif reply.approved:
            answer.set_result(Answer(_LASTING.get(reply.scope, "once"), by))
        else:
            answer.set_result(Answer("rejected", by, reply.text[:2000], ends_turn=reply.mode == "reject_hard"))
        return True

    async def _ask_user(self, question: str, options: list[str]) -> str:
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def take(reply: Reply) -> bool:
            if is_answer := reply.approved is None and not answer.done():
                answer.set_result(shortened(encodable(reply.text), _ANSWER_CHARS))
            return is_answer

        seconds = self._host.settings.limits.approval_seconds
        asked = {"question": question, "text": question, "options": options, "multi_select": False}
        self._open_request({"type": "ask_user", "id": os.urandom(8).hex(), **asked}, take)
        try:
            return await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            raise UserError(f"the user gave no answer in {seconds:g} s") from None
        finally:
            self.request = self._take_reply = None


def _database(host: HostState) -> str:
    return os.path.join(host.project, ".co", "conversations.db")


def _running_turns(host: HostState) -> list[Turn]:
    return [job for job in host.jobs.running if isinstance(job, Turn)]


def _owners(host: HostState, session_id: str) -> list[str]:
    """The callers who have a conversation with this id."""
    owners = [turn.caller.address for turn in _running_turns(host) if turn.session_id == session_id]
    if not owners and os.path.exists(_database(host)):
        from connectonion.server import history

        return history.callers_of(_database(host), session_id)
    return owners


def _check_room(host: HostState, caller: Caller) -> None:
    turns = _running_turns(host)
    if sum(turn.caller.address == caller.address for turn in turns) >= _TURNS_PER_CALLER:
        raise CallError("limit", f"limit: you have {_TURNS_PER_CALLER} turns running. Wait for one, or stop it.")
    if len(turns) >= _MOST_TURNS:
        raise CallError("limit", f"limit: the host has {_MOST_TURNS} turns running. Try again later.")
    host.turns.take(caller, host.settings.limits)


def _output(session_id: str, text: str, turn: int, seconds: float) -> Frame:
    """A turn's last event. Upstream's clients send `session` back in CONNECT, so the history stays out of it."""
    session = {"session_id": session_id, "turn": turn}
    about = {"session_id": session_id, "duration_ms": round(seconds * 1000), "session": session}
    return {"type": "OUTPUT", "result": text, **about}
