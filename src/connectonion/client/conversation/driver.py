"""Start a turn and follow it to its end, across lost connections. A prompt is sent at most once."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from connectonion.client.connection import Connection
from connectonion.client.connector import Connector
from connectonion.client.conversation import onboarding, replies
from connectonion.client.conversation.handlers import Handlers
from connectonion.client.conversation.replies import Response
from connectonion.client.conversation.state import State, Turn
from connectonion.core.errors import ApprovalPendingError, TurnError, UsageError
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame

_RECONNECT_PAUSES = (0, 0.2, 0.5, 1, 2, 4, 8)
_UNKNOWN = "The outcome is unknown, so the prompt was not sent again."


class Conversation:
    def __init__(self, connector: Connector) -> None:
        self.state = connector.listener = State()
        self._connector = connector
        self._floor = threading.Lock()  # threads that share a remote take turns
        self._left: str | None = None  # the session that `resume` left, to which a connection may still be bound

    @property
    def status(self) -> str:
        turn = self.state.turn
        return "idle" if turn is None else "waiting" if turn.request else "working"

    def input(self, prompt: str, handlers: Handlers, images: object = None, files: object = None) -> Response:
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("the prompt must be some text")
        with self._speaking(handlers):
            self._enter(handlers)  # first, so that a host that is down is no "unknown outcome" of an earlier turn
            turn = self.state.turn
            if turn and (question := turn.request) and question["type"] == "ask_user":
                self.state.ui.append({"type": "user", "content": prompt})
                self._answer(turn, replies.answer_frame(question, prompt), handlers)
            else:
                self._stop(handlers)
                attached = {name: value for name, value in (("images", images), ("files", files)) if value}
                turn = self._start({"prompt": prompt, **attached}, handlers)
            return self._follow(turn, handlers)

    def respond(self, approved: bool, scope: str, handlers: Handlers) -> Response:
        with self._speaking(handlers):
            turn = self.state.turn
            if not (turn and (request := turn.request) and request["type"] == "approval_needed"):
                raise RuntimeError("no approval is waiting: it may have expired, or been answered on the host")
            self._answer(turn, replies.approval_frame(request, {"approved": approved, "scope": scope}), handlers)
            return self._follow(turn, handlers)

    def stop(self, handlers: Handlers) -> bool:
        try:
            return self._stop(handlers)
        except (ConnectionError, TimeoutError):
            return False

    def resume(self, session: Frame | None) -> None:
        """Leave this conversation for another, or with None for a new one."""
        if session is not None and not (isinstance(session, dict) and isinstance(session.get("session_id"), str)):
            raise UsageError("a session is what `current_session` gave: a dict with a `session_id`")
        if turn := self.state.turn:
            self._interrupt(turn)
            self.state.end(turn, frames.error("the conversation was reset"))
        self._left = self.state.session_id or self._left
        self.state.session, self.state.ui = session, []

    @contextmanager
    def _speaking(self, handlers: Handlers) -> Iterator[None]:
        handlers.wait(lambda seconds: self._floor.acquire(timeout=seconds))
        try:
            yield
        except TimeoutError as error:
            if (turn := self.state.turn) and (failure := turn.connection.failure):
                raise ConnectionError(f"{failure}. {_UNKNOWN}") from None
            fate = "The turn goes on: stop() or the next input() ends it" if turn else "Nothing was sent"
            raise TimeoutError(f"{error}. {fate}.") from None
        except (KeyboardInterrupt, SystemExit, InterruptedError):
            if turn := self.state.turn:
                self._interrupt(turn)
            raise
        finally:
            self._floor.release()

    def _start(self, fields: Frame, handlers: Handlers) -> Turn:
        connection = self._enter(handlers)
        if connection.extended:
            session_id = self.state.session_id or os.urandom(16).hex()
            fields = {**fields, "session_id": session_id}
        else:  # upstream binds a socket to one conversation
            bound, wanted = connection.welcome.get("session_id"), self.state.session_id
            if bound != wanted if wanted else bound == self._left:
                self._connector.close()
                connection = self._enter(handlers)
            session_id = str(connection.welcome.get("session_id"))
        turn = Turn(os.urandom(16).hex(), connection)
        frame = {"type": "INPUT", "input_id": turn.input_id, **fields}
        size, limit = len(frames.encode(frame)), frames.positive(connection.welcome.get("request_bytes"))
        if limit and size > limit:
            raise TurnError(f"Agent error: limit: the prompt is {size} bytes, over {limit} (request_bytes)")
        self.state.session = {**(self.state.session or {}), "session_id": session_id}
        self.state.ui.append({"type": "user", "content": fields["prompt"]})
        self.state.turn = turn
        connection.send(frame)
        return turn

    def _enter(self, handlers: Handlers) -> Connection:
        connection = self._connect(handlers)
        if offer := connection.offer:
            self.state.ui.append({**offer, "type": "onboard_required"})
            host = self._connector.destination.address
            credentials = handlers.ask(onboarding.credentials_for, offer, host, handlers.on_onboard)
            connection = self._connect(handlers, credentials)
        if failure := connection.failure:
            raise ConnectionError(str(failure) if failure.kind == "transport" else f"Auth error: {failure}")
        return connection

    def _connect(self, handlers: Handlers, credentials: Frame | None = None) -> Connection:
        connection = self._connector.connection(credentials)
        connection.listener = self.state  # a direct call may have opened it before there was a conversation
        handlers.wait(connection.settled.wait)
        return connection

    def _follow(self, turn: Turn, handlers: Handlers) -> Response:
        while True:
            self._await(lambda: turn.unseen or turn.request or turn.ending or turn.connection.failure, handlers)
            with self.state.changed:
                events, request, ending = list(turn.unseen), turn.request, turn.ending
                turn.unseen.clear()
            if handlers.on_event:
                for event in events:
                    handlers.on_event(event)
            if ending:
                if ending["type"] == "ERROR":
                    raise TurnError(f"Agent error: {frames.error_text(ending)}")
                return Response(str(ending.get("result") or ""), True)
            if request is None:
                self._reconnect(turn, handlers)
            elif request["type"] == "approval_needed":
                if not handlers.on_approval:
                    raise ApprovalPendingError(request)
                verdict = handlers.ask(handlers.on_approval, request)
                self._answer(turn, replies.approval_frame(request, verdict), handlers)
            elif handlers.on_ask:
                self._answer(turn, replies.answer_frame(request, handlers.ask(handlers.on_ask, request)), handlers)
            else:
                return Response(replies.question_of(request), False)

    def _answer(self, turn: Turn, answer: Frame, handlers: Handlers) -> None:
        self._reconnect(turn, handlers, on_purpose=True)
        with self.state.changed:
            if not turn.request or turn.request.get("id") != answer["request_id"]:
                return  # it expired, or was answered on the host
            turn.request, turn.answer = None, answer
        turn.connection.send(answer)

    def _stop(self, handlers: Handlers) -> bool:
        turn = self.state.turn
        if turn is None:
            return False
        while not turn.ending:
            self._reconnect(turn, handlers, on_purpose=True)
            self._interrupt(turn)
            self._await(lambda: turn.ending or turn.connection.failure, handlers)
        return True

    def _interrupt(self, turn: Turn) -> None:
        if turn.ending:
            return
        request, turn.request = turn.request, None
        if request and request["type"] == "approval_needed" and not turn.connection.extended:
            turn.connection.send(replies.approval_frame(request, {"mode": "reject_hard"}))
        else:
            turn.connection.send({"type": "INTERRUPT"})

    def _reconnect(self, turn: Turn, handlers: Handlers, *, on_purpose: bool = False) -> None:
        """If need be. The new CONNECT names the turn, and the host replays what was missed."""
        if turn.connection.closed_by_caller and not on_purpose:
            raise ConnectionError("the remote was closed while its turn ran. The turn goes on: stop() ends it.")
        for pause in _RECONNECT_PAUSES:
            failure = turn.connection.failure
            if failure is None or turn.ending:
                return
            if failure.kind != "transport":
                self.state.end(turn, frames.error(str(failure)))
                raise ConnectionError(f"Auth error: {failure}")
            handlers.sleep(pause)
            turn.connection = self._connect(handlers)
            if turn.answer and turn.connection.extended:
                turn.connection.send(turn.answer)  # it may have been lost; it names its request, so twice does no harm
        if failure := turn.connection.failure:
            raise ConnectionError(f"{failure}. {_UNKNOWN}")

    def _await(self, condition: Callable[[], object], handlers: Handlers) -> None:
        with self.state.changed:
            handlers.wait(lambda seconds: self.state.changed.wait_for(condition, seconds))
