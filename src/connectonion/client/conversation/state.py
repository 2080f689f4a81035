"""What the caller knows of its conversation. The connection's thread writes it, and a waiting caller is woken."""

import threading
from collections import deque
from dataclasses import dataclass, field

from connectonion.client.connection import Connection
from connectonion.client.conversation.replies import question_of
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame

_REQUESTS = ("ask_user", "approval_needed")
_PROGRESS = ("user_input", "llm_call", "llm_result", "thinking", "assistant", "tool_call", "tool_result")
_LOST = (
    "the host no longer has this turn: it may have restarted. The outcome is unknown, so the prompt was not sent again"
)


@dataclass
class Turn:
    input_id: str
    connection: Connection
    last_event: object = None
    request: Frame | None = None  # a question or an approval that is still to be answered
    answer: Frame | None = None  # the last one sent
    ending: Frame | None = None  # OUTPUT or ERROR
    unseen: deque[Frame] = field(default_factory=lambda: deque(maxlen=1000))


class State:
    """The connection's listener."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.session: Frame | None = None
        self.turn: Turn | None = None  # only while it runs
        self.ui: list[Frame] = []

    @property
    def session_id(self) -> str | None:
        return self.session.get("session_id") if self.session else None

    def connect_fields(self) -> Frame:
        turn = self.turn
        resuming = {"input_id": turn.input_id, "last_msg_id": turn.last_event} if turn else {}
        return {name: value for name, value in {"session_id": self.session_id, **resuming}.items() if value}

    def receive(self, frame: Frame) -> bool:
        with self.changed:
            self.changed.notify_all()
            return self.turn is not None and self._apply(self.turn, frame)

    def ended(self, connection: Connection) -> None:
        with self.changed:
            self.changed.notify_all()

    def end(self, turn: Turn, ending: Frame) -> None:
        with self.changed:
            turn.ending, turn.request = turn.ending or ending, None
            if self.turn is turn:
                self.turn = None
            self.changed.notify_all()

    def _apply(self, turn: Turn, frame: Frame) -> bool:
        kind = frame["type"]
        if frame.get("input_id", turn.input_id) != turn.input_id and turn.connection.extended:
            return False
        if kind == "CONNECTED" and frame.get("status") != "running":
            self.end(turn, frames.error(_LOST))
        elif kind == "ERROR":
            return self._apply_error(turn, frame)
        elif kind == "OUTPUT":
            session = frame.get("session")
            self.session = {"session_id": self.session_id, **(session if isinstance(session, dict) else {})}
            self.ui.append({"type": "agent", "content": frame.get("result")})
            self.end(turn, frame)
        elif kind in _REQUESTS or kind in _PROGRESS:
            if kind in _REQUESTS or kind == "tool_result":
                turn.request = frame if kind in _REQUESTS else None
            turn.last_event = frame.get("id", turn.last_event)
            turn.unseen.append(frame)
            self._show(frame)
        return True

    def _apply_error(self, turn: Turn, frame: Frame) -> bool:
        if frame.get("code") == "STALE_ANSWER":
            return True  # answered elsewhere, or too late: the turn goes on
        unnamed = turn.connection.extended and "input_id" not in frame
        if unnamed or frames.error_text(frame).lower().startswith("agent not connected"):
            return False
        self.end(turn, frame)
        return True

    def _show(self, event: Frame) -> None:
        kind, tool_id = event["type"], event.get("tool_id") or event.get("id")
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
