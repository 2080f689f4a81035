"""A conversation and its messages: prompts, attachments and tool results, each cut to a size that a model can take."""

import base64
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from connectonion.core.errors import UsageError
from connectonion.core.images import Image, replace_images
from connectonion.core.text import shortened

# In the form of OpenAI's Chat Completions. A key that starts with `_` is our own, and is never sent as it is.
ChatMessage = dict[str, Any]

RESULT_CHARS = 20_000  # of a tool's result, as the model is shown it
_FILE_CHARS = 100_000
_PROMPT_CHARS = 1_000_000
_HISTORY_CHARS = 400_000
_MOST_ATTACHED = 10
_IMAGE_CHARS = 5 << 20  # the smaller of the providers' limits for one image
_HISTORY_IMAGE_CHARS = 20 << 20
_HISTORY_IMAGES = 12
_VIEWABLE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_FORGOTTEN = "[removed to make room]"


class Chat:
    """A conversation with the model: its messages so far, and the calls that were approved for it."""

    def __init__(
        self,
        id: str,
        caller: str = "",
        messages: Iterable[ChatMessage] = (),
        turn: int = 0,
        approved: Iterable[str] = (),
    ) -> None:
        self.id, self.caller, self.turn = id, caller, turn
        self.messages = list(messages)
        self.approved = set(approved)  # digests of the calls approved for this conversation
        # What hooks and tools see, as `agent.current_session`.
        self.view: dict[str, Any] = {"session_id": id, "messages": self.messages, "trace": [], "turn": turn}


current_chat: ContextVar[Chat | None] = ContextVar("current_chat", default=None)


def encodable(text: str) -> str:
    """The text with lone surrogates replaced. JSON can carry them, but an HTTP request or a database cannot."""
    return text.encode(errors="replace").decode()


def user_message(prompt: object, images: object = None, files: object = None) -> ChatMessage:
    """A prompt with its attachments, as a caller sent them. Raises UsageError."""
    if not isinstance(prompt, str) or not prompt.strip():
        raise UsageError("prompt required")
    texts, urls = [prompt], _listed("images", images)
    for file in _listed("files", files):
        if not (isinstance(file, Mapping) and isinstance(file.get("data"), str)):
            raise UsageError('each of `files` is {"name": NAME, "data": a data URL or base64}')
        if _VIEWABLE.fullmatch(file["data"]):
            urls.append(file["data"])
        else:
            texts.append(_attached_text(str(file.get("name"))[:200], file["data"]))
    if not all(isinstance(url, str) and _is_viewable(url) for url in urls):
        raise UsageError("an image is the data URL of a PNG, JPEG, GIF or WebP, of at most 5 MiB")
    text = encodable("\n\n".join(texts))
    if len(text) > _PROMPT_CHARS:
        raise UsageError(f"limit: the prompt and its files have {len(text)} characters, over {_PROMPT_CHARS}")
    return with_images(text, list(map(str, urls))) | {"_prompt": True}


def with_images(text: str, urls: Sequence[str]) -> ChatMessage:
    """A user's message of this text and these images."""
    parts = [{"type": "text", "text": text}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    return {"role": "user", "content": parts if urls else text}


def text_of(message: ChatMessage) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content).strip()


def split_images(text: str) -> tuple[str, list[str]]:
    """The text with a mark for each image, and the images."""
    urls: list[str] = []

    def take(image: Image) -> str:
        if len(urls) >= _MOST_ATTACHED or not _is_viewable(image.url):
            return "[an image that cannot be shown: too large, one too many, or not PNG, JPEG, GIF or WebP]"
        urls.append(image.url)
        return "[image attached]"

    return replace_images(text.encode(), take).decode(), urls


def make_room(messages: list[ChatMessage], chars: int = _HISTORY_CHARS, images: int = _HISTORY_IMAGES) -> None:
    """Trim a history: first old images, then the oldest turns, and last the oldest results of this turn."""
    forget_images(messages, keep=images)
    sizes = list(map(_size, messages))
    starts = [index for index, message in enumerate(messages) if message.get("_prompt")] or [0]
    first = next((start for start in starts if sum(sizes[start:]) <= chars), starts[-1])
    excess = sum(sizes[first:]) - chars
    if first > starts[0]:
        del messages[:first]
    for message in messages[:-1]:
        if excess > 0 and message["role"] == "tool":
            excess -= len(message["content"])
            message["content"] = _FORGOTTEN


def halved(messages: list[ChatMessage]) -> list[ChatMessage]:
    """A copy of a history, trimmed to half of its text and of its images where that can be done."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    shorter = copy.deepcopy(messages)
    make_room(shorter, sum(map(_size, messages)) // 2, sum(part["type"] == "image_url" for part in parts) // 2)
    return shorter


def _size(message: ChatMessage) -> int:
    return len(text_of(message)) + len(str(message.get("tool_calls", "")))


def forget_images(messages: Sequence[ChatMessage], *, keep: int = 0, why: str = _FORGOTTEN) -> None:
    """Replace each image with a note, except the newest `keep`, as far as those fit `_HISTORY_IMAGE_CHARS`."""
    room = _HISTORY_IMAGE_CHARS
    for message in reversed(messages):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for index, part in reversed(list(enumerate(parts))):
            if part["type"] == "image_url":
                keep, room = keep - 1, room - len(part["image_url"]["url"])
                if keep < 0 or room < 0:
                    parts[index] = {"type": "text", "text": f"[an image] {why}"}


def _is_viewable(url: str) -> bool:
    return len(url) <= _IMAGE_CHARS and _VIEWABLE.fullmatch(url) is not None


def _listed(name: str, value: object) -> list[object]:
    if value and not (isinstance(value, list | tuple) and len(value) <= _MOST_ATTACHED):
        raise UsageError(f"`{name}` must be a list of at most {_MOST_ATTACHED}")
    return list(value) if isinstance(value, list | tuple) else []


def _attached_text(name: str, data: str) -> str:
    try:
        text = base64.b64decode("".join(data.rpartition("base64,")[2].split()), validate=True).decode()
    except ValueError:
        raise UsageError(f"the file {name!r} is not UTF-8 text or an image, as a data URL or in base64") from None
    return f"The attached file {name!r}:\n{shortened(text, _FILE_CHARS)}"
