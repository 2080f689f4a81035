"""The models that an agent can use. Each SDK is an extra, and is imported only when its model is asked."""

from connectonion.agent.agent import Agent
from connectonion.agent.blocking import in_thread
from connectonion.agent.models.base import Model, ModelError, Reply, ToolCall, callable_name
from connectonion.agent.models.custom import CustomModel
from connectonion.config.settings import Settings
from connectonion.core.errors import missing_extra

__all__ = ["Model", "ModelError", "Reply", "ToolCall", "callable_name", "open_model"]


async def open_model(agent: Agent, settings: Settings) -> Model | None:
    """For one turn. None if no model is configured."""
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
        from connectonion.agent.models.openai_chat import OpenAIModel

        return OpenAIModel(name, api_key)
    except ImportError:
        raise missing_extra(extra, f"The model {name}") from None
