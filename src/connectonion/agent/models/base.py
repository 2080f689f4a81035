"""What the loop needs from a model, whoever serves it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from connectonion.agent.chat import ChatMessage, encodable
from connectonion.core.errors import UserError

RETRIES = 3  # by the SDKs, which back off and follow Retry-After: on 408, 409, 429, 5xx and lost connections
_MOST_KEPT_CALLS = 128  # OpenAI refuses a history with more in one message
# Providers have no common error code for a full context, so it is recognised by their words.
_OVERFLOW = re.compile(r"context[ _](length|window|size|limit)|(prompt|input) is too long|too many tokens", re.I)
CUT_OFF = "the reply was cut off at the model's token limit"
WITHHELD = "the provider withheld the rest of the reply"


class ModelError(UserError):
    """The model gave no reply. The message is fit for a remote caller."""


class ContextOverflowError(ModelError):
    """The request was too long for the model, and a shorter history may fit."""


class ToolCall(NamedTuple):
    """A call that the model asks for."""

    id: str
    name: str
    args: dict[str, Any] | None  # None if they were no JSON object
    malformed: str = ""  # in that case, the arguments as they came


class ModelReply(NamedTuple):
    """One answer of the model: text, tool calls, or both."""

    text: str
    calls: Sequence[ToolCall] = ()
    cut_short: str | None = None  # why, if it was
    usage: Mapping[str, int] | None = None
    verbatim: Mapping[str, Any] | None = None  # reasoning that the provider wants back; only its adapter reads it

    def as_message(self) -> ChatMessage:
        # Malformed arguments go back as {}, since some servers refuse a history that holds them.
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": callable_name(call.name), "arguments": json.dumps(call.args or {})},
            }
            for call in self.calls
        ]
        text = encodable(self.text) or (None if calls else "(no reply)")
        extras = {"tool_calls": calls, "_verbatim": self.verbatim}
        return {"role": "assistant", "content": text} | {name: value for name, value in extras.items() if value}


class Model(Protocol):
    """A provider's adapter, open for one turn."""

    name: str

    async def complete(
        self, system: str, messages: Sequence[ChatMessage], tools: list[dict[str, Any]]
    ) -> ModelReply: ...

    async def close(self) -> None: ...


def callable_name(name: str) -> str:
    """The tool's name in a form that providers accept. They refuse a whole request for one name that is not."""
    if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return re.sub(r"[^\w-]", "_", name[:55], flags=re.ASCII) + f"_{digest}"


def chat_messages(system: str, messages: Sequence[ChatMessage]) -> list[Any]:
    """The history behind the system prompt, without our own keys."""
    public = ({name: value for name, value in message.items() if name[0] != "_"} for message in messages)
    return [{"role": "system", "content": system}, *public]


def tool_calls(raw: Iterable[tuple[object, object, object]], history: Sequence[ChatMessage]) -> list[ToolCall]:
    """A reply's calls, from each one's id, name and arguments.

    A missing or repeated id, which local servers send, is replaced, since results are paired with calls by id.
    """
    used = {message.get("tool_call_id") for message in history}
    calls = []
    for given, name, arguments in islice(raw, _MOST_KEPT_CALLS):
        usable = isinstance(given, str) and re.fullmatch(r"[\w-]{1,64}", given, re.ASCII) and given not in used
        call_id = str(given) if usable else f"call_{os.urandom(8).hex()}"
        used.add(call_id)
        args = _arguments(arguments)
        calls.append(ToolCall(call_id, encodable(str(name)), args, "" if args is not None else str(arguments)))
    return calls


def _arguments(given: object) -> dict[str, Any] | None:
    """A call's arguments as a JSON object, or None if they are not one."""
    if given is None:
        return {}
    try:
        args = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        # What is checked, shown and logged is plain JSON, which any encoder takes.
        plain = json.loads(json.dumps(args, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        return None
    return plain if isinstance(plain, dict) else None


def request_failed(model: str, error: Exception, key: str, key_name: str) -> ModelError:
    """The SDK's error, in words fit for a caller. A provider's refusal of a key may quote it, and is left out."""
    status = getattr(error, "status_code", None)
    if status in (401, 403):
        return ModelError(f"the provider of {model} refused the key (HTTP {status}). Check {key_name} where it runs.")
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else body
    said = str(body.get("message") if isinstance(body, dict) else body or error)
    said = (said.replace(key, "[key]") if len(key) >= 8 else said)[:500]
    if status is None:
        return ModelError(f"no usable reply from the server of {model}: {said}")
    if status == 429:
        return ModelError(f"{model} is rate limited or out of quota (HTTP 429): {said}")
    failed = f"the request to {model} failed (HTTP {status}): {said}"
    if status == 413 or (status == 400 and _OVERFLOW.search(f"{said} {getattr(error, 'code', '')}")):
        return ContextOverflowError(f"{failed} Send less, or start a new conversation with reset().")
    return ModelError(failed)
