"""Anthropic's Messages API, for `claude-*` names."""

import json
import os
from collections.abc import Sequence
from typing import Any

import anthropic

from connectonion.agent.chat import Message
from connectonion.agent.content import text_of
from connectonion.agent.models import base
from connectonion.agent.models.base import ModelError, Reply

_MAX_TOKENS = 8192  # the most that the SDK lets every model give without streaming
_CUT_SHORT = {
    "max_tokens": base.CUT_OFF,
    "model_context_window_exceeded": base.CUT_OFF,
    "refusal": base.WITHHELD,
    "schema_enforcement_failed": "the reply did not fit the tool's schema",
}


class AnthropicModel:
    def __init__(self, name: str, api_key: str | None) -> None:
        key, token = api_key or os.environ.get("ANTHROPIC_API_KEY"), os.environ.get("ANTHROPIC_AUTH_TOKEN")
        if not key and not token:
            raise ModelError(f"the model {name} needs ANTHROPIC_API_KEY")
        self.name, self._key = name, key or token or ""
        self._client = anthropic.AsyncAnthropic(
            api_key=key or None, auth_token=None if key else token, max_retries=base.RETRIES
        )
        self._messages = self._client.messages

    async def complete(self, system: str, messages: Sequence[Message], tools: list[dict[str, Any]]) -> Reply:
        offered: list[Any] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ]
        try:
            message = await self._messages.create(
                model=self.name,
                max_tokens=_MAX_TOKENS,
                system="\n\n".join([system, *(text_of(m) for m in messages if m["role"] == "system")]),
                messages=_turns(messages),
                tools=offered or anthropic.omit,
            )
            return _reply(message, messages)
        except (anthropic.AnthropicError, ValueError) as error:
            raise base.request_failed(self.name, error, self._key, "ANTHROPIC_API_KEY") from None
        except (AttributeError, LookupError, TypeError):
            raise ModelError(f"the server of {self.name} sent no message. Check ANTHROPIC_BASE_URL.") from None

    async def close(self) -> None:
        await self._client.close()


def _turns(messages: Sequence[Message]) -> list[Any]:
    """Neighbours of one role are joined, since the results of parallel calls must share one user turn."""
    turns: list[dict[str, Any]] = []
    for message in (message for message in messages if message["role"] != "system"):
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message)
    return turns


def _blocks(message: Message) -> list[Any]:
    content = message.get("content") or ""
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return [result | {"is_error": bool(message.get("_failed"))}]
    parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    blocks = [*message.get("_thinking", ())]
    for part in parts:
        if part["type"] == "image_url":
            kind, _, data = part["image_url"]["url"].removeprefix("data:").partition(";base64,")
            blocks.append({"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}})
        elif part["text"].strip():  # an empty block is an error
            blocks.append(part)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _reply(message: Any, history: Sequence[Message]) -> Reply:
    blocks, usage = message.content, message.usage
    return Reply(
        "".join(block.text for block in blocks if block.type == "text").strip(),
        base.tool_calls([(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"], history),
        _CUT_SHORT.get(message.stop_reason),
        {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens} if usage else None,
        [block.to_dict() for block in blocks if block.type in ("thinking", "redacted_thinking")],
    )
