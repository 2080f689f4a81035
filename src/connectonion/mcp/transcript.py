"""What a model is shown of a call. However much the call writes, only its start and its end are held."""

import asyncio
import codecs
from contextlib import aclosing

import mcp.types as types

from connectonion.client.call import CallHandle
from connectonion.core.images import Image, replace_images
from connectonion.core.result import Chunk, ExecResult

STDOUT_BYTES, STDERR_BYTES = 32_000, 8_000
IMAGE_BYTES = 16 << 20
_STATUS_BYTES = 200
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, those after a character's first


class Excerpt:
    """The start and the end of a stream, `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self._half, self._size = limit // 2, 0
        self._head = self._tail = b""

    def add(self, data: bytes) -> None:
        self._size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:][-self._half :])[-self._half :]

    def take_unfinished(self) -> bytes:
        """Remove and return the start of a character, if the stream so far ends in the middle of one."""
        unfinished = _unfinished(self._head + self._tail)
        kept = (self._head + self._tail).removesuffix(unfinished)
        self._head, self._tail = kept[: self._half], kept[self._half :]
        self._size -= len(unfinished)
        return unfinished

    def text(self) -> str:
        head, tail = self._head, self._tail
        if self._size > len(head) + len(tail):  # cut between characters
            head, tail = head.removesuffix(_unfinished(head)), tail[:3].lstrip(_CONTINUATION_BYTES) + tail[3:]
        left_out = self._size - len(head) - len(tail)
        note = (
            f"\n[output shortened: {left_out:,} of {self._size:,} bytes are left out here. "
            "Ask for a part, with read's offset and limit, head, tail or grep.]\n"
        )
        return (head + (note.encode() if left_out else b"") + tail).decode(errors="replace")


def _unfinished(data: bytes) -> bytes:
    """The bytes at the end that start a UTF-8 character, and do not complete it."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return decoder.getstate()[0]


class Transcript:
    """Collects the output of one call, and makes its MCP result."""

    def __init__(self) -> None:
        self._stdout, self._stderr = Excerpt(STDOUT_BYTES), Excerpt(STDERR_BYTES)
        self._image_text = bytearray()
        self._image_room = IMAGE_BYTES
        self._images: list[types.ImageContent] = []
        self._latest = b""
        self.has_news = asyncio.Event()  # set by each piece of a call's output

    @property
    def last_line(self) -> str:
        return self._latest.strip().rpartition(b"\n")[2].decode(errors="ignore")

    async def follow(self, call: CallHandle) -> ExecResult:
        """Run a call, and add its output as it comes."""
        async with aclosing(call.events_async()) as events:
            async for event in events:
                if isinstance(event, ExecResult):
                    result = event
                else:
                    self.add(event)
                    self.has_news.set()
        return result

    def add(self, chunk: Chunk) -> None:
        if chunk.image:
            self._image_room -= len(chunk.data)
            if self._image_room >= 0:
                self._image_text += chunk.data
            else:
                self._image_text.clear()
            return
        self._latest = (self._latest + chunk.data[-_STATUS_BYTES:])[-_STATUS_BYTES:]
        if chunk.stream == "stderr":
            self._stderr.add(chunk.data)
        else:
            self._take_images()
            self._stdout.add(chunk.data)

    def take_unfinished(self) -> list[Chunk]:
        """Remove the half characters at the ends of stdout and stderr, for the transcript that gets their rest."""
        return [Chunk("stdout", self._stdout.take_unfinished()), Chunk("stderr", self._stderr.take_unfinished())]

    def conclude(self, result: ExecResult, note: str = "") -> types.CallToolResult:
        """The MCP result: stdout, stderr, the note and any failure as one text, and then the images."""
        if result.ok or result.exit_code is not None:  # otherwise an image may be incomplete
            self._take_images()
        parts = [self._stdout.text()]
        if stderr := self._stderr.text():
            parts.append(f"[stderr]\n{stderr}")
        if self._image_room < 0:
            parts.append(f"[left out: an image result of over {IMAGE_BYTES >> 20} MiB. Ask for a smaller image.]")
        parts.append(note)
        if not result.ok:
            parts.append(_failure(result))
        text = _joined(parts) or ("" if self._images else "[no output]")
        content: list[types.ContentBlock] = [types.TextContent(type="text", text=text)] if text else []
        return types.CallToolResult(content=[*content, *self._images], is_error=not result.ok)

    def _take_images(self) -> None:
        self._stdout.add(replace_images(bytes(self._image_text), self._take_image))
        self._image_text.clear()

    def _take_image(self, image: Image) -> str:
        self._images.append(types.ImageContent(type="image", data=image.base64, mime_type=image.mime_type))
        return f"[image {len(self._images)}]"


def _failure(result: ExecResult) -> str:
    if result.exit_code is not None:
        return f"[exit code {result.exit_code}]"
    error = Excerpt(STDERR_BYTES)
    error.add(str(result.error).encode(errors="replace"))
    return error.text()


def _joined(parts: list[str]) -> str:
    """The parts unchanged, each starting on a line of its own."""
    text = ""
    for part in filter(None, parts):
        text += part if not text or text.endswith("\n") else f"\n{part}"
    return text
