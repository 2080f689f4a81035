"""Images in a result, which travel as data URLs in its text."""

import binascii
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from connectonion.core.result import IMAGE_URL


class Image(NamedTuple):
    """One decoded image."""

    mime_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return binascii.b2a_base64(self.data, newline=False).decode()

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def replace_images(text: bytes, take: Callable[[Image], str]) -> bytes:
    """Hand each image to `take`, and put what that returns in its place. A URL that does not decode stays as it is."""

    def replace(url: re.Match[bytes]) -> bytes:
        mime_type, encoded = url[0].removeprefix(b"data:").split(b";base64,")
        try:
            data = binascii.a2b_base64(encoded + b"==")  # some tools leave the padding out
        except binascii.Error:
            return url[0]
        return os.fsencode(take(Image(mime_type.decode(), data)))

    return re.sub(IMAGE_URL.encode(), replace, text)
