"""`Agent(llm=...)`: any object with `complete(messages, tools=)`."""

import inspect
from collections.abc import Sequence
from typing import Any

from connectonion.agent.blocking import in_thread
from connectonion.agent.chat import Message
from connectonion.agent.models.base import ModelError, Reply, chat_messages, tool_calls


class CustomModel:
    def __init__(self, name: str, llm: Any) -> None:
        self.name, self._llm = name, llm

    async def complete(self, system: str, messages: Sequence[Message], tools: list[dict[str, Any]]) -> Reply:
        try:
            reply = await in_thread(lambda: self._llm.complete(chat_messages(system, messages), tools=tools or None))
            reply = await reply if inspect.isawaitable(reply) else reply
            calls = getattr(reply, "tool_calls", None) or ()
            raw = [(getattr(call, "id", None), call.name, call.arguments) for call in calls]
            return Reply(str(reply.content or ""), tool_calls(raw, messages))
        except Exception as error:
            raise ModelError(f"{self.name} failed: {type(error).__name__}: {error}") from error

    async def close(self) -> None:
        """The object is its maker's, and outlives the turn."""
