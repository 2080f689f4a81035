"""A tool's result as the bytes that are sent."""

import json

from connectonion.core.errors import UserError
from connectonion.tools.json_values import jsonable


class Note(bytes):
    """A piece of a built-in tool's result that belongs on stderr."""


class ImageUrl(bytes):
    """A piece of a built-in tool's result that is an image's data URL."""


def render(value: object) -> bytes:
    """A result as it is sent: text and bytes as they are, and anything else as JSON."""
    if isinstance(value, bytes | bytearray):
        return value if isinstance(value, Note | ImageUrl) else bytes(value)
    if not isinstance(value, str):
        try:
            value = json.dumps(jsonable(value), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"The tool ran, but its result cannot be sent as JSON: {error}") from None
    return value.encode(errors="surrogateescape")  # a file's name that is not UTF-8 keeps its bytes


def render_item(item: object) -> bytes:
    """One item of a tool that yields: bytes as they are, and anything else as a line."""
    data = render(item)
    return data if isinstance(item, bytes | bytearray) or data.endswith(b"\n") else data + b"\n"
