"""`input()` on the caller's side: start a turn and follow it to its end, across lost connections.

A prompt is sent at most once. A script that only makes direct calls never loads this module.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from connectonion.client.connection import Connector, SocketDriver
from connectonion.client.handlers import Handlers
from connectonion.client.reconnection import Reconnection, may_pass
from connectonion.core.errors import ApprovalPendingError, ConnectError, TurnError, TurnTimeoutError, UsageError
from connectonion.protocol import frames
from connectonion.protocol.connection import Resume
from connectonion.protocol.frames import Frame
from connectonion.protocol.messages import Connected, Error, Interrupt, Prompt, Reply, TurnEvent, answer_text

_RECONNECT_SECONDS = 15
_SCOPES = ("once", "session", "always")
_REQUESTS = ("ask_user", "approval_needed")
_PROGRESS = ("user_input", "llm_call", "llm_result", "thinking", "assistant", "tool_call", "tool_result")
_UNKNOWN = "The outcome is unknown, so the prompt was not sent again."
_LOST = (
    "the host no longer has this turn: it may have restarted. The outcome is unknown, so the prompt was not sent again"
)


@dataclass(frozen=True)
class Response:
    """What `input()` returns. With `done` false, `text` is a question, and the next `input()` answers it."""

    text: str
    done: bool


@dataclass
class _Turn:
    input_id: str
    driver: SocketDriver
    last_event: object = None
    request: Frame | None = None  # a question or an approval that is still to be answered
    reply: Reply | None = None  # the last one sent
    ending: Response | Error | None = None
    unseen: deque[Frame] = field(default_factory=lambda: deque(maxlen=1000))


class ConversationState:
    """What the caller knows of its conversation. The connection's thread writes it, and wakes the waiting caller."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.session: Frame | None = None
        self.turn: _Turn | None = None  # only while it runs
        self.ui: list[Frame] = []

    @property
    def session_id(self) -> str | None:
        return self.session.get("session_id") if self.session else None

    def resume(self) -> Resume:
        turn = self.turn
        return Resume(self.session_id, turn.input_id, turn.last_event) if turn else Resume(self.session_id)

    def receive(self, event: Connected | Error | TurnEvent | None) -> None:
        with self.changed:
            self.changed.notify_all()
            if (turn := self.turn) is None:
                return
            match event:
                case Connected() if event.status != "running":
                    self.end(turn, Error(_LOST, "TURN_LOST"))
                case Error() if event.input_id == turn.input_id:
                    self.end(turn, event)
                case TurnEvent(fields) if fields.get("input_id", turn.input_id) == turn.input_id:
                    self._apply(turn, fields)

    def end(self, turn: _Turn, ending: Response | Error) -> None:
        with self.changed:
            turn.ending, turn.request = turn.ending or ending, None
            if self.turn is turn:
                self.turn = None
            self.changed.notify_all()

    def _apply(self, turn: _Turn, event: Frame) -> None:
        kind = event["type"]
        if kind == "OUTPUT":
            session = event.get("session")
            self.session = {"session_id": self.session_id, **(session if isinstance(session, dict) else {})}
            self.ui.append({"type": "agent", "content": event.get("result")})
            self.end(turn, Response(str(event.get("result") or ""), True))
        elif kind in _REQUESTS or kind in _PROGRESS:
            if kind in _REQUESTS or kind == "tool_result":
                turn.request = event if kind in _REQUESTS else None
            turn.last_event = event.get("id", turn.last_event)
            turn.unseen.append(event)
            self._show(event)

    def _show(self, event: Frame) -> None:
        kind, tool_id = event["type"], event.get("tool_id")
        if kind == "tool_call":
            call = {"type": kind, "id": tool_id, "name": event.get("name"), "args": event.get("args")}
            self.ui.append({**call, "status": "running"})
        elif kind == "tool_result":
            status = "done" if event.get("status") in ("success", "completed") else "error"
            if started := next((item for item in reversed(self.ui) if item.get("id") == tool_id), None):
                started.update(status=status, result=event.get("result"))
        elif kind == "assistant":
            self.ui.append({"type": "agent", "content": event.get("content")})
        elif kind == "ask_user":
            self.ui.append({**event, "text": question_of(event)})
        elif kind in ("approval_needed", "thinking"):
            self.ui.append(event)


