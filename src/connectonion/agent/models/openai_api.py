"""OpenAI's two APIs: Responses for OpenAI itself, and Chat Completions for Ollama, llama.cpp, vLLM and the like."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import openai

from connectonion.agent.chat import ChatMessage, text_of
from connectonion.agent.models import base, tls
from connectonion.agent.models.base import ModelError, ModelReply

_OPENAI_URL = "https://api.openai.com/v1"
_CUT_SHORT = {"length": base.CUT_OFF, "max_output_tokens": base.CUT_OFF, "content_filter": base.WITHHELD}
_REASONING = ("reasoning_content", "reasoning_details")


class OpenAIModel:
    """A model of OpenAI's, or of any server that OPENAI_BASE_URL names, through OpenAI's SDK."""

    def __init__(self, name: str, api_key: str | None) -> None:
        key, url = api_key or os.environ.get("OPENAI_API_KEY"), os.environ.get("OPENAI_BASE_URL")
        if not key and not url:
            raise ModelError(f"the model {name} needs OPENAI_API_KEY, or OPENAI_BASE_URL for a server of your own")
        self.name, self._key = name, key or "none"  # the SDK wants one even for a server that does not
        self._client = openai.AsyncOpenAI(
            api_key=self._key,
            base_url=url or _OPENAI_URL,
            max_retries=base.RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(verify=tls.verifier()),
        )
        # The SDK imports each API at its first use, which must not happen on the event loop.
        self._completions, self._responses = self._client.chat.completions, self._client.responses
        self.uses_responses = f".{self._client.base_url.host}".endswith(".api.openai.com")

    async def complete(self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]) -> ModelReply:
        try:
            if not self.uses_responses:
                try:
                    return await self._chat_completion(system, messages, tools)
                except (openai.BadRequestError, openai.NotFoundError) as error:
                    # A gateway in front of OpenAI passes on its advice to use the other API.
                    if "v1/responses" not in error.message:
                        raise
                    self.uses_responses = True
            return await self._response(system, messages, tools)
        except (openai.OpenAIError, ValueError) as error:
            raise base.request_failed(self.name, error, self._key, "OPENAI_API_KEY") from None
        except (AttributeError, LookupError, TypeError):
            raise ModelError(f"the server of {self.name} sent no model's reply. Check OPENAI_BASE_URL.") from None

    async def close(self) -> None:
        await self._client.close()

    async def _response(self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]) -> ModelReply:
        # Strict is the default here, and would make every optional argument a required one.
        functions: list[Any] = [{"type": "function", "strict": False, **tool} for tool in tools]
        response = await self._responses.create(
            model=self.name,
            instructions=system,
            input=list(_input_items(messages)),
            tools=functions or openai.omit,
            store=False,  # the conversation is kept on the host alone
        )
        if response.error:
            raise ValueError(response.error.message)
        output, usage = response.output, response.usage
        parts = [part for item in output if item.type == "message" for part in item.content]
        raw = [(item.call_id, item.name, item.arguments) for item in output if item.type == "function_call"]
        calls, reason = base.tool_calls(raw, messages), getattr(response.incomplete_details, "reason", None)
        # A reply goes back as it came only if it is whole, and no id or name in it had to be mended.
        is_whole = not reason and all(item.encrypted_content for item in output if item.type == "reasoning")
        is_sound = is_whole and [call[:2] for call in raw] == [(c.id, base.callable_name(c.name)) for c in calls]
        return ModelReply(
            "\n".join(part.text if part.type == "output_text" else part.refusal for part in parts),
            calls,
            _CUT_SHORT.get(reason, f"the reply is incomplete ({reason})") if reason else None,
            {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens} if usage else None,
            {"items": [item.to_dict() for item in output]} if is_sound else None,
        )

    async def _chat_completion(
        self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]
    ) -> ModelReply:
        functions: list[Any] = [{"type": "function", "function": tool} for tool in tools]
        completion: Any = await self._completions.create(
            model=self.name, messages=_chat_messages(self.name, system, messages), tools=functions or openai.omit
        )
        if problem := getattr(completion, "error", None):  # a gateway that fails after it has sent its 200
            raise ValueError(problem.get("message", problem) if isinstance(problem, dict) else problem)
        choice, usage = completion.choices[0], completion.usage
        raw = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return ModelReply(
            text_of({"content": choice.message.content or choice.message.refusal}),
            base.tool_calls(raw, messages),
            _CUT_SHORT.get(choice.finish_reason),
            {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens} if usage else None,
            _reasoning_of(self.name, choice.message),
        )


def _input_items(messages: Sequence[ChatMessage]) -> Iterator[Any]:
    """The history, as the Responses API takes it.

    Encrypted reasoning goes back only within its own turn. A later turn may have another model or key, which could not
    decrypt it.
    """
    turn_start = max((index for index, message in enumerate(messages) if message.get("_prompt")), default=0)
    for index, message in enumerate(messages):
        content, as_it_came = message.get("content"), message.get("_verbatim", {}).get("items", [])
        if as_it_came and index > turn_start:
            yield from as_it_came
        elif message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
        else:
            if content:
                phase = next(({"phase": item["phase"]} for item in as_it_came if item.get("phase")), {})
                content = content if isinstance(content, str) else list(map(_input_part, content))
                yield {"role": message["role"], "content": content, **phase}
            for call in message.get("tool_calls", ()):
                yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _input_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    return {"type": "input_text", "text": part["text"]}


def _chat_messages(model: str, system: str, messages: Sequence[ChatMessage]) -> list[Any]:
    """The history for Chat Completions. A model's reasoning goes back to it alone, since others refuse the fields."""
    sent = base.chat_messages(system, messages)
    for message, public in zip(messages, sent[1:], strict=True):
        verbatim = message.get("_verbatim", {})
        if verbatim.get("model") == model and "tool_calls" in public:
            calls = [call | more for call, more in zip(public["tool_calls"], verbatim["calls"], strict=False)]
            public.update(verbatim["fields"], tool_calls=calls)
    return sent


def _reasoning_of(model: str, message: Any) -> dict[str, Any] | None:
    """The fields that a reasoning model's server adds to a chat completion, and wants back beside its calls."""

    def extras(holder: Any, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(holder, name, None)) is not None}

    fields, calls = extras(message, *_REASONING), [extras(call, "extra_content") for call in message.tool_calls or ()]
    return {"model": model, "fields": fields, "calls": calls} if calls and (fields or any(calls)) else None
