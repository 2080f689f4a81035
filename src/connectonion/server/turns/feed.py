"""What a turn has said, and the connections that hear it. One that comes back is told what it missed."""

import os
import time
from collections import deque
from typing import TYPE_CHECKING

from connectonion.core.text import shortened
from connectonion.protocol.frames import Frame

if TYPE_CHECKING:
    from connectonion.server.session import Session

_KEPT_EVENTS = 500


class Feed:
    def __init__(self, chat_id: str, input_id: str) -> None:
        self.chat_id, self.input_id = chat_id, input_id
        self.followers: set[Session] = set()
        self.request: Frame | None = None  # the open question or approval: the only event that may be large
        self._events: deque[Frame] = deque(maxlen=_KEPT_EVENTS)
        self._ending: Frame | None = None

    def emit(self, event: Frame) -> Frame:
        event = {"id": os.urandom(8).hex(), **event, "ts": time.time()}
        self._events.append(event)
        self._broadcast(event)
        return event

    def open_request(self, request: Frame) -> None:
        self.request = {**request, "ts": time.time()}
        self._events.append({"id": request["id"]})  # only its place, as it is never replayed once it is closed
        self._broadcast(self.request)

    def end(self, ending: Frame) -> None:
        self._ending = ending
        self._broadcast(ending)
        self.followers.clear()

    def follow(self, session: "Session", last_seen: object, *, can_answer: bool) -> None:
        events = list(self._events)
        # A tool's call and result share an id, so the earlier one counts: better twice than never.
        seen = next((index + 1 for index, event in enumerate(events) if event["id"] == last_seen), 0)
        for event in events[seen:]:
            if "type" in event:
                self._send(session, event)
            elif can_answer and self.request and self.request["id"] == event["id"]:
                self._send(session, self.request)
        if self._ending:
            self._send(session, self._ending)
        else:
            self.followers.add(session)

    def _broadcast(self, frame: Frame) -> None:
        for session in list(self.followers):
            self._send(session, frame)

    def _send(self, session: "Session", frame: Frame) -> None:
        """A request is shown whole or not at all; the owner can still answer it with `co approve`."""
        frame = {**frame, "session_id": self.chat_id}
        if session.channel.extended:
            frame["input_id"] = self.input_id
        limit = len(frame.get("result") or "") if frame["type"] == "OUTPUT" else 0
        whole = frame.get("result", "")
        while not (fits := session.fits(frame)) and limit:
            limit //= 2
            frame["result"] = shortened(whole, limit or 1)
        if fits:
            session.send(frame)


def output(chat_id: str, text: str, turn: int, seconds: float) -> Frame:
    """Upstream's clients send `session` back in CONNECT, which must stay small: the history stays here."""
    session = {"session_id": chat_id, "turn": turn}
    about = {"session_id": chat_id, "duration_ms": round(seconds * 1000), "session": session}
    return {"type": "OUTPUT", "result": text, **about}
