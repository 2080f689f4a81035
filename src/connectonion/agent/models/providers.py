"""Choose who serves an agent's model: the owner's own object, or a provider's SDK."""

import inspect
from collections.abc import Sequence
from typing import Any

from connectonion.agent.chat import ChatMessage
from connectonion.agent.config import AgentConfig
from connectonion.agent.models.base import Model, ModelError, ModelReply, chat_messages, tool_calls
from connectonion.config.settings import Settings
from connectonion.core.errors import missing_extra
from connectonion.tools.threads import in_thread


async def open_model(agent: AgentConfig, settings: Settings) -> Model | None:
    """The model for one turn, or None if none is configured."""
    name = agent.model_name or settings.model
    if name and agent.llm is not None:
        return CustomModel(name, agent.llm)
    # On a thread, since importing an SDK takes a second in which direct calls must go on.
    return await in_thread(_from_sdk, name, agent.api_key) if name else None


def _from_sdk(name: str, api_key: str | None) -> Model:
    extra = "anthropic" if name.startswith("claude-") else "openai"
    try:
        if extra == "anthropic":
            from connectonion.agent.models.anthropic_messages import AnthropicModel

            return AnthropicModel(name, api_key)
        from connectonion.agent.models.openai_api import OpenAIModel

        return OpenAIModel(name, api_key)
    except ImportError:
        raise missing_extra(extra, f"The model {name}") from None


class CustomModel:
    """`Agent(llm=...)`: any object with `complete(messages, tools=)`."""

    def __init__(self, name: str, llm: Any) -> None:
        self.name, self._llm = name, llm

    async def complete(self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]) -> ModelReply:
        try:
            reply = await in_thread(lambda: self._llm.complete(chat_messages(system, messages), tools=tools or None))
            reply = await reply if inspect.isawaitable(reply) else reply
            calls = getattr(reply, "tool_calls", None) or ()
            raw = [(getattr(call, "id", None), call.name, call.arguments) for call in calls]
            return ModelReply(str(reply.content or ""), tool_calls(raw, messages))
        except Exception as error:
            raise ModelError(f"{self.name} failed: {type(error).__name__}: {error}") from error

    async def close(self) -> None:
        """The object is its maker's, and outlives the turn."""
