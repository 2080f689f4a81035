"""Which connection speaks in which conversation, and the turns that run."""

import asyncio
import os
import re
from collections import OrderedDict
from typing import TYPE_CHECKING

from connectonion.agent import Agent
from connectonion.agent.chat import Message
from connectonion.agent.content import text_of, user_message
from connectonion.core.calls import Caller
from connectonion.core.errors import UserError
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame
from connectonion.server.turns.feed import Feed, output

if TYPE_CHECKING:
    from connectonion.config.settings import Settings
    from connectonion.server.session import Session
    from connectonion.server.turns.turn import Turn

_TURNS_PER_CALLER = 16
_MOST_TURNS = 128
_KEPT_FINISHED = 32  # for callers who were cut off just before the end
_NO_MODEL = (
    "You are connected, and call() works. But this host has no model, so it cannot take a task in words. "
    "Its owner can set `model:` in .co/host.yaml, or pass model= to Agent."
)
_HOST_STOPPED = "the host stopped, and ended the turn before it finished"

_Key = tuple[str, str]  # the caller's address, and the conversation's id


class Turns:
    def __init__(self, agent: Agent, project: str) -> None:
        self.agent = agent
        self._database = os.path.join(project, ".co", "conversations.db")
        self._bound: dict[Session, _Key] = {}
        self._running: dict[_Key, Turn] = {}
        self._finished: OrderedDict[_Key, Feed] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()

    def attach(self, session: "Session", connect: Frame, connected: Frame) -> None:
        """Answer a CONNECT: `connected` still lacks what it says about the conversation. Nothing is stored."""
        assert session.caller
        address, wanted = session.caller.address, _as_id(connect.get("session_id"))
        owners = self._owners(wanted) if wanted else []
        chat_id = wanted if wanted and (address in owners or not owners) else os.urandom(16).hex()
        key = self._bound[session] = address, chat_id
        feed = self._feed_for(session, key, connect)
        status = "running" if feed else "connected" if address in owners else "new"
        session.send({**connected, "session_id": chat_id, "status": status})
        if feed:  # upstream's old client cannot answer: it sends its answer as the next prompt
            can_answer = session.channel.extended or session.signs_commands
            feed.follow(session, connect.get("last_msg_id"), can_answer=can_answer)

    def detach(self, session: "Session") -> None:
        key = self._bound.pop(session, None)
        if key in self._running:
            self._running[key].feed.followers.discard(session)

    def receive(self, session: "Session", frame: Frame, size: int) -> bool:
        """False for a frame that is not about conversations."""
        kind = frame["type"]
        if kind not in ("INPUT", "INTERRUPT", "ASK_USER_RESPONSE", "APPROVAL_RESPONSE"):
            return False
        if caller := session.still_admitted():
            turn = self._running.get(self._bound[session])
            if kind == "INPUT":
                self._input(session, caller, frame, size)
            elif kind == "INTERRUPT":
                if turn:
                    turn.stop()
            elif not (turn and turn.answer(frame)):
                session.send(frames.error("that request is no longer waiting for an answer", "STALE_ANSWER"))
        return True

    async def close(self) -> None:
        for turn in self._running.values():
            turn.stop(frames.error(_HOST_STOPPED))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    def model_name(self, settings: "Settings") -> str | None:
        return self.agent.model_name or settings.model

    def _owners(self, chat_id: str) -> list[str]:
        owners = [address for address, running_id in self._running if running_id == chat_id]
        if not owners and os.path.exists(self._database):
            from connectonion.server.turns import history

            return history.callers_of(self._database, chat_id)
        return owners

    def _feed_for(self, session: "Session", key: _Key, connect: Frame) -> Feed | None:
        """Our own client names the turn that it awaits, and gets that one's end even if it is over."""
        feed = self._running[key].feed if key in self._running else None
        if not session.channel.extended:
            return feed
        feed = feed or self._finished.get(key)
        return feed if feed and feed.input_id == connect.get("input_id") else None

    def _input(self, session: "Session", caller: Caller, frame: Frame, size: int) -> None:
        input_id = _as_id(frame.get("input_id")) or ""
        named = _as_id(frame.get("session_id")) if session.channel.extended else None
        if named and named != self._bound[session][1]:
            self.detach(session)
            self._bound[session] = caller.address, named
        key = self._bound[session]
        try:
            if size > (limit := session.host.settings.limits.request_bytes):
                raise UserError(f"limit: the prompt is {size} bytes, over the host's {limit} (request_bytes)")
            prompt = user_message(frame.get("prompt"), frame.get("images"), frame.get("files"))
            if key in self._running:
                self._interject(session, self._running[key], input_id, prompt)
            elif self.model_name(session.host.dispatcher.refresh().settings):
                self._start(session, caller, Feed(key[1], input_id), prompt)
            else:
                session.send(output(key[1], _NO_MODEL, 0, 0))
        except UserError as error:
            session.send({**frames.error(str(error)), "input_id": input_id})

    def _interject(self, session: "Session", turn: "Turn", input_id: str, prompt: Message) -> None:
        """A prompt during a turn is the answer to its question, if it has one."""
        request = turn.feed.request or {}
        if turn.answer({"type": "ASK_USER_RESPONSE", "request_id": request.get("id"), "answer": text_of(prompt)}):
            turn.feed.input_id = input_id
            turn.feed.followers.add(session)
        else:
            busy = frames.error("a turn is still running in this conversation", "RUNTIME_INPUT_REJECTED")
            session.send({**busy, "input_id": input_id})

    def _start(self, session: "Session", caller: Caller, feed: Feed, prompt: Message) -> None:
        from connectonion.server.turns.turn import Turn

        if session.host.stopping:
            raise UserError("the host is stopping, so the turn did not start")
        if sum(address == caller.address for address, _ in self._running) >= _TURNS_PER_CALLER:
            raise UserError(f"limit: you have {_TURNS_PER_CALLER} turns running. Wait for one, or stop it.")
        if len(self._running) >= _MOST_TURNS:
            raise UserError(f"limit: the host has {_MOST_TURNS} turns running. Try again later.")
        key = caller.address, feed.chat_id
        turn = self._running[key] = Turn(session.host, self.agent, self._database, caller, feed)
        self._finished.pop(key, None)
        feed.followers.add(session)
        task = asyncio.create_task(self._see_through(key, turn, prompt))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _see_through(self, key: _Key, turn: "Turn", prompt: Message) -> None:
        try:
            turn.feed.end(await turn.run(prompt))
        finally:
            self._finished[key] = self._running.pop(key).feed
            if len(self._finished) > _KEPT_FINISHED:
                self._finished.popitem(last=False)


def _as_id(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(r"[!-~]{1,128}", value) else None
