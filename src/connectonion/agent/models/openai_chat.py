"""Chat Completions: OpenAI, and through OPENAI_BASE_URL also Ollama, llama.cpp and vLLM."""

import os
from collections.abc import Sequence
from typing import Any

import openai

from connectonion.agent.chat import Message, text_of
from connectonion.agent.models import base
from connectonion.agent.models.base import ModelError, Reply

_CUT_SHORT = {"length": base.CUT_OFF, "content_filter": base.WITHHELD}
_REASONING = ("reasoning_content", "reasoning_details")


class OpenAIModel:
    """A model on any server that speaks Chat Completions, through OpenAI's SDK."""

    def __init__(self, name: str, api_key: str | None) -> None:
        key, url = api_key or os.environ.get("OPENAI_API_KEY"), os.environ.get("OPENAI_BASE_URL")
        if not key and not url:
            raise ModelError(f"the model {name} needs OPENAI_API_KEY, or OPENAI_BASE_URL for a server of your own")
        self.name, self._key = name, key or "none"  # the SDK wants one even for a server that does not
        self._client = openai.AsyncOpenAI(api_key=self._key, base_url=url or None, max_retries=base.RETRIES)
        self._completions = self._client.chat.completions

    async def complete(self, system: str, messages: Sequence[Message], tools: list[dict[str, Any]]) -> Reply:
        functions: list[Any] = [{"type": "function", "function": tool} for tool in tools]
        try:
            completion = await self._completions.create(
                model=self.name, messages=_sent(self.name, system, messages), tools=functions or openai.omit
            )
            return _reply(self.name, completion, messages)
        except (openai.OpenAIError, ValueError) as error:
            raise base.request_failed(self.name, error, self._key, "OPENAI_API_KEY") from None
        except (AttributeError, LookupError, TypeError):
            raise ModelError(f"the server of {self.name} sent no chat completion. Check OPENAI_BASE_URL.") from None

    async def close(self) -> None:
        await self._client.close()


def _sent(model: str, system: str, messages: Sequence[Message]) -> list[Any]:
    """A reasoning model's server wants its own fields back beside the calls, and any other server may refuse them."""
    sent = base.chat_messages(system, messages)
    for message, public in zip(messages, sent[1:], strict=True):
        verbatim = message.get("_verbatim", {})
        if verbatim.get("model") == model and "tool_calls" in public:
            calls = [call | more for call, more in zip(public["tool_calls"], verbatim["calls"], strict=False)]
            public.update(verbatim["fields"], tool_calls=calls)
    return sent


def _verbatim(model: str, message: Any) -> dict[str, Any] | None:
    def extras(holder: Any, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(holder, name, None)) is not None}

    fields, calls = extras(message, *_REASONING), [extras(call, "extra_content") for call in message.tool_calls or ()]
    return {"model": model, "fields": fields, "calls": calls} if calls and (fields or any(calls)) else None


def _reply(model: str, completion: Any, history: Sequence[Message]) -> Reply:
    if problem := getattr(completion, "error", None):  # a gateway that fails after it has sent its 200
        raise ValueError(problem.get("message", problem) if isinstance(problem, dict) else problem)
    choice, usage = completion.choices[0], completion.usage
    raw = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return Reply(
        text_of({"content": choice.message.content or choice.message.refusal}),
        base.tool_calls(raw, history),
        _CUT_SHORT.get(choice.finish_reason),
        {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens} if usage else None,
        _verbatim(model, choice.message),
    )
