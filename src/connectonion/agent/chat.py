"""One conversation's memory."""

from contextvars import ContextVar
from typing import Any

# In the form of OpenAI's Chat Completions. A key that starts with `_` is our own, and is never sent as it is.
Message = dict[str, Any]


class Chat:
    def __init__(
        self, id: str, caller: str = "", messages: list[Message] | None = None, turn: int = 0, approved: object = ()
    ) -> None:
        self.id, self.caller, self.turn = id, caller, turn
        self.messages = messages or []
        # Digests of the calls approved for this conversation.
        self.approved: set[str] = set(approved) if isinstance(approved, list) else set()
        self.view: dict[str, Any] = {"session_id": id, "messages": self.messages, "trace": [], "turn": turn}


current_chat: ContextVar[Chat | None] = ContextVar("current_chat", default=None)
