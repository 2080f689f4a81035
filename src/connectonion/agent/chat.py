"""One conversation's memory."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

# In the form of OpenAI's Chat Completions. A key that starts with `_` is our own, and is never sent as it is.
Message = dict[str, Any]


class Chat:
    """A conversation with the model: its messages so far, and the calls that were approved for it."""

    def __init__(
        self, id: str, caller: str = "", messages: Iterable[Message] = (), turn: int = 0, approved: Iterable[str] = ()
    ) -> None:
        self.id, self.caller, self.turn = id, caller, turn
        self.messages = list(messages)
        self.approved = set(approved)  # digests of the calls approved for this conversation
        # What hooks and tools see, as `agent.current_session`.
        self.view: dict[str, Any] = {"session_id": id, "messages": self.messages, "trace": [], "turn": turn}


current_chat: ContextVar[Chat | None] = ContextVar("current_chat", default=None)
