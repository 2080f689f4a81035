"""Anthropic's Messages API, for `claude-*` names."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import anthropic

from connectonion.agent.chat import ChatMessage, text_of
from connectonion.agent.models import base, tls
from connectonion.agent.models.base import ModelError, ModelReply

# Thinking counts against the cap. This is about the most that the SDK expects within the timeout of one request.
_MAX_TOKENS = 21_000
_TIMEOUT = anthropic.Timeout(600, connect=5)
_CUT_SHORT = {
    "max_tokens": base.CUT_OFF,
    "model_context_window_exceeded": base.CUT_OFF,
    "refusal": base.WITHHELD,
    "schema_enforcement_failed": "the reply did not fit the tool's schema",
}


class AnthropicModel:
    """A Claude model, through Anthropic's SDK."""

    def __init__(self, name: str, api_key: str | None) -> None:
        key, token = api_key or os.environ.get("ANTHROPIC_API_KEY"), os.environ.get("ANTHROPIC_AUTH_TOKEN")
        if not key and not token:
            raise ModelError(f"the model {name} needs ANTHROPIC_API_KEY")
        self.name, self._key = name, key or token or ""
        self._client = anthropic.AsyncAnthropic(
            api_key=key or None,
            auth_token=None if key else token,
            max_retries=base.RETRIES,
            http_client=anthropic.DefaultAsyncHttpxClient(verify=tls.verifier()),
        )
        self._messages = self._client.messages

    async def complete(self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]) -> ModelReply:
        offered: list[Any] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ]
        system = "\n\n".join([system, *(text_of(m) for m in messages if m["role"] == "system")])
        turns, prefix = _turns([system, offered], messages)
        try:
            message = await self._messages.create(
                model=self.name,
                max_tokens=_MAX_TOKENS,
                system=system,
                messages=turns,
                tools=offered or anthropic.omit,
                cache_control={"type": "ephemeral"},  # each step sends all of the last one again
                timeout=_TIMEOUT,
            )
            return _reply(message, messages, prefix)
        except (anthropic.AnthropicError, ValueError) as error:
            raise base.request_failed(self.name, error, self._key, "ANTHROPIC_API_KEY") from None
        except (AttributeError, LookupError, TypeError):
            raise ModelError(f"the server of {self.name} sent no message. Check ANTHROPIC_BASE_URL.") from None

    async def close(self) -> None:
        await self._client.close()


def _turns(opening: object, messages: Sequence[ChatMessage]) -> tuple[list[Any], str]:
    """The turns to send, and a digest of all that precedes the reply.

    A thinking block is signed for exactly what came before it, and the API refuses it after any change there, such as
    a trimmed history or an edited whitelist. So a reply keeps its thinking only while that digest is the same.
    """
    turns: list[dict[str, Any]] = []
    prefix = hashlib.sha256(json.dumps(opening).encode())
    for message in _with_images_in_results(messages):
        verbatim = message.get("_verbatim", {})
        blocks = verbatim["blocks"] if verbatim.get("prefix") == prefix.hexdigest() else _blocks(message)
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:  # the results of parallel calls must share one user turn
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
        prefix.update(json.dumps([role, blocks]).encode())
    return turns, prefix.hexdigest()


def _with_images_in_results(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Move each tool's images into its result. A message of text after a result tends to make Claude end its turn."""
    kept = [dict(message) for message in messages if message["role"] != "system" and "_from_calls" not in message]
    results = {message["tool_call_id"]: message for message in kept if message["role"] == "tool"}
    for shown in (message for message in messages if "_from_calls" in message):
        for call_id, part in zip(shown["_from_calls"], shown["content"][1:], strict=True):
            results[call_id]["content"] = [*_parts(results[call_id]["content"]), part]
    return kept


def _parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _blocks(message: ChatMessage) -> list[Any]:
    content = message.get("content") or ""
    blocks = [_block(part) for part in _parts(content) if part.get("text", "-").strip()]  # empty text is an error
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": content if isinstance(content, str) else blocks}
        return [{"type": "tool_result", **result, "is_error": bool(message.get("_failed"))}]
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _block(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] != "image_url":
        return part
    kind, _, data = part["image_url"]["url"].removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}


def _reply(message: Any, history: Sequence[ChatMessage], prefix: str) -> ModelReply:
    blocks, usage = message.content, message.usage
    uses = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
    text = "".join(block.text for block in blocks if block.type == "text").strip()
    calls, cut_short = base.tool_calls(uses, history), _CUT_SHORT.get(message.stop_reason)
    thought = any(block.type in ("thinking", "redacted_thinking") for block in blocks)
    # A reply cannot go back as it came if it holds only thinking, or if a call's id, name or arguments were mended.
    is_sound = (text or calls) and uses == [(call.id, base.callable_name(call.name), call.args) for call in calls]
    return ModelReply(
        text,
        calls,
        cut_short,
        _usage(usage) if usage else None,
        {"prefix": prefix, "blocks": [block.to_dict() for block in blocks]} if thought and is_sound else None,
    )


def _usage(usage: Any) -> dict[str, int]:
    """Token counts. Anthropic counts cached input apart from the rest, so it is added here."""
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return {"input_tokens": usage.input_tokens + cached, "output_tokens": usage.output_tokens}
