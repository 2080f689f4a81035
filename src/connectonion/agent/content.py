"""What the model is shown: prompts, attachments and tool results, each cut to a size that it can take."""

import base64
import re
from collections.abc import Mapping, Sequence

from connectonion.agent.chat import Message
from connectonion.core.errors import UsageError
from connectonion.core.result import IMAGE_URL
from connectonion.core.text import shortened

RESULT_CHARS = 20_000
_FILE_CHARS = 100_000
_PROMPT_CHARS = 1_000_000
_HISTORY_CHARS = 400_000
_MOST_ATTACHED = 10
_IMAGE_CHARS = 5 << 20  # the smaller of the providers' limits for one image
_HISTORY_IMAGE_CHARS = 20 << 20
_HISTORY_IMAGES = 12
_VIEWABLE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_FORGOTTEN = "[removed to make room]"


def encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no request or database can."""
    return text.encode(errors="replace").decode()


def user_message(prompt: object, images: object = None, files: object = None) -> Message:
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


def with_images(text: str, urls: Sequence[str]) -> Message:
    parts = [{"type": "text", "text": text}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    return {"role": "user", "content": parts if urls else text}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content).strip()


def split_images(text: str) -> tuple[str, list[str]]:
    """The text with a mark for each image, and the images."""
    urls: list[str] = []

    def take(match: re.Match[str]) -> str:
        if len(urls) >= _MOST_ATTACHED or not _is_viewable(match[0]):
            return "[an image that cannot be shown: too large, one too many, or not PNG, JPEG, GIF or WebP]"
        urls.append(match[0])
        return "[image attached]"

    return re.sub(IMAGE_URL, take, text), urls


def make_room(messages: list[Message]) -> None:
    """Old images go first, then the oldest turns, and last the oldest results of this one."""
    forget_images(messages, keep=_HISTORY_IMAGES)
    sizes = [len(text_of(message)) + len(str(message.get("tool_calls", ""))) for message in messages]
    starts = [index for index, message in enumerate(messages) if message.get("_prompt")] or [0]
    first = next((start for start in starts if sum(sizes[start:]) <= _HISTORY_CHARS), starts[-1])
    excess = sum(sizes[first:]) - _HISTORY_CHARS
    del messages[: first if first > starts[0] else 0]
    for message in messages[:-1]:
        if excess > 0 and message["role"] == "tool":
            excess -= len(message["content"])
            message["content"] = _FORGOTTEN


def forget_images(messages: Sequence[Message], *, keep: int = 0, why: str = _FORGOTTEN) -> None:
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