class Conversation:
    """A caller's conversation with one host's model. Its methods block."""

    def __init__(self, connector: Connector) -> None:
        self.state = connector.listener = ConversationState()
        self._connector = connector
        self._lock = threading.Lock()  # threads that share a remote take turns
        self._previous_session_id: str | None = None  # before `resume`; a connection may still be bound to it

    @property
    def status(self) -> str:
        turn = self.state.turn
        return "idle" if turn is None else "waiting" if turn.request else "working"

    def input(self, prompt: str, handlers: Handlers, images: object = None, files: object = None) -> Response:
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("the prompt must be some text")
        with self._exclusive(handlers):
            # Connect first, or a host that is down would be reported as the unknown outcome of an earlier turn.
            self._admitted_driver(handlers)
            turn = self.state.turn
            if turn and (question := turn.request) and question["type"] == "ask_user":
                self.state.ui.append({"type": "user", "content": prompt})
                self._reply(turn, _answer(question, prompt), handlers)
            else:
                self._stop(handlers)
                turn = self._start(Prompt(os.urandom(16).hex(), prompt, images, files), handlers)
            return self._follow(turn, handlers)

    def respond(self, approved: bool, scope: str, handlers: Handlers) -> Response:
        with self._exclusive(handlers):
            turn = self.state.turn
            if not (turn and (request := turn.request) and request["type"] == "approval_needed"):
                raise RuntimeError("no approval is waiting: it may have expired, or been answered on the host")
            self._reply(turn, _approval(request, {"approved": approved, "scope": scope}), handlers)
            return self._follow(turn, handlers)

    def stop(self, handlers: Handlers) -> bool:
        try:
            return self._stop(handlers)
        except (ConnectError, TurnTimeoutError):
            return False

    def resume(self, session: Frame | None) -> None:
        """Leave this conversation for another, or with None for a new one."""
        if session is not None and not (isinstance(session, dict) and isinstance(session.get("session_id"), str)):
            raise UsageError("a session is what `current_session` gave: a dict with a `session_id`")
        if turn := self.state.turn:
            self._interrupt(turn)
            self.state.end(turn, Error("the conversation was reset", "CLOSED"))
        self._previous_session_id = self.state.session_id or self._previous_session_id
        self.state.session, self.state.ui = session, []

    @contextmanager
    def _exclusive(self, handlers: Handlers) -> Iterator[None]:
        handlers.wait(lambda seconds: self._lock.acquire(timeout=seconds))
        try:
            yield
        except TurnTimeoutError as error:
            if (turn := self.state.turn) and (failure := turn.driver.failure):
                raise ConnectError(f"{failure}. {_UNKNOWN}", failure.code) from None
            fate = "The turn goes on: stop() or the next input() ends it" if turn else "Nothing was sent"
            raise TurnTimeoutError(f"{error}. {fate}.") from None
        except (KeyboardInterrupt, SystemExit, InterruptedError):
            if turn := self.state.turn:
                self._interrupt(turn)
            raise
        finally:
            self._lock.release()

    def _start(self, prompt: Prompt, handlers: Handlers) -> _Turn:
        driver, wanted = self._admitted_driver(handlers), self.state.session_id
        if _knows_ids(driver):
            session_id = wanted or os.urandom(16).hex()
        else:  # the connection is bound to one conversation, so another one needs a new connection
            bound = _connected(driver).session_id
            is_wrong = (bound != wanted) if wanted else (bound == self._previous_session_id)
            if is_wrong:
                self._connector.close()
                driver = self._admitted_driver(handlers)
            session_id = _connected(driver).session_id
        prompt = prompt._replace(session_id=session_id)
        size, limit = len(frames.encode(prompt.frame())), _connected(driver).request_bytes
        if limit and size > limit:
            raise TurnError(f"Agent error: limit: the prompt is {size} bytes, over {limit} (request_bytes)", "LIMIT")
        self.state.session = {**(self.state.session or {}), "session_id": session_id}
        self.state.ui.append({"type": "user", "content": prompt.prompt})
        turn = self.state.turn = _Turn(prompt.input_id, driver)
        driver.send(prompt)
        return turn

    def _admitted_driver(self, handlers: Handlers) -> SocketDriver:
        """A connection on which the host has let this caller in, by onboarding if need be."""
        driver = self._connect(handlers)
        if driver.route and (offer := driver.route.connection.offer):
            self.state.ui.append({**offer, "type": "onboard_required"})
            driver = self._connect(handlers, handlers.credentials_for(offer, self._connector.destination.address))
        if failure := driver.failure:
            raise ConnectError(str(failure) if failure.kind == "transport" else f"Auth error: {failure}", failure.code)
        return driver

    def _connect(self, handlers: Handlers, credentials: Frame | None = None) -> SocketDriver:
        driver = self._connector.driver(credentials)
        driver.listener = self.state  # a direct call may have opened it before there was a conversation
        handlers.wait(driver.handshake_ended.wait)
        return driver

    def _follow(self, turn: _Turn, handlers: Handlers) -> Response:
        while True:
            self._await(lambda: turn.unseen or turn.request or turn.ending or turn.driver.failure, handlers)
            with self.state.changed:
                events, request, ending = list(turn.unseen), turn.request, turn.ending
                turn.unseen.clear()
            if handlers.on_event:
                for event in events:
                    handlers.on_event(event)
            if isinstance(ending, Error):
                raise TurnError(f"Agent error: {ending.message}", ending.code)
            if ending:
                return ending
            if request is None:
                self._reconnect(turn, handlers)
            elif request["type"] == "approval_needed":
                if not handlers.on_approval:
                    raise ApprovalPendingError(request)
                self._reply(turn, _approval(request, handlers.ask(handlers.on_approval, request)), handlers)
            elif handlers.on_ask:
                self._reply(turn, _answer(request, handlers.ask(handlers.on_ask, request)), handlers)
            else:
                return Response(question_of(request), False)

    def _reply(self, turn: _Turn, reply: Reply, handlers: Handlers) -> None:
        self._reconnect(turn, handlers, even_if_closed=True)
        with self.state.changed:
            if not turn.request or turn.request.get("id") != reply.request_id:
                return  # it expired, or was answered on the host
            turn.request, turn.reply = None, reply
        turn.driver.send(reply)

    def _stop(self, handlers: Handlers) -> bool:
        turn = self.state.turn
        if turn is None:
            return False
        while not turn.ending:
            self._reconnect(turn, handlers, even_if_closed=True)
            self._interrupt(turn)
            self._await(lambda: turn.ending or turn.driver.failure, handlers)
        return True

    def _interrupt(self, turn: _Turn) -> None:
        if not turn.ending:
            turn.request = None
            turn.driver.send(Interrupt())

    def _reconnect(self, turn: _Turn, handlers: Handlers, *, even_if_closed: bool = False) -> None:
        """Connect again if the turn's connection has ended. The new CONNECT names the turn, and the host replays it."""
        if turn.driver.closed_by_caller and not even_if_closed:
            raise ConnectError("the remote was closed while its turn ran. The turn goes on: stop() ends it.", "CLOSED")
        outage = Reconnection(_RECONNECT_SECONDS)
        while (failure := turn.driver.failure) and not turn.ending:
            if failure.code != "CLOSED" and not may_pass(failure, was_let_in=True):
                self.state.end(turn, Error(str(failure), failure.code))
                raise ConnectError(f"Auth error: {failure}", failure.code)
            if (pause := outage.next_pause()) is None:
                raise ConnectError(f"{failure}. {_UNKNOWN}", failure.code)
            handlers.sleep(pause)
            turn.driver = self._connect(handlers)
            if turn.reply and _knows_ids(turn.driver):
                turn.driver.send(turn.reply)  # it may have been lost

    def _await(self, condition: Callable[[], object], handlers: Handlers) -> None:
        with self.state.changed:
            handlers.wait(lambda seconds: self.state.changed.wait_for(condition, seconds))


def question_of(request: Frame) -> str:
    return str(request.get("question") or request.get("text") or "")


def _approval(request: Frame, verdict: object) -> Reply:
    """The reply for what `on_approval` returned. Only True approves, so that a callback's "no" does not."""
    fields = verdict if isinstance(verdict, Mapping) else {"approved": verdict}
    if (scope := fields.get("scope", "once")) not in _SCOPES:
        raise UsageError(f"an approval's scope is one of {', '.join(_SCOPES)}, and not {scope!r}")
    feedback, mode = str(fields.get("feedback") or ""), str(fields.get("mode") or "reject_soft")
    return Reply(request.get("id"), feedback, fields.get("approved") is True, scope, mode)


def _answer(request: Frame, answer: object) -> Reply:
    return Reply(request.get("id"), answer_text(answer))


def _knows_ids(driver: SocketDriver) -> bool:
    return driver.route is not None and driver.route.connection.peer_knows_ids


def _connected(driver: SocketDriver) -> Connected:
    assert driver.route and driver.route.connection.connected
    return driver.route.connection.connected
